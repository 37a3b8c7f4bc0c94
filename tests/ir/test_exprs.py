"""Equal expressions are one object, and what is remembered of one is true of it alone."""

import copy
import gc
import math
import pickle
import weakref

import numpy as np
import pytest

import warploom as wl
from warploom import ir

X, N = ir.Var("x", wl.f32), ir.Var("n")


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda expr: pickle.loads(pickle.dumps(expr))])
def test_a_copy_of_an_expression_equals_it(copied):
    buffer = ir.Buffer("a", wl.f32, (N,))
    expr = ir.Load(buffer, (ir.Address(buffer) + N % 4,)) * X + math.nan

    assert copied(expr) == expr


def test_the_two_zeros_stay_apart():
    plus, minus = (
        ir.Facts().simplify(ir.op("lt", ir.op("div", X, zero), 1)) for zero in (0.0, -0.0)
    )

    assert math.copysign(1, plus.args[0].args[1].value) == 1
    assert math.copysign(1, minus.args[0].args[1].value) == -1


def test_a_constant_holds_a_python_number_whoever_made_it_first():
    first = ir.Const(np.int64(987_654_321))

    assert first == ir.Const(987_654_321) and type(first.value) is int


def test_an_answer_is_not_reused_under_other_facts():
    thread = ir.op("thread_index")

    assert ir.Facts({N: (0, 7)}).simplify(N % 8) == N
    assert ir.Facts({N: (0, 8)}).simplify(N % 8) == N % 8
    assert ir.Facts(threads=64).simplify(thread % 64) == thread
    assert ir.Facts(threads=128).simplify(thread % 64) == thread % 64


def test_an_expression_that_nothing_holds_is_freed():
    reference = weakref.ref(ir.Op("neg", (ir.Var("unheld"),), wl.i32))

    assert reference() is None


def test_a_trace_that_fails_leaves_the_collector_running():
    with pytest.raises(wl.Error, match="returns a value"):
        wl.kernel(lambda: 1).trace()

    assert gc.isenabled()
