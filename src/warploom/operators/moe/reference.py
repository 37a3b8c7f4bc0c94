"""The float64 references, one group at a time."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import ml_dtypes
import numpy as np

from warploom.ir.dtypes import DType, f32
from warploom.library.reference import Array, Expected, namespace, roundoff
from warploom.operators.matmul.problem import Matmul
from warploom.operators.matmul.reference import activated, times_slope
from warploom.operators.matmul.reference import reference as matmul_reference
from warploom.operators.moe.problem import GroupedGradient, GroupedMatmul, Moe, MoeGradient

Inputs = Mapping[str, Array]


def product_reference(problem: GroupedMatmul, inputs: Inputs) -> dict[str, Expected]:
    whole = _zeros(inputs["a"], problem.m, problem.one_group(0).out_columns)
    for group, rows in _groups(inputs["offsets"], problem.m):
        own = {name: inputs[name][rows][None] for name in ("a", "scale_a") if name in inputs}
        own |= {
            name: inputs[name][group][None] for name in ("b", "scale_b", "bias") if name in inputs
        }
        _put(whole, rows, _product(problem.one_group(rows.stop - rows.start), own))
    return {"d": whole}


def gradient_reference(problem: GroupedGradient, inputs: Inputs) -> dict[str, Expected]:
    whole, dtype = _zeros(inputs["a"], problem.groups, problem.k, problem.n), problem.dtype
    for group, rows in _groups(inputs["offsets"], problem.m):
        dense = Matmul(problem.k, problem.n, rows.stop - rows.start, 1, dtype, dtype, dtype)
        part = _product(dense, {"a": inputs["a"][rows].T[None], "b": inputs["b"][rows][None]})
        _put(whole, group, part)
    return {"d": whole}


def layer_reference(problem: Moe, inputs: Inputs) -> dict[str, Expected]:
    """The hidden values, and each expert's results, are rounded to the layer's type."""
    x, dtype = inputs["x"], problem.dtype
    results = _zeros(x, problem.tokens, problem.top, problem.hidden)
    for expert, tokens, choices in _routed(problem, inputs):
        argument = _times(_exact(x[tokens]), inputs["gate_up"][expert].T, dtype)
        hidden = _rounded(_activated(problem.activation, argument, dtype), dtype)
        result = _rounded(_times(hidden, inputs["down"][expert].T, dtype), dtype)
        weights = _exact(inputs["weights"][tokens, choices][:, None])
        _put(results, (tokens, choices), _each_times(result, weights))
    return {"d": _summed(results)}


def backward_reference(problem: MoeGradient, inputs: Inputs) -> dict[str, Expected]:
    """Every array that passes from one launch to the next is rounded to the layer's type."""
    x, dtype = inputs["x"], problem.dtype
    found = {name: _zeros(x, *inputs[name].shape) for name in problem.wanted}
    by_choice = _zeros(x, problem.tokens, problem.top, problem.hidden)
    for expert, tokens, choices in _routed(problem, inputs):
        rows, dy, gate_up = x[tokens], inputs["dy"][tokens], inputs["gate_up"][expert]
        weights = _exact(inputs["weights"][tokens, choices][:, None])
        argument = _rounded(_times(_exact(rows), gate_up.T, dtype), dtype)
        hidden = _activated(problem.activation, argument, dtype)
        unweighted = _rounded(_times(_exact(dy), inputs["down"][expert], dtype), dtype)
        terms = _each_times(unweighted, hidden)
        ones = _zeros(x, problem.inner, 1).values + 1
        _put(found["weights"], (tokens[:, None], choices[:, None]), _times(terms, ones, f32))
        dhidden = _rounded(_each_times(unweighted, weights), dtype)
        dargument = _rounded(_through(problem.activation, argument, dhidden, dtype), dtype)
        _put(by_choice, (tokens, choices), _rounded(_times(dargument, gate_up, dtype), dtype))
        if problem.dgate_up:
            _put(found["gate_up"], expert, _times(_transposed(dargument), rows, dtype))
        if problem.ddown:
            weighted = _transposed(_rounded(_each_times(hidden, weights), dtype))
            _put(found["down"], expert, _transposed(_times(weighted, dy, dtype)))
    found["x"] = _summed(by_choice)
    return {f"d{name}": found[name] for name in problem.wanted}


def _routed(problem: Moe, inputs: Inputs) -> Iterator[tuple[int, Array, Array]]:
    """Each expert that has any tokens, those tokens, and which of their choices it is."""
    for expert in range(problem.experts):
        tokens, choices = namespace(inputs["x"]).where(inputs["experts"] == expert)
        if len(tokens):
            yield expert, tokens, choices


def _through(activation: str, argument: Expected, grad: Expected, dtype: DType) -> Expected:
    """The gradient of an activation's argument, from that of its result."""
    z, xp = argument.values, namespace(argument.values)
    if activation == "swiglu":
        half = z.shape[1] // 2
        gate, value = (Expected(z[:, s], argument.limits[:, s]) for s in np.s_[:half, half:])
        dgate = _through("silu", gate, _each_times(grad, value), dtype)
        dvalue = _each_times(grad, _activated("silu", gate, dtype))
        pairs = (dgate.values, dvalue.values), (dgate.limits, dvalue.limits)
        return Expected(*(xp.concatenate(pair, -1) for pair in pairs))
    values, limits = times_slope(activation, grad.values, grad.limits, z, dtype)
    # ReLU's slope jumps at 0. No other's changes faster than its argument does.
    change = abs(z) <= argument.limits if activation == "relu" else argument.limits
    return Expected(values, limits + change * (abs(grad.values) + grad.limits))


def _activated(activation: str, x: Expected, dtype: DType) -> Expected:
    return Expected(*activated(activation, x.values, x.limits, dtype))


def _times(a: Expected, b: Array, dtype: DType) -> Expected:
    """The errors of A's elements are independent, so they add as a random walk."""
    dense = Matmul(a.values.shape[0], b.shape[1], b.shape[0], 1, dtype, dtype, dtype)
    result = _product(dense, {"a": a.values[None], "b": b[None]})
    return Expected(result.values, result.limits + 3 * (a.limits**2 @ b**2) ** 0.5)


def _each_times(a: Expected, b: Expected) -> Expected:
    """Element by element, in float32."""
    values = a.values * b.values
    limits = a.limits * (abs(b.values) + b.limits) + abs(a.values) * b.limits
    return Expected(values, limits + 2**-22 * abs(values))


def _rounded(x: Expected, dtype: DType) -> Expected:
    least = float(ml_dtypes.finfo(dtype.numpy).smallest_subnormal)
    return Expected(x.values, x.limits + roundoff(dtype) * (abs(x.values) + x.limits) + least)


def _exact(values: Array) -> Expected:
    return Expected(values, namespace(values).zeros_like(values))


def _transposed(x: Expected) -> Expected:
    return Expected(x.values.T, x.limits.T)


def _summed(by_choice: Expected) -> Expected:
    return Expected(by_choice.values.sum(1), by_choice.limits.sum(1))


def _put(whole: Expected, place: Any, part: Expected) -> None:
    whole.values[place], whole.limits[place] = part.values, part.limits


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
