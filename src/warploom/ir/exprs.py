"""Expressions, and the buffers that they read.

Build an `Op` with `op`, `cast` or Python's operators, which type it and fold integer constants.
Equal expressions are one object, so comparing or hashing one takes no walk. Narrow types exist only
in storage: arithmetic on 16-bit and 8-bit floats is float32, and on narrow integers int32.
"""

from __future__ import annotations

import functools
import math
import operator
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import ml_dtypes
import numpy as np

from warploom.errors import Error, a_type
from warploom.ir.dtypes import DType, boolean, f32, i32, i64, mbarrier, u32, u64
from warploom.ir.layout import Layout

Space = Literal["global", "shared", "local", "fragment"]
_NARROW_FLOATS = (ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)

# For pure functions of expressions. Index arithmetic repeats within a kernel and between kernels.
memoized = functools.lru_cache(maxsize=1 << 15, typed=True)
_nodes: weakref.WeakValueDictionary[tuple[Any, ...], Any] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def _binary(kind: str, flipped: bool = False) -> Callable[[Any, Operand], Expr]:
    return lambda self, other: op(kind, other, self) if flipped else op(kind, self, other)


def _interned(key: tuple[Any, ...], *fields: Any) -> Any:
    """Makes the one node of `key`, which starts with its class."""
    node = object.__new__(key[0])
    for name, value in zip(node.__match_args__, fields, strict=True):
        object.__setattr__(node, name, value)
    with _lock:
        return _nodes.setdefault(key, node)


class _Arithmetic:
    __slots__ = ("__weakref__",)
    __match_args__: ClassVar[tuple[str, ...]]
    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", True)
    __floordiv__, __rfloordiv__ = _binary("floordiv"), _binary("floordiv", True)
    __mod__, __rmod__ = _binary("mod"), _binary("mod", True)
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rshift__ = _binary("shl"), _binary("shr")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, name) for name in self.__match_args__)


@dataclass(frozen=True, slots=True, init=False, eq=False)
class Const(_Arithmetic):
    value: Any  # an int, a bool, or a float that `dtype` holds exactly
    dtype: DType

    def __new__(cls, value: Any, dtype: DType = i32) -> Const:
        if dtype.kind == "float":  # as text, -0.0 differs from 0.0, and NaN equals itself
            return _interned((cls, float(value).hex(), dtype), float(value), dtype)
        key = cls, value, dtype
        return _nodes.get(key) or _interned(key, (bool if dtype is boolean else int)(value), dtype)


@dataclass(frozen=True, slots=True, init=False, eq=False)
class Var(_Arithmetic):
    """A size, a scalar parameter, a loop's index or a `Let`. A name is bound once in a `Proc`."""

    name: str
    dtype: DType

    def __new__(cls, name: str, dtype: DType = i32) -> Var:
        return _nodes.get(key := (cls, name, dtype)) or _interned(key, name, dtype)


@dataclass(frozen=True, slots=True)
class Buffer:
    """An array. A "local" one is private to each thread; a "fragment" is spread over threads.

    Global buffers have `strides`, in elements, and the others a `layout`, which lowering fills in
    where it is None. `over` names an earlier buffer whose memory or registers this one reuses.
    `constant` is the caller's promise that no unfinished kernel writes the buffer. If it is
    `aligned`, each row starts and ends on a multiple of 16 bytes, which a launch checks.
    """

    name: str
    dtype: DType
    shape: tuple[Expr, ...]
    space: Space = "global"
    strides: tuple[Expr, ...] | None = None  # None is row-major
    layout: Layout | None = None
    over: str | None = None
    constant: bool = False
    aligned: bool = False

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def extents(self) -> tuple[int, ...]:
        """The shape, which must be fixed."""
        return fixed(self.shape, f"the shape of `{self.name}`")

    @property
    def element_strides(self) -> tuple[Expr, ...]:
        if self.strides is not None:
            return self.strides
        wide = [cast(extent, i64) for extent in self.shape]
        one: Any = Const(1, i64)
        return tuple(math.prod(wide[dim + 1 :], start=one) for dim in range(len(wide)))

    @property
    def contiguous_dim(self) -> int | None:
        """The dimension of a global array whose stride is fixed at one element."""
        units = [dim for dim, stride in enumerate(self.element_strides) if stride == Const(1, i64)]
        return max(units, key=lambda dim: (self.shape[dim] != Const(1), dim), default=None)


