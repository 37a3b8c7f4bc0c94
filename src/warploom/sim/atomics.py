"""Atomic operations, flags, and the loops that spin on them.

An element carries the clocks of those that released it. An atomic update keeps them, so whoever
acquires a counter learns of all the releases before; a store starts afresh.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from warploom import ir
from warploom.ir import walk
from warploom.isa.atomics import WINNING_NAN
from warploom.sim.accesses import TimedAccess
from warploom.sim.barriers import Wait
from warploom.sim.clocks import Clock
from warploom.sim.instructions import CallSignature
from warploom.sim.lanes import WARP, Lanes
from warploom.sim.machine import Block
from warploom.sim.memory import MemoryArray
from warploom.sim.reports import ProgramSite
from warploom.sim.tiles import Issue

_NO_CLUSTER = -1  # from whose point of view a released clock is kept
_SMALLEST_NORMAL = np.finfo(np.float32).tiny
_PATIENCE = 64  # iterations in which nothing changes, before a loop counts as a spin


class Release(NamedTuple):
    """`stamp` is the element's last plain write: a newer one ends the release."""

    clock: Clock
    stamp: int


class Element:
    """One element of global or shared memory, as the threads of `block` reach it."""

    def __init__(self, block: Block, array: MemoryArray, cell: int) -> None:
        self.block, self.array, self.cell = block, array, cell
        self._key = array.data.ctypes.data + cell * array.data.itemsize
        self._releases: dict[int, Release] = (array.owner or block.machine).releases

    def _stamp(self) -> int:
        detector = self.array.detector
        return detector.stamp(self.cell * self.array.width) if detector else 0

    def _released(self) -> Clock | None:
        release = self._releases.get(self._key)
        return release.clock if release and release.stamp == self._stamp() else None

    def acquire(self, lanes: Lanes) -> None:
        if clock := self._released():
            self.block.clocks.acquire(lanes, clock.moved(_NO_CLUSTER, self.block.cluster.number))

    def release(self, lanes: Lanes) -> None:
        clock = self.block.clocks.release(lanes).moved(self.block.cluster.number, _NO_CLUSTER)
        self._releases[self._key] = Release(clock | self._released(), self._stamp())

    def forget(self) -> None:
        self._releases.pop(self._key, None)


class AtomicCall(CallSignature):
    """`isa.atomic` and `isa.flag_set`. The threads of one call take their turns in order."""

    def __call__(self, block: Block, lanes: Lanes, *numbers: Any) -> None:
        name = self.instr.ports[0].name
        rank = numbers[self.ranks[name]] if name in self.ranks else None
        for part, (own_rank,) in lanes.split(rank):
            home = block.peer(self.site, part, own_rank)
            block.check_started(self.site, part, home)
            array = home.arrays[self.operands[name].name]
            self._run(block, part, array, lanes.pick(part, *numbers))

    def _run(self, block: Block, lanes: Lanes, array: MemoryArray, numbers: Sequence[Any]) -> None:
        operation = str(self.instr.options.get("operation", "store"))
        order = self.instr.options.get("order", "release")
        places = array.locate(self.site, block, lanes, numbers[next(iter(self.origins.values()))])
        cells = np.broadcast_to(places, lanes.count)
        access = TimedAccess(self.site, block, lanes, lanes.threads)
        if operation == "load":
            array.note_read(access, cells)
        else:
            array.note_write(access, cells, array.data[cells])

        inputs = [
            np.broadcast_to(np.asarray(numbers[place], array.data.dtype), lanes.count)
            for place in self.scalars.values()
        ]
        old, wrote = _apply(operation, array, cells, inputs)
        block.machine.atomic_changes += old.tobytes() != array.data[cells].tobytes()
        if "old" in self.operands:
            result = self.tile("old", Issue(self.site, block, lanes, 1), numbers, block)
            result.write(
                np.repeat(old, np.prod(result.shape, dtype=int)).reshape(-1, *result.shape), None
            )

        if not block.checks or (order == "relaxed" and operation != "store"):
            return
        for part, (cell,) in lanes.split(places):
            element = Element(block, array, cell)
            if operation == "store":
                element.forget()
            writers = part.where(wrote[lanes.places(part)])
            if writers and order in ("release", "acq_rel"):
                element.release(writers)
            if order in ("acquire", "acq_rel"):
                element.acquire(part)


