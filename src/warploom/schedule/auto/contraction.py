"""Finds the sum of products in a program, and what each of its loops is to that product."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from warploom import ir
from warploom.errors import ScheduleError
from warploom.ir import walk
from warploom.ir.dtypes import bf16, f16, f32
from warploom.schedule import tree
from warploom.schedule.pipelining import nests

Loops = tuple[ir.For, ...]


@dataclass(frozen=True, slots=True)
class Contraction:
    """`sums[batch, rows, columns] += a[batch, rows, depth] * b[batch, depth, columns]`.

    Each is any number of loops, which index the operands in any way. Where the sums end up in an
    array, its contiguous dimension is among the columns if it can be.
    """

    sums: ir.Buffer
    a: ir.Load
    b: ir.Load
    result: ir.Load
    batch: Loops
    rows: Loops
    columns: Loops
    depth: Loops


def find(proc: ir.Proc) -> Contraction:
    """Raises `ScheduleError`, with the reason, if the program is no contraction."""
    updates = [
        (stmt, around)
        for stmt, around in tree.paths(proc.body)
        if isinstance(stmt, ir.Store) and stmt.reduce == "add" and _factors(stmt.value)
    ]
    if len(updates) != 1:
        count = "several sums" if updates else "no sum"
        raise ScheduleError(
            f"they take one sum like `acc[()] += a[...] * b[...]`, and it has {count} like that."
        )
    update, around = updates[0]
    loops = tree.loops_of(around)
    a, b = _factors(update.value)
    narrow = (a.dtype == b.dtype and a.dtype in (f16, bf16)) or (a.dtype.is_fp8 and b.dtype.is_fp8)
    if not narrow:
        raise ScheduleError(
            f"they multiply f16, bf16 or FP8 by the same, and this is {a.dtype} by {b.dtype}."
        )
    if update.buffer.dtype != f32:
        raise ScheduleError(
            f"they sum in float32, and `{update.buffer.name}` rounds to {update.buffer.dtype} "
            "after each term. Sum in wl.alloc(wl.f32), and store that."
        )

    # A loop around the sum's allocation has a sum for each iteration, so it is not summed over.
    owners = (
        () if update.buffer in proc.params else tree.find_alloc(proc, update.buffer.name, "")[1]
    )
    spatial = {loop.var for loop in tree.loops_of(owners)} | _variables(update.indices)
    stores = (s for s in walk.statements(proc.body) if isinstance(s, ir.Store))
    last = [update, *(store for store in stores if store.buffer in proc.params)][-1]
    result = ir.Load(last.buffer, last.indices)
    if contiguous_variables(result) & (_variables(a.indices) - _variables(b.indices)):
        a, b = b, a

    def used_by(in_a: bool, in_b: bool) -> Loops:
        uses = [
            (loop.var in _variables(a.indices), loop.var in _variables(b.indices)) for loop in loops
        ]
        return tuple(
            loop for loop, use in zip(loops, uses, strict=True)
            if loop.var in spatial and use == (in_a, in_b)
        )  # fmt: skip

    batch = used_by(True, True) + used_by(False, False)
    rows, columns = used_by(True, False), used_by(False, True)
    depth = tuple(loop for loop in loops if loop.var not in spatial)
    if not (rows and columns and depth):
        _refuse_a_choice_for_each_row(a, b, batch)
        raise ScheduleError(
            "they multiply matrices, which takes a loop that indexes each operand alone and a loop "
            "to sum over."
        )
    for loop in (*rows, *columns, *depth):
        outer = [x.var.name for x in (*rows, *columns) if x.var in walk.variables(loop.extent)]
        if outer:
            raise ScheduleError(
                f"they compute whole tiles, and the extent of `{loop.var.name}` depends on "
                f"`{outer[0]}`. Loop to the largest extent, and read wl.select(inside, x[...], 0)."
            )
    sides = [{loop.var for loop in each} for each in (rows + columns, depth)]
    tests = tree.conjuncts(*(stmt.condition for stmt in around if isinstance(stmt, ir.If)))
    if any(all(walk.variables(test) & side for side in sides) for test in tests):
        raise ScheduleError(
            "they take every product, and `wl.when` skips some. Multiplying by zero differs only "
            "for Inf and NaN: if that will do, read wl.select(inside, x[...], 0) instead."
        )
    return Contraction(update.buffer, a, b, result, batch, rows, columns, depth)


def _refuse_a_choice_for_each_row(a: ir.Load, b: ir.Load, batch: Loops) -> None:
    """Explains `a[i, k] * b[expert[i], j, k]`, where `i` would be the rows but for `expert`."""
    for factor in a, b:
        direct = _variables([index for index in factor.indices if not tree.loads(index)])
        for choice in (load for index in factor.indices for load in tree.loads(index)):
            for loop in batch:
                if loop.var in _variables(choice.indices) - direct:
                    name, array = loop.var.name, choice.buffer.name
                    raise ScheduleError(
                        f"a tile's rows share one part of `{factor.buffer.name}`, and "
                        f"{ir.print_expr(choice)} picks another for each `{name}`. Group the rows, "
                        f"and pick once for each group, as in {array}[{name} // 128]."
                    )


def group_sizes(proc: ir.Proc) -> dict[str, int]:
    """The loops that index a factor only as `loop // size`, as a grouped convolution's does."""
    sizes = {}
    for stmt in walk.statements(proc.body):
        factors = _factors(stmt.value) if isinstance(stmt, ir.Store) and stmt.reduce else ()
        for factor in factors:
            nodes = [node for index in factor.indices for node in walk.subexprs(index)]
            for node in nodes:
                match node:
                    case ir.Op("floordiv", (ir.Var() as var, ir.Const(size))) if size >= 8:
                        if nodes.count(var) == nodes.count(node) and var not in proc.sizes:
                            sizes[var.name] = size
    return sizes


def contiguous_variables(element: ir.Load) -> set[ir.Var]:
    """Those whose next value reaches the next element in memory."""
    if (inner := element.buffer.contiguous_dim) is None:
        return set()
    index = element.indices[inner]
    parts = nests.steps_of(index, walk.variables(index))
    return {var for var, step in parts[1].items() if step == 1} if parts else set()


def extent(loops: Sequence[ir.For], symbolic: int) -> int:
    """Their iterations, taking `symbolic` for an extent that is not fixed."""
    return math.prod(x.extent.value if isinstance(x.extent, ir.Const) else symbolic for x in loops)


def _variables(indices: Sequence[ir.Expr]) -> set[ir.Var]:
    return {var for index in indices for var in walk.variables(index)}


def _factors(value: ir.Expr) -> tuple[ir.Load, ...]:
    """The two elements that `value` multiplies, each perhaps widened or padded with zeros."""

    def bare(expr: ir.Expr) -> ir.Expr:
        match expr:
            case ir.Op("cast", (inner,), dtype) if dtype == f32:
                return bare(inner)
            case ir.Op("select", (_, inner, zero)) if nests.is_zero(zero):
                return bare(inner)
        return expr

    product = bare(value)
    if not isinstance(product, ir.Op) or product.kind != "mul":
        return ()
    factors = tuple(factor for factor in map(bare, product.args) if isinstance(factor, ir.Load))
    return factors if len(factors) == 2 else ()
