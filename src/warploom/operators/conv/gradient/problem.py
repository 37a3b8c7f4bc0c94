"""A gradient of a convolution, as a value. Its fields are those of the forward convolution."""

import math
from dataclasses import dataclass, replace

import numpy as np

from warploom.errors import Error
from warploom.ir.dtypes import f32
from warploom.library import HALVES, Distribution, Normal, Strided
from warploom.library.problem import check_choice
from warploom.operators.conv.problem import Conv2d

TYPES = (f32, *HALVES)


@dataclass(frozen=True)
class ConvGradient(Conv2d):
    """`dy` is the gradient of the convolution's output."""

    weights = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("dtype", self.dtype, TYPES)
        if self.activation or self.residual or self.epilogue or self.out != self.dtype:
            raise Error(f"{self.op} has no activation, residual, epilogue or other output type.")

    def _renamed(self, **names: str) -> dict[str, Strided]:
        forward = super().operands()
        return {name: replace(forward[old], base=name) for old, name in names.items()}


@dataclass(frozen=True)
class InputGradient(ConvGradient):
    """A `bias` has one value for each of the `in_channels`, as a transposed convolution's has."""

    op = "conv2d_dgrad"
    outputs = ("dx",)

    def operands(self) -> dict[str, Strided]:
        bias = {"bias": Strided.packed("bias", self.dtype, self.in_channels)} if self.bias else {}
        return self._renamed(d="dy", w="w", x="dx") | bias

    def draw(self, random: np.random.Generator) -> dict[str, Distribution | np.ndarray]:
        depth = math.prod(self.filter) * self.out_channels // self.groups
        return dict.fromkeys(("dy", "w"), Normal(depth**-0.25))


@dataclass(frozen=True)
class WeightGradient(ConvGradient):
    op = "conv2d_wgrad"
    outputs = ("dw",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bias:
            raise Error("a weight's gradient has no bias.")

    def operands(self) -> dict[str, Strided]:
        return self._renamed(d="dy", x="x", w="dw")

    def draw(self, random: np.random.Generator) -> dict[str, Distribution | np.ndarray]:
        return dict.fromkeys(("dy", "x"), Normal(max(self.gemm_sizes[0], 1) ** -0.25))
