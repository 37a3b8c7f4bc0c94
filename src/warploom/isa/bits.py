"""Work on the bits of a register: pairs of 16-bit floats, and what unpacks 4-bit numbers."""

from typing import Any

from warploom import ir, lang
from warploom.errors import Error
from warploom.ir.dtypes import bf16, f16, u16
from warploom.lang.values import Value, apply


def popcount(word: Any) -> Value:
    """How many of the 32 bits are set, as an i32."""
    return apply("popcount", word)


def lop3(a: Any, b: Any, c: Any, table: Any) -> Value:
    """Any bitwise function of three words, in one instruction.

    `table` is that function of 0xF0, 0xCC and 0xAA: `(a & b) | c` is `(0xF0 & 0xCC) | 0xAA`.
    """
    if not isinstance(fixed := getattr(getattr(table, "expr", None), "value", table), int):
        raise Error("the table of lop3 is fixed when the kernel is traced.")
    if not 0 <= fixed <= 0xFF:
        raise Error(f"the table of lop3 is from 0 to 0xFF, not {fixed}.")
    return apply("lop3", a, b, c, fixed)


def prmt(low: Any, high: Any, selector: Any) -> Value:
    """Four of the eight bytes of `high:low`. Nibble n of `selector` numbers byte n of the result.

    With a nibble's top bit set, the byte is eight copies of the chosen byte's sign.
    """
    return apply("prmt", low, high, selector)


class PackedFloats:
    """Arithmetic on a u32 that holds two 16-bit floats, the first in its low half.

    Each operation is one instruction, and rounds each half once, to nearest even.
    """

    def __init__(self, dtype: ir.DType) -> None:
        self._dtype = dtype

    def __repr__(self) -> str:
        return f"isa.{self._dtype}x2"

    def _apply(self, name: str, *operands: Any) -> Value:
        return apply(f"{self._dtype}x2.{name}", *operands)

    def pack(self, low: Any, high: Any) -> Value:
        """Rounds two numbers."""
        return self._apply("pack", low, high)

    def unpack(self, pair: Any) -> tuple[Value, Value]:
        low, high = (lang.bitcast(lang.cast(bits, u16), self._dtype) for bits in (pair, pair >> 16))
        return low, high

    def add(self, a: Any, b: Any) -> Value:
        return self._apply("add", a, b)

    def sub(self, a: Any, b: Any) -> Value:
        return self._apply("sub", a, b)

    def mul(self, a: Any, b: Any) -> Value:
        return self._apply("mul", a, b)

    def fma(self, a: Any, b: Any, c: Any) -> Value:
        """`a * b + c`."""
        return self._apply("fma", a, b, c)

    def minimum(self, a: Any, b: Any) -> Value:
        """NaN if either is NaN."""
        return self._apply("minimum", a, b)

    def maximum(self, a: Any, b: Any) -> Value:
        """NaN if either is NaN."""
        return self._apply("maximum", a, b)


f16x2, bf16x2 = PackedFloats(f16), PackedFloats(bf16)
