"""From a kernel and its arguments to a `Step`, with every size and stride left symbolic.

A kernel here is a frozen dataclass. Its fields are all that is compiled in, and calling it with
the traced arguments, by name, traces its body.

Arguments may be grouped in tuples and named tuples, to any depth. The kernel gets the same groups,
with a traced array or number in each place. A None, a bool or a str reaches it unchanged.
"""

import inspect
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from warploom import ir, lang
from warploom.ir.dtypes import f32, i32
from warploom.library import Gpu
from warploom.library.plan import Recipe, Scalar, Step, Strided


class Body(Hashable, Protocol):
    @property
    def name(self) -> str: ...

    def __call__(self, *args: Any, **arguments: Any) -> None: ...


@runtime_checkable
class Loops(Protocol):
    """A kernel whose body is plain loops."""

    def scheduled(self, proc: ir.Proc) -> ir.Proc: ...


@dataclass(frozen=True, slots=True)
class Contiguous:
    """An array whose stride along `axis` is compiled in as 1, as wide accesses need."""

    array: Strided
    axis: int = -1


@dataclass(frozen=True, slots=True)
class Sized:
    """An array with a name for each size, so that the compiler knows which sizes are equal.

    Its stride along `axis`, if there is one, is compiled in as 1. All are, if it is `packed`.
    A `constant` array may be read before the kernel before has ended. The rows of an `aligned`
    one start and end on multiples of 16 bytes.
    """

    array: Strided
    sizes: tuple[str | int, ...]
    axis: int | None = None
    packed: bool = False
    constant: bool = False
    aligned: bool = False
    strides: tuple[int | str, ...] | None = None  # to compile in, in place of `axis`


# An int is an i32, and a float or a Scalar is an f32. An `ir.Const` has a type of its own.
Argument = Strided | Contiguous | Sized | Scalar | ir.Const | float | str | tuple[Any, ...] | None


def step(kernel: Body, **arguments: Argument) -> Step:
    """One launch of `kernel`. An argument that is None is left out."""
    values = []

    def declare(name: str, argument: Any) -> lang.Tensor | ir.DType:
        kind, value = _declared(name, argument)
        values.append(value)
        return kind

    given = {name: value for name, value in arguments.items() if value is not None}
    types = tuple((name, _map_leaves(declare, name, value)) for name, value in given.items())
    return Step(Recipe(build, (kernel, types)), tuple(values))


def build(kernel: Body, types: tuple[tuple[str, Any], ...]) -> ir.Proc:
    flat: dict[str, lang.Tensor | ir.DType] = {}
    for name, group in types:
        _map_leaves(flat.__setitem__, name, group)

    def body(*values: Any) -> None:
        traced = dict(zip(flat, values, strict=True))
        kernel(**{name: _map_leaves(traced.get, name, group) for name, group in types})

    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in flat]
    body.__dict__["__signature__"] = inspect.Signature(parameters)
    body.__name__ = kernel.name
    proc = lang.kernel(body).trace(*flat.values())
    return kernel.scheduled(proc) if isinstance(kernel, Loops) else proc


def contiguous_if(condition: bool, array: Strided, axis: int = -1) -> Strided | Contiguous:
    return Contiguous(array, axis) if condition else array


def has_dependent_launch(gpu: Gpu) -> bool:
    return gpu.capability >= (9, 0)


def _map_leaves(function: Callable[[str, Any], Any], name: str, group: Any) -> Any:
    """The group with `function(name, leaf)` for each array and number. A name is its path."""
    if group is None or isinstance(group, bool | str):
        return group
    if not isinstance(group, tuple):
        return function(name, group)
    if fields := getattr(group, "_fields", None):
        pairs = zip(fields, group, strict=True)
        return type(group)(*(_map_leaves(function, f"{name}_{key}", x) for key, x in pairs))
    return tuple(_map_leaves(function, f"{name}{n}", x) for n, x in enumerate(group))


def _declared(name: str, argument: Any) -> tuple[lang.Tensor | ir.DType, Strided | Scalar | float]:
    match argument:
        case Strided():
            return _tensor(name, argument, None), argument
        case Contiguous(array, axis):
            return _tensor(name, array, axis % len(array.shape)), array
        case Sized(array, sizes, axis, packed, constant, aligned, fixed):
            strides = None if packed else fixed or _tensor(name, array, axis).strides
            return lang.Tensor(array.dtype, sizes, strides, constant, aligned=aligned), array
        case ir.Const(value):
            return argument.dtype, value
        case Scalar() | float():
            return f32, argument
    return i32, argument


def _tensor(name: str, array: Strided, contiguous: int | None) -> lang.Tensor:
    axes = range(len(array.shape))
    strides = tuple(1 if axis == contiguous else f"{name}_stride{axis}" for axis in axes)
    return lang.Tensor(array.dtype, tuple(f"{name}_size{axis}" for axis in axes), strides)
