"""Starts clusters in order, a few at a time, and runs their threads until all end or none can."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from warploom.errors import SimulationError
from warploom.sim.barriers import Wait
from warploom.sim.lanes import WARP, Lanes
from warploom.sim.machine import Block, Cluster, Machine
from warploom.sim.program import PythonKernel
from warploom.sim.reports import ProgramSite, fault, party

_MOST_LISTED = 8
_SPINS = ("isa.flag_wait", "wl.while_")


@dataclass(slots=True)
class ThreadGroup:
    block: Block
    lanes: Lanes
    steps: Iterator[Wait] | None  # None once it has ended
    wait: Wait | None = None


class ThreadScheduler:
    def __init__(
        self, program: PythonKernel, machine: Machine, resident: int, apart: int, reverse: bool
    ) -> None:
        self.reverse = reverse
        self.program, self.machine, self.resident = program, machine, resident
        self.groups = program.info.groups(apart)
        self.clusters: dict[Cluster, list[ThreadGroup]] = {}
        self.started, self.total = 0, int(np.prod(machine.grid)) // program.info.grid.cluster

    def run(self, scalars: Sequence[Any]) -> bool:
        """False if it is stuck."""
        while self.started < self.total or self.clusters:
            while self.started < self.total and len(self.clusters) < self.resident:
                number = self.total - 1 - self.started if self.reverse else self.started
                cluster = Cluster(self.machine, number)
                self.started += 1
                self.clusters[cluster] = [
                    ThreadGroup(block, lanes, self.program.body(block, lanes, *scalars))
                    for block in cluster.blocks
                    for lanes in self.groups
                ]
            if not sum(
                self._resume(group) for groups in self.clusters.values() for group in groups
            ):
                return False
            for cluster in [c for c in self.clusters if not any(b.running for b in c.blocks)]:
                del self.clusters[cluster]
                cluster.retire()
        return True

    @staticmethod
    def _resume(group: ThreadGroup) -> bool:
        if group.steps is None or (group.wait and not group.wait.ready()):
            return False
        group.wait = next(group.steps, None)
        if group.wait is None:
            group.steps = None
            group.block.leave(group.lanes)
        return True

    def _waiting(self) -> list[tuple[ThreadGroup, Wait]]:
        return [(t, t.wait) for groups in self.clusters.values() for t in groups if t.wait]

    def held_back(self) -> int:
        """The groups, as bits of threads, in which some warps wait only by running in step."""
        waiting = self._waiting()
        return sum({t.lanes.bits for t, w in waiting if t.lanes.bits & ~w.lanes.rounded(WARP).bits})

    def deadlock(self) -> SimulationError:
        """Who waits for what, and who could have signalled it."""
        merged: dict[tuple[ProgramSite, Block, str], Wait] = {}
        for _, wait in self._waiting():
            same = merged.setdefault((wait.site, wait.block, wait.explain()), wait)
            same.lanes = same.lanes.of(same.lanes.bits | wait.lanes.bits)
        # Other clusters mostly wait in the same places as the first, so list only those that
        # differ.
        first = next(iter(merged.values())).block.cluster
        told = {wait.site for wait in merged.values() if wait.block.cluster is first}
        waits = [w for w in merged.values() if w.block.cluster is first or w.site not in told]
        stories = [self._story(wait) for wait in waits[:_MOST_LISTED]]
        if len(merged) > len(stories):
            stories.append(f"  {len(merged) - len(stories)} more groups of threads wait too.")
        for wait in waits:
            if wait.collective and (gone := self._gone(wait)):
                return fault(
                    f"partial collective: {wait.site.what} is never reached by {gone} of "
                    f"{wait.block}, which exited.",
                    *stories,
                    advice="Move it out of any role, `when` or loop that only some threads run.",
                )
        advice = ""
        if self.started < self.total and any(wait.site.what in _SPINS for wait in waits):
            advice = (
                f"Only {len(self.clusters)} of the {self.total} clusters are resident. CUDA "
                "starts blocks in no promised order. Let each draw a ticket with wl.atomic_add, "
                "and wait only for earlier tickets."
            )
        return fault("deadlock: every thread that is left waits.", *stories, advice=advice)

    @staticmethod
    def _gone(wait: Wait) -> Lanes | None:
        assert wait.site.instr is not None
        whole_block = wait.site.instr.effect == "sync_threads"
        needed = wait.block.everyone if whole_block else wait.lanes.rounded(4 * WARP)
        bits = needed.bits & ~wait.block.running
        return needed.of(bits) if bits else None

    def _story(self, wait: Wait) -> str:
        lines = [party(wait.site, wait.block, wait.lanes), f"    waits for {wait.explain()}."]
        for site, call in self.program.info.calls:
            if site.instr and site.source and wait.signals(site.instr, call):
                lines.append(
                    f"    Could signal: {self._state(site, wait)}\n    {site.source.quoted()}"
                )
        if len(lines) == 2 and not wait.collective:
            lines.append("    Nothing in the kernel signals it.")
        return "\n".join(list(dict.fromkeys(lines))[:6])

    def _state(self, site: ProgramSite, wait: Wait) -> str:
        """Where the threads that run `site` are now, in the waiter's cluster."""
        if site.role is None:
            return site.what
        groups = self.clusters[wait.block.cluster]
        places = {
            str(t.wait.site.source) for t in groups if t.wait and t.wait.site.role == site.role
        }
        state = f"waits at {', '.join(sorted(places))}" if places else "has ended"
        return f"{site.what} in role {site.role!r}, which {state}"
