"""Separate 4-bit weights in one launch."""

import numpy as np
import pytest
from plans import Memory, everywhere, filled

import warploom as wl
from warploom.library import H100, Config, Strided, families
from warploom.library.reference import reference
from warploom.operators.matmul.kernels.joined import BIASES
from warploom.operators.quantized.joined import joined_linear
from warploom.operators.quantized.packing import PARTS, Packed
from warploom.operators.quantized.problem import QuantizedLinear

MMA = Config.of("mma", rows=32, warps=2, stages=1)
WGMMA = Config.of("wgmma", tile_m=64, tile_n=16, stages=2, consumers=1, split_k=2)
# Widths, the activation, the configuration, and the launches that it takes.
CASES = {
    "mma": ((64, 32, 32, 16), "relu", MMA, 1),
    "mma gate": ((48, 48), "swiglu", MMA, 1),
    "mma, off its blocks": ((48, 32), None, MMA, 1),
    "wgmma": ((128, 64, 16), None, WGMMA, 1),
    "wgmma gate": ((80, 80), "swiglu", Config.of("wgmma", tile_n=16, consumers=1, stages=2), 1),
    "wgmma, off its tiles": ((80, 16, 32), None, WGMMA, 3),
}


@everywhere
@pytest.mark.parametrize("name", CASES)
def test_separate_weights_give_what_one_stacked_weight_would(name, place):
    widths, activation, config, launches = CASES[name]
    problem = QuantizedLinear(
        5, sum(widths), 328, 64, zero_points=True, bias=True, activation=activation
    )
    stacked = problem.operands()
    values = filled(problem, stacked, families.plan(problem, config, stacked, H100))
    operands, sources = dict(stacked), {"x": values[stacked["x"]]}
    for prefix, bias, width, end in zip(PARTS, BIASES, widths, np.cumsum(widths), strict=False):
        views = problem.encoding.arrays(1, width, problem.k, prefix)
        for field, view in zip(Packed._fields, views, strict=True):
            operands[view.base] = view
            sources[view.base] = values[stacked[field]][:, :, end - width : end]
        operands[bias] = Strided.packed(bias, problem.out, width)
        sources[bias] = values[stacked["bias"]][end - width : end]
    plan = families.plan(problem, config, operands, H100)
    memory = Memory(operands.values(), plan.scratch_bytes)
    for role, source in sources.items():
        memory[operands[role]][...] = source

    expected = reference(problem, {role: values[view] for role, view in stacked.items()})
    verdict = expected.check(
        lambda: memory.run(plan.steps, place, alpha=1.0), {"d": memory[operands["d"]]}
    )

    assert verdict.fault is None
    memory.assert_only_written(operands["d"])
    assert len(plan.steps) == launches


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float16)


def test_a_call_equals_its_layers():
    x, weights = normal(2, 3, 128), [wl.quantize(normal(n, 128)) for n in (64, 16)]
    biases = [normal(64), normal(16)]

    apart = [wl.linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]

    np.testing.assert_allclose(
        joined_linear(x, weights, biases), np.concatenate(apart, -1), atol=0.03
    )


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [(24, {}, "rows in 16s"), (16, {"zero_points": True}, "encoded alike")],
)
def test_unlike_weights_are_refused(rows, options, cause):
    weights = wl.quantize(normal(16, 128)), wl.quantize(normal(rows, 128), **options)
    with pytest.raises(wl.Error, match=cause):
        joined_linear(normal(1, 128), weights)
