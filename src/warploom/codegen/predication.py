"""Makes the condition around a `predicated` instruction its predicate."""

import dataclasses

from warploom import ir
from warploom.ir import walk
from warploom.ir.dtypes import i32
from warploom.ir.exprs import COMPARISONS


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
    """Comparisons are made in the PTX. C++ would hoist them out of loops, a register each."""
    operands = dict(part.operands)
    tests: list[str] = []
    for n, term in enumerate(_conjuncts(condition)):
        kind, left, right = "ne", ir.cast(term, i32), ir.as_expr(0)
        if isinstance(term, ir.Op) and term.kind in COMPARISONS and term.args[0].dtype is i32:
            kind, (left, right) = term.kind, term.args
        operands[f"left{n}"], operands[f"right{n}"] = left, right
        joined, earlier = (".and", ", on") if n else ("", "")
        tests.append(f"setp.{kind}{joined}.s32 on, $left{n}, $right{n}{earlier};")
    lines = part.template.splitlines()
    if tests:
        lines = [f"@on {line}" if line.startswith(("ld.", "st.")) else line for line in lines]
        lines = [".reg .pred on;", *tests, *lines]
    return ir.Assembly("{ " + "\n".join(lines) + " }", operands)


def _conjuncts(condition: ir.Expr) -> list[ir.Expr]:
    match condition:
        case ir.Op("and", (a, b)):
            return _conjuncts(a) + _conjuncts(b)
        case ir.Const(True):
            return []
    return [condition]
