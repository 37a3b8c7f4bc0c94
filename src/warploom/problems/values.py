"""A problem is a value: all that decides which kernel is right and which is fastest.

Sizes are row-major, as in PyTorch. Constructing a problem that no family can run raises `Error`.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from warploom.errors import Error
from warploom.ir.dtypes import DType, as_dtype, bf16, e4m3, e5m2, f16, f32

FLOATS = (f32, f16, bf16, e4m3, e5m2)
SMOOTH_ACTIVATIONS = ("gelu", "gelu_tanh", "silu")
ACTIVATIONS = ("relu", *SMOOTH_ACTIVATIONS)
TRAINING_PASSES = ("forward", "backward")
SCALE_MODES = ("none", "tensor", "row", "block")
# Indices are 32-bit; the margin lets a kernel round a size up to whole tiles.
MAX_SIZE = 2**31 - 2**16
TMA_ALIGNMENT_BYTES = 16


@dataclass(frozen=True, slots=True)
class Matmul:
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
        _check_sizes(0, m=self.m, n=self.n, k=self.k, batch=self.batch)
        _check_types(self.a, self.b, self.out)
        _check_choice("activation", self.activation, (None, *ACTIVATIONS, "swiglu"))
        _check_choice("scale_a", self.scale_a, SCALE_MODES)
        _check_choice("scale_b", self.scale_b, SCALE_MODES)
        if self.activation == "swiglu" and self.n % 2:
            raise Error(f"swiglu splits the columns into two halves, and n={self.n} is odd.")
        if self.activation == "swiglu" and self.residual:
            raise Error("swiglu halves the columns, so it cannot be combined with `c`.")
        if (self.scale_a == "block") != (self.scale_b == "block"):
            raise Error("block scales must be given for both operands: 1x128 on A, 128x128 on B.")
        if self.scale_a == "block" and not self.a.is_fp8:
            raise Error(f"block scales need FP8 operands, and these are {self.a}.")
        _check_choice("training", self.training, (None, *TRAINING_PASSES))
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


@dataclass(frozen=True, slots=True)
class Conv2d:
    """A forward convolution. Pairs are (height, width); channel counts are totals over groups."""

    op: ClassVar[str] = "conv2d"

    batch: int
    size: tuple[int, int]
    in_channels: int
    out_channels: int
    filter: tuple[int, int]
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int] = (0, 0)
    dilation: tuple[int, int] = (1, 1)
    groups: int = 1
    dtype: DType = bf16
    out: DType = bf16
    channels_last: bool = True
    bias: bool = False
    activation: str | None = None
    residual: bool = False  # an array of the output's shape is added before the activation
    epilogue: str | None = None
    extra_padding: tuple[int, int] = (0, 0)  # below and to the right; padding="same" may need it

    def __post_init__(self) -> None:
        _check_sizes(0, batch=self.batch)
        _check_sizes(
            1, in_channels=self.in_channels, out_channels=self.out_channels, groups=self.groups
        )
        for axis, name in enumerate(("height", "width")):
            _check_sizes(1, **{name: self.size[axis]}, filter=self.filter[axis])
            _check_sizes(1, stride=self.stride[axis], dilation=self.dilation[axis])
            _check_sizes(0, padding=min(self.padding[axis], self.extra_padding[axis]))
            _check_sizes(1, **{f"padded_{name}": self._padded_size(axis)})
        _check_types(self.dtype, self.dtype, self.out)
        _check_choice("activation", self.activation, (None, *ACTIVATIONS))
        if self.in_channels % self.groups or self.out_channels % self.groups:
            raise Error(
                f"groups={self.groups} must divide both the {self.in_channels} input channels "
                f"and the {self.out_channels} output channels."
            )
        if min(self.out_size) < 1:
            raise Error(
                f"a {self.filter} filter with dilation {self.dilation} does not fit in an input "
                f"of {self.size} with padding {self.padding}."
            )
        _check_sizes(0, output_pixels=self.batch * self.out_size[0] * self.out_size[1])

    @property
    def out_size(self) -> tuple[int, int]:
        def along(axis: int) -> int:
            window = self.dilation[axis] * (self.filter[axis] - 1) + 1
            return (self._padded_size(axis) - window) // self.stride[axis] + 1

        return along(0), along(1)

    def _padded_size(self, axis: int) -> int:
        return self.size[axis] + 2 * self.padding[axis] + self.extra_padding[axis]

    @property
    def gemm_sizes(self) -> tuple[int, int, int]:
        """The m, n and k of one group's implicit GEMM."""
        pixels = self.batch * self.out_size[0] * self.out_size[1]
        depth = self.filter[0] * self.filter[1] * self.in_channels // self.groups
        return pixels, self.out_channels // self.groups, depth

    @property
    def flops(self) -> int:
        m, n, k = self.gemm_sizes
        return 2 * self.groups * m * n * k

    @property
    def bytes_moved(self) -> int:
        pixels, _, depth = self.gemm_sizes
        image = self.batch * self.size[0] * self.size[1] * self.in_channels
        inputs = (image + self.out_channels * depth) * self.dtype.size_bytes
        return inputs + pixels * self.out_channels * self.out.size_bytes * (1 + self.residual)


