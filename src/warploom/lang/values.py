"""What a kernel's Python code handles while it is traced: numbers and arrays."""

from __future__ import annotations

import dataclasses
import functools
import numbers
import operator
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import numpy as np

from warploom.errors import Error
from warploom.ir import (
    Const,
    DType,
    Expr,
    Facts,
    Load,
    Store,
    View,
    as_expr,
    cast,
    op,
    print_expr,
    print_view,
)
from warploom.ir.dtypes import boolean, i32, i64
from warploom.ir.stmts import Bound
from warploom.ir.views import subview
from warploom.lang import tiles
from warploom.lang.builder import current, here, is_tracing

# An expression is a tree, so a value that is used twice is written out twice.
MAX_SIZE, MAX_DEPTH = 10_000, 150

_REFLECTED = {
    "add": "radd",
    "subtract": "rsub",
    "multiply": "rmul",
    "divide": "rtruediv",
    "floor_divide": "rfloordiv",
    "remainder": "rmod",
    "equal": "eq",
    "not_equal": "ne",
    "less": "gt",
    "less_equal": "ge",
    "greater": "lt",
    "greater_equal": "le",
    "bitwise_and": "rand",
    "bitwise_or": "ror",
    "bitwise_xor": "rxor",
    "left_shift": "rlshift",
    "right_shift": "rrshift",
}


def unwrap(value: Any) -> Any:
    """The expression inside a traced number. Python numbers pass as they are."""
    if isinstance(value, Broadcast) or is_temporary(value):
        raise Error(f"this is a tile of shape {value.shape}, where a number is needed.")
    if isinstance(value, Array):
        hint = "[()]" if not value.shape else "[i]" if len(value.shape) == 1 else "[i, j, ...]"
        name = value.view.buffer.name
        advice = f"Index it: {name}{hint}."
        if value.shape and is_tracing() and not current().is_explicit:
            advice += " Whole tiles are operands only after isa.launch."
        raise Error(f"`{name}` is an array, where a number is needed. {advice}")
    return value.expr if isinstance(value, Value) else value


def is_temporary(value: Any) -> bool:
    """Whether this is the result of a tile expression, or a slice of one."""
    is_array = isinstance(value, Array) and is_tracing()
    return is_array and value.view.buffer.name in current().temporaries


def wrap(expr: Expr) -> Any:
    """A fixed integer stays a Python integer, so that kernels can compute with shapes."""
    return expr.value if isinstance(expr, Const) and expr.dtype.is_integer else Value(expr)


def operand(value: Any) -> Any:
    """What an operation takes: a tile, an expression or a Python number."""
    if isinstance(value, Broadcast):
        return value.tile
    if isinstance(value, Array) and value.ndim and current().is_explicit:
        return tiles.Tile(value.view)
    return unwrap(value)


def apply(kind: str, *operands: Any) -> Any:
    return lift(functools.partial(op, kind), *operands)


def lift(function: Callable[..., Expr], *arguments: Any) -> Any:
    """`function` of numbers, or of each element if an argument is a tile."""
    operands = list(map(operand, arguments))
    if any(isinstance(x, tiles.Tile) for x in operands):
        return Array(tiles.elementwise(function, operands))
    return Value(function(*operands), arguments)


def index_expr(value: Any, what: str = "an index") -> Expr:
    expr = as_expr(unwrap(value))
    if not expr.dtype.is_integer:
        raise Error(f"{what} must be an integer, and this one is {expr.dtype}.")
    return expr if expr.dtype == i64 else cast(expr, i32)


def _operator(kind: str, flipped: bool = False) -> Callable[[Any, Any], Any]:
    return lambda self, other: apply(kind, other, self) if flipped else apply(kind, self, other)


def _scalar(value: Any) -> Any:
    return value[()] if isinstance(value, np.ndarray) else value


class _Operators:
    """Python's operators, for numbers and tiles alike."""

    __slots__ = ()

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", True)
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", True)
    __rshift__, __rrshift__ = _operator("shr"), _operator("shr", True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)

    def __neg__(self) -> Any:
        return apply("neg", self)

    def __pos__(self) -> Any:
        return self if isinstance(self, Value) else lift(lambda element: element, self)

    def __divmod__(self, divisor: Any) -> tuple[Any, Any]:
        return self // divisor, self % divisor

    def __invert__(self) -> Any:
        return apply("not", self)

    def __abs__(self) -> Any:
        return apply("abs", self)

    def __pow__(self, exponent: int) -> Any:
        if not isinstance(exponent, int) or not 1 <= exponent <= 8:
            raise Error("`**` takes a fixed power from 1 to 8. Use wl.sqrt, wl.exp and wl.log.")
        return +self if exponent == 1 else functools.reduce(operator.mul, [self] * exponent)

    def __rpow__(self, base: Any) -> NoReturn:
        raise Error("`**` takes a fixed power. Use wl.exp, or `1 << n` for a power of two.")


