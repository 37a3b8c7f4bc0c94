"""What the operations on a register's bits compute, on one word or on an array of them."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from warploom.ir import DType
from warploom.ir.dtypes import bf16, f16, f32
from warploom.sim.arithmetic import Function, converter, unboxed

Halves = Callable[..., np.ndarray]  # from float32 arrays to one that rounds to the right result


def _words(values: Any) -> np.ndarray:
    return np.asarray(values, np.uint32)


def _popcount(word: Any) -> Any:
    bits = (_words(word)[..., None] >> np.arange(32, dtype=np.uint32)) & 1
    return unboxed(np.asarray(bits.sum(axis=-1), np.int32))


def _lop3(a: Any, b: Any, c: Any, table: int) -> Any:
    a, b, c = map(_words, (a, b, c))
    result = a & b & c & 0
    for row in range(8):
        if table >> row & 1:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return unboxed(_words(result))


def _prmt(low: Any, high: Any, selector: Any) -> Any:
    low, high, selector = map(_words, (low, high, selector))
    result: Any = np.uint32(0)
    for place in range(4):
        nibble = selector >> 4 * place
        byte = np.where(nibble & 4, high, low) >> 8 * (nibble & 3) & 0xFF
        result = result | np.where(nibble & 8, (byte >> 7) * 0xFF, byte) << 8 * place
    return unboxed(_words(result))


def _pack(dtype: DType, low: Any, high: Any) -> Any:
    narrow = converter(f32, dtype)
    low, high = (_words(np.asarray(narrow(half)).view(np.uint16)) for half in (low, high))
    return unboxed(_words(low | high << 16))


def _on_halves(dtype: DType, function: Halves, *pairs: Any) -> Any:
    def half(pair: Any, shift: int) -> np.ndarray:
        bits = np.asarray(_words(pair) >> shift).astype(np.uint16)
        return bits.view(dtype.numpy).astype(np.float32)

    return _pack(dtype, *(function(*(half(pair, shift) for pair in pairs)) for shift in (0, 16)))


def _fma_to_odd(a: Any, b: Any, c: Any) -> np.ndarray:
    """`a * b + c` in float32, with the last bit set if it is inexact, so that rounding it again
    to 16 bits gives what one rounding would."""
    product = np.multiply(a, b, dtype=np.float64)
    total = product + c
    part = total - product
    lost = (product - (total - part)) + (c - part)  # Knuth's two-sum
    rounded = np.asarray(total, np.float32)
    rest = (total - rounded) + lost
    is_even = rounded.view(np.uint32) % 2 == 0
    toward = np.copysign(np.inf, rest).astype(np.float32)
    return np.where(is_even & (abs(rest) > 0), np.nextafter(rounded, toward), rounded)


def _maximum(a: Any, b: Any) -> np.ndarray:
    return np.where(a == b, np.where(np.signbit(a), b, a), np.maximum(a, b))  # +0 beats -0


_ON_HALVES: dict[str, Halves] = {
    "add": lambda a, b: _fma_to_odd(a, 1, b),
    "sub": lambda a, b: _fma_to_odd(b, -1, a),
    "mul": lambda a, b: _fma_to_odd(a, b, -0.0),
    "fma": _fma_to_odd,
    "maximum": _maximum,
    "minimum": lambda a, b: -_maximum(-a, -b),
}

FUNCTIONS: dict[str, Function] = {
    "popcount": _popcount,
    "lop3": _lop3,
    "prmt": _prmt,
    **{f"{dtype}x2.pack": functools.partial(_pack, dtype) for dtype in (f16, bf16)},
    **{
        f"{dtype}x2.{name}": functools.partial(_on_halves, dtype, function)
        for dtype in (f16, bf16)
        for name, function in _ON_HALVES.items()
    },
}
