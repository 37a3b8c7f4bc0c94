"""The consumers' main loops: from the ring of stages to a tile of float32 sums."""

from collections.abc import Callable
from typing import Any

from warploom import isa, lang
from warploom.ir.dtypes import f32, i32
from warploom.isa.fragments import accumulator_layout
from warploom.lang import Array
from warploom.operators.matmul.kernels.wgmma.feed import Feed
from warploom.operators.matmul.kernels.wgmma.spec import ROWS, Spec
from warploom.operators.matmul.kernels.wgmma.work import Item, Place
from warploom.operators.matmul.operands import SCALE_BLOCK

# Pieces of A and of B. The smallest products come first, as the tensor core truncates its sums.
# The three that are left out are below 2**-23 of the result.
_PIECE_PRODUCTS = ((1, 1), (0, 2), (2, 0), (0, 1), (1, 0), (0, 0))

Hook = Callable[[], None]


def fragment(dtype: Any, rows: int, columns: int, name: str) -> Array:
    """Held by a warpgroup as wgmma's sums are."""
    layout = accumulator_layout(8).tiled((rows, columns), "register")
    return lang.alloc(dtype, rows, columns, space="fragment", layout=layout, name=name)


class Multiplier:
    """One consumer. `member` is its place among those that share a tile."""

    def __init__(
        self,
        spec: Spec,
        ring: isa.Ring,
        feeds: tuple[Feed, Feed],
        place: Place,
        member: Any,
        block_scales: tuple[Any, Any],
    ) -> None:
        self.spec, self.ring, self.feeds, self.place = spec, ring, feeds, place
        self.member, self.block_scales = member, block_scales
        self.cursor = ring.cursor()

    def multiply(self, item: Item, meanwhile: Hook | None, issued: Hook) -> Array:
        """`meanwhile` runs beside the first step, and `issued` once the last has started."""
        t = self.spec.tiling
        self.sums = fragment(f32, t.row_blocks * ROWS, t.tile_n, "sums")
        if self.spec.sums == "running":
            self._running(item, meanwhile, issued)
        else:
            self._promoted(item, meanwhile, issued)
        return self.sums

    def _running(self, item: Item, meanwhile: Hook | None, issued: Hook) -> None:
        cursor, overlaps = self.cursor, self.ring.stages > 1
        previous = lang.alloc(i32)
        previous[()] = 0
        for step in lang.loops(step=item.steps):
            cursor.wait()
            isa.wgmma_fence()
            for block in range(self.spec.tiling.row_blocks):
                sums = self.sums[block * ROWS : (block + 1) * ROWS]
                isa.wgmma(sums, *self._operands(block), accumulate=step > 0)
            isa.wgmma_commit()
            if meanwhile:
                with lang.when(step == 0):
                    meanwhile()
            # One step stays in flight; the one before it has finished with its stage.
            isa.wgmma_wait(int(overlaps))
            self._release(*((previous[()], step > 0) if overlaps else (cursor.stage, True)))
            previous[()] = cursor.stage
            cursor.advance()
        issued()
        isa.wgmma_wait(0)
        if overlaps:
            self._release(previous[()])

    def _promoted(self, item: Item, meanwhile: Hook | None, issued: Hook) -> None:
        """While one consumer adds, the other has the tensor cores."""
        spec, cursor = self.spec, self.cursor
        blocks, groups = spec.tiling.row_blocks, spec.tiling.tile_n // 8
        partial = fragment(f32, ROWS, spec.tiling.tile_n, "partial")
        # A thread's registers, by group of 8 columns, upper or lower row, and column of a pair.
        totals = lang.alloc(f32, blocks, groups, 2, 2, over=self.sums)
        addends = lang.alloc(f32, groups, 2, 2, over=partial)
        for i, j in isa.elements(self.sums):
            self.sums[i, j] = 0.0
        scales = _BlockScales(self, item) if spec.sums == "scaled" else None
        if meanwhile:
            meanwhile()
        for step in lang.loops(step=item.steps):
            cursor.wait()
            for block in range(blocks):
                isa.wgmma_fence()
                for n, pieces in enumerate(_PIECE_PRODUCTS if spec.pieces > 1 else [(0, 0)]):
                    isa.wgmma(partial, *self._operands(block, *pieces), accumulate=n > 0)
                isa.wgmma_commit()
                isa.wgmma_wait(0)
                if block == blocks - 1:
                    self._release(cursor.stage)
                for h, g, e in lang.loops("unroll", h=2, g=groups, e=2):
                    factor = scales.factor(block, h) if scales else None
                    addend = addends[g, h, e]
                    totals[block, g, h, e] += addend if factor is None else addend * factor
                if scales:
                    scales.fetch(lang.minimum(step + 1, item.steps - 1), block)
            cursor.advance()
        issued()

    def _operands(
        self, block: int, left_piece: int = 0, right_piece: int = 0
    ) -> tuple[Array, Array]:
        spec, stage = self.spec, self.cursor.stage
        per_half = spec.tiling.row_blocks // spec.halves[0]
        row = (
            block // per_half * spec.outputs[0] + (self.member * per_half + block % per_half) * ROWS
        )
        left, right = self.feeds
        columns = right.tile(stage, right_piece)[: spec.tiling.tile_n]
        return left.tile(stage, left_piece)[row : row + ROWS], columns.T

    def _release(self, stage: Any, condition: Any = True) -> None:
        """Each warp tells every block that loads into this one."""
        t, place, lane = self.spec.tiling, self.place, isa.lane_index()
        if t.cluster_m * t.cluster_n == 1:
            with lang.when((lane == 0) & condition):
                self.ring.release(stage)
            return
        m, n = lane % t.cluster_m, lane // t.cluster_m
        with lang.when((n < t.cluster_n) & ((m == place.m) | (n == place.n)) & condition):
            self.ring.release(stage, place.rank_of(m=m, n=n))


class _BlockScales:
    """The scales of this thread's rows, each fetched as soon as the last has been used."""

    def __init__(self, multiplier: Multiplier, item: Item) -> None:
        self.item, self.blocks = item, multiplier.spec.tiling.row_blocks
        self.of_a, self.of_b = multiplier.block_scales
        top = item.origin[0] + multiplier.member * self.blocks * ROWS
        self.row = lang.let(top + isa.warp_index() % 4 * 16 + isa.lane_index() // 4, "row")
        self.held_a, self.held_b = lang.alloc(f32, self.blocks, 2), lang.alloc(f32)
        for block in range(self.blocks):
            self.fetch(0, block)

    def factor(self, block: int, h: Any) -> lang.Value:
        return self.held_a[block, h] * self.held_b[()]

    def fetch(self, step: Any, block: int) -> None:
        batch, k = self.item.batch, self.item.first + step
        for h in lang.loops("unroll", h=2):
            row = lang.minimum(self.row + block * ROWS + h * 8, self.of_a.shape[1] - 1)
            self.held_a[block, h] = self.of_a[batch, row, k]
        if block == self.blocks - 1:
            column = lang.minimum(self.item.origin[1] // SCALE_BLOCK, self.of_b.shape[2] - 1)
            self.held_b[()] = self.of_b[batch, k, column]
