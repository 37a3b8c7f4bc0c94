"""`subtotal`: a long sum as a sum of short ones, which keeps more of its low bits."""

import dataclasses

from warploom import analysis, ir
from warploom.ir import walk
from warploom.ir.exprs import arithmetic_type
from warploom.schedule import tree


def subtotal(proc: ir.Proc, buffer: str, at: str, name: str | None = None) -> ir.Proc:
    total = tree.find_alloc(proc, buffer, "subtotal")[0].buffer
    loop, _ = tree.find_loop(proc, at)
    what = f"keep a subtotal of `{buffer}` at `{at}`"
    before = [access for access in analysis.accesses(proc.body) if access.buffer == total]
    uses = tree.within(before, loop.body)
    for use in uses:
        if use.reduce != "add" or total.dtype != arithmetic_type(total.dtype):
            advice = "Name a loop that only adds to it, and sum in float32 or an integer."
            tree.refuse(f"{what}: the order of its updates matters", use.stmt, advice)
    if not uses or ir.Alloc(total) in walk.statements(loop.body):
        tree.refuse(f"{what}: that loop does not add to it", loop, "Name a reduction loop.")

    names, source = tree.Names(proc), uses[0].stmt.source
    part = dataclasses.replace(total, name=names.claim(name, f"{buffer}_subtotal"))

    def sweep(suffix: str, target: ir.Buffer) -> ir.Block:
        cell = tuple(
            names.claim_all(None, [f"{part.name}{suffix}_{n}" for n in range(len(part.shape))])
        )
        store = ir.Store(part, cell, ir.const(0, part.dtype), source=source)
        if target == total:
            store = ir.Store(total, cell, ir.Load(part, cell), "add", source=source)
        return tree.nest(cell, part.shape, (store,), source)

    places = [n for n, stmt in enumerate(loop.body) if tree.within(uses, (stmt,))]
    start, stop = places[0], places[-1] + 1
    work = walk.replace_buffers(loop.body[start:stop], {buffer: part})
    carry = sweep("_tail", total)
    middle = (ir.Alloc(part, source=source), *sweep("_init", part), *work, *carry)
    body = (*loop.body[:start], *middle, *loop.body[stop:])
    result = tree.replaced(proc, loop, (dataclasses.replace(loop, body=body),))

    after = [access for access in analysis.accesses(result.body) if access.buffer == total]
    (added,) = (access for access in tree.within(after, carry) if access.writes)
    starts = [access for access in after if access.writes and not access.reduce]
    if element := analysis.unwritten(added, starts, added.scope):
        tree.refuse(f"{what}: {element} may not have been set", loop, "Apply pad first.")
    return result
