"""A column-major GEMM, as every BLAS format states it, and the row-major problem that it is.

`D = op(A) op(B)` stored by columns is `D' = op(B)' op(A)'` stored by rows. So the operands swap,
M and N swap, each operand keeps its transpose, and the bias of length M runs along our n.
"""

from dataclasses import dataclass, field

from warploom.errors import Error
from warploom.ir.dtypes import DType, f16
from warploom.library.problem import TMA_ALIGNMENT_BYTES
from warploom.operators.matmul.problem import Matmul
from warploom.workloads import fields
from warploom.workloads.fields import Element, Unsupported
from warploom.workloads.workload import Entry, Finding, Skipped

MAX_SPLIT_K = 255
AMD_INDICES = "AMD's solution indices mean nothing here, so `index` searches as `heuristic` does."
CONVERTED = "the operands are multiplied in the type they are stored in, never converted first."
_HALF_SUMS = "sums are always float32: these products are tuned so, not with 16-bit sums."

# For each compute type, the note that it needs. float64 and integers show in the element types.
_COMPUTE_TYPES: dict[str, str | None] = {
    **dict.fromkeys(("f32_r", "s", "f32", "32f", "32f_emulated_16bfx9"), None),
    **dict.fromkeys(("f64_r", "d", "64f", "64f_emulated_fixedpoint"), None),
    **dict.fromkeys(("i32_r", "i", "32i", "f32_c", "f64_c"), None),
    **dict.fromkeys(("xf32_r", "x", "32f_fast_tf32", "32f_fast_xf32", "32xf"), fields.TF32),
    **dict.fromkeys(("f16_r", "h", "16f"), _HALF_SUMS),
    **dict.fromkeys(("f32_f16_r", "f32_fast_f16_r", "32f_fast_16f", "32f_16f"), CONVERTED),
    **dict.fromkeys(("f32_bf16_r", "f32_fast_bf16_r", "32f_fast_16bf", "32f_16bf"), CONVERTED),
}


@dataclass(slots=True)
class Matrix:
    """An operand's storage. A leading dimension that is too small means packed."""

    element: Element = f16
    transposed: bool = False
    ld: int = 0
    batch_stride: int = 0
    scale: str = "none"  # one of the problems' scale modes, or the name of one that we lack

    def is_aligned(self, rows: int, columns: int, batch: int) -> bool:
        """Whether TMA can follow the matrix, which is `rows` by `columns` after transposing."""
        assert isinstance(self.element, DType)
        if self.transposed:
            rows, columns = columns, rows
        steps = [max(self.ld, rows) if columns > 1 else rows, self.batch_stride * (batch > 1)]
        return not any(step * self.element.size_bytes % TMA_ALIGNMENT_BYTES for step in steps)


@dataclass(slots=True)
class Gemm:
    """One call, filled in by a reader. `obstacles` are reasons why we cannot run it."""

    m: int
    n: int
    k: int
    a: Matrix
    b: Matrix
    d: Matrix
    batch: int = 1
    bias: bool = False
    activation: str | None = None
    residual: bool = False
    fast_accumulate: bool = False
    count: int = 1
    split_k: tuple[int, ...] = (0,)
    row_major: bool = False  # the reader swapped a row-major call to get this one
    notes: list[str] = field(default_factory=list)
    obstacles: list[str] = field(default_factory=list)

    @property
    def spelled(self) -> str:
        a, b, m, n = self.a, self.b, self.m, self.n
        batch = f" batch={self.batch}" if self.batch != 1 else ""
        if self.row_major:
            return f"m={n} n={m} k={self.k}{batch}"
        return f"{'NT'[a.transposed]}{'NT'[b.transposed]} M={m} N={n} K={self.k}{batch}"

    def set_compute_type(self, name: str, text: str) -> None:
        word = text.strip().lower().removeprefix("compute_").removeprefix("c_")
        word = word.removesuffix("_pedantic")
        if word not in _COMPUTE_TYPES:
            self.obstacles.append(f"{name} {fields.quote(text)} is not supported.")
        elif note := _COMPUTE_TYPES[word]:
            self.notes.append(note)

    def findings(self) -> list[Finding]:
        try:
            problem = self._problem()
        except Unsupported as reason:
            return [Skipped(self.spelled, str(reason), self.count)]
        entry = Entry(
            problem, self.count, self.spelled, column_major=not self.row_major, split_k=self.split_k
        )
        return [entry, *self.notes]

    def _problem(self) -> Matmul:
        m, n, k, batch = self.m, self.n, self.k, self.batch
        a, b, d = (fields.runnable(matrix.element) for matrix in (self.a, self.b, self.d))
        if self.obstacles:
            raise Unsupported(self.obstacles[0])
        if not (m and n and k and batch and self.count):
            raise Unsupported("it is empty, so there is nothing to tune.")
        aligned = {
            "a": self.b.is_aligned(k, n, batch),
            "b": self.a.is_aligned(m, k, batch),
            "d": self.d.is_aligned(m, n, batch),
        }
        scale_a, scale_b = self._scales()
        try:
            return Matmul(
                m=n,
                n=m,
                k=k,
                batch=batch,
                a=b,
                b=a,
                out=d,
                trans_a=self.b.transposed,
                trans_b=self.a.transposed,
                bias=self.bias,
                activation=self.activation,
                residual=self.residual,
                scale_a=scale_a,
                scale_b=scale_b,
                fast_accumulate=self.fast_accumulate and a.is_fp8,
                unaligned="".join(name for name, is_aligned in aligned.items() if not is_aligned),
            )
        except Error as error:
            raise Unsupported(str(error)) from None

    def _scales(self) -> tuple[str, str]:
        scales = self.b.scale, self.a.scale
        if scales == ("1x128", "128x128"):
            return "block", "block"
        if not {*scales} <= {"none", "tensor", "row"}:
            raise Unsupported(
                f"its scales, {self.a.scale} on A and {self.b.scale} on B, are not supported."
            )
        return scales


def split_counts(name: str, texts: list[str]) -> tuple[int, ...]:
    """The distinct split counts to try, in order. With none, our own choice."""
    return tuple(sorted({fields.integer(name, text, 0, MAX_SPLIT_K) for text in texts})) or (0,)
