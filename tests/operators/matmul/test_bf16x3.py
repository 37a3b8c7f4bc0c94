import numpy as np
import pytest
from plans import Memory, everywhere, spread

from warploom.ir.dtypes import bf16, f32, i32
from warploom.library import H100, Strided
from warploom.operators.matmul.kernels import bf16x3

LARGEST = np.finfo(np.float32).max


def cut(values, place, change=lambda array: array, blocks=None):
    """The pieces in float64, and the flags."""
    batch, rows, columns = values.shape
    src = change(Strided.packed("src", f32, *values.shape))
    dst = Strided.packed("dst", bf16, 3, batch, rows, columns + -columns % 8)
    flags = Strided.packed("flags", i32, blocks or bf16x3.flag_count(dst, H100))
    memory = Memory([src, dst, flags])
    memory[src][...] = values
    memory.run([bf16x3.split(src, dst, flags, H100)], place)
    memory.assert_only_written(dst)
    return memory[dst].astype(np.float64), memory[flags]


@everywhere
@pytest.mark.parametrize(
    ("shape", "options"),
    [((2, 9, 500), {"blocks": 2}), ((1, 5, 13), {}), ((1, 3, 16), {"change": spread})],
)
def test_the_pieces_add_up_exactly_across_the_range(shape, options, place):
    random = np.random.default_rng(0)
    values = random.choice([-1, 1], shape) * np.exp2(random.uniform(-103, 127.9, shape))
    values = values.astype(np.float32)
    values[0, 0, :5] = 0, -0.0, LARGEST, -LARGEST, 2.0**-103 * (1 + 2.0**-23)

    three, flags = cut(values, place, **options)

    np.testing.assert_array_equal(three.sum(axis=0)[..., : shape[2]], values)
    assert (abs(three[three != 0]) >= 2.0**-126).all()
    assert not three[..., shape[2] :].any() and not flags.any()


@everywhere
@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan, 2.0**-104, -1e-45])
def test_a_value_that_pieces_cannot_carry_sets_a_flag(value, place):
    values = np.ones((1, 3, 100), np.float32)
    values[0, 2, 97] = value
    assert cut(values, place)[1].tolist() == [1]
