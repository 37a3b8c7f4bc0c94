"""Decides what becomes of the bounds that a view of a view keeps, in an instruction's operands.

The hardware clips at an array's edge and nowhere else. So a bound that is proved is dropped, one
that an author would expect to clip is refused, and the simulator checks the rest.
"""

import dataclasses

from warploom import ir
from warploom.errors import Error
from warploom.ir import walk
from warploom.ir.views import crossings, open_bounds


def check_bounds(proc: ir.Proc) -> ir.Proc:
    if not any(view.bounds for stmt in walk.statements(proc.body) for view in walk.views(stmt)):
        return proc
    facts = ir.Facts.of(proc)

    def rule(call: ir.Stmt) -> ir.Block:
        if not isinstance(call, ir.Call) or not isinstance(call.callee, ir.Instr):
            return (call,)
        args = []
        for port, arg in zip(call.callee.ports, call.args, strict=True):
            if isinstance(arg, ir.View):
                # A prefetch neither reads nor writes, so it may go anywhere.
                bounds = open_bounds(arg, facts) if port.reads or port.writes else ()
                arg = dataclasses.replace(arg, bounds=bounds)
                if port.clips and any(_is_ragged(arg, bound, facts) for bound in bounds):
                    raise Error(ir.located(_refusal(call.callee, arg), call.source))
            args.append(arg)
        return (dataclasses.replace(call, args=tuple(args)),)

    return dataclasses.replace(proc, body=walk.rewrite(proc.body, rule))


def _is_ragged(view: ir.View, bound: ir.Bound, facts: ir.Facts) -> bool:
    """Whether the view surely crosses the bound, or may pass an end that is known only later."""
    before, after = crossings(view, bound, facts)
    if facts.bounds(before)[0] or facts.bounds(after)[0]:
        return True
    is_fixed = isinstance(facts.simplify(facts.expand(bound.stop - bound.start)), ir.Const)
    return bound.dim in view.dims and bool(facts.bounds(after)[1]) and not is_fixed


def _refusal(instr: ir.Instr, view: ir.View) -> str:
    box = ir.print_view(dataclasses.replace(view, bounds=()))
    return (
        f"{instr.name}: {box} may pass the edge of the view that it was sliced from, and this "
        f"instruction stops only at the edge of `{view.buffer.name}` itself. Use wl.copy, which "
        f"keeps both bounds. If the box may pass that view, slice `{view.buffer.name}` directly."
    )
