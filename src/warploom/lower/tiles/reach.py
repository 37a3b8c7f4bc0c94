"""Where in memory one thread's elements of a tile lie, and which of them it may touch.

An element's place is the thread's first plus offsets that are constants once loops unroll. So each
element costs one comparison with a constant, for each edge that the tile may cross.
"""

from collections.abc import Sequence
from typing import Any

from warploom import ir, lang
from warploom.ir.dtypes import i64
from warploom.lang import Value
from warploom.lower.tiles import digits


def edges_of(memory: ir.View) -> list[ir.Bound]:
    """The view's bounds, and in global memory its array's own."""
    shape = memory.buffer.shape if memory.buffer.space == "global" else ()
    return [*memory.bounds, *(ir.Bound(dim, ir.Const(0), n) for dim, n in enumerate(shape))]


class Reach:
    """`dims` are the tile's digits, perhaps padded. Only a `chosen` thread touches anything."""

    def __init__(
        self, memory: ir.View, dims: Sequence[digits.Digits], chosen: Value, facts: ir.Facts
    ) -> None:
        self.memory, firsts = memory, digits.first_indices(dims)
        origin = memory.indices([first.expr for first in firsts])
        self.starts: list[tuple[int, Value]] = []  # an axis, and the least offset along it
        self.ends: list[tuple[int, Value]] = []
        for axis, extent in enumerate(memory.extents):
            if extent < digits.count(dims[axis]):
                self.ends.append((axis, lang.let(extent - firsts[axis], "end")))

        def is_possible(condition: ir.Expr) -> bool:
            return bool(facts.bounds(facts.simplify(condition))[1])

        exists: Any = chosen.expr
        for dim, start, stop in edges_of(memory):
            if dim not in memory.dims:
                exists &= ir.op("le", start, origin[dim]) & ir.op("lt", origin[dim], stop)
                continue
            axis = memory.dims.index(dim)
            if is_possible(ir.op("lt", memory.origin[dim], start)):
                self.starts.append((axis, lang.let(Value(start - origin[dim]), "start")))
            if is_possible(ir.op("lt", stop, memory.origin[dim] + memory.shape[axis])):
                self.ends.append((axis, lang.let(Value(stop - origin[dim]), "end")))
        self.exists = Value(_named(facts.simplify(exists), "exists"))
        # In 64 bits, a constant offset becomes part of the instruction's address.
        is_global = memory.buffer.space == "global"
        self.origin = [_named(ir.cast(x, i64), "first") if is_global else x for x in origin]

    def includes(self, offsets: Sequence[Value]) -> Value:
        inside = self.exists
        for axis, start in self.starts:
            inside &= offsets[axis] >= start
        for axis, end in self.ends:
            inside &= offsets[axis] < end
        return inside

    def vector(self, offsets: Sequence[Value], axis: int, length: int) -> ir.View:
        origin = list(self.origin)
        for dim, offset in zip(self.memory.dims, offsets, strict=True):
            origin[dim] += offset.expr
        shape, dims = (ir.Const(length),), (self.memory.dims[axis],)
        return ir.View(self.memory.buffer, tuple(origin), shape, dims)


def _named(expr: ir.Expr, name: str) -> ir.Expr:
    return expr if isinstance(expr, ir.Const) else lang.let(Value(expr), name).expr
