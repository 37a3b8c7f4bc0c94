"""From an accumulator to an output: a linear combination, an activation, a user's function."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from warploom import isa, lang
from warploom.ir.dtypes import DType, f16, f32
from warploom.lang import Array, Value
from warploom.tile.formulas import apply_formula, formula_instructions
from warploom.tile.indexing import concatenated
from warploom.tile.vectors import move

_LOG2_E = math.log2(math.e)
_PEAK = 1 / math.sqrt(2 * math.pi)  # of the normal density
_TANH_SLOPE, _TANH_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715

# Either GELU is max(x, 0) - t * tail(t) with t = |x|, and log2(tail) is nearly a parabola. These
# are minimax fits of it, highest power first, by activation and by whether the output is float16.
# Their relative errors are 2**-11, 2**-14 and 2**-10, and they fall steadily up to _TAIL_END.
_TAILS = {
    ("gelu", False): (0.0026847777, -0.037494067, -0.47904733, -1.1419587, -1.0006744),
    ("gelu", True): (-3.5276328e-4, 0.006136914, -0.049261479, -0.46276326, -1.1497922, -1.0000769),
    ("gelu_tanh", False): (-0.0071309435, -0.0032833473, -0.51483234, -1.1293669, -1.0013484),
}  # fmt: skip
_TAIL_END = 16.0
# Issue slots for one output, with the fast forms. The exact ones take three times as many.
_INSTRUCTIONS = {None: 0, "relu": 1, "gelu": 9, "gelu_tanh": 9, "silu": 16, "swiglu": 16}
_SLOPE_INSTRUCTIONS = 3  # more than the activation itself takes


@dataclass(frozen=True, slots=True)
class Epilogue:
    """`formula(activation(x))`, where `x` is the `linear_combination`.

    The result is float32, and storing it rounds it to `out`. An activation is as accurate as
    that rounding needs, and no more: in a tensor-core kernel each instruction here counts.
    `training` is as a `Matmul` has it.
    """

    out: DType
    activation: str | None = None
    formula: str | None = None
    training: str | None = None

    @property
    def gated(self) -> bool:
        """Whether each output takes two arguments: a gate and a value."""
        return self.activation == "swiglu"

    @property
    def keeps(self) -> bool:
        """Whether `x` is stored too."""
        return self.training == "forward"

    @property
    def backward(self) -> bool:
        """Whether the output is `x` times the activation's slope at C, and C is not added."""
        return self.training == "backward"

    @property
    def instructions(self) -> int:
        """About how many issue slots one output takes, for cost models."""
        count = _INSTRUCTIONS[self.activation] * (3 if self._exact else 1)
        if self.formula:
            count += formula_instructions(self.formula)
        return count + _SLOPE_INSTRUCTIONS * self.backward

    def __call__(self, x: Value, value: Value | None = None, c: Value | None = None) -> Value:
        """A gated epilogue takes the `value` after its gate, and a backward one takes `c`."""
        if self.backward and self.activation == "relu":
            return lang.select(lang.cast(c, f32) <= 0.0, 0.0, x)
        if self.backward:
            return x * self._slope(lang.let(lang.cast(c, f32), "z"))
        y = self._activate("silu", x) * value if self.gated else self._activate(self.activation, x)
        if self.formula is not None:
            y = apply_formula(self.formula, lang.let(y, "y"))
        if self.out.is_fp8:
            # Rounding would saturate an infinity to a finite number. This makes it NaN.
            y = lang.let(y, "unrounded")
            y = lang.fma(y, 0.0, y)
        return y

    @property
    def _exact(self) -> bool:
        # A user's function may magnify any error.
        return self.out == f32 or self.formula is not None

    def _activate(self, name: str | None, x: Value) -> Value:
        if name is None:
            return x
        if name == "relu":
            return lang.maximum(x, 0.0)
        x = lang.let(x, "x")
        if not self._exact and (fit := _TAILS.get((name, self.out == f16))):
            t, tail = _tail(x, fit)
            return lang.fma(-t, tail, lang.maximum(x, 0.0))
        if name == "gelu":
            return 0.5 * x * (1.0 + lang.erf(x * math.sqrt(0.5)))
        divisor = self._sigmoid_divisor(name, x)
        return x / divisor if self._exact else x * isa.fast_reciprocal(divisor)

    def _slope(self, x: Value) -> Value:
        """The activation's derivative."""
        if self.activation == "gelu" and self._exact:
            density = lang.exp(-0.5 * x * x) * _PEAK
            return lang.fma(x, density, 0.5 + 0.5 * lang.erf(x * math.sqrt(0.5)))
        if self.activation == "gelu":
            t, tail = _tail(x, _TAILS["gelu", self.out == f16])
            density = isa.fast_exp2(lang.fma(t * t, -0.5 * _LOG2_E, math.log2(_PEAK)))
            left = lang.let(lang.fma(-t, density, tail))
            return lang.select(x < 0.0, left, 1.0 - left)
        divisor = self._sigmoid_divisor(self.activation, x)
        step = lang.let(1.0 / divisor if self._exact else isa.fast_reciprocal(divisor), "step")
        bump = lang.fma(-step, step, step)
        if self.activation == "silu":
            return lang.fma(x, bump, step)
        inner = lang.fma(x * x, 3 * _TANH_SLOPE * _TANH_CUBIC, _TANH_SLOPE)
        return lang.fma(x * bump, inner, step)

    def _sigmoid_divisor(self, name: str | None, x: Value) -> Value:
        """SiLU, and GELU's tanh form, are `x` over this.

        The hardware's tanh would save an instruction, but 1 + tanh cancels for negative x, and
        loses more than a 16-bit output keeps.
        """
        unit = -1.0 if self._exact else -_LOG2_E
        slope: Value | float = unit
        if name == "gelu_tanh":
            slope = lang.fma(x * x, unit * _TANH_SLOPE * _TANH_CUBIC, unit * _TANH_SLOPE)
        return 1.0 + (lang.exp if self._exact else isa.fast_exp2)(x * slope)


