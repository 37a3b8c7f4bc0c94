import math
import os
import sys
import types

import pytest

import warploom as wl
from warploom.calls import epilogues
from warploom.calls.epilogues import formula_of
from warploom.ir import Var
from warploom.lang import Value
from warploom.tile.formulas import apply_formula, trace_epilogue

X = Value(Var("x", wl.f32))
SLOPE = 2.0
SETTINGS = types.ModuleType("settings")


@pytest.mark.parametrize(
    "function",
    [
        lambda x: 2 * x - 1,
        lambda x: wl.select((x > 0) & ~(x == 3), x, -0.1 * x),
        lambda x: wl.minimum(abs(x), float("inf")) ** 2 / wl.sqrt(wl.exp(-x)),
        lambda x: wl.cast(wl.cast(x, wl.i32) // 2 % 3, wl.bf16),
        lambda x: x >= 1,
        lambda x: 3,
    ],
)
def test_an_epilogues_text_gives_back_its_expression(function):
    assert apply_formula(trace_epilogue(function), X).expr == wl.cast(function(X), wl.f32).expr


@pytest.mark.parametrize("text", ["open('f')", "x.expr", "1 << 40", "wl.kernel(x)", "y", "x +"])
def test_text_from_a_file_is_not_run_as_python(text):
    with pytest.raises(wl.Error, match="not an epilogue that Warploom printed"):
        apply_formula(text, X)


@pytest.mark.parametrize("steps", [9, 60])
def test_an_epilogue_that_doubles_at_each_step_is_refused_at_once(steps):
    def squares(x):
        for _ in range(steps):
            x = x * x
        return x

    with pytest.raises(wl.Error, match=r"epilogue .* more than \d+ operations"):
        trace_epilogue(squares)


def test_a_function_of_fixed_values_is_traced_once(monkeypatch):
    def clipped(limit):
        return lambda x: wl.minimum(x, limit)

    first = formula_of(clipped(6.0))
    monkeypatch.setattr(epilogues, "trace_epilogue", None)
    assert formula_of(clipped(6.0)) == first == "wl.minimum(x, 6.0)"


def test_an_epilogue_follows_the_values_that_it_reads(monkeypatch):
    cell, settings = 2.0, types.SimpleNamespace(slope=2.0)
    functions = [lambda x: x * cell, lambda x: x * SLOPE, lambda x: x * settings.slope]
    assert {formula_of(function) for function in functions} == {"x * 2.0"}
    cell = settings.slope = 3.0
    monkeypatch.setitem(globals(), "SLOPE", 3.0)
    assert {formula_of(function) for function in functions} == {"x * 3.0"}


def imports_a_name(x):
    from settings import SLOPE

    return x * SLOPE


def imports_a_module(x):
    import settings

    return x * settings.SLOPE


def slope():
    return sys.modules["settings"].SLOPE


@pytest.mark.parametrize(
    "function",
    [
        imports_a_name,
        imports_a_module,
        lambda x: x * slope(),
        lambda x: x * __import__("settings").SLOPE,
        lambda x: x * eval("slope()"),
        lambda x: x * float(os.environ["SLOPE"]),
        lambda x, settings=SETTINGS: x * settings.SLOPE,
        lambda x: x * math.SLOPE,
    ],
)
def test_an_epilogue_follows_any_state_that_it_can_reach(monkeypatch, function):
    monkeypatch.setitem(sys.modules, "settings", SETTINGS)
    for value in 2.0, 3.0:
        for holder in SETTINGS, math:
            monkeypatch.setattr(holder, "SLOPE", value, raising=False)
        monkeypatch.setenv("SLOPE", str(value))
        assert formula_of(function) == f"x * {value}"
