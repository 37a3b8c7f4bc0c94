"""Plain loops over a fragment that instructions lay out: each thread takes its own elements."""

import dataclasses
from collections.abc import Iterator, Mapping

from warploom import analysis, ir
from warploom.ir import walk
from warploom.ir.dtypes import i32
from warploom.ir.simplify import from_linear, linear
from warploom.schedule import parallel, tree
from warploom.schedule.tree import refuse


def with_elements(proc: ir.Proc) -> tuple[ir.Proc, dict[str, int]]:
    """Also returns how many threads hold each fragment. One that nothing lays out turns local."""
    widths = _widths(proc)
    allocs = [stmt.buffer for stmt in walk.statements(proc.body) if isinstance(stmt, ir.Alloc)]
    plain = {
        buffer.name: dataclasses.replace(buffer, space="local")
        for buffer in allocs
        if buffer.space == "fragment" and buffer.name not in widths
    }
    if plain:
        proc = dataclasses.replace(proc, body=walk.replace_buffers(proc.body, plain))
    if not widths:
        return proc, widths
    body = _Converter(proc, widths).block(proc.body, narrowest=None)
    return dataclasses.replace(proc, body=walk.rewrite(body, _unrolled)), widths


def _touched(stmt: ir.Stmt) -> Iterator[ir.Load]:
    """The single elements of fragments that `stmt` itself stores and loads."""
    own = [ir.Load(stmt.buffer, stmt.indices)] if isinstance(stmt, ir.Store) else []
    own += [load for expr in walk.own_exprs(stmt) for load in tree.loads(expr)]
    return (element for element in own if element.buffer.space == "fragment")


def _widths(proc: ir.Proc) -> dict[str, int]:
    stmts, widths = list(walk.statements(proc.body)), dict[str, int]()
    for stmt in stmts:
        for view in walk.views(stmt):
            if view.buffer.space == "fragment":
                widths[view.buffer.name] = max(
                    widths.get(view.buffer.name, 32), parallel.width(stmt)
                )
        if isinstance(stmt, ir.Alloc) and stmt.buffer.space == "fragment" and stmt.buffer.layout:
            threads = stmt.buffer.layout.span("thread")
            if threads not in (32, 128):
                refuse(
                    f"bind `{stmt.buffer.name}`: its layout spans {threads} threads",
                    stmt,
                    "Spread it over a warp or a warpgroup, or write the kernel with isa.launch.",
                )
            widths[stmt.buffer.name] = threads
    # A fragment takes the width of any other of its shape that it is computed with. Two passes let
    # that spread backwards too.
    for stmt in stmts * 2:
        together = [element.buffer for element in _touched(stmt)]
        for known in [buffer for buffer in together if buffer.name in widths]:
            for buffer in together:
                if buffer.shape == known.shape:
                    widths.setdefault(buffer.name, widths[known.name])
    return widths


