"""From compiled candidates to a winner: screening, a final, and a last benchmark for the figures.

The winner must be good both in a chain of our kernels and among other people's. Screening has a
small kernel after every other call, the final is run both ways, and the last benchmark is chained.

Times are only compared within one interleaved benchmark. The leader runs in every screening, and
each one's times are scaled to agree with those already known, so a drifting clock favours nobody.
"""

import functools
import statistics
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field

from warploom.errors import Error
from warploom.library import Config
from warploom.tuning import timing
from warploom.tuning.child import ChildDied
from warploom.tuning.gpu_process import (
    Contender,
    GpuProcess,
    NoCard,
    Setup,
    SetupFailed,
    WrongOutput,
)
from warploom.tuning.results import Score

SCREEN_SIZE = 16
SCREEN_ROUNDS = 3
SCREEN_MARGIN = 1.3  # a candidate that is slower than this in its first lap gets no other
FINALISTS = 6
FINAL_MARGIN = 1.08
FINAL_ROUNDS = 9  # each way: at the power cap, laps differ by a tenth
LAST_ROUNDS = 7
CHAINED_MARGIN = 1.02  # whatever it gains apart, a winner loses no more than this when chained


@dataclass(frozen=True, slots=True)
class Outcome:
    """`scores` has the chained times of the winner, the untuned choice and the vendors."""

    winner: Config | None = None
    scores: dict[Contender, Score] = field(default_factory=dict)


class _Dropped(Exception):
    """A contender failed in the middle of a benchmark."""


class Selection:
    """One problem's candidates. Failures are recorded, but for `SetupFailed` and `NoCard`."""

    def __init__(self, gpu_process: GpuProcess, setup: Setup) -> None:
        self._gpu_process, self._setup = gpu_process, setup
        self.times: dict[Config, float] = {}
        self.faults: dict[Contender, str] = {}
        self.crashed: set[Config] = set()
        self.wrong: list[Config] = []

    @property
    def ranking(self) -> list[Config]:
        return sorted(self.times, key=self.times.__getitem__)

    def screen(self, configs: Sequence[Config]) -> None:
        """Checks each candidate, and times those that are right."""
        if not configs:
            return
        with self._gpu_process.turn():
            entrants = [config for config in configs if self._passes(config, replayed=False)]
            if not entrants:
                return
            leader = self.ranking[:1]
            first = self._benchmark([*leader, *entrants], 1)
            limit_us = SCREEN_MARGIN * min((one.time_us for one in first.values()), default=0)
            near = [name for name, one in first.items() if one.time_us <= limit_us]
            self._record(self._benchmark([*leader, *near], SCREEN_ROUNDS))
            self.times = self._scaled(first) | self.times

    def finish(self, eligible: Collection[Config], untuned: Config | None) -> Outcome:
        """The fastest of the eligible candidates whose timed graph gives the right answer."""
        with self._gpu_process.turn():
            return self._finish(eligible, untuned)

    def _finish(self, eligible: Collection[Config], untuned: Config | None) -> Outcome:
        while ranking := [config for config in self.ranking if config in eligible]:
            near = [c for c in ranking if self.times[c] <= FINAL_MARGIN * self.times[ranking[0]]]
            finalists = near[:FINALISTS]
            if len(finalists) > 1:
                self._record(self._both_ways(finalists))
            winner = next((config for config in self.ranking if config in finalists), None)
            if winner is None:
                continue
            # The least of several noisy times is biased low, so the figures are measured afresh.
            ours = [config for config in (winner, untuned) if config and config in self.times]
            self._gpu_process.keep(self._setup, [*ours])
            scores = self._benchmark([*ours, *self._vendors()], LAST_ROUNDS, "chained")
            if untuned in eligible and untuned in scores and winner in scores:
                is_worse = scores[winner].time_us > CHAINED_MARGIN * scores[untuned].time_us
                winner = untuned if is_worse else winner
            if winner in scores and self._passes(winner, replayed=True):
                return Outcome(winner, scores)
        return Outcome()

    def _both_ways(self, configs: Sequence[Config]) -> dict[Contender, Score]:
        """Screening's pairs of calls do not show how blocks crowd each other in a long chain."""
        chained, apart = (self._benchmark(configs, FINAL_ROUNDS, s) for s in ("chained", "apart"))
        return {
            name: Score((chained[name].time_us + score.time_us) / 2)
            for name, score in apart.items()
        }

    def _vendors(self) -> list[str]:
        if not self._setup.method.vendor or "vendor" in self.faults:
            return []
        names: list[str] = []
        self.attempt("vendor", lambda: names.extend(self._gpu_process.vendors(self._setup)))
        return names

    def _passes(self, config: Config, replayed: bool) -> bool:
        return self.attempt(config, lambda: self._gpu_process.check(self._setup, config, replayed))

    def _benchmark(
        self, contenders: Iterable[Contender], rounds: int, spacing: timing.Spacing = "mixed"
    ) -> dict[Contender, Score]:
        """Starts afresh whenever a contender fails, since the process may be a new one."""
        while True:
            field = [name for name in dict.fromkeys(contenders) if name not in self.faults]
            self._gpu_process.keep(self._setup, field)
            laps = {name: functools.partial(self._lap, name, spacing) for name in field}
            try:
                # Capture every graph first: that leaves the card idle, and its clock too high.
                for lap in laps.values():
                    lap(timed=False)
                timings = timing.interleave(laps, rounds)
            except _Dropped:
                continue
            return {name: Score(one.median_us, one.spread) for name, one in timings.items()}

    def _lap(self, contender: Contender, spacing: timing.Spacing, timed: bool = True) -> float:
        times: list[float] = []
        lap = functools.partial(self._gpu_process.lap, self._setup, contender, spacing, timed)
        if not self.attempt(contender, lambda: times.append(lap())):
            raise _Dropped
        return times[0]

    def attempt(self, contender: Contender, action: Callable[[], object]) -> bool:
        """Whether `action` succeeded. If not, the contender is out, and its fault is recorded."""
        try:
            action()
        except (NoCard, SetupFailed):
            raise
        except Error as error:
            self.faults[contender] = str(error)
            if isinstance(contender, Config):
                self.times.pop(contender, None)
                if isinstance(error, ChildDied):
                    self.crashed.add(contender)
                elif isinstance(error, WrongOutput):
                    self.wrong.append(contender)
            return False
        return True

    def _record(self, scores: dict[Contender, Score]) -> None:
        self.times |= self._scaled(scores)

    def _scaled(self, scores: dict[Contender, Score]) -> dict[Config, float]:
        """A benchmark's times, on the scale of those already known."""
        times = {
            name: one.time_us
            for name, one in scores.items()
            if isinstance(name, Config) and name not in self.faults
        }
        known = [self.times[config] / times[config] for config in times if config in self.times]
        scale = statistics.median(known) if known else 1.0
        return {config: scale * time_us for config, time_us in times.items()}
