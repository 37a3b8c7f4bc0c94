"""Collapsing a call's many leading dimensions into the few that a kernel has."""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from warploom.library import Strided


@dataclass(frozen=True, slots=True)
class Axis:
    """A dimension that several operands share, with each one's stride along it, by base."""

    extent: int
    strides: Mapping[str, int]


def leading_axes(operands: Iterable[Strided], rank: int) -> list[Axis]:
    """The first `rank` dimensions of the operands, as few axes as can be, longest last.

    The output is one of the operands, so the order of the axes is free.
    """
    operands = list(operands)
    axes = [
        Axis(extent, {operand.base: operand.strides[dim] for operand in operands})
        for dim, extent in enumerate(operands[0].shape[:rank])
        if extent != 1
    ]
    if any(axis.extent == 0 for axis in axes):
        return [Axis(math.prod(axis.extent for axis in axes), axes[-1].strides)]
    while True:
        for first, second in itertools.combinations(range(len(axes)), 2):
            if both := joined(axes[first], axes[second]):
                axes[first] = both
                del axes[second]
                break
        else:
            return sorted(axes, key=lambda axis: axis.extent)


def joined(first: Axis, second: Axis) -> Axis | None:
    """One axis that visits the same elements as the two, if there is one."""
    for outer, inner in (first, second), (second, first):
        steps = inner.strides.items()
        if outer.extent == 1 or all(outer.strides[b] == step * inner.extent for b, step in steps):
            return Axis(outer.extent * inner.extent, inner.strides)
    return None


def inside(loops: Iterable[Axis], operand: Strided) -> Strided:
    """The operand with only as much alignment as it has at every position along the loops."""
    steps = (loop.strides.get(operand.base, 0) * operand.dtype.size_bytes for loop in loops)
    return replace(operand, alignment_bytes=math.gcd(operand.alignment_bytes, *steps))


def along(axis: Axis, operand: Strided, rank: int) -> Strided:
    """The operand with `axis` in place of its first `rank` dimensions."""
    shape, strides = operand.shape[rank:], operand.strides[rank:]
    return replace(
        operand, shape=(axis.extent, *shape), strides=(axis.strides[operand.base], *strides)
    )


def unit_axis(operands: Iterable[Strided]) -> Axis:
    return Axis(1, {operand.base: 0 for operand in operands})


def collapsed(
    operands: Mapping[str, Strided], rank: int
) -> tuple[dict[str, Strided], tuple[Axis, ...]]:
    """The operands with one dimension for their first `rank`, and loops for what does not fit."""
    *loops, longest = leading_axes(operands.values(), rank) or [unit_axis(operands.values())]
    merged = {name: along(longest, inside(loops, x), rank) for name, x in operands.items()}
    return merged, tuple(loops)
