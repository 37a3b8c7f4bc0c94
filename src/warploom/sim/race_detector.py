"""A vector-clock race detector: each cell keeps its last write, and the accesses since.

The checks ask the clocks, never the order in which the simulator happened to run things, so a race
is found whichever side came first.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

import numpy as np

from warploom import ir
from warploom.sim.access_log import AccessLog, Overlap
from warploom.sim.clocks import DONE, FENCED, NEVER, SEEN
from warploom.sim.lanes import WARP, WARPGROUP, Lanes, spans
from warploom.sim.reports import ProgramSite, fault, party

if TYPE_CHECKING:  # a block holds memories, whose race detectors name blocks
    from warploom.sim.machine import Block

_AGENT_BITS = 20
_AGENT_MASK = (1 << _AGENT_BITS) - 1
_WAITS = {
    "wgmma_group": "wgmma_commit and a wgmma_wait that covers its group",
    "bulk_group": "bulk_commit and a bulk_wait that covers its group, in the thread that issued it",
    "cp_async_group": "cp_async_commit and a cp_async_wait that covers its group",
}


class Named(Protocol):
    """The array through which cells are reached."""

    buffer: ir.Buffer

    def element(self, cell: int) -> str: ...


class TimedAccess:
    """One statement's reads, or its writes, of some cells.

    `threads` gives each cell's thread, or the first of the `unit` threads that touch it together.
    It happens at `time`, on the clock of those threads or else of the mbarrier `barrier`. While
    only some threads have seen an asynchronous one end, `ended` has the time for each thread.
    """

    __slots__ = ("barrier", "block", "ended", "lanes", "number", "site", "threads", "time", "unit")

    def __init__(
        self, site: ProgramSite, block: Block, lanes: Lanes, threads: Any, unit: int = 1
    ) -> None:
        self.site, self.block, self.lanes = site, block, lanes
        self.threads, self.unit, self.time = threads, unit, block.time.now
        self.barrier = self.number = 0
        self.ended: np.ndarray | None = None

    def agents(self, threads: Any) -> Any:
        return self.barrier or self.block.agents.unit(self.block.rank, threads, self.unit)

    def times(self, threads: Any) -> Any:
        return self.time if self.ended is None else self.ended[threads]

    def end(self, lanes: Lanes) -> None:
        """`lanes` have seen their part of an asynchronous access complete."""
        if self.ended is None and not self.lanes.bits & ~lanes.bits:
            self.time = self.block.time.now
            if self.number:
                self.block.machine.writes.times[self.number] = self.time
            return
        if self.ended is None:
            self.ended = np.full(lanes.total, NEVER)
        self.ended[lanes.rows] = self.block.time.now

    def described(self, thread: int, label: str = "") -> str:
        units = {1: "thread", WARP: "warp", WARPGROUP: "warpgroup"}
        who = spans([thread // self.unit], units[self.unit])
        return party(self.site, self.block, who, label)

    def unordered(
        self, threads: Any, cluster: int, agents: Any, times: Any, sense: int, own: bool = True
    ) -> Any:
        """For each cell, whether this access is not ordered after that agent's time.

        Returns None if all are in order. With `own`, a thread's own earlier accesses count as
        ordered.
        """
        block, late = self.block, None
        at_home = cluster == block.cluster.number
        parts = block.clocks.parts(self.lanes)
        for bits, clock in parts:
            known = clock.times if at_home else clock.others.get(cluster)
            behind = np.less(0 if known is None else known[sense][agents], times)
            if np.count_nonzero(behind):
                if len(parts) > 1:
                    behind = behind & self.lanes.of(bits).rounded(self.unit).mask[threads]
                late = behind if late is None else late | behind
        if late is not None and own and at_home:
            for size in (size for size in (1, WARP, WARPGROUP) if size >= self.unit):
                other = agents != block.agents.unit(block.rank, threads, size)
                late = late & (other | (times == NEVER))
                if not np.count_nonzero(late):
                    return None
        return late if late is not None and np.count_nonzero(late) else None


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
        self.times[number] = NEVER if _discards(access) else access.time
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
        if _is_atomic(access, array):
            self._atomic(access, cells, array, writing=False)
            return
        stamps = self._stamps.take(cells)
        written = np.count_nonzero(stamps)
        if written < len(cells) and not self._initialised:
            self._check_initialised(access, cells, array)
        if written and not (self._settled and own and not access.site.in_async_proxy):
            self._check_writes(access, cells, stamps, array, writing=False)
        if self._atomics:
            _check_order(access, cells, array, False, self._atomics.pairs(cells, _updates))
        self._reads.entries.append((access, cells))

    def _check_initialised(self, access: TimedAccess, cells: np.ndarray, array: Named) -> None:
        written = self._stamps.take(cells) != 0
        if self._stored is not False:
            written |= self._stored.take(cells)
        if not (written.all() or access.block.machine.suspect):
            _suspect_unwritten(access, int(written.argmin()), cells, array)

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
                return (writing or _updates(earlier)) and not _share_a_scope(earlier, access)

            _check_order(access, cells, array, writing, self._atomics.pairs(cells, conflicts))
        # A wait for an exact value misses it if the flag changes again. So log it as a plain read,
        # which a later update must be ordered after.
        exact = instr.effect == "flag_wait" and "at_least" not in instr.options
        (self._reads if exact else self._atomics).entries.append((access, cells))

    def write(self, access: TimedAccess, cells: Any, values: Any, array: Named, own: bool) -> None:
        if _is_atomic(access, array):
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
                threads = _at(access.threads, chosen)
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
        if _discards(earlier) and not writing:
            raise fault(
                f"uninitialised read of {array.element(cells[0])}: it was discarded.",
                access.described(_at(threads, 0)),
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
            agent, time, thread = (_at(x, place) for x in (agents, times, threads))
            team = earlier.block.agents.threads_of(agent)
            sides = (earlier, team[0] if team else earlier.lanes.first), (access, thread)
            if sense > SEEN:
                _report_proxy(array.element(cells[place]), self._space, *sides)
            weak = access.unordered(thread, cluster, agent, time, DONE) is None
            _report_race(array.element(cells[place]), *sides, "write", writing, weak)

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
            _report_race(array.element(cells[place]), *sides, "write", True)
        warps = access.block.agents.unit(access.block.rank, threads[1:][same], WARP)
        self._stamps[cells[1:][same]] = (access.number << _AGENT_BITS) + warps


Side = tuple[TimedAccess, int]


def _at(values: Any, index: Any) -> Any:
    """Indexes what may be one value for all cells."""
    if values.__class__ is not np.ndarray:
        return values
    return values[0] if len(values) == 1 and np.ndim(index) == 0 else values[index]


def _check_order(
    access: TimedAccess, cells: np.ndarray, array: Named, writing: bool, overlaps: Iterator[Overlap]
) -> None:
    """`access` must follow each of the earlier reads and atomic operations."""
    for earlier, theirs, places in overlaps:
        others, threads = _at(earlier.threads, theirs), _at(access.threads, places)
        agents, times = earlier.agents(others), earlier.times(others)
        sense = DONE if writing else SEEN
        late = access.unordered(threads, earlier.block.cluster.number, agents, times, sense)
        if late is not None:
            place = int(np.argmax(late))
            sides = (earlier, _at(others, place)), (access, _at(threads, place))
            kind = "atomic update" if _is_atomic(earlier, array) and _updates(earlier) else "read"
            _report_race(array.element(cells[places[place]]), *sides, kind, writing)


def _is_atomic(access: TimedAccess, array: Named) -> bool:
    """A TMA store that adds is atomic in global memory, and reads its shared tile plainly."""
    instr = access.site.instr
    return (
        instr is not None
        and instr.scope is not None
        and array.buffer.space in instr.ports[0].spaces
    )


def _updates(access: TimedAccess) -> bool:
    instr = access.site.instr
    return instr is not None and instr.scope is not None and instr.ports[0].writes


def _share_a_scope(one: TimedAccess, other: TimedAccess) -> bool:
    """Whether each of two atomic operations has the other's thread in its scope."""
    scopes = {one.site.scope, other.site.scope}
    if "block" in scopes:
        return one.block is other.block
    return "cluster" not in scopes or one.block.cluster is other.block.cluster


