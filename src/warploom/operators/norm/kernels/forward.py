"""The forward kernels. Each reads a tile of rows once, and keeps it in registers."""

import math
from typing import Any

from warploom import isa, lang
from warploom.ir.dtypes import f32
from warploom.isa.copying import copy
from warploom.lang import Array
from warploom.operators.norm.kernels.tiling import RowKernel, RowTile
from warploom.tile.pipeline import wait_and_launch_dependents

_FIRST_WAVE = 2048  # blocks, at the most


class TileKernel(RowKernel):
    """A kernel with one cluster for each tile of rows."""

    def start(self, x: Array, *vectors: Array | None) -> RowTile:
        (batches, rows, width), tiling = x.shape, self.tiling
        self.launch(lang.ceil_div(rows, tiling.tile_m), batches)
        index = isa.block_index() // tiling.cluster
        tile = RowTile(self, width, index, isa.block_index("y"))
        # These run while the kernel before ends. L2 is coherent, so that is safe.
        with lang.when(isa.block_index() < _FIRST_WAVE):
            tile.prefetch(x)
        with lang.when(index == 0):
            for vector in (each for each in vectors if each is not None):
                tile.prefetch(vector)
        wait_and_launch_dependents(self.dependent)
        if tiling.lookahead_mib:
            tile_bytes = tiling.tile_m * tiling.tile_n * tiling.cluster * x.dtype.size_bytes
            ahead = lang.ceil_div(tiling.lookahead_mib << 20, tile_bytes)
            RowTile(self, width, index + ahead, isa.block_index("y")).prefetch(x)
        return tile


class SoftmaxForward(TileKernel):
    def __call__(self, x: Array, y: Array) -> None:
        tile = self.start(x)
        scores = tile.masked(tile.load(x), -math.inf)
        weights = isa.fast_exp2((scores - tile.max(scores)) * math.log2(math.e))
        copy(tile.of(y), weights * isa.fast_reciprocal(tile.sum(weights)))


class NormForward(TileKernel):
    def __call__(
        self,
        x: Array,
        y: Array,
        eps: Any,
        weight: Array | None = None,
        bias: Array | None = None,
        residual: Array | None = None,
        sum: Array | None = None,
    ) -> None:
        def parameters() -> list[Any]:
            return [None if v is None else tile.per_column(v) for v in (weight, bias)]

        tile = self.start(x, weight, bias)
        row = tile.load(x)
        early = parameters() if self.tiling.early_weights else None
        if residual is not None and sum is not None:
            row = lang.cast(row + tile.load(residual), sum.dtype)
            copy(tile.of(sum), row)
        row = tile.centred(row, x.dtype) if self.name == "layer_norm" else lang.cast(row, f32)
        result = row * lang.rsqrt(tile.mean(row * row) + eps)
        scale, shift = early or parameters()
        if scale is not None:
            result = result * scale
        copy(tile.of(y), result if shift is None else result + shift)
