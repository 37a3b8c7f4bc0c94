"""The gradient of attention in float64, for the `o` and `lse` that it is given."""

import math
from collections.abc import Mapping

from warploom.library.reference import Array, Expected, namespace, roundoff
from warploom.operators.attention.gradient.problem import SATURATED_LSE, AttentionGradient
from warploom.operators.attention.reference import QueryBlock, blocks

_SUM_ERROR = 2.0**-20  # of a float32 sum, relative to the sizes that went into it
_TANH_ERROR = 2.0**-10
_LEAST_HALF = 2.0**-25  # what float16 rounds to zero


def reference(
    problem: AttentionGradient, inputs: Mapping[str, Array], scale: float, softcap: float
) -> dict[str, Expected]:
    xp = namespace(inputs["q"])
    names = [*"qkv", *["sinks"] * problem.sinks]
    found = {f"d{n}": Expected(xp.zeros_like(inputs[n]), xp.zeros_like(inputs[n])) for n in names}

    def add(name: str, place: object, left: Array, left_error: Array, right: Array) -> None:
        """`left` is rounded to the operands' type before the product."""
        error = left_error + 1.5 * roundoff(problem.dtype) * abs(left) + _LEAST_HALF
        found[name].values[place] += left @ right
        found[name].limits[place] += error @ abs(right)

    for block in blocks(problem, inputs, scale, softcap):
        do, o, lse = (inputs[name][block.rows] for name in ("do", "o", "lse"))
        dlse = inputs["dlse"][block.rows] if problem.lse else 0
        delta, delta_size = (do * o).sum(-1) - dlse, abs(do * o).sum(-1) + abs(dlse)
        weights, relative = _weights(problem, block, lse, scale)
        spread = do @ block.v.T - delta[..., None]
        spread_error = _SUM_ERROR * (abs(do) @ abs(block.v).T + delta_size[..., None])
        slope = 1.0
        if problem.softcap:
            capped = xp.tanh(scale * (block.q @ block.k.T) / softcap)
            slope, relative = 1 - capped**2, relative + _TANH_ERROR * softcap * abs(capped)
            spread_error = spread_error + 2 * _TANH_ERROR * abs(spread)
        ds = weights * spread * slope
        ds_error = relative * abs(ds) + weights * spread_error

        add("dq", block.rows, ds, ds_error, scale * block.k)
        add("dk", block.columns, _rows(ds).T, _rows(ds_error).T, scale * _rows(block.q))
        add("dv", block.columns, _rows(weights).T, _rows(relative * weights).T, _rows(do))
        if problem.sinks:
            heads = block.rows[1]
            share = xp.exp(inputs["sinks"][heads, None] - xp.where(xp.isinf(lse), math.inf, lse))
            found["dsinks"].values[heads] -= (share * delta).sum(-1)
            found["dsinks"].limits[heads] += _SUM_ERROR * (
                share * delta_size * (8 + abs(xp.where(xp.isinf(lse), 0, lse)))
            ).sum(-1)
    return found


def _weights(
    problem: AttentionGradient, block: QueryBlock, lse: Array, scale: float
) -> tuple[Array, Array]:
    """The softmax, and how far float32 arithmetic may move each of its elements, relatively."""
    xp, lse = namespace(lse), lse[..., None]
    is_saturated = abs(lse) >= SATURATED_LSE
    weights = xp.exp(block.scores - xp.where(is_saturated, math.inf, lse))
    if problem.mask == "additive":
        weights = xp.where(is_saturated & ~xp.isinf(lse), block.weights, weights)
    sizes = scale * (abs(block.q) @ abs(block.k).T) + xp.where(is_saturated, 0, abs(lse))
    return weights, _SUM_ERROR * (sizes + 4)


def _rows(array: Array) -> Array:
    """The queries of all the heads, one after another."""
    return array.reshape(array.shape[0] * array.shape[1], array.shape[2])
