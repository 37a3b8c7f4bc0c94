"""Steps that reshape loop nests: split, fuse, reorder and unroll."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

from warploom import analysis, ir
from warploom.errors import ScheduleError
from warploom.ir import walk
from warploom.schedule import tree
from warploom.schedule.tree import refuse

MAX_UNROLL = 4096


def split(proc: ir.Proc, loop: str, factor: int, into: Sequence[str] | None = None) -> ir.Proc:
    old, _ = tree.find_loop(proc, loop)
    factor = tree.whole_number(factor, f"the factor that splits `{loop}`", 1)
    _require_plain(old, "split")
    outer, inner = tree.Names(proc, freed=[loop]).claim_all(into, [f"{loop}o", f"{loop}i"])
    index = outer * factor + inner
    body = walk.substitute(old.body, {old.var: index})
    if not ir.Facts.of(proc).is_multiple(old.extent, factor):
        body = tree.guarded(ir.op("lt", index, old.extent), body)
    shape = (ir.ceil_div(old.extent, factor), ir.Const(factor))
    nest = tree.nest((outer, inner), shape, body, old.source)
    return tree.simplified(tree.replaced(proc, old, nest), outer.name)


def fuse(proc: ir.Proc, *names: str, into: str | None = None) -> ir.Proc:
    if len(names) < 2:
        raise ScheduleError("fuse takes two or more loops, outermost first.")
    for outer, inner in itertools.pairwise(names):
        proc = _through_guards(proc, outer, inner, "fuse")
        parent, child = tree.find_loop(proc, outer)[0], tree.find_loop(proc, inner)[0]
        if len(parent.body) != 1 or parent.body[0] is not child:
            refuse(
                f"fuse `{outer}` and `{inner}`: the second is not the whole body of the first",
                child,
                "Name loops outermost first, and make them neighbours with reorder or "
                "decompose_reduction.",
            )
    band = [tree.find_loop(proc, name)[0] for name in names]
    extents = []
    for loop in band:
        _require_plain(loop, "fuse")
        if isinstance(loop.extent, ir.Const):
            extents.append(max(loop.extent.value, 0))
        elif loop is not band[0]:
            refuse(
                f"fuse `{loop.var.name}` into an outer loop: its extent, "
                f"{ir.print_expr(loop.extent)}, is not fixed",
                loop,
                "Put it outermost with reorder, or trace with that size fixed.",
            )
    if math.prod(extents) >= 2**31:
        refuse(f"fuse {names}: that makes 2**31 iterations or more", band[0], "Fuse fewer.")
    var = ir.Var(tree.Names(proc, freed=names).claim(into, "_".join(names)))
    values, weight = {}, 1
    for loop in reversed(band[1:]):
        extent = extents.pop()
        values[loop.var] = var // max(weight, 1) % max(extent, 1)
        weight *= extent
    values[band[0].var] = var // max(weight, 1)
    body = walk.substitute(band[-1].body, values)
    fused = ir.For(var, band[0].extent * weight, body, source=band[0].source)
    return tree.simplified(tree.replaced(proc, band[0], (fused,)), var.name)


def unroll(proc: ir.Proc, loop: str) -> ir.Proc:
    old, _ = tree.find_loop(proc, loop)
    if old.kind != "unroll":
        _require_plain(old, "unroll")
    if not isinstance(old.extent, ir.Const) or old.extent.value > MAX_UNROLL:
        refuse(
            f"unroll `{loop}`: its extent is {ir.print_expr(old.extent)}, and must be fixed and at "
            f"most {MAX_UNROLL}",
            old,
            "Split it, and unroll the inner loop.",
        )
    return tree.replaced(proc, old, (dataclasses.replace(old, kind="unroll"),))


def reorder(proc: ir.Proc, *names: str) -> ir.Proc:
    found = [tree.find_loop(proc, name) for name in names]
    if len(set(names)) != len(names) or not names:
        raise ScheduleError(f"reorder names each of its loops once, and was given {names}.")
    deepest, around = max(found, key=lambda pair: len(pair[1]))
    order = [loop.var.name for loop in (*tree.loops_of(around), deepest)]
    for loop, _ in found:
        if loop.var.name not in order:
            refuse(
                f"reorder `{loop.var.name}` and `{deepest.var.name}`: neither is inside the other",
                loop,
                "Name loops of one nest.",
            )
    given = iter(names)
    wanted = [next(given) if name in names else name for name in order]
    # Move each loop outwards by swaps, outermost first. In that sequence every intermediate order
    # is legal if the final one is.
    for place, name in enumerate(wanted):
        for above in reversed(order[place : order.index(name)]):
            proc = _swapped(_isolated(proc, above, name), above, name)
        order.remove(name)
        order.insert(place, name)
    return proc


def _swapped(proc: ir.Proc, above: str, below: str) -> ir.Proc:
    (outer, around), (inner, _) = tree.find_loop(proc, above), tree.find_loop(proc, below)
    what = f"move loop `{below}` outside `{above}`"
    if outer.var in walk.variables(inner.extent):
        refuse(f"{what}: its extent depends on `{above}`", inner, "Guard it with wl.when instead.")
    for loop in (outer, inner):
        _require_steady(loop, what, (outer,))
    depth = len(tree.loops_of(around))
    inside = tree.within(analysis.accesses(proc.body), inner.body)

    def reversed_pair(first: analysis.Point, second: analysis.Point) -> str:
        forward = analysis.earlier(first, (outer.var,), second, (outer.var,))
        return analysis.all_of(
            [forward, analysis.earlier(second, (inner.var,), first, (inner.var,))]
        )

    for a, b in analysis.conflicting(inside, inside, depth, commuting=True):
        if found := analysis.collision(a, b, depth, reversed_pair):
            refuse(
                f"{what}: that reverses two iterations which touch the same element",
                found,
                f"Keep `{above}` outside `{below}`, or write the results to another buffer.",
            )
    turned = dataclasses.replace(inner, body=(dataclasses.replace(outer, body=inner.body),))
    return tree.replaced(proc, outer, (turned,))


def _isolated(proc: ir.Proc, outer: str, inner: str) -> ir.Proc:
    """Makes `inner` the whole body of `outer`, by moving its neighbours to loops of their own."""
    proc = _through_guards(proc, outer, inner, "reorder")
    loop = tree.find_loop(proc, outer)[0]
    place = tree.position(loop.body, tree.find_loop(proc, inner)[0])
    return distributed(proc, outer, loop.body[:place], loop.body[place + 1 :])


def distributed(proc: ir.Proc, name: str, head: ir.Block, tail: ir.Block) -> ir.Proc:
    """Moves the `head` and `tail` of a loop's body to loops `{name}_init` and `{name}_tail`."""
    if not head and not tail:
        return proc
    loop, around = tree.find_loop(proc, name)
    parts = [head, loop.body[len(head) : len(loop.body) - len(tail)], tail]
    what = f"run the statements of loop `{name}` in separate loops"
    _require_steady(loop, what, (loop,))
    depth, every = len(tree.loops_of(around)), analysis.accesses(proc.body)

    def earlier_iteration(first: analysis.Point, second: analysis.Point) -> str:
        return analysis.earlier(first, (loop.var,), second, (loop.var,))

    for before, after in itertools.combinations([tree.within(every, part) for part in parts], 2):
        for a, b in analysis.conflicting(after, before, depth, commuting=True):
            if found := analysis.collision(a, b, depth, earlier_iteration):
                refuse(
                    f"{what}: a later iteration depends on an earlier one",
                    found,
                    f"Allocate `{a.buffer.name}` inside `{name}` if it is each iteration's own.",
                )
    lifted, parts = _lifted(parts, loop)
    names, result = tree.Names(proc), list(lifted)
    for part, suffix in zip(parts, ("_init", "", "_tail"), strict=True):
        copy: ir.Block = (dataclasses.replace(loop, body=part),)
        if part or not suffix:
            result += tree.renamed(copy, suffix, names) if suffix else copy
    return tree.replaced(proc, loop, tuple(result))


