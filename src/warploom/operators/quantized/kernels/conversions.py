"""Into and out of our packing: from a checkpoint's tensors, from float weights, and back to floats.

Each runs once for a weight, so these kernels take any strides and are written for plainness.
"""

import itertools
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

from warploom import isa, lang
from warploom.ir.dtypes import f32, i32, u8, u32
from warploom.lang import Array, Value
from warploom.operators.quantized.kernels.unpacking import scale_value
from warploom.operators.quantized.packing import (
    BLOCK_K,
    E2M1_VALUES,
    ROW_MULTIPLE,
    ROW_WORDS,
    SYMMETRIC_ZERO,
    Encoding,
    Packed,
    depth_of,
    place_of,
)
from warploom.tile.pipeline import wait_and_launch_dependents
from warploom.tile.vectors import move

_THREADS = ROW_MULTIPLE * ROW_WORDS
_LARGEST_CODE = 15
_E2M1_EXPONENT = 2  # of its largest value, 6

Layout = Literal["gptq_v1", "along_k", "awq", "mxfp4", "floats"]


class SourceWeight(NamedTuple):
    """A kernel parameter: a weight of `k` columns in another `layout`, viewed with N before K.

        layout               codes                      zeros
        along_k, gptq_v1     [E, N, K / 8]              [E, N / 8, groups]
        awq                  [E, N / 8, K]              [E, N / 8, groups]
        mxfp4                [E, N, K / 32, 16]
        floats               [E, N, K], to be rounded   [E, N, groups], a byte each

    `scales` is [E, N, groups]. Each serves `repeats` of our groups. With `order`, our column k is
    the source's column `order[k]`.
    """

    layout: Layout
    codes: Any
    scales: Any
    zeros: Any
    k: Any
    repeats: Any
    order: Any = None


