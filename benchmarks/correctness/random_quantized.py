"""500 random linear layers and expert layers with 4-bit weights agree with a float64 reference.

    python -m benchmarks.correctness.random_quantized [--count N] [--seed S] [--simulate]

The cases vary the encoding, the epilogue and the routing, which may be out of range. Half of the
batches run the configuration that a call would get, and half a random candidate. The options are
those of `random_problems`.
"""

import random
from typing import Any

from benchmarks.correctness import random_experts, random_problems
from benchmarks.correctness.random_cases import BATCH, Draw
from benchmarks.correctness.random_experts import ROUTINGS, Case
from warploom.ir.dtypes import bf16, f16, f32
from warploom.library import ACTIVATIONS
from warploom.operators.quantized.experts.problem import QuantizedMoe
from warploom.operators.quantized.packing import GROUP_SIZES, MXFP4_GROUP_SIZE
from warploom.operators.quantized.problem import QuantizedLinear


def draw_batch(seed: int, number: int, largest: int) -> list[Case]:
    shared, own = Draw(f"{seed} {number // 2}"), random.Random(f"{seed} {number} cases")
    is_layer = shared.chance(0.3)
    first = (_layer if is_layer else _linear)(shared, largest)
    candidate = round(shared.random(), 2) if shared.chance(0.5) else None
    rows = getattr(first, first.dynamic) + number % 2 * BATCH
    routings = ROUTINGS if is_layer else [""]
    return [
        Case(
            first.with_dynamic_size(rows + n), own.getrandbits(31), own.choice(routings), candidate
        )
        for n in range(BATCH)
    ]


def _encoding(draw: Draw) -> dict[str, Any]:
    dtype = draw.choice([bf16, f16])
    if draw.chance(0.2):
        return {"dtype": dtype, "format": "mxfp4", "group_size": MXFP4_GROUP_SIZE}
    return {
        "dtype": dtype,
        "group_size": draw.choice(GROUP_SIZES),
        "scale_dtype": draw.choice([dtype, dtype, bf16, f16, f32]),
        "zero_points": draw.chance(0.5),
    }


def _linear(draw: Draw, largest: int) -> QuantizedLinear:
    encoding, activation = _encoding(draw), draw.choice([None, "swiglu", draw.choice(ACTIVATIONS)])
    gated = activation == "swiglu"
    scale_a, scale_b = draw.choices(["none", "tensor", "row"], [6, 1, 1], k=2)
    return QuantizedLinear(
        m=draw.choice([1, draw.size(largest // 32), draw.size(largest)]),
        n=draw.size(largest, draw.choice([1, 16, 64])) * (1 + gated),
        k=draw.size(2 * largest, draw.choice([8, 32, 128])),
        out_dtype=draw.output(encoding["dtype"]),
        act_order=encoding.get("format") != "mxfp4" and draw.chance(0.15),
        bias=draw.chance(0.4),
        activation=activation,
        residual=not gated and draw.chance(0.3),
        scale_a=scale_a,
        scale_b=scale_b,
        unaligned=draw.chance(0.1),
        **encoding,
    )


def _layer(draw: Draw, largest: int) -> QuantizedMoe:
    top, unit = draw.choice([1, 2, 4, 8]), draw.choice([8, 32, 128])
    return QuantizedMoe(
        tokens=draw.choice([1, draw.size(largest // top)]),
        experts=draw.size(largest // 32),
        top=top,
        hidden=draw.size(largest // 4, unit),
        inner=draw.size(largest // 4, unit),
        activation=draw.choice(["swiglu"] * 8 + [*ACTIVATIONS]),
        **_encoding(draw),
    )


if __name__ == "__main__":
    random_problems.main(__doc__, 504, draw_batch, random_experts.Checker)
