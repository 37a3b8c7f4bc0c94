"""Numbering the points of a box whose sizes are known only at launch, with no division.

A division by a variable takes some twenty instructions, which is more than a copy can afford. So
the host passes each divisor's reciprocal, and a quotient is one multiplication and one shift.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from warploom import lang
from warploom.ir.dtypes import i32, i64, u32, u64
from warploom.lang import Value
from warploom.library.launching import Argument, Typed
from warploom.library.problem import MAX_SIZE


def divisors(**values: int) -> dict[str, Argument]:
    """The arguments with which `divide` divides by each of these positive numbers."""
    arguments: dict[str, Argument] = {}
    for name, value in values.items():
        # With this shift the reciprocal fits 32 bits, and is exact for dividends below 2**31.
        shift = 31 + (value - 1).bit_length()
        arguments[name] = value
        arguments[f"{name}_reciprocal"] = Typed(-(-(1 << shift) // value), u32)
        arguments[f"{name}_shift"] = shift
    return arguments


def divide(dividend: Value, arguments: Mapping[str, Any], name: str) -> tuple[Value, Value]:
    """`divmod` of a number that is not negative by the divisor called `name`."""
    if dividend.dtype == i64:
        quotient = lang.let(dividend // arguments[name])
    else:
        wide = lang.cast(lang.cast(dividend, u32), u64) * arguments[f"{name}_reciprocal"]
        quotient = lang.let(lang.cast(wide >> arguments[f"{name}_shift"], i32))
    remainder = lang.let(lang.cast(dividend - quotient * arguments[name], i32))
    return quotient, remainder


@dataclass(frozen=True, slots=True)
class Box:
    """Points in row-major order. A `wide` box has too many to number in 32 bits."""

    rank: int
    wide: bool

    @staticmethod
    def of(extents: Sequence[int]) -> tuple["Box", dict[str, Argument]]:
        """The box of these positive extents, and the arguments that describe it to a kernel."""
        inner = {f"extent{axis}": extent for axis, extent in enumerate(extents) if axis}
        box = Box(len(extents), math.prod(extents) > MAX_SIZE)
        return box, {"extent0": extents[0], **divisors(**inner)}

    def point(
        self, arguments: Mapping[str, Any], group: Value, group_size: int = 1, within: Any = 0
    ) -> tuple[Value, list[Value]]:
        """Whether point number `group * group_size + within` exists, and its indices."""
        number = lang.let(lang.cast(group, i64 if self.wide else i32) * group_size + within)
        indices: list[Value] = []
        for axis in range(self.rank - 1, 0, -1):
            number, index = divide(number, arguments, f"extent{axis}")
            indices.insert(0, index)
        exists = lang.let(number < arguments["extent0"])
        return exists, [lang.cast(number, i32), *indices]


def within(array: lang.Array, indices: Sequence[Any]) -> Any:
    """Whether the leading dimensions of `array` have these indices."""
    inside: Any = True
    for index, extent in zip(indices, array.shape, strict=False):
        inside = (index >= 0) & (index < extent) & inside
    return inside