@dataclass(frozen=True, slots=True)
class Pack:
    """A thread writes one word. Padding gets zeros."""

    name: ClassVar[str] = "pack_4_bit"

    encoding: Encoding

    def __call__(self, source: SourceWeight, packed: Packed) -> None:
        experts, blocks, rows, _ = packed.codes.shape
        isa.launch(rows // ROW_MULTIPLE, blocks, experts, threads=_THREADS)
        expert, block = isa.block_index("z"), isa.block_index("y")
        row, word = _row_and_word()
        n, last_group = source.scales.shape[1], source.scales.shape[2] - 1
        own_row = lang.let(lang.minimum(row, n - 1), "own_row")

        def group_of(k: Any) -> tuple[Value, Any]:
            """The scale and the zero point of our column k."""
            group = lang.let(
                lang.minimum(k // self.encoding.group_size // source.repeats, last_group)
            )
            zero = _zero(source, expert, own_row, group) if source.zeros else SYMMETRIC_ZERO
            return lang.let(source.scales[expert, own_row, group], "scale"), zero

        bits = lang.cast(0, u32)
        scale, zero = group_of(block * BLOCK_K + depth_of(word, 0))
        for nibble in range(8):
            k = lang.let(block * BLOCK_K + depth_of(word, nibble), "k")
            column = lang.minimum(k, source.k - 1)
            column = lang.let(source.order[column] if source.order else column, "column")
            if source.layout != "floats":
                code = _stored_code(source, expert, own_row, column)
            else:
                value = lang.let(lang.cast(source.codes[expert, own_row, column], f32), "value")
                is_int = self.encoding.format == "int4"
                code = _nearest_int4(value, scale, zero) if is_int else _nearest_e2m1(value, scale)
            code = lang.select((row < n) & (k < source.k), lang.cast(code, u32), 0)
            bits = lang.let(bits | code << 4 * nibble, "bits")
        packed.codes[expert, block, row, word] = lang.bitcast(bits, i32)

        with lang.when(word < self.encoding.block_groups):
            group = block * self.encoding.block_groups + word
            scale, zero = group_of(group * self.encoding.group_size)
            exists = (row < n) & (group * self.encoding.group_size < source.k)
            packed.scales[expert, group, row] = lang.select(exists, scale, 0)
            if packed.zeros:
                packed.zeros[expert, group, row] = lang.select(exists, zero, 0)


@dataclass(frozen=True, slots=True)
class FindScales:
    """A thread finds the scale of one group of `weight`, and its zero point if there are `zeros`.

    An infinity or a NaN makes its group's scale non-finite, so that it never turns into a number.
    """

    name: ClassVar[str] = "find_4_bit_scales"

    def __call__(
        self, weight: Array, scales: Array, group_size: Value, zeros: Array | None = None
    ) -> None:
        experts, n, groups = scales.shape
        isa.launch(lang.ceil_div(n * groups, _THREADS), experts, threads=_THREADS)
        number = lang.let(isa.block_index() * _THREADS + isa.thread_index())
        expert, row, group = isa.block_index("y"), number // groups, number % groups
        with lang.when(row < n):
            low, high = lang.alloc(f32, name="low"), lang.alloc(f32, name="high")
            low[()] = high[()] = 0.0
            first = lang.let(group * group_size)
            for k in lang.loops(k=lang.minimum(group_size, weight.shape[2] - first)):
                value = lang.let(lang.cast(weight[expert, row, first + k], f32))
                low[()], high[()] = lang.minimum(low[()], value), lang.maximum(high[()], value)
            largest = lang.let(lang.maximum(-low[()], high[()]), "largest")
            if scales.dtype == u8:
                exponent = lang.let(lang.cast(lang.bitcast(largest, u32) >> 23 & 0xFF, i32))
                fitted = lang.maximum(exponent - _E2M1_EXPONENT, 0)
                scales[expert, row, group] = lang.select(exponent == 0xFF, 0xFF, fitted)
            elif zeros is None:
                scales[expert, row, group] = largest / (_LARGEST_CODE / 2)
            else:
                scale = lang.let(lang.cast((high[()] - low[()]) / _LARGEST_CODE, scales.dtype))
                scales[expert, row, group] = scale
                zeros[expert, row, group] = _nearest_int4(-low[()], scale, 0)


@dataclass(frozen=True, slots=True)
class Dequantize:
    """A thread writes 8 neighbouring weights of `out`, which is [E, N, K] and dense."""

    name: ClassVar[str] = "dequantize_4_bit"

    encoding: Encoding

    def __call__(self, packed: Packed, out: Array, order: Array | None = None) -> None:
        experts, blocks, rows, _ = packed.codes.shape
        isa.launch(rows // ROW_MULTIPLE, blocks, experts, threads=_THREADS)
        expert, block = isa.block_index("z"), isa.block_index("y")
        row, eighth = _row_and_word()
        first = lang.let(block * BLOCK_K + 8 * eighth, "first")
        with lang.when((row < out.shape[1]) & (first < out.shape[2])):
            group = first // self.encoding.group_size
            scale = lang.let(scale_value(packed.scales[expert, group, row]), "scale")
            zero = lang.let(packed.zeros[expert, group, row]) if packed.zeros else SYMMETRIC_ZERO
            values = lang.alloc(out.dtype, 8, name="values")
            for e in range(8):
                word, nibble = place_of(8 * eighth + e)
                code = lang.let(packed.codes[expert, block, row, word] >> 4 * nibble & 0xF, "code")
                is_int = self.encoding.format == "int4"
                values[e] = (lang.cast(code - zero, f32) if is_int else _e2m1(code)) * scale
            if order is None:
                move(out[expert, row, first : first + 8], values)
            else:
                for e in range(8):
                    out[expert, row, order[first + e]] = values[e]


@dataclass(frozen=True, slots=True)
class GatherColumns:
    """`out[i, k] = x[i, order[k]]`. An entry of `order` that is no column is clamped."""

    name: ClassVar[str] = "gather_columns"

    dependent: bool

    def __call__(self, x: Array, order: Array, out: Array) -> None:
        m, k = out.shape
        isa.launch(m, lang.ceil_div(k, _THREADS), threads=_THREADS, dependent=self.dependent)
        wait_and_launch_dependents(self.dependent)
        row, column = isa.block_index(), isa.block_index("y") * _THREADS + isa.thread_index()
        with lang.when(column < k):
            out[row, column] = x[row, lang.minimum(lang.maximum(order[column], 0), k - 1)]


def _row_and_word() -> tuple[Value, Value]:
    row = isa.block_index() * ROW_MULTIPLE + isa.thread_index() // ROW_WORDS
    return lang.let(row, "row"), isa.thread_index() % ROW_WORDS


def _nibble(word: Value, position: Any) -> Value:
    return word >> 4 * position & 0xF


def _awq_position(row: Value) -> Value:
    """Nibble p holds row (0, 2, 4, 6, 1, 3, 5, 7)[p] of its eight."""
    return row % 8 // 2 + 4 * (row % 2)


def _stored_code(source: SourceWeight, expert: Value, row: Value, k: Value) -> Value:
    if source.layout == "awq":
        return _nibble(source.codes[expert, row // 8, k], _awq_position(row))
    if source.layout == "mxfp4":
        return _nibble(lang.cast(source.codes[expert, row, k // 32, k % 32 // 2], i32), k % 2)
    return _nibble(source.codes[expert, row, k // 8], k % 8)


def _zero(source: SourceWeight, expert: Value, row: Value, group: Value) -> Value:
    if source.layout == "floats":
        return lang.let(lang.cast(source.zeros[expert, row, group], i32), "zero")
    word = source.zeros[expert, row // 8, group]
    if source.layout == "gptq_v1":
        # GPTQModel subtracts the ones from the whole word, so a zero point of 0 has borrowed from
        # its neighbour. Adding them to the whole word undoes that too.
        word = lang.bitcast(lang.bitcast(word, u32) + 0x11111111, i32)
    return lang.let(
        _nibble(word, _awq_position(row) if source.layout == "awq" else row % 8), "zero"
    )


def _nearest_int4(value: Value, scale: Value, zero: Any) -> Value:
    steps = lang.let(lang.round(value / lang.cast(scale, f32)), "steps")
    steps = lang.select(steps == steps, steps, 0.0)  # 0 / 0 in a group of zeros
    return lang.cast(lang.minimum(lang.maximum(steps + zero, 0.0), _LARGEST_CODE), i32)


def _nearest_e2m1(value: Value, scale: Value) -> Value:
    """Ties go to the even code, and what is past 6 to 6."""
    size = lang.let(abs(value) / scale_value(scale), "size")
    code = lang.select(value < 0.0, 8, 0)
    for lower, pair in enumerate(itertools.pairwise(E2M1_VALUES)):
        middle = sum(pair) / 2
        code = code + lang.select(size >= middle if lower % 2 else size > middle, 1, 0)
    return code


def _e2m1(code: Value) -> Value:
    exponent, mantissa = code >> 1 & 3, code & 1
    halves = lang.select(exponent == 0, mantissa, (2 + mantissa) << exponent >> 1)
    size = 0.5 * lang.cast(halves, f32)
    return lang.select(code < 8, size, -size)
