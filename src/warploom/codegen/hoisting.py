"""Takes the divisions in instructions' operands out of the loops in which they do not change.

A division by a variable costs some thirty instructions, and the C++ compiler leaves it where it
stands. Those of an im2col load would otherwise be paid at each step of K.
"""

import dataclasses

from warploom import ir
from warploom.ir import walk
from warploom.ir.exprs import COLLECTIVES


def hoist_divisions(proc: ir.Proc) -> ir.Proc:
    taken = walk.names(proc)

    def rule(loop: ir.Stmt) -> ir.Block:
        if not isinstance(loop, ir.For) or loop.kind != "serial":
            return (loop,)
        inner = {name for stmt in walk.statements((loop,)) for name in walk.bound_names(stmt)}
        hoisted: dict[ir.Expr, ir.Var] = {}

        def hoist(expr: ir.Expr) -> ir.Expr:
            if not _divides_by_variable(expr) or not _is_invariant(expr, inner):
                return expr
            if expr not in hoisted:
                hoisted[expr] = ir.Var(walk.fresh_name("divided", taken), expr.dtype)
            return hoisted[expr]

        def in_call(call: ir.Stmt) -> ir.Block:
            if not isinstance(call, ir.Call):
                return (call,)
            parts = []
            for part in call.assembly:
                exprs = {n: o for n, o in part.operands.items() if isinstance(o, ir.Op)}
                changed = {name: walk.rewrite_expr(expr, hoist) for name, expr in exprs.items()}
                parts.append(ir.Assembly(part.template, {**part.operands, **changed}))
            return (dataclasses.replace(call, assembly=tuple(parts)),)

        # Only calls that every iteration reaches: a branch may be there to guard the division.
        body = tuple(new for stmt in loop.body for new in in_call(stmt))
        lets = [ir.Let(var, expr, source=loop.source) for expr, var in hoisted.items()]
        return (*lets, dataclasses.replace(loop, body=body))

    return dataclasses.replace(proc, body=walk.rewrite(proc.body, rule))


def _divides_by_variable(expr: ir.Expr) -> bool:
    match expr:
        case ir.Op("floordiv" | "mod", (_, divisor)):
            return not isinstance(divisor, ir.Const)
    return False


def _is_invariant(expr: ir.Expr, inner: set[str]) -> bool:
    return not any(
        isinstance(node, ir.Load)
        or (isinstance(node, ir.Var) and node.name in inner)
        or (isinstance(node, ir.Op) and node.kind in COLLECTIVES)
        for node in walk.subexprs(expr)
    )
