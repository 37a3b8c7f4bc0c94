"""Visiting and rewriting the IR. A rewrite returns the node itself where nothing changed."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping

from warploom.ir.exprs import COLLECTIVES, Buffer, Const, Expr, Load, Op, Var, memoized, with_args
from warploom.ir.stmts import (
    Alloc,
    Block,
    Bound,
    Call,
    Elements,
    For,
    If,
    Let,
    Proc,
    Stmt,
    Store,
    View,
    While,
)

replace = dataclasses.replace
_LEAVES = (Let, Store, Call, Alloc)


@memoized
def subexprs(expr: Expr) -> tuple[Expr, ...]:
    """`expr` and all that it contains, outermost first."""
    found, stack = [], [expr]
    while stack:
        found.append(node := stack.pop())
        if isinstance(node, Op):
            stack += node.args[::-1]
        elif isinstance(node, Load):
            stack += node.indices[::-1]
    return tuple(found)


@memoized
def inputs(expr: Expr) -> tuple[Expr, ...]:
    """Each variable, load, address, position and collective in `expr`, once, outermost first."""
    return tuple([node for node in dict.fromkeys(subexprs(expr)) if not _is_arithmetic(node)])


def _is_arithmetic(node: Expr) -> bool:
    if isinstance(node, Op):
        return bool(node.args) and node.kind not in COLLECTIVES
    return isinstance(node, Const)


@memoized
def variables(expr: Expr) -> frozenset[Var]:
    return frozenset([node for node in subexprs(expr) if isinstance(node, Var)])


def blocks(stmt: Stmt) -> tuple[Block, ...]:
    if isinstance(stmt, _LEAVES):
        return ()
    return (stmt.body, stmt.otherwise) if isinstance(stmt, If) else (stmt.body,)


def statements(block: Block) -> Iterator[Stmt]:
    """Every statement, at any depth, in program order."""
    stack = list(reversed(block))
    while stack:
        yield (stmt := stack.pop())
        if not isinstance(stmt, _LEAVES):
            stack += reversed(stmt.body + stmt.otherwise if isinstance(stmt, If) else stmt.body)


def views(stmt: Stmt) -> tuple[View, ...]:
    if isinstance(stmt, Call):
        return tuple([arg for arg in stmt.args if isinstance(arg, View)])
    return (stmt.view,) if isinstance(stmt, Elements) else ()


def own_exprs(stmt: Stmt) -> tuple[Expr, ...]:
    """The expressions of `stmt` itself, not those of statements inside it."""
    found: tuple[Expr, ...] = ()
    match stmt:
        case Let():
            return (stmt.value,)
        case Store():
            return (*stmt.indices, stmt.value)
        case Call():
            found = tuple([arg for arg in stmt.args if not isinstance(arg, View)])
        case For():
            return (stmt.extent,)
        case If() | While():
            return (stmt.condition,)
        case Alloc():
            return stmt.buffer.shape
    for view in views(stmt):
        found += (*view.origin, *view.shape, *([view.rank] if view.rank else ()))
        for bound in view.bounds:
            found += bound.start, bound.stop
    return found


def written(block: Block) -> set[Buffer]:
    """The buffers that `block` may change."""
    result: set[Buffer] = set()
    for stmt in statements(block):
        match stmt:
            case Store(buffer):
                result.add(buffer)
            case Call(Proc() as callee, args):
                inner = written(callee.body)
                pairs = zip(callee.params, args, strict=True)
                result.update(a.buffer for p, a in pairs if isinstance(a, View) and p in inner)
            case Call(callee, args) if not isinstance(callee, Proc):
                ports = zip(callee.ports, args, strict=True)
                result.update(a.buffer for p, a in ports if isinstance(a, View) and p.writes)
    return result


def rewrite_expr(expr: Expr, rule: Callable[[Expr], Expr]) -> Expr:
    """Applies `rule` to each node, innermost first."""
    if isinstance(expr, Op) and expr.args:
        args = tuple([rewrite_expr(arg, rule) for arg in expr.args])
        expr = expr if args == expr.args else with_args(expr, args)
    elif isinstance(expr, Load):
        indices = tuple([rewrite_expr(index, rule) for index in expr.indices])
        expr = expr if indices == expr.indices else Load(expr.buffer, indices)
    return rule(expr)


def map_own_exprs(stmt: Stmt, change: Callable[[Expr], Expr]) -> Stmt:
    """Applies `change` to each whole expression of `stmt` itself."""

    def view(old: View) -> View:
        origin, shape = tuple(map(change, old.origin)), tuple(map(change, old.shape))
        bounds = tuple(Bound(dim, change(start), change(stop)) for dim, start, stop in old.bounds)
        return View(old.buffer, origin, shape, old.dims, old.rank and change(old.rank), bounds)

    match stmt:
        case For():
            return replace(stmt, extent=change(stmt.extent))
        case Elements():
            return replace(stmt, view=view(stmt.view))
        case If() | While():
            return replace(stmt, condition=change(stmt.condition))
        case Let():
            return Let(stmt.var, change(stmt.value), source=stmt.source)
        case Store():
            indices = tuple(map(change, stmt.indices))
            return Store(stmt.buffer, indices, change(stmt.value), stmt.reduce, source=stmt.source)
        case Call():
            args = tuple([view(arg) if isinstance(arg, View) else change(arg) for arg in stmt.args])
            return Call(stmt.callee, args, stmt.assembly, source=stmt.source)
    return stmt


def map_blocks(stmt: Stmt, change: Callable[[Block], Block]) -> Stmt:
    if isinstance(stmt, _LEAVES):
        return stmt
    if isinstance(stmt, If):
        return If(stmt.condition, change(stmt.body), change(stmt.otherwise), source=stmt.source)
    return replace(stmt, body=change(stmt.body))


def rewrite(block: Block, rule: Callable[[Stmt], Block]) -> Block:
    """Replaces each statement, innermost first, with those that `rule` returns."""
    result: list[Stmt] = []
    for stmt in block:
        result += rule(map_blocks(stmt, lambda inner: rewrite(inner, rule)))
    return tuple(result)


def map_exprs(block: Block, change: Callable[[Expr], Expr]) -> Block:
    """Applies `change` to each whole expression, at any depth."""
    return rewrite(block, lambda stmt: (map_own_exprs(stmt, change),))


def substitute_expr(expr: Expr, values: Mapping[Var, Expr]) -> Expr:
    if not any(map(values.__contains__, variables(expr))):
        return expr
    return rewrite_expr(expr, lambda e: values.get(e, e) if isinstance(e, Var) else e)


def substitute(block: Block, values: Mapping[Var, Expr]) -> Block:
    return map_exprs(block, lambda expr: substitute_expr(expr, values))


def replace_buffers(block: Block, buffers: Mapping[str, Buffer]) -> Block:
    """Swaps buffers, by name, for others of the same rank."""

    def new(buffer: Buffer) -> Buffer:
        return buffers.get(buffer.name, buffer)

    def load(expr: Expr) -> Expr:
        if isinstance(expr, Load) and expr.buffer.name in buffers:
            return Load(new(expr.buffer), expr.indices)
        return expr

    @functools.cache
    def change(expr: Expr) -> Expr:
        return rewrite_expr(expr, load) if Load in map(type, subexprs(expr)) else expr

    def rule(stmt: Stmt) -> Block:
        stmt = map_own_exprs(stmt, change)
        match stmt:
            case Alloc(buffer) | Store(buffer):
                stmt = replace(stmt, buffer=new(buffer))
            case Elements(_, view):
                stmt = replace(stmt, view=replace(view, buffer=new(view.buffer)))
            case Call(_, args):
                moved = [
                    replace(a, buffer=new(a.buffer)) if isinstance(a, View) else a for a in args
                ]
                stmt = replace(stmt, args=tuple(moved))
        return (stmt,)

    return rewrite(block, rule)


def bound_names(stmt: Stmt) -> tuple[str, ...]:
    match stmt:
        case For(var) | Let(var):
            return (var.name,)
        case Elements(indices):
            return tuple(var.name for var in indices)
        case Alloc(buffer):
            return (buffer.name,)
    return ()


def names(proc: Proc) -> set[str]:
    """Every name that `proc` binds."""
    inner = {name for stmt in statements(proc.body) for name in bound_names(stmt)}
    return inner | {param.name for param in (*proc.params, *proc.sizes)}


def fresh_name(hint: str, taken: set[str]) -> str:
    """A name like `hint` that is not in `taken`, to which it is added."""
    name, number = hint, 0
    while name in taken:
        number += 1
        name = f"{hint}_{number}"
    taken.add(name)
    return name
