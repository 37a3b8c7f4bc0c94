"""A procedure's body in its caller's terms, for analysis and for lowering alike."""

import functools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from warploom.ir import walk
from warploom.ir.exprs import Buffer, Expr, Load, Var, as_expr, const, op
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
    Source,
    Stmt,
    Store,
    View,
)
from warploom.ir.views import subview


def in_bounds(buffer: Buffer, indices: Sequence[Expr]) -> list[Expr]:
    """The conditions, two a dimension, under which the element exists."""
    pairs = zip(indices, buffer.shape, strict=True)
    return [test for i, n in pairs for test in (op("le", 0, i), op("lt", i, n))]


def instantiated(
    proc: Proc,
    args: Mapping[str, View | Expr],
    rename: Callable[[str], str],
    clipped: Collection[str] = (),
    source: Source | None = None,
) -> Block:
    """The body, with an argument in place of each parameter and its own names renamed.

    The `clipped` parameters read zero and drop writes outside the caller's buffer. With a `source`,
    every statement comes from that line.
    """
    values: dict[Var, Expr] = {}
    views: dict[str, View] = {}
    for param in proc.params:
        arg = args[param.name]
        if isinstance(param, Buffer) and isinstance(arg, View):
            views[param.name] = arg
            for size, extent in zip(param.shape, arg.shape, strict=True):
                if isinstance(size, Var):
                    values.setdefault(size, extent)
        elif isinstance(param, Var) and not isinstance(arg, View):
            values[param] = arg

    def renamed(var: Var) -> Var:
        values[var] = fresh = Var(rename(var.name), var.dtype)
        return fresh

    def inside(buffer: Buffer, indices: Sequence[Expr]) -> Expr:
        return functools.reduce(operator.and_, in_bounds(buffer, indices), as_expr(True))

    def moved(inner: View) -> View:
        outer = views[inner.buffer.name]
        dims = tuple(outer.dims[dim] for dim in inner.dims)
        rank = outer.rank if inner.rank is None else inner.rank
        view = subview(outer, inner.origin, inner.shape, dims)
        bounds = list(view.bounds)
        for own_dim, start, stop in inner.bounds:
            dim = outer.dims[own_dim]
            bounds.append(Bound(dim, outer.origin[dim] + start, outer.origin[dim] + stop))
        return replace(view, rank=rank, bounds=tuple(bounds))

    def node(expr: Expr) -> Expr:
        if isinstance(expr, Load):
            view = views[expr.buffer.name]
            load = Load(view.buffer, view.indices(expr.indices))
            if expr.buffer.name in clipped:
                return op("select", inside(load.buffer, load.indices), load, const(0, load.dtype))
            return load
        return values.get(expr, expr) if isinstance(expr, Var) else expr

    def statement(stmt: Stmt) -> Stmt:
        stmt = walk.map_own_exprs(stmt, lambda expr: walk.rewrite_expr(expr, node))
        stmt = replace(stmt, source=source or stmt.source)
        match stmt:
            case For(var) | Let(var):
                stmt = replace(stmt, var=renamed(var))
            case Elements(indices, view):
                stmt = replace(stmt, vars=tuple(map(renamed, indices)), view=moved(view))
            case Alloc(buffer):
                shape = tuple(walk.rewrite_expr(extent, node) for extent in buffer.shape)
                over = buffer.over and views[buffer.over].buffer.name
                own = replace(buffer, name=rename(buffer.name), shape=shape, over=over)
                stmt, views[buffer.name] = replace(stmt, buffer=own), View.whole(own)
            case Store(buffer, indices):
                view = views[buffer.name]
                stmt = replace(stmt, buffer=view.buffer, indices=view.indices(indices))
                if buffer.name in clipped:
                    return If(inside(stmt.buffer, stmt.indices), (stmt,), source=stmt.source)
            case Call(_, inner):
                stmt = replace(
                    stmt, args=tuple(moved(a) if isinstance(a, View) else a for a in inner)
                )
        return walk.map_blocks(stmt, block)

    def block(body: Block) -> Block:
        return tuple(map(statement, body))

    return block(proc.body)
