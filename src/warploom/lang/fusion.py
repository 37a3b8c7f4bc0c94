"""Joins the loops of tile expressions, by forward substitution of their temporaries.

`S[...] = wl.exp2(S * scale)` is traced as three loops and two temporaries, and becomes one loop.
"""

import collections
from collections.abc import Iterator

from warploom import ir
from warploom.ir import pseudo, walk
from warploom.lang.builder import Builder

_MOST_FUSED = 100  # operations: a result that is read twice doubles at each substitution


def fuse_tile_loops(body: ir.Block, builder: Builder) -> ir.Block:
    return _Fusion(body, builder).block(body) if builder.temporaries else body


class _Fusion:
    def __init__(self, body: ir.Block, builder: Builder) -> None:
        self.temporaries, self.tile_loops = builder.temporaries, builder.tile_loops
        self.storage_of = builder.storage_of
        self.readers: collections.Counter[str] = collections.Counter()
        # Uses other than loads. A temporary that is only defined has two: its loop and its store.
        self.other_uses: collections.Counter[str] = collections.Counter()
        for stmt in walk.statements(body):
            self.readers.update({load.buffer.name for load in _own_loads(stmt)})
            self.other_uses.update(view.buffer.name for view in walk.views(stmt))
            if isinstance(stmt, ir.Store):
                self.other_uses[stmt.buffer.name] += 1
            elif isinstance(stmt, ir.Alloc) and stmt.buffer.over:
                self.other_uses[stmt.buffer.over] += 1

    def block(self, block: ir.Block) -> ir.Block:
        done: list[ir.Stmt] = []
        rest = list(block)
        while rest:
            stmt = rest.pop(0)
            if (fused := self.substituted(stmt, rest)) is None:
                done.append(walk.map_blocks(stmt, self.block))
            else:
                allocation = ir.Alloc(_store_of(stmt).buffer)
                done, rest = [kept for kept in done if kept != allocation], fused
        return tuple(done)

    def substituted(self, stmt: ir.Stmt, rest: list[ir.Stmt]) -> list[ir.Stmt] | None:
        """`rest` with the temporary that `stmt` defines written out, if that is safe and pays."""
        if not self.is_tile_loop(stmt):
            return None
        assert isinstance(stmt, ir.Elements)
        buffer, loads = stmt.view.buffer, list(_own_loads(_store_of(stmt)))
        if buffer.name not in self.temporaries or self.other_uses[buffer.name] != 2:
            return None
        if buffer.layout:
            return None
        size = sum(1 for _ in walk.subexprs(_store_of(stmt).value))
        if size > _MOST_FUSED:
            return None
        if not loads:  # a function of indices alone, which has the same value everywhere
            return [_written_out(stmt, later) for later in rest]
        if self.readers[buffer.name] != 1:
            return None
        read = {self.storage_of(load.buffer) for load in loads}
        for place, later in enumerate(rest):
            if self.is_tile_loop(later) and _reads(_store_of(later), buffer):
                assert isinstance(later, ir.Elements)
                fused = _written_out(stmt, later)
                if later.view.shape != buffer.shape or self.overwrites_input(_store_of(fused)):
                    return None
                return [*rest[:place], fused, *rest[place + 1 :]]
            # Work is not moved past an instruction: its place may be the author's overlap.
            passable = isinstance(later, ir.Alloc | ir.Let) or pseudo.effect(later)
            written = map(self.storage_of, walk.written((later,)))
            if not (passable or self.is_tile_loop(later)) or read.intersection(written):
                return None
        return None

    def overwrites_input(self, store: ir.Store) -> bool:
        """Whether one iteration may write what another reads."""
        own, storage = ir.Load(store.buffer, store.indices), self.storage_of(store.buffer)
        return any(x != own and self.storage_of(x.buffer) == storage for x in _own_loads(store))

    def is_tile_loop(self, stmt: ir.Stmt) -> bool:
        return isinstance(stmt, ir.Elements) and stmt.vars in self.tile_loops


def _store_of(loop: ir.Stmt) -> ir.Store:
    assert isinstance(loop, ir.Elements) and isinstance(loop.body[0], ir.Store)
    return loop.body[0]


def _own_loads(stmt: ir.Stmt) -> Iterator[ir.Load]:
    nodes = (node for expr in walk.own_exprs(stmt) for node in walk.inputs(expr))
    return (node for node in nodes if isinstance(node, ir.Load))


def _reads(stmt: ir.Stmt, buffer: ir.Buffer) -> bool:
    return any(load.buffer == buffer for load in _own_loads(stmt))


def _written_out(definition: ir.Elements, stmt: ir.Stmt) -> ir.Stmt:
    buffer, value = definition.view.buffer, _store_of(definition).value
    if not any(_reads(inner, buffer) for inner in walk.statements((stmt,))):
        return stmt

    def rule(node: ir.Expr) -> ir.Expr:
        if not isinstance(node, ir.Load) or node.buffer != buffer:
            return node
        return walk.substitute_expr(value, dict(zip(definition.vars, node.indices, strict=True)))

    return walk.map_exprs((stmt,), lambda expr: walk.rewrite_expr(expr, rule))[0]
