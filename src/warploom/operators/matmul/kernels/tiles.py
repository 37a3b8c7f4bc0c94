"""What the kernels with one block to a tile share: the walk over tiles, split-K and the stores.

An `Engine` computes one tile's sums on the FMA units, and leaves them in the block's shared
memory. From there they are finished and stored in whole lines, whatever the output's strides.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from warploom import isa, lang
from warploom.errors import Error
from warploom.ir.dtypes import f32, i32
from warploom.lang import Array, Value
from warploom.library import Gpu
from warploom.library.epilogue import Epilogue
from warploom.library.indexing import Box
from warploom.library.launching import LAUNCH_US, Argument, launches_early, step, take_turn
from warploom.library.plan import Plan, Strided
from warploom.library.problem import MAX_SIZE
from warploom.library.vectors import combine
from warploom.operators.conv.problem import Conv2d
from warploom.operators.matmul.kernels.products import (
    Product,
    Traced,
    product_of,
    product_sizes,
    size_arguments,
)
from warploom.operators.matmul.kernels.sums import add_slices
from warploom.operators.matmul.problem import Matmul


class Shape(Protocol):
    """A block of `threads` computes `rows` x `columns` outputs, a panel of `depth` at a time."""

    @property
    def rows(self) -> int: ...
    @property
    def columns(self) -> int: ...
    @property
    def depth(self) -> int: ...
    @property
    def threads(self) -> int: ...


@dataclass(frozen=True, slots=True)
class Tile:
    """One block's work, as traced values: `count` panels from `first`."""

    given: Traced
    product: Product
    shape: Shape
    gated: bool
    batch: Value
    down: Value
    across: Value
    first: Value | int
    count: Value

    def index(self, factor: str, within: Any) -> Value:
        """The product's row for one of the tile's, in factor "a", or its column, in "b".

        A gated tile holds some gates in its left half, and their values in its right.
        """
        if factor == "a":
            return self.down * self.shape.rows + within
        if not self.gated:
            return self.across * self.shape.columns + within
        half = self.shape.columns // 2
        return self.across * half + within % half + within // half * (self.given["n"] // 2)

    def inside(self, factor: str, index: Value, k: Value) -> Value:
        return (index < self.given["m" if factor == "a" else "n"]) & (k < self.given["k"])

    def run(self, factor: str, index: Value, k: Value, length: int, along_k: bool) -> Array:
        """An aligned run of a GEMM's factor, which may pass its edge."""
        array = self.given[factor][self.batch]
        if along_k:
            return array[index, k : k + length]
        first = index // length * length  # which it is already, but the compiler cannot tell
        return array[first : first + length, k]

    def pipeline(
        self,
        stages: int,
        fill: Callable[[Value, Value], None],
        use: Callable[[Value, Value], None],
        asynchronous: bool = True,
    ) -> None:
        """Calls `fill(slot, panel)` for each panel, `stages - 1` turns ahead of `use(slot, panel)`.

        An `asynchronous` fill is made of cp.async. At the end the slots are free to reuse.
        """
        ahead = stages - 1
        for turn in lang.loops(turn=self.count + ahead):
            if asynchronous:
                isa.cp_async_wait(ahead - 1)
            isa.sync_threads()
            with lang.when(turn < self.count):
                fill(lang.let(turn % stages, "filling"), self.first + turn)
            if asynchronous:
                isa.cp_async_commit()
            with lang.when(turn >= ahead):
                use(lang.let((turn + 1) % stages, "slot"), self.first + turn - ahead)
        isa.sync_threads()


class Engine(Hashable, Protocol):
    @property
    def name(self) -> str: ...

    @property
    def shape(self) -> Shape: ...

    def __call__(self, tile: Tile) -> Array:
        """Writes a shared float32 [slice, row, column], whose slices add up to the tile's sums."""


def block_count(problem: Matmul | Conv2d, shape: Shape, splits: int) -> int:
    batches, m, n, k = product_sizes(problem)
    blocks = batches * math.ceil(m / shape.rows) * math.ceil(n / shape.columns) * splits
    if max(blocks, k) > MAX_SIZE:
        raise Error(f"{blocks} tiles of depth {k} are past the limit of {MAX_SIZE} for each.")
    return blocks


