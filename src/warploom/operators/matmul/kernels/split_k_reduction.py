"""A split of K whose parts write float32 slices: how many to try, and the kernel that adds them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from warploom import isa, lang
from warploom.errors import Error
from warploom.ir.dtypes import f32
from warploom.lang import Array, Value
from warploom.library import Gpu
from warploom.library.launching import contiguous_if, has_dependent_launch, step
from warploom.library.plan import Step, Strided, vector_length
from warploom.library.problem import MAX_SIZE
from warploom.library.roofline import LAUNCH_US, memory_us
from warploom.operators.matmul.kernels.products import ImplicitGemm, ProductSizes, output_place
from warploom.tile.epilogue import Epilogue, EpilogueOperands
from warploom.tile.indexing import Box
from warploom.tile.pipeline import wait_and_launch_dependents
from warploom.tile.vectors import load_or_zero, move

_THREADS = 256
_IN_FLIGHT = 4  # slices that a thread loads before it adds any


def block_count(sizes: ProductSizes, rows: int, columns: int, splits: int) -> int:
    """With one block for each tile of each split."""
    blocks = sizes.batches * math.ceil(sizes.m / rows) * math.ceil(sizes.n / columns) * splits
    if max(blocks, sizes.k) > MAX_SIZE:
        raise Error(f"{blocks} tiles of depth {sizes.k} are past the limit of {MAX_SIZE} for each.")
    return blocks


def split_counts(
    sizes: ProductSizes, tile: tuple[int, int, int], gpu: Gpu, blocks_per_sm: Sequence[int]
) -> set[int]:
    """No split, and those that give each SM about these numbers of blocks."""
    rows, columns, depth = tile
    tiles = max(1, sizes.batches * math.ceil(sizes.m / rows) * math.ceil(sizes.n / columns))
    most = sizes.k // max(2 * depth, 64)
    return {1} | {max(1, min(count * gpu.sms // tiles, most)) for count in blocks_per_sm}


def reduction_us(sizes: ProductSizes, splits: int, gpu: Gpu) -> float:
    """What writing the slices and adding them costs."""
    if splits == 1:
        return 0.0
    slices_bytes = splits * sizes.batches * sizes.m * sizes.n * f32.size_bytes
    return 0.7 * LAUNCH_US + memory_us(2 * slices_bytes, gpu, efficiency=1)


def add_slices(
    slices: Strided,
    epilogue: Epilogue,
    out: EpilogueOperands,
    gpu: Gpu,
    conv: ImplicitGemm | None = None,
) -> Step:
    """Adds float32 [slice, batch, m, n] in a fixed order, and applies the epilogue."""
    count, batches, m, n = slices.shape
    columns = n // 2 if epilogue.gated else n
    length = vector_length(slices, -1, columns)
    extents = (batches, m, columns // length)
    spare = gpu.sms * 1024 // math.prod(extents)  # threads for each run of outputs
    ways = next((w for w in (32, 8, 2) if w <= min(spare, count // (_IN_FLIGHT - 1))), 1)
    wide_store = length > 1 and vector_length(out.d) >= length
    return step(
        _AddSlices(epilogue, length, ways, wide_store, has_dependent_launch(gpu)),
        slices=contiguous_if(length > 1, slices),
        blocks=lang.ceil_div(math.prod(extents), _THREADS // ways),
        runs=Box.of(extents),
        out=out._replace(d=contiguous_if(wide_store, out.d)),
        conv=conv,
    )


@dataclass(frozen=True, slots=True)
class _AddSlices:
    """`ways` threads share a run of `length` outputs, each adding every `ways`-th slice."""

    name: ClassVar[str] = "add_slices"

    epilogue: Epilogue
    length: int
    ways: int
    wide_store: bool
    dependent: bool

    def __call__(
        self,
        slices: Array,
        blocks: Value,
        runs: Box,
        out: EpilogueOperands,
        conv: ImplicitGemm | None = None,
    ) -> None:
        length, width, halves = self.length, _THREADS // self.ways, 1 + self.epilogue.gated
        isa.launch(blocks, threads=_THREADS, dependent=self.dependent)
        place, way = isa.thread_index() % width, isa.thread_index() // width
        exists, (batch, i, run) = runs.point(isa.block_index(), width, place)
        wait_and_launch_dependents(self.dependent)

        totals = lang.alloc(f32, halves, length)
        for half in range(halves):
            first = (half * (slices.shape[3] // (2 * length)) + run) * length
            self._add(totals[half], slices[:, batch, i, first : first + length], way, exists)
        if self.ways > 1:
            self._add_ways(totals, way, place)
        with lang.when(exists & (way == 0)):
            start = output_place(conv, batch, i, run * length)
            out.store_run(self.epilogue, start, totals, self.wide_store)

    def _add(self, totals: Array, slices: Array, way: Value, exists: Value) -> None:
        count, length = slices.shape
        for e in lang.loops("unroll", e=length):
            totals[e] = 0
        for turn in lang.loops(turn=lang.ceil_div(count, self.ways * _IN_FLIGHT)):
            held = lang.alloc(f32, _IN_FLIGHT, length)
            for load in lang.loops("unroll", load=_IN_FLIGHT):
                number = (turn * _IN_FLIGHT + load) * self.ways + way
                load_or_zero(held[load], slices[number], exists & (number < count))
            for load, e in lang.loops("unroll", load=_IN_FLIGHT, e=length):
                totals[e] += held[load, e]

    def _add_ways(self, totals: Array, way: Value, place: Value) -> None:
        """The first of the threads that share a run gains the others' totals."""
        halves, length = totals.shape
        shares = lang.alloc(f32, halves, self.ways, _THREADS // self.ways, length, space="shared")
        for half in range(halves):
            move(shares[half, way, place], totals[half])
        isa.sync_threads()
        with lang.when(way == 0):
            for half, other, e in lang.loops("unroll", half=halves, other=self.ways - 1, e=length):
                totals[half, e] += shares[half, other + 1, place, e]
