"""Makes the condition around a `predicated` instruction its predicate."""

import dataclasses

from warploom import ir
from warploom.ir import walk


def predicate_calls(proc: ir.Proc) -> ir.Proc:
    facts = ir.Facts.of(proc)

    def rule(stmt: ir.Stmt) -> ir.Block:
        match stmt:
            case ir.If(condition, (ir.Call(ir.Instr(predicated=True), _, (part,)) as call,), ()):
                predicated = _predicated(part, facts.simplify(condition))
                return (dataclasses.replace(call, assembly=(predicated,)),)
        return (stmt,)

    return dataclasses.replace(proc, body=walk.rewrite(proc.body, rule))


def _predicated(part: ir.Assembly, condition: ir.Expr) -> ir.Assembly:
    if condition == ir.as_expr(True):
        return ir.Assembly(f"{{ {part.template} }}", part.operands)
    lines = [line if line[0] == "." else f"@on {line}" for line in part.template.splitlines()]
    text = "\n".join([".reg .pred on; setp.ne.b32 on, $condition, 0;", *lines])
    return ir.Assembly(f"{{ {text} }}", {**part.operands, "condition": condition})
