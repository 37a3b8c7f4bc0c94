"""The cross entropy of each row of logits, as a value."""

from dataclasses import dataclass

import numpy as np

from warploom.errors import Error
from warploom.ir.dtypes import f32, i32
from warploom.library import Distribution, Normal, Strided, Uniform
from warploom.operators.norm.problem import Rows

IGNORED = -1  # the target of a row whose loss and gradient are zero


@dataclass(frozen=True)
class CrossEntropy(Rows):
    """With `backward`, `dx` is written beside `loss`: its gradient, times each row's `scale`.

    The last `unused` columns are no classes. They make the rows whole vectors, and get zeros.
    """

    op = "cross_entropy"
    outputs = ("loss", "dx")
    max_width = 1 << 19

    unused: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.unused < self.width:
            raise Error(f"{self.width} columns with {self.unused} unused leave no class.")

    @property
    def classes(self) -> int:
        return self.width - self.unused

    @property
    def reductions_of_a_row(self) -> int:
        return 2

    def matrices(self) -> list[str]:
        return ["x", "dx"] if self.backward else ["x"]

    def operands(self) -> dict[str, Strided]:
        types = {"target": i32, "loss": f32} | ({"scale": f32} if self.backward else {})
        by_row = {name: Strided.packed(name, dtype, self.rows) for name, dtype in types.items()}
        return super().operands() | by_row

    def draw(self, random: np.random.Generator) -> dict[str, Distribution | np.ndarray]:
        target = random.integers(0, self.classes, self.rows)
        target[1::4] = IGNORED
        return {"x": Normal(3.0), "target": target, "scale": Uniform(0.5, 1.5)}
