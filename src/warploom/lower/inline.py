"""Replaces each call of a procedure with its body."""

from dataclasses import replace

from warploom import ir
from warploom.ir import walk
from warploom.ir.inlining import instantiated


def inline_calls(proc: ir.Proc) -> ir.Proc:
    calls = (stmt for stmt in walk.statements(proc.body) if isinstance(stmt, ir.Call))
    if not any(isinstance(call.callee, ir.Proc) for call in calls):
        return proc
    taken = walk.names(proc)

    def rule(stmt: ir.Stmt) -> ir.Block:
        if isinstance(stmt, ir.Call) and isinstance(stmt.callee, ir.Proc):
            return _body_of(inline_calls(stmt.callee), stmt, taken)
        return (stmt,)

    return replace(proc, body=walk.rewrite(proc.body, rule))


def _body_of(callee: ir.Proc, call: ir.Call, taken: set[str]) -> ir.Block:
    bindings: list[ir.Stmt] = []

    def held(hint: str, value: ir.Expr) -> ir.Expr:
        """An argument is read at the call, before the body can change what it loads."""
        if not any(isinstance(node, ir.Load) for node in walk.subexprs(value)):
            return value
        var = ir.Var(walk.fresh_name(hint, taken), value.dtype)
        bindings.append(ir.Let(var, value, source=call.source))
        return var

    args: dict[str, ir.View | ir.Expr] = {}
    for param, arg in zip(callee.params, call.args, strict=True):
        if isinstance(arg, ir.View):
            origin = tuple(held(f"{param.name}_start", start) for start in arg.origin)
            args[param.name] = replace(arg, origin=origin)
        else:
            args[param.name] = held(param.name, ir.cast(arg, param.dtype))
    return (*bindings, *instantiated(callee, args, lambda name: walk.fresh_name(name, taken)))
