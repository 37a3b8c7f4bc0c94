import numpy as np
import pytest
from steps import (
    assert_same,
    guards,
    loops,
    recurrence,
    refusal,
    row_sums,
    small_matmul,
    start,
    temporaries,
)

import warploom as wl
from warploom import isa


@wl.kernel
def max_window(x, y):
    for i, j in wl.loops(i=8, j=8):
        y[i, j] = -np.inf
        for r, s in wl.loops(r=3, s=3):
            row, column = i + r - 1, j + s - 1
            inside = (row >= 0) & (row < 8) & (column >= 0) & (column < 8)
            y[i, j] = wl.maximum(y[i, j], wl.select(inside, x[row, column], -np.inf))


@wl.kernel
def taps(x, y, *, stride, dilation):
    for i in wl.loops(i=y.shape[0]):
        y[i] = 0
        for r in wl.loops(r=3):
            y[i] += x[i * stride + r * dilation]


@pytest.mark.parametrize("space", ["shared", "local"])
def test_a_halo_is_cached_once_and_its_zeros_never_win_a_maximum(space):
    x = -1 - np.random.default_rng(0).permutation(64).reshape(8, 8).astype(np.float32)
    padded = np.pad(x, 1, constant_values=-np.inf)
    wanted = np.lib.stride_tricks.sliding_window_view(padded, (3, 3)).max(axis=(2, 3))
    s = start(max_window, (8, 8), (8, 8)).split("i", 3).cache_read("x", space, "io", name="rows")

    padded_tiles = s.cache_write("y", "local", at="io").pad("io")

    assert temporaries(s)["rows"][0] == 5
    for schedule in (s, padded_tiles, s.bind("io", "block.x").bind("j", "thread.x")):
        y = np.full((8, 8), np.nan, np.float32)
        wl.simulate(schedule.proc, x, y)  # which reports any access out of range
        np.testing.assert_array_equal(y, wanted)


@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (2, 1), (1, 3), (3, 2)])
def test_a_cache_is_the_box_around_the_reads_or_what_by_gathers(stride, dilation):
    s = start(taps, (6 * stride + 2 * dilation + 1,), (7,), stride=stride, dilation=dilation)
    box = s.split("i", 4).cache_read("x", "shared", at="io")
    gathered = s.split("i", 4).cache_read("x", "shared", at="io", by=("r", "ii"))

    assert temporaries(box) == {"x_shared": (3 * stride + 2 * dilation + 1,)}
    assert temporaries(gathered) == {"x_shared": (3, 4)}
    assert_same(s, box)
    assert_same(s, gathered)


def test_cache_read_refuses_a_copy_that_would_go_stale():
    behind, ahead = (start(recurrence, (5, 6), down=0, across=n) for n in (-1, 1))

    message = refusal(behind.cache_read, "x", "local", at="i")

    assert "(i=0, j=0) writes x[1, 1], and (i=0, j=1) reads it" in message
    assert "Use cache_write" in message
    assert_same(behind, behind.cache_write("x", "local", at="i"))
    assert_same(ahead, ahead.cache_read("x", "local", at="i"))


def test_cache_write_loads_old_values_only_where_they_are_needed():
    @wl.kernel
    def every_other(y):
        for i in wl.loops(i=3):
            y[2 * i] = 9

    fresh, gaps = small_matmul(), start(every_other, (6,))

    assert loops(fresh.cache_write("c", "local", "i")) == ["i", "j", "k", "c_local_0"]
    assert loops(gaps.cache_write("y", "local")) == ["y_local_in_0", "i", "y_local_0"]
    assert_same(fresh, fresh.cache_write("c", "local", "i"))
    assert_same(gaps, gaps.cache_write("y", "local"))
    assert_same(gaps, gaps.cache_write("y", "local", by=("i",)))


def test_cache_write_does_not_load_a_temporary_before_it_is_set():
    @wl.kernel
    def picked(picks, y):
        t = wl.alloc(wl.i32, 4, name="t")
        for i in wl.loops(i=4):
            t[i] = i
            t[i] += 1
        y[0] = t[picks[0]]

    s = wl.Schedule(picked.trace(wl.tensor(wl.i32, 1), wl.tensor(wl.i32, 1)))

    assert "may not be set" in refusal(s.cache_write, "t", "local")


