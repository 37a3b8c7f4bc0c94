"""How far a sequential program's indices reach, so that a launch can refuse what would overflow.

Loops that each count below 2**31 can pass it once they are fused, or split with a ragged end. With
symbolic sizes that is known only at the launch.
"""

from collections.abc import Iterator

from warploom import ir
from warploom.ir import walk
from warploom.ir.dtypes import i32
from warploom.lower.launch import MAX_EXTENT, Formula, evaluate
from warploom.schedule import tree


def largest_indices(proc: ir.Proc) -> tuple[Formula, ...]:
    """The most that each sum in an index, an extent or a condition can be, unless it must fit."""
    most: dict[ir.Expr, Formula | None] = {size: size.name for size in proc.sizes}

    def largest(expr: ir.Expr) -> Formula | None:
        """None where that is not a plain function of the sizes."""
        match expr:
            case ir.Const(value):
                return int(value)
            case ir.Op("mod", (_, ir.Const(divisor))) if divisor > 0:
                return int(divisor) - 1
            case ir.Op("add", (a, b)):
                return _applied("add", largest(a), largest(b))
            case ir.Op("sub", (a, ir.Const(amount))):
                return _applied("sub", largest(a), amount)
            case ir.Op("mul" | "floordiv" as kind, (a, ir.Const(factor))) if factor > 0:
                return _applied(kind, largest(a), factor)
        return most.get(expr)

    def sums(expr: ir.Expr) -> Iterator[Formula | None]:
        for node in walk.subexprs(expr):
            if isinstance(node, ir.Op) and node.kind in ("add", "mul") and node.dtype == i32:
                yield largest(node)

    found: list[Formula | None] = []
    for stmt in walk.statements(proc.body):
        if isinstance(stmt, ir.For):
            most[stmt.var] = _applied("sub", largest(stmt.extent), 1)
        elif isinstance(stmt, ir.Let) and stmt.var.dtype == i32:
            most[stmt.var] = largest(stmt.value)
        exprs = list(walk.own_exprs(stmt))
        if isinstance(stmt, ir.Store):
            exprs = [*stmt.indices, *(i for load in tree.loads(stmt.value) for i in load.indices)]
        found += [formula for expr in exprs for formula in sums(expr)]
    return tuple(
        formula
        for formula in dict.fromkeys(found)
        if formula is not None and not (isinstance(formula, int) and formula <= MAX_EXTENT)
    )


def _applied(kind: str, a: Formula | None, b: Formula | None) -> Formula | None:
    if a is None or b is None:
        return None
    return evaluate((kind, a, b), {}) if isinstance(a, int) and isinstance(b, int) else (kind, a, b)