def _lifted(parts: list[ir.Block], loop: ir.For) -> tuple[ir.Block, list[ir.Block]]:
    """Buffers, of one copy an iteration, for the names that one part binds and a later uses."""
    lifted: list[ir.Stmt] = []
    for number in range(len(parts)):
        for name in [n for s in parts[number] if not walk.blocks(s) for n in walk.bound_names(s)]:
            if not any(name in tree.mentioned(part) for part in parts[number + 1 :]):
                continue
            own = parts[number]
            place, stmt = next((n, s) for n, s in enumerate(own) if name in walk.bound_names(s))
            if isinstance(stmt, ir.Let):
                buffer = ir.Buffer(name, stmt.var.dtype, (), "local")
                store = ir.Store(buffer, (), stmt.value, source=stmt.source)
                parts[number] = (*own[:place], store, *own[place + 1 :])
                parts = [walk.substitute(p, {stmt.var: ir.Load(buffer, ())}) for p in parts]
            else:
                assert isinstance(stmt, ir.Alloc)
                buffer = stmt.buffer
                parts[number] = (*own[:place], *own[place + 1 :])
            results = [tree.expanded(part, buffer, loop) for part in parts]
            lifted.append(ir.Alloc(results[0][0], source=stmt.source))
            parts = [part for _, part in results]
    return tuple(lifted), parts


def _through_guards(proc: ir.Proc, outer: str, inner: str, step: str) -> ir.Proc:
    """Sinks the conditions that stand between two loops inside the inner one."""
    while True:
        around = tree.find_loop(proc, inner)[1]
        if not around or not isinstance(branch := around[-1], ir.If):
            return proc
        read = {load.buffer for load in tree.loads(branch.condition)}
        sunk = tree.guarded(branch.condition, branch.body)
        sunk += tree.guarded(ir.op("not", branch.condition), branch.otherwise)
        changed = tree.replaced(proc, branch, sunk)
        if read & walk.written((branch,)) or len(tree.find_loop(changed, inner)[1]) == len(around):
            refuse(
                f"{step} `{outer}` and `{inner}`: the condition between them cannot move inside",
                branch,
                "Test it in the innermost loop, on a value that the loop does not change.",
            )
        proc = changed


def _require_plain(loop: ir.For, step: str) -> None:
    if loop.kind != "serial":
        refuse(
            f"{step} `{loop.var.name}`: it is already a {loop.kind} loop",
            loop,
            f"Apply {step} before bind, unroll and vectorize, and to another loop than theirs.",
        )
    _require_steady(loop, f"{step} `{loop.var.name}`", (loop,))


def _require_steady(loop: ir.For, what: str, region: ir.Block) -> None:
    """An extent is read once, and steps read it again, so nothing may change it meanwhile."""
    read = {load.buffer for load in tree.loads(loop.extent)}
    if read and read & walk.written(region):
        refuse(
            f"{what}: the extent of `{loop.var.name}` is read from a buffer that changes",
            loop,
            "Name the extent with wl.let before the nest.",
        )
