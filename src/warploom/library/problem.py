"""A problem is a value: all that decides which kernel is right and which is fastest."""

import dataclasses
import math
import typing
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from warploom.errors import Error
from warploom.ir.dtypes import DType, bf16, e4m3, e5m2, f16, f32, i32, i64
from warploom.library.operands import Distribution
from warploom.library.plan import Strided

HALVES = (f16, bf16)
FLOATS = (f32, *HALVES, e4m3, e5m2)
INDICES = (i32, i64)
SMOOTH_ACTIVATIONS = ("gelu", "gelu_tanh", "silu")
ACTIVATIONS = ("relu", *SMOOTH_ACTIVATIONS)
# Indices are 32-bit; the margin lets a kernel round a size up to whole tiles.
MAX_SIZE = 2**31 - 2**16
TMA_ALIGNMENT_BYTES = 16
LINE_ROWS = 64  # of 16-bit numbers, that fill a line of L2

Pair = tuple[int, int]


@dataclass(frozen=True)
class Problem(ABC):
    """The base of each operator's problem type, a frozen dataclass that raises `Error` if invalid.

    A field is an int, bool, str, `Literal`, `DType` or `Pair`, or may be None too. Only `operands`
    and `flops` have to be written: every other answer follows from the fields.
    """

    op: ClassVar[str]
    sizes: ClassVar[tuple[str, ...]]  # the fields that are sizes
    outputs: ClassVar[tuple[str, ...]]  # the operands that are written, where they are present
    dynamic: ClassVar[str | None] = None  # the size that changes from call to call
    weights: ClassVar[str | None] = None  # the operand that a caller may promise is constant

    @abstractmethod
    def operands(self) -> dict[str, Strided]:
        """Inputs and outputs by name, in dense storage that is as aligned as the problem says."""

    @property
    @abstractmethod
    def flops(self) -> int:
        """0 if the problem is empty."""

    @property
    def bytes_moved(self) -> int:
        """Each input read once and each output written once."""
        return sum(math.prod(x.shape) * x.dtype.size_bytes for x in self.operands().values())

    @property
    def dtypes(self) -> list[DType]:
        """Those that the fields name, the main input's first."""
        return [value for value in self.fields().values() if isinstance(value, DType)]

    @property
    def first_output(self) -> str:
        return next(name for name in self.outputs if name in self.operands())

    def numbers(self) -> dict[str, float]:
        """A usual value for each `Scalar` of its plans."""
        return {}

    def draw(self, random: np.random.Generator) -> dict[str, Distribution | np.ndarray]:
        """Valid inputs: a distribution, or the very indices. One left out is standard normal."""
        return {}

    def words(self) -> Sequence[object]:
        """Its one-line spelling, after the operator's name. False ones are left out."""
        sizes = "x".join(str(getattr(self, name)) for name in self.sizes)
        options = {name: cell for name, cell in self.cells().items() if name not in self.sizes}
        return [sizes, options.pop("dtype", None), *map(spell_option, options, options.values())]

    def spell_sizes(self) -> str:
        changed = self.changed_fields()
        return " ".join(f"{name}={changed[name]}" for name in self.sizes if name in changed)

    def fields(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def changed_fields(self) -> dict[str, Any]:
        """The fields that do not have their defaults."""
        defaults = {field.name: field.default for field in dataclasses.fields(self)}
        return {name: value for name, value in self.fields().items() if value != defaults[name]}

    @classmethod
    def columns(cls) -> dict[str, Any]:
        """The type of each of its CSV columns. A field with no default is a required column."""
        types = typing.get_type_hints(cls)
        return {field.name: types[field.name] for field in dataclasses.fields(cls)}

    @classmethod
    def required(cls) -> list[str]:
        return [f.name for f in dataclasses.fields(cls) if f.default is dataclasses.MISSING]

    @classmethod
    def from_cells(cls, cells: dict[str, Any]) -> Self:
        return cls(**cells)

    def cells(self) -> dict[str, Any]:
        """The inverse of `from_cells`, without the defaults but for that of `dtype`."""
        dtype = {name: value for name, value in self.fields().items() if name == "dtype"}
        return dtype | self.changed_fields()

    @classmethod
    def coordinates(cls, fields: Mapping[str, Any]) -> tuple[int, ...]:
        """The sizes that place a problem in the grid, from its fields or its stored record."""
        return tuple(fields[name] if name in fields else getattr(cls, name) for name in cls.sizes)

    def is_like(self, other: Self) -> bool:
        """Whether a configuration that was tuned for `other` is worth trying for this problem."""
        return all(
            v == getattr(other, name) for name, v in self.fields().items() if name not in self.sizes
        )

    def bucket(self) -> Self:
        """The problem that kernels are chosen for, so that a changing size mostly keeps its own."""
        if self.dynamic is None:
            return self
        return replace(self, **{self.dynamic: bucket_top(getattr(self, self.dynamic))})

    def with_dynamic_size(self, size: int) -> Self:
        """The problem of the same call with that many rows or tokens."""
        assert self.dynamic is not None
        return replace(self, **{self.dynamic: size})

    def reductions(self) -> Iterator[Self]:
        """Smaller problems of the same kind for the simulator, smallest first."""
        for most in 16, 144, 1024:
            try:
                yield replace(self, **{n: shrunk(getattr(self, n), most) for n in self.sizes})
            except Error:
                continue


def spell(problem: Problem) -> str:
    """The problem in a few words, for messages and tables."""
    return " ".join(str(word) for word in (problem.op, *problem.words()) if word)


def spell_value(value: object) -> str:
    if isinstance(value, tuple):
        return str(value[0]) if value[0] == value[1] else f"{value[0]}x{value[1]}"
    return str(value).lower() if isinstance(value, bool | None) else str(value)


def spell_option(name: str, value: object) -> str:
    if value is True:
        return name
    return str(value) if name == "activation" and value else f"{name}={spell_value(value)}"


def bucket_top(size: int) -> int:
    """The largest size of its bucket. Steps follow tile heights, so rounding seldom adds a tile."""
    if size <= 16:
        return 1 << (size - 1).bit_length() if size else 0
    step = 8 if size <= 64 else 16 if size <= 256 else 32 if size <= 512 else 64
    step = max(step, 1 << (size - 1).bit_length() >> 5)
    return size if size > 1 << 30 else -(-size // step) * step


def shrunk(size: int, most: int) -> int:
    """A size of about `most` at the largest, with the same remainder and so the same alignment."""
    return min(size, most + size % 16)


def check_sizes(least: int, **sizes: int) -> None:
    for name, size in sizes.items():
        if not least <= size <= MAX_SIZE:
            raise Error(f"{name}={size} is outside the supported range, {least} to {MAX_SIZE}.")


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        listed = ", ".join(repr(c) if isinstance(c, str) else str(c) for c in choices)
        shown = value if isinstance(value, DType) else repr(value)
        raise Error(f"{name}={shown} is not one of {listed}.")
