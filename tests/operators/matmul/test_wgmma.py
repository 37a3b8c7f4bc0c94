"""Each feature of the wgmma family, on ragged sizes, with every check of the simulator on."""

import functools
from dataclasses import replace

import pytest
from plans import check, everywhere, flipped, spread

import warploom as wl
from warploom import sim
from warploom.calls.programs import load
from warploom.library import H100, Config, families
from warploom.operators.conv.problem import Conv2d
from warploom.operators.matmul.kernels.wgmma import notes
from warploom.operators.matmul.problem import Matmul

FP8 = {"a": wl.e4m3, "b": wl.e5m2}
F32 = {"a": wl.f32, "b": wl.f32, "out": wl.f32}
FULL = {"bias": True, "residual": True, "activation": "gelu"}
ROW_SCALES = {"scale_a": "row", "scale_b": "row"}
BLOCK_SCALES = {"scale_a": "block", "scale_b": "block"}
DECODE = {"tile_m": 64, "tile_n": 16, "swap": True, "direct": True}


def wgmma(**parameters):
    return Config.of("wgmma", **parameters)


def product(m=200, n=272, k=208, **fields):
    return Matmul(m, n, k, **fields)


def conv(channels=64, filters=72, taps=3, **fields):
    fields = {"batch": 3, "size": (9, 11), "padding": (taps // 2,) * 2} | fields
    return Conv2d(in_channels=channels, out_channels=filters, filter=(taps, taps), **fields)


CASES = {
    "wide": (product(batch=2), wgmma(tile_n=256, cluster_m=2)),
    "staggered": (product(500, k=400, **FULL), wgmma(tile_n=192, cluster_m=2)),
    "three staggered": (product(400, k=330), wgmma(tile_m=192, tile_n=192)),
    "narrowed split": (product(k=520), wgmma(tile_m=192, tile_n=192, split_k=2)),
    "tall": (product(300), wgmma(tile_m=256, tile_n=96, cluster_m=2, cluster_n=2, stages=2)),
    "one stage": (product(), wgmma(tile_m=64, tile_n=40, stages=1)),
    "uneven shares": (product(**FULL), wgmma(tile_n=88, cluster_m=2, lead=2, prefetch=1)),
    "uneven split": (product(k=400), wgmma(tile_n=104, cluster_m=4, split_k=2)),
    "spare lines": (product(trans_b=False), wgmma(tile_n=88, cluster_m=2)),
    "whole rows": (product(**FULL), wgmma(tile_n=136, whole_rows=True, pingpong=True)),
    "realigned": (product(n=264, k=72, trans_b=False), wgmma(realign="ab", cluster_n=4)),
    "three consumers": (product(400, **FULL), wgmma(tile_m=192, tile_n=152, cluster_n=2)),
    "three consumers, split": (product(k=400), wgmma(tile_m=192, swap=True, split_k=2)),
    "transposed": (product(trans_a=True, trans_b=False), wgmma(cluster_m=2, cluster_n=2)),
    "deep steps": (
        product(k=520, out=wl.f32),
        wgmma(tile_m=64, tile_n=64, tile_k=128, per_sm=2, stages=2),
    ),
    "swapped": (product(**FULL), wgmma(tile_m=256, tile_n=80, swap=True, cluster_n=2)),
    "epilogue": (product(600, **FULL), wgmma(tile_n=256)),
    "float32 epilogue": (product(out=wl.f32, **FULL), wgmma()),
    "ping-pong": (product(700, 400, **FULL), wgmma(tile_m=64, pingpong=True, cluster_m=2)),
    "policies": (product(), wgmma(policy_a="evict_last", policy_d="evict_first")),
    "unaligned": (product(131, 133, 135, **FULL), wgmma()),
    "unaligned, swapped": (product(131, 133, 135), wgmma(swap=True, pingpong=True)),
    "decode": (product(5, k=640, bias=True), wgmma(split_k=3, **DECODE)),
    "cluster split": (product(k=520, **FULL), wgmma(split_k=4, cluster_m=2)),
    "swapped split": (product(k=520), wgmma(tile_n=96, split_k=2, swap=True)),
    "slices": (product(70, 90, 1100, batch=2, **FULL), wgmma(split_k=6, cluster_k=2)),
    "stream-K": (product(400, 656, 400, **FULL), wgmma(stream_k=True, cluster_m=2)),
    "stream-K of one tile": (product(100, 104, 1200), wgmma(stream_k=True)),
    "swiglu": (product(activation="swiglu", bias=True), wgmma(tile_n=256, cluster_m=2)),
    "swiglu, transposed": (product(activation="swiglu", trans_b=False), wgmma(split_k=2)),
    "swiglu, swapped": (
        product(activation="swiglu", bias=True),
        wgmma(tile_m=256, tile_n=32, swap=True),
    ),
    "FP8 fast": (product(fast_accumulate=True, scale_a="tensor", **FP8), wgmma(tile_n=256)),
    "FP8 rows": (product(k=400, **FP8, **ROW_SCALES), wgmma(tile_m=256, cluster_n=2)),
    "FP8 decode": (product(9, k=400, **FP8, **ROW_SCALES), wgmma(split_k=2, **DECODE)),
    "FP8 blocks": (product(k=400, bias=True, **FP8, **BLOCK_SCALES), wgmma(tile_m=256)),
    "FP8 blocks, gated": (
        product(k=400, activation="swiglu", **FP8, **BLOCK_SCALES),
        wgmma(tile_n=64),
    ),
    "FP8 out": (product(out=wl.e4m3, trans_b=False, **FP8), wgmma()),
    "FP8 out, two chunks": (product(out=wl.e5m2, bias=True), wgmma(tile_n=176)),
    "FP8 out, unaligned": (product(n=133, out=wl.e4m3), wgmma(tile_n=96)),
    "FP8 out, swapped": (product(out=wl.e4m3), wgmma(swap=True)),
    "float32": (product(k=100, trans_b=False, **F32, **FULL), wgmma(cluster_m=2)),
    "float32 split": (product(70, 90, 301, trans_a=True, **F32), wgmma(tile_m=64, split_k=2)),
    "conv": (conv(**FULL), wgmma(cluster_n=2)),
    "conv, swapped": (
        conv(72, stride=(2, 3), dilation=(2, 1)),
        wgmma(tile_n=40, swap=True, split_k=3, cluster_m=2),
    ),
    "conv, one tap": (conv(taps=1, **FULL), wgmma()),
    "conv, groups": (conv(48, groups=2, bias=True), wgmma(tile_n=40)),
    "conv, channels first": (conv(channels_last=False, **FULL), wgmma()),
    "conv, planes": (conv(taps=1, size=(12, 14), channels_last=False, **FULL), wgmma()),
    "conv, stem": (conv(3, 64, 7, size=(20, 23), stride=(2, 2)), wgmma(tile_m=64, swap=True)),
    "conv, long strides": (conv(16, size=(30, 31), stride=(9, 10), groups=2), wgmma()),
}


@everywhere
@pytest.mark.parametrize("name", CASES)
def test_each_feature_computes_its_problem(name, place):
    check(*CASES[name], place)


@everywhere
@pytest.mark.parametrize("change", [spread, flipped])
def test_operands_that_tma_cannot_follow_are_copied_or_reached_directly(change, place):
    changes = dict.fromkeys(("a", "b", "c", "d", "bias"), change)
    check(product(70, 88, 72, **FULL), wgmma(), place, **changes)


@everywhere
def test_a_column_major_output_is_stored_by_tma(place):
    def by_columns(array):
        return replace(array, strides=(array.strides[0], 1, array.shape[1]))

    check(product(**FULL), wgmma(), place, d=by_columns, c=by_columns)


@pytest.mark.parametrize("cluster_m", [1, 2])
def test_stream_k_ends_whichever_block_starts_first(cluster_m, monkeypatch):
    monkeypatch.setattr(sim, "simulate", functools.partial(sim.simulate, reverse=True))
    check(product(100, 104, 1200), wgmma(tile_m=64, stream_k=True, cluster_m=cluster_m), "sim")


def test_a_launch_that_differs_from_its_configuration_says_so():
    problem = product(residual=True)
    operands = problem.operands()
    strided = operands | {"c": spread(operands["c"])}

    assert notes(problem, wgmma(tile_m=256, tile_n=160, stages=3), H100) == []
    assert (
        "shrunk to 128" in notes(problem, wgmma(tile_m=256, tile_n=160, stages=3), H100, strided)[0]
    )
    assert "scheduled=True is ignored" in notes(problem, wgmma(scheduled=True), H100)[0]


@everywhere
def test_constant_weights_load_before_the_wait(place):
    check(product(5), wgmma(**DECODE), place, b=lambda weights: replace(weights, constant=True))


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ({"tile_m": 256, "tile_n": 256}, "registers"),
        ({"tile_n": 256, "stages": 5}, "shared memory"),
        ({"split_k": 5}, "cannot be split 5 ways"),
        ({"cluster_m": 4, "cluster_n": 4}, "at most 8 blocks"),
        ({"tile_n": 8, "cluster_m": 2}, "eights of lines"),
        ({"pingpong": True, "split_k": 2}, "do not mix"),
        ({"tile_n": 100}, "tile_n=100"),
    ],
)
def test_a_configuration_that_cannot_be_built_is_refused_with_the_cause(parameters, cause):
    with pytest.raises(wl.Error, match=cause):
        families.estimate(product(), wgmma(**parameters), H100)


def test_one_binary_serves_every_size_and_order_of_tiles():
    def keys(problem, **parameters):
        plan = families.plan(problem, wgmma(**parameters), problem.operands(), H100)
        return [step.recipe.key for step in plan.steps]

    assert keys(product()) == keys(product(4096, 512, 64, batch=3), group=2, prefetch=0)


@pytest.mark.parametrize("name", ["wide", "FP8 rows", "conv"])
def test_the_kernel_assembles_without_spills_within_the_planned_shared_memory(name):
    problem, config = CASES[name]
    (step,) = families.plan(problem, config, problem.operands(), H100).steps

    kernel = load(step.recipe, H100)

    assert "wgmma.mma_async" in kernel.ptx
    assert 0 <= step.recipe.arguments[0].spec.shared_bytes - kernel.launch.shared_bytes < 2048


@pytest.mark.parametrize("name", ["wide", "decode"])
def test_producers_wait_at_the_cluster_barrier_where_they_arrived(name):
    problem, config = CASES[name]
    (step,) = families.plan(problem, config, problem.operands(), H100).steps

    _, *roles = str(step.recipe.build(*step.recipe.arguments)).split("isa.role(")

    assert [role.count("isa.cluster_wait()") for role in roles] == [1, 1]
