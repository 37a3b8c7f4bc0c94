"""The state of a run: the machine, its resident clusters, and their blocks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from warploom import ir
from warploom.errors import SimulationError
from warploom.sim.accesses import TimedAccess
from warploom.sim.barriers import ClusterBarrier, NamedBarrier, Rendezvous
from warploom.sim.clocks import DONE, PREVIOUS_KERNEL, Clock, ThreadClocks, Time
from warploom.sim.lanes import Lanes
from warploom.sim.mbarriers import Mbarrier
from warploom.sim.memory import GlobalMemory, MemoryArray, shared_arrays
from warploom.sim.program_info import ProgramInfo
from warploom.sim.queues import Queue
from warploom.sim.race_detector import Writes
from warploom.sim.registers import RegisterArray, RegisterFile
from warploom.sim.reports import ProgramSite, fault, party

_STEPS_AFTER_SUSPICION = 100_000


class Machine:
    def __init__(
        self,
        info: ProgramInfo,
        arguments: Sequence[Any],
        grid: tuple[int, ...],
        checks: bool,
        max_steps: int,
    ) -> None:
        self.info, self.grid, self.checks = info, grid, checks
        self.steps = self.max_steps = max_steps
        self.time, self.writes = Time(), Writes()
        self.memory = GlobalMemory(info, arguments, self.writes if checks else None)
        self.releases: dict[int, Any] = {}  # by address, what atomics have published there
        self.atomic_changes = 0
        self.printed: list[str] = []
        self.held_report: SimulationError | None = None
        self.suspect: TimedAccess | None = None

    def suspend(self, read: TimedAccess, report: SimulationError) -> None:
        """Holds back the report of an uninitialised read, and runs a little further.

        If a write then races with that read, the race is the better report: it has both sides.
        """
        self.suspect, self.held_report = read, report
        self.steps = min(self.steps, _STEPS_AFTER_SUSPICION)


class Cluster:
    def __init__(self, machine: Machine, number: int) -> None:
        self.number = number
        self.barrier_names: dict[int, str] = {}
        self.blocks = [Block(machine, self, rank) for rank in range(machine.info.grid.cluster)]
        self.barrier = ClusterBarrier(self.blocks)

    def retire(self) -> None:
        """Frees the blocks' state, but for what race reports about global memory still need."""
        for block in self.blocks:
            kept = {name: getattr(block, name) for name in ("index", "rank", "cluster", "agents")}
            vars(block).clear()
            vars(block).update(kept)
        del self.barrier


