"""Adds up the slices of a split K in a fixed order, and applies the epilogue."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from warploom import isa, lang
from warploom.ir.dtypes import f32
from warploom.lang import Array, Value
from warploom.library import Gpu
from warploom.library.epilogue import Epilogue
from warploom.library.indexing import Box
from warploom.library.launching import Argument, contiguous_if, launches_early, step, take_turn
from warploom.library.plan import Scalar, Step, Strided
from warploom.library.vectors import load_or_zero, move, vector_length
from warploom.operators.matmul.kernels.products import MatmulProduct, Product

_THREADS = 256
_IN_FLIGHT = 4  # slices that a thread loads before it adds any


def finish(
    partials: Strided,
    epilogue: Epilogue,
    operands: Mapping[str, Strided],
    alpha: Scalar | None,
    beta: Scalar | None,
    gpu: Gpu,
) -> Step:
    """For a GEMM. `partials` is float32 [slice, batch, m, n]. A scalar that is None is 1.

    `operands` has d, and may have c, z, a bias of [batch, n], and scales as a Matmul has them.
    """
    terms = {**operands, "alpha": alpha, "beta": beta}
    return add_slices(partials, MatmulProduct(False), epilogue, operands["d"], terms, gpu)


def add_slices(
    partials: Strided,
    product: Product,
    epilogue: Epilogue,
    d: Strided,
    terms: Mapping[str, Argument],
    gpu: Gpu,
) -> Step:
    """`terms` are all else that the product needs to finish a sum."""
    slices, batches, m, n = partials.shape
    columns = n // 2 if epilogue.gated else n
    length = vector_length(partials, -1, columns)
    extents = (batches, m, columns // length)
    spare = gpu.sms * 1024 // math.prod(extents)  # threads for each run of outputs
    ways = next((w for w in (32, 8, 2) if w <= min(spare, slices // (_IN_FLIGHT - 1))), 1)
    wide_store = length > 1 and vector_length(d) >= length
    box, walk = Box.of(extents)
    return step(
        _AddSlices(product, epilogue, length, ways, wide_store, box, launches_early(gpu)),
        partials=contiguous_if(length > 1, partials),
        blocks=lang.ceil_div(math.prod(extents), _THREADS // ways),
        **{**walk, **terms, "d": contiguous_if(wide_store, d)},
    )


@dataclass(frozen=True, slots=True)
class _AddSlices:
    """`ways` threads share a run of `length` outputs, each adding every `ways`-th slice."""

    name: ClassVar[str] = "add_slices"

    product: Product
    epilogue: Epilogue
    length: int
    ways: int
    wide_store: bool
    box: Box
    dependent: bool

    def __call__(self, partials: Array, blocks: Value, **given: Any) -> None:
        length, width, halves = self.length, _THREADS // self.ways, range(1 + self.epilogue.gated)
        isa.launch(blocks, threads=_THREADS, dependent=self.dependent)
        place, way = isa.thread_index() % width, isa.thread_index() // width
        exists, (batch, i, run) = self.box.point(given, isa.block_index(), width, place)
        take_turn(self.dependent)

        totals = lang.alloc(f32, len(halves), length)
        for half in halves:
            first = (half * (partials.shape[3] // (2 * length)) + run) * length
            self._add(totals[half], partials[:, batch, i, first : first + length], way, exists)
        if self.ways > 1:
            shares = lang.alloc(f32, len(halves), self.ways, width, length, space="shared")
            for half in halves:
                move(shares[half, way, place], totals[half])
            isa.sync_threads()
            with lang.when(way == 0):
                for half, other, e in lang.loops(
                    "unroll", half=len(halves), other=self.ways - 1, e=length
                ):
                    totals[half, e] += shares[half, other + 1, place, e]

        with lang.when(exists & (way == 0)):
            d, results = given["d"], lang.alloc(given["d"].dtype, length)
            *row, first = self.product.place(given, batch, i, run * length)
            for e in lang.loops("unroll", e=length):
                sums = [totals[half, e] for half in halves]
                results[e] = self.product.finish(given, self.epilogue, (*row, first + e), sums)
            if self.wide_store:
                move(d[*row, first : first + length], results)
            else:
                for e in lang.loops("unroll", e=length):
                    d[*row, first + e] = results[e]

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
