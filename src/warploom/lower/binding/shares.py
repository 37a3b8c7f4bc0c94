"""Each thread's share of the buffers that a sequential program allocates.

A local buffer whose elements each stay with one thread is cut down to that thread's part, and any
other moves to shared memory. A fragment is cut down likewise. A shared buffer that is allocated in
a bound loop gets a slice for each iteration.
"""

import dataclasses
import itertools
import math
from collections.abc import Mapping

from warploom import analysis, ir
from warploom.analysis import Access
from warploom.ir import walk
from warploom.ir.dtypes import i32
from warploom.ir.simplify import from_linear, linear
from warploom.lower.binding.teams import ThreadMap
from warploom.schedule import parallel, tree


def with_shares(proc: ir.Proc, fragment_widths: Mapping[str, int]) -> ir.Proc:
    thread_map, every = ThreadMap(proc, fragment_widths), analysis.accesses(proc.body)
    body = proc.body
    for alloc, around in tree.paths(proc.body):
        if not isinstance(alloc, ir.Alloc) or alloc.buffer.space == "shared":
            continue
        if any(isinstance(stmt, ir.Elements) for stmt in around):
            continue
        buffer = alloc.buffer
        uses = [access for access in every if access.buffer.name == buffer.name]
        if not (found := _passed_on(uses, thread_map, fragment_widths.get(buffer.name))):
            body = _cut(body, buffer, uses, thread_map, fragment_widths.get(buffer.name, 1))
        elif buffer.space == "local":
            shared = dataclasses.replace(buffer, space="shared")
            body = walk.replace_buffers(body, {buffer.name: shared})
        else:
            tree.refuse(
                f"hold `{buffer.name}` in registers: an element passes between warps",
                found,
                "Split and bind every nest that uses it in the same way.",
            )
    return dataclasses.replace(proc, body=_hoisted(body))


def _passed_on(
    uses: list[Access], thread_map: ThreadMap, width: int | None
) -> analysis.Collision | None:
    """An element that two threads touch, or two of the units that hold a fragment."""

    def owner(access: Access) -> ir.Expr | None:
        return (
            thread_map.thread(access)
            if width is None
            else thread_map.team(access.owner).first // width
        )

    for a, b in itertools.combinations_with_replacement(uses, 2):
        if (a.writes or b.writes) and (
            found := analysis.apart(a, b, a.scope, [owner(a)], [owner(b)])
        ):
            return found
    return None


def _cut(
    block: ir.Block, buffer: ir.Buffer, uses: list[Access], thread_map: ThreadMap, width: int
) -> ir.Block:
    """Shrinks a buffer to one owner's part, by dropping the terms of its indices that select the
    owner.

    A dimension is shrunk only if all accesses have the same such terms.
    """
    owners = {
        v: b.value for v, b in thread_map.bindings.items() if b.stride == 0 or b.stride >= width
    }
    if not uses or buffer.layout or any(i.dtype != i32 for use in uses for i in use.indices):
        return block
    machine = ir.Facts(threads=thread_map.block.size)

    def parts(index: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
        terms, constant = linear(index)
        own = {
            t: s for t, s in terms.items() if walk.variables(t) <= set(owners) and not tree.loads(t)
        }
        rest = {term: scale for term, scale in terms.items() if term not in own}
        return from_linear(own, 0, i32), from_linear(rest, constant, i32)

    shape, cuts = list(buffer.shape), {}
    for dim, extent in enumerate(buffer.shape):
        offsets, rests = zip(*(parts(use.indices[dim]) for use in uses), strict=True)
        where = [linear(machine.simplify(walk.substitute_expr(o, owners))) for o in offsets]
        ranges = [use.facts().bounds(rest) for use, rest in zip(uses, rests, strict=True)]
        low, high = min(low for low, _ in ranges), max(high for _, high in ranges)
        if any(other != where[0] for other in where) or low < 0 or math.isinf(high):
            continue
        # With an interleaved index such as `row * 16 + thread`, a thread's elements are 16 apart.
        # Divide by that step to store them densely.
        step = math.gcd(
            *(n for rest in rests for n in (*linear(rest)[0].values(), linear(rest)[1]))
        )
        step = step if step and width == 1 else 1
        if not isinstance(extent, ir.Const) or high // step < extent.value:
            shape[dim], cuts[dim] = ir.Const(int(high) // step + 1), step

    def cell(indices: tuple[ir.Expr, ...]) -> tuple[ir.Expr, ...]:
        result = list(indices)
        for dim, step in cuts.items():
            terms, constant = linear(parts(indices[dim])[1])
            result[dim] = from_linear(
                {t: s // step for t, s in terms.items()}, constant // step, i32
            )
        return tuple(result)

    share = dataclasses.replace(buffer, shape=tuple(shape))
    return tree.reindexed(block, buffer.name, share, cell, range(len(shape)))


def _hoisted(body: ir.Block) -> ir.Block:
    """Shared buffers go to the top: all iterations of a serial loop reuse the same memory."""

    def is_shared(stmt: ir.Stmt) -> bool:
        return isinstance(stmt, ir.Alloc) and stmt.buffer.space == "shared"

    def allocs(block: ir.Block) -> list[ir.Alloc]:
        return [s for s in walk.statements(block) if isinstance(s, ir.Alloc) and is_shared(s)]

    def sliced(stmt: ir.Stmt) -> ir.Block:
        if isinstance(stmt, ir.For) and stmt.kind in parallel.WIDTHS:
            for alloc in allocs(stmt.body):
                stmt = dataclasses.replace(
                    stmt, body=tree.expanded(stmt.body, alloc.buffer, stmt)[1]
                )
        if isinstance(stmt, ir.Elements):
            for alloc in allocs(stmt.body):
                own = dataclasses.replace(alloc.buffer, space="local")
                stmt = dataclasses.replace(
                    stmt, body=walk.replace_buffers(stmt.body, {own.name: own})
                )
        return (stmt,)

    body = walk.rewrite(body, sliced)
    return (*allocs(body), *walk.rewrite(body, lambda stmt: () if is_shared(stmt) else (stmt,)))
