"""The grouped product, the expert layer and their gradients, as values.

None says how rows are shared among the groups, since only the device knows. Estimates and random
operands take each row's group to be chosen uniformly.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any, ClassVar, Self

import numpy as np

from warploom.errors import Error
from warploom.ir.dtypes import DType, bf16, f16, f32, i32, i64
from warploom.library import ACTIVATIONS, Distribution, Normal, Problem, Strided, Uniform
from warploom.library.operands import as_stated, dense
from warploom.library.problem import check_choice, check_sizes, shrunk, spell_option
from warploom.operators.matmul.factors import draw_terms, usual_output
from warploom.operators.matmul.problem import Matmul
from warploom.tile.spec import SCALE_BLOCK

MOST_GROUPS = 4096
_QUANTILES = [NormalDist().inv_cdf((n + 0.5) / 16) for n in range(16)]
_UNSCALED_TYPES = (bf16, f16, f32)
_Draw = dict[str, Distribution | np.ndarray]


def busy_groups(groups: int, rows: int) -> float:
    """How many groups are expected to get a row."""
    return groups * (1 - (1 - 1 / groups) ** rows) if groups else 0


def group_sizes(groups: int, rows: int) -> list[int]:
    """Quantiles of the size of a group that is not empty, in rising order."""
    mean = rows / max(busy_groups(groups, rows), 1)
    deviation = math.sqrt(max(mean - 1, 0)) * (groups > 1)
    return [max(1, min(rows, round(mean + deviation * z))) for z in _QUANTILES]


def _check_groups(name: str, count: int) -> None:
    if not 0 <= count <= MOST_GROUPS:
        raise Error(f"{name}={count} is outside the supported range, 0 to {MOST_GROUPS}.")


def _matrices(name: str, dtype: DType, *shape: int, transposed: bool = False) -> Strided:
    order = (0, 2, 1) if transposed else tuple(range(len(shape)))
    return as_stated(name, dtype, shape, order, unaligned=False)


def _by_name(*operands: Strided) -> dict[str, Strided]:
    return {operand.base: operand for operand in operands}


@dataclass(frozen=True)
class _Grouped(Problem):
    """`m` rows in all, in `groups` runs whose ends are the operand "offsets"."""

    sizes = ("groups", "m", "n", "k")
    outputs = ("d",)
    dynamic = "m"

    groups: int
    m: int
    n: int
    k: int
    dtype: DType = bf16

    def __post_init__(self) -> None:
        _check_groups("groups", self.groups)
        check_sizes(0, m=self.m, n=self.n, k=self.k)

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k * bool(self.groups)

    def draw(self, random: np.random.Generator) -> _Draw:
        counts = np.bincount(
            random.integers(max(self.groups, 1), size=self.m), minlength=self.groups
        )
        return {"offsets": counts[: self.groups].cumsum()}

    def words(self) -> Sequence[object]:
        return [f"{self.m}x{self.n}x{self.k}", f"groups={self.groups}", *super().words()[1:]]

    def reductions(self) -> Iterator[Self]:
        for most in 48, 144, 400:
            n, k = shrunk(self.n // 2, most) * 2 + self.n % 2, shrunk(self.k, most)
            yield replace(self, groups=min(self.groups, 3), m=shrunk(self.m, most), n=n, k=k)


@dataclass(frozen=True)
class GroupedMatmul(_Grouped):
    """Each group's rows of `D[m,n] = activation(scales * A[m,k] B[group][k,n] + bias[group])`.

    The fields mean what a `Matmul`'s do. `b_dtype` and `out_dtype` are None if they are the usual.
    """

    op = "grouped_matmul"

    b_dtype: DType | None = None
    out_dtype: DType | None = None
    trans_b: bool = True
    bias: bool = False
    activation: str | None = None
    scale_a: str = "none"
    scale_b: str = "none"
    fast_accumulate: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, usual in ("b_dtype", self.dtype), ("out_dtype", usual_output(self.dtype)):
            if getattr(self, name) == usual:
                object.__setattr__(self, name, None)
        check_choice("scale_a", self.scale_a, ("none", "row", "block"))
        check_choice("scale_b", self.scale_b, ("none", "row", "block"))
        self.one_group(self.m)

    def one_group(self, rows: int) -> Matmul:
        return Matmul(
            rows, self.n, self.k, a=self.dtype, b=self.b_dtype or self.dtype,
            out=self.out_dtype or usual_output(self.dtype), trans_b=self.trans_b, bias=self.bias,
            activation=self.activation, scale_a=self.scale_a, scale_b=self.scale_b,
            fast_accumulate=self.fast_accumulate,
        )  # fmt: skip

    @property
    def bytes_moved(self) -> int:
        """The weights of a group with no rows are not read."""
        weight_bytes = self.n * self.k * self.dtype.size_bytes
        others = math.ceil(busy_groups(self.groups, self.m) - 1) * weight_bytes
        return self.one_group(self.m).bytes_moved + others

    def operands(self) -> dict[str, Strided]:
        groups, m, n, k, one = self.groups, self.m, self.n, self.k, self.one_group(self.m)
        operands = [
            _matrices("a", one.a, m, k),
            _matrices("b", one.b, groups, k, n, transposed=self.trans_b),
            Strided.packed("offsets", i32, groups),
            _matrices("d", one.out, m, one.out_columns),
        ]
        if self.bias:
            operands.append(Strided.packed("bias", usual_output(one.out), groups, n))
        k_blocks, n_blocks = math.ceil(k / SCALE_BLOCK), math.ceil(n / SCALE_BLOCK)
        if self.scale_a != "none":
            blocks = k_blocks if self.scale_a == "block" else 1
            operands.append(Strided.packed("scale_a", f32, m, blocks))
        if self.scale_b != "none":
            shape = (k_blocks, n_blocks) if self.scale_b == "block" else (1, n)
            order = (0, 2, 1) if self.trans_b else (0, 1, 2)
            operands.append(dense("scale_b", f32, (groups, *shape), order))
        return _by_name(*operands)

    def draw(self, random: np.random.Generator) -> _Draw:
        return draw_terms(self.k, self.dtype, "ab") | super().draw(random)


@dataclass(frozen=True)
class GroupedGradient(_Grouped):
    """`D[group][k,n]` is the sum over the group's rows of `A[m,k]` times `B[m,n]`."""

    op = "grouped_gradient"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("dtype", self.dtype, _UNSCALED_TYPES)

    def operands(self) -> dict[str, Strided]:
        return _by_name(
            _matrices("a", self.dtype, self.m, self.k),
            _matrices("b", self.dtype, self.m, self.n),
            Strided.packed("offsets", i32, self.groups),
            _matrices("d", self.dtype, self.groups, self.k, self.n),
        )

    def draw(self, random: np.random.Generator) -> _Draw:
        return draw_terms(self.m // max(self.groups, 1), self.dtype, "ab") | super().draw(random)


@dataclass(frozen=True)
class Moe(Problem):
    """Each of the `tokens` passes through `top` of the `experts`, and adds up the weighted results.

    An expert is two linear layers, from `hidden` to `inner` and back. Their weights are stored as
    PyTorch's are, unless `trans_gate_up` or `trans_down` says that they are the other way round.
    """

    op = "moe"
    sizes = ("tokens", "experts", "top", "hidden", "inner")
    outputs: ClassVar[tuple[str, ...]] = ("d",)
    dynamic = "tokens"

    tokens: int
    experts: int
    top: int
    hidden: int
    inner: int
    dtype: DType = bf16
    activation: str = "swiglu"
    trans_gate_up: bool = False
    trans_down: bool = False

    def __post_init__(self) -> None:
        _check_groups("experts", self.experts)
        check_sizes(0, tokens=self.tokens, top=self.top, hidden=self.hidden, inner=self.inner)
        check_sizes(0, **{"tokens * top": self.rows})
        check_choice("dtype", self.dtype, _UNSCALED_TYPES)
        check_choice("activation", self.activation, ("swiglu", *ACTIVATIONS))

    @property
    def rows(self) -> int:
        return self.tokens * self.top

    @property
    def up_columns(self) -> int:
        return self.inner * (2 if self.activation == "swiglu" else 1)

    @property
    def flops(self) -> int:
        return 2 * self.rows * self.hidden * (self.up_columns + self.inner) * bool(self.experts)

    @property
    def bytes_moved(self) -> int:
        """The weights of an expert with no token are not read."""
        busy = math.ceil(busy_groups(self.experts, self.rows))
        lines = 2 * self.tokens + busy * (self.up_columns + self.inner)
        return lines * self.hidden * self.dtype.size_bytes

    def operands(self) -> dict[str, Strided]:
        dtype, experts, hidden = self.dtype, self.experts, self.hidden
        return _by_name(
            _matrices("x", dtype, self.tokens, hidden),
            _matrices(
                "gate_up", dtype, experts, self.up_columns, hidden, transposed=self.trans_gate_up
            ),
            _matrices("down", dtype, experts, hidden, self.inner, transposed=self.trans_down),
            Strided.packed("experts", i64, self.tokens, self.top),
            Strided.packed("weights", f32, self.tokens, self.top),
            _matrices("d", dtype, self.tokens, hidden),
        )

    def draw(self, random: np.random.Generator) -> _Draw:
        # A token's experts differ, while there are enough of them.
        choices = random.random((self.tokens, max(self.experts, self.top))).argsort()[:, : self.top]
        return {
            "gate_up": Normal(max(self.hidden, 1) ** -0.5),
            "down": Normal(max(self.inner, 1) ** -0.5),
            "experts": choices % self.experts if self.experts else choices * 0 - 1,
            "weights": Uniform(0.25, 1),
        }

    def words(self) -> Sequence[object]:
        sizes = [spell_option(name, getattr(self, name)) for name in self.sizes]
        return [*sizes, *super().words()[1:]]

    def reductions(self) -> Iterator[Self]:
        for most in 48, 144:
            sizes: dict[str, Any] = {
                name: shrunk(getattr(self, name), most) for name in ("tokens", "hidden", "inner")
            }
            yield replace(self, experts=min(self.experts, 4), top=min(self.top, 2), **sizes)


@dataclass(frozen=True)
class MoeGradient(Moe):
    """From the layer's inputs and `dy`, the gradient of its result, to those of the inputs.

    `dweights` is always found. Each of the others takes a product, and so may be left out.
    """

    op = "moe_gradient"
    outputs = ("dx", "dgate_up", "ddown", "dweights")

    dx: bool = True
    dgate_up: bool = True
    ddown: bool = True

    @property
    def wanted(self) -> list[str]:
        """The inputs whose gradients are found."""
        names = [name for name in ("x", "gate_up", "down") if getattr(self, f"d{name}")]
        return [*names, "weights"]

    @property
    def flops(self) -> int:
        """The first product is computed again."""
        columns = self.up_columns * (1 + self.dx + self.dgate_up) + self.inner * (1 + self.ddown)
        return 2 * self.rows * self.hidden * columns * bool(self.experts)

    @property
    def bytes_moved(self) -> int:
        stacks = self.experts * (self.up_columns * self.dgate_up + self.inner * self.ddown)
        lines = stacks + self.tokens * self.dx
        return super().bytes_moved + lines * self.hidden * self.dtype.size_bytes

    def operands(self) -> dict[str, Strided]:
        inputs = super().operands()
        dy = replace(inputs.pop("d"), base="dy")
        return inputs | _by_name(dy, *(replace(inputs[n], base=f"d{n}") for n in self.wanted))
