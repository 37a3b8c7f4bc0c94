"""Takes the loads of a nest over a fragment out from under its guards.

The compiler repeats a guarded load for each use, and branches around each copy. A bias or a scale
with its indices clamped needs no guard, and then a thread's rows share it.
"""

from collections.abc import Sequence

from warploom import analysis, ir
from warploom.ir import walk
from warploom.lang.builder import current
from warploom.schedule import tree
from warploom.schedule.pipelining import nests


def with_loads_first(nest: ir.Elements, around: Sequence[ir.For], proc: ir.Proc) -> ir.Block:
    """`nest`, after the loads that are the same for all of it. `around` are its outer loops."""
    own = zip(nest.vars, nest.view.shape, strict=True)
    loops = [*around, *(ir.For(var, extent, ()) for var, extent in own)]
    known = {*proc.sizes, *proc.params, *(loop.var for loop in loops)}
    changed = walk.written(proc.body)
    before: list[ir.Stmt] = []
    first: list[ir.Stmt] = []
    names: dict[ir.Expr, ir.Expr] = {}

    def sure(test: ir.Expr) -> bool:
        return analysis.always(test, loops)

    def clamped(index: ir.Expr, size: ir.Expr) -> ir.Expr:
        below = index if sure(ir.op("lt", index, size)) else ir.op("min", index, size - 1)
        return below if sure(ir.op("le", 0, index)) else ir.op("max", below, 0)

    for load in dict.fromkeys(nests.elements_touched(nest.body)):
        array, used = load.buffer, {v for index in load.indices for v in walk.variables(index)}
        steady = array.space == "global" and array not in changed and used <= known
        if not steady or any(map(_may_fault, load.indices)):
            continue
        moving = used & set(nest.vars)
        is_vector = 0 < len(moving) < len(nest.vars)
        if is_vector and all(sure(ir.op("lt", 0, size)) for size in array.shape):
            value: ir.Expr = ir.Load(array, tuple(map(clamped, load.indices, array.shape)))
        else:
            tests = [test for test in ir.in_bounds(array, load.indices) if not sure(test)]
            value = tree.zero_unless(tree.conjunction(tests), load)
        names[load] = name = ir.Var(current().name(f"{array.name}_value"), load.dtype)
        (first if moving else before).append(ir.Let(name, value, source=nest.source))

    body = walk.map_exprs(nest.body, lambda e: walk.rewrite_expr(e, lambda x: names.get(x, x)))
    return (*before, walk.replace(nest, body=(*first, *body)))


def _may_fault(index: ir.Expr) -> bool:
    """Whether the index is safe to compute only under its guard."""
    nodes = list(walk.subexprs(index))
    divisors = [n.args[1] for n in nodes if isinstance(n, ir.Op) and n.kind in ("floordiv", "mod")]
    return bool(tree.loads(index)) or not all(isinstance(each, ir.Const) for each in divisors)