class Block:
    def __init__(self, machine: Machine, cluster: Cluster, rank: int) -> None:
        info, (width, height, _) = machine.info, machine.grid
        self.machine, self.cluster, self.rank = machine, cluster, rank
        self.time, self.checks, self.agents = machine.time, machine.checks, info.agents
        serial = cluster.number * info.grid.cluster + rank
        self.position = serial % width, serial // width % height, serial // width // height
        self.index = self.position[: len(info.grid.blocks)]
        self.everyone, self.running = info.everyone, info.everyone.bits
        self.clocks = ThreadClocks(info.agents, rank, machine.time, info.everyone)
        shared = shared_arrays(info, self, machine.writes if self.checks else None)
        self.detectors = {array.detector for array in shared.values() if array.detector}
        self.arrays: dict[str, MemoryArray] = {**machine.memory.arrays, **shared}
        self.files: dict[str, RegisterFile] = {}
        self.held: dict[str, RegisterArray] = {}
        self.releases: dict[int, Any] = {}  # as the machine's, for shared memory
        self.mbarriers: dict[int, Mbarrier] = {}
        self.named_barriers: dict[int, NamedBarrier] = {}
        self.rendezvous: dict[int, Rendezvous] = {}
        self.queues: dict[str, Queue] = defaultdict(lambda: Queue(info.grid.threads))
        self.visits: dict[tuple[ProgramSite, Block, Lanes], int] = {}  # from other blocks, and when
        # Masks of threads: `early` are not yet known to follow wait_for_previous_kernel, and
        # `unfenced` have not yet run a wgmma_fence.
        self.early = self.running if info.grid.dependent and self.checks else 0
        self.unfenced = self.running if self.checks else 0
        self._parting: Clock | None = None

    def __str__(self) -> str:
        return f"block {self.index if len(self.index) > 1 else self.index[0]}"

    def allocate(self, buffer: ir.Buffer, lanes: Lanes) -> RegisterArray:
        if buffer.name not in self.held:
            info = self.machine.info
            root = info.root(buffer)
            if root.name not in self.files:
                self.files[root.name] = RegisterFile(info, root)
            self.held[buffer.name] = RegisterArray(
                info.tables[buffer.name], self.files[root.name], self
            )
        return self.held[buffer.name].allocate(lanes)

    def stop(self, site: ProgramSite, lanes: Lanes) -> NoReturn:
        raise fault(
            f"step limit: the kernel has not ended after {self.machine.max_steps:,} steps.",
            party(site, self, lanes, "running"),
            advice="Check when this loop ends. If the work is meant, pass a larger max_steps.",
        )

    def check_not_early(self, site: ProgramSite, lanes: Lanes, buffer: ir.Buffer) -> None:
        if buffer.constant:
            return
        for bits, clock in self.clocks.parts(lanes):
            if not clock.times[DONE, PREVIOUS_KERNEL]:
                raise fault(
                    f"dependent launch: `{buffer.name}` is touched while the kernel before this "
                    "one may still be running.",
                    party(site, self, lanes.of(bits)),
                    advice="Call isa.wait_for_previous_kernel() first. An array that no running "
                    "kernel writes can be declared with wl.tensor(..., constant=True).",
                )
        self.early &= ~lanes.bits

    def peer(self, site: ProgramSite, lanes: Lanes, rank: int | None, visit: bool = True) -> Block:
        """The block `rank` of this cluster.

        A `visit` is recorded, so that the block is reported if it may exit before this access.
        """
        if rank is None or rank == self.rank:
            return self
        if not 0 <= rank < len(self.cluster.blocks):
            raise fault(
                f"out of bounds: there is no block {rank} in a cluster of "
                f"{len(self.cluster.blocks)}.",
                party(site, self, lanes),
            )
        other = self.cluster.blocks[rank]
        if self.checks and not other.running:
            other.report_exit(party(site, self, lanes), "its shared memory")
        if visit:
            other.visits[site, self, lanes] = self.time.now
        return other

    def check_started(self, site: ProgramSite, lanes: Lanes, other: Block) -> None:
        theirs = self.agents.speaking_for(other.rank, self.everyone)
        for bits, clock in self.clocks.parts(lanes) if self.checks and other is not self else ():
            if not clock.times[DONE][theirs].any():
                raise fault(
                    f"race on the shared memory of {other}: that block may not have started.",
                    party(site, self, lanes.of(bits)),
                    advice="Call isa.cluster_sync() before the first access to another block.",
                )

    def report_exit(self, user: str, what: str, advice: str = "") -> NoReturn:
        raise fault(
            f"early exit: {self} may exit while {what} is still in use.",
            user,
            advice=advice or "End the kernel with isa.cluster_sync(), or wait for the last signal.",
        )

    def leave(self, lanes: Lanes) -> None:
        """These threads have reached the end of the kernel."""
        self.running &= ~lanes.bits
        if len(self.cluster.blocks) == 1 and not (self.mbarriers or self.queues):
            return
        clock = self.clocks.release(lanes)
        self._parting = clock | self._parting
        self.cluster.barrier.leave(clock.weakened(self.agents))
        if self.checks and not self.running:
            self._check_exit(self._parting.times[DONE])

    def _check_exit(self, known: np.ndarray) -> None:
        for (site, visitor, lanes), time in self.visits.items():
            if (known[self.agents.unit(visitor.rank, lanes.threads)] < time).any():
                self.report_exit(party(site, visitor, lanes), "its shared memory")
        for barrier in self.mbarriers.values():
            if barrier.delivery and known[barrier.agent] < barrier.delivery[1]:
                advice = f"Wait on {barrier.name} for the phase that these bytes complete."
                self.report_exit(barrier.delivery[0](), "its shared memory", advice)
        for kind, wait in (("bulk_read", "bulk_wait(0, read=True)"), ("wgmma", "wgmma_wait(0)")):
            for operation in self.queues[kind].operations:
                user = party(operation.site, self, operation.lanes)
                self.report_exit(user, "an operand", f"Commit the group, and call isa.{wait}.")
