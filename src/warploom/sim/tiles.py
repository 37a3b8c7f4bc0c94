"""An instruction's operands where they live, for all the threads or warps that issue it at once."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from warploom import ir
from warploom.ir.dtypes import i64
from warploom.isa.encoding import layout_of
from warploom.sim.accesses import TimedAccess
from warploom.sim.lanes import Lanes
from warploom.sim.machine import Block
from warploom.sim.memory import GlobalArray, MemoryArray, SharedArray
from warploom.sim.program_info import CellTable, check_bounds, frozen, remember
from warploom.sim.registers import BUSY, Box, RegisterArray
from warploom.sim.reports import ProgramSite, element, fault, party


class Issue:
    """One execution of a call, by `count` units of `unit` threads.

    `stamp` gives an access, before it is checked, the time at which the instruction completes.
    """

    def __init__(self, site: ProgramSite, block: Block, lanes: Lanes, unit: int) -> None:
        self.site, self.block, self.lanes, self.unit = site, block, lanes, unit
        self.leaders = lanes.threads[::unit]
        self.count = len(self.leaders)
        self.stamp: Callable[[TimedAccess, MemoryArray, bool], None] | None = None
        self.releases: list[Callable[[], None]] = []

    def access(self, array: MemoryArray, size: int, chosen: Any, writing: bool) -> TimedAccess:
        """The record of an access to `size` cells by each issuing thread, warp or warpgroup.

        A read belongs to the unit as a whole. A write is divided among its threads.
        """
        lanes, spread = self.lanes, writing and self.unit > 1
        threads: Any = lanes.first
        if self.count > 1 or spread:
            threads = lanes.memo.get(key := ("cells", self.unit, size, spread))
            if threads is None:
                within = np.arange(size) * min(self.unit, lanes.count) // size * spread
                threads = lanes.keep(key, (self.leaders[:, None] + within).ravel())
            threads = threads if chosen is None else threads[chosen]
        access = TimedAccess(self.site, self.block, lanes, threads, 1 if spread else self.unit)
        if self.stamp:
            self.stamp(access, array, writing)
        return access


class CallOperand:
    """What is fixed about one view of one call."""

    def __init__(self, port: ir.Port, view: ir.View) -> None:
        self.port, self.view, self.name = port, view, view.buffer.name
        self.shape = None if port.shape is None else view.extents
        self.known: dict[Any, Any] = {}

    def indices(self, origin: Sequence[Any], key: Sequence[Any]) -> list[Any]:
        """The buffer's indices. `key` is the issuers' numbers, then indices within the view."""
        result = [start[key[0]] if start.__class__ is np.ndarray else start for start in origin]
        for dim, index in zip(self.view.dims, key[1:], strict=True):
            result[dim] = result[dim] + index
        return result

    def bounded(self, issue: Issue, origin: Sequence[Any], table: CellTable) -> tuple[Any, ...]:
        """The indices of the whole view, which must lie inside its buffer."""
        key = _every(issue.count, *self.view.extents)
        indices = self.indices(origin, key)
        threads = issue.leaders[key[0]]
        check_bounds(issue.site, issue.block, threads, self.name, indices, table.shape)
        return tuple(np.broadcast_arrays(*indices, *key))[: len(indices)]


@functools.lru_cache(maxsize=1024)
def _every(*shape: int) -> tuple[np.ndarray, ...]:
    return tuple(np.indices(shape, sparse=True))


class MemoryTile:
    """`cells` has the shape (issuers, *shape). Where `inside` is false, it reads zero."""

    shape: tuple[int, ...]

    def __init__(
        self, issue: Issue, operand: CallOperand, origin: Sequence[Any], array: MemoryArray
    ) -> None:
        self.issue, self.operand, self.origin, self.array = issue, operand, origin, array

    def whole(self) -> tuple[np.ndarray, Any]:
        """The cells, and which are inside, or None if all are."""
        raise NotImplementedError

    def some(self, key: Sequence[Any], mask: Any) -> tuple[np.ndarray, Any]:
        raise NotImplementedError

    def _fetch(self, cells: np.ndarray, inside: Any) -> np.ndarray:
        array, chosen, flat = self.array, None, cells.ravel()
        if inside is None:
            values = array.data.take(cells)
        else:
            chosen = np.broadcast_to(inside, cells.shape).ravel()
            flat, values = flat[chosen], np.zeros(cells.size, array.data.dtype)
            values[chosen] = array.data.take(flat)
        if len(flat):
            self._touch()
            if array.detector is not None:
                size = cells.size // self.issue.count
                array.note_read(self.issue.access(array, size, chosen, False), flat)
        return values.reshape(cells.shape)

    def _touch(self) -> None:
        issue, buffer = self.issue, self.array.buffer
        if buffer.space == "global" and issue.block.early & issue.lanes.bits:
            issue.block.check_not_early(issue.site, issue.lanes, buffer)

    def read(self, mask: np.ndarray | None = None) -> np.ndarray:
        if mask is not None:
            return self.gather(_every(self.issue.count, *self.shape), mask)
        return self._fetch(*self.whole())

    def gather(self, indices: Sequence[Any], mask: Any) -> np.ndarray:
        return self._fetch(*self.some(indices, mask))

    def write(self, values: np.ndarray, mask: np.ndarray | None) -> None:
        key = _every(self.issue.count, *self.shape)
        cells, inside = self.whole() if mask is None else self.some(key, mask)
        array, size = self.array, cells.size // self.issue.count
        chosen = None if inside is None else np.broadcast_to(inside, cells.shape).ravel()
        cells, values = cells.ravel(), values.ravel()
        if chosen is not None:
            cells, values = cells[chosen], values[chosen]
        if len(cells):
            self._touch()
            if array.detector is not None:
                array.note_write(self.issue.access(array, size, chosen, True), cells, values)
            array.data[cells] = values

    def _checked(self, key: Sequence[Any], mask: Any) -> list[Any]:
        """The buffer's indices, which are in bounds where `mask` holds, and 0 elsewhere."""
        issue, operand = self.issue, self.operand
        indices = [np.where(mask, index, 0) for index in operand.indices(self.origin, key)]
        if np.count_nonzero(mask):
            threads = issue.leaders[key[0]]
            check_bounds(issue.site, issue.block, threads, operand.name, indices, self.array.shape)
        return indices


