"""The copies of a replicated fragment's element must agree, once they are used."""

import numpy as np
import pytest

import warploom as wl
from warploom import isa

TILE = isa.Layout([[(8, 4, "thread")], [(4, 1, "thread"), (2, 1, "register")]])
ROWS = isa.Layout([[(8, 4, "thread")]], replicas=[(4, 1, "thread")])
X = np.random.default_rng(0).standard_normal((8, 8), np.float32)


def partial_sums(x):
    isa.launch(1, threads=32)
    tile = wl.alloc(wl.f32, 8, 8, space="fragment", layout=TILE)
    total = wl.alloc(wl.f32, 8, space="fragment", layout=ROWS)
    for i in isa.elements(total):
        total[i] = 0
    for i, j in isa.elements(tile):
        total[i] += x[i, j]
    return total


@pytest.mark.parametrize("slip", ["no shuffle", "one shuffle"])
@pytest.mark.parametrize("readers", [1, 4])
def test_a_row_sum_without_its_shuffles_is_reported(reports, slip, readers):
    @wl.kernel
    def sums(x, out, *, slip):
        total = partial_sums(x)
        for i in isa.elements(total):
            for mask in {False: (1, 2), "no shuffle": (), "one shuffle": (1,)}[slip]:
                total[i] += isa.shuffle_xor(total[i], mask)
            with wl.when(isa.lane_index() % 4 < readers):
                result = wl.let(total[i] * 2)  # !
                out[i, isa.lane_index() % 4] = result

    says = ["copies differ: thread", "`total[0]`", "shuffle_xor"]
    reports(sums, X, np.zeros((8, 4), np.float32), slip=slip, says=says)


def through_variables(total, i):
    value = wl.let(total[i])
    for mask in 1, 2:
        value = wl.let(value + isa.shuffle_xor(value, mask))
    return value


def through_a_local(total, i):
    held = wl.alloc(wl.f32)
    held[()] = total[i]
    for mask in 1, 2:
        held[()] += isa.shuffle_xor(held[()], mask)
    return held[()]


def in_one_expression(total, i):
    total[i] += isa.shuffle_xor(total[i], 1)
    return total[i] + isa.shuffle_xor(total[i], 2)


@pytest.mark.parametrize("finish", [through_variables, through_a_local, in_one_expression])
def test_copies_may_differ_on_their_way_to_a_shuffle(finish):
    @wl.kernel
    def sums(x, out):
        total = partial_sums(x)
        for i in isa.elements(total):
            out[i] = finish(total, i)

    x, out = X.copy(), np.zeros(8, np.float32)
    wl.simulate(sums.trace(x, out), x, out)
    np.testing.assert_allclose(out, x.sum(1), atol=1e-5)
