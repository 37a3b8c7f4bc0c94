"""The float64 reference of matmul, and the parts of it that convolution and dot share.

An element's limit is what summing may lose (`sum_error`), carried through the epilogue.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from warploom.errors import Error
from warploom.ir.dtypes import DType, f32
from warploom.library.reference import Array, Expected, namespace
from warploom.operators.matmul.problem import Matmul
from warploom.tile.spec import SCALE_BLOCK

# No activation is steeper than this anywhere; GELU's slope peaks at 1.13.
_STEEPEST = 1.2
_NUDGE = 2**-17


def reference(
    problem: Matmul, inputs: Mapping[str, Array], alpha: float, **options: Any
) -> dict[str, Expected]:
    a, b = _scaled(problem, inputs)
    squares = (a * a).sum(-1)[..., None] * (b * b).sum(-2)[..., None, :]
    sizes = abs(alpha) * (squares / max(problem.k, 1)) ** 0.5
    error = sum_error(problem.k, problem.a, problem.fast_accumulate)
    return finished(problem, alpha * (a @ b), sizes, error, inputs, **options)


def finished(
    problem: Any,
    sums: Array,
    sizes: Array,
    error: float,
    inputs: Mapping[str, Array],
    beta: float = 1.0,
    epilogue: Callable[[Array], Array] | None = None,
) -> dict[str, Expected]:
    """The outputs, from sums that may be wrong by the fraction `error` of their size.

    `sizes` are those that the sums would have if the signs of their terms were random. `epilogue`
    stands for a user's function, on a whole float64 array.
    """
    if problem.epilogue and epilogue is None:
        raise Error(
            "a problem with an epilogue function has no reference without that function. "
            "Tune or time the same problem without `epilogue`."
        )
    values, sizes, training = sums, sizes + abs(sums), getattr(problem, "training", None)
    for name, weight in (("c", beta * problem.residual), ("bias", 1.0)):
        if name in inputs and weight:
            values += weight * inputs[name]
            sizes += abs(weight * inputs[name])
    limits = error * sizes
    kept = {"z": Expected(values, limits)} if training == "forward" else {}
    if training == "backward":
        values, limits = times_slope(problem.activation, values, limits, inputs["c"], problem.out)
    elif problem.activation:
        values, limits = activated(problem.activation, values, limits, problem.out)
    if epilogue is not None:
        low, values, high = (epilogue(values + side * limits) for side in (-1, 0, 1))
        limits = abs(high - values) + abs(low - values) + 2**-18 * (1 + abs(values))
    return {"d": Expected(values, limits), **kept}


def sum_error(depth: int, dtype: DType, fast_accumulate: bool = False) -> float:
    """The most that a sound kernel's sum may lose, as a fraction of the size of such a sum."""
    # Float32 additions round to nearest, so their errors add as a random walk. TF32 is past this.
    rounding = 2**-24 * (32 + 8 * math.sqrt(depth))
    if dtype == f32:
        return rounding
    # Tensor cores truncate once an instruction, so their error grows in step with the depth.
    truncation = rounding + 2**-25 * depth
    if not dtype.is_fp8:
        return truncation
    # Hopper's FP8 accumulator keeps 14 bits. Promotion bounds the loss by that of 128 products.
    if fast_accumulate:
        return min(0.25, 2**-8 + 2**-10 * math.sqrt(depth))
    return truncation + 2**-8


def _scaled(problem: Matmul, inputs: Mapping[str, Array]) -> tuple[Array, Array]:
    scale_a, scale_b = inputs.get("scale_a", 1), inputs.get("scale_b", 1)
    if problem.scale_a == "block":
        xp, device = namespace(inputs["a"]), inputs["a"].device
        k, n = (xp.arange(size, device=device) // SCALE_BLOCK for size in (problem.k, problem.n))
        scale_a, scale_b = scale_a[:, :, k], scale_b[:, k][:, :, n]
    return inputs["a"] * scale_a, inputs["b"] * scale_b


def activated(name: str, x: Array, limits: Array, out: DType) -> tuple[Array, Array]:
    if name == "swiglu":
        half = x.shape[-1] // 2
        gate, gate_limits = activated("silu", x[..., :half], limits[..., :half], out)
        value, value_limits = x[..., half:], limits[..., half:]
        return gate * value, gate_limits * (abs(value) + value_limits) + abs(gate) * value_limits
    if name == "relu":
        return x.clip(0, None), limits
    return _smooth(name, x), _STEEPEST * limits + _approximation(out) * abs(x)


def times_slope(name: str, x: Array, limits: Array, z: Array, out: DType) -> tuple[Array, Array]:
    if name == "relu":
        return x * (z > 0), limits
    # A difference shares no formula with the kernels, and in float64 is good to 9 digits.
    slope = (_smooth(name, z + _NUDGE) - _smooth(name, z - _NUDGE)) / (2 * _NUDGE)
    return x * slope, _STEEPEST * limits + _approximation(out) * abs(x)


def _smooth(name: str, x: Array) -> Array:
    xp = namespace(x)
    if name == "gelu":
        erf = np.vectorize(math.erf, otypes=[float]) if xp is np else xp.erf
        step = erf(x / math.sqrt(2))
    elif name == "gelu_tanh":
        step = xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    else:
        step = xp.tanh(x / 2)
    return x * (1 + step) / 2


def _approximation(out: DType) -> float:
    """A narrow output may use the hardware's tanh, which is good to 11 bits."""
    return 2**-18 if out == f32 else 2**-11
