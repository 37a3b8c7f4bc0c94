"""Tiles that a team of threads loads together: by `cp.async` where it can, else one by one."""

import math
from collections.abc import Iterator, Mapping

from warploom import ir, isa, lang
from warploom.ir import walk
from warploom.lang.builder import current
from warploom.schedule import tree
from warploom.schedule.pipelining import nests
from warploom.schedule.pipelining.fills import Fill
from warploom.schedule.pipelining.slots import StageBuffers

_IN_FLIGHT = 8  # loads that a thread issues before it waits for the first


def gather(
    fill: Fill,
    slots: StageBuffers,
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


def vector_elements(fill: Fill, slots: StageBuffers, facts: ir.Facts) -> int:
    """How many elements one `cp.async` can move; 0 if the tile is no copy that it can make."""
    copy, dim = fill.copied(), fill.along_memory()
    if copy is None or dim is None or dim != slots.order[-1]:
        return 0
    size = copy[1].dtype.size_bytes
    widths = (n // size for n in (16, 8, 4) if n >= size and fill.tile.extents[dim] * size % n == 0)
    return next((n for n in widths if _has_runs(*copy, fill.indices[dim], n, facts)), 0)


def _has_runs(
    conditions: list[ir.Expr], element: ir.Load, var: ir.Var, width: int, facts: ir.Facts
) -> bool:
    """Whether each `width` values of `var` read one aligned run, which only a row's end can cut."""
    inner, lane = element.buffer.contiguous_dim, ir.Var("#lane")
    if inner is None or not nests.rows_align(element.buffer, width * element.dtype.size_bytes):
        return False
    known = ir.Facts({**facts.ranges, lane: (0, width - 1)})

    def in_run(expr: ir.Expr) -> ir.Expr:
        return known.simplify(walk.substitute_expr(expr, {var: var * width + lane}))

    indices = [in_run(index) for index in element.indices]
    parts = nests.steps_of(indices.pop(inner), [lane])
    tests = [in_run(each) for each in conditions if not nests.holds_in_bounds(each, element, facts)]
    return (
        parts is not None
        and (parts[1] == {lane: 1} or width == 1)
        and known.is_multiple(parts[0], width)
        and not any(lane in walk.variables(expr) for expr in (*indices, *tests))
    )


def copy_async(
    fill: Fill,
    slots: StageBuffers,
    stage: ir.Expr,
    values: Mapping[ir.Var, ir.Expr],
    threads: int,
    facts: ir.Facts,
) -> None:
    copy, width = fill.copied(), vector_elements(fill, slots, facts)
    assert copy is not None
    conditions, element = copy
    inner, shape = element.buffer.contiguous_dim, (ir.Const(width),)
    assert inner is not None
    tests = [each for each in conditions if not nests.holds_in_bounds(each, element, facts)]
    indices = nests.at_only_index(element.buffer, element.indices)
    tests += [
        ir.op("eq", old, 0) for old, new in zip(element.indices, indices, strict=True) if old != new
    ]
    valid = tree.conjunction(tests)
    dims = [dim for dim in slots.order if dim in fill.indices]
    for places in _shares(fill, dims, width, ir.op("thread_index"), threads):
        at = {**values, **{fill.indices[dim]: place for dim, place in places.items()}}
        origin = tuple(facts.simplify(walk.substitute_expr(i, at)) for i in indices)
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
