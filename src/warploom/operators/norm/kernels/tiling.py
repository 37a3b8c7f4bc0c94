"""How the rows are dealt out to blocks, and what each kernel does with its tile of them."""

from dataclasses import dataclass
from typing import Any

from warploom import isa, lang
from warploom.ir.dtypes import f32
from warploom.lang import Array


@dataclass(frozen=True, slots=True)
class Tiling:
    """A block holds `tile_m` rows by `tile_n` columns in registers. A cluster holds whole rows."""

    tile_m: int = 1
    tile_n: int = 4096
    threads: int = 256
    cluster: int = 1
    blocks_per_sm: int = 0  # where blocks loop over the rows, so as to sum columns
    early_weights: bool = False  # load them before the reduction, at a cost in registers

    @property
    def held(self) -> int:
        """The elements of one array in each thread."""
        return -(-self.tile_m * self.tile_n // self.threads)


class RowTile:
    """Tile number `index` of [batch, rows, width] arrays. `ragged`: rows may end inside it."""

    def __init__(
        self, tiling: Tiling, ragged: bool, width: Any, index: Any, batch: Any = 0
    ) -> None:
        self._tiling, self._ragged, self._width, self._batch = tiling, ragged, width, batch
        first_row = index * tiling.tile_m
        self._rows = slice(first_row, first_row + tiling.tile_m)
        self.columns = own_columns(tiling)

    def of(self, array: Array) -> Array:
        return array[self._batch, self._rows, self.columns]

    def load(self, array: Array) -> Any:
        return lang.let(self.of(array))

    def per_column(self, vector: Array) -> Any:
        return lang.let(vector[self.columns])[None, :]

    def masked(self, tile: Any, filler: float) -> Any:
        """The tile with `filler` past the end of each row."""
        if not self._ragged:
            return tile
        _, columns = lang.indices(tile)
        return lang.where(columns < self._width - self.columns.start, tile, filler)

    def sum(self, tile: Any) -> Any:
        return lang.sum(tile, axis=1, keepdims=True, cluster=self._tiling.cluster > 1)

    def max(self, tile: Any) -> Any:
        return lang.max(tile, axis=1, keepdims=True, cluster=self._tiling.cluster > 1)

    def mean(self, tile: Any) -> Any:
        return self.sum(tile) * isa.fast_reciprocal(lang.cast(self._width, f32))

    def centred(self, x: Any) -> Any:
        """Each row less its mean."""
        centred = self.masked(x - self.mean(x), 0.0)
        if x.dtype == f32:  # a mean far from 0 is rounded too coarsely for a float32 result
            centred = self.masked(centred - self.mean(centred), 0.0)
        return centred


def own_columns(tiling: Tiling) -> slice:
    first = isa.cluster_rank() * tiling.tile_n if tiling.cluster > 1 else 0
    return slice(first, first + tiling.tile_n)
