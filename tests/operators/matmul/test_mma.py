from dataclasses import replace

import pytest
from plans import check, everywhere, spread

from warploom.calls.programs import load
from warploom.ir.dtypes import e4m3, e5m2, f16, f32
from warploom.library import GPUS, H100, Config, families
from warploom.operators.conv.problem import Conv2d
from warploom.operators.matmul.problem import Matmul

A100, L40S = GPUS["A100"], GPUS["L40S"]
SQUARE = Config.of("mma", rows=64, columns=64)
SMALL = Config.of("mma", rows=32, columns=32, warp_rows=16, warp_columns=16, stages=2)
SPLIT = Config.of("mma", **SMALL.as_dict(), split_k=3)
FP8 = {"a": e4m3, "b": e5m2}


@everywhere
@pytest.mark.parametrize("trans_a", [False, True])
@pytest.mark.parametrize("trans_b", [False, True])
def test_all_four_layouts_need_no_repacking(trans_a, trans_b, place):
    problem = Matmul(70, 50, 200, trans_a=trans_a, trans_b=trans_b, bias=True, unaligned="")
    assert len(families.plan(problem, SQUARE, problem.operands(), A100).steps) == 1
    check(problem, SQUARE, place, A100)


@everywhere
@pytest.mark.parametrize(
    ("problem", "config"),
    [
        (Matmul(33, 17, 65, batch=2, a=f16, b=f16, out=f32, residual=True), SMALL),
        (Matmul(20, 80, 64, trans_b=False, activation="swiglu", bias=True), SQUARE),
        (Matmul(20, 72, 64, trans_b=False, activation="swiglu"), SQUARE),
        (Matmul(9, 8, 0, bias=True), SMALL),
        (Matmul(16, 32, 48, scale_a="row", scale_b="tensor", trans_b=False, **FP8), SMALL),
        (Matmul(20, 130, 272, scale_a="block", scale_b="block", **FP8), SMALL),
        (Matmul(20, 260, 272, scale_a="block", scale_b="block", activation="swiglu", **FP8), SMALL),
        (Matmul(20, 8, 400, scale_a="block", scale_b="block", **FP8), SPLIT),
        (Matmul(20, 34, 200, activation="swiglu", bias=True), SPLIT),
        (Conv2d(2, (4, 4), 16, 12, (3, 3), groups=2, bias=True, channels_last=False), SPLIT),
        (Matmul(16, 16, 160, fast_accumulate=True, **FP8), SMALL),
        (Matmul(16, 16, 200), SPLIT),
        (Conv2d(2, (5, 6), 16, 24, (3, 3), (2, 1), (1, 1), bias=True, activation="relu"), SMALL),
        (Conv2d(1, (9, 9), 3, 8, (5, 5), (2, 2), (2, 2), channels_last=False), SMALL),
        (Conv2d(1, (4, 4), 8, 12, (3, 3), padding=(2, 2), dilation=(2, 2), groups=2), SMALL),
    ],
    ids=str,
)
def test_products_and_convolutions_are_right(problem, config, place):
    check(problem, config, place, L40S)


@everywhere
def test_a_broadcast_operand_is_repacked_once(place):
    def shared(b):
        return replace(spread(b), strides=(0, *spread(b).strides[1:]))

    problem = Matmul(8, 16, 24, batch=3, unaligned="b")
    operands = problem.operands()
    plan = families.plan(problem, SMALL, operands | {"b": shared(operands["b"])}, A100)
    assert plan.scratch_bytes == {"b copy": 16 * 24 * 2}
    check(problem, SMALL, place, A100, b=shared)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "problem", [Matmul(300, 280, 520, trans_b=False), Conv2d(2, (14, 14), 64, 72, (3, 3))], ids=str
)
def test_every_shape_is_right(problem):
    for config in families.candidates(problem, A100, split_k=1):
        if config.family == "mma":
            check(problem, config, "gpu")


@pytest.mark.parametrize(
    ("problem", "gpu"),
    [
        (Matmul(4096, 4096, 4096), A100),
        (Conv2d(64, (28, 28), 128, 128, (3, 3)), A100),
        (Matmul(2048, 2048, 2048, **FP8), L40S),
        (Conv2d(32, (28, 28), 256, 256, (3, 3), groups=32), H100),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_cards_without_wgmma_and_small_groups_still_get_tensor_cores(problem, gpu):
    best = families.candidates(problem, gpu)[0]
    (step,) = families.plan(problem, best, problem.operands(), gpu).steps
    assert "mma.sync" in load(step.recipe, gpu).ptx
