"""A tile's sums on the FMA units, in float32. The fma and plain families both run this."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

from warploom import isa, lang
from warploom.errors import Error
from warploom.ir.dtypes import f32
from warploom.lang import Array, Value
from warploom.library import Gpu
from warploom.library.epilogue import Epilogue
from warploom.library.launching import LAUNCH_US, contiguous_if
from warploom.library.plan import Plan, Strided
from warploom.library.vectors import vector_length
from warploom.operators.conv.problem import Conv2d
from warploom.operators.matmul.kernels.products import product_of, product_sizes
from warploom.operators.matmul.kernels.tiles import Tile, adding_us, block_count, nearer, tiles_plan
from warploom.operators.matmul.problem import Matmul

_QUAD = 4  # floats in one shared load, and the padding that spreads a panel's rows over the banks
_CYCLES_PER_US = 1700
_ROUND_TRIP_US = 0.6


@dataclass(frozen=True, slots=True)
class Tiling:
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
        return max(panels, self.slices * self.rows * (self.columns + _QUAD))

    def panel_floats(self, extent: int) -> int:
        """Room for a panel stored either way round."""
        return extent * self.depth + _QUAD * max(extent, self.depth)

    def check(self, gpu: Gpu) -> None:
        sides = (self.rows, self.columns, self.depth)
        if (
            any(side not in (8, 16, 32, 64, 128, 256) for side in sides)
            or {self.thread_rows, self.thread_columns} - {4, 8}
            or self.slices not in (1, 2, 4, 8, 16, 32)
            or self.depth % (_QUAD * self.slices)
            or not 32
            <= self.threads
            <= (256 if self.thread_rows * self.thread_columns > 32 else 512)
            or not 2 <= self.stages <= 8
            or self.split_k < 1
        ):
            raise Error(f"{self} does not divide among the threads of a block.")
        if self.shared_floats * f32.size_bytes > gpu.shared_bytes - 1024:
            raise Error(f"{self} needs more shared memory than the {gpu.name} has.")


def tiled_us(problem: Matmul | Conv2d, tiling: Tiling, gpu: Gpu, asynchronous: bool) -> float:
    """The estimate for `tiled_plan`."""
    tiling.check(gpu)
    t, k = tiling, product_sizes(problem)[3]
    blocks = block_count(problem, t, t.split_k)
    panels, warps = math.ceil(k / (t.depth * t.split_k)), t.threads // 32
    sums, per_sm = t.thread_rows * t.thread_columns, math.ceil(blocks / gpu.sms)
    registers = t.threads * (2 * sums + 48)
    resident = max(1, min(gpu.shared_bytes // (4 * t.shared_floats), 65536 // registers, per_sm))

    staged = (t.rows + t.columns) * t.depth
    per_element = 3 if asynchronous else 40 if isinstance(problem, Conv2d) else 14
    loads = (t.thread_rows + t.thread_columns) / _QUAD
    issued = (
        t.depth / t.slices * max(sums + loads, 8 * loads) + staged * per_element / t.threads + 20
    )
    finishing = (
        t.rows * t.columns / t.threads * (30 + 2 * t.slices + Epilogue.of(problem).instructions)
    )
    # An SM issues from four warps a cycle, and takes about eight to keep that up.
    rate = min(warps * resident / 2, 3.4) / (2 if gpu.capability == (8, 0) else 1)
    computing = per_sm * warps * (panels * issued + finishing) / (rate * _CYCLES_PER_US)
    ahead = t.stages - 1 if asynchronous else 1
    waiting = math.ceil(per_sm / resident) * math.ceil(panels / ahead) * _ROUND_TRIP_US
    streaming = max(
        problem.bytes_moved / (0.95 * gpu.bytes_per_us),
        per_sm * panels * staged * f32.size_bytes / (28 * _CYCLES_PER_US),  # from L2 to one SM
    )
    adding = adding_us(problem, t.split_k, gpu)
    return LAUNCH_US + (computing**3 + waiting**3 + streaming**3) ** (1 / 3) + adding


def tiled_plan(
    problem: Matmul | Conv2d,
    tiling: Tiling,
    operands: Mapping[str, Strided],
    gpu: Gpu,
    asynchronous: bool,
    guard: Strided | None = None,
) -> Plan:
    """With `asynchronous`, a float32 GEMM's panels come by cp.async."""
    inputs = product_of(problem).inputs(operands)
    if isinstance(problem, Conv2d):
        a, b = _Panel("a", nearer(operands["x"], 3, 2)), _Panel("b", along_k=True)
    else:

        def panel(name: Literal["a", "b"], factor: Strided, seam: int) -> _Panel:
            along_k = nearer(factor, 2, 1)
            if not asynchronous:
                return _Panel(name, along_k)
            axis = 2 if along_k else 1
            wide = vector_length(factor, axis, 0 if along_k else seam) == _QUAD
            inputs[name] = contiguous_if(wide, factor, axis)
            return _Panel(name, along_k, _QUAD if wide else 1)

        a = panel("a", operands["a"], 0)
        b = panel("b", operands["b"].permuted(0, 2, 1), problem.n - problem.out_columns)
    engine = _Engine(replace(tiling, split_k=1), a, b)  # the splits are an argument, not code
    return tiles_plan(problem, engine, tiling.split_k, inputs, operands, gpu, guard)


