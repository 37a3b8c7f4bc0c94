"""Leaping over the middle of a loop, so that following a warp costs the same at any size.

After three iterations, a comparison that can end the loop has shown whether it closes in by a
fixed step, and so how many iterations are left. Registers that move by a fixed step are moved to
just before the end, and the iterations that were seen count for those that were not.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from warploom.diagnosis.registers import Value, active, each
from warploom.diagnosis.semantics import MASK, signed

WATCHED = 3
_LARGEST_STRIDE = 1 << 26  # a register that moves faster is a hash, and may wrap unseen


class Iteration(NamedTuple):
    """The state at the end of an iteration."""

    values: Mapping[str, Value]
    gaps: Sequence[Value]
    lanes: int
    events: int  # how many the warp had recorded


@dataclass(slots=True)
class Loop:
    """The instructions from `head` to the backward branch at `tail`, while a warp is in them."""

    head: int
    tail: int
    laps: list[Iteration] = field(default_factory=list)
    gaps: list[Value] = field(default_factory=list)  # of this iteration's ways out
    blind: bool = False  # some way out depends on what is not known
    leaving: bool = False  # so the next such way is taken

    def holds(self, index: int | None) -> bool:
        return index is not None and self.head <= index <= self.tail


def iterations_left(laps: Sequence[Iteration]) -> int | None:
    """How many can pass before a way out may open, or None if none is seen to be closing in."""
    if len({(lap.lanes, len(lap.gaps)) for lap in laps}) > 1:
        return 0
    least = math.inf
    for gaps in zip(*(lap.gaps for lap in laps), strict=True):
        if None in gaps:
            continue
        for first, second, third in zip(*(active(gap, laps[0].lanes) for gap in gaps), strict=True):
            step = third - second
            if step != second - first:
                return 0
            if step * third < 0 or (step and not third):
                least = min(least, max(abs(third) // abs(step) - 1, 0))
    return None if least == math.inf else int(least)


def leap(laps: Sequence[Iteration], most: int) -> tuple[int, dict[str, Value]]:
    """Up to `most` iterations ahead: how many, and the registers that have changed by then.

    It stops before a register wraps, since the carry must reach the upper half of an address.
    """
    first, second, third = (lap.values for lap in laps)
    strides: dict[str, Value] = {}
    for name, value in third.items():
        if value == second.get(name) or not name.startswith(("R", "UR", "stack")):
            continue
        stride = each(_difference, value, second.get(name))
        if stride is None or stride != each(_difference, second.get(name), first.get(name)):
            continue
        strides[name] = stride
        for word, step in zip(*(active(v, laps[-1].lanes) for v in (value, stride)), strict=True):
            if 0 < abs(step) < _LARGEST_STRIDE:
                most = min(most, (MASK - word if step > 0 else word) // abs(step))
    return most, {
        name: each(lambda word, step: word + most * step & MASK, third[name], stride)
        for name, stride in strides.items()
    }


def _difference(later: int, earlier: int) -> int:
    return signed(later - earlier)
