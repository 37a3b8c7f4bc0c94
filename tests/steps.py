"""Small programs for the tests of schedule steps, and the two outcomes that a step may have."""

import numpy as np
import pytest
from contractions import integers, run

import warploom as wl
from warploom import ir
from warploom.ir import walk


def floats(*shape):
    return wl.tensor(wl.f32, *shape)


def start(kernel, *shapes, **constants):
    """A schedule of the kernel on float32 arrays of those shapes."""
    return wl.Schedule(kernel.trace(*(floats(*shape) for shape in shapes), **constants))


def arrays_for(proc, size):
    """Small integers, whose sums are exact in any order. Each symbolic size is `size`."""
    return [
        integers(*(getattr(n, "value", size) for n in param.shape), dtype=param.dtype, seed=seed)
        for seed, param in enumerate(proc.params)
    ]


def assert_same(before, after, size=7, device="simulator"):
    """`after` is another program than `before`, and leaves every array as that does."""
    assert after.proc != before.proc
    wanted, got = arrays_for(before.proc, size), arrays_for(before.proc, size)
    wl.simulate(before.proc, *wanted)
    run(device, after.proc, *got)
    np.testing.assert_equal(got, wanted)


def refusal(step, *args, **options):
    """The message with which a bound method of a schedule refuses, having changed nothing."""
    printed = str(step.__self__)
    with pytest.raises(wl.ScheduleError) as caught:
        step(*args, **options)
    assert str(step.__self__) == printed
    return str(caught.value)


def loops(schedule):
    stmts = walk.statements(schedule.proc.body)
    return [stmt.var.name for stmt in stmts if isinstance(stmt, ir.For)]


def temporaries(schedule):
    allocs = [s for s in walk.statements(schedule.proc.body) if isinstance(s, ir.Alloc)]
    return {alloc.buffer.name: alloc.buffer.extents for alloc in allocs}


def guards(schedule):
    return str(schedule.proc).count("wl.when")


@wl.kernel
def matmul(a, b, c):
    for i, j in wl.loops(i=a.shape[0], j=b.shape[1]):
        c[i, j] = 0
        for k in wl.loops(k=a.shape[1]):
            c[i, j] += a[i, k] * b[k, j]


def small_matmul(m=6, n=4, k=5):
    return start(matmul, (m, k), (k, n), (m, n))


@wl.kernel
def doubled(x, y):
    for i, j in wl.loops(i=x.shape[0], j=x.shape[1]):
        y[i, j] = x[i, j] * 2


@wl.kernel
def recurrence(x, *, down, across):
    """Each inner element is made from the one `down` rows and `across` columns away."""
    for i, j in wl.loops(i=x.shape[0] - 2, j=x.shape[1] - 2):
        x[i + 1, j + 1] = x[i + 1 + down, j + 1 + across] + 1


@wl.kernel
def row_sums(x, y):
    for i in wl.loops(i=x.shape[0]):
        y[i] = 0
        for k in wl.loops(k=x.shape[1]):
            y[i] += x[i, k]
