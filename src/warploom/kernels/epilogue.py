"""What happens to a float32 sum on its way out: an activation, then a user's function."""

import math
from dataclasses import dataclass

from warploom import isa, lang
from warploom.ir.dtypes import DType, f16, f32
from warploom.lang import Value
from warploom.problems import Conv2d, Matmul
from warploom.problems.epilogues import apply_epilogue

_LOG2_E = math.log2(math.e)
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


@dataclass(frozen=True, slots=True)
class Epilogue:
    """`formula(activation(x))`, where `x` has alpha, the scales, `beta * C` and the bias in it.

    The result is float32, and storing it rounds it to `out`. An activation is as accurate as
    that rounding needs, and no more: in a tensor-core kernel each instruction here counts.
    """

    out: DType
    activation: str | None = None
    formula: str | None = None

    @staticmethod
    def of(problem: Matmul | Conv2d) -> "Epilogue":
        return Epilogue(problem.out, problem.activation, problem.epilogue)

    @property
    def gated(self) -> bool:
        """Whether each output takes two sums, and so comes from `swiglu` and not from a call."""
        return self.activation == "swiglu"

    @property
    def instructions(self) -> int:
        """About how many issue slots one output takes, for cost models."""
        costs = {None: 0, "relu": 1, "gelu": 9, "gelu_tanh": 9, "silu": 16, "swiglu": 16}
        formula = (
            self.formula.count(" ") // 2 + 8 * self.formula.count("wl.") if self.formula else 0
        )
        return costs[self.activation] * (3 if self._exact else 1) + formula

    def __call__(self, x: Value) -> Value:
        assert not self.gated, "a gated epilogue takes a gate and a value"
        return self._finish(self._activate(self.activation, x))

    def swiglu(self, gate: Value, value: Value) -> Value:
        """`formula(silu(gate) * value)`."""
        return self._finish(self._activate("silu", gate) * value)

    @property
    def _exact(self) -> bool:
        # A user's function may magnify any error.
        return self.out == f32 or self.formula is not None

    def _finish(self, x: Value) -> Value:
        return x if self.formula is None else apply_epilogue(self.formula, lang.let(x, "y"))

    def _activate(self, name: str | None, x: Value) -> Value:
        if name is None:
            return x
        if name == "relu":
            return lang.maximum(x, 0.0)
        x = lang.let(x, "x")
        if not self._exact and (tail := _TAILS.get((name, self.out == f16))):
            return _gelu_by_tail(x, tail)
        if name == "gelu":
            return 0.5 * x * (1.0 + lang.erf(x * math.sqrt(0.5)))
        # The other two are x * sigmoid(slope * x). The hardware's tanh would save an instruction,
        # but 1 + tanh cancels for negative x, and loses more than a 16-bit output keeps.
        unit = -1.0 if self._exact else -_LOG2_E
        slope: Value | float = unit
        if name == "gelu_tanh":
            slope = lang.fma(x * x, unit * _TANH_SLOPE * _TANH_CUBIC, unit * _TANH_SLOPE)
        if self._exact:
            return x / (1.0 + lang.exp(x * slope))
        return x * isa.fast_reciprocal(1.0 + isa.fast_exp2(x * slope))


def _gelu_by_tail(x: Value, coefficients: tuple[float, ...]) -> Value:
    t = lang.let(lang.minimum(abs(x), _TAIL_END))
    power = lang.fma(t, *coefficients[:2])
    for coefficient in coefficients[2:]:
        power = lang.fma(power, t, coefficient)
    return lang.fma(-t, isa.fast_exp2(power), lang.maximum(x, 0.0))
