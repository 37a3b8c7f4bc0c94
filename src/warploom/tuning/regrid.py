"""UpdateGrid: a winner takes over its grid point if it is faster at that point's own size."""

from collections.abc import Iterable, Iterator

from warploom import dispatch
from warploom.dispatch.tables import TableEntry
from warploom.library import Config, Gpu, Problem
from warploom.tuning.results import Method, Result, Task


def challenges(
    results: Iterable[Result], lookup: dispatch.Lookup, gpu: Gpu, method: Method
) -> tuple[list[Task], list[TableEntry]]:
    """A task for each point that a measured winner disputes, and the winners that are near none."""
    rivals: dict[Problem, list[Config]] = {}
    new_points = []
    for result in results:
        entry = result.entry
        if entry is None or not entry.measured:
            continue
        point = lookup.grid_point(entry.problem, gpu)
        if point is None or lookup.refusal(point.problem, point.config, gpu):
            new_points.append(entry)
        elif lookup.refusal(point.problem, entry.config, gpu) is None:
            configs = rivals.setdefault(point.problem, [point.config])
            if entry.config not in configs:
                configs.append(entry.config)
    tasks = [
        Task(at, method=method, only=tuple(configs))
        for at, configs in rivals.items()
        if configs[1:]
    ]
    return tasks, new_points


def victories(results: Iterable[Result]) -> Iterator[TableEntry]:
    """The points whose challenger won by more than the noise, or whose holder failed."""
    for result in results:
        if (
            not (result.measured and result.entry and result.score)
            or result.winner == result.untuned
        ):
            continue
        if result.untuned_score is None or result.score.beats(result.untuned_score):
            yield result.entry
