"""Turns a "vector" loop into accesses of up to 16 bytes, where they are contiguous and aligned."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from warploom import ir, isa
from warploom.errors import Error
from warploom.ir import walk
from warploom.ir.dtypes import i32
from warploom.ir.exprs import arithmetic_type, with_args
from warploom.ir.simplify import linear
from warploom.isa import encoding
from warploom.isa.memory import with_tested_alignment
from warploom.schedule import parallel, tree


def widened(loop: ir.For, facts: ir.Facts, names: tree.Names) -> ir.Block:
    """A wide path for when every lane passes every guard, and the plain loop for the edges."""
    return _Widener(loop, facts, names).block(loop.body)


class _Widener:
    def __init__(self, loop: ir.For, facts: ir.Facts, names: tree.Names) -> None:
        self.loop, self.facts, self.names = loop, facts, names
        self.lane, self.lanes = loop.var, parallel.count(loop)

    def block(self, body: ir.Block) -> ir.Block:
        result: list[ir.Stmt] = []
        for number, stmt in enumerate(body):
            if isinstance(stmt, ir.Let):
                return (*result, *self.named(stmt, body[number + 1 :]))
            result += self.statement(stmt)
        return tuple(result)

    def named(self, let: ir.Let, rest: ir.Block) -> ir.Block:
        """A named value takes a register for each lane."""
        name = self.names.fresh(f"{let.var.name}_lanes")
        held = ir.Load(
            ir.Buffer(name, let.var.dtype, (ir.Const(self.lanes),), "local"), (self.lane,)
        )

        def setting(value: ir.Expr) -> ir.Stmt:
            if isinstance(value, ir.Op) and value.kind == "select":
                test, yes, no = value.args
                if isinstance(no, ir.Const) and not tree.loads(test):  # the guard of a ragged edge
                    return ir.If(test, (setting(yes),), (setting(no),), source=let.source)
            return ir.Store(held.buffer, held.indices, value, source=let.source)

        body = (setting(let.value), *walk.substitute(rest, {let.var: held}))
        return (ir.Alloc(held.buffer, source=let.source), *self.block(body))

    def statement(self, stmt: ir.Stmt) -> ir.Block:
        """Lanes are independent, so each statement may run for all of them before the next."""
        if isinstance(stmt, ir.Store):
            return self.store(stmt)
        if not isinstance(stmt, ir.If) or tree.loads(stmt.condition):
            return self.each_lane((stmt,))
        uniform = self.lane not in walk.variables(stmt.condition)
        edge = self.block(stmt.otherwise) if uniform else self.each_lane((stmt,))
        return (ir.If(self.in_all_lanes(stmt.condition), self.block(stmt.body), edge),)

    def in_all_lanes(self, condition: ir.Expr) -> ir.Expr:
        tests = tree.conjuncts(condition)
        return tree.conjunction(self.at(test, n) for test in tests for n in self.deciding(test))

    def deciding(self, test: ir.Expr) -> range:
        """The lanes to test, to know that all pass: the two ends, if the test is linear."""
        if isinstance(test, ir.Op) and test.kind in ("lt", "le") and test.args[0].dtype == i32:
            terms = linear(test.args[0] - test.args[1])[0]
            if not any(self.lane in walk.variables(term) for term in terms if term != self.lane):
                return range(0, self.lanes, max(self.lanes - 1, 1))
        return range(self.lanes)

    def at(self, expr: ir.Expr, lane: int) -> ir.Expr:
        return self.facts.simplify(walk.substitute_expr(expr, {self.lane: ir.Const(lane)}))

    def each_lane(self, body: ir.Block) -> ir.Block:
        loop = dataclasses.replace(self.loop, body=body, kind="unroll")
        return tree.renamed((loop,), "", self.names, deep=True) if body else ()

    def store(self, store: ir.Store) -> ir.Block:
        target, value = ir.Load(store.buffer, store.indices), store.value
        if store.reduce:
            old = ir.cast(target, arithmetic_type(target.dtype))
            value = ir.cast(ir.op(store.reduce, old, value), target.dtype)
        result: list[ir.Stmt] = []
        held: dict[ir.Expr, ir.Load] = {}
        for read, condition, load in dict.fromkeys(_reads(value)):
            if pieces := self.pieces(load):
                registers = self.registers(load, result)
                held[read] = ir.Load(registers, (self.lane,))
                # Only the load branches, so that several can be in flight.
                wide = self.copies(registers, pieces, loading=True)
                aligned = self.alignment_test(pieces[0])
                # A guard that is the same in every lane fails in all, and leaves only its fill.
                fills = aligned == tree.TRUE and self.lane not in walk.variables(condition)
                rest = read.args[2] if fills and read is not load else read
                slow = self.each_lane((ir.Store(registers, (self.lane,), rest),))
                result += _either(self.in_all_lanes(condition) & aligned, wide, slow)
        direct = held.get(value)
        value = _replaced(value, held)
        pieces = self.pieces(target)
        if direct and pieces:
            return (*result, *self.stores(direct.buffer, store, pieces))
        if pieces:
            target = ir.Load(self.registers(target, result), (self.lane,))
        result += self.each_lane(
            (ir.Store(target.buffer, target.indices, value, source=store.source),)
        )
        return (*result, *(self.stores(target.buffer, store, pieces) if pieces else ()))

    def stores(self, registers: ir.Buffer, store: ir.Store, pieces: list[ir.View]) -> ir.Block:
        value = ir.Load(registers, (self.lane,))
        slow = self.each_lane((dataclasses.replace(store, value=value, reduce=None),))
        wide = self.copies(registers, pieces, loading=False)
        return _either(self.alignment_test(pieces[0]), wide, slow)

    def registers(self, element: ir.Load, block: list[ir.Stmt]) -> ir.Buffer:
        name = self.names.fresh(f"{element.buffer.name}_lanes")
        buffer = ir.Buffer(name, element.dtype, (ir.Const(self.lanes),), "local")
        block.append(ir.Alloc(buffer, source=self.loop.source))
        return buffer

    def copies(self, registers: ir.Buffer, pieces: list[ir.View], loading: bool) -> ir.Block:
        result: list[ir.Stmt] = []
        for number, piece in enumerate(pieces):
            own = ir.View(registers, (piece.shape[0] * number,), piece.shape, (0,))
            call = isa.copy.select(own, piece) if loading else isa.copy.select(piece, own)
            tested = with_tested_alignment(call.callee)
            result.append(ir.Call(tested, call.args, source=self.loop.source))
        return tuple(result)

    def pieces(self, element: ir.Load) -> list[ir.View]:
        """The widest views that cover the element's lanes; none if they are scattered."""
        buffer, size = element.buffer, element.dtype.size_bytes
        if buffer.space not in ("global", "shared") or size > 4 or element.dtype.kind == "bool":
            return []
        if any(index.dtype != i32 or tree.loads(index) for index in element.indices):
            return []
        origin = tuple(self.at(index, 0) for index in element.indices)
        steps = [self.facts.simplify(i - o) for i, o in zip(element.indices, origin, strict=True)]
        dims = [dim for dim, step in enumerate(steps) if step != ir.Const(0)]
        if len(dims) != 1 or steps[dims[0]] != self.lane:
            return []
        whole = ir.View(buffer, origin, (ir.Const(self.lanes),), tuple(dims))
        counts = [width // size for width in (16, 8, 4) if width > size]
        choices = [
            [encoding.box(whole, (start,), (count,)) for start in range(0, self.lanes, count)]
            for count in counts
            if self.lanes % count == 0
        ]
        choices = [views for views in choices if all(map(self.may_be_aligned, views))]
        # A width that suits every row beats a wider one that suits only some.
        return max(choices, key=lambda views: self.is_aligned_in_array(views[0]), default=[])

    def may_be_aligned(self, view: ir.View) -> bool:
        """In shared memory, that makes it certain."""
        try:
            encoding.require_contiguous(view, self.facts)
            encoding.require_aligned(view, self.facts, view.extents[0] * view.dtype.size_bytes)
        except Error:
            return False
        return True

    def is_aligned_in_array(self, view: ir.View) -> bool:
        """Whether the view is aligned wherever its buffer's first element is."""
        if view.buffer.space == "shared":
            return True
        offset = encoding.offset_bytes(view.buffer, view.origin)
        return self.facts.is_multiple(offset, view.extents[0] * view.dtype.size_bytes)

    def alignment_test(self, view: ir.View) -> ir.Expr:
        """An array that is not `aligned` may start anywhere, and a symbolic stride is unknown."""
        known = self.is_aligned_in_array(view)
        if view.buffer.space == "shared" or (known and view.buffer.aligned):
            return tree.TRUE
        address = ir.Address(view.buffer) if known else encoding.address(view)
        return ir.op("eq", address % (view.extents[0] * view.dtype.size_bytes), 0)


def _either(test: ir.Expr, wide: ir.Block, slow: ir.Block) -> ir.Block:
    return wide if test == tree.TRUE else (ir.If(test, wide, slow),)


def _reads(expr: ir.Expr) -> list[tuple[Any, ir.Expr, ir.Load]]:
    """Each load that always runs, and each `select(test, load, fill)`, with its test and load."""
    match expr:
        case ir.Load():
            return [(expr, tree.TRUE, expr)]
        case ir.Op("select", (test, ir.Load() as load, ir.Const())) if not tree.loads(test):
            return [(expr, test, load)]
        case ir.Op(kind, args):
            return [
                read for arg in (args[:1] if kind == "select" else args) for read in _reads(arg)
            ]
    return []


def _replaced(expr: ir.Expr, held: Mapping[ir.Expr, ir.Load]) -> ir.Expr:
    if expr in held:
        return held[expr]
    if isinstance(expr, ir.Op) and expr.args:
        return with_args(expr, tuple(_replaced(arg, held) for arg in expr.args))
    return expr
