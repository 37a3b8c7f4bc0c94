import numpy as np
import pytest
from steps import assert_same, loops, refusal, small_matmul, start, temporaries

import warploom as wl


@wl.kernel
def chain(a, b, e):
    c, d = (wl.alloc(wl.f32, a.shape[0], name=name) for name in "cd")
    for i in wl.loops(i=a.shape[0]):
        c[i] = a[i] + b[i]
    for j in wl.loops(j=a.shape[0]):
        d[j] = 2 * c[j]
    for k in wl.loops(k=a.shape[0]):
        e[k] = d[k] + a[k]


@wl.kernel
def differences(x, y, *, reach=2):
    squares = wl.alloc(wl.f32, x.shape[0])
    for i in wl.loops(i=x.shape[0]):
        squares[i] = x[i] * x[i]
    for j in wl.loops(j=y.shape[0]):
        y[j] = squares[j + reach] - squares[j]


@wl.kernel
def overwritten(x, y):
    before = wl.alloc(wl.f32, 4)
    for i in wl.loops(i=4):
        before[i] = x[i]
    for j in wl.loops(j=4):
        x[3 - j] = before[j]
        y[j] = before[j]


@pytest.mark.parametrize("size", [3, 8, 10])
@pytest.mark.parametrize("half", ["jo", "ji"])
def test_a_consumer_under_either_half_of_a_split_computes_all_of_its_result(size, half):
    a, b = np.arange(2 * size, dtype=np.float32).reshape(2, size)
    e = np.full(size, np.nan, np.float32)
    s = wl.Schedule(chain.trace(a, b, e)).split("j", 4).reverse_compute_at("e", half)

    wl.simulate(s.proc, a, b, e)

    np.testing.assert_array_equal(e, 2 * (a + b) + a)
    assert temporaries(s)["d"] == {"jo": (4,), "ji": (1,)}[half]


@pytest.mark.parametrize("factor", [1, 3, 4])
def test_compute_at_recomputes_a_halo_and_shrinks_the_temporary(factor):
    s = start(differences, (9,), (7,))

    moved = s.split("j", factor).compute_at("squares", "jo")

    assert temporaries(moved) == {"squares": (factor + 2,)}
    assert_same(s, moved)
    assert_same(s, moved.bind("jo", "block.x").bind("i", "thread.x").bind("ji", "thread.x"))


def test_compute_at_computes_all_of_an_array_that_the_caller_sees():
    @wl.kernel
    def visible(x, t, y):
        for i in wl.loops(i=6):
            t[i] = x[i] + 1
        for j in wl.loops(j=y.shape[0]):
            y[j] = t[j]

    whole, part = (start(visible, (6,), (6,), (size,)) for size in (6, 4))

    assert_same(whole, whole.compute_at("t", "j"))
    assert "t[4] would never be computed" in refusal(part.compute_at, "t", "j")


def test_a_producer_does_not_move_past_a_write_of_its_input():
    s = start(overwritten, (4,), (4,))

    assert "i=0 reads x[0], and j=3 writes it" in refusal(s.compute_at, "before", "j")
    assert "i=0 reads x[0], and j=3 writes it" in refusal(s.inline, "before")


def test_a_running_sum_is_not_computed_in_parts():
    @wl.kernel
    def running(x, y):
        for i in wl.loops(i=5):
            x[i + 1] += x[i]
        for j in wl.loops(j=6):
            y[j] = x[j]

    s = start(running, (6,), (6,))

    assert "i=0 writes x[1], and i=1 reads it" in refusal(s.compute_at, "x", "j")


@pytest.mark.parametrize("factor", [1, 3, 4])
def test_reverse_compute_at_waits_for_the_far_end_of_a_halo(factor):
    s = start(differences, (9,), (7,))

    moved = s.split("i", factor).reverse_compute_at("y", "io")

    assert loops(moved) == ["io", "ii", "j"]
    assert_same(s, moved)
    assert "depend on the same element" in refusal(moved.bind, "io", "block.x")


def test_a_consumer_does_not_move_into_an_unfinished_sum():
    s = small_matmul().cache_write("c", "local", name="sums")

    assert_same(s, s.reverse_compute_at("c", "j"))
    assert "more than once" in refusal(s.reverse_compute_at, "c", "k")


def test_reverse_compute_at_loses_no_iteration():
    @wl.kernel
    def partly(x, y):
        for i in wl.loops(i=4):
            x[i] = 1
        for j in wl.loops(j=6):
            y[j] = x[j]

    assert "j=4 would never run" in refusal(start(partly, (6,), (6,)).reverse_compute_at, "y", "i")


def test_a_move_in_the_wrong_direction_names_the_other_step():
    s = start(differences, (9,), (7,))

    assert "Try reverse_compute_at" in refusal(s.compute_at, "y", "i")
    assert "Try compute_at" in refusal(s.reverse_compute_at, "squares", "j")
    assert "another nest than its own" in refusal(s.compute_at, "y", "j")


def test_inline_leaves_one_nest():
    s = start(chain, (5,), (5,), (5,))

    inlined = s.inline("c").inline("d")

    assert (loops(inlined), temporaries(inlined)) == (["k"], {})
    assert_same(s, inlined)


def test_inline_keeps_the_rounding_of_a_narrow_temporary():
    @wl.kernel
    def rounded(x, y):
        half = wl.alloc(wl.f16, 1)
        for i in wl.loops(i=1):
            half[i] = x[i]
        for j in wl.loops(j=1):
            y[j] = half[j]

    x, y = np.array([[2049], [0]], np.float32)
    wl.simulate(start(rounded, (1,), (1,)).inline("half").proc, x, y)
    assert y[0] == 2048


def test_inline_refuses_a_reduction_and_a_parameter():
    s = small_matmul().cache_write("c", "local", name="sums")

    assert "exactly one plain store" in refusal(s.inline, "sums")
    assert "it is a parameter" in refusal(s.inline, "c")
