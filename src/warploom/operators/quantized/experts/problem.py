"""An expert layer with 4-bit weights, as a value."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from warploom.ir.dtypes import DType, bf16
from warploom.library import Distribution, Problem, Strided
from warploom.operators.moe.problem import Moe, busy_groups
from warploom.operators.quantized.packing import Encoding, Format
from warploom.operators.quantized.problem import QuantizedLinear, draw_weight

STACKS = ("gate_up_", "down_")  # what the names of each weight's arrays start with


@dataclass(frozen=True)
class QuantizedMoe(Problem):
    """A `Moe` whose two weights are encoded alike, as a `QuantizedLinear`'s is."""

    op = "quantized_moe"
    sizes = Moe.sizes
    outputs = ("d",)
    dynamic = "tokens"

    tokens: int
    experts: int
    top: int
    hidden: int
    inner: int
    group_size: int
    dtype: DType = bf16
    activation: str = "swiglu"
    format: Format = "int4"
    scale_dtype: DType | None = None
    zero_points: bool = False

    def __post_init__(self) -> None:
        up, _ = self.layers
        object.__setattr__(self, "group_size", up.group_size)
        object.__setattr__(self, "scale_dtype", up.scale_dtype)

    @property
    def unquantized(self) -> Moe:
        sizes = (getattr(self, name) for name in self.sizes)
        return Moe(*sizes, dtype=self.dtype, activation=self.activation)  # type: ignore[misc]

    @property
    def layers(self) -> tuple[QuantizedLinear, QuantizedLinear]:
        """One expert's two layers, as if it had every row."""
        plain, names = self.unquantized, ("format", "scale_dtype", "zero_points")
        options = {name: getattr(self, name) for name in ("group_size", "dtype", *names)}
        rows, columns = plain.rows, plain.up_columns
        up = QuantizedLinear(rows, columns, self.hidden, activation=self.activation, **options)
        return up, QuantizedLinear(rows, self.hidden, self.inner, **options)

    @property
    def encoding(self) -> Encoding:
        return self.layers[0].encoding

    @property
    def flops(self) -> int:
        return self.unquantized.flops

    @property
    def bytes_moved(self) -> int:
        """The weights of an expert with no token are not read."""
        busy = math.ceil(busy_groups(self.experts, self.tokens * self.top))
        tokens_bytes = 2 * self.tokens * self.hidden * self.dtype.size_bytes
        return tokens_bytes + busy * sum(layer.weight_bytes for layer in self.layers)

    def operands(self) -> dict[str, Strided]:
        found = self.unquantized.operands()
        for prefix, layer in zip(STACKS, self.layers, strict=True):
            del found[prefix.removesuffix("_")]
            arrays = layer.encoding.arrays(self.experts, layer.n, layer.k, prefix)
            found |= {array.base: array for array in arrays if array}
        return found

    def draw(self, random: np.random.Generator) -> dict[str, Distribution | np.ndarray]:
        found = self.unquantized.draw(random)
        for prefix, layer in zip(STACKS, self.layers, strict=True):
            found |= draw_weight(self.format, max(layer.k, 1) ** -0.5, prefix)
        return found

    def words(self) -> Sequence[object]:
        return [*self.unquantized.words(), *self.layers[0].weight_words()]

    def cells(self) -> dict[str, Any]:
        implied = "scale_dtype" not in self.layers[0].cells()
        return {
            name: v for name, v in super().cells().items() if name != "scale_dtype" or not implied
        }

    def reductions(self) -> Iterator[Self]:
        for smaller in self.unquantized.reductions():
            yield replace(self, **{name: getattr(smaller, name) for name in self.sizes})
