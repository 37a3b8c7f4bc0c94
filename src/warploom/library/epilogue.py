"""What happens to a float32 sum on its way out: an activation, then a user's function."""

import math
from dataclasses import dataclass

from warploom import isa, lang
from warploom.ir.dtypes import DType, f16, f32
from warploom.lang import Value
from warploom.library.formulas import apply_epilogue
from warploom.operators.conv.problem import Conv2d
from warploom.operators.matmul.problem import Matmul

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
_SLOPE_INSTRUCTIONS = 3  # more than the activation itself takes


@dataclass(frozen=True, slots=True)
class Epilogue:
    """`formula(activation(x))`, where `x` has alpha, the scales, `beta * C` and the bias in it.

    The result is float32, and storing it rounds it to `out`. An activation is as accurate as
    that rounding needs, and no more: in a tensor-core kernel each instruction here counts.
    `training` is as a `Matmul` has it.
    """

    out: DType
    activation: str | None = None
    formula: str | None = None
    training: str | None = None

    @staticmethod
    def of(problem: Matmul | Conv2d) -> "Epilogue":
        training = problem.training if isinstance(problem, Matmul) else None
        return Epilogue(problem.out, problem.activation, problem.epilogue, training)

    @property
    def gated(self) -> bool:
        """Whether each output takes two sums, and so comes from `swiglu` and not from a call."""
        return self.activation == "swiglu"

    @property
    def keeps(self) -> bool:
        """Whether `x` is stored too."""
        return self.training == "forward"

    @property
    def backward(self) -> bool:
        """Whether each output comes from `gradient`, and C is not added."""
        return self.training == "backward"

    @property
    def instructions(self) -> int:
        """About how many issue slots one output takes, for cost models."""
        costs = {None: 0, "relu": 1, "gelu": 9, "gelu_tanh": 9, "silu": 16, "swiglu": 16}
        formula = (
            self.formula.count(" ") // 2 + 8 * self.formula.count("wl.") if self.formula else 0
        )
        slope = _SLOPE_INSTRUCTIONS * self.backward
        return costs[self.activation] * (3 if self._exact else 1) + formula + slope

    def __call__(self, x: Value) -> Value:
        assert not (self.gated or self.backward), "this epilogue takes two values"
        return self._finish(self._activate(self.activation, x))

    def gradient(self, x: Value, c: Value) -> Value:
        """`x` times the activation's slope at `c`."""
        return x * self._slope(lang.let(lang.cast(c, f32), "z"))

    def swiglu(self, gate: Value, value: Value) -> Value:
        """`formula(silu(gate) * value)`."""
        return self._finish(self._activate("silu", gate) * value)

    @property
    def _exact(self) -> bool:
        # A user's function may magnify any error.
        return self.out == f32 or self.formula is not None

    def _finish(self, x: Value) -> Value:
        y = x if self.formula is None else apply_epilogue(self.formula, lang.let(x, "y"))
        return keep_non_finite(y, self.out)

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


def keep_non_finite(x: Value, out: DType) -> Value:
    """`x`, but NaN for an infinity that rounding to FP8 would saturate to a finite number."""
    if not out.is_fp8:
        return x
    x = lang.let(x, "unrounded")
    return lang.fma(x, 0.0, x)


def _tail(x: Value, coefficients: tuple[float, ...]) -> tuple[Value, Value]:
    """t, and the tail there."""
    t = lang.let(lang.minimum(abs(x), _TAIL_END))
    power = lang.fma(t, *coefficients[:2])
    for coefficient in coefficients[2:]:
        power = lang.fma(power, t, coefficient)
    return t, isa.fast_exp2(power)
