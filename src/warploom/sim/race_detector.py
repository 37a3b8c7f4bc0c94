"""A vector-clock race detector: each cell keeps its last write, and the accesses since.

The checks ask the clocks, never the order in which the simulator happened to run things, so a race
is found whichever side came first.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from warploom.sim.access_log import AccessLog, Overlap
from warploom.sim.accesses import (
    Named,
    TimedAccess,
    discards,
    is_atomic,
    pick,
    share_a_scope,
    updates,
)
from warploom.sim.clocks import DONE, FENCED, NEVER, SEEN
from warploom.sim.lanes import WARP
from warploom.sim.race_reports import report_proxy, report_race, suspect_unwritten
from warploom.sim.reports import fault, party

if TYPE_CHECKING:  # a block holds memories, whose race detectors name blocks
    from warploom.sim.machine import Block

_AGENT_BITS = 20
_AGENT_MASK = (1 << _AGENT_BITS) - 1


class Writes:
    """Every write of a run, by number from 1."""

    def __init__(self) -> None:
        self.accesses: list[Any] = [None]
        self.times = np.zeros(1024, np.int64)
        self.clusters = np.zeros(1024, np.int64)

    def add(self, access: TimedAccess) -> int:
        access.number = number = len(self.accesses)
        if number == len(self.times):
            self.times, self.clusters = np.tile(self.times, 2), np.tile(self.clusters, 2)
        self.accesses.append(access)
        self.times[number] = NEVER if discards(access) else access.time
        self.clusters[number] = access.block.cluster.number
        return number


class RaceDetector:
    """Watches one memory of `size` cells. Global memory starts initialised, and shared does not."""

    def __init__(self, size: int, space: str, writes: Writes) -> None:
        self._space, self._initialised, self._writes = space, space == "global", writes
        self._stamps = np.zeros(size, np.int64)  # a write's number and its agent; 0 for none
        self._reads = AccessLog(size)
        # Atomic operations do not race with each other, so a cell keeps many, as it does reads.
        self._atomics: AccessLog | None = None
        self._stored: Any = False  # the cells that an atomic store has initialised
        self._narrow_scopes = False
        self._atomic_blocks: set[Block] = set()
        self._settled = self._plain = True

    def stamp(self, cell: int) -> int:
        """Changes with each plain write."""
        return int(self._stamps[cell])

    def settle(self, owner: Block, forget_reads: bool) -> None:
        """All the threads of the block that owns this memory have met at a barrier."""
        self._settled = self._plain
        if forget_reads:
            self._reads.forget(owner)

    def read(self, access: TimedAccess, cells: Any, array: Named, own: bool) -> None:
        """`cells` is an array, or one cell for one thread. `own` memory is the reader's block's."""
        if cells.__class__ is int:
            if self._is_private(access, cells, writing=False):
                self._reads.entries.append((access, cells))
                return
            cells = np.array([cells])
        if is_atomic(access, array):
            self._atomic(access, cells, array, writing=False)
            return
        stamps = self._stamps.take(cells)
        written = np.count_nonzero(stamps)
        if written < len(cells) and not self._initialised:
            self._check_initialised(access, cells, array)
        if written and not (self._settled and own and not access.site.in_async_proxy):
            self._check_writes(access, cells, stamps, array, writing=False)
        if self._atomics:
            _check_order(access, cells, array, False, self._atomics.pairs(cells, updates))
        self._reads.entries.append((access, cells))

    def _check_initialised(self, access: TimedAccess, cells: np.ndarray, array: Named) -> None:
        written = self._stamps.take(cells) != 0
        if self._stored is not False:
            written |= self._stored.take(cells)
        if not (written.all() or access.block.machine.suspect):
            suspect_unwritten(access, int(written.argmin()), cells, array)

    def _atomic(self, access: TimedAccess, cells: np.ndarray, array: Named, writing: bool) -> None:
        instr = access.site.instr
        assert instr is not None
        if self._atomics is None:
            self._atomics = AccessLog(len(self._stamps))
            self._stored = np.zeros(len(self._stamps), bool)
        if not instr.ports[0].reads:
            self._stored[cells] = True
        elif not self._initialised:
            self._check_initialised(access, cells, array)
        if np.count_nonzero(stamps := self._stamps.take(cells)):
            self._check_writes(access, cells, stamps, array, writing)
        if writing:
            _check_order(access, cells, array, True, self._reads.pairs(cells, lambda _: True))
        self._narrow_scopes |= instr.scope != "device"
        self._atomic_blocks.add(access.block)
        if self._narrow_scopes and len(self._atomic_blocks) > 1:

            def conflicts(earlier: TimedAccess) -> bool:
                return (writing or updates(earlier)) and not share_a_scope(earlier, access)

            _check_order(access, cells, array, writing, self._atomics.pairs(cells, conflicts))
        # A wait for an exact value misses it if the flag changes again. So log it as a plain read,
        # which a later update must be ordered after.
        exact = instr.effect == "flag_wait" and "at_least" not in instr.options
        (self._reads if exact else self._atomics).entries.append((access, cells))

    def write(self, access: TimedAccess, cells: Any, values: Any, array: Named, own: bool) -> None:
        if is_atomic(access, array):
            self._atomic(access, cells, array, writing=True)
            return
        self._settled = False
        self._plain &= own and access.site.completion == "immediate"
        stamp = (access.number or self._writes.add(access)) << _AGENT_BITS
        stamp = stamp + access.agents(access.threads)
        if cells.__class__ is int:
            if self._is_private(access, cells, writing=True):
                self._stamps[cells] = stamp
                return
            cells = np.array([cells])
        stamps = self._stamps.take(cells)
        if np.count_nonzero(stamps):
            self._check_writes(access, cells, stamps, array, writing=True)
        for log in (self._reads, self._atomics):
            if log and log.entries:
                _check_order(access, cells, array, True, log.remove(cells))
        self._stamps[cells] = stamp
        if stamp.__class__ is np.ndarray and np.count_nonzero(self._stamps.take(cells) != stamp):
            self._check_collisions(access, cells, values, array)

    def _is_private(self, access: TimedAccess, cell: int, writing: bool) -> bool:
        """The fast path: whether one thread is using a cell that no other has touched."""
        if access.site.instr is not None or access.lanes.count > 1 or self._atomics:
            return False
        if stamp := int(self._stamps[cell]):
            earlier = self._writes.accesses[stamp >> _AGENT_BITS]
            if not _same_thread(earlier, access):
                return False
        elif not writing:
            return self._initialised
        return not writing or self._reads.remove_own(cell, lambda r: _same_thread(r, access))

    def _check_writes(
        self,
        access: TimedAccess,
        cells: np.ndarray,
        stamps: np.ndarray,
        array: Named,
        writing: bool,
    ) -> None:
        writes, home = self._writes, access.block.cluster.number
        if stamps[0] == stamps[-1] and not np.count_nonzero(stamps != stamps[0]):
            self._check_write(access, access.threads, cells, stamps[:1], array, writing)
            return
        numbers = stamps >> _AGENT_BITS
        local = self._space == "shared" or not ((writes.clusters[numbers] != home) * numbers).any()
        # Check all the writes at once, and one by one only if that finds a fault to report.
        if local and not access.site.in_async_proxy:
            agents, times = stamps & _AGENT_MASK, writes.times[numbers]
            if access.unordered(access.threads, home, agents, times, SEEN) is None:
                return
        for number in np.flatnonzero(np.bincount(numbers - numbers.min())) + numbers.min():
            if number:
                chosen = numbers == number
                threads = pick(access.threads, chosen)
                self._check_write(access, threads, cells[chosen], stamps[chosen], array, writing)

    def _check_write(
        self,
        access: TimedAccess,
        threads: Any,
        cells: np.ndarray,
        stamps: np.ndarray,
        array: Named,
        writing: bool,
    ) -> None:
        """Checks `access` against one earlier write, which all of `stamps` name."""
        earlier: TimedAccess = self._writes.accesses[stamps[0] >> _AGENT_BITS]
        if discards(earlier) and not writing:
            raise fault(
                f"uninitialised read of {array.element(cells[0])}: it was discarded.",
                access.described(pick(threads, 0)),
                party(earlier.site, earlier.block, earlier.lanes, "dropped"),
            )
        agents = stamps & _AGENT_MASK
        first = earlier.block.agents.unit(earlier.block.rank, 0)
        times = earlier.time if earlier.ended is None else earlier.ended[agents - first]
        crosses = access.site.in_async_proxy and not earlier.site.in_async_proxy
        senses = [DONE if crosses and writing else SEEN, *[FENCED[self._space]] * crosses]
        cluster = earlier.block.cluster.number
        for sense in senses:
            late = access.unordered(threads, cluster, agents, times, sense, own=sense <= SEEN)
            if late is None:
                continue
            place = int(np.argmax(late))
            agent, time, thread = (pick(x, place) for x in (agents, times, threads))
            team = earlier.block.agents.threads_of(agent)
            sides = (earlier, team[0] if team else earlier.lanes.first), (access, thread)
            if sense > SEEN:
                report_proxy(array.element(cells[place]), self._space, *sides)
            weak = access.unordered(thread, cluster, agent, time, DONE) is None
            report_race(array.element(cells[place]), *sides, "write", writing, weak)

    def _check_collisions(
        self, access: TimedAccess, cells: np.ndarray, values: Any, array: Named
    ) -> None:
        """Lanes of one warp may store the same value to one cell. It is then the warp's."""
        order = np.argsort(cells, kind="stable")
        cells, threads = cells[order], access.threads[order]
        bits = np.broadcast_to(values, order.shape)[order].view(f"u{values.dtype.itemsize}")
        same = (cells[1:] == cells[:-1]) & (threads[1:] != threads[:-1])
        harmful = (threads[1:] // WARP != threads[:-1] // WARP) | (bits[1:] != bits[:-1])
        clash = same & (harmful | (access.time == NEVER))
        if clash.any():
            place = int(clash.argmax())
            sides = (access, threads[place]), (access, threads[place + 1])
            report_race(array.element(cells[place]), *sides, "write", True)
        warps = access.block.agents.unit(access.block.rank, threads[1:][same], WARP)
        self._stamps[cells[1:][same]] = (access.number << _AGENT_BITS) + warps


def _check_order(
    access: TimedAccess, cells: np.ndarray, array: Named, writing: bool, overlaps: Iterator[Overlap]
) -> None:
    """`access` must follow each of the earlier reads and atomic operations."""
    for earlier, theirs, places in overlaps:
        others, threads = pick(earlier.threads, theirs), pick(access.threads, places)
        agents, times = earlier.agents(others), earlier.times(others)
        sense = DONE if writing else SEEN
        late = access.unordered(threads, earlier.block.cluster.number, agents, times, sense)
        if late is not None:
            place = int(np.argmax(late))
            sides = (earlier, pick(others, place)), (access, pick(threads, place))
            kind = "atomic update" if is_atomic(earlier, array) and updates(earlier) else "read"
            report_race(array.element(cells[places[place]]), *sides, kind, writing)


def _same_thread(earlier: TimedAccess, access: TimedAccess) -> bool:
    return (
        earlier.block is access.block
        and earlier.lanes is access.lanes
        and earlier.site.instr is None
    )
