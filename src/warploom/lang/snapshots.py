"""Puts loads back into the expressions that use them, wherever that changes nothing.

`x = a[i]` means the value that the element has at that line, so the tracer first records each
load as a `Let`. Most are used before anything could change the element, and read better inline.
"""

import dataclasses
from collections.abc import Collection

from warploom import ir
from warploom.errors import Error
from warploom.ir import walk
from warploom.ir.exprs import arithmetic_type
from warploom.ir.verify import ESCAPED
from warploom.lang.builder import Builder

# A buffer's name, or the name of the whole space where buffers may overlap.
MemoryName = str


def inline_snapshots(
    body: ir.Block, builder: Builder, overlapping: Collection[str] = ()
) -> ir.Block:
    """`overlapping` names the parameters that may share memory."""
    kept = _Staleness(body, builder.snapshots, set(overlapping)).kept
    values: dict[ir.Var, ir.Expr] = {}

    def block(stmts: ir.Block) -> ir.Block:
        result: list[ir.Stmt] = []
        for stmt in stmts:
            stmt = walk.map_own_exprs(stmt, lambda expr: walk.substitute_expr(expr, values))
            if isinstance(stmt, ir.Let) and stmt.var in builder.snapshots:
                if stmt.var not in kept:
                    values[stmt.var] = stmt.value
                    continue
                named = ir.Var(builder.name(f"{stmt.var.name.split()[0]}_value"), stmt.var.dtype)
                values[stmt.var] = named
                stmt = dataclasses.replace(stmt, var=named)
            result.append(_as_reduction(walk.map_blocks(stmt, block)))
        return tuple(result)

    return block(body)


class _Staleness:
    """Finds the snapshots that are used after their element may have changed."""

    def __init__(self, body: ir.Block, snapshots: set[ir.Var], overlapping: set[str]) -> None:
        self.snapshots = snapshots
        self.kept: set[ir.Var] = set()
        self._reads: dict[ir.Var, set[MemoryName]] = {}
        self._fresh: set[ir.Var] = set()
        allocs = [stmt.buffer for stmt in walk.statements(body) if isinstance(stmt, ir.Alloc)]
        self._aliased = overlapping | {name for b in allocs if b.over for name in (b.name, b.over)}
        self._block(body, set())

    def _block(self, body: ir.Block, outer: set[ir.Var]) -> None:
        visible = set(outer)
        for stmt in body:
            if isinstance(stmt, ir.While):
                self._change(stmt)  # its condition is tested after its body too
            used = {v for expr in walk.own_exprs(stmt) for v in walk.variables(expr)}
            used &= self.snapshots
            if escaped := used - visible:
                name = escaped.pop().name.split()[0]
                raise Error(ir.located(f"a value read from `{name}` {ESCAPED}", stmt.source))
            self.kept |= used - self._fresh
            if isinstance(stmt, ir.Let) and stmt.var in self.snapshots:
                loads = [node for node in walk.subexprs(stmt.value) if isinstance(node, ir.Load)]
                places = {place for load in loads for place in self._places(load.buffer)}
                self._reads[stmt.var] = places.union(*(self._reads[var] for var in used))
                self._fresh.add(stmt.var)
                visible.add(stmt.var)
            if not isinstance(stmt, ir.If | ir.Role | ir.Let):
                self._change(stmt)  # a loop's later iterations see all that its body changes
            for inner in walk.blocks(stmt):
                self._block(inner, visible)
        self._fresh -= visible - outer

    def _places(self, buffer: ir.Buffer) -> set[MemoryName]:
        places = {"aliased memory" if buffer.name in self._aliased else buffer.name}
        if buffer.space != "local" and not buffer.constant:
            places.add("synchronised memory")
        return places

    def _change(self, stmt: ir.Stmt) -> None:
        if not self._fresh:
            return
        changed = {place for buffer in walk.written((stmt,)) for place in self._places(buffer)}
        changed.discard("synchronised memory")
        calls = [s.callee for s in walk.statements((stmt,)) if isinstance(s, ir.Call)]
        if any(isinstance(callee, ir.Instr) and callee.effect for callee in calls):
            changed.add("synchronised memory")
        self._fresh = {var for var in self._fresh if not self._reads[var] & changed}


def _as_reduction(stmt: ir.Stmt) -> ir.Stmt:
    if not isinstance(stmt, ir.Store) or stmt.buffer.dtype.kind in ("bool", "barrier"):
        return stmt
    old = ir.cast(ir.Load(stmt.buffer, stmt.indices), arithmetic_type(stmt.buffer.dtype))
    value = stmt.value
    if isinstance(value, ir.Op) and value.kind == "cast":
        value = value.args[0]
    match value:
        case ir.Op("add" | "min" | "max" as kind, (a, b)) if old in (a, b):
            return dataclasses.replace(stmt, value=b if a == old else a, reduce=kind)
    return stmt