def _apply(
    operation: str, array: MemoryArray, cells: np.ndarray, inputs: Sequence[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Updates the array, thread by thread. Returns what each found, and whether it wrote."""
    data, flushes = array.data, array.buffer.space == "global" and array.data.dtype == np.float32
    old, wrote = np.empty(len(cells), data.dtype), np.full(len(cells), operation != "load")
    for lane, (cell, *given) in enumerate(zip(cells, *inputs, strict=True)):
        old[lane] = held = data[cell]
        match operation, given:
            case "add", [value]:
                data[cell] = _flushed(_flushed(held) + _flushed(value)) if flushes else held + value
            case "max" | "min", [value]:
                data[cell] = _extreme(operation, held, value)
            case "cas", [expected, _] if held.tobytes() != expected.tobytes():
                wrote[lane] = False
            case _, [*_, value]:
                data[cell] = value
    return old, wrote


def _flushed(value: Any) -> Any:
    return value * (abs(value) >= _SMALLEST_NORMAL)


def _extreme(operation: str, held: Any, value: Any) -> Any:
    if value != value:
        value = np.uint32(WINNING_NAN[operation]).view(np.float32)
    return (max if operation == "max" else min)(held, value, key=_rank)


def _rank(value: Any) -> int:
    """Orders floats by their bits: -NaN, negative numbers, -0, +0, positive numbers, +NaN."""
    if value.dtype != np.float32:
        return int(value)
    bits = int(value.view(np.int32))
    return bits if bits >= 0 else bits ^ 0x7FFFFFFF


class FlagWait(CallSignature):
    def __call__(self, block: Block, lanes: Lanes, *numbers: Any) -> Iterator[Wait]:
        array = block.arrays[self.operands["flag"].name]
        cells = array.locate(self.site, block, lanes, numbers[:-1])
        for part, (cell, value) in lanes.split(cells, numbers[-1]):
            yield from self._wait(Element(block, array, cell), part, value)

    def _wait(self, flag: Element, lanes: Lanes, value: int) -> Iterator[Wait]:
        array, cell, at_least = flag.array, flag.cell, "at_least" in self.instr.options

        def ready() -> bool:
            return array.data[cell] >= value if at_least else array.data[cell] == value

        def explain() -> str:
            wanted = f"at least {value}" if at_least else value
            return (
                f"{array.element(cell * array.width)} to be {wanted}, and it is {array.data[cell]}"
            )

        if not ready():
            yield Wait(self.site, flag.block, lanes, ready, explain, _writes_atomically)
        array.note_read(
            TimedAccess(self.site, flag.block, lanes, lanes.each), np.full(lanes.count, cell)
        )
        flag.acquire(lanes)


class Spin:
    """Lets other threads run between the iterations of a `while_` loop that has atomics in it.

    A loop that is `stateless` would repeat an iteration in which no element changed, so it waits
    for a change. If none can come, that is a deadlock.
    """

    def __init__(self, site: ProgramSite, block: Block, group: Lanes, stateless: bool) -> None:
        self._site, self._block, self._group, self._stateless = site, block, group, stateless
        self._seen: int | None = None
        self._idle = 0

    def pause(self, lanes: Lanes) -> Iterator[Wait]:
        """Call before each iteration."""
        machine, seen = self._block.machine, self._seen
        if seen is not None:
            self._idle = self._idle + 1 if machine.atomic_changes == seen else 0
            # Warps that run in step with the loop may be the very ones that it waits for.
            holds_back = self._idle > _PATIENCE and self._group.bits & ~lanes.rounded(WARP).bits
            blocked = self._stateless or holds_back

            def ready() -> bool:
                return not blocked or machine.atomic_changes != seen

            def explain() -> str:
                return "an element that its atomic operations read to change"

            yield Wait(self._site, self._block, lanes, ready, explain, _writes_atomically)
        self._seen = machine.atomic_changes


def has_atomics(block: ir.Block) -> bool:
    return any(map(_is_atomic, walk.statements(block)))


def is_stateless(loop: ir.While) -> bool:
    """Whether an iteration depends on nothing that the one before it did, atomic updates aside."""
    stmts = list(walk.statements(loop.body))
    if any(isinstance(stmt, ir.Call) and not _is_atomic(stmt) for stmt in stmts):
        return False
    if any(isinstance(stmt, ir.Store) and stmt.buffer.space != "local" for stmt in stmts):
        return False
    carried = walk.written(loop.body) - {s.buffer for s in stmts if isinstance(s, ir.Alloc)}
    nodes = [
        node for stmt in stmts for expr in walk.own_exprs(stmt) for node in walk.subexprs(expr)
    ]
    reads = {node.buffer for node in nodes if isinstance(node, ir.Load)}
    reads |= {stmt.buffer for stmt in stmts if isinstance(stmt, ir.Store) and stmt.reduce}
    return carried.isdisjoint(reads) and not any(buffer.over for buffer in carried | reads)


def _is_atomic(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.Call) and getattr(stmt.callee, "effect", None) == "atomic"


def _writes_atomically(instr: ir.Instr, call: ir.Call) -> bool:
    return instr.scope is not None and instr.ports[0].writes