def _discards(access: TimedAccess) -> bool:
    return access.site.instr is not None and access.site.instr.effect == "discard"


def _same_thread(earlier: TimedAccess, access: TimedAccess) -> bool:
    return (
        earlier.block is access.block
        and earlier.lanes is access.lanes
        and earlier.site.instr is None
    )


def _suspect_unwritten(access: TimedAccess, place: int, cells: np.ndarray, array: Named) -> None:
    machine = access.block.machine
    report = fault(
        f"uninitialised read of {array.element(cells[place])}: no write is ordered before it.",
        access.described(_at(access.threads, place)),
        *machine.info.writers(array.buffer),
        advice="Write it first. If other threads or a copy are to write it, this is a race: wait "
        "for them at a barrier.",
    )
    machine.suspend(access, report)


def _report_proxy(what: str, space: str, first: Side, second: Side) -> NoReturn:
    option = "" if space == "shared" else "'global'"
    raise fault(
        f"missing proxy fence: threads wrote {what}, and {second[0].site.what} reaches it through "
        "the async proxy, which may not see that write.",
        first[0].described(first[1], "write"),
        second[0].described(second[1], "later"),
        advice=f"Call isa.fence_proxy_async({option}) after the write, and before the barrier that "
        "follows it.",
    )


def _report_race(
    what: str, first: Side, second: Side, kind: str, writing: bool, weak: bool = False
) -> NoReturn:
    machine = second[0].block.machine
    if first[0] is machine.suspect:  # the read was meant to follow this write
        first, second, kind, writing, machine.held_report = second, first, "write", False, None
    later = "write" if writing else "read"
    later = "atomic update" if writing and _updates(second[0]) else later
    raise fault(
        f"race on {what}: nothing orders {_one(kind)} and "
        f"{f'another {later}' if kind == later else _one(later)}.",
        first[0].described(first[1], kind),
        second[0].described(second[1], later),
        advice=_remedy(first, second, weak),
    )


