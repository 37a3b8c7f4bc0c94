"""A 4-bit product on a few tokens, with mma.sync: nearly all of it is reading the weights.

A block takes some rows of the weight, and its warps take turns along K. Codes go from global memory
straight to registers, and each warp stages its own tokens, so no warp waits for another until the
end. Codes are multiplied as exact integers, and each group's sum is scaled in float32.
"""

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from warploom import isa, lang
from warploom.ir.dtypes import f32, u8, u16, u32
from warploom.isa.policies import LINE_BYTES
from warploom.lang import Array, Value
from warploom.operators.quantized.kernels.unpacking import WORD_DEPTH, Unpacker, scale_value
from warploom.operators.quantized.packing import BLOCK_K, ROW_WORDS, Encoding, Packed
from warploom.tile.epilogue import Epilogue, EpilogueOperands
from warploom.tile.indexing import locate

TILE_ROWS = 16  # of the weight, in one mma
VECTOR = 8  # 16-bit elements in one cp.async
_BITS = {1: u8, 2: u16, 4: u32}


@dataclass(frozen=True, slots=True)
class MmaShape:
    """A block multiplies `rows` of the weight by `most_tokens`, in `warps` warps.

    Each warp has `stages` blocks of K on their way. With `gated`, half of the rows are values.
    At each step a warp also asks L2 for the block that it will load `ahead` steps later.
    """

    encoding: Encoding
    rows: int
    most_tokens: int
    warps: int
    stages: int
    gated: bool = False
    policy: str = ""
    ahead: int = 0

    @property
    def tokens(self) -> int:
        """The columns of the mmas."""
        return max(self.most_tokens, 8)

    @property
    def outputs(self) -> int:
        return self.rows // (1 + self.gated)


