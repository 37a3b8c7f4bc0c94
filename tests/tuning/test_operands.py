import itertools

import numpy as np
import pytest

from warploom.operators.conv.problem import Conv2d
from warploom.operators.matmul.problem import Matmul
from warploom.tuning.operands import host_operands, rotating_operands

pytest.importorskip("torch")


def tma_can_follow(tensor):
    steps = [step * tensor.itemsize for step in tensor.stride() if step != 1]
    return all(value % 16 == 0 for value in (tensor.data_ptr(), *steps))


@pytest.mark.parametrize("unaligned", ["", "a", "bd", "abd"])
@pytest.mark.parametrize("sizes", [(16, 24, 32), (17, 25, 33)])
def test_every_set_is_aligned_as_the_problem_states(sizes, unaligned):
    problem = Matmul(*sizes, unaligned=unaligned)

    for operands in rotating_operands(problem, "cpu", cover_bytes=3 * problem.bytes_moved):
        assert "".join(name for name in "abd" if not tma_can_follow(operands[name])) == unaligned


@pytest.mark.parametrize(("trans_a", "trans_b"), list(itertools.product([False, True], repeat=2)))
def test_a_transposed_operand_keeps_its_logical_shape(trans_a, trans_b):
    operands = host_operands(Matmul(8, 16, 24, 2, trans_a=trans_a, trans_b=trans_b))
    a, b = operands["a"], operands["b"]

    assert (a.shape, b.shape) == ((2, 8, 24), (2, 24, 16))
    assert (a.strides[1] == 2, b.strides[1] == 2) == (trans_a, trans_b)


def test_an_nchw_image_has_its_width_innermost():
    x = host_operands(Conv2d(2, (5, 7), 3, 4, (1, 1), channels_last=False))["x"]

    assert x.shape == (2, 5, 7, 3)
    assert x.transpose(0, 3, 1, 2).flags.c_contiguous


def test_sets_cover_what_was_asked_without_overlap():
    problem = Matmul(16, 16, 16)

    sets = rotating_operands(problem, "cpu", cover_bytes=10 * problem.bytes_moved + 1)

    assert len(sets) == 11
    addresses = sorted(x.data_ptr() for operands in sets for x in operands.values())
    assert min(np.diff(addresses)) >= 16 * 16 * 2
    assert len(rotating_operands(problem, "cpu", cover_bytes=1 << 30, most_sets=5)) == 5


def test_the_seed_decides_the_data():
    first, again, other = (host_operands(Matmul(8, 8, 8), seed)["a"] for seed in (1, 1, 2))

    assert (first == again).all()
    assert (first != other).any()
