"""The simplifier, bounds and congruences never claim what some values of the variables refute."""

import itertools
import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warploom import Error, ir
from warploom.ir.dtypes import bf16, e4m3, f32, i32, i64, u8, u32

RANGES = {ir.Var("i"): (0, 7), ir.Var("j"): (0, 32), ir.Var("s"): (-5, 6), ir.Var("p"): (1, 4)}
i, j, s, p = RANGES
FACTS = ir.Facts(RANGES)
GRID = np.meshgrid(*(np.arange(low, high + 1) for low, high in RANGES.values()), sparse=True)
VALUES = dict(zip(RANGES, GRID, strict=True))

MEANINGS = {
    **{kind: getattr(operator, kind) for kind in ("add", "sub", "mul", "floordiv", "mod", "neg")},
    **{kind: getattr(operator, kind) for kind in ("lt", "le", "eq", "ne", "xor", "abs")},
    "and": operator.and_,
    "or": operator.or_,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "min": np.minimum,
    "max": np.maximum,
    "select": np.where,
    "cast": lambda x: x,
}


def evaluate(expr):
    match expr:
        case ir.Const(value):
            return np.asarray(value)
        case ir.Var():
            return VALUES[expr]
    return MEANINGS[expr.kind](*map(evaluate, expr.args))


def grown(inner):
    def of(kinds, *args):
        return st.builds(ir.op, st.sampled_from(kinds), *args)

    divisors = st.sampled_from([2, 3, 4, 8, 16, 32, 6, -4, p])
    scaled = of(["mul"], inner, st.sampled_from([2, 4, 8, 16, 3, -1, -8]))
    return st.one_of(
        of(["add", "sub"], scaled, inner),
        of(["floordiv", "mod"], inner, divisors),
        of(["floordiv", "mod"], of(["add"], scaled, inner), divisors),
        of(["add", "sub", "mul", "min", "max", "and", "or", "xor"], inner, inner),
        of(["shl", "shr"], inner, st.integers(0, 3)),
        of(["neg", "abs"], inner),
        of(["select"], of(["lt", "le", "eq", "ne"], inner, inner), inner, inner),
        st.builds(lambda x, c, k: x // c * c * k + x % c * k, inner, divisors, st.integers(-2, 2)),
        st.builds(ir.cast, inner, st.just(i64)),
    )


LEAVES = st.sampled_from(list(RANGES)) | st.integers(-9, 33).map(ir.Const)
EXPRESSIONS = st.recursive(LEAVES, grown, max_leaves=6)


@settings(max_examples=400)
@given(EXPRESSIONS)
def test_what_the_facts_say_holds_for_every_value(expr):
    values, simpler = evaluate(expr), FACTS.simplify(expr)
    assert simpler.dtype == expr.dtype
    assert (evaluate(simpler) == values).all(), ir.print_expr(simpler)
    low, high = FACTS.bounds(expr)
    assert low <= values.min() <= values.max() <= high
    modulus, residue = FACTS.congruence(expr)
    assert ((values % modulus if modulus else values) == residue).all()


@pytest.mark.parametrize("kind", ["lt", "le", "eq", "ne"])
def test_comparisons_are_decided_only_when_the_ranges_decide_them(kind):
    for bound, flipped in itertools.product(range(-2, 10), (False, True)):
        expr = ir.op(kind, *((bound, i) if flipped else (i, bound)))
        simpler, values = FACTS.simplify(expr), evaluate(expr)
        assert (evaluate(simpler) == values).all()
        assert isinstance(simpler, ir.Const) == (values.min() == values.max())


@pytest.mark.parametrize(
    ("expr", "wanted"),
    [
        ((j * 8 + i) // 8, "j"),
        ((j * 8 + i) % 8, "i"),
        ((s * 8 + i) // 16, "s // 2"),
        (s // 4 * 4 + s % 4, "s"),
        (s % 8 % 4, "s % 4"),
        (j // 2 // 4, "j // 8"),
        (i + j - i, "j"),
        (ir.op("min", i, 7), "i"),
        (s // 8, "s // 8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_index_arithmetic_cancels(expr, wanted):
    assert ir.print_expr(FACTS.simplify(expr)) == wanted


def test_floats_and_unsigned_integers_are_left_alone():
    x, u = ir.Var("x", f32), ir.Var("u", u32)
    for expr in x - x, x * 0, x + 0, ir.op("eq", x, x), u * 4 // 4, ir.op("lt", u, u + 1):
        assert FACTS.simplify(expr) == expr
        assert isinstance(expr, ir.Op)


def test_a_narrowing_cast_is_not_seen_through():
    wrapped = ir.cast(ir.cast(j * 24, u8), i32)
    assert FACTS.bounds(wrapped) == (0, 255)
    assert FACTS.congruence(wrapped) == (1, 0)


def test_constants_are_held_as_their_type_holds_them():
    assert ir.const(2**31, i32).value == -(2**31)
    assert ir.const(-1, u8).value == 255
    assert ir.const(257, bf16).value == 256
    assert ir.const(float("inf"), e4m3).value == 448
    assert (ir.Const(-7) // 2, ir.Const(-7) % 2) == (ir.Const(-4), ir.Const(1))
    assert (i + 2**40).dtype == i64


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: i // 0, "division by zero"),
        (lambda: i << 32, "cannot shift"),
        (lambda: i // 2.0, "takes integers"),
        (lambda: i + 2**64, "does not fit"),
        (lambda: i + "1", "this is a str"),
        (lambda: ir.op("select", i, 1, 2), "a condition is a comparison"),
    ],
)
def test_senseless_expressions_are_refused(build, cause):
    with pytest.raises(Error, match=cause):
        build()
