"""UpdateGrid: a winner takes over its grid point if it is faster at that point's own size."""

from collections.abc import Iterable, Iterator

from warploom import dispatch
from warploom.dispatch.tables import Entry
from warploom.library import Config, Gpu, Problem
from warploom.tuning.results import Method, Result, Task


def challenges(
    results: Iterable[Result], lookup: dispatch.Lookup, gpu: Gpu, method: Method
) -> tuple[list[Task], list[Entry]]:
    """A race for each point that a measured winner disputes, and the winners that are near none."""
    fields: dict[Problem, list[Config]] = {}
    new_points = []
    for result in results:
        entry = result.entry
        if entry is None or not entry.measured:
            continue
        point = lookup.grid_point(entry.problem, gpu)
        if point is None or lookup.refusal(point.problem, point.config, gpu):
            new_points.append(entry)
        elif lookup.refusal(point.problem, entry.config, gpu) is None:
            field = fields.setdefault(point.problem, [point.config])
            if entry.config not in field:
                field.append(entry.config)
    races = [
        Task(at, method=method, only=tuple(field)) for at, field in fields.items() if field[1:]
    ]
    return races, new_points


def victories(races: Iterable[Result]) -> Iterator[Entry]:
    """The points whose challenger won by more than the noise, or whose holder failed."""
    for race in races:
        if not (race.measured and race.entry and race.score) or race.winner == race.untuned:
            continue
        if race.untuned_score is None or race.score.beats(race.untuned_score):
            yield race.entry
