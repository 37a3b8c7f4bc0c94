"""A tile's sums on the FMA units, in float32, from operands of any types and strides."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from warploom import isa, lang
from warploom.errors import Error
from warploom.ir.dtypes import f32
from warploom.lang import Array, Value
from warploom.library import Gpu
from warploom.library.plan import Strided
from warploom.operators.matmul.kernels.products import Factor, ProductSizes

QUAD = 4  # floats in one shared load, and the padding that spreads a panel's rows over the banks


@dataclass(frozen=True, slots=True)
class ThreadTiling:
    """A block computes `rows` x `columns` outputs, from `stages` panels of `depth` each.

    A thread has `thread_rows` x `thread_columns` sums. `slices` sets of threads share out each
    panel's depth, and `split_k` blocks the panels. Both are added up in a fixed order.
    """

    rows: int = 64
    columns: int = 64
    depth: int = 16
    thread_rows: int = 4
    thread_columns: int = 4
    slices: int = 1
    stages: int = 2
    split_k: int = 1

    @property
    def threads(self) -> int:
        return self.rows * self.columns * self.slices // (self.thread_rows * self.thread_columns)

    @property
    def shared_floats(self) -> int:
        panels = self.stages * (self.panel_floats(self.rows) + self.panel_floats(self.columns))
        return max(panels, self.slices * self.rows * (self.columns + QUAD))

    def panel_floats(self, extent: int) -> int:
        """Room for a panel stored either way round."""
        return extent * self.depth + QUAD * max(extent, self.depth)

    def check(self, gpu: Gpu) -> None:
        most_threads = 256 if self.thread_rows * self.thread_columns > 32 else 512
        if (
            {self.rows, self.columns, self.depth} - {8, 16, 32, 64, 128, 256}
            or {self.thread_rows, self.thread_columns} - {4, 8}
            or self.slices not in (1, 2, 4, 8, 16, 32)
            or self.depth % (QUAD * self.slices)
            or not 32 <= self.threads <= most_threads
            or not 2 <= self.stages <= 8
            or self.split_k < 1
        ):
            raise Error(f"{self} does not divide among the threads of a block.")
        if self.shared_floats * f32.size_bytes > gpu.shared_bytes - 1024:
            raise Error(f"{self} needs more shared memory than the {gpu.name} has.")


def nearer(array: Strided, axis: int, other: int) -> bool:
    """Whether neighbouring threads do better to step along `axis` than along `other`."""
    if 1 in (array.shape[axis], array.shape[other]):
        return array.shape[other] == 1
    return abs(array.strides[axis]) <= abs(array.strides[other])


class FactorReader(Protocol):
    def element(self, factor: Factor, inside: Value, batch: Value, i: Value, k: Value) -> Value:
        """Of row or column `i`, as float32. It is zero unless it is `inside`."""


@dataclass(frozen=True, slots=True)
class BlockTile:
    """One block's work: `panels` panels from `first_panel`, for the outputs from (top, left).

    A gated tile holds some gates in its left half, and their values in its right.
    """

    factors: FactorReader
    sizes: ProductSizes
    batch: Value
    top: Value
    left: Value
    first_panel: Value | int
    panels: Value
    gated: bool = False

    def line(self, factor: Factor, within: Any, extent: int) -> Value:
        """The product's row or column, for one of the tile's `extent`."""
        if factor == "a":
            return self.top + within
        if not self.gated:
            return self.left + within
        half = extent // 2
        return self.left + within % half + within // half * (self.sizes.n // 2)


@dataclass(frozen=True, slots=True)
class Panel:
    """How one factor is staged. Shared memory keeps the order of global memory.

    With a `length`, cp.async brings that many floats of a GEMM's factor at a time. With none,
    plain loads do.
    """

    factor: Factor
    along_k: bool
    length: int = 0


@dataclass(frozen=True, slots=True)
class _Staged:
    """A panel's place in a block's shared memory, and one thread's part in it."""

    panel: Panel
    memory: Array
    start: int
    extent: int
    tiling: ThreadTiling
    count: int  # of the rows or columns that a thread has
    position: Value  # of this thread among those that share the extent

    def offset(self, slot: Any, index: Any, k: Any) -> Any:
        base = self.start + slot * self.tiling.panel_floats(self.extent)
        if self.panel.along_k:
            return base + index * (self.tiling.depth + QUAD) + k
        return base + k * (self.extent + QUAD) + index

    def owned(self, i: Any) -> Any:
        """The thread's row or column number `i`. Neighbouring threads read neighbouring quads."""
        threads = self.extent // self.count
        if self.panel.along_k:
            return i * threads + self.position
        return (i // QUAD * threads + self.position) * QUAD + i % QUAD

    def read(self, slot: Value, k: Value) -> Array:
        """The thread's rows or columns at four depths from `k`, indexed in that order."""
        along_k = self.panel.along_k
        held = lang.alloc(f32, *((self.count, QUAD) if along_k else (QUAD, self.count)))
        for quad in range(self.count):
            if along_k:
                at, registers = self.offset(slot, self.owned(quad), k), held[quad]
            else:
                i = quad // QUAD * QUAD
                at = self.offset(slot, self.owned(i), k + quad % QUAD)
                registers = held[quad % QUAD, i : i + QUAD]
            isa.copy(registers, self.memory[at : at + QUAD])
        return held if along_k else held.T

    def fill(self, tile: BlockTile, slot: Value, panel: Value) -> None:
        t, along_k, length = self.tiling, self.panel.along_k, max(self.panel.length, 1)
        runs_in_row = (t.depth if along_k else self.extent) // length
        runs = t.depth * self.extent // length
        for piece in lang.loops("unroll", piece=lang.ceil_div(runs, t.threads)):
            number = piece * t.threads + isa.thread_index()
            major, minor = number // runs_in_row, number % runs_in_row * length
            index, depth = (major, minor) if along_k else (minor, major)
            with lang.when(number < runs):
                i = lang.let(tile.line(self.panel.factor, index, self.extent))
                k = lang.let(panel * t.depth + depth)
                self._load(tile, self.offset(slot, index, depth), i, k)

    def _load(self, tile: BlockTile, at: Value, i: Value, k: Value) -> None:
        factor, length, sizes = self.panel.factor, self.panel.length, tile.sizes
        if not length:
            inside = (i < (sizes.m if factor == "a" else sizes.n)) & (k < sizes.k)
            self.memory[at] = tile.factors.element(factor, inside, tile.batch, i, k)
            return
        array = getattr(tile.factors, factor)[tile.batch]
        first = i // length * length  # `i` is a multiple already, but the compiler cannot tell
        run = array[i, k : k + length] if self.panel.along_k else array[first : first + length, k]
        isa.cp_async(self.memory[at : at + length], run)


@dataclass(frozen=True, slots=True)
class SimtMainLoop:
    tiling: ThreadTiling
    a: Panel
    b: Panel

    def outputs(
        self, tile: BlockTile, along_rows: bool = True
    ) -> Iterator[tuple[Value, Value, list[Value]]]:
        """A traced loop over this thread's outputs: the row, the column, and the sum or two.

        Sums pass through shared memory, so that neighbouring threads get neighbouring outputs.
        """
        t, halves = self.tiling, 1 + tile.gated
        sums, width = self._multiply(tile), t.columns // halves
        isa.sync_threads()
        for turn in lang.loops(turn=lang.ceil_div(t.rows * width, t.threads)):
            number = turn * t.threads + isa.thread_index()
            i, j = divmod(number, width) if along_rows else (number % t.rows, number // t.rows)
            row, column = lang.let(tile.top + i), lang.let(tile.left + j)
            inside = (row < tile.sizes.m) & (column < tile.sizes.n // halves)
            with lang.when(inside & (number < t.rows * width)):
                totals = []
                for half in range(halves):
                    parts = [sums[part, i, half * width + j] for part in range(t.slices)]
                    totals.append(lang.let(sum(parts[1:], parts[0]), "total"))
                yield row, column, totals

    def _multiply(self, tile: BlockTile) -> Array:
        """Writes a shared [slice, row, column], whose slices add up to the tile's sums."""
        t, thread = self.tiling, isa.thread_index()
        memory = lang.alloc(f32, t.shared_floats, space="shared")
        tall, wide = t.rows // t.thread_rows, t.columns // t.thread_columns
        a = _Staged(self.a, memory, 0, t.rows, t, t.thread_rows, thread // wide % tall)
        after = t.stages * t.panel_floats(t.rows)
        b = _Staged(self.b, memory, after, t.columns, t, t.thread_columns, thread % wide)
        own_slice = thread // (tall * wide)
        own = lang.alloc(f32, a.count, b.count)
        for i, j in lang.loops("unroll", i=a.count, j=b.count):
            own[i, j] = 0

        for slot in self._pipeline(tile, a, b):
            for quad in lang.loops("unroll", quad=t.depth // (QUAD * t.slices)):
                k = (quad * t.slices + own_slice) * QUAD
                left, right = a.read(slot, k), b.read(slot, k)
                for e, i, j in lang.loops("unroll", e=QUAD, i=a.count, j=b.count):
                    own[i, j] = lang.fma(left[i, e], right[j, e], own[i, j])

        sums = lang.alloc(f32, t.slices, t.rows, t.columns + QUAD, space="shared", over=memory)
        for i, j in lang.loops("unroll", i=a.count, j=b.count):
            sums[own_slice, a.owned(i), b.owned(j)] = own[i, j]
        return sums

    def _pipeline(self, tile: BlockTile, *factors: _Staged) -> Iterator[Value]:
        """A traced loop over the slots as they become full. Afterwards all are free to reuse."""
        stages, asynchronous = self.tiling.stages, self.a.length > 0
        ahead = stages - 1
        for turn in lang.loops(turn=tile.panels + ahead):
            if asynchronous:
                isa.cp_async_wait(ahead - 1)
            isa.sync_threads()
            with lang.when(turn < tile.panels):
                filling = lang.let(turn % stages)
                for staged in factors:
                    staged.fill(tile, filling, tile.first_panel + turn)
            if asynchronous:
                isa.cp_async_commit()
            with lang.when(turn >= ahead):
                yield lang.let((turn + 1) % stages, "slot")
        isa.sync_threads()
