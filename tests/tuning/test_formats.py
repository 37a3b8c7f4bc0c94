"""Tuning folders that earlier versions wrote on an H200. They are never written again.

There is one of each format, and one from release 0.1.0 (commit 24b1af5), which timed one of its
problems and predicted the rest.

A failure here means that users' folders would stop serving: keep the old spelling readable.
"""

import json
import warnings
from pathlib import Path

import pytest
from plans import check

from warploom import dispatch, workloads
from warploom.cli import main
from warploom.dispatch.tables import BENCH_FOLDER, EQUALITY_FOLDER, FORMAT, GRID_FOLDER, read_tables
from warploom.errors import Error
from warploom.library import families
from warploom.library.gpus import H200
from warploom.tuning.folder import Folder
from warploom.tuning.report import render_report

# How many problems each folder has, and how many of them were measured.
FOLDERS = {"tuning_format_1": (8, 8), "tuning_of_first_release": (6, 1)}


@pytest.fixture(params=FOLDERS)
def folder(request):
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # which is how a damaged file or a stale entry is reported
        opened = Folder(Path(__file__).parents[1] / "fixtures" / request.param)
        measured = [result for result in opened.results.values() if result.measured]
        assert (len(opened.results), len(measured)) == FOLDERS[request.param]
        yield opened


def test_each_format_has_a_folder():
    assert {f"tuning_format_{number}" for number in range(1, FORMAT + 1)} <= FOLDERS.keys()


def test_every_winner_still_serves_its_problem(folder):
    lookup = dispatch.Lookup([folder.path], families)

    for result in folder.results.values():
        problem = result.problem
        choice = dispatch.first_built(lookup, problem, H200, lambda choice: choice)
        assert (choice.config, choice.source) == (result.winner, "user")
        assert choice.predicted != result.measured
        assert families.plan(problem, choice.config, problem.operands(), H200).steps
    (grid,) = read_tables(folder.path / GRID_FOLDER)
    winners = {result.winner for result in folder.results.values() if result.measured}
    assert {point.config for point in grid} == winners


def test_every_winner_is_still_right(folder):
    for result in folder.results.values():
        served = (p for p in result.problem.reductions() if families.serves(p, result.winner, H200))
        check(next(served), result.winner, "sim", H200)


def test_it_is_reported_and_compared(folder, capsys):
    count = len(folder.results)
    assert render_report(folder.results.values()).count("<circle") == count
    assert main(["compare", str(folder.path), str(folder.path)]) == 0
    assert f"{count} within the noise" in capsys.readouterr().out


@pytest.mark.parametrize("part", [BENCH_FOLDER, EQUALITY_FOLDER])
def test_its_files_are_workloads(folder, part):
    workload = workloads.read((folder.path / part).iterdir())

    assert {entry.problem for entry in workload.entries} == {key[1] for key in folder.results}
    assert not workload.warnings()


def test_a_result_as_a_workload_keeps_its_count_and_name(folder, tmp_path):
    document = json.loads(min((folder.path / BENCH_FOLDER).iterdir()).read_text())
    (tmp_path / "one").write_text(json.dumps(document | {"count": 96, "name": "qkv"}))

    (entry,) = workloads.read(tmp_path / "one").entries

    assert (entry.count, entry.name) == (96, "qkv")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"format": 99}', "Upgrade Warploom"),
        ('{"format": 1, "entries": [', "is damaged"),
        ('{"format": 1, "entries": 3}', "is damaged"),
        ('{"format": 1, "entries": [{"problem": []}]}', "is damaged"),
        ('{"format": 1, "problem": {"op": "dot", "m": -1, "k": 8}}', "m=-1 is outside"),
    ],
)
def test_a_broken_file_is_refused_as_a_workload(tmp_path, text, cause):
    (tmp_path / "broken").write_text(text)
    with pytest.raises(Error, match=f"broken.*{cause}"):
        workloads.read(tmp_path / "broken")
