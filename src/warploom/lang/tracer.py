"""Turns a Python function into a `Proc`, by running it once on traced values."""

import functools
import inspect
import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from warploom import ir
from warploom.errors import Error
from warploom.ir.collector import collector_paused
from warploom.ir.dtypes import as_dtype, f32, i32, i64
from warploom.lang.builder import RESERVED, Builder, checked_name, current, is_tracing, users_line
from warploom.lang.constructs import call
from warploom.lang.fusion import fuse_tile_loops
from warploom.lang.snapshots import inline_snapshots
from warploom.lang.values import Array, Value, unwrap

Size = int | str


@dataclass(frozen=True, slots=True)
class Tensor:
    """The type of an array parameter."""

    dtype: ir.DType
    shape: tuple[Size, ...]
    strides: tuple[Size, ...] | None = None
    constant: bool = False
    space: ir.Space = "global"
    aligned: bool = False

    def buffer(self, name: str) -> ir.Buffer:
        def exprs(sizes: Sequence[Size], dtype: ir.DType) -> tuple[ir.Expr, ...]:
            return tuple(
                ir.Var(n, dtype) if isinstance(n, str) else ir.const(n, dtype) for n in sizes
            )

        strides = None if self.strides is None else exprs(self.strides, i64)
        shape = exprs(self.shape, i32)
        return ir.Buffer(
            name,
            self.dtype,
            shape,
            self.space,
            strides,
            constant=self.constant,
            aligned=self.aligned,
        )


def tensor(
    dtype: Any,
    *shape: Size,
    strides: Sequence[Size] | None = None,
    constant: bool = False,
    space: ir.Space = "global",
    aligned: bool = False,
) -> Tensor:
    """An array parameter. A size or stride given as a name is read from the array at each call.

    `strides` count elements, and are row-major if left out. `constant` promises that no kernel
    still running writes the array, so that a dependent launch may read it before its wait. An
    `aligned` array's rows must start and end on multiples of 16 bytes, so `wl.copy` tests neither.
    """

    def checked(sizes: Sequence[Size], limit: int) -> tuple[Size, ...]:
        for size in sizes:
            if isinstance(size, str):
                if checked_name(size) in RESERVED:
                    raise Error(f"{size!r} cannot be a name: printed programs use it themselves.")
            elif not isinstance(size, numbers.Integral) or not 0 <= int(size) < limit:
                raise Error(f"a size or stride is a name or from 0 to {limit - 1}, not {size!r}.")
        return tuple(size if isinstance(size, str) else int(size) for size in sizes)

    if strides is not None and len(strides) != len(shape):
        raise Error(f"an array of {len(shape)} dimensions has as many strides, not {len(strides)}.")
    steps = None if strides is None else checked(strides, 2**62)
    return Tensor(as_dtype(dtype), checked(shape, 2**31), steps, constant, space, bool(aligned))


