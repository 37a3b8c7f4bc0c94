"""The reads, or the atomic operations, that each cell of a memory has had since its last write."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from warploom.sim.clocks import NEVER

if TYPE_CHECKING:
    from warploom.sim.accesses import TimedAccess
    from warploom.sim.machine import Block

# An earlier access, which of its cells are among some new ones, and their places there.
Overlap = tuple["TimedAccess", np.ndarray, np.ndarray]


class AccessLog:
    """`entries` holds each access with its cells: an array, or one cell for one thread."""

    def __init__(self, size: int) -> None:
        self.entries: list[tuple[TimedAccess, Any]] = []
        # Each cell's first and last entry, counting from 1. Entries are indexed only when a
        # question comes, since a block's barrier lets most be forgotten before that.
        self._first, self._last = np.zeros(size, np.int32), np.zeros(size, np.int32)
        self._indexed = 0

    def forget(self, block: Block) -> None:
        """Drops the finished accesses of a block whose threads have all met at a barrier."""
        self.entries[self._indexed :] = [
            (access, cells)
            for access, cells in self.entries[self._indexed :]
            if access.time == NEVER or access.block is not block
        ]

    def remove_own(self, cell: int, is_own: Callable[[TimedAccess], bool]) -> bool:
        """Drops a thread's latest reads of one cell. Returns whether the cell has no others."""
        while len(self.entries) > self._indexed:
            access, cells = self.entries[-1]
            if cells.__class__ is not int or cells != cell or not is_own(access):
                self._index()
                break
            self.entries.pop()
        return not self._last[cell]

    def remove(self, cells: np.ndarray) -> Iterator[Overlap]:
        """Yields what a write to `cells` must follow, and then clears those cells."""
        if not len(numbers := self._candidates(cells)):
            return
        self._last[cells] = np.arange(-1, -1 - len(cells), -1)  # each cell's place, for now
        for number in numbers:
            access, theirs = self.entries[number - 1]
            marks = self._last.take(theirs).reshape(-1)
            if np.count_nonzero(shared := marks < 0):
                yield access, shared, ~marks[shared]
        self._first[cells] = self._last[cells] = 0

    def pairs(self, cells: np.ndarray, wanted: Callable[[TimedAccess], bool]) -> Iterator[Overlap]:
        """Yields every pair of an old and a new access to one cell. `cells` may repeat."""
        if not len(numbers := self._candidates(cells)):
            return
        order = np.argsort(cells)
        ordered = cells[order]
        for number in numbers:
            access, theirs = self.entries[number - 1]
            if not wanted(access):
                continue
            starts = np.searchsorted(ordered, np.ravel(theirs), "left")
            counts = np.searchsorted(ordered, np.ravel(theirs), "right") - starts
            if len(old := np.repeat(np.arange(len(counts)), counts)):
                within = np.arange(len(old)) - (np.cumsum(counts) - counts)[old]
                yield access, old, order[starts[old] + within]

    def _index(self) -> None:
        for number, (_, cells) in enumerate(self.entries[self._indexed :], self._indexed + 1):
            first = self._first[cells]
            self._first[cells] = first + (first == 0) * number
            self._last[cells] = number
        self._indexed = len(self.entries)

    def _candidates(self, cells: np.ndarray) -> Any:
        """The numbers of the entries that may touch `cells`."""
        self._index()
        last = self._last.take(cells)
        if not np.count_nonzero(last):
            return ()
        first = self._first.take(cells)
        numbers = range(first[last > 0].min(), last.max() + 1)
        return np.unique(last[last > 0]) if len(numbers) > 8 and (first == last).all() else numbers
