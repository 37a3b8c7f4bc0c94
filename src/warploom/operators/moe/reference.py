"""The float64 references, one group at a time."""

import itertools
from collections.abc import Iterator, Mapping

import ml_dtypes

from warploom.ir.dtypes import DType
from warploom.library.reference import Array, Expected, namespace, roundoff
from warploom.operators.matmul.problem import Matmul
from warploom.operators.matmul.reference import reference as matmul_reference
from warploom.operators.moe.problem import GroupedGradient, GroupedMatmul, Moe

Inputs = Mapping[str, Array]


def product_reference(problem: GroupedMatmul, inputs: Inputs) -> dict[str, Expected]:
    whole = _zeros(inputs["a"], problem.m, problem.one_group(0).out_columns)
    for group, rows in _groups(inputs["offsets"], problem.m):
        own = {name: inputs[name][rows][None] for name in ("a", "scale_a") if name in inputs}
        own |= {
            name: inputs[name][group][None] for name in ("b", "scale_b", "bias") if name in inputs
        }
        part = _product(problem.one_group(rows.stop - rows.start), own)
        whole.values[rows], whole.limits[rows] = part.values, part.limits
    return {"d": whole}


def gradient_reference(problem: GroupedGradient, inputs: Inputs) -> dict[str, Expected]:
    whole, dtype = _zeros(inputs["a"], problem.groups, problem.k, problem.n), problem.dtype
    for group, rows in _groups(inputs["offsets"], problem.m):
        dense = Matmul(problem.k, problem.n, rows.stop - rows.start, 1, dtype, dtype, dtype)
        part = _product(dense, {"a": inputs["a"][rows].T[None], "b": inputs["b"][rows][None]})
        whole.values[group], whole.limits[group] = part.values, part.limits
    return {"d": whole}


def layer_reference(problem: Moe, inputs: Inputs) -> dict[str, Expected]:
    """The hidden values, and each expert's results, are rounded to the layer's type."""
    x, dtype, rounding = inputs["x"], problem.dtype, roundoff(problem.dtype)
    xp = namespace(x)
    results = _zeros(x, problem.tokens, problem.top, problem.hidden)
    for expert in range(problem.experts):
        tokens, choices = xp.where(inputs["experts"] == expert)
        if not len(tokens):
            continue
        up = Matmul(
            len(tokens), problem.up_columns, problem.hidden, 1, dtype, dtype, dtype,
            activation=problem.activation,
        )  # fmt: skip
        hidden = _product(up, {"a": x[tokens][None], "b": inputs["gate_up"][expert].T[None]})
        down = inputs["down"][expert].T
        dense = Matmul(len(tokens), problem.hidden, problem.inner, 1, dtype, dtype, dtype)
        result = _product(dense, {"a": hidden.values[None], "b": down[None]})
        # The hidden values' errors are independent, so they add as a random walk.
        errors = hidden.limits + rounding * abs(hidden.values) + _least(dtype)
        limits = result.limits + 3 * (errors**2 @ down**2) ** 0.5
        limits += rounding * (abs(result.values) + limits) + _least(dtype)
        weights = inputs["weights"][tokens, choices][:, None]
        results.values[tokens, choices] = weights * result.values
        results.limits[tokens, choices] = abs(weights) * (limits + 2**-22 * abs(result.values))
    return {"d": Expected(results.values.sum(1), results.limits.sum(1))}


def _least(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype.numpy).smallest_subnormal)


def _product(problem: Matmul, inputs: Inputs) -> Expected:
    batch = matmul_reference(problem, inputs, alpha=1.0)["d"]
    return Expected(batch.values[0], batch.limits[0])


def _groups(offsets: Array, rows: int) -> Iterator[tuple[int, slice]]:
    """Those that are not empty. An offset is clamped as the kernels clamp it."""
    ends = itertools.accumulate((min(end, rows) for end in offsets.tolist()), max, initial=0)
    for group, (start, end) in enumerate(itertools.pairwise(ends)):
        if start < end:
            yield group, slice(start, end)


def _zeros(like: Array, *shape: int) -> Expected:
    xp = namespace(like)
    return Expected(*(xp.zeros(shape, dtype=like.dtype, device=like.device) for _ in "vl"))
