"""What got slower between two tuning runs."""

import statistics
from dataclasses import dataclass
from pathlib import Path

from warploom.dispatch.tables import BENCH_FOLDER
from warploom.errors import Error
from warploom.tuning.folder import Folder, Key
from warploom.tuning.results import LEAST_DIFFERENCE, Result


@dataclass(frozen=True, slots=True)
class Change:
    before: Result
    after: Result

    @property
    def ratio(self) -> float | None:
        """The later time over the earlier, if both runs found a kernel."""
        return self.before.gain_over(self.after.score)


@dataclass(frozen=True, slots=True)
class RunComparison:
    """`apart` counts problems that only one run has, or that one measured and one predicted."""

    regressions: list[Change]
    gains: list[Change]
    steady: list[Change]
    apart: int

    @property
    def mean_ratio(self) -> float | None:
        changes = (*self.regressions, *self.gains, *self.steady)
        ratios = [change.ratio for change in changes if change.ratio]
        return statistics.geometric_mean(ratios) if ratios else None


def compare(before: Path, after: Path, least: float = LEAST_DIFFERENCE) -> RunComparison:
    """A change counts if it exceeds both `least`, a fraction, and the spread of its timings."""
    old, new = _results(before), _results(after)
    shared = [key for key in old if key in new and old[key].measured == new[key].measured]
    if not shared:
        raise Error(
            f"{before} and {after} have no problem in common. Only results from the same kind of "
            "card compare, and a measurement never compares with a prediction."
        )
    comparison = RunComparison([], [], [], len(old.keys() | new.keys()) - len(shared))
    for key in shared:
        was, now = old[key].score, new[key].score
        if was and (now is None or was.beats(now, least)):
            group = comparison.regressions
        elif now and (was is None or now.beats(was, least)):
            group = comparison.gains
        else:
            group = comparison.steady
        group.append(Change(old[key], new[key]))
    comparison.regressions.sort(key=lambda change: -(change.ratio or float("inf")))
    comparison.gains.sort(key=lambda change: change.ratio or 0)
    return comparison


def _results(path: Path) -> dict[Key, Result]:
    if results := Folder(path).results:
        return results
    raise Error(
        f"{path} has no results in {BENCH_FOLDER}. Name a folder that `warploom tune` has written."
    )
