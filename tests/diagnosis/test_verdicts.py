"""The ranking of causes, and what a measured time changes in it."""

import runpy
from pathlib import Path

import pytest

import warploom as wl

ROOT = Path(__file__).parents[2]
KNOWN = {
    case.slow.kernel: case
    for case in runpy.run_path(str(ROOT / "benchmarks" / "explain" / "cases.py"))["KNOWN"]
}


@pytest.mark.parametrize("name", KNOWN)
def test_the_known_cause_comes_first_and_its_variant_is_faster(name):
    case = KNOWN[name]
    slow, mended = (run.explain("known.cu") for run in (case.slow, case.mended))
    assert slow.causes[0] == case.cause
    assert wl.explain(slow, mended).ratio * case.mended.work > 1.2
    assert f"1. {case.cause.capitalize()}" in str(slow)
    assert not slow.doubts


def timed(name, factor):
    found = KNOWN[name].slow.explain("known.cu")
    found.measured_us = factor * found.estimated_us
    return found


def test_time_that_the_code_does_not_account_for_is_admitted():
    found = timed("add_float", 3)
    assert found.causes[:2] == ("unknown", "bandwidth")
    assert "Cannot tell" in str(found)
    assert "Cannot tell why" in str(wl.explain(found, timed("add_float", 1)))


def test_a_kernel_measured_at_the_limit_is_not_blamed_for_a_fault():
    found = timed("mask_bytes", 1)
    assert found.causes[0] == "narrow loads"
    found.measured_us = 1.05 * found._estimate.floors["memory"]
    assert found.causes[0] == "bandwidth"


def test_the_example_gives_the_static_account(capsys):
    runpy.run_path(str(ROOT / "examples" / "fp8_dot.py"), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    assert "estimated" in lines[-5]
    causes = [line.partition("cause: ")[2] for line in lines[-3:]]
    assert causes == ["bandwidth", "narrow loads", "bandwidth"]
