"""Steps on reductions: moving the initial store out, and giving iterations partial results."""

import math

import numpy as np

from warploom import analysis, ir
from warploom.ir import walk
from warploom.ir.exprs import arithmetic_type
from warploom.schedule import loops, tree
from warploom.schedule.tree import refuse


def decompose_reduction(proc: ir.Proc, buffer: str, at: str) -> ir.Proc:
    tree.find_buffer(proc, buffer)
    loop, _ = tree.find_loop(proc, at)
    what = f"decompose the reduction into `{buffer}` at `{at}`"
    every = [a for a in analysis.accesses(proc.body) if a.buffer.name == buffer and a.writes]
    updates = [access for access in tree.within(every, (loop,)) if access.reduce]
    if not updates:
        refuse(f"{what}: nothing in that loop updates it", loop, "Name a loop around the `+=`.")
    inits = [a for a in every[: every.index(updates[0])] if not a.reduce]
    if not inits:
        refuse(f"{what}: no store starts it", updates[0].stmt, "There is nothing to move.")
    if not tree.within(inits, (loop,)):
        return proc  # reorder has moved it out already
    shared = [a for a, b in zip(inits[-1].loops, updates[0].loops, strict=False) if a is b]
    for around in reversed(shared[next(n for n, s in enumerate(shared) if s is loop) :]):
        body = tree.find_loop(proc, around.var.name)[0].body
        place = next(n for n, stmt in enumerate(body) if _updates(stmt, buffer))
        if buffer not in {written.name for written in walk.written(body[:place])}:
            refuse(
                f"{what}: the initial store and the update stand under one condition",
                inits[-1].stmt,
                "Give each its own wl.when.",
            )
        proc = loops.distributed(proc, around.var.name, body[:place], ())
    return proc


def _updates(stmt: ir.Stmt, buffer: str) -> bool:
    return any(a.reduce and a.buffer.name == buffer for a in analysis.accesses((stmt,)))


def rfactor(proc: ir.Proc, loop: str, name: str | None = None) -> ir.Proc:
    old, around = tree.find_loop(proc, loop)
    what = f"rfactor `{loop}`"
    depth = len(tree.loops_of(around))
    every = analysis.accesses(proc.body)
    inside = [access for access in tree.within(every, (old,)) if access.scope <= depth]
    updates = [
        a for a in inside if a.reduce and not any(old.var in walk.variables(i) for i in a.indices)
    ]
    if not updates:
        refuse(
            f"{what}: it reduces nothing, for no element is updated by all of its iterations",
            analysis.carried(every, old) or old,
            "Name a loop around a `+=`, wl.maximum or wl.minimum whose target it does not index.",
        )
    first, target = updates[0], updates[0].buffer
    for access in inside:
        if access.buffer == target and not access.commutes_with(first):
            found = analysis.carried([first, access], old, commuting=True)
            refuse(
                f"{what}: the order of its updates to `{target.name}` matters",
                found or access.stmt,
                "Reduce in a float32 or integer buffer, and use it only after the loop.",
            )
    if not isinstance(old.extent, ir.Const):
        refuse(f"{what}: its extent is not fixed", old, "Split it, and rfactor the inner loop.")

    # Partial results live across the reduction loops around this one, and are combined once.
    top = old
    for parent in reversed(
        around[
            max(
                n for n in range(len(around) + 1) if len(tree.loops_of(around[:n])) <= first.scope
            ) :
        ]
    ):
        if not isinstance(parent, ir.For) or parent.kind not in ("serial", "unroll"):
            break
        uses = [a for a in tree.within(every, (parent,)) if a.buffer == target]
        if len(parent.body) > 1 or any(
            parent.var in walk.variables(i) for a in uses for i in a.indices
        ):
            break
        top = parent
    uses = [access for access in inside if access.buffer == target]
    inner = tree.bound_variables((top,))
    box = analysis.box_of(uses, first.depth(top) or 0, inner)
    shape = [old.extent, *(box.shape[dim] for dim in box.moving)]
    if not all(isinstance(extent, ir.Const) for extent in shape):
        refuse(
            f"{what}: each iteration updates a part of `{target.name}` whose size is not fixed",
            first.stmt,
            f"Move the loops that index `{target.name}` outside `{loop}` with reorder.",
        )
    names, simplify = tree.Names(proc), tree.simplifier(proc)
    shape[0] = ir.Const(max(old.extent.value, 1))
    partial = ir.Buffer(
        names.claim(name, f"{target.name}_partial"), target.dtype, tuple(shape), "local"
    )

    def own(indices: tuple[ir.Expr, ...]) -> tuple[ir.Expr, ...]:
        return (old.var, *(simplify(indices[dim] - box.origin[dim]) for dim in box.moving))

    def sweep(suffix: str) -> tuple[list[ir.Var], ir.Load]:
        hints = [loop, *(f"{partial.name}_{n}" for n in range(len(box.moving)))]
        indices = [ir.Var(names.fresh(hint + suffix)) for hint in hints]
        return indices, ir.Load(partial, tuple(indices))

    source, reduce = first.stmt.source, first.stmt.reduce  # type: ignore[union-attr]
    indices, cell = sweep("_init")
    start = ir.Store(partial, cell.indices, _identity(reduce, target.dtype), source=source)
    init = tree.nest(indices, shape, (start,), source)
    work = tree.reindexed((top,), target.name, partial, own, (None, *box.moving))
    indices, cell = sweep("_tail")
    element = ir.View(target, box.origin, tuple(shape[1:]), box.moving).indices(indices[1:])
    value = ir.cast(cell, arithmetic_type(target.dtype))
    combine = ir.Store(target, element, value, reduce, source=source)
    outside = [a for a in tree.loops_of(around) if a.var not in inner]
    context = [*outside, *(ir.For(v, n, ()) for v, n in zip(indices, shape, strict=True))]
    tests = [
        g
        for g in tree.conjuncts(*first.guards)
        if not (walk.variables(g) & inner or tree.loads(g))
        and all(g in tree.conjuncts(*use.guards) for use in uses)
    ]
    tests += [
        t
        for t in analysis.in_bounds(target, element)
        if not analysis.always(t, context, tests, first.loaded)
    ]
    tail = tree.nest(indices, shape, tree.guarded(tree.conjunction(tests), (combine,)), source)
    return tree.replaced(proc, top, (ir.Alloc(partial, source=source), *init, *work, *tail))


def _identity(reduce: str | None, dtype: ir.DType) -> ir.Const:
    if reduce == "add":
        return ir.const(0, dtype)
    if dtype.is_float:
        return ir.const(math.inf if reduce == "min" else -math.inf, dtype)
    limits = np.iinfo(dtype.numpy)
    return ir.const(limits.max if reduce == "min" else limits.min, dtype)