def linear_combination(
    x: Value,
    *,
    alpha: Value | None = None,
    scale_a: Value | None = None,
    scale_b: Value | None = None,
    bias: Value | None = None,
    beta: Value | None = None,
    c: Value | None = None,
) -> Value:
    """`alpha * scale_a * scale_b * x + bias + beta * c`, without the terms that are None."""
    if scale_a is not None:
        alpha = scale_a if alpha is None else alpha * scale_a
    for factor in (alpha, scale_b):
        if factor is not None:
            x = x * factor
    if bias is not None:
        x = x + bias
    if c is not None:
        x = x + (c if beta is None else beta * c)
    return x


class EpilogueOperands(NamedTuple):
    """A kernel parameter: the output `d`, and whatever else the epilogue reads or writes.

    `z` and `c` are like `d`, whose last axis is the columns. There is a bias for each weight.
    """

    d: Any
    z: Any = None
    c: Any = None
    biases: tuple[Any, ...] = ()
    scale_a: Any = None
    scale_b: Any = None
    alpha: Any = None
    beta: Any = None

    def output(self, epilogue: Epilogue, place: Sequence[Any], sums: Sequence[Value]) -> Value:
        """The element of `d` at `place`, from its sum or its gate's and value's. Stores `z`'s.

        This reads global memory directly. A bias is [column] or [batch, column], `scale_a` is
        [batch, row, 1], and `scale_b` is [batch, 1, column].
        """
        *row, column = place
        c = self.c[*place] if self.c else None
        biases = [bias[row[0]] if bias.ndim == 2 else bias for bias in self.biases]

        def argument(total: Value, column: Any) -> Value:
            return linear_combination(
                total,
                alpha=self.alpha,
                scale_a=self.scale_a[*row, 0] if self.scale_a else None,
                scale_b=self.scale_b[row[0], 0, column] if self.scale_b else None,
                bias=concatenated(biases, column) if biases else None,
                beta=self.beta,
                c=None if epilogue.backward else c,
            )

        x = argument(sums[0], column)
        if epilogue.gated:
            return epilogue(x, argument(sums[1], column + self.d.shape[-1]))
        if epilogue.keeps:
            x = self.z[*place] = lang.let(x, "kept")
        return epilogue(x, c=c)

    def store_run(self, epilogue: Epilogue, place: Sequence[Any], sums: Array, wide: bool) -> None:
        """The run of columns that starts at `place`, in vectors if `wide` and else one by one.

        `sums` is [column], or [half, column] with a gate's and a value's.
        """
        (*row, first), length = place, sums.shape[-1]
        halves = [sums] if sums.ndim == 1 else [sums[half] for half in range(sums.shape[0])]
        results = lang.alloc(self.d.dtype, length)
        for e in lang.loops("unroll", e=length):
            results[e] = self.output(epilogue, (*row, first + e), [half[e] for half in halves])
        if wide:
            move(self.d[*row, first : first + length], results)
            return
        for e in lang.loops("unroll", e=length):
            self.d[*row, first + e] = results[e]


def _tail(x: Value, coefficients: tuple[float, ...]) -> tuple[Value, Value]:
    """t, and the tail there."""
    t = lang.let(lang.minimum(abs(x), _TAIL_END))
    power = lang.fma(t, *coefficients[:2])
    for coefficient in coefficients[2:]:
        power = lang.fma(power, t, coefficient)
    return t, isa.fast_exp2(power)
