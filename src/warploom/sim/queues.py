"""Asynchronous operations that complete in groups: wgmma, bulk stores and cp.async."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from warploom.sim.accesses import TimedAccess
from warploom.sim.lanes import Lanes
from warploom.sim.reports import ProgramSite


@dataclass(slots=True)
class Operation:
    """`lanes` have yet to see it end. `groups` is its group's number in each thread."""

    site: ProgramSite
    lanes: Lanes
    groups: np.ndarray
    accesses: list[TimedAccess]
    releases: list[Callable[[], None]]


class Queue:
    """One kind of group, for each thread of a block."""

    def __init__(self, threads: int) -> None:
        self._committed = np.zeros(threads, np.int64)
        self.operations: list[Operation] = []

    def issue(
        self,
        site: ProgramSite,
        lanes: Lanes,
        accesses: list[TimedAccess],
        releases: list[Callable[[], None]],
    ) -> None:
        self.operations.append(Operation(site, lanes, self._committed.copy(), accesses, releases))

    def commit(self, lanes: Lanes) -> None:
        self._committed[lanes.rows] += 1

    def wait(self, lanes: Lanes, pending: int) -> None:
        open_from, left = self._committed - pending, []
        for operation in self.operations:
            ended = None
            if bits := operation.lanes.bits & lanes.bits:
                waiting = lanes.of(bits)
                ended = waiting.where((operation.groups < open_from)[waiting.rows])
            if ended:
                for access in operation.accesses:
                    access.end(ended)
                if ended.bits == operation.lanes.bits:
                    for release in operation.releases:
                        release()
                    continue
                operation.lanes = lanes.of(operation.lanes.bits & ~ended.bits)
            left.append(operation)
        self.operations = left