class SharedTile(MemoryTile):
    array: SharedArray

    def __init__(
        self, issue: Issue, operand: CallOperand, origin: Sequence[Any], array: MemoryArray
    ) -> None:
        super().__init__(issue, operand, origin, array)
        self.shape = operand.view.extents if operand.shape is None else operand.shape

    def whole(self) -> tuple[np.ndarray, Any]:
        operand, table = self.operand, self.array.table
        cells = operand.known.get(key := (self.issue.count, *frozen(self.origin)))
        if cells is None:
            cells = table.cells[operand.bounded(self.issue, self.origin, table)]
            cells = np.broadcast_to(cells, (self.issue.count, *self.shape))
            cells = remember(operand.known, key, np.ascontiguousarray(cells))
        return cells, None

    def some(self, key: Sequence[Any], mask: Any) -> tuple[np.ndarray, Any]:
        cells = self.array.table.cells[tuple(self._checked(key, mask))]
        return np.broadcast_arrays(cells, mask, *key)[0], mask


class GlobalTile(MemoryTile):
    array: GlobalArray

    def __init__(
        self, issue: Issue, operand: CallOperand, origin: Sequence[Any], array: MemoryArray
    ) -> None:
        super().__init__(issue, operand, origin, array)
        whole = tuple(array.shape[dim] for dim in operand.view.dims)
        self.shape = whole if operand.shape is None else operand.shape

    def whole(self) -> tuple[np.ndarray, Any]:
        array, count, dims = self.array, self.issue.count, self.operand.view.dims
        lengths = dict(zip(dims, self.shape, strict=True))
        for dim, start in enumerate(self.origin):
            outside = (start < 0) | (start > array.shape[dim] - lengths.get(dim, 1))
            if outside is not False and np.count_nonzero(outside):
                return self.some(_every(count, *self.shape), True)
        box = array.boxes.get((dims, self.shape))
        if box is None:
            steps = [array.strides[dim] for dim in dims]
            box = np.asarray(sum(map(np.multiply, _every(1, *self.shape), [0, *steps])))
            array.boxes[dims, self.shape] = box
        first = array.cells(self.origin)
        self._check_alignment(first, True)
        return np.broadcast_to(first, count).reshape(-1, *[1] * len(dims)) + box, None

    def some(self, key: Sequence[Any], mask: Any) -> tuple[np.ndarray, Any]:
        if self.operand.port.clips:
            indices = self.operand.indices(self.origin, key)
            for index, extent in zip(indices, self.array.shape, strict=True):
                mask = mask & ((index >= 0) & (index < extent))
        else:
            indices = self._checked(key, mask)
        cells, mask = np.broadcast_arrays(self.array.cells(indices), mask, *key)[:2]
        used = mask.reshape(self.issue.count, -1).any(axis=1)
        # A tensor map has its own, aligned, stride for an outer axis of size 1.
        axes = zip(self.origin, self.array.shape, self.array.strides, strict=True)
        origin = [0 if size == 1 != stride else start for start, size, stride in axes]
        self._check_alignment(self.array.cells(origin), used)
        return cells, mask

    def _check_alignment(self, first: Any, used: Any) -> None:
        array, issue, wanted = self.array, self.issue, self.operand.port.alignment_bytes
        size = array.data.itemsize
        if wanted <= size or not issue.block.checks:
            return
        excess = (array.misalignment_bytes + (first - array.first) * size) % wanted * used
        if np.count_nonzero(excess):
            which = int(np.flatnonzero(excess)[0])
            origin = [np.broadcast_to(start, issue.count)[which] for start in self.origin]
            raise fault(
                f"misaligned access: {element(self.operand.name, origin)} lies "
                f"{np.ravel(excess)[which]} bytes past a multiple of {wanted}, where "
                f"{issue.site.what} must start.",
                party(issue.site, issue.block, f"thread {issue.leaders[which]}"),
            )

    def write(self, values: np.ndarray, mask: np.ndarray | None) -> None:
        if self.operand.port.clips and self.issue.block.checks:
            self._check_clipped_store()
        super().write(values, mask)

    def _check_clipped_store(self) -> None:
        issue, buffer, shape = self.issue, self.array.buffer, self.array.shape
        dims = [d for d in self.operand.view.dims if buffer.element_strides[d] == ir.Const(1, i64)]
        inner = max(dims, key=lambda dim: (buffer.shape[dim] != ir.Const(1), dim), default=None)
        if inner is not None and (row_bytes := shape[inner] * buffer.dtype.size_bytes) % 16:
            raise fault(
                f"out of bounds: the rows of `{buffer.name}` are {row_bytes} bytes long, and a TMA "
                f"store clips in whole 16 bytes, so it may overwrite the {-row_bytes % 16} bytes "
                "after each row.",
                party(issue.site, issue.block, issue.lanes),
                advice="Store such an array with plain stores.",
            )
        if any(np.min(start) < 0 for start in self.origin):
            message = "out of bounds: a TMA store cannot start at a negative index."
            raise fault(message, party(issue.site, issue.block, issue.lanes))


