"""Local buffers and fragments: a row of bytes for each thread, and a state for each byte."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from warploom import ir
from warploom.isa.encoding import layout_of
from warploom.lower.layouts import size_bytes
from warploom.sim.arithmetic import unsigned
from warploom.sim.host import POISON
from warploom.sim.lanes import WARP, WARPGROUP, Lanes, collapsed, entry
from warploom.sim.program_info import CellTable, ProgramInfo
from warploom.sim.replicas import first_holders
from warploom.sim.reports import ProgramSite, element, fault, party

if TYPE_CHECKING:  # a block holds its registers
    from warploom.sim.machine import Block

EMPTY = 1  # never written
TOUCHED = 2  # used since the last wgmma_fence
BUSY = 4  # an operand of a wgmma that has not been waited for

Box = tuple[Any, Any]  # indexes the threads, and each one's elements


class RegisterFile:
    """The storage of one buffer and of those that lie over it.

    A plain store waits in `recent`, by register, until something else needs the bytes: most are
    only read back by the same threads.
    """

    def __init__(self, info: ProgramInfo, root: ir.Buffer) -> None:
        shape = info.grid.threads, size_bytes(root) + -size_bytes(root) % 8
        self.bytes, self.states = np.full(shape, POISON, np.uint8), np.full(shape, EMPTY, np.uint8)
        self.watched = root.name in info.wgmma_registers
        self.recent: dict[int, tuple[Lanes, Any]] = {}
        self.writer: RegisterArray | None = None  # whose elements `recent` counts
        self.touches: dict[int, ProgramSite] = {}  # by warpgroup
        self.holds: list[tuple[ProgramSite, Lanes, RegisterArray, Box]] = []

    def flush(self) -> None:
        while self.recent:
            assert self.writer is not None
            self.writer.put(*self.recent.popitem())

    def fence(self, lanes: Lanes) -> None:
        self.states[lanes.rows] &= ~TOUCHED & 0xFF

    def release(self, hold: tuple[ProgramSite, Lanes, RegisterArray, Box]) -> None:
        self.holds = [other for other in self.holds if other is not hold]
        hold[2].unmark(hold[3], BUSY)
        for _, lanes, registers, box in self.holds:
            if lanes is hold[1]:
                registers.mark(box, BUSY)


class RegisterArray:
    """One buffer's elements in a file. A thread's elements are numbered as its table has them."""

    def __init__(self, table: CellTable, file: RegisterFile, block: Block) -> None:
        self.table, self.file, self.block = table, file, block
        dtype = table.buffer.dtype
        self.data, self.states = file.bytes.view(dtype.numpy), file.states.view(unsigned(dtype))
        self._ones = int.from_bytes(b"\1" * dtype.size_bytes)
        self._known, self._recent = table.known, file.recent
        self._counts = not dtype.is_float

    def allocate(self, lanes: Lanes) -> RegisterArray:
        file = self.file
        if self.table.buffer.over is None:
            for slot in [slot for slot, held in file.recent.items() if held[0] is lanes]:
                del file.recent[slot]
            file.flush()
            file.bytes[lanes.rows] = POISON
            file.states[lanes.rows] = (
                file.states[lanes.rows] & BUSY | EMPTY if file.holds else EMPTY
            )
        return self

    def _slot(self, site: ProgramSite, lanes: Lanes, indices: Sequence[Any]) -> Any:
        try:
            return self._known[indices]
        except (KeyError, TypeError):
            return self.table.at(site, self.block, lanes, indices)

    def load(self, site: ProgramSite, lanes: Lanes, indices: Sequence[Any]) -> Any:
        slot, file = self._slot(site, lanes, indices), self.file
        if slot.__class__ is not int or file.writer is not self:
            file.flush()
        elif held := self._recent.get(slot):
            if held[0] is lanes:
                return held[1]
            if not lanes.bits & ~held[0].bits:
                return held[0].pick(lanes, held[1])[0]
            self.put(slot, self._recent.pop(slot))
        box = (lanes.rows if slot.__class__ is int else lanes.threads), slot
        self.check(site, lanes, box, reading=True)
        values = self.data[box].copy()
        if lanes.count == 1:
            return entry(values, 0)
        return collapsed(values) if self._counts else values

    def load_agreed(self, site: ProgramSite, lanes: Lanes, indices: Sequence[Any]) -> Any:
        """Loads a replicated element, whose copies must be equal."""
        values = self.load(site, lanes, indices)
        if self.block.checks:
            for part, (slot,) in lanes.split(self._slot(site, lanes, indices)):
                self.check_copies(site, part, slot)
        return values

    @functools.cached_property
    def _first_holders(self) -> np.ndarray:
        return first_holders(self.table.buffer, len(self.data))

    def check_copies(self, site: ProgramSite, lanes: Lanes, slot: int) -> None:
        """Compares with all copies in the readers' warps. Other warps may be ahead or behind."""
        self.file.flush()
        holders = lanes.rounded(WARP).threads
        holders = holders[self.states[holders, slot] & EMPTY == 0]
        reader_of = np.full(len(self.data), -1)
        reader_of[self._first_holders[lanes.threads]] = lanes.threads
        readers = reader_of[self._first_holders[holders]]
        theirs, read = self.data[holders, slot], self.data[readers, slot]
        differ = (readers >= 0) & (theirs != read) & ((theirs == theirs) | (read == read))
        if np.count_nonzero(differ):
            at = int(differ.argmax())
            element_name = self._element(int(self._first_holders[readers[at]]), slot)
            raise fault(
                f"copies differ: thread {readers[at]} holds {read[at]} as {element_name}, and "
                f"thread {holders[at]} holds {theirs[at]}.",
                party(site, self.block, f"thread {readers[at]}"),
                *self.block.machine.info.writers(self.table.buffer),
                advice="Each thread has only its own part. Combine the parts with wl.sum or "
                "wl.max, or with a shuffle_xor for each bit of the layout's replicas.",
            )

    def store(self, site: ProgramSite, lanes: Lanes, indices: Sequence[Any], value: Any) -> None:
        slot, file = self._slot(site, lanes, indices), self.file
        if slot.__class__ is not int or file.watched:
            file.flush()
            box = (lanes.rows if slot.__class__ is int else lanes.threads), slot
            self.check(site, lanes, box, reading=False)
            self.data[box] = value
            return
        if file.writer is not self:
            file.flush()
            file.writer = self
        elif (held := self._recent.get(slot)) and held[0] is not lanes:
            self.put(slot, held)
        self._recent[slot] = lanes, value

    def put(self, slot: int, held: tuple[Lanes, Any]) -> None:
        self.data[held[0].rows, slot] = held[1]
        self.states[held[0].rows, slot] = 0

    def mark(self, box: Box, state: int) -> None:
        self.states[box] |= state * self._ones

    def unmark(self, box: Box, state: int) -> None:
        self.states[box] &= (0xFF - state) * self._ones

    def check(self, site: ProgramSite, lanes: Lanes, box: Box, reading: bool) -> None:
        """For any access but a wgmma's."""
        states, file = self.states[box], self.file
        if self.block.checks and np.count_nonzero(states & (BUSY + EMPTY * reading) * self._ones):
            self._report(site, lanes, box, reading)
        if file.watched:
            self.states[box] = TOUCHED * self._ones
            file.touches[lanes.first // WARPGROUP] = site
        elif not reading:
            self.states[box] = 0

    def check_wgmma(self, site: ProgramSite, lanes: Lanes, box: Box, reading: bool) -> None:
        if not self.block.checks:
            return
        if found := self._first(box, TOUCHED):
            raise fault(
                f"missing wgmma fence: {self._element(*found)} was used after the last "
                "wgmma_fence, and a wgmma may then not see its registers as they are.",
                party(self.file.touches[lanes.first // WARPGROUP], self.block, lanes, "use"),
                party(site, self.block, lanes, "later"),
                advice="Call isa.wgmma_fence() between them.",
            )
        if reading and self._first(box, EMPTY):
            self._report(site, lanes, box, reading, busy=False)
        self.unmark(box, EMPTY)

    def _first(self, box: Box, state: int) -> tuple[int, int] | None:
        found = self.states[box] & state * self._ones
        if not np.count_nonzero(found):
            return None
        place = int(np.flatnonzero(found)[0])
        thread, slot = (axis[box].flat[place] for axis in np.indices(self.states.shape))
        return int(thread), int(slot)

    def _element(self, thread: int, slot: int) -> str:
        buffer, held = self.table.buffer, self.table.cells == slot
        if buffer.space == "fragment":
            layout = layout_of(buffer)
            mine = held & (layout.positions("thread") == thread % layout.span("thread"))
            held = mine if mine.any() else held
        return element(buffer.name, np.argwhere(held)[0])

    def _report(
        self, site: ProgramSite, lanes: Lanes, box: Box, reading: bool, busy: bool = True
    ) -> NoReturn:
        if busy and (found := self._first(box, BUSY)):
            holder, team = [hold[:2] for hold in self.file.holds if hold[1].mask[found[0]]][-1]
            verb = "read" if reading else "write"
            raise fault(
                f"race on {self._element(*found)} in registers: a {verb} comes while "
                f"{holder.what} may still be running.",
                party(holder, self.block, team, "in flight"),
                party(site, self.block, f"thread {found[0]}", verb),
                advice="It ends with wgmma_commit and a wgmma_wait that covers its group.",
            )
        found = self._first(box, EMPTY)
        assert found is not None
        raise fault(
            f"uninitialised read of {self._element(*found)}: this thread has not written it.",
            party(site, self.block, f"thread {found[0]}"),
            *self.block.machine.info.writers(self.table.buffer),
        )
