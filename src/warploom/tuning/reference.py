"""The right answer to a problem, in float64, and the check that a kernel gave it.

Every element has a limit of its own, so one wrong element fails however large the output is. The
limit is half a unit in the last place of the output, plus what summing may lose (`_sum_error`).
The same code serves NumPy arrays and PyTorch tensors on any device.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

from warploom.errors import Error
from warploom.ir.dtypes import DType, f32
from warploom.library import Problem
from warploom.operators.conv.problem import Conv2d
from warploom.operators.dot.problem import Dot
from warploom.operators.matmul.problem import Matmul
from warploom.tile.spec import SCALE_BLOCK
from warploom.tuning.operands import Array, depth_of, input_dtype

# No activation is steeper than this anywhere; GELU's slope peaks at 1.13.
_STEEPEST = 1.2
_NUDGE = 2**-17


@dataclass(frozen=True, slots=True)
class Verdict:
    """`error` is |output - reference| / |reference| over the whole output; NaN if any is NaN."""

    error: float
    fault: str | None = None

    @property
    def ok(self) -> bool:
        return self.fault is None


@dataclass(frozen=True, slots=True)
class Reference:
    """What "d" should hold, and by how much each of its elements may differ.

    `kept` pairs the operand "z", if there is one, with a reference of its own.
    """

    values: Array
    limits: Array
    kept: "tuple[Array, Reference] | None" = None

    def check(self, run: Callable[[], object], out: Array) -> Verdict:
        """Poisons the outputs, calls `run`, and judges what they then hold."""
        poison(out)
        if self.kept:
            z, expected = self.kept
            if fault := expected.check(run, z).fault:
                return Verdict(math.nan, f"in the activation's kept argument, {fault}")
        else:
            run()
        return self.compare(out)

    def compare(self, out: Array) -> Verdict:
        if tuple(out.shape) != tuple(self.values.shape):
            return Verdict(math.nan, f"the shape is {(*out.shape,)}, not {(*self.values.shape,)}")
        xp = _namespace(out)
        difference = abs(_convert(out, self.values.dtype) - self.values)
        error = float(xp.linalg.norm(difference)) / (float(xp.linalg.norm(self.values)) or 1.0)
        right = difference <= self.limits  # false for NaN
        if right.all():
            return Verdict(error)
        wrong, size = (~right).reshape(-1), math.prod(out.shape)
        flat = int(_convert(wrong, xp.uint8).argmax())
        first = tuple(int(i) for i in np.unravel_index(flat, tuple(out.shape)))
        found = float(out[first])
        return Verdict(
            error,
            f"{int(wrong.sum())} of {size} elements are wrong. The first, at {list(first)}, is "
            f"{'NaN or was never written' if math.isnan(found) else f'{found:.7g}'}, and should be "
            f"{float(self.values[first]):.7g} within {float(self.limits[first]):.2g}",
        )


def reference(
    problem: Problem,
    operands: Mapping[str, Array],
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    epilogue: Callable[[Array], Array] | None = None,
    rounded_to: DType | None = None,
) -> Reference:
    """The reference for finite operands in their logical shapes. It reads no output.

    `epilogue` stands for a user's function, on a whole float64 array. `rounded_to` widens the
    limits for a peer that rounds products or partial results to that type, which we never do.
    """
    if getattr(problem, "epilogue", None) and epilogue is None:
        raise Error(
            "a problem with an epilogue function has no reference without that function. "
            "Tune or time the same problem without `epilogue`."
        )
    wide = {name: _widen(array) for name, array in operands.items() if name not in ("d", "z")}
    argument = wide.pop("c") if getattr(problem, "training", None) == "backward" else None
    values, sizes = _product(problem, wide)
    values *= alpha
    sizes = abs(alpha) * sizes + abs(values)
    for name, weight in (("c", beta), ("bias", 1.0)):
        if name in wide and weight:
            values += weight * wide[name]
            sizes += abs(weight * wide[name])
    limits = sizes
    limits *= _sum_error(problem) + (4 * _roundoff(rounded_to) if rounded_to else 0)
    kept = (operands["z"], _rounded(values, limits, problem.out)) if "z" in operands else None
    activation = getattr(problem, "activation", None)
    if activation and argument is not None:
        values, limits = _times_slope(activation, values, limits, argument, problem.out)
    elif activation:
        values, limits = _activate(activation, values, limits, problem.out)
    if epilogue is not None:
        low, values, high = (epilogue(values + side * limits) for side in (-1, 0, 1))
        limits = abs(high - values) + abs(low - values) + 2**-18 * (1 + abs(values))
    return replace(_rounded(values, limits, problem.out), kept=kept)


def poison(out: Array) -> None:
    """Sets every bit, which is NaN in each float type."""
    out.view(getattr(_namespace(out), f"int{8 * out.itemsize}"))[...] = -1


def _rounded(values: Array, limits: Array, out: DType) -> Reference:
    """The reference for these values once they are stored as `out`."""
    xp, formats = _namespace(values), ml_dtypes.finfo(out.numpy)
    if out.is_fp8:
        values = values.clip(-float(formats.max), float(formats.max))
    limits = limits + _roundoff(out) * (abs(values) + limits) + float(formats.smallest_subnormal)
    held = xp.float64 if out == f32 else xp.float32
    return Reference(_convert(values, held), _convert(limits, held))


def _sum_error(problem: Problem) -> float:
    """The most that a sound kernel's sum may lose, as a fraction of the size of such a sum."""
    depth, dtype = depth_of(problem), input_dtype(problem)
    # Float32 additions round to nearest, so their errors add as a random walk. TF32 is past this.
    rounding = 2**-24 * (32 + 8 * math.sqrt(depth))
    if dtype == f32 or isinstance(problem, Dot):
        return rounding
    # Tensor cores truncate once an instruction, so their error grows in step with the depth.
    truncation = rounding + 2**-25 * depth
    if not dtype.is_fp8:
        return truncation
    # Hopper's FP8 accumulator keeps 14 bits. Promotion bounds the loss by that of 128 products.
    if isinstance(problem, Matmul) and problem.fast_accumulate:
        return min(0.25, 2**-8 + 2**-10 * math.sqrt(depth))
    return truncation + 2**-8


