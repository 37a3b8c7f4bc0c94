"""isl's answers against those of counting through every iteration."""

import itertools
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import warploom as wl
from warploom import analysis, ir
from warploom.ir import walk

SIZE = 200
small = st.integers(-2, 3)
# (a * i + b * j + c) // divisor % modulus
indices = st.tuples(small, small, small, st.integers(1, 3), st.sampled_from([2, 5, SIZE]))
extents = st.tuples(st.integers(1, 4), st.integers(1, 4))


def at(index, i, j):
    a, b, c, divisor, modulus = index
    return (a * i + b * j + c + 20) // divisor % modulus


def nest(shape, written, read, limit=99):
    @wl.kernel
    def kernel(x):
        for i, j in wl.loops(i=shape[0], j=shape[1]):
            with wl.when(i + j < limit):
                x[at(written, i, j)] = x[at(read, i, j)] * 2

    proc = kernel.trace(wl.tensor(wl.f32, SIZE))
    return proc, [s for s in walk.statements(proc.body) if isinstance(s, ir.For)]


def iterations(shape, limit=99):
    return [(i, j) for i, j in itertools.product(*map(range, shape)) if i + j < limit]


@settings(max_examples=100)
@given(extents, indices, indices, st.integers(1, 7))
def test_a_loop_carries_a_dependence_exactly_where_two_iterations_collide(shape, to, of, limit):
    proc, loops = nest(shape, to, of, limit)

    def collide(p, q):
        return at(to, *p) in (at(to, *q), at(of, *q)) or at(of, *p) == at(to, *q)

    for depth, loop in enumerate(loops):
        pairs = itertools.combinations(iterations(shape, limit), 2)
        apart = [(p, q) for p, q in pairs if p[:depth] == q[:depth] and p[depth] < q[depth]]
        colliding = [pair for pair in apart if collide(*pair)]

        found = analysis.carried(proc, loop)

        assert bool(found) == bool(colliding)
        if found:
            shown = re.findall(r"\(i=(\d+), j=(\d+)\)", str(found))
            assert tuple((int(i), int(j)) for i, j in shown) in colliding


@settings(max_examples=60)
@given(extents, indices, indices)
def test_unwritten_finds_an_element_that_is_read_before_any_write(shape, to, of):
    read, write = analysis.accesses(nest(shape, to, of)[0].body)
    order = iterations(shape)
    early = {
        f"x[{at(of, *p)}]"
        for n, p in enumerate(order)
        if at(of, *p) not in [at(to, *q) for q in order[:n]]
    }
    never = {f"x[{at(of, *p)}]" for p in order} - {f"x[{at(to, *p)}]" for p in order}

    assert analysis.unwritten(read, [write], 0) in early
    assert analysis.unwritten(read, [write], 0, ordered=False) in (never or {None})


@settings(max_examples=100)
@given(extents, indices)
def test_a_box_holds_all_that_an_iteration_touches(shape, index):
    proc, (outer, _) = nest(shape, (0, 0, 0, 1, 2), index)

    box = analysis.box_of(analysis.accesses(proc.body)[:1], depth=1)

    for i, j in iterations(shape):
        first = walk.substitute_expr(box.origin[0], {outer.var: ir.Const(i)}).value
        assert first <= at(index, i, j) < first + box.shape[0].value


@pytest.mark.parametrize(("shift", "collides"), [(lambda n: n, False), (lambda n: n - 1, True)])
def test_an_answer_holds_for_every_value_of_a_size(shift, collides):
    @wl.kernel
    def kernel(x, n):
        for i in wl.loops(i=n):
            x[i + shift(n)] = x[i]

    proc = kernel.trace(wl.tensor(wl.f32, "M"), wl.i32)

    found = analysis.carried(proc, proc.body[0])

    assert bool(found) == collides
    assert not found or "i=0 writes x[1], and i=1 reads it when n=2." in str(found)


def test_what_is_not_affine_may_collide_and_is_never_sure_to_write():
    @wl.kernel
    def kernel(x, y):
        for i in wl.loops(i=4):
            x[i * i] = 1
        y[0] = x[0]

    proc = kernel.trace(wl.tensor(wl.f32, 16), wl.tensor(wl.f32, 1))
    write, read, _ = analysis.accesses(proc.body)

    assert "not affine" in str(analysis.carried(proc, proc.body[0]))
    assert analysis.unwritten(read, [write], 0) == "x[0]"
