"""Each way to compute a convolution's gradients, against the float64 reference."""

import random
from dataclasses import replace

import pytest
from plans import check, everywhere

import warploom as wl
from benchmarks.correctness.conv_gradients import random_problem
from warploom.library import GPUS, H100, Config, families
from warploom.operators.conv.gradient.problem import InputGradient, WeightGradient

F32 = {"dtype": wl.f32, "out": wl.f32}


def wgmma(tile_m=64, tile_n=64, **parameters):
    return Config.of("wgmma", tile_m=tile_m, tile_n=tile_n, stages=3, **parameters)


def dgrad(*sizes, stride=1, padding=1, **options):
    return InputGradient(2, (9, 8), *sizes, (stride, stride), (padding, padding), **options)


def wgrad(*sizes, stride=1, padding=1, **options):
    return WeightGradient(2, (9, 8), *sizes, (stride, stride), (padding, padding), **options)


def even(*sizes, stride=(2, 2), padding=1, **options):
    return InputGradient(3, (12, 10), *sizes, stride, (padding, padding), **options)


CASES = {
    "one launch": (even(72, 80, (3, 3), bias=True), wgmma(one_launch=True, cluster_m=2)),
    "one launch, in turns": (
        even(64, 64, (4, 5), padding=2),
        wgmma(64, 40, swap=True, pingpong=True, one_launch=True),
    ),
    "one launch of three phases": (
        even(16, 24, (4, 2), stride=(3, 1), padding=0),
        wgmma(64, 16, pingpong=True, one_launch=True),
    ),
    "one launch, with no tap": (
        even(72, 136, (1, 1), padding=0, bias=True),
        wgmma(pingpong=True, one_launch=True),
    ),
    "flipped filters": (dgrad(72, 80, (3, 3)), wgmma(cluster_m=2)),
    "a matrix": (dgrad(64, 96, (1, 1), padding=0), wgmma()),
    "phases": (dgrad(72, 64, (3, 3), stride=2, bias=True), wgmma(128, 64)),
    "phases, swapped": (dgrad(72, 64, (3, 3), stride=2), wgmma(64, 24, swap=True)),
    "phases from registers": (dgrad(16, 64, (3, 3), stride=2), wgmma(64, 16, direct=True)),
    "phases with no tap": (dgrad(64, 64, (1, 1), stride=2, padding=0, bias=True), wgmma()),
    "groups": (dgrad(32, 64, (3, 3), stride=2, groups=2), wgmma(64, 16)),
    "merged": (dgrad(3, 32, (7, 7), stride=2, padding=3, bias=True), wgmma(64, 16, merge=True)),
    "channels first": (dgrad(24, 32, (3, 2), stride=3, channels_last=False), wgmma(64, 32)),
    "dilated": (dgrad(8, 8, (3, 3), stride=2, dilation=(2, 3), **F32), Config("plain")),
    "windows": (wgrad(64, 72, (3, 3)), wgmma(128, 192, split_k=2)),
    "windows, swapped": (wgrad(72, 24, (3, 2), stride=2), wgmma(128, 24, swap=True)),
    "windows, shared": (wgrad(64, 128, (2, 2)), wgmma(64, 128, cluster_m=2, cluster_n=2)),
    "windows of groups": (wgrad(32, 48, (3, 3), groups=2, dilation=(2, 1)), wgmma()),
    "narrow windows": (wgrad(24, 64, (3, 3)), wgmma(64, 96)),
    "stacked": (wgrad(64, 56, (3, 3)), wgmma(192, 192, split_k=2, stack=True)),
    "stacked, dilated": (
        WeightGradient(2, (9, 8), 24, 72, (2, 3), (1, 2), (1, 2), (3, 1)),
        wgmma(64, 128, swap=True, stack=True),
    ),
    "wide pixels": (wgrad(3, 64, (7, 7), stride=2, padding=3), wgmma(64, 128)),
    "pixels": (wgrad(72, 40, (1, 1), padding=0, channels_last=False), wgmma()),
    "exchanged": (wgrad(8, 12, (3, 3), stride=2, **F32), Config("plain")),
    "depthwise": (wgrad(12, 24, (3, 3), stride=2, groups=12), Config.of("direct", split_k=3)),
}


@everywhere
@pytest.mark.parametrize(("problem", "config"), CASES.values(), ids=CASES)
def test_a_configuration_computes_the_gradient(place, problem, config):
    check(problem, config, place)


@pytest.mark.parametrize("name", ["flipped filters", "phases", "windows"])
def test_channels_last_operands_are_not_copied(name):
    problem, config = CASES[name]
    assert not families.plan(problem, config, problem.operands(), H100).scratch_bytes


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("one launch")])
def test_phases_share_a_launch(name):
    problem, config = CASES[name]
    assert len(families.plan(problem, config, problem.operands(), H100).steps) == 1


@everywhere
def test_phases_take_a_launch_each_if_the_filters_taps_are_broadcast(place):
    problem, config = CASES["one launch of three phases"]
    check(problem, config, place, w=lambda w: replace(w, strides=(w.shape[3], 0, 0, 1)))


@pytest.mark.parametrize("seed", range(16))
def test_a_random_candidate_of_a_random_problem(seed):
    choices = random.Random(seed)
    problem, gpu = (
        random_problem(choices, most_size=9, most_channels=24),
        GPUS["A100"] if seed % 4 == 3 else H100,
    )
    configs = families.candidates(problem, gpu)
    family = choices.choice(sorted({config.family for config in configs}))
    check(problem, choices.choice([c for c in configs if c.family == family]), "sim", gpu)


def test_a_short_stream_k_launch_has_a_real_estimate():
    problem = InputGradient(64, (14, 14), 512, 512, (3, 3), stride=(2, 2), padding=(1, 1))
    estimates = [x for x in families.survey(problem, H100).values() if not isinstance(x, Exception)]
    assert min(estimates) > 0