def _roundoff(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype.numpy).eps) / 2


def _product(problem: Problem, wide: Mapping[str, Array]) -> tuple[Array, Array]:
    """The scaled sums, and the size that each would have if the signs of its terms were random."""
    if isinstance(problem, Conv2d):
        sums, squares = _convolve(problem, wide["x"], wide["w"])
    else:
        a, b = _scaled(problem, wide)
        if isinstance(problem, Dot):
            sums, squares = (a * b).sum(-1), (a * a).sum(-1) * (b * b).sum(-1)
        else:
            sums, squares = a @ b, (a * a).sum(-1)[..., None] * (b * b).sum(-2)[..., None, :]
    return sums, (squares / max(depth_of(problem), 1)) ** 0.5


def _scaled(problem: Matmul | Dot, wide: Mapping[str, Array]) -> tuple[Array, Array]:
    scales = {name: wide[f"scale_{name}"] for name in "ab" if f"scale_{name}" in wide}
    if isinstance(problem, Dot):
        scales = {name: scale[:, None] for name, scale in scales.items()}
    elif problem.scale_a == "block":
        xp, device = _namespace(wide["a"]), wide["a"].device
        k, n = (xp.arange(size, device=device) // SCALE_BLOCK for size in (problem.k, problem.n))
        scales = {"a": scales["a"][:, :, k], "b": scales["b"][:, k][:, :, n]}
    a, b = (wide[name] * scales[name] if name in scales else wide[name] for name in "ab")
    return a, b


def _convolve(problem: Conv2d, x: Array, w: Array) -> tuple[Array, Array]:
    """One matrix product for each row of the filter, so that no convolution library is trusted."""
    xp, groups, (p, q) = _namespace(x), problem.groups, problem.out_size
    (height, width), (top, left) = problem.size, problem.padding
    bottom, right = top + problem.extra_padding[0], left + problem.extra_padding[1]
    padded_shape = (problem.batch, top + height + bottom, left + width + right, problem.in_channels)
    padded = xp.zeros(padded_shape, dtype=x.dtype, device=x.device)
    padded[:, top : top + height, left : left + width] = x
    (pixels, filters, _), channels = problem.gemm_sizes, problem.in_channels // groups

    def tap(r: int, s: int) -> Array:
        window = padded[:, r * problem.dilation[0] :, s * problem.dilation[1] :]
        sampled = window[:, :: problem.stride[0], :: problem.stride[1]][:, :p, :q]
        return sampled.reshape(pixels, groups, channels).swapaxes(0, 1)

    sums: Array = 0
    squares: Array = 0
    for r in range(problem.filter[0]):
        patches = xp.concatenate([tap(r, s) for s in range(problem.filter[1])], axis=2)
        sums += patches @ w[:, r].reshape(groups, filters, -1).swapaxes(1, 2)
        squares += (patches * patches).sum(-1)[..., None]
    squares = squares * (w * w).reshape(groups, 1, filters, -1).sum(-1)
    shape = (problem.batch, p, q, problem.out_channels)
    return sums.swapaxes(0, 1).reshape(shape), squares.swapaxes(0, 1).reshape(shape)


def _activate(name: str, x: Array, limits: Array, out: DType) -> tuple[Array, Array]:
    if name == "swiglu":
        half = x.shape[-1] // 2
        gate, gate_limits = _activate("silu", x[..., :half], limits[..., :half], out)
        value, value_limits = x[..., half:], limits[..., half:]
        return gate * value, gate_limits * (abs(value) + value_limits) + abs(gate) * value_limits
    if name == "relu":
        return x.clip(0, None), limits
    return _smooth(name, x), _STEEPEST * limits + _approximation(out) * abs(x)


def _times_slope(name: str, x: Array, limits: Array, z: Array, out: DType) -> tuple[Array, Array]:
    # A difference shares no formula with the kernels, and in float64 is good to 9 digits.
    slope = (_smooth(name, z + _NUDGE) - _smooth(name, z - _NUDGE)) / (2 * _NUDGE)
    return x * slope, _STEEPEST * limits + _approximation(out) * abs(x)


def _smooth(name: str, x: Array) -> Array:
    xp = _namespace(x)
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


def _namespace(array: Array) -> Any:
    if isinstance(array, np.ndarray):
        return np
    import torch

    return torch


def _convert(array: Array, dtype: Any) -> Array:
    return array.astype(dtype, copy=False) if isinstance(array, np.ndarray) else array.to(dtype)


def _widen(array: Array) -> Array:
    return _convert(array, _namespace(array).float64)
