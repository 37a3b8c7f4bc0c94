import pytest
from plans import check, everywhere, spread

from warploom.ir.dtypes import e4m3, f16, f32
from warploom.library import H100, Config, families
from warploom.operators.conv.problem import Conv2d


def depthwise(channels, *geometry, multiplier=1, **rest):
    return Conv2d(2, (6, 7), channels, channels * multiplier, *geometry, groups=channels, **rest)


@everywhere
@pytest.mark.parametrize(
    ("problem", "strip", "channels"),
    [
        (depthwise(16, (3, 3), (1, 1), (1, 1), bias=True, activation="relu"), 4, 8),
        (depthwise(8, (3, 2), (2, 3), (2, 1), (1, 2), dtype=f16, out=f32, residual=True), 2, 8),
        (depthwise(4, (7, 7), (1, 1), (3, 3), dtype=f32, out=f32), 7, 4),
        (depthwise(8, (2, 2), dtype=e4m3, extra_padding=(1, 1)), 2, 4),
        (depthwise(3, (3, 3), multiplier=2, bias=True), 4, 4),
        (depthwise(3, (3, 2), (2, 1), (1, 0), channels_last=False, residual=True), 2, 1),
    ],
    ids=str,
)
def test_any_geometry_and_layout_is_right(problem, strip, channels, place):
    check(problem, Config.of("depthwise", strip=strip, channels=channels), place)


@everywhere
@pytest.mark.parametrize("name", ["x", "w", "d"])
def test_an_operand_with_gaps_is_followed(name, place):
    check(depthwise(8, (2, 2)), Config.of("depthwise", strip=2), place, **{name: spread})


@pytest.mark.parametrize("channels_last", [True, False])
def test_it_is_the_choice_for_depthwise_layers(channels_last):
    problem = Conv2d(32, (56, 56), 96, 96, (3, 3), groups=96, channels_last=channels_last)
    assert families.candidates(problem, H100)[0].family == "depthwise"