class RegisterTile:
    def __init__(
        self, issue: Issue, operand: CallOperand, origin: Sequence[Any], registers: RegisterArray
    ) -> None:
        self.issue, self.registers, self.shape = issue, registers, operand.view.extents
        found = operand.known.get(key := (issue.lanes, *frozen(origin)))
        if found is None:
            found = remember(operand.known, key, self._places(operand, origin))
        self._copies, self._box = found
        self._data, self._checked = registers.data.reshape(-1), False
        registers.file.flush()

    def _places(self, operand: CallOperand, origin: Sequence[Any]) -> tuple[list[np.ndarray], Box]:
        """Each element's place in the file, for each replica; and a box of them all."""
        issue, table = self.issue, self.registers.table
        indices, layout = operand.bounded(issue, origin, table), layout_of(table.buffer)
        shape = (issue.count, *self.shape)
        leaders = issue.leaders.reshape(-1, *[1] * len(self.shape))
        slots, owners = np.broadcast_to(table.cells[indices], shape), [leaders]
        if table.buffer.space == "fragment":
            first = leaders - leaders % layout.span("thread") + layout.position(indices, "thread")
            copies = ir.Layout([layout.replicas]).positions("thread")
            every = [first + offset for offset in copies]
            owners = [t for t in every if (t // issue.unit == leaders // issue.unit).all()]
            if not owners:
                raise fault(
                    f"out of bounds: other threads hold this slice of `{operand.name}`, from "
                    f"{element(operand.name, [index.flat[0] for index in indices])}.",
                    party(issue.site, issue.block, issue.lanes),
                )
        width = self.registers.data.shape[1]
        places = [np.ascontiguousarray(threads * width + slots) for threads in owners]
        threads, used = np.divmod(np.flatnonzero(np.bincount(np.ravel(places))), width)
        rows, columns = slice(threads[0], threads[-1] + 1), slice(used.min(), used.max() + 1)
        dense = math.prod(part.stop - part.start for part in (rows, columns)) == len(used)
        return places, (rows, columns) if dense else (threads, used)

    def _check(self, box: Box, reading: bool) -> None:
        issue, registers = self.issue, self.registers
        if issue.site.completion != "wgmma_group":
            registers.check(issue.site, issue.lanes, box, reading)
        elif not self._checked:
            self._checked = True
            registers.check_wgmma(issue.site, issue.lanes, self._box, reading)
            hold = issue.site, issue.lanes, registers, self._box
            registers.mark(self._box, BUSY)
            registers.file.holds.append(hold)
            issue.releases.append(functools.partial(registers.file.release, hold))

    def _part(self, places: np.ndarray) -> Box:
        return np.divmod(places, self.registers.data.shape[1])

    def read(self, mask: np.ndarray | None = None) -> np.ndarray:
        places = self._copies[0]
        self._check(self._box if mask is None else self._part(places[mask]), reading=True)
        return self._data.take(places)

    def gather(self, indices: Sequence[Any], mask: Any) -> np.ndarray:
        key = (indices[0], *(np.where(mask, index, 0) for index in indices[1:]))
        places, mask = np.broadcast_arrays(self._copies[0][key], mask)
        self._check(self._part(places[mask]), reading=True)
        return self._data.take(places)

    def write(self, values: np.ndarray, mask: np.ndarray | None) -> None:
        if mask is None:
            self._check(self._box, reading=False)
        for places in self._copies:
            if mask is not None:
                self._check(self._part(places[mask]), reading=False)
                self._data[places[mask]] = values[mask]
            else:
                self._data[places] = values
