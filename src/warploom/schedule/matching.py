"""Whether two nests mean the same, and if not, where they first differ.

Loops that run once are ignored, and a band's loops may come in any order that changes nothing.
Indices and conditions are compared by value, not by spelling.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from warploom import analysis, ir
from warploom.ir import walk
from warploom.ir.dtypes import boolean
from warploom.schedule import tree

_COMMUTATIVE = ("add", "mul", "min", "max", "and", "or", "xor", "eq", "ne")
_SPELLINGS = {None: "=", "add": "+=", "min": "wl.minimum", "max": "wl.maximum"}
_MAX_BAND = 6


@dataclass(frozen=True, slots=True)
class Difference:
    """`progress` says how much agreed before it, so that the nearest miss can be shown."""

    progress: int
    text: str


@dataclass(frozen=True, slots=True)
class Context:
    """Where two expressions are compared."""

    loops: tuple[ir.For, ...]
    guards: tuple[ir.Expr, ...]
    loaded: frozenset[ir.Var]
    facts: ir.Facts

    def given(self, condition: ir.Expr) -> "Context":
        return dataclasses.replace(self, guards=(*self.guards, condition))

    def always(self, condition: ir.Expr) -> bool:
        return analysis.always(condition, self.loops, self.guards, self.loaded)

    def equivalent(self, a: ir.Expr, b: ir.Expr) -> bool:
        return a == b or (self.given(a).always(b) and self.given(b).always(a))


def difference(
    nest: ir.Block, semantics: ir.Block, context: Context, uses: Sequence[analysis.Access]
) -> Difference | None:
    """`uses` are the nest's accesses, which tell whether the order of its loops matters."""
    return _Matcher(uses).block(_normal(nest), _normal(semantics), context)


def _normal(block: ir.Block) -> ir.Block:
    """With no loop that runs once, and with each condition on a store."""

    def rule(stmt: ir.Stmt) -> ir.Block:
        match stmt:
            case ir.For(var, ir.Const(1), body):
                return walk.substitute(body, {var: ir.Const(0)})
            case ir.If(ir.Const(truth), body, otherwise):
                return body if truth else otherwise
            case ir.If(condition, body, otherwise) if not tree.loads(condition):
                negated = tree.guarded(ir.op("not", condition), otherwise)
                return tree.guarded(condition, body) + negated
            case ir.For(body=()):
                return ()
        return (stmt,)

    return walk.rewrite(block, rule)


class _Matcher:
    def __init__(self, uses: Sequence[analysis.Access]) -> None:
        self.uses = uses

    def block(self, mine: ir.Block, theirs: ir.Block, context: Context) -> Difference | None:
        if len(mine) != len(theirs):
            return Difference(
                0,
                f"the nest has {len(mine)} statements where the instruction has {len(theirs)}. "
                "Move an initial store out with decompose_reduction.",
            )
        for number, (a, b) in enumerate(zip(mine, theirs, strict=True)):
            if found := self.statement(a, b, context):
                return Difference(found.progress + 100 * number + 1, found.text)
        return None

    def statement(self, a: ir.Stmt, b: ir.Stmt, context: Context) -> Difference | None:
        if isinstance(a, ir.For) and isinstance(b, ir.For):
            return self.band(tree.perfect_nest(a), tree.perfect_nest(b), context)
        (my_test, mine), (their_test, theirs) = _unwrapped(a), _unwrapped(b)
        if not (isinstance(mine, ir.Store) and isinstance(theirs, ir.Store)):
            if mine == theirs and context.equivalent(my_test, their_test):
                return None
            texts = [ir.print_block((stmt,)).splitlines()[0] for stmt in (a, b)]
            return _contrast(0, *texts)
        inside = context.given(my_test)
        target = ir.Load(mine.buffer, mine.indices)
        if found := _expr(target, ir.Load(theirs.buffer, theirs.indices), inside):
            return found
        if mine.reduce != theirs.reduce:
            return _contrast(10, _SPELLINGS[mine.reduce], _SPELLINGS[theirs.reduce])
        if found := _expr(mine.value, theirs.value, inside):
            return Difference(found.progress + 20, found.text)
        if not context.equivalent(my_test, their_test):
            where = [
                "always" if context.always(test) else f"where {ir.print_expr(test)}"
                for test in (my_test, their_test)
            ]
            return Difference(
                90,
                f"the nest stores {where[0]}, and the instruction {where[1]}. Cache the operands, "
                "and remove the guard with pad.",
            )
        return None

    def band(self, mine: list[ir.For], theirs: list[ir.For], context: Context) -> Difference | None:
        extents = [
            " x ".join(ir.print_expr(loop.extent) for loop in side) for side in (mine, theirs)
        ]
        best = Difference(
            0,
            f"the nest loops over {extents[0]}, and the instruction over {extents[1]}. Split, fuse "
            "and reorder until they agree, and move an initial store out with decompose_reduction.",
        )
        if len(mine) != len(theirs):
            return best
        inner = dataclasses.replace(context, loops=(*context.loops, *mine))
        orders = itertools.permutations(theirs) if len(theirs) <= _MAX_BAND else [tuple(theirs)]
        for number, order in enumerate(orders):
            values = {b.var: a.var for a, b in zip(mine, order, strict=True)}
            if any(
                a.extent != walk.substitute_expr(b.extent, values)
                for a, b in zip(mine, order, strict=True)
            ):
                continue
            found = self.block(mine[-1].body, walk.substitute(theirs[-1].body, values), inner)
            if not found and number:
                for loop in mine:
                    if collision := analysis.carried(self.uses, loop, commuting=True):
                        found = Difference(
                            95, f"the order of the loops, which matters.\n\n{collision}"
                        )
            if not found:
                return None
            best = max(best, Difference(found.progress + 1, found.text), key=lambda d: d.progress)
        return best


