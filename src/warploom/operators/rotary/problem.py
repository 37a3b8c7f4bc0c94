"""The problem type."""

from dataclasses import dataclass

import numpy as np

from warploom.errors import Error
from warploom.ir.dtypes import DType, bf16, i64
from warploom.library import Problem, Strided
from warploom.library.operands import Distribution, Normal
from warploom.library.problem import HALVES, check_choice, check_sizes

MAX_WIDTH = 256


@dataclass(frozen=True)
class Rotary(Problem):
    """Each head of `q` and `k` becomes `x * cos + cat(-second half, first half) * sin`.

    With `normed`, an RMSNorm of the head comes first. The queries go to `rotated`. Token t's keys
    and values go to place `start + t` of the caches, of which only those places are operands here.
    """

    op = "rotary"
    sizes = ("batch", "tokens", "heads", "kv_heads", "width")
    outputs = ("rotated", "keys", "values")
    dynamic = "batch"

    batch: int
    tokens: int
    heads: int
    kv_heads: int
    width: int
    dtype: DType = bf16
    normed: bool = False

    def __post_init__(self) -> None:
        check_sizes(1, **{name: getattr(self, name) for name in self.sizes})
        check_choice("dtype", self.dtype, HALVES)
        if self.width % 2 or self.width > MAX_WIDTH:
            raise Error(
                f"a rotated head's width is even and at most {MAX_WIDTH}, not {self.width}."
            )

    @property
    def flops(self) -> int:
        return 3 * self.batch * self.tokens * (self.heads + self.kv_heads) * self.width

    def operands(self) -> dict[str, Strided]:
        heads = {"q": self.heads, "rotated": self.heads, "cos": 1, "sin": 1}
        heads |= dict.fromkeys(("k", "v", "keys", "values"), self.kv_heads)
        shapes = {name: (self.batch, n, self.tokens, self.width) for name, n in heads.items()}
        gains = dict.fromkeys(("q_gain", "k_gain") * self.normed, (self.width,))
        found = {n: Strided.packed(n, self.dtype, *shape) for n, shape in (shapes | gains).items()}
        return found | {"start": Strided.packed("start", i64, 1)}

    def numbers(self) -> dict[str, float]:
        return {"eps": 1e-6}

    def draw(self, random: np.random.Generator) -> dict[str, Distribution | np.ndarray]:
        gains = dict.fromkeys(("q_gain", "k_gain") * self.normed, Normal(0.25, 1.0))
        return {"start": np.zeros(1, np.int64), **gains}