class _Converter:
    def __init__(self, proc: ir.Proc, widths: Mapping[str, int]) -> None:
        self.widths, self.names = widths, tree.Names(proc)
        self.every = analysis.accesses(proc.body)
        self.facts = ir.Facts.of(proc)

    def block(self, block: ir.Block, narrowest: ir.For | None) -> ir.Block:
        return tuple(self.statement(stmt, narrowest) for stmt in block)

    def statement(self, stmt: ir.Stmt, narrowest: ir.For | None) -> ir.Stmt:
        if isinstance(stmt, ir.For) and stmt.kind in parallel.WIDTHS:
            narrowest = stmt
        elif isinstance(stmt, ir.For) and (converted := self.converted(stmt)):
            stmt = converted
        if isinstance(stmt, ir.Elements):
            name = stmt.view.buffer.name
            if narrowest and parallel.WIDTHS[narrowest.kind] < self.widths[name]:
                refuse(
                    f"bind `{narrowest.var.name}` to {narrowest.kind}: it walks `{name}`, which an "
                    f"instruction has spread over {self.widths[name]} threads already",
                    narrowest,
                    "Leave it serial, and each thread will take the elements that it holds.",
                )
            return stmt
        if element := next(_touched(stmt), None):
            refuse(
                f"reach {ir.print_expr(element)}: an instruction spreads `{element.buffer.name}` "
                "over threads",
                stmt,
                "Tensorize this access too, or make it a nest of serial, independent loops over "
                "whole tiles.",
            )
        return walk.map_blocks(stmt, lambda body: self.block(body, narrowest))

    def converted(self, loop: ir.For) -> ir.Elements | None:
        """The loops from `loop` inwards as one `Elements`, if they count through a box."""
        stmts = list(walk.statements((loop,)))
        element = next((element for stmt in stmts for element in _touched(stmt)), None)
        plain = ("serial", "unroll", "vector")
        if (
            element is None
            or any(isinstance(stmt, ir.Elements) or walk.views(stmt) for stmt in stmts)
            or any(inner.kind not in plain for inner in tree.loops_of(stmts))
            or any(index.dtype != i32 for index in element.indices)
        ):
            return None
        used = {var for index in element.indices for var in walk.variables(index)}
        band = []
        for inner in tree.perfect_nest(loop):
            if not isinstance(inner.extent, ir.Const):
                break
            if inner.var not in used and inner.extent.value != 1:
                break
            band.append(inner)
        if not band or any(analysis.carried(self.every, inner) for inner in band):
            return None
        return self.over(element, band)

    def over(self, element: ir.Load, band: list[ir.For]) -> ir.Elements | None:
        extents = {loop.var: parallel.count(loop) for loop in band}
        values: dict[ir.Var, ir.Expr] = {var: ir.Const(0) for var, n in extents.items() if n == 1}
        inner = tree.bound_variables((band[0],))
        origin, shape, dims, indices = [], [], [], []
        for dim, index in enumerate(element.indices):
            terms, constant = linear(
                walk.substitute_expr(index, {v: ir.Const(0) for v, n in extents.items() if n == 1})
            )
            digits = sorted((terms[var], var.name) for var in extents if var in terms)
            rest = {term: scale for term, scale in terms.items() if term not in extents}
            origin.append(from_linear(rest, constant, i32))
            if walk.variables(origin[-1]) & inner:
                return None
            if not digits:
                continue
            own, weight = ir.Var(self.names.fresh(f"{element.buffer.name}_index")), 1
            for scale, name in digits:
                var = ir.Var(name)
                if scale != weight or var in values:
                    return None
                values[var] = own // weight % extents[var]
                weight *= extents[var]
            self.facts.add_loop(own, ir.Const(weight))
            shape.append(ir.Const(weight))
            dims.append(dim)
            indices.append(own)
        if not indices or set(values) != set(extents):
            return None
        view = ir.View(element.buffer, tuple(origin), tuple(shape), tuple(dims))
        body = band[-1].body
        for other in {e.buffer for s in walk.statements(body) for e in _touched(s)}:

            def whole(at: tuple[ir.Expr, ...]) -> tuple[ir.Expr, ...]:
                return view.indices(indices) if at == element.indices else at

            body = tree.reindexed(body, other.name, other, whole, range(len(other.shape)))
        simplify = ir.Facts({var: self.facts.ranges[var] for var in indices}).simplify
        body = walk.map_exprs(walk.substitute(body, values), simplify)
        return ir.Elements(tuple(indices), view, body, source=band[0].source)


def _unrolled(stmt: ir.Stmt) -> ir.Block:
    """A loop that picks registers must be unrolled."""
    if isinstance(stmt, ir.For) and stmt.kind == "serial" and isinstance(stmt.extent, ir.Const):
        for inner in walk.statements(stmt.body):
            held = [view.origin for view in walk.views(inner) if view.buffer.space == "fragment"]
            if any(stmt.var in walk.variables(index) for origin in held for index in origin):
                return (dataclasses.replace(stmt, kind="unroll"),)
    return (stmt,)
