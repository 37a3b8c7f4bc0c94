"""What a family answers with: the launches that compute one problem, as data."""

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace

from warploom.ir import DType, Proc

_LEAST_SKEWED_BYTES = 128  # shorter rows are mostly edge


@dataclass(frozen=True, slots=True)
class Strided:
    """A window on the memory called `base`: an operand of the call, or a plan's scratch.

    Strides and the offset count elements. `alignment_bytes` is the largest power of two, up to
    16, that divides the base's address. `constant` is the caller's promise that no unfinished work
    writes the memory. An `overlapping` view has rows that share elements, and is for TMA.
    """

    base: str
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    alignment_bytes: int = 16
    constant: bool = False
    overlapping: bool = False

    @staticmethod
    def packed(base: str, dtype: DType, *shape: int) -> "Strided":
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return Strided(base, dtype, shape, strides)

    def permuted(self, *order: int) -> "Strided":
        shape, strides = (tuple(sizes[i] for i in order) for sizes in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def with_axis(self, axis: int, size: int, stride: int = 0) -> "Strided":
        """With a new axis, which becomes number `axis`."""
        shape = (*self.shape[:axis], size, *self.shape[axis:])
        return replace(
            self, shape=shape, strides=(*self.strides[:axis], stride, *self.strides[axis:])
        )

    def cut(self, axis: int, parts: int) -> "Strided":
        """`axis` becomes two: so many parts, and the index within one."""
        inner = self.shape[axis] // parts
        part = replace(self, shape=(*self.shape[:axis], inner, *self.shape[axis + 1 :]))
        return part.with_axis(axis, parts, inner * self.strides[axis])

    def vector_bytes(self, axis: int = -1) -> int:
        """The widest aligned access along `axis`, up to 16 bytes, wherever its runs start.

        The length of a run is not considered. An axis that is not contiguous gives one element.
        """
        axis, size = axis % len(self.shape), self.dtype.size_bytes
        if self.strides[axis] != 1 and self.shape[axis] > 1:
            return size
        steps = [s for i, s in enumerate(self.strides) if i != axis and self.shape[i] > 1]
        return max(size, math.gcd(16, self.alignment_bytes, size * math.gcd(self.offset, *steps)))


def vector_length(array: Strided, axis: int = -1, *multiples: int) -> int:
    """The elements in the widest access along `axis` whose length divides `multiples`."""
    size = array.dtype.size_bytes
    length = math.gcd(array.vector_bytes(axis) // size, *multiples)
    return length if length * size >= 4 else 1


def can_skew(array: Strided) -> bool:
    """Whether a kernel can find the 16-byte boundaries of each row, and gains by it."""
    long = array.shape[-1] * array.dtype.size_bytes >= _LEAST_SKEWED_BYTES
    return long and array.strides[-1] == 1 and array.alignment_bytes == 16


@dataclass(frozen=True, slots=True)
class Scalar:
    """A number that each call gives anew, such as alpha."""

    name: str


@dataclass(frozen=True, slots=True)
class Recipe:
    """One kernel: `build(*arguments)` traces it.

    The function's name and the arguments' `repr` key the disk cache, so that a cached kernel
    loads without tracing. The arguments hold all that changes the code, and no size that is
    symbolic in it.
    """

    build: Callable[..., Proc]
    arguments: tuple[Hashable, ...]
    may_spill: bool = False  # for a last resort, which is better slow than refused

    @property
    def key(self) -> str:
        return f"{self.build.__module__}.{self.build.__qualname__}{self.arguments!r}"


@dataclass(frozen=True, slots=True)
class Step:
    """One launch, with an argument for each parameter of the recipe's `Proc`."""

    recipe: Recipe
    arguments: tuple[Strided | Scalar | int | float, ...]


@dataclass(frozen=True, slots=True)
class Plan:
    """Launches, in stream order. Scratch memory is uninitialised and lives for one call."""

    steps: tuple[Step, ...]
    scratch_bytes: Mapping[str, int] = field(default_factory=dict)
