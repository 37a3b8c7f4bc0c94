"""The consumers' main loops: from the ring of stages to a float32 accumulator."""

from collections.abc import Callable
from typing import Any, NamedTuple

from warploom import isa, lang
from warploom.ir.dtypes import DType, f32
from warploom.isa.fragments import accumulator_layout
from warploom.lang import Array
from warploom.tile.cluster import ClusterCoordinate, Consumer, Stagger
from warploom.tile.pipeline import DeferredRelease
from warploom.tile.producer import Producer
from warploom.tile.scheduler import WorkTile
from warploom.tile.spec import ROWS, SCALE_BLOCK, GemmSpec

# Which pieces of A and of B are multiplied. The smallest products come first, since the tensor core
# truncates its sums. The three that are left out are below 2**-23 of the result.
_BF16X3_PRODUCTS = ((1, 1), (0, 2), (2, 0), (0, 1), (1, 0), (0, 0))

Hook = Callable[[], None]


class BlockScales(NamedTuple):
    """A kernel parameter. `a` is [batch, row, K / 128], and `b` is [batch, K / 128, N / 128].

    With a gated epilogue, B's values start at column `first_value`.
    """

    a: Any
    b: Any
    first_value: Any = None

    def of_b(self, batch: Any, block: Any, column: Any) -> lang.Value:
        return self.b[batch, block, column // SCALE_BLOCK]


def fragment(dtype: DType, rows: int, columns: int, name: str) -> Array:
    """Held by a warpgroup as wgmma's accumulator is."""
    layout = accumulator_layout(8).tiled((rows, columns), "register")
    return lang.alloc(dtype, rows, columns, space="fragment", layout=layout, name=name)


class MainLoop:
    """Owns the ring. `producers` are the left one and the right one."""

    def __init__(
        self,
        spec: GemmSpec,
        producers: tuple[Producer, Producer],
        block_scales: BlockScales | None = None,
    ) -> None:
        t = spec.tiling
        self.spec, self.producers, self.block_scales = spec, producers, block_scales
        self.coordinate = ClusterCoordinate(t)
        # Each warp of a team releases a stage in every block that it multicasts with.
        releases = 4 * t.team * (t.cluster_m + t.cluster_n - 1)
        self.ring = isa.Ring(t.stages, releases, sum(each.arrivals for each in producers))

    def start(self, consumer: Consumer) -> None:
        self.consumer, self.cursor = consumer, self.ring.cursor()

    def multiply(self, tile: WorkTile, beside_first: Hook | None, after_issue: Hook) -> Array:
        """This consumer's part of the tile's product. The tile has at least one step.

        `beside_first` runs beside the first step, and `after_issue` once the last has started.
        """
        t = self.spec.tiling
        accumulator = fragment(f32, t.row_blocks * ROWS, t.tile_n, "accumulator")
        if self.spec.accumulation == "running":
            self.accumulate(accumulator, tile, beside_first, after_issue)
        else:
            self.promote(accumulator, tile, beside_first, after_issue)
        return accumulator

    def accumulate(
        self, accumulator: Array, tile: WorkTile, beside_first: Hook | None, after_issue: Hook
    ) -> None:
        """The sums stay in the tensor core. `accumulator` may be narrower than the tile."""
        cursor, t = self.cursor, self.spec.tiling
        deferred = DeferredRelease(self.release) if self.ring.stages > 1 else None
        staggers = Stagger.pays(t, accumulator.view.extents[1])
        stagger = Stagger(t, self.consumer, tile.steps) if staggers else None
        for step in lang.loops(step=tile.steps):
            if stagger:
                stagger.before_step(step)
            cursor.wait()
            isa.wgmma_fence()
            for block in range(t.row_blocks):
                rows = accumulator[block * ROWS : (block + 1) * ROWS]
                isa.wgmma(rows, *self.operands(block, rows.shape[1]), accumulate=step > 0)
            isa.wgmma_commit()
            if beside_first:
                with lang.when(step == 0):
                    beside_first()
            if deferred:
                isa.wgmma_wait(1)
                deferred.exchange(cursor.stage, step > 0)
            else:
                isa.wgmma_wait(0)
                self.release(cursor.stage)
            cursor.advance()
        if stagger:
            stagger.after_last_step()
        after_issue()
        if deferred:
            deferred.finish()
        else:
            isa.wgmma_wait(0)

    def promote(
        self, accumulator: Array, tile: WorkTile, beside_first: Hook | None, after_issue: Hook
    ) -> None:
        """Adds up each step's sums in float32. While one consumer adds, the other multiplies."""
        spec, cursor, columns = self.spec, self.cursor, self.spec.tiling.tile_n
        blocks, groups = spec.tiling.row_blocks, columns // 8
        partial = fragment(f32, ROWS, columns, "partial")
        # A thread's registers, by group of 8 columns, upper or lower row, and column of a pair.
        totals = lang.alloc(f32, blocks, groups, 2, 2, over=accumulator)
        addends = lang.alloc(f32, groups, 2, 2, over=partial)
        for i, j in isa.elements(accumulator):
            accumulator[i, j] = 0.0
        scales = self.block_scales and _HeldScales(self, self.block_scales, tile)
        if beside_first:
            beside_first()
        for step in lang.loops(step=tile.steps):
            if scales:
                scales.begin(step)
            cursor.wait()
            for block in range(blocks):
                isa.wgmma_fence()
                for n, pieces in enumerate(_BF16X3_PRODUCTS if spec.pieces > 1 else [(0, 0)]):
                    isa.wgmma(partial, *self.operands(block, columns, *pieces), accumulate=n > 0)
                isa.wgmma_commit()
                factors = scales.factors(block) if scales else None
                isa.wgmma_wait(0)
                if block == blocks - 1:
                    self.release(cursor.stage)
                for h, g, e in lang.loops("unroll", h=2, g=groups, e=2):
                    addend = addends[g, h, e]
                    if factors:
                        addend *= factors[h, g * spec.halves[1] // groups]
                    totals[block, g, h, e] += addend
            cursor.advance()
        after_issue()

    def operands(
        self, block: int, columns: int, left_piece: int = 0, right_piece: int = 0
    ) -> tuple[Array, Array]:
        """The current stage's, for one of this consumer's blocks of 64 rows."""
        spec, stage = self.spec, self.cursor.stage
        blocks_per_half = spec.tiling.row_blocks // spec.halves[0]
        half, within = divmod(block, blocks_per_half)
        row = half * spec.outputs[0] + (self.consumer.member * blocks_per_half + within) * ROWS
        left, right = self.producers
        right_tile = right.tile(stage, right_piece)[:columns]
        return left.tile(stage, left_piece)[row : row + ROWS], right_tile.T

    def release(self, stage: Any, condition: Any = True) -> None:
        """Each warp tells every block that loads into this one, with one lane for each."""
        t, own, lane = self.spec.tiling, self.coordinate, isa.lane_index()
        if t.cluster_m * t.cluster_n == 1:
            with lang.when((lane == 0) & condition):
                self.ring.release(stage)
            return
        m, n = lane % t.cluster_m, lane // t.cluster_m
        with lang.when((n < t.cluster_n) & ((m == own.m) | (n == own.n)) & condition):
            self.ring.release(stage, own.rank_of(m=m, n=n))


class _HeldScales:
    """The block scales of this thread's rows, fetched a whole step before they are needed.

    The four lanes of a quad have the same rows, two in each block of 64. Each lane fetches the
    scale of one, which saves registers.
    """

    def __init__(self, loop: MainLoop, scales: BlockScales, tile: WorkTile) -> None:
        (a, b, first_value), lane = scales, isa.lane_index()
        blocks, self.halves = loop.spec.tiling.row_blocks, loop.spec.halves[1]
        top = tile.origin[0] + loop.consumer.member * blocks * ROWS + isa.warp_index() % 4 * 16
        row = top + lane // 2 % blocks * ROWS + lane % 2 * 8 + lane // 4
        self.sources = [a[tile.batch, lang.let(lang.minimum(row, a.shape[1] - 1), "row")]]
        for half in range(self.halves):
            column = (tile.origin[1] + (first_value if half else 0)) // SCALE_BLOCK
            self.sources.append(b[tile.batch, :, lang.let(lang.minimum(column, b.shape[2] - 1))])
        self.tile, self.fetched = tile, lang.alloc(f32, len(self.sources))
        self.products = lang.alloc(f32, self.halves)
        self._fetch(0)

    def begin(self, step: Any) -> None:
        for half in range(self.halves):
            self.products[half] = self.fetched[0] * self.fetched[1 + half]
        self._fetch(lang.minimum(step + 1, self.tile.steps - 1))

    def factors(self, block: int) -> Array:
        """By upper or lower row, and by gate or value."""
        factors = lang.alloc(f32, 2, self.halves)
        for h, half in lang.loops("unroll", h=2, half=self.halves):
            owner = isa.lane_index() // 4 * 4 + 2 * block + h
            factors[h, half] = isa.shuffle(self.products[half], owner)
        return factors

    def _fetch(self, step: Any) -> None:
        for n, source in enumerate(self.sources):
            self.fetched[n] = source[self.tile.first_step + step]
