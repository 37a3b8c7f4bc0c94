"""All that is compiled into one warp-specialised GEMM, and the sizes that follow from it.

wgmma multiplies a *left* tile, of rows in 64s, by a *right* one, of columns in 8s. Those are A and
B, or with `swap` B and A, so that a few rows of A waste no lanes.
"""

import functools
import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from warploom.errors import Error
from warploom.ir import DType
from warploom.ir.dtypes import f32
from warploom.tile.epilogue import Epilogue

ROWS = 64  # of one wgmma
SCALE_BLOCK = 128  # of K, and of N, that one block scale covers
PIECES = 3  # of bf16, that add up to a float32
MAX_CLUSTER = 8
MAX_ACCUMULATOR_REGISTERS = 192  # of a consumer's 232
BLOCK_SHARED_BYTES = 232448
# Below this, a block of the next kernel fits beside ours and starts while we finish.
HALF_SHARED_BYTES = 115712
_BOOKKEEPING_BYTES = 512  # barriers, and padding between buffers
_DEDICATED_INBOX_BYTES = 32768
_LONG_EPILOGUE = 20  # instructions for each output

# "running" sums stay in the tensor core. The others are added up in float32 after each step.
Accumulation = Literal["running", "promoted", "scaled", "bf16x3"]
# "tma" and "staged" pass through shared memory; "staged" suits rows that TMA cannot follow.
Route = Literal["tma", "staged", "direct"]


@dataclass(frozen=True, slots=True)
class Tiling:
    """How a block cuts up its work. Clusters share operands along m and n, and split K along k.

    With `pingpong` the two consumers take alternate tiles, so that one stores while the other
    multiplies. Otherwise they share each tile's rows.
    """

    tile_m: int
    tile_n: int
    tile_k: int
    stages: int
    consumers: int
    pingpong: bool = False
    swap: bool = False
    cluster_m: int = 1
    cluster_n: int = 1
    cluster_k: int = 1
    stream_k: bool = False

    @property
    def cluster(self) -> int:
        return self.cluster_m * self.cluster_n * self.cluster_k

    @property
    def team(self) -> int:
        """The consumers that work on one tile."""
        return 1 if self.pingpong else self.consumers

    @property
    def row_blocks(self) -> int:
        """How many wgmmas, one above the other, make a consumer's part of the tile."""
        return self.tile_m // self.team // ROWS

    @property
    def partials_shape(self) -> tuple[int, ...]:
        """One block's stream-K sums in memory: four at a time for each thread of each consumer."""
        return self.consumers, self.row_blocks, self.tile_n // 8, 128, 4


@dataclass(frozen=True, slots=True)
class Operand:
    """A or B. It is contiguous along K unless `transposed`; an `image` is read by im2col.

    With `widths`, it is that many separate arrays, of so many lines each. The lines of a `gathered`
    one lie anywhere, so three warps load them with cp.async.
    """

    dtype: DType
    transposed: bool = False
    image: bool = False
    constant: bool = False
    policy: str = ""
    widths: tuple[int, ...] = ()
    gathered: bool = False


@dataclass(frozen=True, slots=True)
class Output:
    """The output, and the types of what is added to it. A scale is "none", "tensor" or "row"."""

    epilogue: Epilogue
    route: Route = "tma"
    column_major: bool = False
    bias: DType | None = None
    c: DType | None = None
    c_by_tma: bool = False  # C is laid out as the output is, and TMA can follow it
    scale_a: str = "none"
    scale_b: str = "none"
    policy: str = ""
    whole_rows: bool = False  # a tile's rows leave uncut, which writes fewer parts of sectors


def padded_lines(needed: int, operand: Operand) -> int:
    """A transposed tile is loaded with lines to spare, since narrow boxes are slow."""
    if not operand.transposed:
        return needed
    return needed + -needed % min(64, 1 << (needed - 1).bit_length())


def most_accumulator_registers(out: DType, residual: bool) -> int:
    """The most that a thread can keep. Storing FP8, which stmatrix cannot, takes many others."""
    return (96 if residual else 128) if out.is_fp8 else MAX_ACCUMULATOR_REGISTERS


