"""A convolution with few channels, on cards that follow overlapping rows and cards that do not."""

import numpy as np
import pytest
import torch
from exact import assert_exact, integers
from plans import everywhere, filled

import warploom as wl
from warploom import calls
from warploom.calls import overlapping_rows
from warploom.library import H100, Config, Strided, families
from warploom.library.reference import reference
from warploom.operators.conv.gradient.problem import WeightGradient
from warploom.operators.conv.problem import Conv2d


@everywhere
@pytest.mark.parametrize("kind", [Conv2d, WeightGradient])
def test_rows_that_are_copied_apart_give_the_same_result(place, kind):
    problem = kind(2, (12, 12), 3, 64, (7, 7), (2, 2), (3, 3))
    operands, config = problem.operands(), Config.of("wgmma", tile_m=64, tile_n=64)
    usual = families.plan(problem, config, operands, H100)
    plan = overlapping_rows.copied_apart(usual, H100)
    memory = filled(problem, operands, plan)
    arrays = {name: memory[operand] for name, operand in operands.items()}

    verdict = reference(problem, arrays).check(lambda: memory.run(plan.steps, place), arrays)

    assert verdict.fault is None and len(plan.steps) == len(usual.steps) + 1
    (product,) = (step for step in plan.steps if hasattr(step.recipe.arguments[0], "spec"))
    assert not any(isinstance(x, Strided) and x.overlapping for x in product.arguments)


def test_the_probe_reads_what_its_view_means():
    image = overlapping_rows._IMAGE
    step = overlapping_rows.step(
        overlapping_rows._Probe(),
        image=overlapping_rows.Contiguous(image),
        seen=overlapping_rows._SEEN,
    )
    numbers, seen = np.arange(1024, dtype=np.float16), np.zeros((64, 32), np.float16)
    view = np.lib.stride_tricks.as_strided(numbers, image.shape, [2 * n for n in image.strides])
    wl.simulate(step.recipe.build(*step.recipe.arguments), view, seen)
    assert np.array_equal(seen, view.reshape(seen.shape))


@pytest.mark.gpu
def test_the_test_of_the_card_leaves_a_capture_valid():
    overlapping_rows.are_followed.cache_clear()
    calls.forget()
    x, weight = integers("cuda", 8, 3, 64, 64), integers("cuda", 64, 3, 7, 7)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = wl.conv2d(x, weight, stride=2, padding=3)
    graph.replay()
    assert overlapping_rows.are_followed.cache_info().misses == 1
    assert_exact(result, torch.conv2d(x.double(), weight.double(), stride=2, padding=3))
    assert overlapping_rows.are_followed(0), "this card takes the slower path"
