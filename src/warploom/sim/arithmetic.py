"""What the operations of the IR compute, on one number or on an array of them."""

import functools
import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from warploom.ir import DType
from warploom.ir.dtypes import f32, i32
from warploom.sim.lanes import entry

Function = Callable[..., Any]
_SMALLEST_NORMAL = np.finfo(np.float32).tiny


def number(value: Any, dtype: DType) -> Any:
    """A constant or an argument, as the program holds it."""
    return np.float32(value).astype(dtype.numpy) if dtype.is_float else value


def unsigned(dtype: DType) -> np.dtype:
    return np.dtype(f"u{dtype.size_bytes}")


@functools.cache
def converter(source: DType, target: DType) -> Function:
    if target.kind == "bool":
        return lambda x: x != 0
    if target == f32:
        return _widener(source)
    if target.is_float:
        return _narrower(target)
    return _truncator(target) if source.is_float else _wrapper(target)


@functools.cache
def _wrapper(dtype: DType) -> Function:
    """Converts integers, keeping their low bits."""
    kind, modulus = dtype.numpy, 256**dtype.size_bytes
    least = int(np.iinfo(kind).min)

    def wrap(x: Any) -> Any:
        return x.astype(kind) if x.__class__ is np.ndarray else (int(x) - least) % modulus + least

    return wrap


def _widener(source: DType) -> Function:
    if source.is_fp8:  # a table is several times as fast as ml_dtypes' conversion
        table = np.arange(256, dtype=np.uint8).view(source.numpy).astype(np.float32)
        return lambda x: table.take(np.asarray(x).view(np.uint8))
    if source.is_float:
        return lambda x: x.astype(np.float32)
    return lambda x: np.asarray(x, source.numpy).astype(np.float32)[()]


def _narrower(target: DType) -> Function:
    kind, bits = target.numpy, unsigned(target)
    largest = np.float32(ml_dtypes.finfo(kind).max)
    nan = np.iinfo(bits).max >> 1  # the one NaN that cvt makes

    def narrow(x: Any) -> Any:
        result = np.asarray(np.clip(x, -largest, largest) if target.is_fp8 else x).astype(kind)
        if np.count_nonzero(nans := x != x):
            result.view(bits)[nans] = nan
        return result[()]

    return narrow


def _truncator(target: DType) -> Function:
    """Toward zero, saturating, and NaN becomes 0. Narrow integers go through i32."""
    limits = np.iinfo((target if target.size_bytes >= 4 else i32).numpy)

    def truncate(x: Any) -> Any:
        wide = np.nan_to_num(np.asarray(x, np.float64))
        above = wide >= float(limits.max)
        result = np.where(above, 0, np.maximum(wide, limits.min)).astype(limits.dtype)
        result[above] = limits.max
        return unboxed(result.astype(target.numpy))

    return truncate


@functools.cache
def reinterpreter(source: DType, target: DType) -> Function:
    return lambda x: unboxed(np.asarray(x, source.numpy).view(target.numpy))


@functools.cache
def chooser(dtype: DType) -> Function:
    kind = dtype.numpy

    def choose(condition: Any, yes: Any, no: Any) -> Any:
        if condition.__class__ is not np.ndarray:
            return yes if condition else no
        return np.where(condition, np.asarray(yes, kind), np.asarray(no, kind))

    return choose


@functools.cache
def shifter(dtype: DType, left: bool) -> Function:
    """As in PTX, a count past the width shifts everything out."""
    width, wrap = 8 * dtype.size_bytes, _wrapper(dtype)

    def shift(x: Any, count: Any) -> Any:
        if count.__class__ is not np.ndarray and not 0 <= count <= width:
            count = width
        return wrap(x << count if left else x >> count)

    return shift


def unboxed(values: np.ndarray) -> Any:
    return values if values.ndim else entry(values, ())


def _smaller(a: Any, b: Any) -> Any:
    return min(a, b) if a.__class__ is b.__class__ is int else np.minimum(a, b)


def _larger(a: Any, b: Any) -> Any:
    return max(a, b) if a.__class__ is b.__class__ is int else np.maximum(a, b)


def _fma(a: Any, b: Any, c: Any) -> Any:
    return (np.multiply(a, b, dtype=np.float64) + c).astype(np.float32)


def _rsqrt(x: Any) -> Any:
    return (1 / np.sqrt(x, dtype=np.float64)).astype(np.float32)


def _erf(x: Any) -> Any:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), np.float32)[()]


def _flushed(x: Any) -> Any:
    return x * (abs(x) >= _SMALLEST_NORMAL)


FUNCTIONS: dict[str, Function] = {
    "min": _smaller,
    "max": _larger,
    "abs": abs,
    "fma": _fma,
    "exp": np.exp,
    "exp2": np.exp2,
    "log": np.log,
    "log2": np.log2,
    "sqrt": np.sqrt,
    "rsqrt": _rsqrt,
    "sin": np.sin,
    "cos": np.cos,
    "floor": np.floor,
    "round": np.rint,
    "tanh": np.tanh,
    "erf": _erf,
    "fast_exp2": lambda x: _flushed(np.exp2(x)),
    "fast_log2": lambda x: np.log2(_flushed(x)),
    "fast_sqrt": lambda x: np.sqrt(_flushed(x)),
    "fast_rsqrt": lambda x: _rsqrt(_flushed(x)),
    "fast_sin": lambda x: np.sin(_flushed(x)),
    "fast_cos": np.cos,
    "fast_tanh": np.tanh,
    "fast_reciprocal": lambda x: _flushed(np.float32(1) / _flushed(x)),
}
