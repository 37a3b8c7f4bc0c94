"""What the tuner is asked, and what it answers."""

import math
from dataclasses import dataclass

from warploom.dispatch.tables import CardKind, TableEntry
from warploom.library import Config, Problem

# A difference under this is never called a gain or a loss, however steady the timings were.
LEAST_DIFFERENCE = 0.03


@dataclass(frozen=True, slots=True)
class Method:
    """How candidates are chosen and timed. None leaves a choice to the tuner."""

    exhaustive: bool = False
    requested: int | None = None  # time just this many of the best estimates, for each split
    cold_iterations: int | None = None
    iterations: int | None = None
    rotating_bytes: int | None = None
    vendor: bool = True
    time_limit_s: float = 10.0  # for one step of one candidate, beyond what its work should take


@dataclass(frozen=True, slots=True)
class Task:
    """One problem to tune. `spelled` and `name` are the user's text."""

    problem: Problem
    count: int = 1
    spelled: str = ""
    name: str = ""
    splits: tuple[int, ...] = (0,)
    method: Method = Method()
    most_candidates: int | None = None  # the problem's share of a time budget
    # For a grid point: time only these, the first being the point's present configuration.
    only: tuple[Config, ...] = ()


@dataclass(frozen=True, slots=True)
class Trial:
    """One candidate: its estimate, and its measured time or why it has none."""

    config: Config
    estimate_us: float
    time_us: float | None = None  # the mean of chained and apart
    fault: str | None = None


@dataclass(frozen=True, slots=True)
class Score:
    """A time of the last benchmark. `spread` is its interquartile range over its median."""

    time_us: float
    spread: float = 0.0

    def beats(self, other: "Score", least: float = LEAST_DIFFERENCE) -> bool:
        """Whether this is faster by more than the noise of the two."""
        noise = max(least, math.hypot(self.spread, other.spread))
        return other.time_us > self.time_us * (1 + noise)


@dataclass(frozen=True, slots=True)
class Limits:
    """What the card can do, for the roofline. `health` is empty if nothing was measured."""

    tflops: float
    terabytes_per_s: float
    health: str = ""
    faults: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Result:
    """All that one search found. Its times are the cost model's unless `measured`.

    `stamp` stands for the method and the library's code: a run resumes past an equal one.
    """

    problem: Problem
    card: CardKind
    measured: bool
    limits: Limits
    count: int = 1
    spelled: str = ""
    name: str = ""
    stamp: str = ""
    winner: Config | None = None
    score: Score | None = None
    untuned: Config | None = None
    untuned_score: Score | None = None
    vendor: str | None = None
    vendor_score: Score | None = None
    trials: tuple[Trial, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def entry(self) -> TableEntry | None:
        if self.winner is None or self.score is None:
            return None
        return TableEntry(self.problem, self.winner, self.score.time_us, self.measured)

    @property
    def failures(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.fault]

    def gain_over(self, other: Score | None) -> float | None:
        """The other's time over the winner's."""
        return other.time_us / self.score.time_us if other and self.score else None


def split_of(config: Config) -> int:
    return int(config.as_dict().get("split_k", 1))
