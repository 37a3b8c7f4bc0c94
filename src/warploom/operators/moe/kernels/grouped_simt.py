"""Grouped products on the FMA units: for any card, types, strides and sizes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from warploom import isa, lang
from warploom.errors import Error
from warploom.ir.dtypes import f32
from warploom.lang import Array, Value
from warploom.library import Config, Gpu
from warploom.library.launching import has_dependent_launch, step
from warploom.library.plan import Plan, Strided
from warploom.library.problem import MAX_SIZE
from warploom.library.roofline import CYCLES_PER_US, LAUNCH_US, launch_us, memory_us
from warploom.library.settings import as_config, read_settings
from warploom.operators.matmul.kernels.products import Factor, Factors, ProductSizes
from warploom.operators.matmul.kernels.simt.mainloop import (
    BlockTile,
    Panel,
    SimtMainLoop,
    ThreadTiling,
    nearer,
)
from warploom.operators.moe.kernels.groups import Groups, GroupTable, capacity_for
from warploom.operators.moe.kernels.product import GroupedProduct
from warploom.operators.moe.kernels.ragged import clear_rows
from warploom.operators.moe.problem import GroupedGradient, busy_groups
from warploom.tile.epilogue import Epilogue, EpilogueOperands
from warploom.tile.indexing import Box
from warploom.tile.pipeline import wait_and_launch_dependents

_TILINGS = {64: ThreadTiling(64, 64, 16), 16: ThreadTiling(16, 64, 32, slices=4)}
_BLOCKS_PER_SM = 4
_PRODUCTS_PER_CYCLE = 48  # of one SM


@dataclass(frozen=True, slots=True)
class Settings:
    rows: int = 64


def candidates(product: GroupedProduct, gpu: Gpu) -> list[Config]:
    return [as_config("plain", Settings(rows)) for rows in _TILINGS]


def estimate(product: GroupedProduct, config: Config, gpu: Gpu) -> float:
    t, (groups, m, n, k) = _tiling(config), product.sizes
    _check_count((m // t.rows + groups) * lang.ceil_div(n, t.columns))
    padded_rows = m * (1 + 8 / t.rows) + busy_groups(groups, m) * t.rows / 2
    return _time_us(padded_rows * n * k, product.bytes_moved, gpu)


def plan(product: GroupedProduct, config: Config, gpu: Gpu) -> Plan:
    operands, (groups, m, n, k) = product.operands, product.sizes
    a, b = operands["a"].with_axis(0, groups), operands["b"].permuted(0, 2, 1)
    loop = SimtMainLoop(_tiling(config), Panel("a", nearer(a, 2, 1)), Panel("b", nearer(b, 2, 1)))
    out, block_scales = product.epilogue_operands()
    dependent = has_dependent_launch(gpu)
    launch = step(
        _ProductKernel(loop, product.epilogue, capacity_for(groups), product.clears, dependent),
        factors=_GatheredFactors(Factors(a, b, block_scales), operands.get("sources")),
        out=out,
        groups=Groups.of(operands["offsets"], m),
        sizes=ProductSizes(groups, m, n, k),
        blocks=min(m * lang.ceil_div(n, loop.tiling.columns), _BLOCKS_PER_SM * gpu.sms),
        destinations=operands.get("destinations"),
    )
    return Plan((launch,))


class GradientFamily:
    def candidates(self, problem: GroupedGradient, gpu: Gpu, split_k: int) -> list[Config]:
        return [as_config("plain", Settings())]

    def estimate(self, problem: GroupedGradient, config: Config, gpu: Gpu) -> float:
        _check_count(math.prod(self._tiles(problem, _tiling(config))))
        return _time_us(1.2 * problem.m * problem.n * problem.k, problem.bytes_moved, gpu)

    def plan(
        self, problem: GroupedGradient, config: Config, operands: Mapping[str, Strided], gpu: Gpu
    ) -> Plan:
        a, b = operands["a"], operands["b"]
        panels = Panel("a", nearer(a, 0, 1)), Panel("b", nearer(b, 0, 1))
        loop = SimtMainLoop(_tiling(config), *panels)
        tiles = self._tiles(problem, loop.tiling)
        launch = step(
            _GradientKernel(loop, capacity_for(problem.groups), has_dependent_launch(gpu)),
            a=a,
            b=b,
            d=operands["d"],
            groups=Groups.of(operands["offsets"], problem.m),
            tiles=Box.of(tiles),
            blocks=math.prod(tiles),
        )
        return Plan((launch,))

    def _tiles(self, problem: GroupedGradient, t: ThreadTiling) -> tuple[int, int, int]:
        return problem.groups, lang.ceil_div(problem.k, t.rows), lang.ceil_div(problem.n, t.columns)


def _tiling(config: Config) -> ThreadTiling:
    return _TILINGS[read_settings(Settings, config, rows=_TILINGS).rows]


def _check_count(tiles: int) -> None:
    if tiles > MAX_SIZE:
        raise Error(f"{tiles} tiles are too many to count in 32 bits.")


def _time_us(products: float, size_bytes: float, gpu: Gpu) -> float:
    computing = products / (_PRODUCTS_PER_CYCLE * CYCLES_PER_US * gpu.sms)
    return launch_us(computing, memory_us(size_bytes, gpu, efficiency=0.3)) + 3 * LAUNCH_US


class _GatheredFactors(NamedTuple):
    factors: Factors
    sources: Any

    def element(self, factor: Factor, inside: Value, batch: Value, i: Value, k: Value) -> Value:
        if factor == "a" and self.sources:
            i = lang.let(lang.select(inside, self.sources[i], 0), "source")
        return self.factors.element(factor, inside, batch, i, k)


@dataclass(frozen=True, slots=True)
class _ProductKernel:
    name: ClassVar[str] = "grouped_fma_tiles"

    loop: SimtMainLoop
    epilogue: Epilogue
    capacity: int
    clears: bool
    dependent: bool

    def __call__(
        self,
        factors: _GatheredFactors,
        out: EpilogueOperands,
        groups: Groups,
        sizes: ProductSizes,
        blocks: Value,
        destinations: Array | None = None,
    ) -> None:
        t, gated, d = self.loop.tiling, self.epilogue.gated, out.d[0]
        isa.launch(blocks, threads=t.threads, dependent=self.dependent)
        wait_and_launch_dependents(self.dependent)
        table = GroupTable(groups, self.capacity, t.rows, dependent=False)
        isa.sync_threads()

        across, panels = lang.ceil_div(sizes.n, t.columns), lang.ceil_div(sizes.k, t.depth)
        remaining = lang.maximum(table.row_tiles * across - isa.block_index(), 0)
        for turn in lang.loops(turn=lang.ceil_div(remaining, blocks)):
            row_tile, column_tile = map(lang.let, divmod(turn * blocks + isa.block_index(), across))
            group = table.group_of(row_tile)
            start, end = table.rows_of(group)
            top = lang.let(start + (row_tile - table.first_tiles[group]) * t.rows)
            left = column_tile * (t.columns // (1 + gated))
            tile = BlockTile(factors, sizes._replace(m=end), group, top, left, 0, panels, gated)
            for row, column, sums in self.loop.outputs(tile):
                result = out.output(self.epilogue, (group, row, column), sums)
                d[destinations[row] if destinations else row, column] = result
            isa.sync_threads()
        if self.clears:
            clear_rows(d, table.used_rows, isa.thread_index(), t.threads)


class _GroupRows(NamedTuple):
    """The factors of a group's gradient. Their depth is the rows from `start`."""

    a: Array
    b: Array
    start: Value

    def element(self, factor: Factor, inside: Value, batch: Value, i: Value, k: Value) -> Value:
        array = self.a if factor == "a" else self.b
        return lang.select(inside, lang.cast(array[self.start + k, i], f32), 0)


@dataclass(frozen=True, slots=True)
class _GradientKernel:
    name: ClassVar[str] = "grouped_fma_gradient"

    loop: SimtMainLoop
    capacity: int
    dependent: bool

    def __call__(
        self, a: Array, b: Array, d: Array, groups: Groups, tiles: Box, blocks: Value
    ) -> None:
        t = self.loop.tiling
        isa.launch(blocks, threads=t.threads, dependent=self.dependent)
        wait_and_launch_dependents(self.dependent)
        table = GroupTable(groups, self.capacity, t.depth, dependent=False)
        isa.sync_threads()
        _, (group, down, across) = tiles.point(isa.block_index())
        start, end = table.rows_of(group)
        sizes = ProductSizes._make((*d.shape, end - start))
        panels = lang.ceil_div(sizes.k, t.depth)
        corner = down * t.rows, across * t.columns
        tile = BlockTile(_GroupRows(a, b, start), sizes, group, *corner, 0, panels)
        for row, column, (total,) in self.loop.outputs(tile):
            d[group, row, column] = total
