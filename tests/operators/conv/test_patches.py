"""The family that reads patches of the image, forward and for the input's gradient."""

import pytest
from plans import check, everywhere, spread

import warploom as wl
from warploom.library import H100, Config, families
from warploom.operators.conv.gradient.problem import InputGradient
from warploom.operators.conv.problem import Conv2d

F16 = {"dtype": wl.f16, "out": wl.f16}
CASES = {
    "ragged": (Conv2d(2, (13, 11), 72, 72, (3, 3), padding=(1, 1)), 10),
    "an epilogue": (Conv2d(1, (9, 17), 32, 24, (2, 4), bias=True, activation="relu", **F16), 3),
    "channels first": (Conv2d(1, (6, 6), 20, 8, (3, 1), padding=(4, 2), channels_last=False), 16),
    "one unaligned pixel": (Conv2d(1, (1, 1), 33, 24, (3, 3), padding=(1, 1)), 1),
    "a gradient": (InputGradient(2, (12, 9), 64, 80, (3, 3), padding=(1, 1), bias=True), 12),
    "phases": (InputGradient(1, (10, 11), 16, 32, (4, 4), (2, 2), (1, 1)), 5),
}


def patches(height):
    return Config.of("patches", height=height, stages=3)


@everywhere
@pytest.mark.parametrize(("problem", "height"), CASES.values(), ids=CASES)
def test_patches_give_the_reference(place, problem, height):
    check(problem, patches(height), place)


@everywhere
def test_operands_that_tma_cannot_follow_are_copied(place):
    check(Conv2d(1, (5, 9), 32, 16, (3, 3)), patches(2), place, x=spread, w=spread, d=spread)


def test_a_gradient_reads_its_filters_where_they_lie():
    problem, height = CASES["a gradient"]
    assert not families.plan(problem, patches(height), problem.operands(), H100).scratch_bytes
