"""Where each element of a tile lives: in memory, or in one register of one thread.

An index is written in mixed radix, and each of its digits steps along one axis. A wgmma
accumulator of 64 x N, for example, is

    rows     (4, 32, thread) (2, 2, register) (8, 4, thread)
    columns  (N/8, 4, register) (4, 1, thread) (2, 1, register)

so row 27 = 1*16 + 1*8 + 3 and column 13 = 1*8 + 2*2 + 1 is register 2 + 4 + 1 = 7 of thread
32 + 12 + 2 = 46.
"""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from warploom.errors import Error

Axis = Literal["memory", "thread", "register"]
SWIZZLES = (0, 32, 64, 128)


class Digit(NamedTuple):
    extent: int
    stride: int
    axis: Axis = "memory"


@dataclass(frozen=True, slots=True, init=False)
class Layout:
    """The digits of each dimension, most significant first. Strides count elements.

    `replicas` are thread digits that no index selects: each such thread holds a copy. `opaque`
    names an element order that the hardware leaves unspecified, as wmma's is; only instructions
    may touch such a fragment.
    """

    dims: tuple[tuple[Digit, ...], ...]
    replicas: tuple[Digit, ...]
    swizzle_bytes: int
    opaque: str | None

    def __init__(
        self,
        dims: Sequence[Sequence[Sequence[Any]]],
        replicas: Sequence[Sequence[Any]] = (),
        swizzle_bytes: int = 0,
        opaque: str | None = None,
    ) -> None:
        if swizzle_bytes not in SWIZZLES:
            raise Error(f"a swizzle spans 32, 64 or 128 bytes, not {swizzle_bytes}.")
        object.__setattr__(self, "dims", tuple(_normalised(dim) for dim in dims))
        object.__setattr__(self, "replicas", _normalised(replicas))
        object.__setattr__(self, "swizzle_bytes", swizzle_bytes)
        object.__setattr__(self, "opaque", opaque)

    def __repr__(self) -> str:
        parts = [repr([[tuple(digit) for digit in dim] for dim in self.dims])]
        if self.replicas:
            parts.append(f"replicas={[tuple(digit) for digit in self.replicas]}")
        if self.swizzle_bytes:
            parts.append(f"swizzle_bytes={self.swizzle_bytes}")
        if self.opaque:
            parts.append(f"opaque={self.opaque!r}")
        return f"Layout({', '.join(parts)})"

    @staticmethod
    def row_major(shape: Sequence[int], row_padding: int = 0) -> "Layout":
        """The last dimension is contiguous, and `row_padding` unused elements follow each row."""
        padded = [*shape[:-1], shape[-1] + row_padding] if shape else []
        return Layout([[(n, math.prod(padded[i + 1 :]))] for i, n in enumerate(shape)])

    @staticmethod
    def swizzled(shape: Sequence[int], element_bytes: int, span_bytes: int = 128) -> "Layout":
        """The shared-memory layout of wgmma and TMA.

        The last dimension is cut into the widest strips, up to `span_bytes`, that divide it, and
        each strip is stored whole, row by row. Leading dimensions count such tiles.
        """
        if len(shape) < 2:
            raise Error(f"a swizzled tile has rows and columns, not the shape {tuple(shape)}.")
        if span_bytes not in (16, *SWIZZLES[1:]):
            raise Error(f"a tile's strips span 16, 32, 64 or 128 bytes, not {span_bytes}.")
        rows, columns = shape[-2:]
        row_bytes = columns * element_bytes
        if row_bytes % 16:
            raise Error(f"a swizzled tile's rows are multiples of 16 bytes, not {row_bytes}.")
        span = math.gcd(row_bytes, span_bytes)
        width = span // element_bytes
        strip = -(-rows // 8) * 8 * width  # the pattern repeats every 8 rows
        tile = Layout([[(rows, width)], [(columns // width, strip), (width, 1)]])
        dims = tile.tiled(shape, "memory", strip * (columns // width)).dims
        return Layout(dims, swizzle_bytes=span if span > 16 else 0)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(math.prod(digit.extent for digit in dim) for dim in self.dims)

    def span(self, axis: Axis) -> int:
        """One more than the largest position on `axis`."""
        digits = [digit for dim in (*self.dims, self.replicas) for digit in dim]
        return 1 + sum((d.extent - 1) * d.stride for d in digits if d.axis == axis)

    def along(self, dim: int, index: Any, axis: Axis) -> Any:
        """What one index, an integer, an array or an expression, adds to the position."""
        position, weight = index * 0, 1
        for place, digit in reversed(list(enumerate(self.dims[dim]))):
            if digit.axis == axis:
                value = index // weight
                position = (value % digit.extent if place else value) * digit.stride + position
            weight *= digit.extent
        return position

    def position(self, indices: Sequence[Any], axis: Axis) -> Any:
        """An element's position on `axis`, before the swizzle."""
        return sum(self.along(dim, index, axis) for dim, index in enumerate(indices))

    def positions(self, axis: Axis) -> np.ndarray:
        """The position of every element, as an array of the layout's shape."""
        return _positions(self, axis)

    def swizzle(self, offset_bytes: Any) -> Any:
        """Each 128-byte line permutes its 16-byte pieces, by the line's number."""
        if not self.swizzle_bytes:
            return offset_bytes
        # Whole lines stay outside the xor, where the compiler can make constants of them.
        line = offset_bytes // 128
        return line * 128 + (offset_bytes % 128 ^ line % (self.swizzle_bytes // 16) * 16)

    def tiled(self, shape: Sequence[int], axis: Axis, stride: int | None = None) -> "Layout":
        """This layout repeated to fill `shape`, the copies lying `stride` apart along `axis`."""
        dims = [()] * (len(shape) - len(self.dims)) + list(self.dims)
        stride = self.span(axis) if stride is None else stride
        for dim in reversed(range(len(shape))):
            inner = math.prod(digit.extent for digit in dims[dim])
            if shape[dim] % inner:
                raise Error(f"tiles of {self.shape} do not fill a buffer of {tuple(shape)}.")
            dims[dim] = (Digit(shape[dim] // inner, stride, axis), *dims[dim])
            stride *= shape[dim] // inner
        return Layout(dims, self.replicas, self.swizzle_bytes, self.opaque)

    def is_one_to_one(self) -> bool:
        """Whether no two elements share a place."""
        place = np.zeros(self.shape, np.int64)
        for axis in ("memory", "thread", "register"):
            place = place * self.span(axis) + self.positions(axis)
        return bool(np.diff(np.sort(place, axis=None)).all())


@functools.lru_cache(maxsize=256)
def _positions(layout: Layout, axis: Axis) -> np.ndarray:
    shape = layout.shape
    return np.broadcast_to(layout.position(np.indices(shape, sparse=True), axis), shape)


def _digit(fields: Any) -> Digit:
    try:
        extent, stride, *axis = fields
        return Digit(operator.index(extent), operator.index(stride), *axis)
    except (TypeError, ValueError):
        raise Error(f"a digit is (extent, stride, axis), with integers, not {fields!r}.") from None


def _normalised(digits: Sequence[Sequence[Any]]) -> tuple[Digit, ...]:
    """Drops digits of extent 1 and joins neighbours, so that equal layouts compare equal."""
    result: list[Digit] = []
    for digit in map(_digit, digits):
        if digit.extent < 1 or digit.stride < 0:
            raise Error(f"a digit needs a positive extent and no negative stride: {tuple(digit)}.")
        if digit.axis not in ("memory", "thread", "register"):
            raise Error(f"a digit's axis is 'memory', 'thread' or 'register', not {digit.axis!r}.")
        if digit.extent == 1:
            continue
        if result and result[-1][1:] == (digit.extent * digit.stride, digit.axis):
            digit = digit._replace(extent=result.pop().extent * digit.extent)
        result.append(digit)
    return tuple(result)