def _unwrapped(stmt: ir.Stmt) -> tuple[ir.Expr, ir.Stmt]:
    if isinstance(stmt, ir.If) and len(stmt.body) == 1 and not stmt.otherwise:
        return stmt.condition, stmt.body[0]
    return tree.TRUE, stmt


def _contrast(progress: int, mine: str, theirs: str) -> Difference:
    return Difference(progress, f"the nest has `{mine}` where the instruction has `{theirs}`.")


def _zero_filled(expr: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
    """`expr` as a value, and the condition under which it is not replaced with zero."""
    match expr:
        case ir.Op("select", (test, value, ir.Const(0))):
            inner, value = _zero_filled(value)
            return tree.conjunction([test, inner]), value
        case ir.Op("select", (test, ir.Const(0), value)):
            inner, value = _zero_filled(value)
            return tree.conjunction([ir.op("not", test), inner]), value
    return tree.TRUE, expr


def _expr(a: ir.Expr, b: ir.Expr, context: Context) -> Difference | None:
    if a == b:
        return None
    miss = _contrast(0, ir.print_expr(a), ir.print_expr(b))
    if a.dtype != b.dtype:
        return Difference(0, f"{miss.text[:-1]}, which is {b.dtype} and not {a.dtype}.")
    (my_test, mine), (their_test, theirs) = _zero_filled(a), _zero_filled(b)
    if mine is not a or theirs is not b:
        if found := _expr(mine, theirs, context.given(my_test)):
            return found
        if context.equivalent(my_test, their_test):
            return None
        return Difference(9, f"{miss.text} If a cache holds that zero, pad removes the select.")
    if a.dtype.kind == "int" and not (tree.loads(a) or tree.loads(b)):
        gap = context.facts.simplify(a - b)
        return None if context.always(ir.op("eq", gap, 0)) else miss
    if a.dtype is boolean and context.equivalent(a, b):
        return None
    match a, b:
        case ir.Load(buffer, indices), ir.Load(other, others) if buffer.name == other.name:
            wrong = [_expr(x, y, context) is not None for x, y in zip(indices, others, strict=True)]
            turned = buffer.space == "fragment" and set(indices) == set(others)
            advice = f' Turn it round with transpose("{buffer.name}").' * turned
            return Difference(1 + wrong.count(False), miss.text + advice) if any(wrong) else None
        case ir.Op(kind, args), ir.Op(other_kind, others) if kind == other_kind:
            orders = [others, others[::-1]] if kind in _COMMUTATIVE else [others]
            misses = [_arguments(args, order, context) for order in orders]
            return None if None in misses else max(filter(None, misses), key=lambda d: d.progress)
    return miss


def _arguments(
    mine: Sequence[ir.Expr], theirs: Sequence[ir.Expr], context: Context
) -> Difference | None:
    for number, (a, b) in enumerate(zip(mine, theirs, strict=True)):
        if found := _expr(a, b, context):
            return Difference(found.progress + 10 * number + 1, found.text)
    return None
