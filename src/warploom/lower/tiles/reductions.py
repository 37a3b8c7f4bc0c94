"""Writes out a reduction: within each thread, then its warp, its team and its cluster.

The order is fixed, and every holder of a result combines the same values in the same pairs, so all
of them get the same bits.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from warploom import ir, isa, lang
from warploom.ir import pseudo, walk
from warploom.isa.encoding import layout_of
from warploom.lower.tiles import digits
from warploom.lower.tiles.exchange import Exchange
from warploom.lower.tiles.teams import Teams

_COMBINE: dict[str, Callable[[Any, Any], Any]] = {
    "wl.sum": operator.add,
    "wl.max": lang.maximum,
    "wl.min": lang.minimum,
}
_CHAINS = 4  # independent ones, so that no step waits for the result of the last


class Reduction:
    def __init__(self, call: ir.Call, teams: Teams, in_loop: bool) -> None:
        self.src, self.out = walk.views(call)
        self.name, self.teams, self.in_loop = call.callee.name, teams, in_loop
        self.axes = pseudo.options(call)["axis"]
        self.over_cluster = pseudo.options(call)["cluster"] and teams.grid.cluster > 1
        self.layout = layout_of(self.src.buffer)
        self.result_layout = digits.reduced(self.layout, self.axes)
        along = [digit for axis in self.axes for digit in self.layout.dims[axis]]
        self.lanes, self.warps = _split_at_warp(digits.on_threads(along))

    def write(self, exchange: Exchange | None = None) -> None:
        result = lang.Array(self.out)
        if self.result_layout != layout_of(self.out.buffer):
            shape, layout = self.result_layout.shape, self.result_layout
            result = lang.alloc(self.out.dtype, *shape, space="fragment", layout=layout)
        totals = digits.registers_of(result.view.buffer)
        self.within_warps(totals)
        if self.warps:
            self.across_warps(totals)
        if self.in_loop and (self.warps or exchange):  # this turn's reads precede the next's writes
            self.teams.sync()
        if exchange:
            self.gather(totals, exchange.trade(totals))
        if result.view is not self.out:
            lang.Array(self.out)[...] = result[tuple(map(slice, self.out.extents))]

    def within_warps(self, totals: lang.Array) -> None:
        registers = digits.registers_of(self.src.buffer)
        kept = [axis for axis in range(len(self.layout.dims)) if axis not in self.axes]
        masks = [d.stride << bit for d in self.lanes for bit in range(d.extent.bit_length() - 1)]
        for first, indices in digits.held_elements([self.layout.dims[axis] for axis in kept]):
            values = []
            for offset, along in self.line():
                inside = digits.within(self.src, dict(zip(kept, indices, strict=True)) | along)
                element = lang.cast(registers[first + offset], self.out.dtype)
                values.append(lang.select(inside, element, self.identity()))
            total = self.combined(values)
            for mask in masks:
                total = lang.let(_COMBINE[self.name](total, isa.shuffle_xor(total, mask)))
            totals[self.result_layout.position(indices, "register")] = total

    def line(self) -> Iterator[tuple[int, dict[int, Any]]]:
        """This thread's elements of one line: their register offsets, and indices by axis."""
        along = [(axis, digit) for axis in self.axes for digit in self.layout.dims[axis]]
        choices: list[Any] = [
            range(digit.extent) if digit.axis == "register" else [digits.thread_number([digit])]
            for _, digit in along
        ]
        for values in itertools.product(*choices):
            offset, indices = 0, dict.fromkeys(self.axes, 0)
            for (axis, digit), value in zip(along, values, strict=True):
                indices[axis] = indices[axis] * digit.extent + value
                offset += value * digit.stride if digit.axis == "register" else 0
            yield offset, indices

    def across_warps(self, totals: lang.Array) -> None:
        parts = self.scratch(digits.count(self.warps))
        with lang.when(digits.thread_number([*self.layout.replicas, *self.lanes]) == 0):
            for register, indices in digits.held_elements(self.result_layout.dims):
                parts[(*indices, digits.thread_number(self.warps))] = totals[register]
        self.teams.sync()
        self.gather(totals, parts)

    def scratch(self, count: int) -> lang.Array:
        """This team's shared memory for `count` partial results of each element."""
        shape = (self.teams.count, *self.result_layout.shape, count)
        return lang.alloc(self.out.dtype, *shape, space="shared", name="parts")[self.teams.index]

    def gather(self, totals: lang.Array, parts: lang.Array) -> None:
        for register, indices in digits.held_elements(self.result_layout.dims):
            values = [parts[(*indices, part)] for part in range(parts.shape[-1])]
            totals[register] = self.combined(values)

    def combined(self, values: Sequence[Any]) -> lang.Value:
        combine = _COMBINE[self.name]
        chains = (values[first::_CHAINS] for first in range(min(_CHAINS, len(values))))
        ends = [functools.reduce(combine, chain) for chain in chains]
        while len(ends) > 1:
            ends = [functools.reduce(combine, ends[n : n + 2]) for n in range(0, len(ends), 2)]
        return lang.let(ends[0], "total")

    def identity(self) -> lang.Value:
        dtype = self.out.dtype
        limits = (-math.inf, math.inf) if dtype.is_float else _integer_limits(dtype)
        value = {"wl.sum": 0, "wl.max": limits[0], "wl.min": limits[1]}[self.name]
        return lang.Value(ir.const(value, dtype))


def _split_at_warp(spread: Sequence[ir.Digit]) -> tuple[list[ir.Digit], list[ir.Digit]]:
    """The parts of thread digits that shuffles can cross, and the parts that need shared memory."""
    lanes, warps = [], []
    for extent, stride, axis in spread:
        inner = math.gcd(extent, 32 // stride) if 32 % stride == 0 else 1
        lanes += [ir.Digit(inner, stride, axis)] * (inner > 1)
        warps += [ir.Digit(extent // inner, stride * inner, axis)] * (extent > inner)
    return lanes, warps


def _integer_limits(dtype: ir.DType) -> tuple[int, int]:
    limits = np.iinfo(dtype.numpy)
    return int(limits.min), int(limits.max)
