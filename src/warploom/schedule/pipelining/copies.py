"""Tiles that a team of threads loads together: by `cp.async` where it can, else one by one."""

import math
from collections.abc import Iterator, Mapping

from warploom import ir, isa, lang
from warploom.ir import walk
from warploom.lang.builder import current
from warploom.schedule import tree
from warploom.schedule.pipelining import nests
from warploom.schedule.pipelining.fills import Fill
from warploom.schedule.pipelining.slots import Slots

_IN_FLIGHT = 8  # loads that a thread issues before it waits for the first


def gather(
    fill: Fill,
    slots: Slots,
    stage: ir.Expr,
    values: Mapping[ir.Var, ir.Expr],
    thread: ir.Expr,
    threads: int,
) -> None:
    """Plain loads and stores, which serve any indices and any expression."""
    dims = sorted(fill.indices, key=lambda dim: (dim == fill.along_memory(), dim))
    for places in _shares(fill, dims, 1, thread, threads, unrolled=_IN_FLIGHT):
        at = {fill.indices[dim]: place for dim, place in places.items()}
        value = walk.substitute_expr(fill.value, {**values, **at})
        store = ir.Store(slots.buffer, slots.element(stage, places), value, source=fill.nest.source)
        current().statements.append(store)


def vector_elements(fill: Fill, slots: Slots, facts: ir.Facts) -> int:
    """How many elements one `cp.async` can move; 0 if the tile is no copy that it can make."""
    copy, dim = fill.copied(), fill.along_memory()
    if copy is None or dim is None or dim != slots.order[-1]:
        return 0
    (conditions, element), var = copy, fill.indices[dim]
    inner = nests.contiguous_dim(element.buffer)
    parts = None if inner is None else nests.steps_of(element.indices[inner], [var])
    moves = sum(var in walk.variables(index) for index in element.indices)
    varying = [condition for condition in conditions if var in walk.variables(condition)]
    if parts is None or parts[1] != {var: 1} or moves > 1:
        return 0
    if not all(nests.holds_in_bounds(condition, element, facts) for condition in varying):
        return 0
    size = element.dtype.size_bytes
    for width in (16 // size, 8 // size, 4 // size):
        starts = (parts[0], fill.tile.shape[dim])
        aligned = width and all(nests.is_multiple(start, width, facts) for start in starts)
        if aligned and nests.rows_align(element.buffer, width * size):
            return width
    return 0


def copy_async(
    fill: Fill,
    slots: Slots,
    stage: ir.Expr,
    values: Mapping[ir.Var, ir.Expr],
    threads: int,
    facts: ir.Facts,
) -> None:
    copy, width = fill.copied(), vector_elements(fill, slots, facts)
    assert copy is not None
    conditions, element = copy
    valid = tree.conjunction(c for c in conditions if not nests.holds_in_bounds(c, element, facts))
    inner, shape = nests.contiguous_dim(element.buffer), (ir.Const(width),)
    assert inner is not None
    dims = [dim for dim in slots.order if dim in fill.indices]
    for places in _shares(fill, dims, width, ir.op("thread_index"), threads):
        at = {**values, **{fill.indices[dim]: place for dim, place in places.items()}}
        origin = tuple(walk.substitute_expr(index, at) for index in element.indices)
        isa.cp_async(
            ir.View(slots.buffer, slots.element(stage, places), shape, (len(slots.order),)),
            ir.View(element.buffer, origin, shape, (inner,)),
            valid=None if valid == tree.TRUE else walk.substitute_expr(valid, at),
        )


def _shares(
    fill: Fill, dims: list[int], width: int, thread: ir.Expr, threads: int, unrolled: int = 0
) -> Iterator[dict[int, ir.Expr]]:
    """Traces a thread's loop over runs of `width` elements. Neighbours take neighbouring runs."""
    extents = [fill.tile.extents[dim] for dim in dims] or [1]
    extents[-1] //= width
    runs = math.prod(extents)
    turns = -(-runs // threads)
    inner = math.gcd(turns, unrolled)
    for batch in lang.loops(batch=turns // inner) if inner < turns else [0]:
        for turn in lang.loops("unroll", turn=inner):
            run = ((turn + batch * inner) * threads).expr + thread
            places = nests.digits(run, extents)
            places[-1] *= width
            if runs % threads == 0:
                yield dict(zip(dims, places, strict=False))
            else:
                with lang.when(ir.op("lt", run, runs)):
                    yield dict(zip(dims, places, strict=False))
