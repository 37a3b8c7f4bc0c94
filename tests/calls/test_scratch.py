"""Copies that bring a convolution to wgmma's form stay within reach of its operands' size."""

import pytest

import warploom as wl
from warploom.library import H100, Config, families
from warploom.library.problem import MAX_SIZE
from warploom.operators.conv.problem import Conv2d

WGMMA = Config("wgmma")


def conv(channels=64, size=(8, 8), taps=(3, 3), **geometry):
    return Conv2d(1, size, channels, 64, taps, **geometry)


@pytest.mark.parametrize(
    "problem",
    [
        conv(padding=(2**29, 0), dilation=(2**29, 1)),
        conv(channels=3, padding=(0, 2**29), stride=(1, 2**29)),
        conv(padding=(10_000, 10_000), stride=(10_000, 10_000)),
        conv(size=(600, 600), taps=(300, 3)),
    ],
)
def test_a_convolution_that_would_need_vast_copies_goes_to_a_kernel_without_them(problem):
    operands = problem.operands()

    plans = [families.plan(problem, c, operands, H100) for c in families.candidates(problem, H100)]

    assert plans and max(sum(plan.scratch_bytes.values()) for plan in plans) < 2**30
    with pytest.raises(wl.Error, match="for TMA would take"):
        families.estimate(problem, WGMMA, H100)


@pytest.mark.parametrize(
    "problem",
    [
        conv(padding=(200, 200), stride=(100, 100)),
        conv(size=(2048, 2048), padding=(130, 130), dilation=(130, 130)),
    ],
)
def test_copies_that_are_small_or_in_proportion_are_made(problem):
    assert families.estimate(problem, WGMMA, H100) > 0


def test_a_filter_too_long_to_gather_is_not_served():
    with pytest.raises(wl.Error, match=f"long, and the limit is {MAX_SIZE}"):
        families.estimate(conv(2**16, size=(300, 300), taps=(300, 300)), WGMMA, H100)


@pytest.mark.parametrize(
    ("geometry", "name"),
    [
        ({"padding": (2**30, 0), "stride": (2**30, 1)}, "padded_height"),
        ({"extra_padding": (0, MAX_SIZE), "stride": (1, 2**30)}, "padded_width"),
        ({"stride": (1, 2**33)}, "stride"),
        ({"taps": (1, 1), "dilation": (2**33, 1)}, "dilation"),
    ],
)
def test_geometry_past_32_bits_is_refused_at_once(geometry, name):
    with pytest.raises(wl.Error, match=f"^{name}=.* outside the supported range"):
        conv(**geometry)
