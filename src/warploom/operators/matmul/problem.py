"""A product of matrices, as a value."""

import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar

from warploom.errors import Error
from warploom.ir.dtypes import DType, bf16
from warploom.library.problem import (
    ACTIVATIONS,
    SCALE_MODES,
    SMOOTH_ACTIVATIONS,
    TMA_ALIGNMENT_BYTES,
    TRAINING_PASSES,
    Problem,
    check_choice,
    check_sizes,
    check_types,
)


@dataclass(frozen=True, slots=True)
class Matmul(Problem):
    """`D[m,n] = epilogue(activation(alpha * scales * A[m,k] B[k,n] + beta * C + bias))`.

    With `activation="swiglu"`, the two halves of the `n` columns are the gate and the value, and
    D has `n // 2` columns. `unaligned` lists those of "a", "b" and "d" whose address or strides
    TMA cannot follow; left as None, it becomes what packed storage gives.

    `training` gives the activation's part in a training step. In the "forward" pass its argument
    is kept too, in Z, which is like D. In the "backward" pass C holds that argument, and is not
    added: D is the sum times the activation's slope at C.
    """

    op: ClassVar[str] = "matmul"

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
        if self.training and self.activation not in SMOOTH_ACTIVATIONS:
            raise Error(f"training={self.training} needs one of {', '.join(SMOOTH_ACTIVATIONS)}.")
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
        """Each input read once and the output written once."""
        inputs = (self.m * self.a.size_bytes + self.n * self.b.size_bytes) * self.k
        like_d = 1 + self.reads_c + (self.training == "forward")
        outputs = self.m * self.out_columns * self.out.size_bytes * like_d
        return self.batch * (inputs + outputs)

    def resized(self, **sizes: int) -> "Matmul":
        """The same kind of problem at other sizes, in packed storage."""
        changes: dict[str, Any] = {**sizes, "unaligned": None}
        return dataclasses.replace(self, **changes)
