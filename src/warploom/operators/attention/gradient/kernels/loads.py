"""One warp brings tiles of several arrays into a ring, all on one barrier."""

import math
from collections.abc import Sequence
from typing import Any

from warploom import isa, lang
from warploom.lang import Array, Value
from warploom.operators.attention.kernels.loads import Stream
from warploom.operators.attention.kernels.sequences import Span


class TileStream(Stream):
    """Fills the stages of `tiles` from `arrays`, which are [batch, heads, tokens, width].

    A further one of `tiles` takes a slot of `statistics`.
    """

    def __init__(
        self,
        arrays: Sequence[Array],
        tiles: Sequence[Array],
        releases: int,
        clears_tail: bool,
        statistics: Array | None = None,
    ) -> None:
        self.arrays, self.tiles, self.statistics = arrays, tiles, statistics
        stages, self.rows, _ = tiles[0].shape
        super().__init__(stages, releases, clears_tail)

    def load(
        self, batch: Any, head: Any, span: Span, first: Value, slot: Any = None, early: bool = False
    ) -> None:
        """The next stage gets the sequence's rows from `first`. The whole warp runs this.

        An `early` load is fetched into L2 while it waits for the stage.
        """
        tiles = [stages[self.cursor.stage] for stages in self.tiles]
        rows = slice(span.start + first, span.start + first + self.rows)
        pairs = zip(self.arrays, tiles, strict=False)
        sources = [array[batch, head, rows, 0 : tile.shape[1]] for array, tile in pairs]
        if self.statistics is not None:
            sources.append(self.statistics[slot, 0 : tiles[-1].shape[0], 0 : self.rows])
        if early:
            with lang.when(isa.elect()):
                for tile, source in zip(tiles, sources, strict=True):
                    isa.tma_prefetch(tile, source)
        self.cursor.wait_until_empty()
        full = self.ring.full[self.cursor.stage]
        if self.landed is None:
            _start(tiles, sources, full)
        else:
            with lang.when(span.length - first >= self.rows):
                _start(tiles, sources, full)
            with lang.otherwise():
                _start(tiles, sources, self.landed)
                real_rows = lang.let(lang.maximum(span.length - first, 0))
                self._clear_tail(tiles[: len(self.arrays)], real_rows, full)
        self.cursor.advance()


def _start(tiles: Sequence[Array], sources: Sequence[Array], barrier: Array) -> None:
    with lang.when(isa.elect()):
        size_bytes = sum(math.prod(tile.shape) * tile.dtype.size_bytes for tile in tiles)
        isa.mbarrier_arrive(barrier, expect_bytes=size_bytes)
        for tile, source in zip(tiles, sources, strict=True):
            isa.tma_load(tile, source, barrier)
