"""Each feature of the grouped kernels, on ragged groups, with every check of the simulator on."""

from dataclasses import replace

import numpy as np
import pytest
from plans import check, everywhere, filled, flipped, spread

import warploom as wl
from warploom.calls.programs import load
from warploom.library import GPUS, H100, Config, families
from warploom.library.reference import reference
from warploom.operators.moe.kernels import layer as layers
from warploom.operators.moe.problem import GroupedGradient, GroupedMatmul, Moe, MoeGradient

FP8 = {"dtype": wl.e4m3, "b_dtype": wl.e5m2}
ROWS = {"scale_a": "row", "scale_b": "row"}
BLOCKS = {"scale_a": "block", "scale_b": "block"}
GATED = {"activation": "swiglu", "bias": True}
PLAIN = Config.of("plain")
EDGES = np.cumsum([0, 1, 127, 129, 0])  # with 6 rows after them that no group has


def wgmma(tile_m, tile_n, **parameters):
    return Config.of("wgmma", tile_m=tile_m, tile_n=tile_n, **parameters)


def join_configs(up, down):
    return layers.join_configs(up=up, down=down)


def backward(tokens=21, hidden=40, inner=24, **fields):
    """The problem, and a configuration for tensor cores."""
    problem = MoeGradient(tokens, 3, 2, hidden, inner, **fields)
    configs = {"dx": NARROW, "dgate_up": wgmma(64, 64), "ddown": wgmma(64, 64)}
    wanted = {name: config for name, config in configs.items() if getattr(problem, name)}
    return problem, layers.join_configs(up=NARROW, dhidden=NARROW, **wanted)


def product(n=80, k=80, **fields):
    return GroupedMatmul(5, 263, n, k, **fields)


def layer(tokens=21, hidden=136, inner=72, **fields):
    return Moe(tokens, 3, 2, hidden, inner, **fields)


def check_with(problem, config, place, changes=None, **values):
    """As `check`. Each keyword is an input, or a function that changes the random one."""
    operands = problem.operands()
    operands |= {name: change(operands[name]) for name, change in (changes or {}).items()}
    plan = families.plan(problem, config, operands, H100)
    memory = filled(problem, operands, plan)
    arrays = {name: memory[array] for name, array in operands.items()}
    for name, value in values.items():
        arrays[name][...] = value(arrays[name]) if callable(value) else value

    verdict = reference(problem, arrays).check(lambda: memory.run(plan.steps, place), arrays)

    assert verdict.fault is None
    for name in operands.keys() & problem.outputs:
        memory.assert_only_written(operands[name])
    return arrays[problem.outputs[-1]]


