"""From a kernel and its arguments to a `Step`, with every size and stride left symbolic.

A kernel here is a frozen dataclass. Its fields are all that is compiled in, and calling it with
the traced arguments, by name, traces its body.
"""

import inspect
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from warploom import ir, isa, lang
from warploom.ir.dtypes import f32, i32
from warploom.library import Gpu
from warploom.library.plan import Recipe, Scalar, Step, Strided

LAUNCH_US = 2.0  # what an empty kernel takes in a stream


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
    """An array with a name for each size, so that a schedule knows which sizes are equal.

    Its stride along `axis`, if there is one, is compiled in as 1. All are, if it is `packed`.
    """

    array: Strided
    sizes: tuple[str | int, ...]
    axis: int | None = None
    packed: bool = False


@dataclass(frozen=True, slots=True)
class Typed:
    """An integer argument that is not an i32."""

    value: int
    dtype: ir.DType


Argument = Strided | Contiguous | Sized | Typed | Scalar | int | None


def step(kernel: Body, **arguments: Argument) -> Step:
    """One launch of `kernel`. An argument that is None is left out."""
    given = {name: _declared(name, value) for name, value in arguments.items() if value is not None}
    types = tuple((name, kind) for name, (kind, _) in given.items())
    return Step(Recipe(build, (kernel, types)), tuple(value for _, value in given.values()))


def build(kernel: Body, types: tuple[tuple[str, lang.Tensor | ir.DType], ...]) -> ir.Proc:
    names = [name for name, _ in types]

    def body(*values: Any) -> None:
        kernel(**dict(zip(names, values, strict=True)))

    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in names]
    body.__dict__["__signature__"] = inspect.Signature(parameters)
    body.__name__ = kernel.name
    proc = lang.kernel(body).trace(*(kind for _, kind in types))
    return kernel.scheduled(proc) if isinstance(kernel, Loops) else proc


def contiguous_if(condition: bool, array: Strided, axis: int = -1) -> Strided | Contiguous:
    return Contiguous(array, axis) if condition else array


def launches_early(gpu: Gpu) -> bool:
    """Whether the card has dependent launch."""
    return gpu.capability >= (9, 0)


def take_turn(dependent: bool) -> None:
    """Comes before a kernel's first access to global memory."""
    if dependent:
        isa.wait_for_previous_kernel()
        isa.let_next_kernel_start()


def _declared(
    name: str, argument: Strided | Contiguous | Sized | Typed | Scalar | int
) -> tuple[lang.Tensor | ir.DType, Strided | Scalar | int]:
    match argument:
        case Strided():
            return _tensor(name, argument, None), argument
        case Contiguous(array, axis):
            return _tensor(name, array, axis % len(array.shape)), array
        case Sized(array, sizes, axis, packed):
            strides = None if packed else _tensor(name, array, axis).strides
            return lang.Tensor(array.dtype, sizes, strides), array
        case Typed(value, dtype):
            return dtype, value
        case Scalar():
            return f32, argument
    return i32, argument


def _tensor(name: str, array: Strided, contiguous: int | None) -> lang.Tensor:
    axes = range(len(array.shape))
    strides = tuple(1 if axis == contiguous else f"{name}_stride{axis}" for axis in axes)
    return lang.Tensor(array.dtype, tuple(f"{name}_size{axis}" for axis in axes), strides)
