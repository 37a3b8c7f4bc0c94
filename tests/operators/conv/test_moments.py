"""A convolution that also gives the means and variances that a batch norm needs."""

import numpy as np
import pytest
from plans import check, everywhere, filled

import warploom as wl
from warploom.library import H100, Config, families
from warploom.operators.conv.moments.problem import ConvMoments

F16 = {"dtype": wl.f16, "out": wl.f16}


def wgmma(tile_m, tile_n, **parameters):
    return Config.of("wgmma", tile_m=tile_m, tile_n=tile_n, stages=3, **parameters)


CASES = {
    "pixels down": (ConvMoments(3, (9, 8), 16, 72, (3, 3), padding=(1, 1)), wgmma(128, 128)),
    "pixels across": (
        ConvMoments(3, (9, 7), 32, 136, (1, 1), bias=True, **F16),
        wgmma(128, 88, swap=True, pingpong=True),
    ),
    "tiles past the edge": (
        ConvMoments(1, (9, 9), 16, 8, (2, 2), stride=(2, 1), bias=True),
        wgmma(64, 64, cluster_m=2),
    ),
    "wide pixels": (
        ConvMoments(2, (12, 12), 3, 64, (7, 7), (2, 2), (3, 3)),
        wgmma(64, 8, swap=True),
    ),
}


@everywhere
@pytest.mark.parametrize(("problem", "config"), CASES.values(), ids=CASES)
def test_a_configuration_computes_the_moments(place, problem, config):
    check(problem, config, place)


@everywhere
@pytest.mark.parametrize("config", [wgmma(128, 64), wgmma(64, 256, swap=True)], ids=str)
def test_a_mean_far_from_zero_leaves_the_variance_exact(place, config):
    problem = ConvMoments(5, (11, 10), 16, 16, (1, 1), bias=True)
    operands = problem.operands()
    plan = families.plan(problem, config, operands, H100)
    memory = filled(problem, operands, plan)
    memory[operands["bias"]][...] = np.linspace(-200, 200, 16)
    memory[operands["w"]][0] = 0  # a constant channel

    memory.run(plan.steps, place)

    stored = memory[operands["d"]].astype(np.float64).reshape(-1, 16)
    np.testing.assert_allclose(memory[operands["mean"]], stored.mean(0), rtol=1e-6)
    np.testing.assert_allclose(memory[operands["variance"]], stored.var(0), rtol=5e-3)
