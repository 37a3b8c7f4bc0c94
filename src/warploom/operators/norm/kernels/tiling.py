"""How the rows are dealt out to blocks, and what each kernel does with its tile of them."""

from dataclasses import dataclass
from typing import Any

from warploom import isa, lang
from warploom.ir.dtypes import DType, f32
from warploom.isa.policies import LINE_BYTES
from warploom.lang import Array
from warploom.lower.tiles.blocked import blocked_layout


@dataclass(frozen=True, slots=True)
class RowTiling:
    """A block holds `tile_m` rows by `tile_n` columns in registers. A cluster holds whole rows.

    Registers are limited so that `blocks_per_sm` fit. `early_weights` loads the weights before the
    reductions, which costs registers. A block brings the rows `lookahead_mib` ahead of its own to
    L2, which keeps memory busy while blocks wait for their reductions.
    """

    tile_m: int = 1
    tile_n: int = 4096
    threads: int = 256
    cluster: int = 1
    blocks_per_sm: int = 1
    early_weights: bool = False
    lookahead_mib: int = 0

    @property
    def held(self) -> int:
        """The elements of one array in each thread."""
        return -(-self.tile_m * self.tile_n // self.threads)


@dataclass(frozen=True, slots=True)
class RowKernel:
    """All that is compiled in. `vector` elements move at once. `ragged` rows end inside a tile."""

    name: str
    tiling: RowTiling
    vector: int
    ragged: bool
    dependent: bool

    def launch(self, clusters: Any, batches: Any = 1) -> None:
        t = self.tiling
        isa.launch(
            clusters * t.cluster, batches, threads=t.threads, cluster=t.cluster,
            dependent=self.dependent, blocks_per_sm=t.blocks_per_sm,
        )  # fmt: skip


class RowTile:
    """This block's part of tile number `index`, in arrays of [batch, rows, width]."""

    def __init__(self, kernel: RowKernel, width: Any, index: Any, batch: Any = 0) -> None:
        self._kernel, self._tiling, self._width, self._batch = kernel, kernel.tiling, width, batch
        first_row = index * kernel.tiling.tile_m
        self.rows = slice(first_row, first_row + kernel.tiling.tile_m)
        self.columns = own_columns(kernel.tiling)

    def of(self, array: Array) -> Array:
        return array[self._batch, self.rows, self.columns]

    def load(self, array: Array) -> Any:
        shape, threads = self.of(array).shape, self._tiling.threads
        layout = blocked_layout(shape, shape, 1, self._kernel.vector, threads)
        if self._kernel.vector > 1 or array.dtype == f32:
            tile = lang.alloc(array.dtype, *shape, space="fragment", layout=layout)
            tile[...] = self.of(array)
            return tile
        # Predicated loads of half a register would wait for each other. Clamped ones all overlap.
        tile = lang.alloc(f32, *shape, space="fragment", layout=layout)
        for i, j in isa.elements(tile):
            row, column, rows = self.rows.start + i, self.columns.start + j, array.shape[1]
            nearest = lang.minimum(row, rows - 1), lang.minimum(column, self._width - 1)
            value = lang.let(lang.cast(array[(self._batch, *nearest)], f32))
            tile[i, j] = lang.select((row < rows) & (column < self._width), value, 0.0)
        return tile

    def prefetch(self, array: Array) -> None:
        """Starts to bring the tile into L2, or its columns if the array is a vector."""
        tiling, line = self._tiling, LINE_BYTES // array.dtype.size_bytes
        across, is_vector = -(-tiling.tile_n // line), len(array.shape) == 1
        lines = across if is_vector else across * tiling.tile_m
        for step in lang.loops("unroll", step=-(-lines // tiling.threads)):
            index = step * tiling.threads + isa.thread_index()
            row, column = (
                self.rows.start + index // across,
                self.columns.start + index % across * line,
            )
            wanted = (index < lines) & (column < self._width)
            with lang.when(wanted if is_vector else wanted & (row < array.shape[1])):
                isa.prefetch(
                    array[column, ...] if is_vector else array[self._batch, row, column, ...]
                )

    def per_column(self, vector: Array) -> Any:
        return lang.let(vector[self.columns])[None, :]

    def masked(self, tile: Any, filler: float) -> Any:
        """The tile with `filler` past the end of each row."""
        if not self._kernel.ragged:
            return tile
        _, columns = lang.indices(tile)
        return lang.where(columns < self._width - self.columns.start, tile, filler)

    def sum(self, tile: Any) -> Any:
        return lang.sum(tile, axis=1, keepdims=True, cluster=self._tiling.cluster > 1)

    def max(self, tile: Any) -> Any:
        return lang.max(tile, axis=1, keepdims=True, cluster=self._tiling.cluster > 1)

    def mean(self, tile: Any) -> Any:
        return self.sum(tile) * isa.fast_reciprocal(lang.cast(self._width, f32))

    def centred(self, x: Any, dtype: DType) -> Any:
        """Each row less its mean."""
        centred = self.masked(x - self.mean(x), 0.0)
        if dtype == f32:  # a mean far from 0 is rounded too coarsely for a float32 result
            centred = self.masked(centred - self.mean(centred), 0.0)
        return centred


def own_columns(tiling: RowTiling) -> slice:
    first = isa.cluster_rank() * tiling.tile_n if tiling.cluster > 1 else 0
    return slice(first, first + tiling.tile_n)
