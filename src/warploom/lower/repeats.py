"""Keeps the assembler from dropping a wgmma that repeats another.

The assembler of CUDA 13.0 takes a second `d += a @ b` with the same operands to change nothing,
and leaves it out, unless a wgmma fence or wait stands between the two. A fence is harmless there,
so one joins the assembly of each wgmma that may be such a repeat. The simulator does not see it.
"""

import dataclasses
from collections.abc import Mapping

from warploom import ir
from warploom.ir import walk
from warploom.ir.simplify import linear
from warploom.isa.warpgroup import wgmma_fence

_MOST_ITERATIONS = 32  # that are compared: an operand that is going to repeat has done so by then

Operands = tuple[ir.View, ...]


def fence_repeats(proc: ir.Proc) -> ir.Proc:
    if not _multiplies(proc.body):
        return proc
    facts, repeats = ir.Facts.of(proc), set[int]()

    def follow(
        block: ir.Block, earlier: list[Operands], counters: Mapping[ir.Var, ir.Expr]
    ) -> list[Operands]:
        """The wgmmas since the last fence or wait, before `block` and after it."""

        def placed(view: ir.View) -> ir.View:
            origin = (walk.substitute_expr(facts.expand(x), counters) for x in view.origin)
            return dataclasses.replace(view, origin=tuple(origin))

        for stmt in block:
            match stmt:
                case ir.Call() if _separates(stmt):
                    earlier = []
                case ir.Call() if _multiplies((stmt,)):
                    operands = tuple(map(placed, walk.views(stmt)))
                    if not all(any(map(_disjoint, operands, other)) for other in earlier):
                        repeats.add(id(stmt))
                        earlier = []
                    earlier = [*earlier, operands]
                case ir.For(_, _, body) if any(map(_separates, body)) and _multiplies(body):
                    earlier = earlier + follow(body, follow(body, earlier, counters), counters)
                case ir.For(var, extent, body) if _multiplies(body):
                    count = extent.value if isinstance(extent, ir.Const) else _MOST_ITERATIONS
                    for n in range(min(count, _MOST_ITERATIONS)):
                        earlier = follow(body, earlier, {**counters, var: ir.Const(n)})
                case ir.While(_, body) if _multiplies(body):
                    earlier = earlier + follow(body, follow(body, earlier, counters), counters)
                case ir.If() | ir.Role():
                    ends = [follow(inner, earlier, counters) for inner in walk.blocks(stmt)]
                    earlier = list({id(o): o for end in ends for o in end}.values())
        return earlier

    def fenced(stmt: ir.Stmt) -> ir.Stmt:
        if isinstance(stmt, ir.Call) and id(stmt) in repeats:
            fence = wgmma_fence.select().callee
            assert isinstance(fence, ir.Instr)
            before = fence.encode(ir.Site({}, {}, facts))
            return dataclasses.replace(stmt, assembly=(*before, *stmt.assembly))
        return walk.map_blocks(stmt, lambda block: tuple(map(fenced, block)))

    follow(proc.body, [], {})
    return dataclasses.replace(proc, body=tuple(map(fenced, proc.body))) if repeats else proc


def _multiplies(block: ir.Block) -> bool:
    calls = (stmt for stmt in walk.statements(block) if isinstance(stmt, ir.Call))
    return any(getattr(call.callee, "completion", None) == "wgmma_group" for call in calls)


def _separates(stmt: ir.Stmt) -> bool:
    effect = getattr(stmt.callee, "effect", None) if isinstance(stmt, ir.Call) else None
    return effect in ("wgmma_fence", "wgmma_wait")


def _disjoint(one: ir.View, other: ir.View) -> bool:
    """Whether the two surely share no element."""
    if one.buffer.name != other.buffer.name:
        return not (one.buffer.over or other.buffer.over)
    lengths = [dict(zip(view.dims, view.extents, strict=True)) for view in (one, other)]
    for dim, (first, second) in enumerate(zip(one.origin, other.origin, strict=True)):
        terms, gap = linear(second - first)
        if not terms and not -lengths[1].get(dim, 1) < gap < lengths[0].get(dim, 1):
            return True
    return False
