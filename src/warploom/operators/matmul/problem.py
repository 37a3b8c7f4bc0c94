"""A product of matrices, as a value. Sizes are row-major, as in PyTorch."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np

from warploom.errors import Error
from warploom.ir.dtypes import DType, bf16, f32
from warploom.library import ACTIVATIONS, Distribution, Strided
from warploom.library.operands import as_stated, dense
from warploom.library.problem import (
    LINE_ROWS,
    SMOOTH_ACTIVATIONS,
    TMA_ALIGNMENT_BYTES,
    bucket_top,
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
    epilogue_words,
    usual_output,
)
from warploom.tile.spec import SCALE_BLOCK

TRAINING_PASSES = ("forward", "backward")
_FEW_ROWS = 16


@dataclass(frozen=True)
class Matmul(TwoFactors):
    """`D[m,n] = epilogue(activation(alpha * scales * A[m,k] B[k,n] + beta * C + bias))`.

    With `activation="swiglu"`, the two halves of the `n` columns are the gate and the value, and
    D has `n // 2` columns. `unaligned` lists those of "a", "b" and "d" whose address or strides
    TMA cannot follow; left as None, it becomes what packed storage gives.

    `training` gives the activation's part in a training step. In the "forward" pass its argument
    is kept too, in Z, which is like D. In the "backward" pass C holds that argument, and is not
    added: D is the sum times the activation's slope at C.
    """

    op = "matmul"
    sizes = ("m", "n", "k", "batch")
    weights = "b"

    m: int
    n: int
    k: int
    batch: int = 1
    a: DType = bf16
    b: DType = bf16
    out: DType = bf16
    trans_a: bool = False
    trans_b: bool = True
    bias: bool = False
    activation: str | None = None
    residual: bool = False  # beta is not 0
    scale_a: str = "none"  # "row": one for each row of A; "block": one for each 1x128
    scale_b: str = "none"  # "row": one for each column of B; "block": one for each 128x128
    fast_accumulate: bool = False
    epilogue: str | None = None  # a user's function, as its printed expression
    unaligned: str | None = None
    training: str | None = None

    def __post_init__(self) -> None:
        check_sizes(0, m=self.m, n=self.n, k=self.k, batch=self.batch)
        check_types(self.a, self.b, self.out)
        check_choice("activation", self.activation, (None, *ACTIVATIONS, "swiglu"))
        check_choice("scale_a", self.scale_a, SCALE_MODES)
        check_choice("scale_b", self.scale_b, SCALE_MODES)
        if self.activation == "swiglu" and self.n % 2:
            raise Error(f"swiglu splits the columns into two halves, and n={self.n} is odd.")
        if self.activation == "swiglu" and self.residual:
            raise Error("swiglu halves the columns, so it cannot be combined with `c`.")
        if (self.scale_a == "block") != (self.scale_b == "block"):
            raise Error("block scales must be given for both operands: 1x128 on A, 128x128 on B.")
        if self.scale_a == "block" and not self.a.is_fp8:
            raise Error(f"block scales need FP8 operands, and these are {self.a}.")
        check_choice("training", self.training, (None, *TRAINING_PASSES))
        allowed = ACTIVATIONS if self.training == "backward" else SMOOTH_ACTIVATIONS
        if self.training and self.activation not in allowed:
            raise Error(f"training={self.training} needs one of {', '.join(allowed)}.")
        if self.training and (self.residual or self.epilogue or self.out.is_fp8):
            raise Error(f"training={self.training} takes no residual, epilogue or FP8 output.")
        if self.unaligned is None:
            rows = {
                "a": (self.m if self.trans_a else self.k) * self.a.size_bytes,
                "b": (self.k if self.trans_b else self.n) * self.b.size_bytes,
                "d": self.out_columns * self.out.size_bytes,
            }
            ragged = "".join(name for name, size in rows.items() if size % TMA_ALIGNMENT_BYTES)
            object.__setattr__(self, "unaligned", ragged)

    @property
    def out_columns(self) -> int:
        return self.n // 2 if self.activation == "swiglu" else self.n

    @property
    def reads_c(self) -> bool:
        return self.residual or self.training == "backward"

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    @property
    def bytes_moved(self) -> int:
        inputs = (self.m * self.a.size_bytes + self.n * self.b.size_bytes) * self.k
        like_d = 1 + self.reads_c + (self.training == "forward")
        outputs = self.m * self.out_columns * self.out.size_bytes * like_d
        return self.batch * (inputs + outputs)

    def resized(self, **sizes: int) -> Self:
        """The same kind of problem at other sizes, in packed storage."""
        changes: dict[str, Any] = {**sizes, "unaligned": None}
        return replace(self, **changes)

    def operands(self) -> dict[str, Strided]:
        batch, m, n, k, ragged = self.batch, self.m, self.n, self.k, self.unaligned or ""
        rows, columns = (0, 1, 2), (0, 2, 1)
        a_order, b_order = (columns if flag else rows for flag in (self.trans_a, self.trans_b))
        result, addend = (batch, m, self.out_columns), usual_output(self.out)
        operands = [
            as_stated("a", self.a, (batch, m, k), a_order, "a" in ragged),
            as_stated("b", self.b, (batch, k, n), b_order, "b" in ragged),
            as_stated("d", self.out, result, rows, "d" in ragged),
        ]
        if self.bias:
            operands.append(Strided.packed("bias", addend, n))
        if self.reads_c:
            operands.append(as_stated("c", addend, result, rows, "d" in ragged))
        if self.training == "forward":
            operands.append(as_stated("z", self.out, result, rows, "d" in ragged))
        if self.scale_a == "block":
            k_blocks, n_blocks = -(-k // SCALE_BLOCK), -(-n // SCALE_BLOCK)
            operands.append(Strided.packed("scale_a", f32, batch, m, k_blocks))
            operands.append(dense("scale_b", f32, (batch, k_blocks, n_blocks), b_order))
        else:
            operands += self.scale_operands((batch, m, 1), (batch, 1, n))
        return {operand.base: operand for operand in operands}

    def numbers(self) -> dict[str, float]:
        return {"alpha": 1.0, "beta": 1.0}

    def draw(self, random: np.random.Generator) -> dict[str, Distribution | np.ndarray]:
        return draw_terms(self.k, self.a, "ab")

    @property
    def layout(self) -> str:
        return "nt"[self.trans_a] + "nt"[self.trans_b]

    def words(self) -> Sequence[object]:
        return [
            f"{self.m}x{self.n}x{self.k}",
            self.batch != 1 and f"batch={self.batch}",
            self.a if self.a == self.b else f"{self.a}*{self.b}",
            self.out != self.a and f"out={self.out}",
            self.layout,
            self.scale_word(),
            self.fast_accumulate and "fast_accumulate",
            *epilogue_words(self),
            self.training and f"training={self.training}",
            self.unaligned and f"unaligned={self.unaligned}",
        ]

    @classmethod
    def columns(cls) -> dict[str, Any]:
        columns = {name: kind for name, kind in super().columns().items() if "trans" not in name}
        return columns | {"layout": Literal["nn", "nt", "tn", "tt"]}

    @classmethod
    def from_cells(cls, cells: dict[str, Any]) -> Self:
        a, b = cells.pop("layout", "nt")
        return super().from_cells(cells | {"trans_a": a == "t", "trans_b": b == "t"})

    def cells(self) -> dict[str, Any]:
        cells = {name: cell for name, cell in super().cells().items() if "trans" not in name}
        return cells | {"layout": self.layout}

    def is_like(self, other: Self) -> bool:
        def kind(p: Matmul) -> object:
            modes = p.scale_a == "block", p.activation == "swiglu", p.fast_accumulate
            # With few rows, the layout too decides which kernels there are.
            return p.a.size_bytes, p.unaligned, modes, self.m <= _FEW_ROWS and p.layout

        return kind(self) == kind(other)

    def bucket(self) -> Self:
        top = bucket_top(self.m)
        if self.trans_a and top > self.m:
            # M is the length of A's rows, which rounding must leave no better aligned.
            top -= math.gcd(self.m, LINE_ROWS) % LINE_ROWS
        return replace(self, m=top)

    def with_dynamic_size(self, size: int) -> Self:
        return self.resized(m=size) if self.trans_a else replace(self, m=size)

    def reductions(self) -> Iterator[Self]:
        for depth, width in REDUCED_SIZES:
            n = shrunk(self.out_columns, width) * (self.n // self.out_columns)
            m, k = shrunk(self.m, width), shrunk(self.k, depth)
            yield replace(self, m=m, n=n, k=k, batch=min(self.batch, 2))
