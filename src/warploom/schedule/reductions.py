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
    uses = _reduction(proc, old, len(tree.loops_of(around)))
    first, target = uses[0], uses[0].buffer
    top = _outermost(old, around, uses)
    inner, depth = tree.bound_variables((top,)), first.depth(top) or 0
    box = analysis.box_of(uses, depth, inner)
    shape = (old.extent, *(box.shape[dim] for dim in box.moving))
    if not all(isinstance(extent, ir.Const) and extent.value > 0 for extent in shape):
        refuse(
            f"rfactor `{loop}`: the partial results would have the shape "
            f"({', '.join(map(ir.print_expr, shape))}), which must be fixed and not empty",
            first.stmt,
            f"Split `{loop}` and take its inner half, inside the loops that index `{target.name}`.",
        )
    names, simplify = tree.Names(proc), tree.simplifier(proc)
    partial = ir.Buffer(names.claim(name, f"{target.name}_partial"), target.dtype, shape, "local")
    assert isinstance(first.stmt, ir.Store)
    source, reduce = first.stmt.source, first.stmt.reduce

    def own(indices: tuple[ir.Expr, ...]) -> tuple[ir.Expr, ...]:
        return (old.var, *(simplify(indices[dim] - box.origin[dim]) for dim in box.moving))

    def sweep(suffix: str) -> tuple[ir.Var, ...]:
        hints = [loop, *(f"{partial.name}_{n}" for n in range(len(box.moving)))]
        return tuple(ir.Var(names.fresh(hint + suffix)) for hint in hints)

    cell = sweep("_init")
    start = ir.Store(partial, cell, _identity(reduce, target.dtype), source=source)
    init = tree.nest(cell, shape, (start,), source)
    work = tree.reindexed((top,), target.name, partial, own, (None, *box.moving))

    cell = sweep("_tail")
    element = ir.View(target, box.origin, shape[1:], box.moving).indices(cell[1:])
    value = ir.cast(ir.Load(partial, cell), arithmetic_type(target.dtype))
    context = [*first.loops[:depth], *(ir.For(v, n, ()) for v, n in zip(cell, shape, strict=True))]
    tests = [test for test in tree.common_guards(uses) if not walk.variables(test) & inner]
    bounds = ir.in_bounds(target, element)
    tests += [test for test in bounds if not analysis.always(test, context, tests, first.loaded)]
    combine = (ir.Store(target, element, value, reduce, source=source),)
    tail = tree.nest(cell, shape, tree.guarded(tree.conjunction(tests), combine), source)
    result = tree.replaced(proc, top, (ir.Alloc(partial, source=source), *init, *work, *tail))
    if unset := tree.unset_read(result, tail, uses, depth):
        refuse(
            f"rfactor `{loop}`: combining the results would read {unset}, which may not be set",
            first.stmt,
            f"Set all of `{target.name}` first, or move the loops that index it outside `{loop}`.",
        )
    return result


def _reduction(proc: ir.Proc, loop: ir.For, depth: int) -> list[analysis.Access]:
    """The updates of the buffer that `loop` reduces into, which must be all its uses there."""
    what = f"rfactor `{loop.var.name}`"
    inside = [a for a in tree.within(analysis.accesses(proc.body), (loop,)) if a.scope <= depth]
    first = next((a for a in inside if a.reduce and not _indexes(loop, a)), None)
    if first is None:
        refuse(
            f"{what}: it reduces nothing, for no element is updated by all of its iterations",
            analysis.carried(inside, loop) or loop,
            "Name a loop around a `+=`, wl.maximum or wl.minimum whose target it does not index.",
        )
    uses = [access for access in inside if access.buffer == first.buffer]
    for access in uses:
        if not access.commutes_with(first):
            refuse(
                f"{what}: the order of its updates to `{first.buffer.name}` matters",
                analysis.carried([first, access], loop, commuting=True) or access.stmt,
                "Reduce in a float32 or integer buffer, and use it only after the loop.",
            )
    return uses


def _indexes(loop: ir.For, access: analysis.Access) -> bool:
    return any(loop.var in walk.variables(index) for index in access.indices)


def _outermost(loop: ir.For, around: tree.Path, uses: list[analysis.Access]) -> ir.For:
    """Partial results live across the reduction loops just around `loop`, and are combined once."""
    for parent in reversed(around):
        if not isinstance(parent, ir.For) or parent.kind not in ("serial", "unroll"):
            break
        if len(parent.body) > 1 or any(_indexes(parent, use) for use in uses):
            break
        loop = parent
    return loop


def _identity(reduce: str | None, dtype: ir.DType) -> ir.Const:
    if reduce == "add":
        return ir.const(0, dtype)
    if dtype.is_float:
        return ir.const(math.inf if reduce == "min" else -math.inf, dtype)
    limits = np.iinfo(dtype.numpy)
    return ir.const(limits.max if reduce == "min" else limits.min, dtype)
