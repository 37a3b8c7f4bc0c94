"""The box around the elements that part of a program touches."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from warploom import ir
from warploom.analysis.accesses import Access
from warploom.ir import walk
from warploom.ir.dtypes import i32
from warploom.ir.simplify import from_linear, linear


@dataclass(frozen=True, slots=True)
class BoundingBox:
    """`moving` lists the dimensions that an inner loop indexes, even a loop that runs once."""

    origin: tuple[ir.Expr, ...]
    shape: tuple[ir.Expr, ...]
    moving: tuple[int, ...]


def box_of(uses: Sequence[Access], depth: int, lets: Collection[ir.Var] = ()) -> BoundingBox:
    """A box around what accesses to one buffer touch, in an iteration of their first `depth` loops.

    `lets` are the other variables that change within such an iteration.

    Each index is cut into an outer part, which goes to the origin as it is, and an inner part,
    whose range is the extent. So `h + kh` stays a sum, whatever the extents. Where the outer parts
    differ, or the inner part has no bound, the box takes the whole dimension.
    """
    inner = {*lets, *(loop.var for use in uses for loop in use.loops[depth:])}
    inner.update(*(use.hidden for use in uses))
    facts = [use.facts() for use in uses]
    origin, shape, moving = [], [], []
    for dim, whole in enumerate(uses[0].buffer.shape):
        parts = [separated(use.indices[dim], inner) for use in uses]
        ranges = [known.bounds(rest) for known, (_, rest) in zip(facts, parts, strict=True)]
        low, high = min(low for low, _ in ranges), max(high for _, high in ranges)
        outer = parts[0][0]
        if math.isfinite(high - low) and all(linear(part) == linear(outer) for part, _ in parts):
            start = from_linear(linear(outer)[0], int(low), i32)
            extent: ir.Expr = ir.Const(int(high - low) + 1)
        else:
            start, extent = ir.Const(0), whole
        origin.append(start)
        shape.append(extent)
        if extent != ir.Const(1) or any(not isinstance(rest, ir.Const) for _, rest in parts):
            moving.append(dim)
    return BoundingBox(tuple(origin), tuple(shape), tuple(moving))


def separated(index: ir.Expr, inner: Collection[ir.Var]) -> tuple[ir.Expr, ir.Expr]:
    """`index` as a part that is the same for all values of `inner`, plus the rest."""
    if index.dtype != i32:
        return ir.Const(0), index
    terms, constant = linear(index)
    outer: ir.Expr = ir.Const(0)
    rest: ir.Expr = ir.Const(constant)
    for term, scale in terms.items():
        nodes = list(walk.subexprs(term))
        if not any(isinstance(n, ir.Load) or (isinstance(n, ir.Var) and n in inner) for n in nodes):
            outer += term * scale
            continue
        match term:
            case ir.Op("floordiv", (dividend, ir.Const(divisor))) if divisor > 0:
                fixed, varying = separated(dividend, inner)
                outer += fixed // divisor * scale
                term = (ir.Facts().simplify(fixed % divisor) + varying) // divisor
        rest += term * scale
    return outer, rest