class Value(_Operators):
    """A number that is known only when the kernel runs. `&`, `|` and `~` combine conditions."""

    __slots__ = ("_depth", "_size", "expr")

    def __init__(self, expr: Expr, made_from: Iterable[Any] = ()) -> None:
        parts = [part for part in made_from if isinstance(part, Value)]
        self.expr = expr
        self._size: int = 1 + sum(part._size for part in parts)
        self._depth: int = 1 + max((part._depth for part in parts), default=0)
        if self._size > MAX_SIZE or self._depth > MAX_DEPTH:
            raise Error(
                f"written out, this value is more than {MAX_SIZE} operations, or {MAX_DEPTH} deep. "
                "Compute its steps once each with `step = wl.let(...)`, or use wl.loops."
            )

    @property
    def dtype(self) -> DType:
        return self.expr.dtype

    def __repr__(self) -> str:
        return f"<traced {self.dtype} {print_expr(self.expr)}>"

    __eq__, __ne__ = _operator("eq"), _operator("ne")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any) -> Value:
        """NumPy comes here for an operator with one of its scalars on the left."""
        if ufunc.__name__ not in _REFLECTED or operands[-1] is not self:
            self.__float__()
        return getattr(self, f"__{_REFLECTED[ufunc.__name__]}__")(_scalar(operands[0]))

    def __bool__(self) -> NoReturn:
        raise Error(
            "Python cannot branch on a value that is known only when the kernel runs. Write "
            "`with wl.when(condition):` for `if`, wl.select for a choice, wl.minimum and "
            "wl.maximum for min and max, and `&`, `|` and `~` for and, or and not."
        )

    def __index__(self) -> NoReturn:
        raise Error(
            "Python needs a fixed number here, and this value is known only when the kernel runs. "
            "Loop with `for i in wl.loops(i=count):`, and convert with wl.cast."
        )

    def __float__(self) -> NoReturn:
        raise Error(
            "a traced value cannot be passed to math, NumPy or PyTorch. Use wl.exp, wl.log, "
            "wl.sqrt, wl.sin, wl.tanh, wl.floor, wl.round, wl.select, wl.maximum and the like."
        )

    def __round__(self, digits: int | None = None) -> NoReturn:
        self.__float__()


def _in_place(kind: str) -> Callable[[Any, Any], Any]:
    def update(self: Array, other: Any) -> Array:
        result = apply(kind, self, other)
        if result.dtype.is_float and not self.dtype.is_float:
            raise Error(
                f"`{self.view.buffer.name}` holds {self.dtype}, so this update would drop its "
                "fractions. Make it a tile of floats, as wl.full(shape, 0.0) is, or use wl.cast."
            )
        self[...] = result
        return self

    return update


class _TileOperators(_Operators):
    __slots__ = ()
    __array_ufunc__ = None  # so that a NumPy scalar on the left leaves the operation to us
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> Any:
        return apply("eq", self, other) if self._compares_with(other) else self is other

    def __ne__(self, other: object) -> Any:
        return apply("ne", self, other) if self._compares_with(other) else self is not other

    def __bool__(self) -> bool:
        raise Error("Python cannot branch on a tile. Choose its elements with wl.where.")

    def __matmul__(self, other: object) -> NoReturn:
        raise Error("tiles have no `@`. Multiply them with isa.wgmma or isa.mma.")

    @staticmethod
    def _compares_with(other: object) -> bool:
        if isinstance(other, _TileOperators):
            return is_tracing() and current().is_explicit
        return isinstance(other, numbers.Real | Value)


class Broadcast(_TileOperators):
    """A tile with axes of length 1 added, as in `x[:, None]`. It can only be read."""

    __slots__ = ("tile",)

    def __init__(self, tile: tiles.Tile) -> None:
        self.tile = tile

    @property
    def dtype(self) -> DType:
        return self.tile.view.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tile.shape

    def __getitem__(self, *_: Any) -> NoReturn:
        raise Error(
            "a tile with added axes, from `None` or `keepdims`, cannot be indexed or updated. "
            "Copy it first: `tile = wl.let(tile)`."
        )

    __setitem__ = __getitem__


