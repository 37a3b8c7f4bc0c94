"""One access to memory as the race detector records it: who made it, and when."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from warploom import ir
from warploom.sim.clocks import NEVER
from warploom.sim.lanes import WARP, WARPGROUP, Lanes, spans
from warploom.sim.reports import ProgramSite, party

if TYPE_CHECKING:  # a block holds memories, whose accesses name blocks
    from warploom.sim.machine import Block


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


def pick(values: Any, index: Any) -> Any:
    """Indexes what may be one value for all cells."""
    if values.__class__ is not np.ndarray:
        return values
    return values[0] if len(values) == 1 and np.ndim(index) == 0 else values[index]


def is_atomic(access: TimedAccess, array: Named) -> bool:
    """A TMA store that adds is atomic in global memory, and reads its shared tile plainly."""
    instr = access.site.instr
    return (
        instr is not None
        and instr.scope is not None
        and array.buffer.space in instr.ports[0].spaces
    )


def updates(access: TimedAccess) -> bool:
    instr = access.site.instr
    return instr is not None and instr.scope is not None and instr.ports[0].writes


def share_a_scope(one: TimedAccess, other: TimedAccess) -> bool:
    """Whether each of two atomic operations has the other's thread in its scope."""
    scopes = {one.site.scope, other.site.scope}
    if "block" in scopes:
        return one.block is other.block
    return "cluster" not in scopes or one.block.cluster is other.block.cluster


def discards(access: TimedAccess) -> bool:
    return access.site.instr is not None and access.site.instr.effect == "discard"