class BlockProduct:
    """One block's sums. `select` says which rows of which weight they are for."""

    def __init__(self, shape: MmaShape, x: Array) -> None:
        s, self.shape, self.x = shape, shape, x
        self.unpacker, self.tiles = Unpacker(s.encoding, x.dtype), s.rows // TILE_ROWS
        self.staged = lang.alloc(
            x.dtype, s.warps, s.stages, s.tokens, BLOCK_K, space="shared", name="tokens"
        )
        self.sums = lang.alloc(f32, self.tiles, s.tokens // 8, 2, 2, name="sums")
        # Each is by stage, by tile, and by the upper or the lower of a lane's two rows.
        held = s.stages, self.tiles, 2
        self.codes = lang.alloc(u32, *held, 4, name="codes")
        # A register each: packing two scales into one would wait for their loads.
        self.scales = lang.alloc(u32, *held, s.encoding.block_groups, name="scales")
        if s.encoding.zero_points:
            self.zeros = lang.alloc(u32, *held, s.encoding.block_groups, name="zeros")

    def select(self, weights: Sequence[Packed], first: Value, count: Any) -> None:
        """The outputs from `first` of `count`, of one matrix, or of a gate and a value apart."""
        self.weights, self.first, self.count = weights, first, count
        self.blocks, self.rows_each = weights[0].codes.shape[0], self.shape.rows // len(weights)
        lane = isa.lane_index()
        self.rows = [
            [self._row(TILE_ROWS * tile + 8 * h + lane // 4) for h in range(2)]
            for tile in range(self.tiles)
        ]
        self.lane_rows = [
            self._row((top + lane) % self.rows_each) for top in range(0, self.rows_each, 32)
        ]
        self.table_row = self._row(lane // 8 * TILE_ROWS % self.rows_each)

    def clear_unloaded_tokens(self) -> None:
        """The mmas read 8 tokens, even where fewer are ever loaded."""
        s, zeros = self.shape, lang.alloc(self.x.dtype, VECTOR, name="zeros")
        within = isa.lane_index() % 16 * VECTOR
        for e in range(VECTOR):
            zeros[e] = 0.0
        for stage, first in itertools.product(range(s.stages), range(s.most_tokens, s.tokens, 2)):
            row = self.staged[isa.warp_index(), stage, first + isa.lane_index() // 16]
            isa.copy(row[within : within + VECTOR], zeros)

    def prefetch(self, blocks: Value) -> None:
        """Brings the first `blocks` of K to L2. That is safe while the kernel before still runs."""
        blocks, rows_a_line = lang.minimum(blocks, self.blocks), LINE_BYTES // (4 * ROW_WORDS)
        for block, line in self._spread(blocks, self.rows_each // rows_a_line):
            for weight in self.weights:
                isa.prefetch(weight.codes[block, self._row(line * rows_a_line), 0:1])
        groups = blocks * self.shape.encoding.block_groups
        for group, tile in self._spread(groups, self.rows_each // TILE_ROWS):
            self._prefetch_tables(group, self._row(tile * TILE_ROWS))

    def load_first_weights(self) -> None:
        for stage in range(self.shape.stages):
            block = self._block(stage)
            with lang.when(block < self.blocks):
                for tile in range(self.tiles):
                    self._load_weights(stage, tile, block)

    def multiply(self, sources: list[tuple[Any, Any]]) -> None:
        """After `load_first_weights`. `sources` is as `token_slots` says."""
        s, self.sources = self.shape, sources
        for stage in range(s.stages):
            self._load_tokens(stage, self._block(stage))
        for tile, g, h, e in lang.loops("unroll", tile=self.tiles, g=s.tokens // 8, h=2, e=2):
            self.sums[tile, g, h, e] = 0.0
        for turn in lang.loops(turn=lang.ceil_div(self.blocks, s.warps * s.stages)):
            for stage in range(s.stages):
                block = lang.let(self._block(turn * s.stages + stage), "block")
                with lang.when(block < self.blocks):
                    self._step(stage, lang.let(block + s.warps * s.stages, "later"))
        isa.cp_async_wait(0)

    def token_slots(self) -> list[Any]:
        """The block's tokens that this lane loads. For each, `multiply` needs a row of `x`, and
        whether the token exists."""
        return [2 * lap + isa.lane_index() // 16 for lap in range(self.shape.most_tokens // 2)]

    def share(self) -> None:
        """Puts each warp's sums in shared memory, over its own stages, for `totals`."""
        s = self.shape
        self.shares = lang.alloc(
            f32, s.warps, s.tokens, s.stages * BLOCK_K // 2, space="shared", over=self.staged
        )
        isa.sync_warp()
        lane = isa.lane_index()
        for tile, g, h, e in lang.loops("unroll", tile=self.tiles, g=s.tokens // 8, h=2, e=2):
            token, row = 8 * g + 2 * (lane % 4) + e, TILE_ROWS * tile + 8 * h + lane // 4
            self.shares[isa.warp_index(), token, row] = self.sums[tile, g, h, e]
        isa.sync_threads()

    def outputs(self, tokens: Value, first: Value, count: Any) -> Any:
        """A traced loop over this thread's outputs: of so many tokens, from column `first`.

        Yields the block's token, the column, and its sum or its gate's and value's.
        """
        s, threads = self.shape, 32 * self.shape.warps
        for lap in lang.loops("unroll", lap=lang.ceil_div(s.most_tokens * s.outputs, threads)):
            number = lap * threads + isa.thread_index()
            token, row = lang.let(number // s.outputs), lang.let(number % s.outputs)
            column = lang.let(first + row, "column")
            with lang.when((token < lang.minimum(tokens, s.most_tokens)) & (column < count)):
                halves = range(0, s.rows, s.outputs)
                yield token, column, [self._total(token, half + row) for half in halves]

    def _total(self, token: Value, row: Value) -> Value:
        """Adds the warps' sums in a fixed order."""
        shares = (self.shares[warp, token, row] for warp in range(self.shape.warps))
        return functools.reduce(operator.add, shares)

    def _row(self, number: Any) -> Value:
        """The weight's row for the block's `number`-th. Those past the end repeat the last."""
        outputs = self.shape.outputs
        within = lang.minimum(self.first + number % outputs, self.count - 1)
        half = number // outputs if len(self.weights) == 1 else 0
        return lang.let(within + half * self.count, "row")

    def _block(self, number: Any) -> Value:
        """This warp's `number`-th block of K."""
        return number * self.shape.warps + isa.warp_index()

    def _spread(self, outer: Value, inner: int) -> Any:
        """A traced loop that deals pairs of indices out to the block's threads."""
        threads = 32 * self.shape.warps
        for turn in lang.loops(turn=lang.ceil_div(outer * inner - isa.thread_index(), threads)):
            number = lang.let(turn * threads + isa.thread_index())
            yield number // inner, number % inner

    def _load_weights(self, stage: int, tile: int, block: Value) -> None:
        weight = self.weights[tile * TILE_ROWS // self.rows_each]
        groups = self.shape.encoding.block_groups
        policy = isa.cache_policy(self.shape.policy) if self.shape.policy else None
        word = 4 * (isa.lane_index() % 4)
        for h, row in enumerate(self.rows[tile]):
            words = weight.codes[block, row, word : word + 4]
            isa.copy(self.codes[stage, tile, h], words, policy, once=True)
            for group in range(groups):
                scale = weight.scales[block * groups + group, row]
                self.scales[stage, tile, h, group] = lang.bitcast(
                    scale, _BITS[scale.dtype.size_bytes]
                )
                if weight.zeros:
                    self.zeros[stage, tile, h, group] = weight.zeros[block * groups + group, row]

    def _prefetch_block(self, block: Value) -> None:
        """A warp's loads share a few scoreboards, so more of them would not hide more latency."""
        groups = self.shape.encoding.block_groups
        with lang.when(block < self.blocks):
            for weight, row in itertools.product(self.weights, self.lane_rows):
                isa.prefetch(weight.codes[block, row, 0:1])
            self._prefetch_tables(block * groups + isa.lane_index() % groups, self.table_row)

    def _prefetch_tables(self, group: Value, row: Value) -> None:
        for weight in self.weights:
            for array in filter(None, (weight.scales, weight.zeros)):
                isa.prefetch(array[group, row : row + 1])

    def _load_tokens(self, stage: int, block: Value) -> None:
        within, staged = isa.lane_index() % 16 * VECTOR, self.staged[isa.warp_index(), stage]
        wanted = lang.let(block * (BLOCK_K // VECTOR) + isa.lane_index() % 16)
        in_row = lang.let(wanted < self.x.shape[1])
        vector = lang.let(lang.select(in_row, wanted, 0), "vector")
        with lang.when(block < self.blocks):
            for slot, (row, exists) in zip(self.token_slots(), self.sources, strict=True):
                target, source = staged[slot, within : within + VECTOR], self.x[row, vector]
                isa.cp_async(target, source, exists & in_row, inside=True)
        isa.cp_async_commit()

    def _step(self, stage: int, later: Value) -> None:
        """Multiplies a stage, and refills each part of it with block `later` once it is used."""
        s = self.shape
        isa.cp_async_wait(s.stages - 1)
        isa.sync_warp()
        tokens = lang.alloc(self.x.dtype, BLOCK_K, s.tokens, space="fragment", name="held")
        isa.ldmatrix(tokens, self.staged[isa.warp_index(), stage].T)
        isa.sync_warp()
        self._load_tokens(stage, later)
        if s.ahead:
            self._prefetch_block(lang.let(later + s.ahead * s.warps, "distant"))
        for tile in range(self.tiles):
            for group in range(s.encoding.block_groups):
                self._add_group(stage, tile, group, tokens)
            with lang.when(later < self.blocks):
                self._load_weights(stage, tile, later)

    def _add_group(self, stage: int, tile: int, group: int, tokens: Array) -> None:
        s, unpacker, depth = self.shape, self.unpacker, self.shape.encoding.group_size
        operand, pairs = unpacker.operand(TILE_ROWS, depth)
        for h in range(2):
            zero = self.zeros[stage, tile, h, group] if s.encoding.zero_points else None
            offset = unpacker.offset(zero)
            for word in range(depth // WORD_DEPTH):
                codes = self.codes[stage, tile, h, group * depth // WORD_DEPTH + word]
                for j, pair in enumerate(unpacker.pairs(codes, offset)):
                    pairs[word, j, h] = pair
        partial = lang.alloc(f32, TILE_ROWS, s.tokens, space="fragment", name="partial")
        addends = lang.alloc(f32, s.tokens // 8, 2, 2, over=partial)
        for i, j in isa.elements(partial):
            partial[i, j] = 0.0
        isa.mma(partial, operand, tokens[group * depth : (group + 1) * depth])
        for h in range(2):
            dtype = s.encoding.scale_dtype
            bits = lang.cast(self.scales[stage, tile, h, group], _BITS[dtype.size_bytes])
            scale = lang.let(scale_value(lang.bitcast(bits, dtype)), "scale")
            for g, e in lang.loops("unroll", g=s.tokens // 8, e=2):
                self.sums[tile, g, h, e] = lang.fma(
                    addends[g, h, e], scale, self.sums[tile, g, h, e]
                )


@dataclass(frozen=True, slots=True)
class MmaKernel:
    """`x` is [token, k / 8, 8] and the output [1, token, column].

    With `constant`, the weights are loaded before the kernel before has ended. With `early`, the
    next kernel may start as soon as that one has, and otherwise after the main loop.
    """

    name: ClassVar[str] = "quantized_mma"

    shape: MmaShape
    epilogue: Epilogue
    dependent: bool
    constant: bool
    early: bool

    def __call__(
        self, x: Array, weights: Sequence[Packed], out: EpilogueOperands, prefetch: Value
    ) -> None:
        s, (_, m, n) = self.shape, out.d.shape
        blocks = lang.ceil_div(n, s.outputs), lang.ceil_div(m, s.most_tokens)
        isa.launch(*blocks, threads=32 * s.warps, dependent=self.dependent)
        first_token = lang.let(isa.block_index("y") * s.most_tokens, "first_token")
        first, product = isa.block_index() * s.outputs, BlockProduct(s, x)
        product.clear_unloaded_tokens()
        tokens = [first_token + slot for slot in product.token_slots()]
        sources = [(lang.let(lang.minimum(row, m - 1)), row < m) for row in tokens]
        for rows in self._rows([weight.at(0) for weight in weights], first, n):
            product.select(*rows)
            self._start(product, prefetch)
            product.multiply(sources)
        if self.dependent and not self.early:
            isa.let_next_kernel_start()
        product.share()
        for token, column, sums in product.outputs(m - first_token, first, n):
            place = 0, first_token + token, column
            out.d[place] = out.output(self.epilogue, place, sums)

    def _rows(self, matrices: list[Packed], first: Value, n: Value) -> Iterator[tuple[Any, ...]]:
        """The arguments of `select`. Of weights that lie side by side, each is a traced branch."""
        if len(matrices) == 1 or self.shape.gated:
            yield matrices, first, n
            return
        widths = [matrix.codes.shape[1] for matrix in matrices]
        for number, within in locate(widths, first):
            yield [matrices[number]], within, widths[number]

    def _start(self, product: BlockProduct, prefetch: Value) -> None:
        if self.constant:
            product.load_first_weights()
        if self.dependent:
            product.prefetch(prefetch)
            isa.wait_for_previous_kernel()
            if self.early:
                isa.let_next_kernel_start()
        if not self.constant:
            product.load_first_weights()
