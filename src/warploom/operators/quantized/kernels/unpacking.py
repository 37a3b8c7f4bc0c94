"""From packed words to tensor-core operands, in registers."""

from collections.abc import Callable
from typing import Any

from warploom import isa, lang
from warploom.ir.dtypes import DType, bf16, f16, f32, u8, u16, u32
from warploom.isa import fragments
from warploom.lang import Array, Value
from warploom.operators.quantized.packing import SYMMETRIC_ZERO, Encoding

WORD_DEPTH = 32  # of K, that one word of each of four lanes covers

_BOTH_HALVES = 0x00010001
_AND_THEN_OR = (0xF0 & 0xCC) | 0xAA
# The floats 128 and 1024, whose last place is 1: with a code in their low bits they are sums.
_MAGIC = {bf16: 0x4300, f16: 0x6400}
# Where E2M1's three magnitude bits go, and the power of two that then mends the exponent's bias.
_E2M1_SHIFT = {bf16: 6, f16: 9}
_E2M1_FACTOR = {bf16: 0x7E80, f16: 0x7400}

Pairs = Callable[[Value], Value]


class Unpacker:
    """Turns words into pairs of `dtype`. Before scaling they are small numbers, and exact."""

    def __init__(self, encoding: Encoding, dtype: DType) -> None:
        self.encoding, self.dtype = encoding, dtype
        self.x2 = isa.bf16x2 if dtype == bf16 else isa.f16x2

    def operand(self, rows: int, depth: int) -> tuple[Array, Array]:
        """An A fragment of a warp's 16 rows or a warpgroup's 64, and its registers.

        Those are by word, by pair within the word, and by the upper or the lower row.
        """
        layout = fragments.a_layout(self.dtype, rows).tiled((rows, depth), "register")
        held = lang.alloc(self.dtype, rows, depth, space="fragment", layout=layout, name="weights")
        return held, lang.alloc(u32, depth // WORD_DEPTH, 4, 2, over=held, name="pairs")

    def offset(self, zero_point: Value | None) -> Any:
        """What `pairs` subtracts, for a group with this zero point."""
        if zero_point is None:
            return _word((_MAGIC[self.dtype] + SYMMETRIC_ZERO) * _BOTH_HALVES)
        return lang.let((lang.cast(zero_point, u32) + _MAGIC[self.dtype]) * _BOTH_HALVES, "offset")

    def pairs(self, word: Value, offset: Any) -> list[Value]:
        """The word's four pairs, without their scale."""
        if self.encoding.format == "mxfp4":
            return [self._e2m1_pair(word, 4 * j) for j in range(4)]
        mask, magic = _word(0xF * _BOTH_HALVES), _word(_MAGIC[self.dtype] * _BOTH_HALVES)
        biased = (isa.lop3(word >> 4 * j, mask, magic, _AND_THEN_OR) for j in range(4))
        return [self.x2.sub(pair, offset) for pair in biased]

    def scaling(self, scale: Value) -> Pairs:
        """The function that multiplies a pair by a stored scale, and rounds it to `dtype`."""
        x2 = self.x2
        if scale.dtype == self.dtype:
            both = lang.let(lang.cast(lang.bitcast(scale, u16), u32) * _BOTH_HALVES, "scale")
            return lambda pair: x2.mul(pair, both)
        wide = lang.let(scale_value(scale), "scale")
        head = lang.let(x2.pack(wide, wide), "head")
        if scale.dtype == u8 or (scale.dtype, self.dtype) == (bf16, f16):  # `dtype` has its digits
            return lambda pair: x2.mul(pair, head)
        # A rounded scale would shift a whole group one way, so its remainder is multiplied too.
        rest = lang.let(wide - x2.unpack(head)[0])
        tail = lang.let(x2.pack(rest, rest), "tail")

        def scaled(pair: Value) -> Value:
            pair = lang.let(pair, "pair")
            return x2.fma(pair, head, x2.mul(pair, tail))

        return scaled

    def _e2m1_pair(self, word: Value, position: int) -> Value:
        shift = _E2M1_SHIFT[self.dtype]
        magnitude = _shifted(word, shift - position) & _word((7 << shift) * _BOTH_HALVES)
        sign, sign_mask = _shifted(word, 12 - position), _word(0x8000 * _BOTH_HALVES)
        tiny = isa.lop3(sign, sign_mask, magnitude, _AND_THEN_OR)
        return self.x2.mul(tiny, _word(_E2M1_FACTOR[self.dtype] * _BOTH_HALVES))


def scale_value(stored: Value) -> Value:
    """A stored scale in float32. A byte s is 2^(s - 127), and 255 is NaN."""
    if stored.dtype != u8:
        return lang.cast(stored, f32)
    bits = lang.maximum(lang.cast(stored, u32) << 23, _word(1 << 22))  # 2^-127 is subnormal
    power = lang.let(lang.bitcast(bits, f32), "power")
    return lang.fma(power, 0.0, power)


def _shifted(word: Value, left: int) -> Value:
    return word << left if left >= 0 else word >> -left


def _word(bits: int) -> Value:
    return lang.cast(bits, u32)