class Array(_TileOperators):
    """A buffer or a box of one. Slices are views; an element, with no `...`, is a number."""

    __slots__ = ("view",)

    def __init__(self, view: View) -> None:
        self.view = view

    def __repr__(self) -> str:
        return f"<traced {self.dtype} array {print_view(self.view)}>"

    @property
    def dtype(self) -> DType:
        return self.view.dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(wrap, self.view.shape))

    @property
    def ndim(self) -> int:
        return len(self.view.dims)

    @property
    def strides(self) -> tuple[Any, ...]:
        """Of an array in global memory, in elements."""
        return tuple(wrap(self.view.buffer.element_strides[dim]) for dim in self.view.dims)

    @property
    def T(self) -> Array:
        return Array(self.view.transposed())

    def permute(self, *order: int) -> Array:
        view = self.view
        if sorted(order) != list(range(len(view.dims))):
            raise Error(f"{order} is no order of {len(view.dims)} dimensions.")
        shape, dims = (tuple(field[i] for i in order) for field in (view.shape, view.dims))
        return Array(dataclasses.replace(view, shape=shape, dims=dims))  # type: ignore[arg-type]

    def within(self, dim: int, start: Any, stop: Any) -> Array:
        """As if sliced from `start:stop` of the buffer's `dim`. A printed program says it so."""
        bounds = (*self.view.bounds, Bound(dim, index_expr(start), index_expr(stop)))
        return Array(dataclasses.replace(self.view, bounds=bounds))

    def at(self, rank: Any) -> Array:
        """The same place in the shared memory of block `rank` of the cluster."""
        if self.view.buffer.space != "shared":
            raise Error(f"`{self.view.buffer.name}` is not shared, so no other block has it.")
        return Array(dataclasses.replace(self.view, rank=index_expr(rank, "a block's rank")))

    __iadd__, __isub__, __imul__ = _in_place("add"), _in_place("sub"), _in_place("mul")
    __itruediv__, __ifloordiv__ = _in_place("div"), _in_place("floordiv")
    __iand__, __ior__, __ixor__ = _in_place("and"), _in_place("or"), _in_place("xor")
    __imod__, __ilshift__, __irshift__ = _in_place("mod"), _in_place("shl"), _in_place("shr")

    def __bool__(self) -> bool:
        """A buffer of one element is never a flag; a larger one counts as given, unlike None."""
        if is_temporary(self) or (self.dtype is boolean and self.view.buffer.space == "fragment"):
            return super().__bool__()
        return bool(self.view.dims) or unwrap(self)

    def __iter__(self) -> NoReturn:
        raise Error("a traced array cannot be iterated. Index it inside `wl.loops`.")

    def __getitem__(self, key: Any) -> Any:
        keys = key if isinstance(key, tuple) else (key,)
        if any(entry is None for entry in keys):
            return self._with_new_axes(keys)
        view, is_element = self._select(key)
        if not is_element or view.dtype.kind == "barrier":
            return Array(view)
        load = Load(view.buffer, self._own(view).origin)
        return Value(current().snapshot(load, view.buffer.name))

    def __setitem__(self, key: Any, value: Any) -> None:
        view, is_element = self._select(key)
        if not is_element:
            if not (view.dims and current().is_explicit):
                raise Error(f"assign to `{view.buffer.name}` one element at a time, inside a loop.")
            return tiles.assign(view, operand(value))
        stored = cast(unwrap(value), view.dtype)
        store = Store(view.buffer, self._own(view).origin, stored, source=here())
        current().statements.append(store)

    def _with_new_axes(self, keys: tuple[Any, ...]) -> Broadcast:
        view, _ = self._select((*(entry for entry in keys if entry is not None),))
        named = sum(entry is not None and entry is not ... for entry in keys)
        new_axes, place = [], 0
        for entry in keys:
            if entry is None:
                new_axes.append(place)
            place += self.ndim - named if entry is ... else isinstance(entry, slice | None)
        if not view.dims:
            raise Error("`None` adds an axis to a slice. One element broadcasts as it is.")
        return Broadcast(tiles.Tile(view, tuple(new_axes)))

    @staticmethod
    def _own(view: View) -> View:
        if view.rank is not None:
            raise Error("another block's shared memory is reached by isa.copy, not by indexing.")
        return view

    def _select(self, key: Any) -> tuple[View, bool]:
        view, name = self.view, self.view.buffer.name
        keys = list(key) if isinstance(key, tuple) else [key]
        ellipsis = next((place for place, entry in enumerate(keys) if entry is ...), None)
        if ellipsis is not None:
            del keys[ellipsis]
        if len(keys) > len(view.dims):
            raise Error(f"`{name}` has {len(view.dims)} dimensions here, and {len(keys)} indices.")
        place = len(keys) if ellipsis is None else ellipsis
        keys[place:place] = [slice(None)] * (len(view.dims) - len(keys))

        starts, shape, dims = [], [], []
        for entry, dim, extent in zip(keys, view.dims, view.shape, strict=True):
            if not isinstance(entry, slice):
                starts.append(self._position(entry, extent))
                continue
            if entry.step is not None:
                raise Error(f"a slice of `{name}` cannot have a step.")
            start = Const(0) if entry.start is None else self._position(entry.start)
            stop = extent if entry.stop is None else self._position(entry.stop)
            length = Facts().simplify(stop - start)
            if isinstance(length, Const) and length.value < 1:
                raise Error(f"this slice of `{name}` is empty.")
            starts.append(start)
            shape.append(length)
            dims.append(dim)
        return subview(view, starts, shape, dims), not dims and ellipsis is None

    def _position(self, entry: Any, extent: Expr | None = None) -> Expr:
        name = self.view.buffer.name
        entry = int(entry) if isinstance(entry, np.integer) else entry
        if isinstance(entry, _TileOperators) and entry.shape:  # type: ignore[attr-defined]
            raise Error(
                f"`{name}` is indexed by a tile. Mask with wl.where, and gather by numbers: "
                f"{name}[rows[i]]."
            )
        if isinstance(entry, int) and entry < 0:
            raise Error(f"`{name}` is indexed by {entry}; negative indices do not count back.")
        if isinstance(entry, int) and isinstance(extent, Const) and entry >= extent.value:
            raise Error(f"index {entry} is past the end of `{name}`, of extent {extent.value}.")
        return index_expr(entry)
