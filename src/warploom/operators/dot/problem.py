"""A batch of dot products, as a value."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from warploom.ir.dtypes import DType, bf16, f32
from warploom.library import Distribution, Strided
from warploom.library.operands import as_stated
from warploom.library.problem import (
    TMA_ALIGNMENT_BYTES,
    check_choice,
    check_sizes,
    shrunk,
)
from warploom.operators.matmul.factors import (
    REDUCED_SIZES,
    SCALE_MODES,
    TwoFactors,
    check_types,
    draw_terms,
)


@dataclass(frozen=True)
class Dot(TwoFactors):
    """`m` dot products of length `k`. A scale is "none", "tensor" or "row"."""

    op = "dot"
    sizes = ("m", "k")

    m: int
    k: int
    a: DType = bf16
    b: DType = bf16
    out: DType = f32
    scale_a: str = "none"
    scale_b: str = "none"
    unaligned: str | None = None  # those of "a" and "b" whose rows start off a 16-byte boundary

    def __post_init__(self) -> None:
        check_sizes(0, m=self.m, k=self.k)
        check_types(self.a, self.b, self.out)
        check_choice("scale_a", self.scale_a, SCALE_MODES[:3])
        check_choice("scale_b", self.scale_b, SCALE_MODES[:3])
        if self.unaligned is None:
            ragged = self.k * self.a.size_bytes % TMA_ALIGNMENT_BYTES
            object.__setattr__(self, "unaligned", "ab" if ragged else "")

    @property
    def flops(self) -> int:
        return 2 * self.m * self.k

    @property
    def bytes_moved(self) -> int:
        return self.m * (self.k * (self.a.size_bytes + self.b.size_bytes) + self.out.size_bytes)

    @staticmethod
    def default_output(inputs: DType) -> DType:
        return f32

    def operands(self) -> dict[str, Strided]:
        shape, ragged = (self.m, self.k), self.unaligned or ""
        operands = [
            as_stated("a", self.a, shape, (0, 1), "a" in ragged),
            as_stated("b", self.b, shape, (0, 1), "b" in ragged),
            Strided.packed("d", self.out, self.m),
            *self.scale_operands((self.m,), (self.m,)),
        ]
        return {operand.base: operand for operand in operands}

    def draw(self, random: np.random.Generator) -> dict[str, Distribution | np.ndarray]:
        return draw_terms(self.k, self.a, "ab")

    def words(self) -> Sequence[object]:
        return [
            f"{self.m}x{self.k}",
            self.a if self.a == self.b else f"{self.a}*{self.b}",
            self.out != f32 and f"out={self.out}",
            self.scale_word(),
            self.unaligned and f"unaligned={self.unaligned}",
        ]

    def is_like(self, other: Self) -> bool:
        return (self.a.size_bytes, self.unaligned) == (other.a.size_bytes, other.unaligned)

    def reductions(self) -> Iterator[Self]:
        for depth, width in REDUCED_SIZES:
            yield replace(self, m=shrunk(self.m, width), k=shrunk(self.k, depth))