NARROW = wgmma(128, 16, consumers=1)
PRODUCTS = {
    "decode": (product(bias=True), wgmma(64, 32, consumers=1, tile_k=128, per_sm=2)),
    "narrowing": (product(), wgmma(128, 96, cluster_n=2)),
    "ping-pong": (product(bias=True, activation="gelu"), wgmma(64, 64, pingpong=True, cluster_m=2)),
    "narrow chunks": (product(k=16), wgmma(256, 176)),
    "gated": (product(**GATED), wgmma(256, 72)),
    "transposed": (product(trans_b=False, dtype=wl.f16, **GATED), wgmma(128, 64, consumers=1)),
    "not swapped": (product(**GATED), wgmma(128, 64, swap=False, cluster_m=2)),
    "unaligned": (product(37, 45), wgmma(64, 64, consumers=1)),
    "float32 out": (product(out_dtype=wl.f32), wgmma(128, 64)),
    "FP8 rows": (product(k=144, **FP8, **ROWS), wgmma(128, 64)),
    "FP8 fast": (product(fast_accumulate=True, out_dtype=wl.e4m3, **FP8), wgmma(128, 64)),
    "FP8 blocks": (product(144, 144, **FP8, **BLOCKS), wgmma(128, 128, swap=False)),
    "FP8 blocks, gated": (product(192, 144, **FP8, **BLOCKS, **GATED), wgmma(128, 64, swap=False)),
    "plain": (product(38, 21, dtype=wl.f32, **GATED, **ROWS), PLAIN),
    "plain blocks": (product(130, 130, **FP8, **BLOCKS), Config.of("plain", rows=16)),
    "no depth": (product(8, 0, bias=True), PLAIN),
}
GRADIENTS = {
    "shared": (GroupedGradient(5, 263, 72, 136), wgmma(64, 64, cluster_m=2)),
    "two consumers": (GroupedGradient(5, 263, 136, 72, wl.f16), wgmma(128, 192, tile_k=32)),
    "unaligned": (GroupedGradient(5, 263, 13, 21), wgmma(64, 64)),
    "plain": (GroupedGradient(5, 263, 13, 70, wl.f32), PLAIN),
}
LAYERS = {
    "decode": (layer(3), join_configs(wgmma(128, 16, consumers=1, tile_k=128), NARROW)),
    "prefill": (layer(90), join_configs(wgmma(256, 64, cluster_n=2), wgmma(64, 72, pingpong=True))),
    "shared gather": (
        layer(50),
        join_configs(wgmma(256, 32, tile_k=128, stages=3, cluster_m=2), NARROW),
    ),
    "two laps": (layer(40, 456), join_configs(wgmma(128, 16, pingpong=True, stages=5), NARROW)),
    "three stages": (layer(40, 264), join_configs(wgmma(128, 8, pingpong=True, stages=3), NARROW)),
    "no gate": (layer(activation="gelu"), join_configs(NARROW, wgmma(128, 64, swap=False))),
    "transposed": (layer(trans_gate_up=True, trans_down=True), join_configs(NARROW, NARROW)),
    "unaligned": (layer(hidden=37, inner=21, dtype=wl.f16), join_configs(NARROW, NARROW)),
    "many choices": (Moe(5, 3, 11, 24, 16), join_configs(NARROW, NARROW)),
    "plain": (layer(hidden=37, inner=21, dtype=wl.f32), PLAIN),
}
FROZEN = {"dgate_up": False, "ddown": False}
BACKWARDS = {
    "all": (*backward(), 10),
    "long rows": (*backward(3, 1032, 264), 10),
    "frozen experts": (*backward(activation="relu", **FROZEN), 6),
    "only the routing": (*backward(activation="silu", dx=False, **FROZEN), 4),
    "no down": (*backward(activation="gelu_tanh", ddown=False), 8),
    "no gate_up": (*backward(activation="gelu", dx=False, dgate_up=False), 6),
    "transposed": (*backward(trans_gate_up=True, trans_down=True), 10),
    "unaligned": (*backward(hidden=37, inner=21, dtype=wl.f16), 12),
    "plain": (backward(inner=22, dtype=wl.f32)[0], PLAIN, 10),
}
BOTH_PRODUCTS = pytest.mark.parametrize("config", [wgmma(64, 64, consumers=1), PLAIN], ids=str)
BOTH_GRADIENTS = pytest.mark.parametrize("config", [wgmma(64, 64), PLAIN], ids=str)
BOTH_LAYERS = pytest.mark.parametrize("config", [join_configs(NARROW, NARROW), PLAIN], ids=str)


@everywhere
@pytest.mark.parametrize("name", PRODUCTS)
def test_groups_of_1_127_and_129_rows_lie_side_by_side(name, place):
    found = check_with(*PRODUCTS[name], place, offsets=EDGES)
    assert not found[EDGES[-1] :].astype(np.float32).any()


@everywhere
@pytest.mark.parametrize("name", GRADIENTS)
def test_a_gradient_sums_its_own_rows_and_an_idle_groups_is_zeros(name, place):
    found = check_with(*GRADIENTS[name], place, offsets=EDGES)
    assert not found[[0, 4]].astype(np.float32).any()


@everywhere
@pytest.mark.parametrize("name", LAYERS)
def test_each_layer_takes_four_launches_and_its_copies(name, place):
    problem, config = LAYERS[name]
    check(problem, config, place)
    steps = families.plan(problem, config, problem.operands(), H100).steps
    assert len(steps) == 4 + (name == "unaligned")


@everywhere
@pytest.mark.parametrize("name", BACKWARDS)
def test_the_backward_pass_launches_only_what_its_gradients_need(name, place):
    problem, config, launches = BACKWARDS[name]
    check(problem, config, place)
    assert len(families.plan(problem, config, problem.operands(), H100).steps) == launches


@everywhere
@BOTH_GRADIENTS
def test_a_nan_in_rows_of_no_group_reaches_no_gradient(config, place):
    def spoilt(rows):
        return np.where(np.arange(40)[:, None] < 30, rows, np.nan)

    check_with(GroupedGradient(2, 40, 16, 16), config, place, offsets=[7, 30], a=spoilt, b=spoilt)


