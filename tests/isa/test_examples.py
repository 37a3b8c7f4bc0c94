"""The hand-written examples run, and give the same results in the simulator and on a card."""

import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conformance import integers, product

import warploom as wl
from warploom import cli

EXAMPLES = Path(__file__).parents[2] / "examples"
MLIR_TARGET = "features=+ptx80 chip=sm_90 O=3"
TMA_LOAD_PRINTS = """\
[GPU] TMA BEFORE lhs[45][7] 0.000000
[GPU] TMA BEFORE rhs[7][0] 0.000000
[GPU] TMA LOADED lhs[45][7] 7.000000
[GPU] TMA LOADED rhs[7][0] 3.000000
"""


@pytest.fixture
def run_without_torch(monkeypatch, capsys):
    def run(name):
        monkeypatch.setitem(sys.modules, "torch", None)
        monkeypatch.syspath_prepend(EXAMPLES)
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_tma_load_prints_its_four_lines(run_without_torch):
    assert run_without_torch("tma_load.py") == TMA_LOAD_PRINTS


def test_hopper_gemm_checks_itself(run_without_torch):
    assert "exact product" in run_without_torch("hopper_gemm.py")


def test_attention_checks_itself(run_without_torch):
    assert "agrees with NumPy" in run_without_torch("attention.py")


def test_l2_two_phase_shows_its_instructions(run_without_torch):
    printed = run_without_torch("l2_two_phase.py")
    for word in "L2::evict_last", "L2::evict_first", "L2::cache_hint", "applypriority":
        assert word in printed


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("tma_load.py", TMA_LOAD_PRINTS),
        ("hopper_gemm.py", "the same bits"),
        ("attention.py", "the GPU"),
    ],
)
def test_examples_run_on_the_card(name, wanted):
    command = [sys.executable, EXAMPLES / name]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, "simulator" in done.stderr) == (0, False), done.stderr
    assert wanted in done.stdout


@pytest.mark.parametrize(("m", "n", "k"), [(1, 8, 8), (600, 264, 72)])
def test_hopper_gemm_on_ragged_sizes(conforms, m, n, k):
    gemm = runpy.run_path(str(EXAMPLES / "hopper_gemm.py"))["gemm"]
    a, b = integers(wl.bf16, m, k), integers(wl.bf16, n, k, seed=1)
    kernel = conforms(gemm, a, b, gives=[product(a, b.T).astype(wl.bf16.numpy)])
    assert (kernel.resources.spill_bytes, kernel.resources.warnings) == (0, ())


def test_hopper_gemm_with_no_depth_gives_zeros():
    gemm = runpy.run_path(str(EXAMPLES / "hopper_gemm.py"))["gemm"]
    a, d = np.zeros((8, 0), wl.bf16.numpy), np.ones((8, 8), wl.bf16.numpy)
    wl.simulate(gemm.trace(), a, a.copy(), d)
    assert not d.any()


def test_filecheck_finds_mlirs_sequence_in_the_ptx(capsys):
    example = EXAMPLES / "tma_load.py"
    cli.main(["compile", f"{example}:tma_load", "--target", MLIR_TARGET, "--emit", "ptx"])
    ptx = capsys.readouterr().out

    def filecheck(text):
        command = [sys.executable, "-m", "filecheck", example]
        return subprocess.run(command, input=text, capture_output=True, text=True)

    assert filecheck(ptx).returncode == 0, filecheck(ptx).stderr
    assert filecheck(ptx.replace("tensor.2d", "tensor.3d", 1)).returncode != 0
