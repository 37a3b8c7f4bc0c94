"""The problem type."""

from dataclasses import dataclass

import numpy as np

from warploom.errors import Error
from warploom.ir.dtypes import bf16
from warploom.library import Problem, Strided
from warploom.library.operands import Distribution, Normal
from warploom.operators.matmul.problem import Matmul

MAX_ROWS = 16


@dataclass(frozen=True)
class NormedLinear(Problem):
    """`activation(rms_norm(A, gain) @ B + bias)` in bf16, with `Matmul`'s sizes and operands.

    The norm's scale is one number a row, so it is found beside the product and applied to the sums.
    The factor `A * gain` is not yet scaled, and so could overflow in float16.
    """

    op = "normed_linear"
    sizes = ("m", "n", "k")
    outputs = ("d",)
    dynamic = "m"
    weights = "b"

    m: int
    n: int
    k: int
    bias: bool = False
    activation: str | None = None

    def __post_init__(self) -> None:
        if self.product.m > MAX_ROWS or self.k % 8 or not self.k:
            raise Error(f"a norm joins a product of at most {MAX_ROWS} rows, with k in 8s.")

    @property
    def product(self) -> Matmul:
        return Matmul(self.m, self.n, self.k, bias=self.bias, activation=self.activation)

    @property
    def flops(self) -> int:
        return self.product.flops

    def operands(self) -> dict[str, Strided]:
        return self.product.operands() | {"gain": Strided.packed("gain", bf16, self.k)}

    def numbers(self) -> dict[str, float]:
        return {"alpha": 1.0, "eps": 1e-6}

    def draw(self, random: np.random.Generator) -> dict[str, Distribution | np.ndarray]:
        return {"a": Normal(3.0), "gain": Normal(0.25, 1.0), "b": Normal(self.k**-0.5)}
