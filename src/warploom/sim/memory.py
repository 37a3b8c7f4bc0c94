"""Global and shared arrays: their data, and the checks of every access to it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from warploom import ir
from warploom.lower.layouts import size_bytes
from warploom.lower.memory import span
from warploom.sim import host
from warploom.sim.accesses import TimedAccess
from warploom.sim.lanes import Lanes, entry
from warploom.sim.program_info import CellTable, ProgramInfo, check_bounds
from warploom.sim.race_detector import RaceDetector, Writes
from warploom.sim.reports import ProgramSite, element

if TYPE_CHECKING:  # a block holds its arrays
    from warploom.sim.machine import Block


class Storage:
    """Bytes that one or more arrays share. Races are tracked in cells of `grain` bytes."""

    def __init__(self, data: np.ndarray, grain: int, detector: RaceDetector | None) -> None:
        self.data, self.grain, self.detector = data, grain, detector


class MemoryArray:
    """A buffer's cells are the indices of its elements in `data`."""

    shape: tuple[int, ...]

    def __init__(self, buffer: ir.Buffer, storage: Storage, owner: Block | None) -> None:
        self.buffer, self.detector, self.owner = buffer, storage.detector, owner
        size = buffer.dtype.size_bytes
        self.data = storage.data[: len(storage.data) // size * size].view(buffer.dtype.numpy)
        self.width = size // storage.grain

    def locate(self, site: ProgramSite, block: Block, lanes: Lanes, indices: Sequence[Any]) -> Any:
        raise NotImplementedError

    def element(self, cell: int) -> str:
        """Names the element that holds one of the race detector's cells."""
        raise NotImplementedError

    def load(self, site: ProgramSite, block: Block, lanes: Lanes, indices: Sequence[Any]) -> Any:
        cells = self.locate(site, block, lanes, indices)
        if self.detector is not None:
            each = _each(cells, lanes)
            self.note_read(TimedAccess(site, block, lanes, lanes.each), each)
        return self.data.take(cells) if cells.__class__ is np.ndarray else entry(self.data, cells)

    def store(
        self, site: ProgramSite, block: Block, lanes: Lanes, indices: Sequence[Any], value: Any
    ) -> None:
        cells = _each(self.locate(site, block, lanes, indices), lanes)
        if self.detector is not None:
            values = np.asarray(value, self.data.dtype)
            self.note_write(TimedAccess(site, block, lanes, lanes.each), cells, values)
        self.data[cells] = value

    def note_read(self, access: TimedAccess, cells: Any) -> None:
        if self.detector is not None:
            cells = cells if self.width == 1 else self._widened(access, cells)
            self.detector.read(access, cells, self, access.block is self.owner)

    def note_write(self, access: TimedAccess, cells: Any, values: np.ndarray) -> None:
        if self.detector is not None:
            if self.width > 1:
                values = np.repeat(np.broadcast_to(values, np.shape(cells)), self.width)
                cells = self._widened(access, cells)
            self.detector.write(access, cells, values, self, access.block is self.owner)

    def _widened(self, access: TimedAccess, cells: Any) -> np.ndarray:
        if access.threads.__class__ is np.ndarray:
            access.threads = np.repeat(access.threads, self.width)
        return (np.reshape(cells, (-1, 1)) * self.width + np.arange(self.width)).ravel()


def _each(cells: Any, lanes: Lanes) -> Any:
    if lanes.count == 1 or cells.__class__ is np.ndarray:
        return cells
    return np.full(lanes.count, cells)


class SharedArray(MemoryArray):
    def __init__(self, table: CellTable, storage: Storage, owner: Block) -> None:
        super().__init__(table.buffer, storage, owner)
        self.table, self.shape = table, table.shape

    def locate(self, site: ProgramSite, block: Block, lanes: Lanes, indices: Sequence[Any]) -> Any:
        return self.table.at(site, block, lanes, indices)

    def element(self, cell: int) -> str:
        return f"{self.table.element(cell // self.width)} in the shared memory of {self.owner}"


class GlobalArray(MemoryArray):
    """`first` is the cell of the element at `address`, whose indices are all zero."""

    def __init__(
        self, buffer: ir.Buffer, array: host.HostArray, storage: Storage, base: int
    ) -> None:
        super().__init__(buffer, storage, None)
        self.shape, self.strides = tuple(array.shape), tuple(array.strides)
        self.address, self.first = array.address, (array.address - base) // buffer.dtype.size_bytes
        self.misalignment_bytes = array.address % host.HOST_ALIGNMENT_BYTES
        self.boxes: dict[Any, np.ndarray] = {}

    def locate(self, site: ProgramSite, block: Block, lanes: Lanes, indices: Sequence[Any]) -> Any:
        if block.early & lanes.bits:
            block.check_not_early(site, lanes, self.buffer)
        check_bounds(site, block, lanes.each, self.buffer.name, indices, self.shape)
        return self.cells(indices)

    def cells(self, indices: Sequence[Any]) -> Any:
        fixed, varying = self.first, None
        for index, stride in zip(indices, self.strides, strict=True):
            if index.__class__ is np.ndarray:
                part = np.multiply(index, stride, dtype=np.int64, casting="unsafe")
                varying = part if varying is None else varying + part
            else:
                fixed += int(index) * stride
        return fixed if varying is None else varying + fixed

    def element(self, cell: int) -> str:
        steps = list(zip(self.shape, self.strides, strict=True))
        rest = cell // self.width - self.first - sum(min(0, (n - 1) * step) for n, step in steps)
        indices = [0] * len(steps)
        for dim in sorted(range(len(steps)), key=lambda dim: -abs(self.strides[dim])):
            extent, step = steps[dim]
            count = min(rest // abs(step), extent - 1) if step else 0
            indices[dim], rest = (
                count if step >= 0 else extent - 1 - count,
                rest - count * abs(step),
            )
        return f"{element(self.buffer.name, indices)} in global memory"


def shared_arrays(info: ProgramInfo, block: Block, writes: Writes | None) -> dict[str, SharedArray]:
    arrays: dict[str, SharedArray] = {}
    for buffers in info.regions:
        tables = [info.tables[buffer.name] for buffer in buffers]
        size = max(t.first * t.buffer.dtype.size_bytes + size_bytes(t.buffer) for t in tables)
        size += -size % 1024  # a swizzle moves elements within such a span
        grain = min(buffer.dtype.size_bytes for buffer in buffers)
        detector = RaceDetector(size // grain, "shared", writes) if writes else None
        storage = Storage(np.full(size, host.POISON, np.uint8), grain, detector)
        arrays |= {table.buffer.name: SharedArray(table, storage, block) for table in tables}
    return arrays


class GlobalMemory:
    """The arrays of one launch. Those that overlap share a race detector, so aliases race too."""

    def __init__(self, info: ProgramInfo, arguments: Sequence[Any], writes: Writes | None) -> None:
        self.arrays: dict[str, GlobalArray] = {}
        written = {parameter.name for parameter in info.launch.parameters if parameter.written}
        given = zip(info.proc.params, arguments, strict=True)
        pairs = [(param, array) for param, array in given if isinstance(param, ir.Buffer)]
        for low, high, members in _overlapping(pairs):
            grain = min(buffer.dtype.size_bytes for buffer, _ in members)
            detector = None
            if writes and any(buffer.name in written for buffer, _ in members):
                detector = RaceDetector((high - low) // grain, "global", writes)
            storage = Storage(host.bytes_between(low, high), grain, detector)
            self.arrays |= {b.name: GlobalArray(b, array, storage, low) for b, array in members}
        self._written = [self.arrays[name] for name in written]

    def save(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """A view and a copy of each array that the kernel writes."""
        views = [
            np.lib.stride_tricks.as_strided(
                array.data.view(f"u{array.data.itemsize}")[array.first :],
                array.shape,
                [stride * array.data.itemsize for stride in array.strides],
            )
            for array in self._written
            if 0 not in array.shape
        ]
        return [(view, view.copy()) for view in views]


Members = list[tuple[ir.Buffer, host.HostArray]]


def _overlapping(pairs: Members) -> list[tuple[int, int, Members]]:
    """Ranges of addresses, each with the arrays that lie in it."""
    groups: list[tuple[int, int, Members]] = []
    empty = [(a.address, a.address, [(b, a)]) for b, a in pairs if 0 in a.shape]
    for buffer, array in sorted(pairs, key=lambda pair: span(pair[1])):
        low, high = span(array)
        if low == high:
            continue
        members = [(buffer, array)]
        if groups and low < groups[-1][1]:
            low, end, earlier = groups.pop()
            high, members = max(high, end), earlier + members
        groups.append((low - low % max(b.dtype.size_bytes for b, _ in members), high, members))
    return [*groups, *empty]
