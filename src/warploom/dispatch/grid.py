"""Which measured point speaks for a problem that has no entry of its own."""

import dataclasses
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from warploom.dispatch.tables import Card, Entry, Table
from warploom.library import Problem, to_record
from warploom.operators.conv.problem import Conv2d
from warploom.operators.dot.problem import Dot
from warploom.operators.matmul.problem import Matmul

# Distances are in doublings, summed over the sizes. Past this one a point says too little.
MAX_DISTANCE = 3.0
_FEW_ROWS = 16
LINE_ROWS = 64  # of 16-bit numbers, that fill a line of L2


def round_rows(problem: Problem) -> Problem:
    """The problem with M rounded up to the top of its bucket.

    Choices are made for the bucket, so a changing token count mostly keeps its kernel. The steps
    follow the tiles' heights, and so rounding seldom adds a tile. Where M is the length of A's
    rows, it is rounded only as far as leaves them aligned no better than they are.
    """
    if isinstance(problem, Conv2d):
        return problem
    top = bucket_top(problem.m)
    if isinstance(problem, Matmul) and problem.trans_a and top > problem.m:
        top -= math.gcd(problem.m, LINE_ROWS) % LINE_ROWS
    return problem if top == problem.m or top > 1 << 30 else dataclasses.replace(problem, m=top)


def bucket_top(rows: int) -> int:
    if rows <= 16:
        return 1 << (rows - 1).bit_length() if rows else 0
    step = 16 if rows <= 64 else 32 if rows <= 128 else 64
    step = max(step, 1 << (rows - 1).bit_length() >> 5)
    return -(-rows // step) * step


class Grid:
    """The points that speak for one card: its own, and those of cards with the same chip.

    A point in an earlier table replaces the same point in a later one.
    """

    def __init__(self, tables: Sequence[Table], card: Card) -> None:
        kin = [t for t in tables if (t.card.capability, t.card.sms) == (card.capability, card.sms)]
        self._tables = sorted(kin, key=lambda table: table.card != card)
        self._points: dict[str, list[tuple[tuple[float, ...], Table, int]]] = {}
        for table in self._tables:
            for index, record in enumerate(table.records()):
                self._points.setdefault(record["op"], []).append((_place(record), table, index))

    def near(self, problem: Problem) -> Iterator[tuple[Entry, Table]]:
        """The points of the problem's kind within reach, nearest first."""
        w, x, y, z = _place(to_record(problem))
        reach = []
        for (a, b, c, d), table, index in self._points.get(problem.op, ()):
            apart = abs(a - w) + abs(b - x) + abs(c - y) + abs(d - z)
            if apart <= MAX_DISTANCE and _akin(table.entry(index).problem, problem):
                entry = table.entry(index)
                reach.append((apart + _unlikeness(entry.problem, problem), entry, table))
        reach.sort(key=lambda point: (not point[1].measured, point[0]))
        return ((entry, table) for _, entry, table in reach)


def distance(one: Problem, other: Problem) -> float:
    places = zip(_place(to_record(one)), _place(to_record(other)), strict=True)
    return sum(abs(a - b) for a, b in places)


def _place(record: Mapping[str, Any]) -> tuple[float, ...]:
    if record["op"] == "conv2d":
        pixels = record["batch"] * record["size"][0] * record["size"][1]
        sizes = pixels, record["out_channels"], record["in_channels"], 1
    else:
        sizes = record["m"], record.get("n", 1), record["k"], record.get("batch", 1)
    return tuple([math.log2(size or 1) for size in sizes])


def _akin(point: Problem, problem: Problem) -> bool:
    """With few rows, the layout too decides which kernels there are."""
    same = _kind(point) == _kind(problem)
    if isinstance(point, Matmul) and isinstance(problem, Matmul) and problem.m <= _FEW_ROWS:
        return same and (point.trans_a, point.trans_b) == (problem.trans_a, problem.trans_b)
    return same


def _kind(problem: Problem) -> Hashable:
    """What a point must share with a problem, because it changes which kernels there are."""
    match problem:
        case Matmul():
            modes = problem.scale_a == "block", problem.activation == "swiglu"
            return problem.a.size_bytes, problem.unaligned, problem.fast_accumulate, modes
        case Conv2d():
            window = problem.filter, problem.stride, problem.dilation
            return problem.dtype.size_bytes, window, problem.groups, problem.channels_last
        case Dot():
            return problem.a.size_bytes, problem.unaligned


def _unlikeness(point: Problem, problem: Problem) -> float:
    """A small distance for each field that differs, so that the closer relative wins a tie."""
    fields = dataclasses.fields(problem)
    return 0.05 * sum(getattr(point, f.name) != getattr(problem, f.name) for f in fields)
