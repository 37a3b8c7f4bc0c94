import numpy as np
import pytest

import warploom as wl
from warploom import isa
from warploom.isa.fragments import accumulator_layout
from warploom.isa.targets import parse_target
from warploom.lower import lower


def lowered(kernel, *arguments, target="sm_90a"):
    return lower(kernel.trace(*arguments), parse_target(target))


def sums(rows=64, columns=32):
    layout = accumulator_layout(8).tiled((rows, columns), "register")
    return wl.alloc(wl.f32, rows, columns, space="fragment", layout=layout, name="sums")


def test_a_procedure_reads_its_arguments_at_the_call_and_may_be_called_twice():
    @wl.kernel
    def add_to_each(row, amount):
        for i in wl.loops(i=row.shape[0]):
            row[i] += amount

    @wl.kernel
    def main(x):
        add_to_each(x[0], x[0, 0])
        add_to_each(x.T[1], x[1, 1])

    x = np.arange(1, 7, dtype=np.float32).reshape(2, 3)

    wl.simulate(main.trace(x), x)

    np.testing.assert_array_equal(x, [[2, 8, 4], [4, 10, 6]])


@pytest.mark.parametrize(
    "part",
    [np.s_[:, :], np.s_[64:128, 8:24], np.s_[16:32, 4:6], np.s_[3:70, 5:18], np.s_[9:10, 31:32]],
)
def test_elements_visits_each_element_of_a_slice_once(part):
    @wl.kernel
    def count(out):
        isa.launch(1, threads=128)
        held = sums(128)
        for i, j in isa.elements(held):
            held[i, j] = 0.0
        for i, j in isa.elements(held[part]):
            held[part][i, j] += wl.cast(1 + i * 100 + j, wl.f32)
        for i, j in isa.elements(held):
            out[i, j] = held[i, j]

    out, expected = np.full((128, 32), np.nan, np.float32), np.zeros((128, 32), np.float32)
    rows, columns = np.indices(expected[part].shape)
    expected[part] = 1 + rows * 100 + columns

    wl.simulate(count.trace(out), out)

    np.testing.assert_array_equal(out, expected)


def test_an_element_that_another_thread_may_hold_is_refused():
    @wl.kernel
    def shifted():
        isa.launch(1, threads=128)
        held = sums()
        for i, j in isa.elements(held[:, :16]):
            held[i, j] = held[i, j + 2]

    with pytest.raises(wl.Error, match=r"(?s)another thread may hold.*held\[i, j \+ 2\]"):
        lowered(shifted)


def test_a_fragment_takes_the_layout_of_the_one_that_it_is_visited_with():
    @wl.kernel
    def copy():
        isa.launch(1, threads=128)
        held, other = sums(), wl.alloc(wl.f32, 64, 32, space="fragment")
        for i, j in isa.elements(held):
            other[i, j] = held[i, j]

    first, second = lowered(copy).proc.body[:2]

    assert second.buffer.layout == first.buffer.layout


def test_a_fragment_that_nothing_lays_out_is_refused():
    @wl.kernel
    def lonely():
        isa.launch(1, threads=128)
        wl.alloc(wl.f32, 64, 32, space="fragment")

    with pytest.raises(wl.Error, match="no instruction says how threads hold"):
        lowered(lonely)


def test_two_instructions_that_want_different_layouts_are_both_named():
    @wl.kernel
    def both():
        isa.launch(1, threads=128)
        tile = wl.alloc(wl.f16, 64, 64, space="shared")
        d = wl.alloc(wl.f32, 64, 64, space="fragment")
        isa.wgmma(d, tile, tile)
        isa.wmma_fill(d[:16, :16], 0.0)

    with pytest.raises(wl.Error, match=r"(?s)layouts of `d`.*isa.wgmma\(d.*isa.wmma_fill\(d"):
        lowered(both)


def test_shared_buffers_are_aligned_and_overlap_only_when_asked():
    @wl.kernel
    def buffers():
        isa.launch(1, threads=32)
        wl.alloc(isa.mbarrier, 3, space="shared", name="barriers")
        small = wl.alloc(wl.f32, 5, space="shared")
        wl.alloc(wl.f16, 8, 64, space="shared", layout=isa.Layout.swizzled((8, 64), 2), name="tile")
        wl.alloc(wl.f32, 40, space="shared", over=small, name="larger")

    program = lowered(buffers)

    assert program.shared_offsets == {"tile": 0, "small": 1024, "larger": 1024, "barriers": 1184}
    assert program.launch.shared_bytes == 1208


def test_a_local_buffer_larger_than_the_registers_under_it_is_refused():
    @wl.kernel
    def overlay():
        isa.launch(1, threads=128)
        wl.alloc(wl.f32, 17, over=sums())

    with pytest.raises(wl.Error, match="68 bytes, and a thread holds only 64"):
        lowered(overlay)


def test_blocks_of_under_four_warps_share_the_registers_of_an_sm():
    @wl.kernel
    def hold(x, *, blocks):
        isa.launch(1, threads=64, blocks_per_sm=blocks)
        x[...] += 1

    x = wl.tensor(wl.f32, 64 * 32)
    lower(hold.trace(x, blocks=18), parse_target("sm_90a"))
    with pytest.raises(wl.TargetError, match="takes 32 registers of each thread, which has 32"):
        lower(hold.trace(x, blocks=32), parse_target("sm_90a"))
