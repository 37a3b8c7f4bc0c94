"""What holds of every family."""

import dataclasses
import math

import pytest

import warploom as wl
from warploom.calls.programs import load
from warploom.ir.dtypes import e4m3, f16, f32
from warploom.library import GPUS, H100, Config, families
from warploom.operators.conv.problem import Conv2d
from warploom.operators.dot.problem import Dot
from warploom.operators.matmul.problem import Matmul
from warploom.tuning.operands import host_operands

FLOATS = {"a": f32, "b": f32, "out": f32}
PROBLEMS = [
    Matmul(1, 1, 1),
    Matmul(0, 8, 8),
    Matmul(8, 8, 0, bias=True),
    Matmul(33, 17, 1001, batch=3, trans_a=True, residual=True),
    Matmul(16, 512, 512, trans_b=False, **FLOATS),
    Matmul(16, 24, 32, out=e4m3, residual=True, unaligned=""),
    Matmul(33, 17, 40, activation="gelu", training="forward"),
    Matmul(129, 144, 256, a=e4m3, b=e4m3, scale_a="block", scale_b="block"),
    Matmul(64, 64, 64, a=e4m3, b=e4m3, scale_a="row", scale_b="tensor", activation="swiglu"),
    Conv2d(2, (9, 9), 3, 8, (3, 3), channels_last=False, bias=True),
    Conv2d(2, (9, 9), 9, 6, (3, 3), groups=3, dtype=f32, out=f32, residual=True),
    Conv2d(2, (9, 200), 4, 4, (1, 150), groups=4),
    Dot(0, 16),
    Dot(3, 0),
    Dot(1, 7, f16, f16),
    Dot(7, 100001, scale_a="row"),
]


@pytest.mark.parametrize("gpu", [H100, GPUS["L40S"], GPUS["RTX5090"]], ids=lambda gpu: gpu.target)
@pytest.mark.parametrize("problem", PROBLEMS, ids=str)
def test_every_problem_has_candidates_best_first_and_each_has_a_plan(problem, gpu):
    configs, operands = families.candidates(problem, gpu), problem.operands()
    estimates = [families.estimate(problem, config, gpu) for config in configs]
    assert estimates == sorted(estimates) and 0 < estimates[0] <= estimates[-1] < math.inf
    for config in configs:
        steps = families.plan(problem, config, operands, gpu).steps
        assert bool(steps) == (0 not in operands["d"].shape)
        assert all(" at 0x" not in step.recipe.key for step in steps)


@pytest.mark.parametrize("problem", [p for p in PROBLEMS if p.flops], ids=str)
def test_packed_operands_are_those_that_the_tuner_times(problem):
    def layout(shape, strides):
        return shape, [step for size, step in zip(shape, strides, strict=True) if size > 1]

    timed = {
        name: layout(x.shape, [step // x.itemsize for step in x.strides])
        for name, x in host_operands(problem).items()
    }
    packed = problem.operands()
    assert {name: layout(x.shape, x.strides) for name, x in packed.items()} == timed


@pytest.mark.parametrize("problem", [Matmul(16, 512, 4096, **FLOATS), Dot(4, 1 << 16)], ids=str)
@pytest.mark.parametrize("count", [1, 5])
def test_a_requested_split_is_honoured(problem, count):
    configs = families.candidates(problem, H100, split_k=count)
    assert {config.as_dict().get("split_k", 1) for config in configs} == {count}


@pytest.mark.parametrize(
    ("problem", "config", "cause"),
    [
        (Matmul(8, 8, 8), Config("retired"), "no kernel family 'retired'"),
        (Matmul(8, 8, 8), Config.of("plain", colour=3), "no parameter `colour`"),
        (Matmul(8, 8, 8), Config.of("plain", rows="64"), "cannot take rows='64'"),
        (Matmul(8, 8, 8), Config.of("plain", rows=0), "does not divide"),
        (Matmul(8, 8, 8), Config.of("plain", depth=256, stages=8), "more shared memory"),
        (Matmul(8, 8, 8), Config("fma"), "only float32"),
        (Matmul(8, 8, 8), Config("dot"), "matmul has no kernel family"),
        (Matmul(8, 8, 8, **FLOATS), Config("mma"), "no float32"),
        (Dot(8, 8), Config.of("dot", lanes=3), "cannot take lanes=3"),
        (Dot(8, 8), Config.of("dot", lanes=512), "do not fit"),
        (Conv2d(1, (4, 4), 4, 4, (1, 1)), Config("depthwise"), "one input channel"),
    ],
)
def test_a_stale_or_edited_configuration_is_refused_with_its_cause(problem, config, cause):
    with pytest.raises(wl.Error, match=cause):
        families.estimate(problem, config, H100)


@pytest.mark.parametrize("count", [9, 12, 16, 35])
@pytest.mark.parametrize("types", [{}, FLOATS])
def test_tensor_cores_offer_splits_larger_than_a_cluster(count, types):
    configs = families.candidates(Matmul(128, 128, 8192, **types), H100, split_k=count)
    assert {c.as_dict()["split_k"] for c in configs if c.family == "wgmma"} == {count}


@pytest.mark.parametrize(
    "fields", [{"bias": True}, {"fast_accumulate": True, "activation": "gelu"}, {"residual": True}]
)
def test_the_first_choice_for_a_large_fp8_output_does_not_spill(fields):
    problem = Matmul(8192, 4096, 4096, a=e4m3, b=e4m3, out=e4m3, **fields)
    config = families.candidates(problem, H100)[0]
    (step,) = families.plan(problem, config, problem.operands(), H100).steps
    assert config.family == "wgmma" and not load(step.recipe, H100).resources.spill_bytes


@pytest.mark.parametrize("tile", [{"tile_m": 256}, {"tile_m": 128, "pingpong": True}], ids=str)
def test_a_large_tile_does_not_spill_when_tma_cannot_bring_c(tile):
    problem = Matmul(4096, 4096, 4096, residual=True)
    operands = problem.operands()
    operands["c"] = dataclasses.replace(operands["c"], dtype=f32)
    config = Config.of("wgmma", tile_n=192, stages=3, **tile)
    (step,) = families.plan(problem, config, operands, H100).steps
    assert not load(step.recipe, H100).resources.spill_bytes


def test_a_variant_that_cannot_be_built_is_not_offered():
    def has_one_consumer(tile_n):
        config = Config.of("wgmma", tile_m=128, tile_n=tile_n, stages=4)
        variants = families.variants(Matmul(4096, 4096, 4096), config, H100)
        return any(variant.as_dict().get("consumers") == 1 for variant in variants)

    assert has_one_consumer(128) and not has_one_consumer(256)
