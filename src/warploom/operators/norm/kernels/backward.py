"""The gradients. A norm finds its row statistics again, from the one read that it makes anyway."""

from dataclasses import dataclass
from typing import Any

from warploom import isa, lang
from warploom.ir.dtypes import f32
from warploom.isa.copying import copy
from warploom.lang import Array
from warploom.operators.norm.kernels.forward import TileKernel
from warploom.operators.norm.kernels.tiling import RowKernel, RowTile, own_columns
from warploom.tile.pipeline import wait_and_launch_dependents

MOST_HELD = 24  # with more elements a thread, the column sums live in shared memory
_SUMMED_ELEMENTS = 4096  # that a block loads at once


class SoftmaxGradient(TileKernel):
    def __call__(self, x: Array, dy: Array, dx: Array) -> None:
        tile = self.start(x)
        weights, slope = tile.load(x), tile.load(dy)
        copy(tile.of(dx), weights * (slope - tile.sum(weights * slope)))


class NormGradient(RowKernel):
    """The `clusters` take the tiles in turn, and each writes its own row of column sums."""

    def __call__(
        self,
        x: Array,
        dy: Array,
        dx: Array,
        eps: Any,
        clusters: Any,
        weight: Array | None = None,
        residual: Array | None = None,
        weight_sums: Array | None = None,
        bias_sums: Array | None = None,
    ) -> None:
        (_, rows, width), tiling = x.shape, self.tiling
        self.launch(clusters)
        dweight, dbias = (None if s is None else self._zeros() for s in (weight_sums, bias_sums))
        wait_and_launch_dependents(self.dependent)

        first, tiles = isa.block_index() // tiling.cluster, lang.ceil_div(rows, tiling.tile_m)
        for turn in lang.loops(turn=lang.ceil_div(tiles - first, clusters)):
            tile = RowTile(self, width, first + turn * clusters)
            row, slope = tile.load(x), tile.load(dy)
            for array in x, dy:
                RowTile(self, width, first + (turn + 1) * clusters).prefetch(array)
            scaled = slope if weight is None else slope * tile.per_column(weight)
            row = (
                tile.centred(row, x.dtype)
                if self.name == "layer_norm_backward"
                else lang.cast(row, f32)
            )
            inverse = lang.rsqrt(tile.mean(row * row) + eps)
            along_row = tile.mean(scaled * row) * inverse * inverse
            if self.name == "layer_norm_backward":
                scaled = scaled - tile.mean(scaled)
            result = (scaled - row * along_row) * inverse
            copy(tile.of(dx), result if residual is None else result + tile.load(residual))
            if dweight is not None:
                # With an eps of 0, a row past the last has an infinite inverse.
                index, _ = lang.indices(row)
                exists = index < rows - tile.rows.start
                dweight += slope * row * lang.where(exists, inverse, 0.0)
            if dbias is not None:
                dbias += slope

        isa.sync_threads()
        for sums, out in (dweight, weight_sums), (dbias, bias_sums):
            if out is not None:
                copy(out[first, own_columns(tiling)], lang.sum(sums, axis=0))

    def _zeros(self) -> Any:
        shape = self.tiling.tile_m, self.tiling.tile_n
        if self.tiling.held <= MOST_HELD:
            return lang.full(shape, 0.0)
        sums = lang.alloc(f32, *shape, space="shared")
        sums[...] = 0.0
        isa.sync_threads()
        return sums


@dataclass(frozen=True, slots=True)
class ColumnSums:
    """Adds up the rows of each array of `parts`, in a fixed order, into its array of `totals`."""

    name = "column_sums"

    tile_m: int
    dependent: bool

    def __call__(self, parts: tuple[Array, ...], totals: tuple[Array, ...]) -> None:
        (rows, width), tile_m, tile_n = parts[0].shape, self.tile_m, _SUMMED_ELEMENTS // self.tile_m
        isa.launch(lang.ceil_div(width, tile_n), threads=256, dependent=self.dependent)
        wait_and_launch_dependents(self.dependent)
        columns = slice(isa.block_index() * tile_n, isa.block_index() * tile_n + tile_n)
        sums = [lang.full((tile_m, tile_n), 0.0) for _ in parts]
        for turn in lang.loops(turn=lang.ceil_div(rows, tile_m)):
            for own, part in zip(sums, parts, strict=True):
                own += part[turn * tile_m : turn * tile_m + tile_m, columns]
        for own, total in zip(sums, totals, strict=True):
            copy(total[columns], lang.sum(own, axis=0))