@dataclass(frozen=True, slots=True)
class Dot:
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
        _check_sizes(0, m=self.m, k=self.k)
        _check_types(self.a, self.b, self.out)
        _check_choice("scale_a", self.scale_a, SCALE_MODES[:3])
        _check_choice("scale_b", self.scale_b, SCALE_MODES[:3])
        if self.unaligned is None:
            ragged = self.k * self.a.size_bytes % TMA_ALIGNMENT_BYTES
            object.__setattr__(self, "unaligned", "ab" if ragged else "")

    @property
    def flops(self) -> int:
        return 2 * self.m * self.k

    @property
    def bytes_moved(self) -> int:
        return self.m * (self.k * (self.a.size_bytes + self.b.size_bytes) + self.out.size_bytes)


Problem = Matmul | Conv2d | Dot
_KINDS: dict[str, type[Problem]] = {"matmul": Matmul, "conv2d": Conv2d, "dot": Dot}


def to_record(problem: Problem) -> dict[str, Any]:
    """The problem as plain data, as `problems --json` and tuning folders spell it."""

    def plain(value: object) -> object:
        if isinstance(value, DType):
            return value.name
        return list(value) if isinstance(value, tuple) else value

    fields = dataclasses.fields(problem)
    return {"op": problem.op} | {f.name: plain(getattr(problem, f.name)) for f in fields}


def from_record(record: Mapping[str, Any]) -> Problem:
    """The inverse of `to_record`. A field left out takes its default."""
    _check_choice("op", record.get("op"), tuple(_KINDS))
    kind = _KINDS[record["op"]]
    types = {field.name: field.type for field in dataclasses.fields(kind)}
    values: dict[str, Any] = {}
    for name, value in record.items():
        if name == "op":
            continue
        if name not in types:
            raise Error(f"a {kind.op} problem has no field {name!r}.")
        if types[name] is DType:
            value = as_dtype(value)
        elif types[name] == tuple[int, int]:
            if not isinstance(value, list | tuple) or [type(item) for item in value] != [int, int]:
                raise Error(f"{name} must be a pair of integers, not {value!r}.")
            value = tuple(value)
        elif not isinstance(value, types[name]):  # type: ignore[arg-type]
            raise Error(f"{value!r} is no value for a {kind.op} problem's {name}.")
        values[name] = value
    try:
        return kind(**values)
    except TypeError as error:
        raise Error(f"incomplete {kind.op} problem: {error}") from None


def usual_output(inputs: DType) -> DType:
    """The type of a product's or a convolution's result, where none is asked for."""
    return bf16 if inputs.is_fp8 else inputs


def spell_pair(pair: tuple[int, int]) -> str:
    return str(pair[0]) if pair[0] == pair[1] else f"{pair[0]}x{pair[1]}"


def _check_sizes(least: int, **sizes: int) -> None:
    for name, size in sizes.items():
        if not least <= size <= MAX_SIZE:
            raise Error(f"{name}={size} is outside the supported range, {least} to {MAX_SIZE}.")


def _check_types(a: DType, b: DType, out: DType) -> None:
    for dtype in (a, b, out):
        if not dtype.is_float:
            raise Error(
                f"{dtype.long_name} is not supported: the operators take float32, float16, "
                "bfloat16, float8_e4m3fn and float8_e5m2."
            )
    if a != b and not (a.is_fp8 and b.is_fp8):
        raise Error(
            f"the operands have different types, {a.long_name} and {b.long_name}. "
            "Only the two FP8 types mix; convert one operand."
        )


def _check_choice(name: str, value: object, choices: tuple[str | None, ...]) -> None:
    if value not in choices:
        raise Error(f"{name}={value!r} is not one of {', '.join(map(repr, choices))}.")
