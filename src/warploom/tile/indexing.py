"""Index arithmetic on sizes that are known only at launch, with no division.

A division by a variable takes some twenty instructions, which is more than a copy can afford. So
the host passes each divisor's reciprocal, and a quotient is one multiplication and one shift.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from warploom import ir, lang
from warploom.ir.dtypes import i32, i64, u32, u64
from warploom.lang import Value

_MOST_NARROW_POINTS = 2**31 - 2**16  # the margin lets the last block run past the end


class Divisor(NamedTuple):
    """A kernel parameter. The host makes it with `of`, and the kernel calls `divmod`."""

    value: Any
    reciprocal: Any
    shift: Any

    @staticmethod
    def of(value: int) -> "Divisor":
        # With this shift the reciprocal fits 32 bits, and is exact for dividends below 2**31.
        shift = 31 + (value - 1).bit_length()
        return Divisor(value, ir.const(lang.ceil_div(1 << shift, value), u32), shift)

    def divmod(self, dividend: Value) -> tuple[Value, Value]:
        """The dividend is not negative."""
        if dividend.dtype == i64:
            quotient = lang.let(dividend // self.value)
        else:
            product = lang.cast(lang.cast(dividend, u32), u64) * self.reciprocal
            quotient = lang.let(lang.cast(product >> self.shift, i32))
        remainder = lang.let(lang.cast(dividend - quotient * self.value, i32))
        return quotient, remainder


class Box(NamedTuple):
    """A kernel parameter: points in row-major order. A `wide` box has too many for 32 bits."""

    outermost: Any
    inner: tuple[Divisor, ...]
    wide: bool

    @staticmethod
    def of(extents: Sequence[int]) -> "Box":
        wide = math.prod(extents) > _MOST_NARROW_POINTS
        return Box(extents[0], tuple(map(Divisor.of, extents[1:])), wide)

    def point(self, group: Value, group_size: int = 1, place: Any = 0) -> tuple[Value, list[Value]]:
        """Whether point number `group * group_size + place` exists, and its indices."""
        number = lang.let(lang.cast(group, i64 if self.wide else i32) * group_size + place)
        indices: list[Value] = []
        for extent in reversed(self.inner):
            number, index = extent.divmod(number)
            indices.insert(0, index)
        exists = lang.let(number < self.outermost)
        return exists, [lang.cast(number, i32), *indices]


def within(array: lang.Array, indices: Sequence[Any]) -> Any:
    """Whether the leading dimensions of `array` have these indices."""
    inside: Any = True
    for index, extent in zip(indices, array.shape, strict=False):
        inside = (index >= 0) & (index < extent) & inside
    return inside


def locate(lengths: Sequence[Any], index: Any) -> Iterator[tuple[int, Any]]:
    """Which of runs laid end to end holds the index, and where in it. Each is a traced branch."""
    if len(lengths) == 1:
        yield 0, index
        return
    with lang.when(index < lengths[0]):
        yield 0, index
    with lang.otherwise():
        for number, within in locate(lengths[1:], index - lengths[0]):
            yield number + 1, within


def concatenated(vectors: Sequence[lang.Array], index: Any) -> Value:
    """An element of vectors that are laid end to end."""
    first, *rest = vectors
    if not rest:
        return first[index]
    length = first.shape[0]
    return lang.select(index < length, first[index], concatenated(rest, index - length))
