"""Finds how many neighbouring threads would compute the same tile, and so can share its work.

A tile expression means what it would if each thread evaluated all of it. Where the place of a tile,
a number in it or a condition around it depends on the warp, each warp has a tile of its own.

Divergence is a bit mask over the block's threads: bit t is set if thread t may differ from t - 1.
"""

import functools
import math
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from warploom import ir
from warploom.errors import Error
from warploom.ir import pseudo, walk
from warploom.ir.exprs import COLLECTIVES, INTEGER_OPERATORS
from warploom.isa.encoding import layout_of

_BY_ELEMENT = 1  # thread 0 has no neighbour below, so its bit marks what an element's index decides
_EVALUATED: dict[str, Any] = {**INTEGER_OPERATORS, "min": np.minimum, "max": np.maximum}


def sharing_threads(proc: ir.Proc) -> dict[str, int]:
    """For each fragment, the most threads that agree at every statement that touches it."""
    analysis = _Divergence(proc)
    while True:
        before = dict(analysis.buffers)
        analysis.block(proc.body, 0, range(analysis.threads))
        if analysis.buffers == before:
            return analysis.sharing


def check_stores(proc: ir.Proc, facts: ir.Facts) -> None:
    """Refuses a tile's store that some of its holders surely skip: each stores its own part."""
    analysis = _Divergence(proc)
    thread = np.arange(analysis.threads)
    analysis.by_thread[ir.op("elect")] = thread % 32 == 0

    def may_hold(condition: ir.Expr, outcome: bool) -> Any:
        if isinstance(condition, ir.Op) and condition.kind == ("and" if outcome else "or"):
            return np.logical_and(*(may_hold(part, outcome) for part in condition.args))
        values = analysis.evaluated(facts.expand(condition))
        return np.broadcast_to(values is None or values == outcome, thread.shape)

    def check(block: ir.Block, threads: range, conditions: list[tuple[ir.Expr, bool]]) -> None:
        for stmt in block:
            if isinstance(stmt, ir.Role):
                check(stmt.body, range(stmt.warps.start * 32, stmt.warps.stop * 32), conditions)
            elif conditions and pseudo.effect(stmt) == pseudo.COPY:
                reached = np.all([may_hold(*condition) for condition in conditions], axis=0)
                _check_store(stmt, np.array(threads), reached[threads])
            else:
                for body, outcome in zip(walk.blocks(stmt), (True, False), strict=False):
                    own = [(stmt.condition, outcome)] if isinstance(stmt, ir.If) else []
                    check(body, threads, conditions + own)

    check(proc.body, range(analysis.threads), [])


def _check_store(copy: ir.Stmt, threads: np.ndarray, reached: np.ndarray) -> None:
    dst, src = walk.views(copy)
    if src.buffer.space != "fragment":
        return
    layout = layout_of(src.buffer)
    size = layout.span("thread")
    stores = np.ones_like(reached)  # of an element's holders, the first does
    for digit in layout.replicas:
        stores &= threads // digit.stride % digit.extent == 0
    team = (threads - threads[0]) // size
    if np.intersect1d(team[reached], team[stores & ~reached]).size:
        message = (
            f"this tile lies in {size} threads, and only some reach its copy to "
            f"`{dst.buffer.name}`, which would store their part alone. Let all of them reach it."
        )
        raise Error(ir.located(message, copy.source))