def _one(kind: str) -> str:
    return f"an {kind}" if kind[0] in "aeiou" else f"a {kind}"


def _remedy(first: Side, second: Side, weak: bool) -> str:
    (earlier, one), (later, _) = first, second
    name = earlier.site.what
    if earlier is later:
        return "Let one thread write each element."
    if earlier.site.scope and later.site.scope:
        if not _share_a_scope(earlier, later):
            return "Give both atomic operations a scope that holds both threads."
        if name == "isa.flag_wait":
            return "The flag may change before the wait has seen it. Wait with at_least=True."
    if earlier.barrier:
        barrier = earlier.block.cluster.barrier_names[earlier.barrier]
        return (
            f"{name} completes on {barrier}. Wait for that phase first, or for a thread that has."
        )
    if earlier.times(one) == NEVER:
        return f"{name} may still be running. It ends with {_WAITS[earlier.site.completion]}."
    advice = _missing_barrier(first, second, weak)
    if wait := _WAITS.get(earlier.site.completion):
        return f"{advice} {name} ends only with {wait}."
    return advice


def _missing_barrier(first: Side, second: Side, weak: bool) -> str:
    (earlier, one), (later, other) = first, second
    if weak:
        return (
            "They are in order, but the write is not published: arrive and wait with "
            "scope='cluster', or use a cluster_sync that is not relaxed."
        )
    if earlier.block.cluster is not later.block.cluster:
        return (
            "Blocks of different clusters are ordered only by a release and an acquire: "
            "isa.flag_set and isa.flag_wait, or atomic operations that are not relaxed."
        )
    if earlier.block is not later.block:
        return "Put isa.cluster_sync between them, or an mbarrier that the first block arrives on."
    if earlier.site.role != later.site.role and earlier.site.role and later.site.role:
        return (
            f"Role {earlier.site.role!r} must arrive on an mbarrier after its access has ended, "
            f"and role {later.site.role!r} wait for that phase before its own."
        )
    if max(earlier.unit, later.unit) <= WARP and one // WARP == other // WARP:
        return "Put isa.sync_warp between them."
    return "Put isa.sync_threads, a named barrier or an mbarrier between them."