def split_counts(
    problem: Matmul | Conv2d, shape: Shape, gpu: Gpu, blocks_per_sm: Sequence[int]
) -> set[int]:
    """No split, and those that give each SM about these numbers of blocks."""
    batches, m, n, k = product_sizes(problem)
    tiles = max(1, batches * math.ceil(m / shape.rows) * math.ceil(n / shape.columns))
    most = k // max(2 * shape.depth, 64)
    return {1} | {max(1, min(count * gpu.sms // tiles, most)) for count in blocks_per_sm}


def adding_us(problem: Matmul | Conv2d, splits: int, gpu: Gpu) -> float:
    """What writing and adding the splits' partial sums costs."""
    partial_bytes = splits * math.prod(product_sizes(problem)[:3]) * f32.size_bytes
    return (0.7 * LAUNCH_US + 2 * partial_bytes / gpu.bytes_per_us) * (splits > 1)


def tiles_plan(
    problem: Matmul | Conv2d,
    engine: Engine,
    splits: int,
    inputs: Mapping[str, Argument],
    operands: Mapping[str, Strided],
    gpu: Gpu,
    guard: Strided | None = None,
) -> Plan:
    """`inputs` are the product's, as the engine wants them.

    With a `guard`, a vector of i32 flags, the kernel does nothing unless one of them is set.
    """
    product, epilogue, dependent = product_of(problem), Epilogue.of(problem), launches_early(gpu)
    (batches, m, n, _), halves = product_sizes(problem), 2 if epilogue.gated else 1
    outputs = size_arguments(problem) | product.outputs(operands)
    down = lang.ceil_div(m, engine.shape.rows)
    across = lang.ceil_div(n // halves, engine.shape.columns // halves)
    box, walk = Box.of((batches, splits, down, across))
    along_rows = splits > 1 or nearer(operands["d"], -1, -2)
    kernel = _Tiles(engine, product, epilogue, along_rows, box, dependent)
    tiles = batches * splits * down * across
    arguments = {"tiles": tiles, "guard": guard, **walk, **inputs, **outputs}
    if splits == 1:
        return Plan((step(kernel, **arguments),))

    assert guard is None, "the kernel that adds the splits has no guard"
    partial = Strided.packed("partial", f32, splits, batches, m, n)
    steps = (
        step(kernel, **arguments, partial=partial),
        add_slices(partial, product, epilogue, operands["d"], outputs, gpu),
    )
    return Plan(steps, {"partial": math.prod(partial.shape) * f32.size_bytes})


def nearer(array: Strided, axis: int, other: int) -> bool:
    """Whether neighbouring threads do better to step along `axis` than along `other`."""
    if 1 in (array.shape[axis], array.shape[other]):
        return array.shape[other] == 1
    return abs(array.strides[axis]) <= abs(array.strides[other])


@dataclass(frozen=True, slots=True)
class _Tiles:
    engine: Engine
    product: Product
    epilogue: Epilogue
    along_rows: bool  # neighbouring threads store neighbouring columns
    box: Box
    dependent: bool

    @property
    def name(self) -> str:
        return self.engine.name

    def __call__(self, tiles: Value, guard: Array | None = None, **given: Any) -> None:
        threads = self.engine.shape.threads
        isa.launch(tiles, threads=threads, persistent=guard is not None, dependent=self.dependent)
        take_turn(self.dependent)
        if guard is None:
            self._compute(isa.block_index(), given)
            return
        with lang.when(_any_set(guard, threads)):
            for turn in lang.loops(turn=lang.ceil_div(tiles - isa.block_index(), isa.grid_size())):
                self._compute(turn * isa.grid_size() + isa.block_index(), given)
                isa.sync_threads()

    def _compute(self, number: Value, given: Traced) -> None:
        shape, gated = self.engine.shape, self.epilogue.gated
        _, (batch, split, down, across) = self.box.point(given, number)
        first: Value | int = 0
        count = lang.ceil_div(given["k"], shape.depth)
        if "partial" in given:  # a split past the last panel is empty, and its sums are zero
            share = lang.let(lang.ceil_div(count, given["partial"].shape[0]))
            first, count = (
                split * share,
                lang.maximum(lang.minimum(share, count - split * share), 0),
            )
        tile = Tile(given, self.product, shape, gated, batch, down, across, first, lang.let(count))
        sums = self.engine(tile)
        isa.sync_threads()
        self._store(tile, sums, split)

    def _store(self, tile: Tile, sums: Array, split: Value) -> None:
        given, shape, halves = tile.given, tile.shape, 2 if tile.gated else 1
        width, out_columns = shape.columns // halves, given["n"] // halves
        for turn in lang.loops(turn=lang.ceil_div(shape.rows * width, shape.threads)):
            number = turn * shape.threads + isa.thread_index()
            i, j = number // width, number % width
            if not self.along_rows:
                i, j = number % shape.rows, number // shape.rows
            row, column = lang.let(tile.index("a", i)), lang.let(tile.across * width + j)
            inside = (row < given["m"]) & (column < out_columns)
            with lang.when(inside & (number < shape.rows * width)):
                totals = []
                for half in range(halves):
                    parts = [sums[part, i, half * width + j] for part in range(sums.shape[0])]
                    totals.append(lang.let(sum(parts[1:], parts[0]), "total"))
                if "partial" in given:
                    for half, total in enumerate(totals):
                        given["partial"][split, tile.batch, row, half * out_columns + column] = (
                            total
                        )
                else:
                    place = self.product.place(given, tile.batch, row, column)
                    given["d"][place] = self.product.finish(given, self.epilogue, place, totals)


def _any_set(flags: Array, threads: int) -> Value:
    seen = lang.alloc(i32)
    seen[()] = 0
    for turn in lang.loops(turn=lang.ceil_div(flags.shape[0], threads)):
        i = turn * threads + isa.thread_index()
        seen[()] |= lang.select(i < flags.shape[0], flags[i], 0)
    return combine(seen[()], lambda x, y: x | y, threads, threads) != 0