@dataclass(frozen=True, slots=True, init=False, eq=False)
class Load(_Arithmetic):
    buffer: Buffer
    indices: tuple[Expr, ...]

    def __new__(cls, buffer: Buffer, indices: tuple[Expr, ...]) -> Load:
        return _nodes.get(key := (cls, buffer, indices)) or _interned(key, buffer, indices)

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype


@dataclass(frozen=True, slots=True, init=False, eq=False)
class Address(_Arithmetic):
    """The first byte of a shared or global buffer. Only lowered programs hold one."""

    buffer: Buffer

    def __new__(cls, buffer: Buffer) -> Address:
        return _interned((cls, buffer), buffer)

    @property
    def dtype(self) -> DType:
        return i64 if self.buffer.space == "global" else i32


@dataclass(frozen=True, slots=True, init=False, eq=False)
class Op(_Arithmetic):
    """The kinds are listed below. "select" evaluates only the branch that it takes."""

    kind: str
    args: tuple[Expr, ...]
    dtype: DType

    def __new__(cls, kind: str, args: tuple[Expr, ...], dtype: DType) -> Op:
        return _interned((cls, kind, args, dtype), kind, args, dtype)


Expr = Const | Var | Load | Op | Address
Operand = Expr | int | float

# Any number takes "add", "sub", "mul", "min", "max", "neg" and "abs". On floats, "min" and "max"
# return NaN if either side is NaN.
INTEGER = ("floordiv", "mod", "shl", "shr")  # division rounds down, as Python's does
BITWISE = ("and", "or", "xor", "not")
COMPARISONS = ("lt", "le", "eq", "ne")
FLOAT_FUNCTIONS = (
    "fma", "exp", "exp2", "log", "log2", "sqrt", "rsqrt", "sin", "cos", "tanh", "erf", "floor",
    "round",
)  # fmt: skip
APPROXIMATIONS = (  # one instruction each
    "fast_exp2", "fast_log2", "fast_sqrt", "fast_rsqrt", "fast_reciprocal", "fast_sin", "fast_cos",
    "fast_tanh",
)  # fmt: skip
POSITIONS = (
    *("thread_index", "warp_index", "lane_index", "cluster_rank"),
    *(f"{name}_{axis}" for name in ("block_index", "grid_size") for axis in "xyz"),
)
# A whole warp evaluates these together. The shuffles take a value, then a lane or a mask.
COLLECTIVES = ("elect", "ballot", "shuffle", "shuffle_xor")
_ON_PAIRS = ("pack", "add", "sub", "mul", "fma", "minimum", "maximum")
# These take and give u32 words, except that "pack" takes floats and "popcount" gives an i32.
ON_WORDS = (
    "popcount", "lop3", "prmt",
    *(f"{pair}.{name}" for pair in ("f16x2", "bf16x2") for name in _ON_PAIRS),
)  # fmt: skip

_INDEX_OPERATORS = frozenset({"add", "sub", "mul", "min", "max", "and", "or", "xor", *INTEGER})
# No float is a key of a cache, since -0.0 == 0.0.
_EXACT = frozenset({int, Const, Var, Load, Op, Address})

INTEGER_OPERATORS: dict[str, Callable[..., Any]] = {
    **{kind: getattr(operator, kind) for kind in ("add", "sub", "mul", "floordiv", "mod", "xor")},
    **{kind: getattr(operator, kind) for kind in ("neg", "abs", *COMPARISONS)},
    "and": operator.and_,
    "or": operator.or_,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "min": min,
    "max": max,
}


def fixed(exprs: tuple[Expr, ...], what: str) -> tuple[int, ...]:
    """The values of expressions that must be constants."""
    values = [expr.value for expr in exprs if isinstance(expr, Const)]
    if len(values) < len(exprs):
        raise Error(f"{what} must be fixed when the kernel is traced, and it is symbolic.")
    return tuple(values)


def const(value: Any, dtype: DType) -> Const:
    """`value` as `dtype` holds it: floats round, FP8 saturates, and integers wrap."""
    if dtype.kind == "float":
        if dtype.is_fp8 and not math.isnan(value):
            largest = float(ml_dtypes.finfo(dtype.numpy).max)
            value = max(-largest, min(largest, value))
        with np.errstate(over="ignore"):
            return Const(np.float32(value).astype(dtype.numpy), dtype)
    if dtype is boolean:
        return Const(bool(value), boolean)
    modulus = 1 << 8 * dtype.size_bytes
    least = -modulus // 2 if dtype.kind == "int" else 0
    return Const((int(value) - least) % modulus + least, dtype)