def test_cache_write_by_a_loop_that_does_not_tell_elements_apart_is_refused():
    s = small_matmul().decompose_reduction("c", at="j").reorder("k", "j")
    assert "alone must pick" in refusal(s.cache_write, "c", "local", "i", by=("j",))
    s = start(row_sums, (4, 6), (4,)).split("k", 3)
    assert "two cells would hold" in refusal(s.cache_write, "y", "local", "ko", by=("ki",))


@pytest.mark.parametrize(
    ("args", "options", "words"),
    [
        (("a", "shared"), {}, "(M, 5), which must be fixed"),
        (("c", "shared", "k"), {}, "nothing there only reads it"),
        (("a", "global", "i"), {}, "a space is"),
        (("a", "shared", "i"), {"into": ("p", "q")}, "makes 1 loops"),
        (("a", "shared", "i"), {"name": "b"}, "is taken"),
        (("a", "shared", "i"), {"by": "k"}, "`by` is a tuple"),
        (("a", "shared", "i"), {"by": (["k"],)}, "`by` is a tuple"),
        (("a", "shared", "i"), {"by": ("j",)}, "alone must pick a[i, k]"),
    ],
)
def test_cache_read_names_what_is_wrong_with_its_arguments(args, options, words):
    assert words in refusal(small_matmul(m="M").cache_read, *args, **options)


def ragged_tiles(*cached):
    s = small_matmul(5, 5, 5).split("i", 4).split("j", 4).split("k", 4)
    s = s.reorder("io", "jo", "ii", "ji").cache_write("c", "local", at="jo")
    s = s.reorder("ko", "ii", "ji")
    for name in cached:
        s = s.cache_read(name, "shared", at="ko")
    return s


def test_pad_leaves_only_the_guard_of_the_store_and_lets_no_nan_spread():
    s = ragged_tiles("a", "b").pad("jo")
    a, b, c = np.ones((3, 5, 5), np.float32)
    a[4, 4] = b[4, 0] = np.nan

    wl.simulate(s.proc, a, b, c)

    assert guards(s) == 1
    np.testing.assert_array_equal(c, a @ b)


def test_pad_refuses_a_product_of_which_one_factor_may_be_nan():
    @wl.kernel
    def scaled(x, scale, y):
        total = wl.alloc(wl.f32)
        total[()] = 0
        for k in wl.loops(k=5):
            total[()] += x[k] * scale[0]
        y[0] = total[()]

    s = start(scaled, (5,), (1,), (1,)).split("k", 4).cache_read("x", "shared", at="ko")

    assert "ko=1, ki=1 would change total[()]" in refusal(s.pad, "ko")


def test_pad_refuses_to_add_zeros_to_a_maximum():
    @wl.kernel
    def largest(x, y):
        for k in wl.loops(k=5):
            y[0] = wl.maximum(y[0], x[k])

    s = start(largest, (5,), (1,)).split("k", 4).cache_write("y", "local")

    assert "needs its guard" in refusal(s.cache_read("x", "shared", at="ko").pad, "ko")


def test_pad_does_not_write_past_an_array():
    s = small_matmul().split("i", 4)
    assert "would pass the edge of `c`" in refusal(s.pad, "io")


@pytest.mark.parametrize(
    "change",
    [
        lambda s: s.set_space("tile", "local"),
        lambda s: s.set_layout("tile", row_padding=3),
        lambda s: s.set_layout("tile", "swizzled"),
        lambda s: s.set_layout("tile", isa.Layout([[(8, 1, "memory")], [(16, 8, "memory")]])),
        lambda s: s.transpose("tile"),
        lambda s: s.transpose("tile", 1, 0).set_layout("tile", row_padding=1),
    ],
)
def test_storage_changes_no_value(change):
    s = small_matmul(2, 16, 8).cache_read("b", "shared", name="tile").bind("j", "thread.x")
    assert_same(s, change(s))


def test_storage_steps_refuse_what_cannot_hold_the_buffer():
    s = small_matmul(2, 8, 8).cache_read("b", "shared", name="tile")
    overlapping = isa.Layout([[(8, 1, "memory")], [(8, 1, "memory")]])

    assert "it is a parameter" in refusal(s.set_space, "b", "shared")
    assert "two elements in one place" in refusal(s.set_layout, "tile", overlapping)
    assert "only a shared tile" in refusal(
        s.set_space("tile", "local").set_layout, "tile", "swizzled"
    )
    assert "no order of the 2 dimensions" in refusal(s.transpose, "tile", 0, 0)
    assert "Transpose it first" in refusal(s.set_layout("tile", row_padding=1).transpose, "tile")
