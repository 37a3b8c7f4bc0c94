"""An operator on each row of a matrix, or its gradient, as a value."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from warploom.errors import Error
from warploom.ir.dtypes import DType, bf16, f32
from warploom.library import HALVES, Distribution, Normal, Problem, Strided
from warploom.library.problem import check_choice, check_sizes

TYPES = (f32, *HALVES)
MAX_WIDTH = 1 << 18  # what the registers of one cluster hold, in a gradient


@dataclass(frozen=True)
class Rows(Problem):
    """The forward pass reads `x` and writes `y`. The backward one reads `dy` and writes `dx`."""

    sizes = ("rows", "width")
    outputs: ClassVar[tuple[str, ...]] = ("y", "sum", "dx", "dweight", "dbias")
    dynamic = "rows"
    max_width: ClassVar[int] = MAX_WIDTH

    rows: int
    width: int
    dtype: DType = bf16
    backward: bool = False

    def __post_init__(self) -> None:
        check_sizes(0, rows=self.rows, width=self.width)
        check_choice("dtype", self.dtype, TYPES)
        if self.width > self.max_width:
            raise Error(
                f"{self.op} takes rows of up to {self.max_width:,} elements, not {self.width:,}."
            )

    @property
    def flops(self) -> int:
        return (8 if self.backward else 4) * self.rows * self.width

    @property
    def reductions_of_a_row(self) -> int:
        return 1 if self.backward else 2

    def matrices(self) -> list[str]:
        return ["x", "dy", "dx"] if self.backward else ["x", "y"]

    def vectors(self) -> list[str]:
        """The operands that have one element for each column."""
        return []

    def operands(self) -> dict[str, Strided]:
        shapes = dict.fromkeys(self.matrices(), (self.rows, self.width))
        vectors = {name: Strided.packed(name, self.dtype, self.width) for name in self.vectors()}
        return {name: Strided.packed(name, self.dtype, *shapes[name]) for name in shapes} | vectors

    def reductions(self) -> Iterator[Self]:
        yield replace(self, rows=min(self.rows, 70 if self.width < 1024 else 3))


@dataclass(frozen=True)
class Softmax(Rows):
    """In the backward pass, `x` holds the forward pass's result."""

    op = "softmax"

    def draw(self, random: np.random.Generator) -> dict[str, Distribution | np.ndarray]:
        share = 1 / max(self.width, 1)
        return {"x": Normal(share, share) if self.backward else Normal(3.0)}


@dataclass(frozen=True)
class RmsNorm(Rows):
    """With a `residual`, what is normalised is `sum = x + residual`, which is written too.

    In the backward pass `x` holds that sum, and `residual` the sum's own gradient, which is added.
    """

    op = "rms_norm"

    weight: bool = True
    residual: bool = False

    @property
    def reductions_of_a_row(self) -> int:
        return (1 + isinstance(self, LayerNorm)) * (1 + self.backward)

    def matrices(self) -> list[str]:
        added = ["residual"] if self.backward else ["residual", "sum"]
        return super().matrices() + added * self.residual

    def vectors(self) -> list[str]:
        return (["weight", "dweight"] if self.backward else ["weight"]) * self.weight

    def numbers(self) -> dict[str, float]:
        return {"eps": 1e-6}

    def draw(self, random: np.random.Generator) -> dict[str, Distribution | np.ndarray]:
        return {"x": Normal(2.0, 0.5), "weight": Normal(0.5, 1.0)}


@dataclass(frozen=True)
class LayerNorm(RmsNorm):
    """RMSNorm of the row less its mean, plus a bias."""

    op = "layer_norm"

    bias: bool = True

    def vectors(self) -> list[str]:
        return super().vectors() + ["dbias" if self.backward else "bias"] * self.bias

    def numbers(self) -> dict[str, float]:
        return {"eps": 1e-5}
