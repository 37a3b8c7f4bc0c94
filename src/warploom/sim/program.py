"""Turns a lowered kernel into a Python generator, which one group of threads runs in step.

Where a condition or a loop's extent differs between threads, the body runs for the subset, with
every value narrowed to it. In the generated text `B` is the block and `M` the machine.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from warploom import ir
from warploom.ir import walk
from warploom.ir.collector import collector_paused
from warploom.ir.dtypes import i32
from warploom.ir.exprs import COLLECTIVES
from warploom.ir.views import crossings
from warploom.lower import Lowered
from warploom.sim import atomics, limits, replicas
from warploom.sim.barriers import Wait
from warploom.sim.effects import handler_of
from warploom.sim.instructions import numbers_of, require_whole
from warploom.sim.lanes import WARP, Lanes, collapsed
from warploom.sim.machine import Block
from warploom.sim.program_info import ProgramInfo
from warploom.sim.pycode import Writer, as_tuple, stored_value
from warploom.sim.reports import ProgramSite, fault, party

_LANE_POSITIONS = ("thread_index", "warp_index", "lane_index")
_WRAPPING = ("add", "sub", "mul", "neg")
_MOST_REMEMBERED = 1024  # values of one expression
_MOST_NESTED_LOOPS = 16  # Python allows 20 in one function

Counters = frozenset[ir.Var]


class PythonKernel:
    """`body(block, lanes, *arguments)` takes the scalar parameters, then the sizes."""

    @collector_paused()
    def __init__(self, lowered: Lowered) -> None:
        self.info = ProgramInfo(lowered)
        self.body: Callable[..., Iterator[Wait]] = _KernelWriter(self.info).compiled("body")


class _KernelWriter(Writer):
    def __init__(self, info: ProgramInfo) -> None:
        super().__init__()
        self.info, self.lanes, self.loops = info, "L", 0
        self.role: str | None = None
        self.source: ir.Source | None = None
        self.varying: set[str] = set()  # the variables on which threads may differ
        # Values that depend only on the thread and on these counters of fixed loops.
        self.fixed: dict[ir.Var, Counters] = {}
        self.extents: dict[ir.Var, int] = {}
        self.remembering = False
        self.reducing, self.in_reduction = replicas.reducing(info.proc), False

        proc = info.proc
        scalars = [self.bind(p.name) for p in (*proc.params, *proc.sizes) if isinstance(p, ir.Var)]
        with self.nested(f"def body(B, L, {', '.join(scalars)})"):
            self.line("M = B.machine")
            self.line("yield from ()")
            for param in proc.params:
                if isinstance(param, ir.Buffer):
                    self.bind(param.name, f"B.arrays[{self.refer(param.name)}]")
            self.block(proc.body)

    def site(self, what: str) -> str:
        return self.refer(ProgramSite(what, self.source, self.role))

    def block(self, block: ir.Block) -> None:
        for stmt in block:
            self.source, self.in_reduction = stmt.source, id(stmt) in self.reducing
            match stmt:
                case ir.For() | ir.While():
                    self.loop(stmt)
                case ir.If(condition, body, otherwise):
                    holds, varies = self.fresh(), self.varies(condition)
                    self.line(f"{holds} = {self.expr(condition)}")
                    self.branch(holds, varies, body)
                    self.branch(f"{holds} ^ True", varies, otherwise)
                case ir.Role(name, warps, body):
                    self.role = name
                    edges = f"{warps.start * WARP}, {warps.stop * WARP}"
                    with self.subset(f"{self.lanes}.between({edges})", _exprs(body)):
                        self.block(body)
                    self.role = None
                case ir.Let(var, value):
                    self.let(var, value)
                case ir.Alloc(buffer) if buffer.space != "shared":
                    self.bind(buffer.name, f"B.allocate({self.refer(buffer)}, {self.lanes})")
                case ir.Alloc(buffer) if buffer.dtype.kind != "barrier":
                    self.bind(buffer.name, f"B.arrays[{self.refer(buffer.name)}]")
                case ir.Store(buffer, indices):
                    value_text = self.expr(stored_value(stmt))
                    self.line(self.access("store", buffer, indices, value_text))
                case ir.Call():
                    self.instruction(stmt)

    def let(self, var: ir.Var, value: ir.Expr) -> None:
        self.bind(var.name, self.expr(value))
        if self.varies(value):
            self.varying.add(var.name)
        if (counters := self.counters(value)) is not None:
            self.fixed[var] = counters

    def branch(self, condition: str, varies: bool, body: ir.Block) -> None:
        if body:
            narrowed = self.subset(f"{self.lanes}.where({condition})", _exprs(body))
            with narrowed if varies else self.nested(f"if {condition}"):
                self.block(body)

    @contextlib.contextmanager
    def subset(self, lanes: str, exprs: Iterable[ir.Expr]) -> Iterator[None]:
        """What is written inside runs for `lanes`, if there are any, and may use `exprs`."""
        inner, outer = self.fresh("L"), self.lanes
        with self.nested(f"if {inner} := {lanes}"), self.narrowed(inner, exprs) as (new, old):
            if old:
                self.line(f"{as_tuple(new)} = {outer}.pick({inner}, {', '.join(old)})")
            yield

    @contextlib.contextmanager
    def narrowed(
        self, lanes: str, exprs: Iterable[ir.Expr]
    ) -> Iterator[tuple[list[str], list[str]]]:
        """Gives new names to the varying values that `exprs` use. Yields those, and the old."""
        used = {var.name for expr in exprs for var in walk.variables(expr)}
        names, saved = sorted(used & self.varying), (self.lanes, dict(self.variables))
        old = [self.variables[name] for name in names]
        self.lanes = lanes
        yield [self.bind(name) for name in names], old
        self.lanes, self.variables = saved

    def loop(self, loop: ir.For | ir.While) -> None:
        if self.loops == _MOST_NESTED_LOOPS:
            name, self.loops = self.fresh("part"), 0
            with self.nested(f"def {name}()"):
                self.line("yield from ()")
                self.loop(loop)
            self.line(f"yield from {name}()")
            self.loops = _MOST_NESTED_LOOPS
            return
        self.loops += 1
        if isinstance(loop, ir.For):
            self.for_loop(loop)
        else:
            self.while_loop(loop)
        self.loops -= 1

    def count_steps(self, body: ir.Block) -> None:
        self.line(f"M.steps -= {limits.own_steps(body)}")
        self.line(f"if M.steps < 0: B.stop({self.site('a loop')}, {self.lanes})")

    def while_loop(self, loop: ir.While) -> None:
        running, spin = self.fresh("L"), self.fresh() if atomics.has_atomics(loop.body) else None
        self.line(f"{running} = {self.lanes}")
        if spin:
            where = self.site("wl.while_"), "B", "L"
            self.line(
                f"{spin} = {self.call(atomics.Spin, *where, str(atomics.is_stateless(loop)))}"
            )
        with self.nested(f"while {running}"), self.subset(running, _exprs((loop,))):
            self.count_steps(loop.body)
            self.line(f"{running} = {self.lanes}.where({self.expr(loop.condition)})")
            with self.subset(running, _exprs(loop.body)):
                if spin:
                    self.line(f"yield from {spin}.pause({self.lanes})")
                self.block(loop.body)

    def for_loop(self, loop: ir.For) -> None:
        count, varies = self.fresh(), self.varies(loop.extent)
        self.line(f"{count} = {self.expr(loop.extent)}")
        if isinstance(loop.extent, ir.Const):
            self.fixed[loop.var], self.extents[loop.var] = frozenset([loop.var]), loop.extent.value
        index = self.bind(loop.var.name)
        with self.nested(f"for {index} in range({self.call(_most, count) if varies else count})"):
            self.count_steps(loop.body)
            if varies:
                self.branch(f"{index} < {count}", True, loop.body)
            else:
                self.block(loop.body)

    def instruction(self, call: ir.Call) -> None:
        assert isinstance(call.callee, ir.Instr)
        site = ProgramSite(call.callee.name, call.source, self.role, call.callee)
        for view in walk.views(call):
            for bound in view.bounds:
                before, after = crossings(view, bound, ir.Facts())
                edges = self.tuple_of((bound.start, bound.stop))
                where = self.refer(site), "B", self.lanes, self.refer(view.buffer.name)
                self.line(self.call(_stay_within, *where, self.expr(before | after), edges))
        if handler := handler_of(site, call, self.info):
            numbers = map(self.expr, numbers_of(call))
            self.line(
                f"if waits := {self.call(handler, 'B', self.lanes, *numbers)}: yield from waits"
            )

    def access(self, verb: str, buffer: ir.Buffer, indices: tuple[ir.Expr, ...], *more: str) -> str:
        where = [self.lanes] if buffer.space in ("local", "fragment") else ["B", self.lanes]
        arguments = [self.site(f"a {verb}"), *where, self.tuple_of(indices), *more]
        if verb == "load" and replicas.is_replicated(buffer) and not self.in_reduction:
            verb = "load_agreed"
        return f"{self.variables[buffer.name]}.{verb}({', '.join(arguments)})"

    def varies(self, expr: ir.Expr) -> bool:
        return self.info.grid.threads > 1 and any(
            (isinstance(node, ir.Var) and node.name in self.varying)
            or (isinstance(node, ir.Load) and node.buffer.space in ("local", "fragment"))
            or (isinstance(node, ir.Op) and node.kind in _LANE_POSITIONS + COLLECTIVES)
            for node in walk.inputs(expr)
        )

    def counters(self, expr: ir.Expr) -> Counters | None:
        """The loop counters that, with the thread, fix `expr`; None if more does."""
        found: Counters = frozenset()
        for node in walk.inputs(expr):
            if isinstance(node, ir.Var) and node in self.fixed:
                found |= self.fixed[node]
            elif not (isinstance(node, ir.Op) and node.kind in _LANE_POSITIONS):
                return None
        return found

    def remembered(self, expr: ir.Expr) -> str | None:
        """Code that looks `expr` up in a cache, if it depends only on the thread and on counters.

        Index arithmetic repeats in every block and every tile, so it is computed once.
        """
        if self.remembering or not (isinstance(expr, ir.Op) and expr.args and self.varies(expr)):
            return None
        counters = self.counters(expr)
        if (
            counters is None
            or math.prod(map(self.extents.__getitem__, counters)) > _MOST_REMEMBERED
        ):
            return None
        self.remembering = True
        value = self.call(collapsed, self.expr(expr))
        self.remembering = False
        key = as_tuple([repr(self.fresh()), *sorted(self.variables[var.name] for var in counters)])
        found = f"(known := {self.lanes}.memo.get({key}))"
        return f"(known if {found} is not None else {self.lanes}.keep({key}, {value}))"

    def expr(self, expr: ir.Expr) -> str:
        if isinstance(expr, (ir.Const, ir.Var)):
            return super().expr(expr)
        if text := self.remembered(expr):
            return text
        match expr:
            case ir.Load(buffer, indices):
                return self.access("load", buffer, indices)
            case ir.Address(buffer):
                return f"{self.variables[buffer.name]}.address"
            case ir.Op("elect"):
                return self.call(_elect, self.site("isa.elect"), "B", self.lanes)
            case ir.Op("ballot", (condition,)):
                where = self.site("isa.ballot"), "B", self.lanes
                return self.call(_ballot, *where, self.expr(condition))
            case ir.Op(kind, ()):
                return self.position(kind)
            case ir.Op("shuffle" | "shuffle_xor" as kind, (value, lane)):
                source = self.expr(lane)
                if kind == "shuffle_xor":
                    source = f"{source} ^ {self.lanes}.lane_index"
                where = self.site(f"isa.{kind}"), "B", self.lanes
                return self.call(_shuffle, *where, self.expr(value), source)
            case ir.Op("floordiv" | "mod" as kind, (a, b), dtype) if not isinstance(b, ir.Const):
                divisor = self.call(
                    _nonzero, self.site("a division"), "B", self.lanes, self.expr(b)
                )
                return self.operation(kind, dtype, dtype, [self.expr(a), divisor])
            case ir.Op(kind, _, dtype) if kind in _WRAPPING and dtype == i32:
                return self.call(_wrapped, self.unwrapped(expr))
            case ir.Op("select", (condition, yes, no), dtype) if _can_fail(yes) or _can_fail(no):
                return self.choice(condition, yes, no, dtype)
            # The emitter prints these as && and ||.
            case ir.Op("and" | "or" as kind, (a, b), dtype) if dtype.kind == "bool" and _is_lazy(b):
                sides = (b, ir.as_expr(False)) if kind == "and" else (ir.as_expr(True), b)
                return self.choice(a, *sides, dtype)
        return super().expr(expr)

    def unwrapped(self, expr: ir.Expr) -> str:
        """Sums and products keep their low bits, so a whole tree of them wraps once."""
        if not (isinstance(expr, ir.Op) and expr.kind in _WRAPPING):
            return self.expr(expr)
        args = [self.remembered(a) or self.unwrapped(a) for a in expr.args]
        return self.operation(expr.kind, i32, i32, args)

    def position(self, kind: str) -> str:
        if kind in _LANE_POSITIONS:
            return f"{self.lanes}.{kind}"
        if kind == "cluster_rank":
            return "B.rank"
        return f"{'M.grid' if kind.startswith('grid') else 'B.position'}[{'xyz'.index(kind[-1])}]"

    def choice(self, condition: ir.Expr, yes: ir.Expr, no: ir.Expr, dtype: ir.DType) -> str:
        """A select, each of whose sides only its own threads evaluate."""
        test, outer = self.expr(condition), self.lanes
        if not self.varies(condition):
            return f"({self.expr(yes)} if {test} else {self.expr(no)})"
        with self.narrowed(self.fresh("L"), (yes, no)) as (new, old):
            sides = [f"lambda {', '.join([self.lanes, *new])}: {self.expr(e)}" for e in (yes, no)]
        return self.call(_either, outer, test, *sides, self.refer(dtype.numpy), *old)


def _exprs(block: ir.Block) -> Iterator[ir.Expr]:
    return (expr for stmt in walk.statements(block) for expr in walk.own_exprs(stmt))


def _can_fail(expr: ir.Expr) -> bool:
    return any(
        isinstance(node, ir.Load)
        or (isinstance(node, ir.Op) and node.kind in COLLECTIVES)
        or (
            isinstance(node, ir.Op)
            and node.kind in ("floordiv", "mod")
            and not isinstance(node.args[1], ir.Const)
        )
        for node in walk.subexprs(expr)
    )


def _is_lazy(expr: ir.Expr) -> bool:
    nodes = walk.subexprs(expr)
    return _can_fail(expr) and not any(getattr(n, "kind", None) in COLLECTIVES for n in nodes)


def _wrapped(value: Any) -> Any:
    """An array has wrapped already, but one number is a Python integer, which would grow."""
    if value.__class__ is int and not -0x80000000 <= value < 0x80000000:
        return (value + 0x80000000) % 2**32 - 0x80000000
    return value


def _most(count: Any) -> int:
    return int(count.max()) if count.__class__ is np.ndarray else count


def _either(lanes: Lanes, condition: Any, yes: Any, no: Any, kind: np.dtype, *values: Any) -> Any:
    first = lanes.where(condition)
    if first is None or first is lanes:
        return (yes if first else no)(lanes, *values)
    result = np.empty(lanes.count, kind)
    for part, side in ((first, yes), (lanes.of(lanes.bits & ~first.bits), no)):
        result[lanes.places(part)] = side(part, *lanes.pick(part, *values))
    return result


def _nonzero(site: ProgramSite, block: Block, lanes: Lanes, divisor: Any) -> Any:
    if zero := lanes.where(divisor == 0):
        raise fault("division by zero.", party(site, block, zero))
    return divisor


def _stay_within(
    site: ProgramSite, block: Block, lanes: Lanes, name: str, crosses: Any, edges: tuple[Any, Any]
) -> None:
    if outside := lanes.where(crosses):
        first = lanes.of(1 << outside.first)
        start, stop = lanes.pick(first, *edges)
        raise fault(
            f"out of bounds: a slice of `{name}` passes the edge of the view that it was sliced "
            f"from, which is {start}:{stop}.",
            party(site, block, first),
        )


def _elect(site: ProgramSite, block: Block, lanes: Lanes) -> Any:
    require_whole(site, block, lanes, WARP)
    return lanes.elected


def _ballot(site: ProgramSite, block: Block, lanes: Lanes, condition: Any) -> Any:
    require_whole(site, block, lanes, WARP)
    votes = np.zeros(lanes.count + -lanes.count % WARP, bool)
    votes[: lanes.count] = condition
    words = np.packbits(votes, bitorder="little").view(np.uint32)
    return collapsed(np.repeat(words, WARP)[: lanes.count])


def _shuffle(site: ProgramSite, block: Block, lanes: Lanes, value: Any, source: Any) -> Any:
    require_whole(site, block, lanes, WARP)
    if value.__class__ is not np.ndarray:
        return value
    places = np.arange(lanes.count) // WARP * WARP + source % WARP
    if absent := lanes.where(places >= lanes.count):
        message = "partial collective: a shuffle reads a lane that the block does not have."
        raise fault(message, party(site, block, absent))
    return value[places]
