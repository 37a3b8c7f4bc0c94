"""Replaces each call of a procedure with its body."""

import dataclasses

from warploom import ir
from warploom.ir import walk

replace = dataclasses.replace


def inline_calls(proc: ir.Proc) -> ir.Proc:
    calls = (stmt for stmt in walk.statements(proc.body) if isinstance(stmt, ir.Call))
    if not any(isinstance(call.callee, ir.Proc) for call in calls):
        return proc
    taken = walk.names(proc)

    def rule(stmt: ir.Stmt) -> ir.Block:
        if isinstance(stmt, ir.Call) and isinstance(stmt.callee, ir.Proc):
            return _Inliner(taken).call(inline_calls(stmt.callee), stmt)
        return (stmt,)

    return replace(proc, body=walk.rewrite(proc.body, rule))


class _Inliner:
    """Rewrites one callee's body in the caller's names."""

    def __init__(self, taken: set[str]) -> None:
        self.taken = taken
        self.values: dict[ir.Var, ir.Expr] = {}
        self.views: dict[str, ir.View] = {}
        self.bindings: list[ir.Stmt] = []

    def call(self, callee: ir.Proc, call: ir.Call) -> ir.Block:
        for param, arg in zip(callee.params, call.args, strict=True):
            if isinstance(param, ir.Var):
                assert not isinstance(arg, ir.View)
                self.values[param] = self.held(param.name, ir.cast(arg, param.dtype), call)
                continue
            assert isinstance(arg, ir.View)
            origin = tuple(self.held(f"{param.name}_start", start, call) for start in arg.origin)
            self.views[param.name] = replace(arg, origin=origin)
            for size, extent in zip(param.shape, arg.shape, strict=True):
                if isinstance(size, ir.Var):
                    self.values.setdefault(size, extent)
        return (*self.bindings, *self.block(callee.body))

    def held(self, hint: str, value: ir.Expr, call: ir.Call) -> ir.Expr:
        """An argument is read at the call, before the body can change what it loads."""
        if not any(isinstance(node, ir.Load) for node in walk.subexprs(value)):
            return value
        var = ir.Var(walk.fresh_name(hint, self.taken), value.dtype)
        self.bindings.append(ir.Let(var, value, source=call.source))
        return var

    def block(self, block: ir.Block) -> ir.Block:
        return tuple(map(self.statement, block))

    def statement(self, stmt: ir.Stmt) -> ir.Stmt:
        stmt = walk.map_own_exprs(stmt, lambda expr: walk.rewrite_expr(expr, self.node))
        match stmt:
            case ir.For(var) | ir.Let(var):
                stmt = replace(stmt, var=self.renamed(var))
            case ir.Elements(indices, view):
                stmt = replace(stmt, vars=tuple(map(self.renamed, indices)), view=self.view(view))
            case ir.Alloc(buffer):
                shape = tuple(walk.rewrite_expr(extent, self.node) for extent in buffer.shape)
                over = buffer.over and self.views[buffer.over].buffer.name
                name = walk.fresh_name(buffer.name, self.taken)
                stmt = replace(stmt, buffer=replace(buffer, name=name, shape=shape, over=over))
                self.views[buffer.name] = ir.View.whole(stmt.buffer)
            case ir.Store(buffer, indices):
                view = self.views[buffer.name]
                stmt = replace(stmt, buffer=view.buffer, indices=view.indices(indices))
            case ir.Call(_, args):
                moved = (self.view(arg) if isinstance(arg, ir.View) else arg for arg in args)
                stmt = replace(stmt, args=tuple(moved))
        return walk.map_blocks(stmt, self.block)

    def node(self, expr: ir.Expr) -> ir.Expr:
        if isinstance(expr, ir.Load):
            view = self.views[expr.buffer.name]
            return ir.Load(view.buffer, view.indices(expr.indices))
        return self.values.get(expr, expr) if isinstance(expr, ir.Var) else expr

    def view(self, inner: ir.View) -> ir.View:
        outer = self.views[inner.buffer.name]
        dims = tuple(outer.dims[dim] for dim in inner.dims)
        rank = outer.rank if inner.rank is None else inner.rank
        return ir.View(outer.buffer, outer.indices(inner.origin), inner.shape, dims, rank)

    def renamed(self, var: ir.Var) -> ir.Var:
        self.values[var] = fresh = ir.Var(walk.fresh_name(var.name, self.taken), var.dtype)
        return fresh
