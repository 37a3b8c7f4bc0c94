"""A workload's totals, and the words for a result, which the terminal and the report share."""

import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from warploom.errors import printable
from warploom.library import spell
from warploom.tuning.results import Result, Score, Task


@dataclass(frozen=True, slots=True)
class Total:
    """Count times time, summed over the problems that have both a winner and the other time."""

    problems: int
    other_us: float
    tuned_us: float
    mean_gain: float  # geometric, and unweighted

    @property
    def gain(self) -> float:
        return self.other_us / self.tuned_us if self.tuned_us else 1.0


def total(results: Iterable[Result], other: Callable[[Result], Score | None]) -> Total | None:
    rows = [
        (result.count, theirs.time_us, result.score.time_us)
        for result in results
        if result.score and (theirs := other(result))
    ]
    if not rows:
        return None
    return Total(
        len(rows),
        sum(count * theirs for count, theirs, _ in rows),
        sum(count * ours for count, _, ours in rows),
        statistics.geometric_mean(theirs / ours for _, theirs, ours in rows),
    )


def weight_us(result: Result) -> float:
    return result.count * result.score.time_us if result.score else 0.0


def title(result: Result | Task) -> str:
    """The sizes as the user's file spelled them, with nothing that a terminal would obey."""
    return printable(result.spelled or spell(result.problem))


def titles(results: Sequence[Result | Task]) -> list[str]:
    """Each result's title, with its operator, types and layout where the sizes do not tell."""
    short = [title(result) for result in results]
    if len({result.problem.op for result in results}) > 1:
        ops = (result.problem.op for result in results)
        short = [
            text if op in text else f"{op} {text}" for op, text in zip(ops, short, strict=True)
        ]
    uses = Counter(short)
    return [
        text if uses[text] == 1 else f"{text} ({spell(result.problem)})"
        for text, result in zip(short, results, strict=True)
    ]


def duration(time_us: float) -> str:
    for unit, size in (("s", 1e6), ("ms", 1e3)):
        if time_us >= 10 * size:
            return f"{time_us / size:.2f} {unit}"
    return f"{time_us:.{1 if time_us >= 100 else 2}f} us"


def why_no_winner(result: Result) -> str:
    reasons = [*result.notes, *(f"{trial.config} {trial.fault}" for trial in result.failures[:1])]
    return printable("; ".join(reasons)) or "it has no candidates"