def as_expr(value: Any, like: DType | None = None) -> Expr:
    """A Python number takes the type `like` if that is of its kind and can hold it."""
    if isinstance(value, _Arithmetic):
        return value  # type: ignore[return-value]
    if isinstance(value, bool | np.bool_):
        return Const(bool(value), boolean)
    if isinstance(value, float | np.floating) or type(value) in _NARROW_FLOATS:
        return const(float(value), like if like and like.is_float else f32)
    if not isinstance(value, int | np.integer):
        raise Error(f"a kernel computes with numbers, and this is {a_type(value)}.")
    if like and like.is_float and abs(int(value)) < 2**1000:
        return const(value, like)
    for dtype in (like if like and like.is_integer else i32, i32, i64, u64):
        if (result := const(value, dtype)).value == value:
            return result
    raise Error(f"the integer {value} does not fit in 64 bits.")


def arithmetic_type(*dtypes: DType) -> DType:
    """The type in which values of these types are combined."""
    if mbarrier in dtypes:
        raise Error("an mbarrier has no value to compute with. Use the mbarrier instructions.")
    for dtype in dtypes:
        if dtype.kind == "float":
            return f32
    return u64 if u64 in dtypes else i64 if i64 in dtypes else u32 if u32 in dtypes else i32


def cast(value: Operand, dtype: DType) -> Expr:
    """Converts by value. Floats round to nearest even, and toward zero to become integers."""
    expr = as_expr(value)
    if expr.dtype == dtype:
        return expr
    arithmetic_type(expr.dtype, dtype)
    if isinstance(expr, Const) and (dtype.is_float or not expr.dtype.is_float):
        return const(expr.value, dtype)
    if any(t.is_float and t != f32 for t in (expr.dtype, dtype)) and f32 not in (expr.dtype, dtype):
        expr = cast(expr, f32)  # the hardware converts narrow floats only to and from float32
    return Op("cast", (expr,), dtype)


def bitcast(value: Expr, dtype: DType) -> Expr:
    if value.dtype.size_bytes != dtype.size_bytes or {value.dtype.kind, dtype.kind} & {"bool"}:
        raise Error(f"cannot reinterpret {value.dtype} as {dtype}: their widths differ.")
    return value if value.dtype == dtype else Op("bitcast", (value,), dtype)


def op(kind: str, *operands: Operand) -> Expr:
    """The operation `kind`, with its operands converted to one type."""
    exact = _EXACT.issuperset(map(type, operands))
    return (_typed_op if exact else _typed_op.__wrapped__)(kind, *operands)


def _index_operands(a: Any, b: Any) -> tuple[Expr, Expr] | None:
    """Signed integers that need no conversion, as those of most operations are."""
    dtype = getattr(b if type(a) is int else a, "dtype", None)
    if dtype is not i32 and dtype is not i64:
        return None
    if type(a) is int and -(2**31) <= a < 2**31:
        a = Const(a, dtype)
    elif type(b) is int and -(2**31) <= b < 2**31:
        b = Const(b, dtype)
    if isinstance(a, Expr) and isinstance(b, Expr) and a.dtype is b.dtype:
        return a, b
    return None


