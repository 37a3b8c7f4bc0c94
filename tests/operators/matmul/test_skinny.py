from dataclasses import replace

import pytest
from plans import check, everywhere, spread

import warploom as wl
from warploom.calls.programs import load
from warploom.library import GPUS, H100, Config, families
from warploom.operators.matmul.problem import Matmul

FP8 = {"a": wl.e4m3, "b": wl.e5m2, "scale_a": "row", "scale_b": "row"}


def thin(**parameters):
    return Config.of("thin", **parameters)


CASES = {
    "one row": (Matmul(1, 40, 1160, bias=True), thin()),
    "one vector": (Matmul(8, 3, 8, a=wl.f16, b=wl.f16, out=wl.f32), thin(warps=2, unroll=1)),
    "no depth": (Matmul(2, 9, 0, bias=True), thin(warps=2, unroll=1)),
    "swiglu": (
        Matmul(13, 52, 648, batch=2, activation="swiglu", bias=True),
        thin(columns=48, warps=4, unroll=2, policy_b="evict_first"),
    ),
    "FP8": (Matmul(9, 20, 400, residual=True, **FP8), thin(columns=8, warps=4)),
}


@everywhere
@pytest.mark.parametrize("name", CASES)
def test_ragged_sizes_are_summed_whole(name, place):
    check(*CASES[name], place)


@everywhere
def test_batches_may_share_weights_and_outputs_have_any_strides(place):
    def shared(weights):
        return replace(weights, strides=(0, *weights.strides[1:]))

    check(Matmul(5, 24, 72, batch=3, residual=True), thin(warps=2), place, b=shared, d=spread)


@pytest.mark.parametrize(
    ("problem", "cause"),
    [
        (Matmul(17, 64, 64), "at most 16 rows"),
        (Matmul(4, 64, 64, trans_b=False), "aligned vectors along K"),
        (Matmul(4, 64, 60, unaligned=""), "aligned vectors along K"),
        (Matmul(4, 64, 64, unaligned="b"), "aligned vectors along K"),
        (Matmul(4, 64, 64, a=wl.f32, b=wl.f32, out=wl.f32), "neither float32"),
    ],
)
def test_what_it_cannot_load_in_vectors_is_left_to_other_families(problem, cause):
    with pytest.raises(wl.Error, match=cause):
        families.estimate(problem, thin(), H100)
    assert "thin" not in {config.family for config in families.candidates(problem, H100)}


def test_it_assembles_for_an_older_card():
    problem, gpu = Matmul(4, 64, 64), GPUS["A100"]
    (step,) = families.plan(problem, thin(), problem.operands(), gpu).steps
    kernel = load(step.recipe, gpu)
    assert "ld.global.v4.b32" in kernel.ptx and not kernel.launch.dependent
