"""A tiled product on the FMA units, in float32. The fma and plain families both run it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

from warploom import isa, lang
from warploom.errors import Error
from warploom.ir.dtypes import f32, i32
from warploom.kernels.epilogue import Epilogue
from warploom.kernels.indexing import Box
from warploom.kernels.launching import (
    LAUNCH_US,
    Argument,
    Contiguous,
    launches_early,
    step,
    take_turn,
)
from warploom.kernels.plan import Plan, Strided
from warploom.kernels.products import Product, Traced, product_of, product_sizes, size_arguments
from warploom.kernels.vectors import combine, vector_length
from warploom.lang import Array, Value
from warploom.problems import Conv2d, Gpu, Matmul
from warploom.problems.values import MAX_SIZE

_QUAD = 4  # floats in one shared load, and the padding that spreads a panel's rows over the banks
_CYCLES_PER_US = 1700
_ROUND_TRIP_US = 0.6
_ADDING_THREADS = 128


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


def split_counts(
    problem: Matmul | Conv2d, tiling: Tiling, gpu: Gpu, blocks_per_sm: Sequence[int]
) -> set[int]:
    """No split, and those that give each SM about these numbers of blocks."""
    batches, m, n, k = product_sizes(problem)
    tiles = max(1, batches * math.ceil(m / tiling.rows) * math.ceil(n / tiling.columns))
    most = k // max(2 * tiling.depth, 64)
    return {1} | {max(1, min(count * gpu.sms // tiles, most)) for count in blocks_per_sm}


def tiled_us(problem: Matmul | Conv2d, tiling: Tiling, gpu: Gpu, asynchronous: bool) -> float:
    """The estimate for `tiled_plan`."""
    tiling.check(gpu)
    t, (batches, m, n, k) = tiling, product_sizes(problem)
    blocks = batches * math.ceil(m / t.rows) * math.ceil(n / t.columns) * t.split_k
    if max(blocks, k) > MAX_SIZE:
        raise Error(f"{blocks} tiles of depth {k} are past the limit of {MAX_SIZE} for each.")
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
    partial_bytes = 2 * t.split_k * batches * m * n * f32.size_bytes
    adding = (0.7 * LAUNCH_US + partial_bytes / gpu.bytes_per_us) * (t.split_k > 1)
    return LAUNCH_US + (computing**3 + waiting**3 + streaming**3) ** (1 / 3) + adding


def tiled_plan(
    problem: Matmul | Conv2d,
    tiling: Tiling,
    operands: Mapping[str, Strided],
    gpu: Gpu,
    asynchronous: bool,
    guard: Strided | None = None,
) -> Plan:
    """With `asynchronous`, a float32 GEMM's panels come by cp.async.

    With a `guard`, a vector of i32 flags, the kernel does nothing unless one of them is set.
    """
    product, epilogue, dependent = product_of(problem), Epilogue.of(problem), launches_early(gpu)
    (batches, m, n, _), splits = product_sizes(problem), tiling.split_k
    sizes, inputs, outputs = (
        size_arguments(problem),
        product.inputs(operands),
        product.outputs(operands),
    )
    halves = 2 if epilogue.gated else 1
    if isinstance(problem, Conv2d):
        panels = [_Panel("a", _nearer(operands["x"], 3, 2)), _Panel("b", True)]
        along_rows = _nearer(operands["d"], 3, 2)
    else:
        factors = {"a": operands["a"], "b": operands["b"].permuted(0, 2, 1)}
        panels = [
            _Panel("a", _nearer(factors["a"], 2, 1)),
            _Panel("b", _nearer(factors["b"], 2, 1)),
        ]
        along_rows = _nearer(operands["d"], 2, 1)
        for number, panel in enumerate(panels if asynchronous else ()):
            factor, axis = factors[panel.factor], 2 if panel.along_k else 1
            seam = n // 2 if epilogue.gated and (panel.factor, axis) == ("b", 1) else 0
            length = _QUAD if vector_length(factor, axis, seam) == _QUAD else 1
            panels[number] = _Panel(panel.factor, panel.along_k, length)
            inputs[panel.factor] = Contiguous(factor, axis) if length > 1 else factor

    down = lang.ceil_div(m, tiling.rows)
    across = lang.ceil_div(n // halves, tiling.columns // halves)
    box, walk = Box.of((batches, splits, down, across))
    shape = replace(tiling, split_k=1)  # the number of splits is an argument, not code
    arguments: dict[str, Argument] = {"tiles": batches * splits * down * across, "guard": guard}
    arguments |= sizes | walk | inputs | outputs
    kernel = _Tiles(product, epilogue, shape, *panels, along_rows or splits > 1, box, dependent)
    if splits == 1:
        return Plan((step(kernel, **arguments),))

    assert guard is None, "the kernel that adds the splits has no guard"
    partial = Strided.packed("partial", f32, splits, batches, m, n)
    extents = (batches, m, n // halves)
    box, walk = Box.of(extents)
    blocks = lang.ceil_div(math.prod(extents), _ADDING_THREADS)
    add = _AddSplits(product, epilogue, box, dependent)
    return Plan(
        (
            step(kernel, **arguments, partial=partial),
            step(add, partial=partial, blocks=blocks, **sizes | walk | outputs),
        ),
        {"partial": math.prod(partial.shape) * f32.size_bytes},
    )


def _nearer(array: Strided, axis: int, other: int) -> bool:
    """Whether neighbouring threads do better to step along `axis` than along `other`."""
    if 1 in (array.shape[axis], array.shape[other]):
        return array.shape[other] == 1
    return abs(array.strides[axis]) <= abs(array.strides[other])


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


@dataclass(frozen=True, slots=True)
class _Tiles:
    name: ClassVar[str] = "tiled_product"

    product: Product
    epilogue: Epilogue
    tiling: Tiling
    a: _Panel
    b: _Panel
    along_rows: bool  # neighbouring threads store neighbouring columns
    box: Box
    dependent: bool

    def __call__(self, tiles: Value, guard: Array | None = None, **given: Any) -> None:
        threads = self.tiling.threads
        isa.launch(tiles, threads=threads, persistent=guard is not None, dependent=self.dependent)
        take_turn(self.dependent)
        memory = lang.alloc(f32, self.tiling.shared_floats, space="shared")
        if guard is None:
            self._tile(isa.block_index(), memory, given)
            return
        with lang.when(_any_set(guard, threads)):
            for turn in lang.loops(turn=lang.ceil_div(tiles - isa.block_index(), isa.grid_size())):
                self._tile(turn * isa.grid_size() + isa.block_index(), memory, given)
                isa.sync_threads()

    def _tile(self, tile: Value, memory: Array, given: Traced) -> None:
        t, thread = self.tiling, isa.thread_index()
        _, (batch, split, down, across) = self.box.point(given, tile)
        tall, wide = t.rows // t.thread_rows, t.columns // t.thread_columns
        a = _Staged(self.a, memory, 0, t.rows, t, t.thread_rows, thread // wide % tall)
        after = t.stages * t.panel_floats(t.rows)
        b = _Staged(self.b, memory, after, t.columns, t, t.thread_columns, thread % wide)
        own_slice = thread // (tall * wide)
        sums = lang.alloc(f32, t.thread_rows, t.thread_columns)
        for i, j in lang.loops("unroll", i=t.thread_rows, j=t.thread_columns):
            sums[i, j] = 0

        panels, first = lang.ceil_div(given["k"], t.depth), 0
        if "partial" in given:
            share = lang.let(lang.ceil_div(panels, given["partial"].shape[0]))
            first = lang.let(split * share)
            panels = lang.let(lang.maximum(lang.minimum(share, panels - first), 0))
        ahead = t.stages - 1
        for turn in lang.loops(turn=panels + ahead):
            if self.a.length:
                isa.cp_async_wait(ahead - 1)
            isa.sync_threads()
            with lang.when(turn < panels):
                for staged, number in ((a, down), (b, across)):
                    self._stage(staged, turn % t.stages, given, batch, number, first + turn)
            if self.a.length:
                isa.cp_async_commit()
            with lang.when(turn >= ahead):
                slot = lang.let((turn + 1) % t.stages)
                for quad in lang.loops("unroll", quad=t.depth // (_QUAD * t.slices)):
                    k = (quad * t.slices + own_slice) * _QUAD
                    left, right = a.read(slot, k), b.read(slot, k)
                    for e, i, j in lang.loops("unroll", e=_QUAD, i=a.count, j=b.count):
                        sums[i, j] = lang.fma(left[i, e], right[j, e], sums[i, j])

        # The sums pass through shared memory, to add the slices and to store in whole lines.
        isa.sync_threads()
        for i, j in lang.loops("unroll", i=a.count, j=b.count):
            memory[self._sum_offset(own_slice, a.owned(i), b.owned(j))] = sums[i, j]
        isa.sync_threads()
        self._finish(memory, given, split, batch, down, across)

    def _stage(
        self, staged: _Staged, slot: Value, given: Traced, batch: Value, tile: Value, panel: Value
    ) -> None:
        t, factor, length = self.tiling, staged.panel.factor, staged.panel.length
        run, along_k = max(length, 1), staged.panel.along_k
        line, total = (t.depth if along_k else staged.extent) // run, t.depth * staged.extent // run
        for piece in lang.loops("unroll", piece=lang.ceil_div(total, t.threads)):
            number = piece * t.threads + isa.thread_index()
            index, depth = (number // line, number % line * run)[:: 1 if along_k else -1]
            with lang.when(number < total):
                at, k = staged.offset(slot, index, depth), lang.let(panel * t.depth + depth)
                i = lang.let(
                    tile * t.rows + index if factor == "a" else self._column(given, tile, index)
                )
                if length:
                    array = given[factor]
                    source = (
                        array[batch, i, k : k + run] if along_k else array[batch, i : i + run, k]
                    )
                    isa.cp_async(staged.memory[at : at + run], source)
                else:
                    inside = (i < given["m" if factor == "a" else "n"]) & (k < given["k"])
                    staged.memory[at] = getattr(self.product, factor)(given, inside, batch, i, k)

    def _column(self, given: Traced, across: Value, j: Value) -> Value:
        """A gated tile holds some gates in its left half, and their values in its right."""
        if not self.epilogue.gated:
            return across * self.tiling.columns + j
        half = self.tiling.columns // 2
        return across * half + j % half + j // half * (given["n"] // 2)

    def _sum_offset(self, part: Any, i: Any, j: Any) -> Any:
        return (part * self.tiling.rows + i) * (self.tiling.columns + _QUAD) + j

    def _finish(
        self, memory: Array, given: Traced, split: Value, batch: Value, down: Value, across: Value
    ) -> None:
        t, halves = self.tiling, 2 if self.epilogue.gated else 1
        width = t.columns // halves
        for turn in lang.loops(turn=lang.ceil_div(t.rows * width, t.threads)):
            number = turn * t.threads + isa.thread_index()
            i, j = number // width, number % width
            if not self.along_rows:
                i, j = number % t.rows, number // t.rows
            row, column = lang.let(down * t.rows + i), lang.let(across * width + j)
            inside = (row < given["m"]) & (column < given["n"] // halves)
            with lang.when(inside & (number < t.rows * width)):
                sums = []
                for half in range(halves):
                    at = [self._sum_offset(part, i, half * width + j) for part in range(t.slices)]
                    sums.append(lang.let(sum((memory[x] for x in at[1:]), memory[at[0]]), "total"))
                if "partial" not in given:
                    self.product.store(given, self.epilogue, (batch, row, column), sums)
                for half, total in enumerate(sums if "partial" in given else ()):
                    given["partial"][split, batch, row, half * (given["n"] // 2) + column] = total


@dataclass(frozen=True, slots=True)
class _AddSplits:
    """Each thread adds the partial sums of one output, in order, and finishes it."""

    name: ClassVar[str] = "add_splits"

    product: Product
    epilogue: Epilogue
    box: Box
    dependent: bool

    def __call__(self, partial: Array, blocks: Value, **given: Any) -> None:
        isa.launch(blocks, threads=_ADDING_THREADS, dependent=self.dependent)
        take_turn(self.dependent)
        exists, at = self.box.point(given, isa.block_index(), _ADDING_THREADS, isa.thread_index())
        (batch, i, j), halves = at, range(2 if self.epilogue.gated else 1)
        with lang.when(exists):
            sums = lang.alloc(f32, len(halves))
            for half in halves:
                sums[half] = 0
                for split in lang.loops(split=partial.shape[0]):
                    sums[half] += partial[split, batch, i, half * (given["n"] // 2) + j]
            self.product.store(given, self.epilogue, at, [sums[half] for half in halves])


def _any_set(flags: Array, threads: int) -> Value:
    seen = lang.alloc(i32)
    seen[()] = 0
    for turn in lang.loops(turn=lang.ceil_div(flags.shape[0], threads)):
        i = turn * threads + isa.thread_index()
        seen[()] |= lang.select(i < flags.shape[0], flags[i], 0)
    return combine(seen[()], lambda x, y: x | y, threads, threads) != 0
