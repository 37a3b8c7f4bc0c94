import itertools

import numpy as np
import pytest

from warploom import Error, ir
from warploom.ir import Layout
from warploom.ir.dtypes import e4m3, f16
from warploom.isa import fragments


def place(layout, *index):
    return layout.position(index, "thread"), layout.position(index, "register")


def test_fragments_are_as_the_ptx_manual_numbers_them():
    sums, a, b = fragments.accumulator_layout(24), fragments.a_layout(e4m3), fragments.b_layout(f16)
    for thread in range(128):
        row, column = thread // 32 * 16 + thread % 32 // 4, thread % 4
        for n in range(12):
            assert place(sums, row + n // 2 % 2 * 8, n // 4 * 8 + column * 2 + n % 2) == (thread, n)
        for n in range(16):
            assert place(a, row + n // 4 % 2 * 8, n // 8 * 16 + column * 4 + n % 4) == (thread, n)
    for lane, n in itertools.product(range(32), range(4)):
        assert place(b, n // 2 * 8 + lane % 4 * 2 + n % 2, lane // 4) == (lane, n)


@pytest.mark.parametrize(("columns", "span"), [(8, 0), (24, 0), (48, 32), (96, 64), (256, 128)])
def test_a_swizzled_tile_takes_the_widest_strip_and_has_no_bank_conflicts(columns, span):
    layout = Layout.swizzled((3, 16, columns), 2)
    offsets = layout.swizzle(layout.positions("memory") * 2)
    assert layout.swizzle_bytes == span
    assert sorted(offsets.ravel()) == list(range(0, offsets.size * 2, 2))
    banks = offsets[:, :8, ::8] // 16 % 8  # of the 8 lines that one ldmatrix reads
    assert (np.sort(banks, axis=1) == np.arange(8)[:, None]).all()


def test_positions_agree_for_integers_arrays_and_expressions():
    layout = Layout([[(3, 1), (5, 30)], [(2, 3), (5, 6)]])
    for index in np.ndindex(layout.shape):
        wanted = int(layout.positions("memory")[index])
        assert layout.position(index, "memory") == wanted
        assert layout.position(list(map(ir.Const, index)), "memory") == ir.Const(wanted)


def test_two_spellings_of_one_layout_are_equal():
    assert Layout([[(2, 32), (1, 7), (4, 8)], [(8, 1)]]) == Layout.row_major((8, 8))
    assert fragments.accumulator_layout(8).tiled((64, 40), "register") == (
        fragments.accumulator_layout(40)
    )
    layout = Layout([[(4, 1, "thread")]], [(8, 4, "thread")], opaque="mine")
    assert eval(repr(layout)) == layout
    assert layout.span("thread") == 32


def test_padding_leaves_gaps_and_overlap_is_found():
    padded = Layout.row_major((2, 3, 4), row_padding=1)
    assert (padded.position((1, 1, 1), "memory"), padded.is_one_to_one()) == (21, True)
    assert not Layout([[(4, 3)], [(4, 1)]]).is_one_to_one()


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: Layout([[(0, 1)]]), "positive extent"),
        (lambda: Layout([[(2, -1)]]), "negative stride"),
        (lambda: Layout([[(2, 1, "lane")]]), "not 'lane'"),
        (lambda: Layout([(2, 1)]), "a digit is"),
        (lambda: Layout([[(2.5, 1)]]), "a digit is"),
        (lambda: Layout([[(2, 1)]], swizzle_bytes=16), "32, 64 or 128"),
        (lambda: Layout.swizzled((8, 4), 2), "multiples of 16 bytes"),
        (lambda: Layout.swizzled((64,), 2), "rows and columns"),
        (lambda: Layout.swizzled((8, 64), 2, 8), "16, 32, 64 or 128"),
        (lambda: Layout.row_major((4, 4)).tiled((4, 6), "memory"), "do not fill"),
    ],
)
def test_senseless_layouts_are_refused(build, cause):
    with pytest.raises(Error, match=cause):
        build()
