"""One warp streams tiles of keys or values into a ring, from a contiguous or a paged array."""

from collections.abc import Sequence

from warploom import isa, lang
from warploom.ir.dtypes import i32
from warploom.isa.ring import Cursor
from warploom.lang import Array, Value
from warploom.operators.attention.kernels.sequences import Span, clamp


class Stream:
    """A ring that one warp fills.

    With `clears_tail`, rows past a sequence's end become zeros: they may hold NaN, which even a
    weight of 0 would pass on. Such a tile arrives on `landed`, and is cleared before it is full.
    """

    def __init__(self, stages: int, releases: int, clears_tail: bool) -> None:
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

    def _clear_tail(self, tiles: Sequence[Array], real_rows: Value, full: Array) -> None:
        isa.mbarrier_wait(self.landed, self.tail_parity[()])
        self.tail_parity[()] ^= 1
        for tile in tiles:
            _clear_rows(tile, real_rows)
        isa.fence_proxy_async()
        isa.sync_warp()
        with lang.when(isa.elect()):
            isa.mbarrier_arrive(full)


class KeyStream(Stream):
    """The stages and barriers for `array`, which is [batch or pages, heads, tokens, width].

    With a `page_table`, each TMA box has `box_rows` rows, which divide both a page and a tile.
    """

    def __init__(
        self,
        array: Array,
        shape: tuple[int, int, int],
        releases: int,
        *,
        page_table: Array | None = None,
        box_rows: int = 0,
        clears_tail: bool = False,
    ) -> None:
        self.array, self.page_table, self.box_rows = array, page_table, box_rows
        stages, self.rows, self.width = shape
        self.stages = lang.alloc(array.dtype, *shape, space="shared")
        super().__init__(stages, releases, clears_tail)

    def load(self, batch: Value, head: Value, span: Span, first: Value) -> None:
        """The next stage gets the sequence's keys from `first`. The whole warp runs this."""
        tile, full = self.stages[self.cursor.stage], self.ring.full[self.cursor.stage]
        self.cursor.wait_until_empty()
        if self.landed is None:
            self._start(tile, full, batch, head, span.start + first)
        else:
            real_rows = lang.let(lang.maximum(span.length - first, 0))
            with lang.when(real_rows >= self.rows):
                self._start(tile, full, batch, head, span.start + first)
            with lang.otherwise():
                self._start(tile, self.landed, batch, head, span.start + first)
                self._clear_tail([tile], real_rows, full)
        self.cursor.advance()

    def release(self, cursor: Cursor) -> None:
        """A warpgroup runs this when its product has read the stage."""
        with lang.when(isa.thread_index() % 128 == 0):
            self.ring.release(cursor.stage)
        cursor.advance()

    def _start(self, tile: Array, barrier: Array, batch: Value, head: Value, first: Value) -> None:
        with lang.when(isa.elect()):
            size_bytes = self.rows * self.width * tile.dtype.size_bytes
            isa.mbarrier_arrive(barrier, expect_bytes=size_bytes)
            if self.page_table is None:
                box = self.array[batch, head, first : first + self.rows, 0 : self.width]
                isa.tma_load(tile, box, barrier)
        if self.page_table is not None:
            isa.sync_warp()
            self._start_pages(tile, barrier, self.page_table[batch], head, first)

    def _start_pages(
        self, tile: Array, barrier: Array, pages: Array, head: Value, first: Value
    ) -> None:
        """Each lane looks up its own boxes. A page that does not exist reads as zeros."""
        rows, page_size = self.box_rows, self.array.shape[2]
        for turn in lang.loops(turn=lang.ceil_div(self.rows // rows, 32)):
            box = turn * 32 + isa.lane_index()
            with lang.when(box < self.rows // rows):
                row = lang.minimum(box, self.rows // rows - 1) * rows
                entry = lang.let((first + row) // page_size)
                within = lang.let(first + row - entry * page_size)
                named = pages[lang.minimum(entry, pages.shape[0] - 1)]
                page = lang.let(clamp(named, -1, self.array.shape[0]))
                source = self.array[page, head, within : within + rows, 0 : self.width]
                isa.tma_load(tile[row : row + rows], source, barrier)


def _clear_rows(tile: Array, first: Value) -> None:
    """One warp zeroes a shared tile from row `first` on."""
    zeros = lang.alloc(tile.dtype, 8)
    zeros[...] = 0
    rows, pieces = tile.shape[0], tile.shape[1] // 8
    for turn in lang.loops(turn=lang.ceil_div((rows - first) * pieces, 32)):
        row, piece = divmod(turn * 32 + isa.lane_index(), pieces)
        with lang.when(first + row < rows):
            isa.copy(tile[first + row, piece * 8 : piece * 8 + 8], zeros)
