"""A row is checked before it has a time, and one row's failure costs no other."""

import contextlib
import importlib
import warnings
from dataclasses import replace
from pathlib import Path

import pytest

from warploom import dispatch
from warploom.errors import Error
from warploom.ir.dtypes import e4m3, f16
from warploom.library import H100, Config, spell
from warploom.operators.conv.problem import Conv2d
from warploom.operators.dot.problem import Dot
from warploom.operators.matmul.problem import Matmul
from warploom.tuning import bench
from warploom.tuning.bench import BenchOptions, measure
from warploom.tuning.health import Health
from warploom.tuning.scores import Row

torch = pytest.importorskip("torch")

ONCE = BenchOptions(rounds=1, iterations=1)
TUNED = replace(ONCE, folders=(Path("tuned"),))
ROW = Row(Matmul(72, 16, 16), "row")
CRASHING_WORKER = """
import dataclasses, os
from warploom.tuning.health import Health

class Worker:
    def __init__(self, gpu, settings): ...
    def compile(self, problem, folders): os._exit(8)
    def start(self): ...
    def health(self): return Health("NVIDIA H100", (9, 0), 132, 700.0, 3.0, 1.0)
    def measure(self, row):
        if row.name == "crash":
            os._exit(9)
        return dataclasses.replace(row, notes=[str(os.getpid())])
"""


@pytest.fixture
def operator(monkeypatch):
    """Puts a function of `out` and the product in the place of `wl.matmul`'s kernel."""

    def install(write, tuned_config="tuned"):
        def serve(problem, gpu, build):
            return build(Config(tuned_config if dispatch.tuning_folders() else "untuned"))

        def matmul(a, b, *, out, **options):
            write(out, a.float() @ b.float())
            return out

        monkeypatch.delenv("WARPLOOM_TUNING", raising=False)
        monkeypatch.setattr(dispatch, "serve", serve)
        monkeypatch.setattr("warploom.operators.matmul.api.matmul", matmul)
        for name in ("precompile", "forget"):
            monkeypatch.setattr(f"warploom.calls.{name}", lambda *arguments: None)

    return install


def test_a_kernel_that_writes_half_of_the_output_gets_no_time(operator):
    operator(lambda out, product: out[:36].copy_(product[:36]))

    row = measure(ROW, H100, ONCE, "cpu")

    assert (row.untuned_us, row.untuned_ratio, row.peer) == (None, None, "torch")
    assert row.faults[0].startswith(
        "untuned, untuned(): wrong result: in `d`, 576 of 1152 elements"
    )


def test_a_refusal_of_the_tuned_kernel_keeps_the_untuned_time(operator):
    def write(out, product):
        if dispatch.tuning_folders():
            raise Error("it spills.")
        out.copy_(product)

    operator(write)

    row = measure(ROW, H100, TUNED, "cpu")

    assert row.faults == ["tuned, tuned(): it spills."]
    assert (row.tuned_us, row.ours_us) == (None, None)
    assert row.untuned_ratio == row.others_us["torch"] / row.untuned_us
    assert dispatch.tuning_folders() == ()


def test_one_kernel_is_timed_once_for_both_columns(operator):
    operator(torch.Tensor.copy_, tuned_config="untuned")

    row = measure(ROW, H100, TUNED, "cpu")

    assert row.tuned_us == row.untuned_us > 0
    assert 0 < row.error < 2**-8


@pytest.mark.filterwarnings("ignore:slow path")
def test_an_operators_warning_becomes_one_note(operator):
    operator(lambda out, product: warnings.warn("slow path", stacklevel=1) or out.copy_(product))

    assert measure(ROW, H100, ONCE, "cpu").notes == ["slow path"]


def test_a_row_that_kills_its_process_costs_no_other_row(monkeypatch, tmp_path):
    (tmp_path / "crashing_worker.py").write_text(CRASHING_WORKER)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(bench, "_Worker", importlib.import_module("crashing_worker").Worker)
    monkeypatch.setattr(bench, "usable_gpu", lambda device: H100)
    monkeypatch.setattr(bench, "card_turn", contextlib.nullcontext)
    rows = [replace(ROW, name=name) for name in ("first", "crash", "last")]

    before, first, crashed, last, after = bench.bench(rows, ONCE)

    assert before == after
    assert (first.faults, last.faults) == ([], [])
    assert first.notes != last.notes  # the processes' ids
    assert "exit status 9" in crashed.faults[0]
    assert last.floor_us == before.launch_us


def test_a_folder_that_is_no_tuning_folder_is_refused_once(monkeypatch, tmp_path):
    monkeypatch.setattr(bench, "usable_gpu", lambda device: H100)

    with pytest.raises(Error, match="is not a tuning folder"):
        bench.bench([ROW], replace(ONCE, folders=(tmp_path,)))


@pytest.mark.parametrize(
    "problem",
    [Matmul(8, 64, 64, bias=True), Conv2d(1, (5, 6), 8, 8, (3, 3)), Dot(4, 64, f16, f16)],
    ids=spell,
)
def test_each_public_operator_is_timed_beside_its_peer(problem):
    row = measure(Row(problem, ""), H100, ONCE, "cpu")

    assert row.faults == []
    assert row.untuned_ratio > 0
    assert (row.constant_us is not None) == isinstance(problem, Matmul)


@pytest.mark.gpu
def test_rows_are_timed_on_the_gpu():
    problems = [
        Matmul(16, 1024, 1024),
        Conv2d(2, (14, 14), 64, 64, (3, 3)),
        Dot(64, 256, e4m3, e4m3),
    ]

    before, *rows, _ = bench.bench([Row(p, "") for p in problems], BenchOptions(rounds=3))

    assert isinstance(before, Health)
    assert [row.faults for row in rows] == [[], [], []]
    assert [list(row.others_us) for row in rows] == [["torch", "cublaslt"], ["cudnn"], []], rows
