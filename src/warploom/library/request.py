"""What a call asks for, in the families' terms, and the steps that every operator takes to it."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from warploom.errors import Error
from warploom.ir.dtypes import DType
from warploom.library import Config, Gpu, Problem, Strided
from warploom.library.axes import Axis
from warploom.library.problem import FLOATS, TMA_ALIGNMENT_BYTES
from warploom.runtime import Array
from warploom.runtime.arrays import checked_dtype

Sizes = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Request:
    """A call with its addresses and numbers left out.

    `results` are the arrays that the caller gets, in order and in the caller's shapes. The problem
    is solved once for each position along the `loops`, the batch dimensions that did not collapse.
    `check` gets a call's arrays if they are on the host, and raises `Error` for a bad index.
    """

    problem: Problem
    operands: Mapping[str, Strided]
    results: Mapping[str, Strided]
    loops: tuple[Axis, ...] = ()
    check: Callable[[Mapping[str, np.ndarray]], None] | None = None
    choice: tuple[Config, Gpu] | None = None  # None leaves it to the look-up

    @property
    def repeats(self) -> int:
        return math.prod(loop.extent for loop in self.loops)


@dataclass(frozen=True, eq=False)
class Signature:
    """How to read a public function's calls. `request(arrays, *options)` checks one.

    `inputs` and `outputs` give each array's name and types. An output that is not given is
    allocated. `numbers` may change from call to call at no cost; `options` may not. `torch` is the
    "module:function" that takes all of these as keywords, where PyTorch must see the call.
    """

    name: str
    request: Callable[..., Request]
    inputs: Mapping[str, Collection[DType | None]]
    outputs: Mapping[str, Collection[DType]]
    numbers: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    keywords: Mapping[str, str] = field(default_factory=dict)  # where a caller's name is another
    in_place: Mapping[str, str] = field(default_factory=dict)  # an output may be that very input
    torch: str | None = None

    @property
    def arrays(self) -> tuple[str, ...]:
        return (*self.inputs, *self.outputs)

    def keyword(self, name: str) -> str:
        return self.keywords.get(name, name)


def optional(types: Collection[DType]) -> tuple[DType | None, ...]:
    """The types of an input that may be left out."""
    return (*types, None)


def window(name: str, array: Array, constant: bool = False) -> Strided:
    """The whole of a caller's array."""
    alignment = math.gcd(array.address, TMA_ALIGNMENT_BYTES)
    return Strided(name, array.dtype, array.shape, array.strides, 0, alignment, constant)


def output(out: Array | None, out_dtype: Any, fresh: Strided) -> Strided:
    """The caller's `out`, checked, or else `fresh` in the type that was asked for."""
    wanted = None if out_dtype is None else checked_dtype(out_dtype, "out_dtype", FLOATS)
    if out is None:
        return replace(fresh, dtype=wanted or fresh.dtype)
    if wanted and wanted != out.dtype:
        raise Error(
            f"`out` is {out.dtype.long_name}, and `out_dtype` asks for {wanted.long_name}. "
            "Leave one of them out."
        )
    if out.shape != fresh.shape:
        raise Error(f"`out` has shape {out.shape}, and the result has shape {fresh.shape}.")
    return window(fresh.base, out)


def broadcast_shape(first: Sizes, second: Sizes) -> Sizes | None:
    """None if the shapes do not broadcast together."""
    rank = max(len(first), len(second))
    pairs = list(zip(*((1,) * (rank - len(s)) + s for s in (first, second)), strict=True))
    if any(a != b and 1 not in (a, b) for a, b in pairs):
        return None
    return tuple(b if a == 1 else a for a, b in pairs)


def expanded(operand: Strided, shape: Sizes) -> Strided:
    """The operand, broadcast to a shape that it is known to broadcast to."""
    missing = len(shape) - len(operand.shape)
    triples = zip(operand.shape, shape[missing:], operand.strides, strict=True)
    strides = (0,) * missing + tuple(step if have == want else 0 for have, want, step in triples)
    return replace(operand, shape=shape, strides=strides)


def addend(name: str, array: Array, shape: Sizes) -> Strided:
    """An array that is added to a result of this shape."""
    if broadcast_shape(array.shape, shape) != shape:
        raise Error(
            f"`{array.name}` has shape {array.shape}, which does not broadcast to the result's "
            f"{shape}."
        )
    return expanded(window(name, array), shape)


def with_unit_axis(operand: Strided, axis: int) -> Strided:
    """The operand with a new dimension of size 1, which becomes number `axis`."""
    return operand.with_axis(axis % (len(operand.shape) + 1), 1)


def settled(operand: Strided, order: Sequence[int]) -> Strided:
    """Gives dimensions of size 1, whose strides mean nothing, those of packed storage.

    `order` lists the dimensions from the innermost. A stride that pads rows to TMA's alignment
    is kept, so that one row of a matrix is the same kind of problem as several.
    """
    strides, packed = list(operand.strides), 1
    for place, axis in enumerate(order):
        step = strides[axis]
        pads = place > 0 and step >= packed and _is_aligned(step, operand.dtype)
        if operand.shape[axis] <= 1 and not pads:
            strides[axis] = packed
        packed = max(packed, abs(strides[axis]) * operand.shape[axis])
    return replace(operand, strides=tuple(strides))


def has_aligned_rows(operand: Strided, inner: int, may_repeat: Sequence[int]) -> bool:
    """Whether runs along `inner` are contiguous, and all start on 16-byte boundaries.

    Only the dimensions in `may_repeat` may be broadcast.
    """
    outer = [(axis, step) for axis, step in enumerate(operand.strides) if axis != inner]
    return (
        operand.strides[inner] == 1
        and operand.alignment_bytes == TMA_ALIGNMENT_BYTES
        and all(_is_aligned(step, operand.dtype) for _, step in outer)
        and all(step > 0 or (step == 0 and axis in may_repeat) for axis, step in outer)
    )


def _is_aligned(step: int, dtype: DType) -> bool:
    return step * dtype.size_bytes % TMA_ALIGNMENT_BYTES == 0
