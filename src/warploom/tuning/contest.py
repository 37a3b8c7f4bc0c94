"""From compiled candidates to a winner: heats, a final, and a last race that gives the figures.

Times are only ever compared within one interleaved race. The leader runs in every heat, and each
race's times are scaled to agree with those already known, so a clock that drifts between races
favours nobody.
"""

import functools
import statistics
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field

from warploom.errors import Error
from warploom.library import Config
from warploom.tuning import timing
from warploom.tuning.child import Lost
from warploom.tuning.results import Score
from warploom.tuning.stopwatch import Contender, NoCard, Stopwatch, Subject, Unfit, Wrong

HEAT_SIZE = 16
HEAT_ROUNDS = 3
HEAT_MARGIN = 1.3  # a candidate that is slower than this in its first lap gets no other
FINALISTS = 6
FINAL_MARGIN = 1.08
FINAL_ROUNDS = 18  # at the power cap, laps differ by a tenth
LAST_ROUNDS = 7


@dataclass(frozen=True, slots=True)
class Outcome:
    """`scores` has the winner, the baseline and the vendors, from a race that chose nothing."""

    winner: Config | None = None
    scores: dict[Contender, Score] = field(default_factory=dict)


class _Dropped(Exception):
    """A contender failed in the middle of a race."""


class Contest:
    """One problem's candidates. `Unfit` and `NoCard` pass through; other failures are recorded."""

    def __init__(self, stopwatch: Stopwatch, subject: Subject) -> None:
        self._stopwatch, self._subject = stopwatch, subject
        self.times: dict[Config, float] = {}
        self.faults: dict[Contender, str] = {}
        self.crashed: set[Config] = set()
        self.wrong: list[Config] = []

    @property
    def ranking(self) -> list[Config]:
        return sorted(self.times, key=self.times.__getitem__)

    def heat(self, configs: Sequence[Config]) -> None:
        """Checks each candidate, and times those that are right."""
        if not configs:
            return
        with self._stopwatch.turn():
            entrants = [config for config in configs if self._passes(config, replayed=False)]
            if not entrants:
                return
            leader = self.ranking[:1]
            first = self._race([*leader, *entrants], 1)
            limit_us = HEAT_MARGIN * min((one.time_us for one in first.values()), default=0)
            near = [name for name, one in first.items() if one.time_us <= limit_us]
            self._record(self._race([*leader, *near], HEAT_ROUNDS))
            self.times = self._scaled(first) | self.times

    def finish(self, eligible: Collection[Config], baseline: Config | None) -> Outcome:
        """The fastest of the eligible candidates whose timed graph gives the right answer."""
        with self._stopwatch.turn():
            return self._finish(eligible, baseline)

    def _finish(self, eligible: Collection[Config], baseline: Config | None) -> Outcome:
        while ranking := [config for config in self.ranking if config in eligible]:
            near = [c for c in ranking if self.times[c] <= FINAL_MARGIN * self.times[ranking[0]]]
            finalists = near[:FINALISTS]
            if len(finalists) > 1:
                self._record(self._race(finalists, FINAL_ROUNDS))
            winner = next((config for config in self.ranking if config in finalists), None)
            if winner is None:
                continue
            # The least of several noisy times is biased low, so the figures come from a new race.
            ours = [config for config in (winner, baseline) if config and config in self.times]
            self._stopwatch.keep(self._subject, [*ours])
            scores = self._race([*ours, *self._vendors()], LAST_ROUNDS)
            if baseline in eligible and baseline in scores and winner in scores:
                winner = min(ours, key=lambda config: scores[config].time_us)
            if winner in scores and self._passes(winner, replayed=True):
                return Outcome(winner, scores)
        return Outcome()

    def _vendors(self) -> list[str]:
        if not self._subject.method.vendor or "vendor" in self.faults:
            return []
        names: list[str] = []
        self.attempt("vendor", lambda: names.extend(self._stopwatch.vendors(self._subject)))
        return names

    def _passes(self, config: Config, replayed: bool) -> bool:
        return self.attempt(config, lambda: self._stopwatch.check(self._subject, config, replayed))

    def _race(self, contenders: Iterable[Contender], rounds: int) -> dict[Contender, Score]:
        """Starts afresh whenever a contender fails, since the process may be a new one."""
        while True:
            field = [name for name in dict.fromkeys(contenders) if name not in self.faults]
            self._stopwatch.keep(self._subject, field)
            laps = {name: functools.partial(self._lap, name) for name in field}
            try:
                for lap in laps.values():
                    lap(
                        timed=False
                    )  # captures the graph, which leaves the card idle and its clock high
                timings = timing.interleave(laps, rounds)
            except _Dropped:
                continue
            return {name: Score(one.median_us, one.spread) for name, one in timings.items()}

    def _lap(self, contender: Contender, timed: bool = True) -> float:
        times: list[float] = []
        if not self.attempt(
            contender, lambda: times.append(self._stopwatch.lap(self._subject, contender, timed))
        ):
            raise _Dropped
        return times[0]

    def attempt(self, contender: Contender, action: Callable[[], object]) -> bool:
        """Whether `action` succeeded. If not, the contender is out, and its fault is recorded."""
        try:
            action()
        except (NoCard, Unfit):
            raise
        except Error as error:
            self.faults[contender] = str(error)
            if isinstance(contender, Config):
                self.times.pop(contender, None)
                if isinstance(error, Lost):
                    self.crashed.add(contender)
                elif isinstance(error, Wrong):
                    self.wrong.append(contender)
            return False
        return True

    def _record(self, scores: dict[Contender, Score]) -> None:
        self.times |= self._scaled(scores)

    def _scaled(self, scores: dict[Contender, Score]) -> dict[Config, float]:
        """A race's times, on the scale of those already known."""
        times = {
            name: one.time_us
            for name, one in scores.items()
            if isinstance(name, Config) and name not in self.faults
        }
        known = [self.times[config] / times[config] for config in times if config in self.times]
        scale = statistics.median(known) if known else 1.0
        return {config: scale * time_us for config, time_us in times.items()}
