"""Finding the nearest tuned problems, for one that has no exact entry."""

import math
from collections.abc import Iterator, Sequence

from warploom.dispatch.tables import CardKind, Table, TableEntry
from warploom.library import Problem

# Distances are in doublings, summed over the sizes. Past this one a point says too little.
MAX_DISTANCE = 3.0


class TunedPoints:
    """The tuned points that apply to one card: its own, and those of cards with the same chip.

    A point in an earlier table replaces the same point in a later one.
    """

    def __init__(self, tables: Sequence[Table], card: CardKind) -> None:
        kin = [t for t in tables if (t.card.capability, t.card.sms) == (card.capability, card.sms)]
        self._tables = sorted(kin, key=lambda table: table.card != card)

    def near(self, problem: Problem) -> Iterator[tuple[TableEntry, Table]]:
        """The points of the problem's kind within reach, nearest first."""
        here, reach = problem.coordinates(problem.fields()), []
        for table in self._tables:
            for index, there in table.coordinates(type(problem)):
                apart = _apart(here, there)
                if apart <= MAX_DISTANCE and problem.is_like((entry := table.entry(index)).problem):
                    reach.append((apart + _unlikeness(entry.problem, problem), entry, table))
        reach.sort(key=lambda point: (not point[1].measured, point[0]))
        return ((entry, table) for _, entry, table in reach)


def distance(one: Problem, other: Problem) -> float:
    return _apart(one.coordinates(one.fields()), other.coordinates(other.fields()))


def _apart(one: Sequence[int], other: Sequence[int]) -> float:
    pairs = zip(one, other, strict=True)
    return sum([abs(math.log2(a or 1) - math.log2(b or 1)) for a, b in pairs])


def _unlikeness(point: Problem, problem: Problem) -> float:
    """A small distance for each field that differs, so that the closer relative wins a tie."""
    return 0.05 * sum(value != getattr(point, name) for name, value in problem.fields().items())
