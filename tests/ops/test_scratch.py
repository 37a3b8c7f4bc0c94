"""Copies that bring a convolution to wgmma's form stay within reach of its operands' size."""

import pytest

import warploom as wl
from warploom import kernels
from warploom.problems import H100, Config, Conv2d
from warploom.problems.values import MAX_SIZE

WGMMA = Config("wgmma")


def conv(channels=64, size=(8, 8), taps=(3, 3), **geometry):
    return Conv2d(1, size, channels, 64, taps, **geometry)


@pytest.mark.parametrize(
    ("problem", "reason"),
    [
        (conv(padding=(MAX_SIZE, 0), stride=(MAX_SIZE, 1)), "long"),
        (conv(padding=(2**30, 0), dilation=(2**30, 1)), "long"),
        (conv(channels=3, padding=(0, 2**29), stride=(1, 2**29)), "bytes"),
        (conv(padding=(10_000, 10_000), stride=(10_000, 10_000)), "bytes"),
        (conv(size=(600, 600), taps=(300, 3)), "bytes"),
    ],
)
def test_a_convolution_that_would_need_vast_copies_goes_to_a_kernel_without_them(problem, reason):
    operands = kernels.packed_operands(problem)

    plans = [kernels.plan(problem, c, operands, H100) for c in kernels.candidates(problem, H100)]

    assert plans and max(sum(plan.scratch_bytes.values()) for plan in plans) < 2**30
    with pytest.raises(wl.Error, match=f"for TMA would .* {reason}"):
        kernels.estimate(problem, WGMMA, H100)


@pytest.mark.parametrize(
    "problem",
    [
        conv(padding=(200, 200), stride=(100, 100)),
        conv(size=(2048, 2048), padding=(130, 130), dilation=(130, 130)),
    ],
)
def test_copies_that_are_small_or_in_proportion_are_made(problem):
    assert kernels.estimate(problem, WGMMA, H100) > 0