class _Divergence:
    def __init__(self, proc: ir.Proc) -> None:
        assert proc.grid is not None
        self.threads = proc.grid.threads
        self.each_thread = (1 << self.threads) - 2
        self.buffers: dict[str, int] = {}
        self.variables: dict[ir.Var, int] = {}
        self.sharing: dict[str, int] = {}
        thread = np.arange(self.threads)
        self.by_thread: dict[ir.Expr, Any] = {
            ir.op("thread_index"): thread,
            ir.op("warp_index"): thread // 32,
            ir.op("lane_index"): thread % 32,
        }

    def block(self, block: ir.Block, control: int, threads: range) -> None:
        for stmt in block:
            data = _union(map(self.of, walk.own_exprs(stmt)))
            data |= _union(self.buffers.get(view.buffer.name, 0) for view in walk.views(stmt))
            self.assign(stmt, data | control)
            for fragment in fragments_of(stmt):
                count = _sharing(data | self.buffers.get(fragment.name, 0), control, threads)
                self.sharing[fragment.name] = math.gcd(count, self.sharing.get(fragment.name, 0))
            inner, inner_threads = control | data, threads
            if isinstance(stmt, ir.Elements):
                inner = control | _BY_ELEMENT
            elif isinstance(stmt, ir.Role):
                inner_threads = range(stmt.warps.start * 32, stmt.warps.stop * 32)
            for body in walk.blocks(stmt):
                self.block(body, inner, inner_threads)

    def assign(self, stmt: ir.Stmt, divergence: int) -> None:
        match stmt:
            case ir.Let(var, value):
                self.variables[var] = self.of(value)
                if (values := self.evaluated(value)) is not None:
                    self.by_thread[var] = values
            case ir.Elements(indices):
                self.variables |= dict.fromkeys(indices, _BY_ELEMENT)
            case ir.Store() | ir.Call():
                is_instruction = isinstance(stmt, ir.Call) and not pseudo.effect(stmt)
                for buffer in walk.written((stmt,)):
                    if buffer.space == "fragment":
                        self.widen(buffer, divergence & ~_BY_ELEMENT)
                    elif buffer.space == "local":
                        private = is_instruction or divergence & _BY_ELEMENT
                        self.widen(buffer, self.each_thread if private else divergence)
            case ir.Alloc(buffer) if buffer.over and buffer.space == "local":
                self.widen(buffer, self.each_thread)

    def widen(self, buffer: ir.Buffer, divergence: int) -> None:
        self.buffers[buffer.name] = self.buffers.get(buffer.name, 0) | divergence

    def of(self, expr: ir.Expr) -> int:
        if (values := self.evaluated(expr)) is not None:
            values = np.broadcast_to(values, self.threads)
            changes = np.flatnonzero(values[1:] != values[:-1]) if np.any(values.strides) else ()
            return sum(2 << int(thread) for thread in changes)
        match expr:
            case ir.Var():
                return self.variables.get(expr, 0)
            case ir.Load(buffer, indices):
                return self.buffers.get(buffer.name, 0) | _union(map(self.of, indices))
            case ir.Op("shuffle", (_, lane)):
                return self.of(ir.op("warp_index")) | self.of(lane)
            case ir.Op(kind) if kind in COLLECTIVES:
                return self.each_thread
            case ir.Op(_, args):
                return _union(map(self.of, args))
        return 0

    def evaluated(self, expr: ir.Expr) -> Any:
        """The value in each thread, if the thread's place alone decides it; else None."""
        match expr:
            case ir.Const(value):
                return value
            case ir.Op(kind, args) if args:
                if kind not in _EVALUATED:
                    return None
                values = [self.evaluated(arg) for arg in args]
                return None if any(v is None for v in values) else _EVALUATED[kind](*values)
            case ir.Op() | ir.Var():
                return self.by_thread.get(expr)
        return None


def fragments_of(stmt: ir.Stmt) -> set[ir.Buffer]:
    """Those that the statement itself reads, writes or visits."""
    nodes = (node for expr in walk.own_exprs(stmt) for node in walk.subexprs(expr))
    uses = (stmt, *nodes, *walk.views(stmt))
    buffers = {use.buffer for use in uses if isinstance(use, ir.Store | ir.Load | ir.View)}
    return {buffer for buffer in buffers if buffer.space == "fragment"}


def _sharing(data: int, control: int, threads: range) -> int:
    def run_length(divergence: int) -> int:
        edges = (thread - threads.start for thread in threads[1:] if divergence >> thread & 1)
        return math.gcd(len(threads), *edges)

    if run_length(control) % 32:  # part of a warp cannot shuffle
        return 1
    count = run_length(data | control)
    return count if count % 32 == 0 else math.gcd(count, 32)


def _union(masks: Iterable[int]) -> int:
    return functools.reduce(operator.or_, masks, 0)
