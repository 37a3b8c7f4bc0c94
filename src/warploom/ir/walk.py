"""Visiting and rewriting the IR. A rewrite returns the node itself where nothing changed."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping

from warploom.ir.exprs import Buffer, Expr, Load, Op, Var, with_args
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
    Role,
    Stmt,
    Store,
    View,
    While,
)

replace = dataclasses.replace


def subexprs(expr: Expr) -> Iterator[Expr]:
    """`expr` and all that it contains, outermost first."""
    stack = [expr]
    while stack:
        node = stack.pop()
        yield node
        if isinstance(node, Op):
            stack.extend(reversed(node.args))
        elif isinstance(node, Load):
            stack.extend(reversed(node.indices))


def variables(expr: Expr) -> set[Var]:
    return {node for node in subexprs(expr) if isinstance(node, Var)}


def blocks(stmt: Stmt) -> tuple[Block, ...]:
    if isinstance(stmt, If):
        return stmt.body, stmt.otherwise
    return (stmt.body,) if isinstance(stmt, For | While | Elements | Role) else ()


def statements(block: Block) -> Iterator[Stmt]:
    """Every statement, at any depth, in program order."""
    for stmt in block:
        yield stmt
        for inner in blocks(stmt):
            yield from statements(inner)


def views(stmt: Stmt) -> tuple[View, ...]:
    if isinstance(stmt, Call):
        return tuple(arg for arg in stmt.args if isinstance(arg, View))
    return (stmt.view,) if isinstance(stmt, Elements) else ()


def own_exprs(stmt: Stmt) -> Iterator[Expr]:
    """The expressions of `stmt` itself, not those of statements inside it."""
    match stmt:
        case For(_, expr) | While(expr) | If(expr) | Let(_, expr):
            yield expr
        case Alloc(buffer):
            yield from buffer.shape
        case Store(_, indices, value):
            yield from (*indices, value)
        case Call(_, args):
            yield from (arg for arg in args if not isinstance(arg, View))
    for view in views(stmt):
        yield from (*view.origin, *view.shape)
        if view.rank is not None:
            yield view.rank
        for bound in view.bounds:
            yield from (bound.start, bound.stop)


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
        args = tuple(rewrite_expr(arg, rule) for arg in expr.args)
        if any(new is not old for new, old in zip(args, expr.args, strict=True)):
            expr = with_args(expr, args)
    elif isinstance(expr, Load):
        indices = tuple(rewrite_expr(index, rule) for index in expr.indices)
        if any(new is not old for new, old in zip(indices, expr.indices, strict=True)):
            expr = Load(expr.buffer, indices)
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
            return replace(stmt, value=change(stmt.value))
        case Store(_, indices, value):
            return replace(stmt, indices=tuple(map(change, indices)), value=change(value))
        case Call(_, args):
            changed = tuple(view(arg) if isinstance(arg, View) else change(arg) for arg in args)
            return replace(stmt, args=changed)
    return stmt


def map_blocks(stmt: Stmt, change: Callable[[Block], Block]) -> Stmt:
    if isinstance(stmt, If):
        return replace(stmt, body=change(stmt.body), otherwise=change(stmt.otherwise))
    if isinstance(stmt, For | While | Elements | Role):
        return replace(stmt, body=change(stmt.body))
    return stmt


def rewrite(block: Block, rule: Callable[[Stmt], Block]) -> Block:
    """Replaces each statement, innermost first, with those that `rule` returns."""
    return tuple(
        new for stmt in block for new in rule(map_blocks(stmt, lambda b: rewrite(b, rule)))
    )


def map_exprs(block: Block, change: Callable[[Expr], Expr]) -> Block:
    """Applies `change` to each whole expression, at any depth."""
    return rewrite(block, lambda stmt: (map_own_exprs(stmt, change),))


def substitute_expr(expr: Expr, values: Mapping[Var, Expr]) -> Expr:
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

    def rule(stmt: Stmt) -> Block:
        stmt = map_own_exprs(stmt, lambda expr: rewrite_expr(expr, load))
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
