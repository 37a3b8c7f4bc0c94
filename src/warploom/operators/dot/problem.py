"""A batch of dot products, as a value."""

from dataclasses import dataclass
from typing import ClassVar

from warploom.ir.dtypes import DType, bf16, f32
from warploom.library.problem import (
    SCALE_MODES,
    TMA_ALIGNMENT_BYTES,
    Problem,
    check_choice,
    check_sizes,
    check_types,
)


@dataclass(frozen=True, slots=True)
class Dot(Problem):
    """`m` dot products of length `k`. A scale is "none", "tensor" or "row"."""

    op: ClassVar[str] = "dot"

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
