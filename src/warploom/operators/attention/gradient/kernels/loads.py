"""One warp brings tiles of several arrays into a ring, all on one barrier."""

import math
from collections.abc import Sequence
from typing import Any

from warploom import isa, lang
from warploom.ir.dtypes import i32
from warploom.lang import Array, Value
from warploom.operators.attention.kernels.loads import clear_rows
from warploom.operators.attention.kernels.sequences import Span


class TileStream:
    """Fills the stages of `tiles` from `arrays`, which are [batch, heads, tokens, width].

    A further one of `tiles` takes a slot of `statistics`. With `clears_tail`, rows past a
    sequence's end become zeros: they may hold NaN, which even a weight of 0 would pass on.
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
        self.ring = isa.Ring(stages, releases)
        self.landed = lang.alloc(isa.mbarrier, space="shared") if clears_tail else None

    def init(self) -> None:
        self.ring.init()
        if self.landed is not None:
            isa.mbarrier_init(self.landed, 1)

    def open(self) -> None:
        """The producer's warp runs this once, before its loads."""
        self.cursor = self.ring.cursor()
        self.tail_parity = lang.alloc(i32)
        self.tail_parity[()] = 0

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
                self._clear_tail(tiles, lang.let(lang.maximum(span.length - first, 0)), full)
        self.cursor.advance()

    def _clear_tail(self, tiles: Sequence[Array], real_rows: Value, full: Array) -> None:
        isa.mbarrier_wait(self.landed, self.tail_parity[()])
        self.tail_parity[()] ^= 1
        for tile in tiles[: len(self.arrays)]:
            clear_rows(tile, real_rows)
        isa.fence_proxy_async()
        isa.sync_warp()
        with lang.when(isa.elect()):
            isa.mbarrier_arrive(full)


def _start(tiles: Sequence[Array], sources: Sequence[Array], barrier: Array) -> None:
    with lang.when(isa.elect()):
        size_bytes = sum(math.prod(tile.shape) * tile.dtype.size_bytes for tile in tiles)
        isa.mbarrier_arrive(barrier, expect_bytes=size_bytes)
        for tile, source in zip(tiles, sources, strict=True):
            isa.tma_load(tile, source, barrier)