@dataclass(frozen=True, slots=True)
class _Panel:
    """How one factor is staged. Shared memory keeps the order of global memory.

    With a `length`, cp.async brings that many floats at a time; with none, plain loads do.
    """

    factor: Literal["a", "b"]
    along_k: bool
    length: int = 0


@dataclass(frozen=True, slots=True)
class _Staged:
    """A panel's place in a block's shared memory, and one thread's part in it."""

    panel: _Panel
    memory: Array
    start: int
    extent: int
    tiling: Tiling
    count: int  # of the rows or columns that a thread has
    position: Value  # of this thread among those that share the extent

    def offset(self, slot: Any, index: Any, k: Any) -> Any:
        base = self.start + slot * self.tiling.panel_floats(self.extent)
        if self.panel.along_k:
            return base + index * (self.tiling.depth + _QUAD) + k
        return base + k * (self.extent + _QUAD) + index

    def owned(self, i: Any) -> Any:
        """The thread's row or column number `i`. Neighbouring threads read neighbouring quads."""
        threads = self.extent // self.count
        if self.panel.along_k:
            return i * threads + self.position
        return (i // _QUAD * threads + self.position) * _QUAD + i % _QUAD

    def read(self, slot: Value, k: Value) -> Array:
        """The thread's rows or columns at four depths from `k`, indexed in that order."""
        along_k = self.panel.along_k
        held = lang.alloc(f32, *((self.count, _QUAD) if along_k else (_QUAD, self.count)))
        for quad in range(self.count):
            if along_k:
                at, registers = self.offset(slot, self.owned(quad), k), held[quad]
            else:
                i = quad // _QUAD * _QUAD
                at = self.offset(slot, self.owned(i), k + quad % _QUAD)
                registers = held[quad % _QUAD, i : i + _QUAD]
            isa.copy(registers, self.memory[at : at + _QUAD])
        return held if along_k else held.T

    def fill(self, tile: Tile, slot: Value, panel: Value) -> None:
        t, factor, along_k = self.tiling, self.panel.factor, self.panel.along_k
        length = max(self.panel.length, 1)
        line, total = (
            (t.depth if along_k else self.extent) // length,
            t.depth * self.extent // length,
        )
        for piece in lang.loops("unroll", piece=lang.ceil_div(total, t.threads)):
            number = piece * t.threads + isa.thread_index()
            index, depth = (number // line, number % line * length)[:: 1 if along_k else -1]
            with lang.when(number < total):
                at = self.offset(slot, index, depth)
                i, k = (
                    lang.let(tile.index(factor, index), "i"),
                    lang.let(panel * t.depth + depth, "k"),
                )
                if self.panel.length:
                    run = tile.run(factor, i, k, length, along_k)
                    isa.cp_async(self.memory[at : at + length], run)
                else:
                    inside = tile.inside(factor, i, k)
                    self.memory[at] = tile.product.element(
                        tile.given, factor, inside, tile.batch, i, k
                    )


@dataclass(frozen=True, slots=True)
class _Engine:
    name: ClassVar[str] = "fma_tiles"

    shape: Tiling
    a: _Panel
    b: _Panel

    def __call__(self, tile: Tile) -> Array:
        t, thread = self.shape, isa.thread_index()
        memory = lang.alloc(f32, t.shared_floats, space="shared")
        tall, wide = t.rows // t.thread_rows, t.columns // t.thread_columns
        a = _Staged(self.a, memory, 0, t.rows, t, t.thread_rows, thread // wide % tall)
        after = t.stages * t.panel_floats(t.rows)
        b = _Staged(self.b, memory, after, t.columns, t, t.thread_columns, thread % wide)
        own_slice = thread // (tall * wide)
        own = lang.alloc(f32, a.count, b.count)
        for i, j in lang.loops("unroll", i=a.count, j=b.count):
            own[i, j] = 0

        def fill(slot: Value, panel: Value) -> None:
            a.fill(tile, slot, panel)
            b.fill(tile, slot, panel)

        def use(slot: Value, panel: Value) -> None:
            for quad in lang.loops("unroll", quad=t.depth // (_QUAD * t.slices)):
                k = (quad * t.slices + own_slice) * _QUAD
                left, right = a.read(slot, k), b.read(slot, k)
                for e, i, j in lang.loops("unroll", e=_QUAD, i=a.count, j=b.count):
                    own[i, j] = lang.fma(left[i, e], right[j, e], own[i, j])

        tile.pipeline(t.stages, fill, use, asynchronous=self.a.length > 0)
        sums = lang.alloc(f32, t.slices, t.rows, t.columns + _QUAD, space="shared", over=memory)
        for i, j in lang.loops("unroll", i=a.count, j=b.count):
            sums[own_slice, a.owned(i), b.owned(j)] = own[i, j]
        return sums
