"""The right answer to a problem, in float64, and the check that a kernel gave it.

Every element has a limit of its own, so one wrong element fails however large the output is. The
same code serves NumPy arrays and PyTorch tensors on any device.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from warploom.ir.dtypes import DType, f32
from warploom.library.problem import Problem
from warploom.library.registry import operator_of

Array = Any  # a NumPy array or a PyTorch tensor
Operands = dict[str, Array]


@dataclass(frozen=True, slots=True)
class Verdict:
    """`error` is |output - reference| / |reference| over the whole output; NaN if any is NaN."""

    error: float
    fault: str | None = None

    @property
    def ok(self) -> bool:
        return self.fault is None


@dataclass(frozen=True, slots=True)
class Expected:
    """What an output should hold, and by how much each of its elements may differ.

    An operator's reference gives the limits of its arithmetic. `reference` adds the last rounding.
    """

    values: Array
    limits: Array

    def compare(self, out: Array) -> Verdict:
        if tuple(out.shape) != tuple(self.values.shape):
            return Verdict(math.nan, f"the shape is {(*out.shape,)}, not {(*self.values.shape,)}")
        xp = namespace(out)
        wide = convert(out, self.values.dtype)
        same_infinity = xp.isinf(wide) & (wide == self.values)
        wide, finite = (xp.where(same_infinity, 0, x) for x in (wide, self.values))
        difference = abs(wide - finite)
        error = float(xp.linalg.norm(difference)) / (float(xp.linalg.norm(finite)) or 1.0)
        right = difference <= self.limits  # false for NaN
        if right.all():
            return Verdict(error)
        wrong, size = (~right).reshape(-1), math.prod(out.shape)
        flat = int(convert(wrong, xp.uint8).argmax())
        first = tuple(int(i) for i in np.unravel_index(flat, tuple(out.shape)))
        found = float(out[first])
        return Verdict(
            error,
            f"{int(wrong.sum())} of {size} elements are wrong. The first, at {list(first)}, is "
            f"{'NaN or was never written' if math.isnan(found) else f'{found:.7g}'}, and should be "
            f"{float(self.values[first]):.7g} within {float(self.limits[first]):.2g}",
        )


class Reference(dict[str, Expected]):
    """What is expected of each output, by name."""

    def check(self, run: Callable[[], object], operands: Mapping[str, Array]) -> Verdict:
        """Poisons the outputs, calls `run`, and gives the verdict on the worst of them."""
        for name in self:
            poison(operands[name])
        run()
        verdicts = {name: expected.compare(operands[name]) for name, expected in self.items()}
        for name, verdict in verdicts.items():
            if not verdict.ok:
                return Verdict(verdict.error, f"in `{name}`, {verdict.fault}")
        return max(verdicts.values(), key=lambda verdict: verdict.error)


def reference(problem: Problem, operands: Mapping[str, Array], **options: Any) -> Reference:
    """The reference for these operands. `options` replace the problem's usual numbers."""
    inputs = {name: _widened(x) for name, x in operands.items() if name not in problem.outputs}
    exact = operator_of(problem).part("reference")(problem, inputs, **problem.numbers() | options)
    stored = problem.operands()
    return Reference({name: _rounded(one, stored[name].dtype) for name, one in exact.items()})


def poison(out: Array) -> None:
    """Sets every bit, which is NaN in each float type."""
    out.view(getattr(namespace(out), f"int{8 * out.itemsize}"))[...] = -1


def roundoff(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype.numpy).eps) / 2


def namespace(array: Array) -> Any:
    if isinstance(array, np.ndarray):
        return np
    import torch

    return torch


def convert(array: Array, dtype: Any) -> Array:
    return array.astype(dtype, copy=False) if isinstance(array, np.ndarray) else array.to(dtype)


def _widened(array: Array) -> Array:
    is_float = "float" in str(array.dtype)
    return convert(array, namespace(array).float64) if is_float else array


def _rounded(exact: Expected, out: DType) -> Expected:
    """What is expected once the values are stored as `out`."""
    values, xp = exact.values, namespace(exact.values)
    if not out.is_float:
        return Expected(convert(values, xp.float64), exact.limits)
    formats = ml_dtypes.finfo(out.numpy)
    if out.is_fp8:
        values = values.clip(-float(formats.max), float(formats.max))
    limits = exact.limits + roundoff(out) * (abs(values) + exact.limits)
    limits = xp.where(xp.isinf(values), 0, limits + float(formats.smallest_subnormal))
    held = xp.float64 if out == f32 else xp.float32
    return Expected(convert(values, held), convert(limits, held))