class KernelFunction:
    """A function marked `@wl.kernel`."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        self.name = function.__name__ if function.__name__.isidentifier() else "kernel"
        functools.update_wrapper(self, function)

    @collector_paused()
    def trace(self, *args: Any, **kwargs: Any) -> ir.Proc:
        """The program for these arguments.

        An array or a `wl.tensor` makes an array parameter. A dtype, or a number passed by
        position, makes a scalar one. Anything else is handed to the function as it is, and so is
        compiled in. An argument left out is taken from its annotation.
        """
        return self._trace(args, kwargs, aliased=False)

    def _trace(self, args: Sequence[Any], kwargs: dict[str, Any], aliased: bool) -> ir.Proc:
        """`aliased` says that the array parameters may overlap."""
        signature = inspect.signature(self.function)
        try:
            bound = signature.bind_partial(*map(_scalar_type, args), **kwargs)
        except TypeError as error:
            raise Error(f"cannot trace `{self.name}`: {error}.") from None
        builder, params = Builder(), []
        types = {name: self._type(p, bound.arguments) for name, p in signature.parameters.items()}
        for kind in types.values():
            if isinstance(kind, Tensor):
                sizes = (*kind.shape, *(kind.strides or ()))
                builder.taken.update(size for size in sizes if isinstance(size, str))
        for name, kind in types.items():
            param: ir.Buffer | ir.Var
            if isinstance(kind, Tensor):
                param = kind.buffer(builder.name(name))
                bound.arguments[name] = Array(ir.View.whole(param))
            elif isinstance(kind, ir.DType):
                param = ir.Var(builder.name(name), kind)
                bound.arguments[name] = Value(param)
            else:
                continue
            params.append(param)
            builder.parameters.add(param.name)
        overlapping = {param.name for param in params if aliased}
        builder.storage |= dict.fromkeys(overlapping, "the caller's")

        try:
            with builder.active():
                returned = self.function(*bound.args, **bound.kwargs)
        except Error as error:
            if "\n\n  " in str(error):  # it shows its line already
                raise
            raise type(error)(ir.located(str(error), users_line(error))) from None
        body = fuse_tile_loops(builder.close_block(1), builder)
        body = inline_snapshots(body, builder, overlapping)
        for branch, source in builder.unentered.items():
            raise Error(ir.located(str(branch), source))
        if returned is not None:
            raise Error(f"`{self.name}` returns a value. A kernel writes its results to an array.")
        proc = ir.Proc(self.name, tuple(params), body, builder.grid)
        ir.verify(proc)
        return proc

    def __call__(self, *args: Any) -> None:
        """Inside another kernel, calls this one as a procedure."""
        if not is_tracing():
            raise Error(
                f"`{self.name}` is a kernel's source. Run it with "
                f"wl.simulate({self.name}.trace(...), ...) or wl.compile({self.name}.trace(...)), "
                "or make it a PyTorch operator with warploom.torch.kernel_op."
            )
        values = [arg.view if isinstance(arg, Array) else ir.as_expr(unwrap(arg)) for arg in args]
        declared = [
            self.annotation(p) for p in inspect.signature(self.function).parameters.values()
        ]
        types = [kind or _type_of(value) for kind, value in zip(declared, values, strict=False)]
        buffers = [value.buffer for value in values if isinstance(value, ir.View)]
        storage = set(map(current().storage_of, buffers))
        aliased = len(storage) < len(buffers) or any(buffer.over for buffer in buffers)
        callee = self._trace(types, {}, aliased)
        if callee.grid or len(values) != len(callee.params):
            raise Error(f"`{self.name}` takes {len(callee.params)} arguments and calls no launch.")
        call(current().callee(callee), values)

    def annotation(self, parameter: inspect.Parameter) -> Tensor | ir.DType | None:
        kind = parameter.annotation
        if isinstance(kind, str) and "." in kind:  # `from __future__ import annotations`
            kind = inspect.get_annotations(self.function, eval_str=True)[parameter.name]
        return kind if isinstance(kind, Tensor | ir.DType) else None

    def _type(self, parameter: inspect.Parameter, given: dict[str, Any]) -> Any:
        if parameter.name in given:
            value = given[parameter.name]
            if isinstance(value, ir.DType) and parameter.kind is parameter.KEYWORD_ONLY:
                return None  # a type to compile in, not a scalar of that type
            is_array = hasattr(value, "dtype") and hasattr(value, "__dlpack__")
            return _array_type(value) if is_array else value
        kind = self.annotation(parameter)
        optional = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        if kind is None and parameter.default is parameter.empty and not optional:
            raise Error(
                f"`{self.name}` cannot be traced without `{parameter.name}`. Pass an array or a "
                "wl.tensor(...) to trace, or annotate the parameter with one."
            )
        return kind


def kernel(function: Callable[..., None]) -> KernelFunction:
    """Marks a function as a kernel, whose `trace` gives the program."""
    return KernelFunction(function)


def _scalar_type(value: Any) -> Any:
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return i32 if isinstance(value, numbers.Integral) else f32
    return value


def _array_type(array: Any) -> Tensor:
    dtype, shape = as_dtype(array.dtype), tuple(array.shape)
    if hasattr(array, "stride"):
        strides = tuple(array.stride())
    else:
        strides = tuple(stride // dtype.size_bytes for stride in array.strides)
    packed = all(n == 1 or strides[i] == math.prod(shape[i + 1 :]) for i, n in enumerate(shape))
    return tensor(dtype, *shape, strides=None if packed or 0 in shape else strides)


def _type_of(value: ir.View | ir.Expr) -> Tensor | ir.DType:
    if isinstance(value, ir.View):
        return Tensor(value.dtype, value.extents, space=value.buffer.space)
    return value.dtype