@memoized
def _typed_op(kind: str, *operands: Operand) -> Expr:
    if len(operands) == 2 and kind in _INDEX_OPERATORS and (pair := _index_operands(*operands)):
        return _folded(kind, pair, pair[0].dtype) or Op(kind, pair, pair[0].dtype)
    if kind in POSITIONS or kind == "elect":
        return Op(kind, (), boolean if kind == "elect" else i32)
    if kind in ON_WORDS:
        return _on_words(kind, tuple(map(as_expr, operands)))
    if kind == "ballot":
        if (condition := as_expr(operands[0])).dtype is not boolean:
            raise Error(f"a ballot takes a comparison, and this value is {condition.dtype}.")
        return Op(kind, (condition,), u32)
    if kind in COLLECTIVES:
        value = as_expr(operands[0])
        if value.dtype.size_bytes != 4:
            raise Error(f"a shuffle moves 32 bits, and this value is {value.dtype}.")
        return Op(kind, (value, cast(operands[1], i32)), value.dtype)
    if kind == "select":
        return _select(as_expr(operands[0]), operands[1], operands[2])
    typed = [x.dtype for x in operands if isinstance(x, _Arithmetic)]
    like = arithmetic_type(*typed)
    args = [as_expr(x, like) for x in operands]
    dtype = arithmetic_type(*[arg.dtype for arg in args])
    if kind in BITWISE and all(arg.dtype is boolean for arg in args):
        dtype = boolean
    elif kind in ("div", *FLOAT_FUNCTIONS, *APPROXIMATIONS):
        dtype = f32
    elif kind in INTEGER + BITWISE and dtype.is_float:
        raise Error(
            f"`{kind}` takes integers, and one operand is a float. Convert it with wl.cast."
        )
    converted = tuple([cast(arg, dtype) for arg in args])
    result = boolean if kind in COMPARISONS else dtype
    folded = None if dtype.is_float else _folded(kind, converted, result)
    return folded or Op(kind, converted, result)


def _on_words(kind: str, args: tuple[Expr, ...]) -> Expr:
    if kind.endswith(".pack"):
        return Op(kind, tuple(cast(arg, f32) for arg in args), u32)
    for arg in args:
        is_small = isinstance(arg, Const) and 0 <= arg.value < 2**32
        if not arg.dtype.is_integer or (arg.dtype.size_bytes > 4 and not is_small):
            raise Error(f"isa.{kind} takes 32-bit words, and one operand is {arg.dtype}.")
    return Op(kind, tuple(cast(arg, u32) for arg in args), i32 if kind == "popcount" else u32)


@memoized
def with_args(node: Op, args: tuple[Expr, ...]) -> Expr:
    """The same operation on other arguments, folded again."""
    if node.kind in ("cast", "bitcast"):
        return (cast if node.kind == "cast" else bitcast)(args[0], node.dtype)
    return op(node.kind, *args)


def ceil_div(a: Operand, b: Operand) -> Expr:
    return op("add", a, op("sub", b, 1)) // b


def _select(condition: Expr, yes: Operand, no: Operand) -> Expr:
    if condition.dtype is not boolean:
        raise Error(f"a condition is a comparison, and this one is {condition.dtype}.")
    like = next((as_expr(x).dtype for x in (yes, no) if isinstance(x, _Arithmetic)), None)

    def branch(value: Operand) -> Expr:
        narrow, wide = as_expr(value, like), as_expr(value)
        exact = not isinstance(narrow, Const) or narrow.value == getattr(wide, "value", None)
        return narrow if exact else wide

    a, b = branch(yes), branch(no)
    dtype = a.dtype if a.dtype == b.dtype else arithmetic_type(a.dtype, b.dtype)
    a, b = cast(a, dtype), cast(b, dtype)
    if isinstance(condition, Const):
        return a if condition.value else b
    return Op("select", (condition, a, b), dtype)


def _folded(kind: str, args: tuple[Expr, ...], dtype: DType) -> Expr | None:
    values = [arg.value if isinstance(arg, Const) else None for arg in args]
    if values.count(None) == len(values):
        return None
    if kind in ("floordiv", "mod") and values[1] == 0:
        raise Error("division by zero.")
    if kind in ("shl", "shr") and not 0 <= (values[1] or 0) < 8 * dtype.size_bytes:
        raise Error(f"cannot shift a {dtype} by {values[1]} bits.")
    if kind == "not" and values[0] is not None:
        return const(not values[0] if dtype is boolean else ~values[0], dtype)
    if None not in values:
        return const(INTEGER_OPERATORS[kind](*values), dtype)
    match kind, values:
        case ("add" | "sub" | "or" | "xor" | "shl" | "shr", [_, 0]) | ("mul" | "floordiv", [_, 1]):
            return args[0]
        case ("add" | "or" | "xor", [0, _]) | ("mul", [1, _]):
            return args[1]
        case ("mul" | "and", [0, _] | [_, 0]) | ("mod", [_, 1]):
            return const(0, dtype)
        case "and", [True, _] | [_, True]:
            return args[values.index(None)]
        case "or", [True, _] | [_, True]:
            return Const(True, boolean)
    return None
