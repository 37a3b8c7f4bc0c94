import numpy as np
import pytest
from steps import assert_same, loops, refusal, row_sums, small_matmul, start, temporaries

import warploom as wl


@wl.kernel
def folded(x, y, *, how):
    for k in wl.loops(k=x.shape[0]):
        y[0] = how(y[0], x[k])


@pytest.mark.parametrize(
    ("at", "order"),
    [("j", ["i", "j_init", "j", "k"]), ("i", ["i_init", "j_init", "i", "j", "k"])],
)
def test_decompose_reduction_moves_the_initial_store_out(at, order):
    s = small_matmul()

    assert loops(s.decompose_reduction("c", at)) == order
    assert_same(s, s.decompose_reduction("c", at))
    assert_same(s, s.split("j", 3).decompose_reduction("c", "jo"))


def test_an_initial_store_that_reads_an_earlier_sum_stays():
    @wl.kernel
    def carried(x, y):
        for i in wl.loops(i=3):
            y[i + 1] = y[i]
            for k in wl.loops(k=4):
                y[i + 1] += x[i, k]

    message = refusal(start(carried, (3, 4), (4,)).decompose_reduction, "y", "i")

    assert "(i=0, k=0) writes y[1], and i=1 reads it" in message


def test_decompose_reduction_wants_a_sum_and_its_start():
    assert "nothing in that loop updates it" in refusal(
        small_matmul().decompose_reduction, "a", "i"
    )
    s = start(folded, (4,), (1,), how=wl.maximum)
    assert "no store starts it" in refusal(s.decompose_reduction, "y", "k")


@pytest.mark.parametrize("depth", [2, 8, 11, "K"])
def test_rfactor_makes_a_sum_fit_to_bind(depth):
    s = start(row_sums, (3, depth), (3,))
    split = s.split("k", 4)

    assert 'Use rfactor("ki")' in refusal(split.bind, "ki", "thread.x")
    factored = split.rfactor("ki").bind("ki", "thread.x").bind("i", "block.x")

    assert temporaries(factored) == {"y_partial": (4,)}
    assert_same(s, factored)


@pytest.mark.parametrize("dtype", [wl.f32, wl.f16, wl.e4m3, wl.i32])
@pytest.mark.parametrize(("how", "sign"), [(wl.maximum, -1), (wl.minimum, 1)])
def test_partial_maxima_and_minima_start_from_no_real_value(dtype, how, sign):
    x, y = ((sign * np.array(v, np.float32)).astype(dtype.numpy) for v in ([5, 3, 4], [9]))
    s = wl.Schedule(folded.trace(x, y, how=how)).split("k", 4).rfactor("ki")

    wl.simulate(s.proc, x, y)

    assert float(y[0]) == sign * 3


def test_rfactor_refuses_an_update_whose_order_matters():
    @wl.kernel
    def running(x, y):
        for k in wl.loops(k=4):
            y[0] += x[k]
            x[k] = y[0]

    horner = start(folded, (4,), (1,), how=lambda total, term: total * 2 + term)
    narrow = wl.Schedule(row_sums.trace(wl.tensor(wl.f16, 2, 4), wl.tensor(wl.f16, 2)))

    assert "k=0 writes y[0], and k=1 reads it" in refusal(start(running, (4,), (1,)).rfactor, "k")
    assert "k=0 reads y[0], and k=1 writes it" in refusal(horner.rfactor, "k")
    assert "(i=0, k=0) and (i=0, k=1) both write y[0]" in refusal(narrow.rfactor, "k")


def test_rfactor_wants_a_reduction_loop_of_fixed_extent():
    assert "it reduces nothing" in refusal(small_matmul().rfactor, "j")
    assert "(K), which must be fixed" in refusal(small_matmul(k="K").rfactor, "k")


def test_subtotal_keeps_low_bits_that_one_long_sum_drops():
    x, y = np.array([[2**24, 0, 1, 1, 1, 1]], np.float32), np.zeros(1, np.float32)
    s = wl.Schedule(row_sums.trace(x, y)).split("k", 2).cache_write("y", "local", "i", name="sum")

    wl.simulate(s.subtotal("sum", at="ko").proc, x, y)

    assert y[0] == 2**24 + 4
    assert "order of its updates" in refusal(s.subtotal, "sum", at="i")
