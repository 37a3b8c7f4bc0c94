"""Describing a problem's operands when nothing is known of the caller's arrays."""

from dataclasses import dataclass

from warploom.ir.dtypes import DType
from warploom.library.plan import Strided


@dataclass(frozen=True, slots=True)
class Normal:
    deviation: float = 1.0
    mean: float = 0.0


@dataclass(frozen=True, slots=True)
class Uniform:
    """From `low` up to `high`, which is left out. For an integer type, whole numbers."""

    low: float
    high: float


Distribution = Normal | Uniform


def dense(
    name: str, dtype: DType, shape: tuple[int, ...], order: tuple[int, ...], pitch: int = 1
) -> Strided:
    """`order` lists the axes from outermost to innermost; rows are padded to `pitch` elements."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step = -(-step * max(shape[axis], 1) // pitch) * pitch
    return Strided(name, dtype, shape, tuple(strides))


def as_stated(
    name: str, dtype: DType, shape: tuple[int, ...], order: tuple[int, ...], unaligned: bool
) -> Strided:
    """Packed storage, padded or shifted where packing would not give the stated alignment."""
    pitch = 16 // dtype.size_bytes
    if not unaligned:
        return dense(name, dtype, shape, order, pitch)
    shifted = shape[order[-1]] % pitch == 0
    strides = dense(name, dtype, shape, order).strides
    return Strided(name, dtype, shape, strides, alignment_bytes=dtype.size_bytes if shifted else 16)
