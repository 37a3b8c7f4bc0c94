"""Separate weights as one product."""

from dataclasses import replace

import numpy as np
import pytest
from plans import Memory, everywhere, spread

import warploom as wl
from warploom import calls
from warploom.library import H100, Config, Strided, families
from warploom.library.reference import reference
from warploom.operators.matmul.joined import joined_linear
from warploom.operators.matmul.kernels.joined import BIASES, WEIGHTS
from warploom.operators.matmul.problem import Matmul

F32 = {"a": wl.f32, "b": wl.f32, "out": wl.f32}
FP8 = {"a": wl.e4m3, "b": wl.e4m3}
GATED = {"activation": "swiglu"}


def wgmma(tile_m, tile_n, **parameters):
    return Config.of("wgmma", tile_m=tile_m, tile_n=tile_n, stages=2, **parameters)


def thin(columns):
    return Config.of("thin", columns=columns, warps=2, unroll=1)


# Rows, widths, the problem's other fields, the configuration, and the launches that it takes.
CASES = {
    "thin": (3, (32, 16, 16, 9), {}, thin(16), 1),
    "thin gate": (9, (21, 21), GATED, thin(32), 1),
    "thin, off its blocks": (3, (24, 16), {}, thin(16), 2),
    "whole tiles": (70, (64, 32, 32), {}, wgmma(64, 32), 1),
    "tiles that span weights": (20, (40, 8, 16, 35), {}, wgmma(64, 56), 1),
    "uneven shares": (130, (48, 24, 40), {}, wgmma(64, 40, cluster_m=2), 1),
    "swapped": (5, (72, 24, 56), {}, wgmma(64, 8, swap=True, split_k=2), 1),
    "swapped in pairs": (20, (72, 24), {}, wgmma(64, 16, swap=True, cluster_n=2, prefetch=1), 1),
    "deep steps": (20, (40, 24), {}, wgmma(64, 48, tile_k=128), 1),
    "FP8": (20, (40, 24), FP8, wgmma(64, 48), 1),
    "gate": (70, (40, 40), GATED, wgmma(64, 48, cluster_m=2), 1),
    "swapped gate": (5, (72, 72), GATED, wgmma(128, 8, swap=True, consumers=1), 1),
    "gate in slices": (20, (40, 40), GATED, wgmma(64, 48, split_k=2, cluster_k=1), 2),
    "realigned": (20, (40, 24), {}, wgmma(64, 48, realign="b"), 2),
    "odd widths": (20, (13, 0, 22), {}, wgmma(64, 16), 2),
    "odd gate": (20, (13, 13), GATED, wgmma(64, 16), 3),
    "float32": (5, (20, 12), F32, Config.of("fma"), 2),
    "mma": (20, (24, 24), GATED, Config.of("mma"), 3),
}


def joined_operands(problem, widths):
    operands = problem.operands()
    for width, weight, bias in zip(widths, WEIGHTS, BIASES, strict=False):
        operands[weight] = replace(operands["b"], base=weight, shape=(1, problem.k, width))
        if problem.bias:
            operands[bias] = spread(Strided.packed(bias, problem.out, width))
    return operands


@everywhere
@pytest.mark.parametrize("name", CASES)
def test_separate_weights_give_what_one_stacked_weight_would(name, place):
    rows, widths, fields, config, launches = CASES[name]
    problem = Matmul(rows, sum(widths), 144, bias=name != "whole tiles", **fields)
    operands = joined_operands(problem, widths)
    plan = families.plan(problem, config, operands, H100)
    memory, random = Memory(operands.values(), plan.scratch_bytes), np.random.default_rng(0)
    arrays = {role: memory[array] for role, array in operands.items()}
    for role in operands.keys() - {"d"}:
        arrays[role][...] = random.normal(0, 0.3, arrays[role].shape)
    stacked = {"a": arrays["a"]}
    for roles in (WEIGHTS, BIASES)[: 1 + problem.bias]:
        stacked[roles[0]] = np.concatenate([arrays[role] for role in roles[: len(widths)]], -1)

    verdict = reference(problem, stacked, alpha=0.75).check(
        lambda: memory.run(plan.steps, place, alpha=0.75), arrays
    )

    assert verdict.fault is None
    memory.assert_only_written(operands["d"])
    assert len(plan.steps) == launches


def integers(*shape):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(np.float16)


@pytest.mark.parametrize("turned", [(), (1,), (0, 1, 2)], ids=str)
def test_a_joined_layer_takes_weights_in_any_layouts(turned):
    x, weights = integers(2, 3, 32), [integers(n, 32) for n in (16, 32, 8)]
    weights = [np.asfortranarray(w) if n in turned else w for n, w in enumerate(weights)]
    biases = [integers(len(w)) for w in weights]

    found = joined_linear(x, weights, biases)

    np.testing.assert_array_equal(found, x @ np.concatenate(weights).T + np.concatenate(biases))


@pytest.mark.parametrize("activation", [None, "swiglu"])
def test_a_joined_layer_is_the_problem_of_its_total_width(activation):
    x, weight = integers(5, 64), integers(96, 64)
    joined = calls.request_of(joined_linear, x, np.split(weight, 2), activation=activation)
    assert joined.problem == calls.request_of(wl.linear, x, weight, activation=activation).problem


@pytest.mark.parametrize(
    ("shapes", "biases", "activation", "cause"),
    [
        ([(8, 16)], [], None, "2 to 4 weights"),
        ([(8, 16)] * 2, [8], None, "a bias for each"),
        ([(8, 16)] * 2, [8, 7], None, "one value for each of the 8"),
        ([(8, 16), (8, 24)], [], None, r"weights\[1\]` of shape \(8, 24\)"),
        ([(8, 16), (16,)], [], None, "matrices of one type"),
        ([(8, 16), (24, 16)], [], "swiglu", "two weights of one shape"),
    ],
)
def test_layers_that_do_not_join_are_refused(shapes, biases, activation, cause):
    weights, biases = [integers(*shape) for shape in shapes], [integers(n) for n in biases]
    with pytest.raises(wl.Error, match=cause):
        joined_linear(integers(2, 16), weights, biases, activation=activation)