class Chunk(NamedTuple):
    """64 rows of a consumer's outputs, that leave together."""

    row: int
    column: int
    width: int


@dataclass(frozen=True)
class GemmSpec:
    """Raises `Error` if the tiling cannot be built.

    `reserved_bytes` of shared memory are for the kernel's own use, such as its scheduler's tables.
    """

    tiling: Tiling
    a: Operand
    b: Operand
    accumulation: Accumulation
    output: Output
    reserved_bytes: int = 0

    def __post_init__(self) -> None:
        for holds, reason in self._rules():
            if not holds:
                raise Error(f"this tiling cannot be built: {reason}.")
        most = self._most_accumulator_registers()
        if self.accumulator_registers > most:
            raise Error(
                f"a {self.tiling.tile_m}x{self.tiling.tile_n} tile keeps "
                f"{self.accumulator_registers} registers of sums in each thread, and {most} fit."
            )
        if self.shared_bytes > BLOCK_SHARED_BYTES:
            raise Error(
                f"{self.tiling.stages} stages of this tile need {self.shared_bytes} bytes of "
                f"shared memory, and a block has {BLOCK_SHARED_BYTES}."
            )

    def _most_accumulator_registers(self) -> int:
        """Less where the rest of the work is known to make the assembler spill."""
        t, epilogue = self.tiling, self.output.epilogue
        most = most_accumulator_registers(epilogue.out, self.output.c is not None)
        if t.consumers == 3:
            return min(most, 80 if t.stream_k or self.accumulation != "running" else 100)
        if t.stream_k or self.accumulation == "bf16x3" or self._threads_load_c:
            return min(most, 128)
        crowded = epilogue.out == f32 or epilogue.instructions >= _LONG_EPILOGUE
        return min(most, 144) if crowded else most

    def _rules(self) -> list[tuple[bool, str]]:
        t, (left, right) = self.tiling, self.operands
        row_halves, column_halves = self.halves
        depth_bytes = t.tile_k * self.a.dtype.size_bytes
        rules = [
            (t.tile_m % (ROWS * t.team * row_halves) == 0, "each consumer takes rows in 64s"),
            (t.tile_n % (8 * column_halves) == 0, "columns come in 8s"),
            (depth_bytes in [32 << n for n in range(6)], "a step is 32, 64, ... 1024 bytes deep"),
            (t.cluster <= MAX_CLUSTER, f"a cluster has at most {MAX_CLUSTER} blocks"),
            (t.consumers == 2 or not t.pingpong, "ping-pong takes two consumers"),
            (t.pingpong + t.stream_k + (t.cluster_k > 1) < 2, "ping-pong and splits do not mix"),
            (
                self.accumulation != "promoted" or t.tile_k <= SCALE_BLOCK,
                "FP8 is promoted every 128 of K",
            ),
        ]
        if self.output.whole_rows:
            plain = self.output.route == "tma" and not self.stores_transposed and t.cluster_k == 1
            rules.append((plain, "whole rows need an aligned row-major output and no split"))
        if self.accumulation == "scaled":
            fits = t.tile_k == SCALE_BLOCK and SCALE_BLOCK % t.tile_n == 0 and not t.swap
            rules.append((fits, "a step of a tile must lie within one block of B's scales"))
            rules.append((t.row_blocks <= 2, "a consumer holds the scales of at most 128 rows"))
        sides = zip((left, right), (t.tile_m, t.tile_n), self.halves, self.sharers, strict=True)
        for operand, extent, halves, sharers in sides:
            lines = t.tile_k if operand.transposed else extent // halves
            rules.append((lines >= 8 * sharers, "blocks share a tile in eights of lines"))
            if operand.transposed and halves > 1:
                rules.append((extent % 128 == 0, "a transposed gate is a multiple of 64 wide"))
        return rules

    @property
    def a_side(self) -> int:
        """0 if A is the left operand, and 1 if it is the right."""
        return int(self.tiling.swap)

    @property
    def b_side(self) -> int:
        return 1 - self.a_side

    @property
    def operands(self) -> tuple[Operand, Operand]:
        """Left and right."""
        return (self.b, self.a) if self.tiling.swap else (self.a, self.b)

    @property
    def halves(self) -> tuple[int, int]:
        """A gated epilogue cuts B's side of the tile in two: the gate, then the value."""
        count = 1 + self.output.epilogue.gated
        return (count, 1) if self.tiling.swap else (1, count)

    @property
    def sharers(self) -> tuple[int, int]:
        """How many blocks of a cluster need the same left tile, and the same right one."""
        return self.tiling.cluster_n, self.tiling.cluster_m

    @property
    def outputs(self) -> tuple[int, int]:
        """The rows and columns of a tile that are stored."""
        return self.tiling.tile_m // self.halves[0], self.tiling.tile_n // self.halves[1]

    @property
    def consumer_rows(self) -> int:
        """How many of those rows one consumer stores."""
        return self.outputs[0] // self.tiling.team

    @property
    def planes(self) -> int:
        """How many arrays each output is stored to."""
        return 1 + self.output.epilogue.keeps

    @property
    def pieces(self) -> int:
        return PIECES if self.accumulation == "bf16x3" else 1

    @property
    def accumulator_registers(self) -> int:
        partial = self.accumulation != "running"
        return (self.tiling.row_blocks + partial) * self.tiling.tile_n // 2

    @property
    def stores_transposed(self) -> bool:
        """Whether the output is contiguous down the tile's columns."""
        return self.tiling.swap != self.output.column_major

    @property
    def stores_pairs(self) -> bool:
        """Whether FP8 outputs reach shared memory two at a time."""
        return self.output.epilogue.out.is_fp8 and not (self.stores_transposed or self.output.c)

    @functools.cached_property
    def chunk_width(self) -> int:
        t, columns = self.tiling, self.outputs[1]
        if self.output.whole_rows:
            return columns
        widest = 128 if self.stores_pairs else min(64, 128 // self.output.epilogue.out.size_bytes)
        if self.output.c and not self.output.c_by_tma and t.row_blocks > 1:
            widest = min(widest, 32)  # a chunk's loads of C are all in flight at once
        if t.cluster_k > 1:  # narrow enough that each block has some to finish
            stacked = t.tile_m // self.halves[0] // ROWS
            while widest > 16 and stacked * (columns // widest) < t.cluster_k:
                widest //= 2
            # Narrower chunks may deal the tile out more evenly.
            if widest > 32 and self._inbox_bytes(32) > _DEDICATED_INBOX_BYTES:
                widest = min(widest, 32, key=self._largest_share)
        by_threads = self.output.route == "staged" and not self.stores_transposed
        return math.gcd(widest, columns) if by_threads else min(widest, columns)

    def _largest_share(self, width: int) -> int:
        """The most columns of 64 rows that one block of a split finishes, and 4 for each chunk."""
        (rows, columns), ways = self.outputs, self.tiling.cluster_k
        costs = [4 + min(width, columns - at) for at in range(0, columns, width)] * (rows // ROWS)
        return max(sum(costs[k::ways]) for k in range(ways))

    @functools.cached_property
    def chunks(self) -> tuple[Chunk, ...]:
        rows, columns = self.consumer_rows, self.outputs[1]
        return tuple(
            Chunk(row, column, min(self.chunk_width, columns - column))
            for row in range(0, rows, ROWS)
            for column in range(0, columns, self.chunk_width)
        )

    def parts_of(self, chunk: Chunk) -> list[tuple[int, int]]:
        """Where a consumer's sums for a chunk start: one place, or the gate's and the value's."""
        rows, columns = self.consumer_rows, self.outputs[1]
        return [
            (chunk.row + down * rows, chunk.column + across * columns)
            for down in range(self.halves[0])
            for across in range(self.halves[1])
        ]

    @property
    def route(self) -> Route:
        narrowest = math.gcd(self.chunk_width, self.outputs[1], 64)
        too_narrow = narrowest * self.output.epilogue.out.size_bytes < 16
        return "direct" if too_narrow and not self.stores_transposed else self.output.route

    @property
    def stages_c(self) -> bool:
        """Whether TMA brings C to the very slots that the outputs leave from."""
        whole_tiles = self.tiling.cluster_k == 1 and not self.tiling.stream_k
        return self.output.c_by_tma and self.route == "tma" and whole_tiles

    @property
    def _threads_load_c(self) -> bool:
        """Each element then has an address of its own, and those take many registers."""
        return self.output.c is not None and not self.stages_c

    @functools.cached_property
    def loaded_lines(self) -> tuple[int, int]:
        """The lines of each side that are loaded."""
        return self.tiling.tile_m, padded_lines(self.tiling.tile_n, self.operands[1])

    @functools.cached_property
    def stage_bytes(self) -> tuple[int, int]:
        """Of the left tile and of the right."""
        line = self.pieces * self.tiling.tile_k * self.a.dtype.size_bytes
        return self.loaded_lines[0] * line, self.loaded_lines[1] * line

    @property
    def owned_chunks(self) -> int:
        """The most chunks that one block of a split finishes."""
        return self._owned_chunks(self.chunk_width)

    def _owned_chunks(self, width: int) -> int:
        rows, columns = self.outputs
        chunks = rows // ROWS * math.ceil(columns / width)
        return math.ceil(chunks / self.tiling.cluster_k)

    @property
    def inbox_bytes(self) -> int:
        """What the other blocks of a split send to one."""
        return self._inbox_bytes(self.chunk_width)

    def _inbox_bytes(self, width: int) -> int:
        sums = ROWS * width * math.prod(self.halves)
        return self._owned_chunks(width) * (self.tiling.cluster_k - 1) * sums * 4

    @property
    def inbox_reuses_stages(self) -> bool:
        return self.inbox_bytes > _DEDICATED_INBOX_BYTES

    @functools.cached_property
    def slots(self) -> int:
        """How many chunks each consumer can have on their way out."""
        if self.route == "direct":
            return 0
        needed = self._fixed_bytes + self._slot_bytes
        room = HALF_SHARED_BYTES if needed <= HALF_SHARED_BYTES else BLOCK_SHARED_BYTES
        sent = -(-len(self.chunks) // self.tiling.cluster_k) * self.planes
        useful = sent if self.route == "tma" else 1
        return max(1, min(useful, (room - self._fixed_bytes) // self._slot_bytes))

    @property
    def shared_bytes(self) -> int:
        return self._fixed_bytes + self.slots * self._slot_bytes

    @property
    def registers(self) -> tuple[int, int] | None:
        """A producer's and a consumer's, where an even share is too few for the sums."""
        if self.tiling.consumers == 3:
            return 56, 152
        epilogue = self.output.epilogue
        few = 88 if epilogue.out == f32 else 96
        if epilogue.instructions >= _LONG_EPILOGUE:
            few = 32
        if self.tiling.consumers == 2 and self._threads_load_c and self.accumulator_registers > 64:
            return 40, 232
        if self.tiling.consumers == 1 or self.accumulator_registers <= few:
            return None
        roomy = self.accumulator_registers <= 144 or self.a.gathered
        return (72, 216) if roomy else (40, 232)

    @property
    def warps(self) -> int:
        """Only whole warpgroups can trade registers, so the producers may have idle warps."""
        producers = 4 if self.registers or self.a.gathered else 2
        return 4 * self.tiling.consumers + producers

    @property
    def blocks_per_sm(self) -> int:
        few_registers = self.accumulator_registers <= {1: 96, 2: 32, 3: 0}[self.tiling.consumers]
        return 2 if few_registers and self.shared_bytes <= HALF_SHARED_BYTES else 1

    @property
    def _slot_bytes(self) -> int:
        return self.tiling.consumers * ROWS * self.chunk_width * self.output.epilogue.out.size_bytes

    @functools.cached_property
    def _fixed_bytes(self) -> int:
        t, output = self.tiling, self.output
        small, large = sorted(t.stages * size for size in self.stage_bytes)
        inbox = self.inbox_bytes
        tiles = small + (max(large, inbox) if self.inbox_reuses_stages else large + inbox)
        lengths = (t.row_blocks * ROWS, t.tile_n)
        vectors = lengths[self.a_side] * (output.scale_a == "row")
        vectors += lengths[self.b_side] * ((output.scale_b == "row") + (output.bias is not None))
        barriers = _BOOKKEEPING_BYTES + 16 * t.stages
        return tiles + -tiles % 1024 + t.consumers * vectors * 4 + barriers + self.reserved_bytes
