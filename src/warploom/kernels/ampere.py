"""GEMM and convolution by cp.async, ldmatrix and mma.sync: tensor cores on cards without wgmma.

On Hopper it is a candidate only for grouped convolutions, whose tiles are too small for wgmma.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from warploom import isa, lang
from warploom.errors import Error
from warploom.ir.dtypes import DType, f32
from warploom.isa.fragments import DEPTH_BYTES
from warploom.kernels.launching import LAUNCH_US, Argument, Contiguous
from warploom.kernels.plan import Plan, Strided
from warploom.kernels.products import ConvProduct, MatmulProduct, product_of, product_sizes
from warploom.kernels.repack import Copy, repack_all, repack_us
from warploom.kernels.settings import as_config, read_settings
from warploom.kernels.tiles import Tile, adding_us, block_count, split_counts, tiles_plan
from warploom.kernels.vectors import VECTOR_BYTES, vector_length
from warploom.lang import Array, Value
from warploom.problems import Config, Conv2d, Dot, Gpu, Matmul, Problem

_LINE_BYTES = 128  # a panel's depth, and the span of its swizzle
_SUM_PADDING = 8  # floats after each row of sums, so that a warp's stores use every bank
_SIDES = (16, 32, 64, 128, 256)
_ROUND_TRIP_US = 0.6


@dataclass(frozen=True, slots=True)
class Settings:
    """A block computes `rows` x `columns` outputs, and each warp `warp_rows` x `warp_columns`."""

    rows: int = 128
    columns: int = 64
    warp_rows: int = 32
    warp_columns: int = 32
    stages: int = 3
    split_k: int = 1


_SHAPES = (
    Settings(128, 256, 64, 64),
    Settings(128, 128, 64, 64),
    Settings(128, 128, 64, 32),
    Settings(128, 64, 64, 32),
    Settings(128, 64, 32, 32),
    Settings(64, 64, 32, 32, stages=4),
    Settings(128, 32, 32, 32),
    Settings(64, 16, 16, 16, stages=2),
    Settings(32, 64, 32, 16, stages=5),
    Settings(16, 64, 16, 16, stages=6),
)


def candidates(problem: Problem, gpu: Gpu, split_k: int) -> list[Config]:
    grouped = isinstance(problem, Conv2d) and problem.groups > 1
    if isinstance(problem, Dot) or (gpu.capability == (9, 0) and not grouped):
        return []
    return [
        as_config("mma", replace(settings, split_k=count))
        for settings in _SHAPES
        for count in (
            [split_k] if split_k else split_counts(problem, _shape(problem, settings), gpu, (1, 2))
        )
    ]


def estimate(problem: Problem, config: Config, gpu: Gpu) -> float:
    served, shape, splits = _served(problem, config, gpu)
    blocks, size = block_count(served, shape, splits), shape.dtype.size_bytes
    panels = math.ceil(product_sizes(served)[3] / (shape.depth * splits))
    per_sm = math.ceil(blocks / gpu.sms)
    resident = max(1, min(gpu.shared_bytes // shape.shared_bytes, 512 // shape.threads, per_sm))
    # Small warp tiles wait for ldmatrix, and on Hopper mma.sync has 0.6 of wgmma's rate.
    fed = min(0.85, 0.033 / (1 / shape.warp_rows + 1 / shape.warp_columns))
    rate = gpu.flops_per_us / gpu.sms * fed * (0.6 if gpu.capability == (9, 0) else 2 / size)
    multiplying = 2 * shape.rows * shape.columns * shape.depth / rate
    pieces = (shape.rows + shape.columns) * _LINE_BYTES / _piece_bytes(served)
    staging = pieces * (30 if isinstance(served, Conv2d) else 14) / 150e3
    finishing = shape.rows * shape.columns * 25 / 150e3
    computing = per_sm * (panels * math.hypot(multiplying, staging) + finishing)
    waiting = math.ceil(per_sm / resident) * math.ceil(panels / (shape.stages - 1)) * _ROUND_TRIP_US
    streaming = served.bytes_moved / (0.9 * gpu.bytes_per_us)
    busy = (computing**3 + waiting**3 + streaming**3) ** (1 / 3)
    return LAUNCH_US + busy + adding_us(served, splits, gpu) + _repacking_us(served, gpu)


def plan(problem: Problem, config: Config, operands: Mapping[str, Strided], gpu: Gpu) -> Plan:
    served, shape, splits = _served(problem, config, gpu)
    copies: list[Copy] = []
    if isinstance(served, Conv2d):
        served, inputs, length = _conv_inputs(served, operands, copies)
        engine = _Engine(shape, shape.dtype, (True, True), length, shape.dtype.is_fp8)
    else:
        inputs, along_k = _matmul_inputs(served, shape, operands, copies)
        length = VECTOR_BYTES // shape.dtype.size_bytes
        engine = _Engine(shape, served.b, along_k, length, _promotes(served))
    product = tiles_plan(served, engine, splits, inputs, operands, gpu)
    scratch = {c.dst.base: math.prod(c.dst.shape) * c.dst.dtype.size_bytes for c in copies}
    return Plan((*repack_all(copies, gpu), *product.steps), {**scratch, **product.scratch_bytes})


@dataclass(frozen=True, slots=True)
class _Shape:
    dtype: DType
    rows: int
    columns: int
    warp_rows: int
    warp_columns: int
    stages: int

    @property
    def depth(self) -> int:
        return _LINE_BYTES // self.dtype.size_bytes

    @property
    def threads(self) -> int:
        return 32 * (self.rows // self.warp_rows) * (self.columns // self.warp_columns)

    @property
    def shared_bytes(self) -> int:
        panels = self.stages * (self.rows + self.columns) * _LINE_BYTES
        return max(panels, self.rows * (self.columns + _SUM_PADDING) * f32.size_bytes)


@dataclass(frozen=True, slots=True)
class _Engine:
    """A stage is lines of 128 bytes, one for each row of the tile and one for each column.

    A factor that is contiguous `along_k` has its rows or columns in the lines. The other kind is
    cut into squares of 64, each with a line for every k, and ldmatrix turns them as it loads.
    With `promotes`, each panel is summed by itself and then added in float32.
    """

    name: ClassVar[str] = "mma_tiles"

    shape: _Shape
    b_dtype: DType
    along_k: tuple[bool, bool]
    length: int  # elements in one cp.async
    promotes: bool

    def __call__(self, tile: Tile) -> Array:
        shape, across = self.shape, self.shape.columns // self.shape.warp_columns
        extents = (shape.stages, shape.rows + shape.columns, shape.depth)
        layout = isa.Layout.swizzled(extents, shape.dtype.size_bytes)
        a_lines = lang.alloc(shape.dtype, *extents, space="shared", layout=layout)
        b_lines = lang.alloc(self.b_dtype, *extents, space="shared", layout=layout, over=a_lines)
        top = isa.warp_index() // across * shape.warp_rows
        left = isa.warp_index() % across * shape.warp_columns
        own = self._zeros()

        def fill(slot: Value, panel: Value) -> None:
            self._fill(tile, "a", a_lines[slot, : shape.rows], panel)
            self._fill(tile, "b", b_lines[slot, shape.rows :], panel)

        def use(slot: Value, panel: Value) -> None:
            part, step = (
                self._zeros() if self.promotes else own,
                shape.depth * DEPTH_BYTES // _LINE_BYTES,
            )
            for k in range(0, shape.depth, step):
                a = lang.alloc(shape.dtype, shape.warp_rows, step, space="fragment")
                b = lang.alloc(self.b_dtype, step, shape.warp_columns, space="fragment")
                isa.ldmatrix(a, self._window("a", a_lines[slot, : shape.rows], top, k, step))
                isa.ldmatrix(b, self._window("b", b_lines[slot, shape.rows :], left, k, step).T)
                isa.mma(part, a, b)
            if self.promotes:
                for i, j in isa.elements(part):
                    own[i, j] += _scaled(tile, part[i, j], top + i, left + j, panel)

        tile.pipeline(shape.stages, fill, use)
        padded = shape.columns + _SUM_PADDING
        sums = lang.alloc(f32, 1, shape.rows, padded, space="shared", over=a_lines)
        for i, j in isa.elements(own):
            sums[0, top + i, left + j] = own[i, j]
        return sums

    def _zeros(self) -> Array:
        sums = lang.alloc(f32, self.shape.warp_rows, self.shape.warp_columns, space="fragment")
        for i, j in isa.elements(sums):
            sums[i, j] = 0
        return sums

    def _window(self, factor: str, lines: Array, start: Value, k: int, step: int) -> Array:
        """A warp's rows or columns, by one instruction's depth."""
        count, side = (
            self.shape.warp_rows if factor == "a" else self.shape.warp_columns,
            self.shape.depth,
        )
        if self.along_k[factor == "b"]:
            return lines[start : start + count, k : k + step]
        first, offset = start // side * side + k, start // count % (side // count) * count
        return lines[first : first + step, offset : offset + count].T

    def _fill(self, tile: Tile, factor: str, lines: Array, panel: Value) -> None:
        (count, side), length, threads = lines.shape, self.length, self.shape.threads
        pieces = side // length
        for turn in lang.loops("unroll", turn=lang.ceil_div(count * pieces, threads)):
            number = turn * threads + isa.thread_index()
            line, offset = number // pieces, number % pieces * length
            along_k = self.along_k[factor == "b"]
            index, depth = (
                (line, offset) if along_k else (line // side * side + offset, line % side)
            )
            with lang.when(line < count):
                i, k = lang.let(tile.index(factor, index), "i"), lang.let(panel * side + depth, "k")
                target = lines[line, offset : offset + length]
                if isinstance(tile.product, ConvProduct):
                    array, (*at, c) = tile.product.locate(tile.given, factor, tile.batch, i, k)
                    c = c // length * length
                    isa.cp_async(target, array[*at, c : c + length], tile.inside(factor, i, k))
                else:
                    isa.cp_async(target, tile.run(factor, i, k, length, along_k))


def _scaled(tile: Tile, value: Value, i: Value, j: Value, panel: Value) -> Value:
    """A panel of FP8 is one block of its scales. Sums past the edge take the last ones."""
    if isinstance(tile.product, MatmulProduct) and tile.product.block_scaled:
        for factor, within, size in (("a", i, "m"), ("b", j, "n")):
            index = lang.minimum(tile.index(factor, within), tile.given[size] - 1)
            value *= tile.product.block_scale(tile.given, factor, tile.batch, index, panel)
    return value


def _matmul_inputs(
    problem: Matmul, shape: _Shape, operands: Mapping[str, Strided], copies: list[Copy]
) -> tuple[dict[str, Argument], tuple[bool, bool]]:
    """Appends to `copies` the repacking of any factor that cp.async and ldmatrix cannot follow."""
    inputs, full = product_of(problem).inputs(operands), VECTOR_BYTES // problem.a.size_bytes

    def prepare(name: str, factor: Strided, extent: int, seam: int) -> bool:
        turnable = not problem.a.is_fp8 and extent % shape.depth == 0
        if vector_length(factor) < full and turnable and vector_length(factor, 1, seam) == full:
            inputs[name] = Contiguous(factor, 1)
            return False
        if vector_length(factor) < full:
            batch, rows, k = factor.shape
            distinct = batch if factor.strides[0] else 1
            packed = Strided.packed(f"packed_{name}", factor.dtype, distinct, rows, k + -k % full)
            copies.append(Copy(replace(factor, shape=(distinct, rows, k)), packed))
            strides = (packed.strides[0] * (distinct > 1), *packed.strides[1:])
            factor = replace(packed, shape=factor.shape, strides=strides)
        inputs[name] = Contiguous(factor)
        return True

    a = prepare("a", operands["a"], shape.rows, 0)
    seam = problem.n - problem.out_columns
    b = prepare("b", operands["b"].permuted(0, 2, 1), shape.columns, seam)
    return inputs, (a, b)


def _conv_inputs(
    problem: Conv2d, operands: Mapping[str, Strided], copies: list[Copy]
) -> tuple[Conv2d, dict[str, Argument], int]:
    """The problem and its inputs once channels are last, and padded to whole copies."""
    length = _piece_bytes(problem) // problem.dtype.size_bytes
    padding = -problem.in_channels % length
    arrays = dict(operands)
    for name in ("x", "w"):
        *outer, channels = (given := operands[name]).shape
        if padding or vector_length(given) < length:
            arrays[name] = Strided.packed(f"packed_{name}", given.dtype, *outer, channels + padding)
            copies.append(Copy(given, arrays[name]))
    inputs = ConvProduct().inputs(arrays) | {name: Contiguous(arrays[name]) for name in "xw"}
    return replace(problem, in_channels=problem.in_channels + padding), inputs, length


def _piece_bytes(problem: Matmul | Conv2d) -> int:
    """What one cp.async moves. It must not straddle two groups, and those are not padded."""
    if isinstance(problem, Matmul) or problem.groups == 1:
        return VECTOR_BYTES
    return math.gcd(VECTOR_BYTES, problem.in_channels // problem.groups * problem.dtype.size_bytes)


def _repacking_us(problem: Matmul | Conv2d, gpu: Gpu) -> float:
    if isinstance(problem, Conv2d):
        size = problem.dtype.size_bytes
        awkward = not problem.channels_last or problem.in_channels * size % _piece_bytes(problem)
        moved = problem.batch * math.prod(problem.size) * problem.in_channels * size * bool(awkward)
    else:
        turned = {"a": problem.trans_a, "b": not problem.trans_b}
        moved = sum(
            problem.batch * extent * problem.k * problem.a.size_bytes
            for name, extent in (("a", problem.m), ("b", problem.n))
            if name in (problem.unaligned or "") or (problem.a.is_fp8 and turned[name])
        )
    return repack_us(2 * moved, gpu) if moved else 0.0


def _promotes(problem: Matmul | Conv2d) -> bool:
    if isinstance(problem, Conv2d):
        return problem.dtype.is_fp8
    return problem.a.is_fp8 and (problem.scale_a == "block" or not problem.fast_accumulate)


def _shape(problem: Matmul | Conv2d, settings: Settings) -> _Shape:
    dtype, s = problem.dtype if isinstance(problem, Conv2d) else problem.a, settings
    return _Shape(dtype, s.rows, s.columns, s.warp_rows, s.warp_columns, s.stages)


def _served(problem: Problem, config: Config, gpu: Gpu) -> tuple[Matmul | Conv2d, _Shape, int]:
    if isinstance(problem, Dot):
        raise Error("the mma family serves GEMMs and convolutions, not dot products.")
    allowed: dict[str, Any] = dict.fromkeys(("rows", "columns"), _SIDES)
    allowed |= dict.fromkeys(("warp_rows", "warp_columns"), _SIDES[:3])
    settings = read_settings(
        Settings, config, stages=range(2, 9), split_k=range(1, 1025), **allowed
    )
    shape = _shape(problem, settings)
    if shape.dtype == f32:
        raise Error("mma.sync has no float32 operands.")
    if _piece_bytes(problem) < 4:
        raise Error(
            "cp.async moves at least 4 bytes, and a group's channels are no multiple of that."
        )
    if not 32 <= shape.threads <= 256:
        raise Error(f"{config} does not make a block of 1 to 8 warps.")
    if _promotes(problem) and shape.warp_rows * shape.warp_columns > 32 * 32:
        raise Error(f"{config} has no registers left to promote FP8 sums in.")
    if isinstance(problem, Conv2d) and (shape.rows + shape.columns) * _LINE_BYTES > (
        16 * shape.threads * _piece_bytes(problem)
    ):
        raise Error(f"{config} gives each thread more of the image to gather than it can track.")
    if shape.shared_bytes > gpu.shared_bytes:
        raise Error(f"{config} needs more shared memory than the {gpu.name} has.")
    return problem, shape, settings.split_k