@everywhere
@BOTH_GRADIENTS
def test_an_infinity_in_one_group_reaches_no_other_gradient(config, place):
    problem = GroupedGradient(2, 40, 16, 16)
    operands = problem.operands()
    plan = families.plan(problem, config, operands, H100)
    memory = filled(problem, operands, plan)
    memory[operands["offsets"]][...] = 7, 40
    for name in "ab":
        memory[operands[name]][:7], memory[operands[name]][7:] = np.inf, 1

    memory.run(plan.steps, place)

    assert (memory[operands["d"]][1] == 33).all()


BAD_OFFSETS = [[-5, 20, 10, 2**40], [2**31, 3, -(2**63), 0], [0, 0, 0, 0], [0, 0, 0, 40]]


def wide(array):
    return replace(array, dtype=wl.i64)


@everywhere
@BOTH_PRODUCTS
@pytest.mark.parametrize("offsets", BAD_OFFSETS, ids=str)
def test_any_offsets_are_clamped_to_rise_within_the_rows(offsets, config, place):
    check_with(GroupedMatmul(4, 40, 16, 16), config, place, {"offsets": wide}, offsets=offsets)


@everywhere
@BOTH_GRADIENTS
@pytest.mark.parametrize("offsets", BAD_OFFSETS[:3], ids=str)
def test_a_gradient_clamps_its_offsets_too(offsets, config, place):
    check_with(GroupedGradient(4, 40, 16, 16), config, place, {"offsets": wide}, offsets=offsets)


@everywhere
def test_offsets_are_scanned_past_the_first_256_groups(place):
    offsets = np.repeat([0, 3, 4, 9, 30], [100, 155, 2, 300, 43])
    config = wgmma(64, 16, consumers=1)
    check_with(GroupedMatmul(600, 30, 8, 16), config, place, offsets=offsets)


@everywhere
@BOTH_LAYERS
@pytest.mark.parametrize(
    "experts",
    [[1, 1], [0, 1], [2, -1], [-1, -1], [3, 1], [-(2**40), 2**32 + 1]],
    ids=["one twice", "last idle", "first idle", "all idle", "too large", "far out"],
)
def test_crowded_idle_and_unknown_experts(experts, config, place):
    def spoilt(weights):  # a choice that adds nothing may have any weight
        return np.where(np.isin(experts, range(3)), weights, np.nan)

    check_with(layer(19, 24, 16), config, place, experts=experts, weights=spoilt)


@everywhere
@pytest.mark.parametrize("experts", [[1, 1], [-1, -1], [3, 1], [-(2**40), 2**32 + 1]], ids=str)
def test_a_choice_of_no_expert_has_a_gradient_of_zero(experts, place):
    known = np.isin(experts, range(3))

    def spoilt(weights):
        return np.where(known, weights, np.nan)

    dweights = check_with(*backward(9), place, experts=experts, weights=spoilt)

    assert ((dweights != 0) == known).all()


@everywhere
def test_the_sort_is_right_over_many_warps(place):
    check(Moe(350, 2, 3, 8, 8), PLAIN, place)


@everywhere
@pytest.mark.parametrize("change", [spread, flipped])
@pytest.mark.parametrize(
    ("problem", "config"),
    [
        (GroupedMatmul(3, 30, 24, 24, **ROWS, **GATED), NARROW),
        (GroupedGradient(3, 30, 24, 24), wgmma(64, 64)),
        (layer(9, 24, 16), join_configs(NARROW, NARROW)),
        backward(9),
        backward(9, **FROZEN),
    ],
    ids=["product", "gradient", "layer", "backward", "frozen"],
)
def test_every_operand_may_have_any_strides(problem, config, change, place):
    check(problem, config, place, **dict.fromkeys(problem.operands(), change))


@everywhere
def test_groups_may_share_one_expanded_weight(place):
    def shared(b):
        return replace(b, strides=(0, *b.strides[1:]))

    check(GroupedMatmul(3, 30, 24, 24), NARROW, place, b=shared)


@pytest.mark.parametrize("problem", [layer(), backward()[0]], ids=["forward", "backward"])
def test_a_card_without_wgmma_gets_the_plain_kernels(problem):
    gpu = GPUS["A100"]
    config = families.candidates(problem, gpu)[0]
    for step in families.plan(problem, config, problem.operands(), gpu).steps:
        assert ".target sm_80" in load(step.recipe, gpu).ptx
