"""Finds the statements that may read a wgmma's results before anything has computed with them.

ptxas moves a bare conversion of such a register up to the wgmma, and then serialises the wgmmas
(warning C7514). The emitter prevents that with one addition for each conversion, so it pays to
know where none is needed. The analysis follows each register through the unrolled loops.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from warploom import ir
from warploom.ir import walk
from warploom.ir.exprs import INTEGER_OPERATORS
from warploom.isa.encoding import layout_of
from warploom.lower.fragments import register_index

Register = tuple[str, int]  # a fragment's name, and an element's place in its thread
Raw = frozenset[Register]
Counters = Mapping[ir.Var, int]


def raw_reads(proc: ir.Proc) -> Mapping[int, set[str]]:
    """For each statement, by its `id`, the fragments from which it may read a raw result."""
    analysis = _Analysis(proc)
    if any(map(_is_wgmma, walk.statements(proc.body))):
        analysis.block(proc.body, frozenset(), {})
    return analysis.found


class _Analysis:
    def __init__(self, proc: ir.Proc) -> None:
        self.facts = ir.Facts.of(proc)
        self.found: dict[int, set[str]] = defaultdict(set)
        self.copies: set[str] = set()  # variables and local buffers that a raw result has reached
        self._loads: dict[int, list[ir.Load]] = {}
        self._places: dict[int, ir.Expr] = {}

    def block(self, block: ir.Block, raw: Raw, counters: Counters) -> Raw:
        """The registers that may be raw after `block`, given those before it."""
        for stmt in block:
            for load in self.fragment_loads(stmt) if raw else ():
                if not raw.isdisjoint(self.registers(load, counters)):
                    self.found[id(stmt)].add(load.buffer.name)
            raw = self.statement(stmt, raw, counters)
        return raw

    def statement(self, stmt: ir.Stmt, raw: Raw, counters: Counters) -> Raw:
        match stmt:
            case ir.Call(_, (ir.View(accumulator), *_)) if _is_wgmma(stmt):
                return raw | _every_register(accumulator)
            case ir.Let(var, value) if self.forwards(value, raw, counters):
                self.copies.add(var.name)
            case ir.Store():
                return self.store(stmt, raw, counters)
            case ir.For(var, ir.Const(count), body, "unroll"):
                for index in range(count):
                    raw = self.block(body, raw, {**counters, var: index})
            case ir.If(ir.Const(True), body):
                return self.block(body, raw, counters)
            case ir.If(_, body, otherwise):
                return self.block(body, raw, counters) | self.block(otherwise, raw, counters)
            case _:  # a role, or a loop that runs any number of times
                for body in walk.blocks(stmt):
                    while not (after := self.block(body, raw, counters)) <= raw:
                        raw |= after
        return raw

    def store(self, store: ir.Store, raw: Raw, counters: Counters) -> Raw:
        copies_raw = not store.reduce and self.forwards(store.value, raw, counters)
        if store.buffer.space == "fragment":
            registers = self.registers(store, counters)
            if copies_raw:
                return raw | registers
            return raw - registers if len(registers) == 1 else raw
        if copies_raw and store.buffer.space == "local":
            self.copies.add(store.buffer.name)
        return raw

    def forwards(self, value: ir.Expr, raw: Raw, counters: Counters) -> bool:
        """Whether the C++ compiler may reduce `value` to a raw register."""
        match value:
            case ir.Load(buffer) if buffer.space == "fragment":
                return not raw.isdisjoint(self.registers(value, counters))
            case ir.Load(ir.Buffer(name)) | ir.Var(name):
                return name in self.copies
            case (
                ir.Op("select" | "bitcast" | "neg" | "abs", sources)
                | ir.Op("mul" | "div", ((_, ir.Const(1)) | (ir.Const(1), _)) as sources)
                | ir.Op("add" | "sub", ((_, ir.Const(0)) | (ir.Const(0), _)) as sources)
            ):
                return any(self.forwards(source, raw, counters) for source in sources)
        return False

    def fragment_loads(self, stmt: ir.Stmt) -> list[ir.Load]:
        if id(stmt) not in self._loads:
            self._loads[id(stmt)] = list(_fragment_loads(stmt))
        return self._loads[id(stmt)]

    def registers(self, access: ir.Load | ir.Store, counters: Counters) -> Raw:
        """The one that `access` names in this iteration, or all of its fragment's if unknown."""
        if id(access) not in self._places:
            self._places[id(access)] = register_index(access.buffer, access.indices, self.facts)
        place = _value(self._places[id(access)], counters)
        if place is None:
            return _every_register(access.buffer)
        return frozenset([(access.buffer.name, place)])


def _is_wgmma(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.Call) and getattr(stmt.callee, "completion", "") == "wgmma_group"


def _every_register(fragment: ir.Buffer) -> Raw:
    count = layout_of(fragment).span("register")
    return frozenset((fragment.name, place) for place in range(count))


def _fragment_loads(stmt: ir.Stmt) -> Iterator[ir.Load]:
    for expr in walk.own_exprs(stmt):
        for node in walk.inputs(expr):
            if isinstance(node, ir.Load) and node.buffer.space == "fragment":
                yield node


def _value(expr: ir.Expr, counters: Counters) -> int | None:
    match expr:
        case ir.Const(value):
            return int(value)
        case ir.Var():
            return counters.get(expr)
        case ir.Op(kind, args) if kind in INTEGER_OPERATORS:
            values = [_value(arg, counters) for arg in args]
            return None if None in values else INTEGER_OPERATORS[kind](*values)
    return None
