from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from plans import Memory, everywhere, flipped, spread

from warploom.calls.programs import load
from warploom.ir.dtypes import bf16, e4m3, f16, f32
from warploom.library import H100, Strided
from warploom.library.repack import Copy, repack, repack_all
from warploom.tile.indexing import Box, Divisor


def src(dtype, *shape):
    return Strided.packed("src", dtype, *shape)


def dst(dtype, *shape):
    return Strided.packed("dst", dtype, *shape)


def check(place, *copies):
    memory = Memory([array for copy in copies for array in (copy.src, copy.dst)])
    for copy in copies:
        values = np.random.default_rng(0).normal(0, 20, copy.src.shape)
        memory[copy.src][...] = values.astype(np.float32)

    memory.run(repack_all(copies, H100), place)

    for copy in copies:
        expected = np.zeros(copy.dst.shape, copy.dst.dtype.numpy)
        at = np.indices(copy.src.shape).reshape(len(copy.src.shape), -1).T
        moved = at + np.array(copy.offset or 0)
        kept = ((moved >= 0) & (moved < copy.dst.shape)).all(axis=1)
        expected[*moved[kept].T] = memory[copy.src][*at[kept].T].astype(np.float32)
        np.testing.assert_array_equal(memory[copy.dst].astype(float), expected.astype(float))
        memory.assert_only_written(copy.dst)


NHWC, NCHW = (0, 2, 3, 1), (0, 3, 1, 2)
COPIES = {
    "aligned": Copy(src(bf16, 5, 64), dst(bf16, 7, 72)),
    "odd rows padded": Copy(src(bf16, 9, 301), dst(bf16, 9, 304)),
    "odd rows unpadded": Copy(src(bf16, 9, 304), dst(bf16, 9, 301)),
    "odd rows of bytes": Copy(replace(src(e4m3, 17, 203), offset=5), dst(e4m3, 17, 208)),
    "odd on both sides": Copy(src(f32, 5, 99), replace(dst(f32, 5, 101), offset=3), (0, 1)),
    "base off its boundary": Copy(replace(src(f16, 3, 96), alignment_bytes=2), dst(f16, 3, 96)),
    "bytes transposed": Copy(src(e4m3, 144, 48).permuted(1, 0), dst(e4m3, 48, 144)),
    "odd bytes transposed": Copy(src(e4m3, 19, 131).permuted(1, 0), dst(e4m3, 131, 32)),
    "floats transposed": Copy(src(f32, 2, 36, 40).permuted(0, 2, 1), dst(f32, 2, 40, 36)),
    "NCHW to NHWC": Copy(src(bf16, 2, 72, 7, 7).permuted(*NHWC), dst(bf16, 2, 7, 7, 72)),
    "NCHW of 8-byte planes": Copy(src(f16, 2, 16, 6, 6).permuted(*NHWC), dst(f16, 2, 6, 6, 16)),
    "NHWC to NCHW": Copy(src(bf16, 2, 6, 6, 24).permuted(*NCHW), dst(bf16, 2, 24, 6, 6)),
    "NCHW padded": Copy(
        src(f16, 1, 16, 2, 24).permuted(*NHWC), dst(f16, 1, 4, 26, 16), (0, 1, 1, 0)
    ),
    "OIHW": Copy(src(bf16, 4, 16, 3, 3).permuted(*NHWC), dst(bf16, 4, 3, 3, 16)),
    "3 channels to 4": Copy(src(bf16, 2, 5, 6, 3), dst(bf16, 2, 11, 12, 4), (0, 3, 3, 0)),
    "3 planes to 8": Copy(src(bf16, 2, 3, 5, 6).permuted(*NHWC), dst(bf16, 2, 5, 6, 8)),
    "converted": Copy(src(f32, 4, 40), dst(bf16, 4, 40)),
    "gaps and reversal": Copy(flipped(src(f16, 6, 70)), spread(dst(f32, 6, 70))),
    "empty source": Copy(src(bf16, 3, 0), dst(bf16, 3, 8)),
    "one element": Copy(src(f32, 1, 1), dst(f32, 1, 1)),
}


@everywhere
@pytest.mark.parametrize("name", COPIES)
def test_a_copy_is_exact_and_zero_filled(name, place):
    check(place, COPIES[name])


@everywhere
def test_copies_of_different_kinds_share_one_launch(place):
    first, second = COPIES["odd rows padded"], COPIES["NCHW to NHWC"]
    second = Copy(replace(second.src, base="other"), replace(second.dst, base="result"))
    assert len(repack_all([first, second], H100)) == 1
    check(place, first, second)


@st.composite
def arrays(draw, base, dtype, shape):
    order = draw(st.permutations(range(len(shape))))
    stored = [shape[axis] + draw(st.sampled_from([0, 0, 1, 8])) for axis in order]
    array = Strided.packed(base, dtype, *stored).permuted(*np.argsort(order))
    return replace(array, shape=tuple(shape), offset=draw(st.sampled_from([0, 0, 1, 4])))


@settings(max_examples=25)
@given(st.data())
def test_any_copy_is_right(data):
    sizes = st.tuples(*[st.sampled_from(s) for s in ([1, 2], [1, 3, 16, 17], [1, 8, 32, 67])])
    shape, dtype = data.draw(sizes), data.draw(st.sampled_from([e4m3, bf16, f32]))
    larger = [size + data.draw(st.sampled_from([0, 0, 2, 5])) for size in shape]
    offset = tuple(
        data.draw(st.integers(0, n - size)) for n, size in zip(larger, shape, strict=True)
    )
    source, target = data.draw(arrays("src", dtype, shape)), data.draw(arrays("dst", dtype, larger))
    check("sim", Copy(source, target, offset))


@pytest.mark.parametrize("name", ["odd rows padded", "odd rows unpadded", "bytes transposed"])
def test_awkward_copies_move_sixteen_bytes_at_a_time(name):
    ptx = load(repack_all([COPIES[name]], H100)[0].recipe, H100).ptx
    assert "ld.global.v4.b32" in ptx and "st.global.v4.b32" in ptx


def test_new_sizes_need_no_new_kernel():
    one, other = (
        repack(src(bf16, m, k), dst(bf16, m, k + 7), H100) for m, k in [(9, 65), (70, 801)]
    )
    assert one.recipe == other.recipe


@given(st.integers(1, 2**31 - 1), st.integers(0, 2**31 - 1))
def test_reciprocals_divide_exactly(divisor, dividend):
    found = Divisor.of(divisor)
    top = (2**31 - 1) // divisor * divisor
    assert found.reciprocal.value < 2**32
    for n in (dividend, top, top - 1):
        assert n * found.reciprocal.value >> found.shift == n // divisor


def test_a_box_of_over_two_billion_points_is_numbered_in_64_bits(monkeypatch):
    assert Box.of((70000, 40000)).wide and not Box.of((70000, 30000)).wide
    monkeypatch.setattr("warploom.tile.indexing._MOST_NARROW_POINTS", 0)
    check("sim", COPIES["3 channels to 4"])
