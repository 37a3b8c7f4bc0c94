"""The tuning commands from a workload file to a folder, on scripted families."""

import dataclasses
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import yaml
from fake_library import FakeLibrary, fake, without_children
from workload_files import LOGIC

from warploom import dispatch
from warploom.cli import main, tune_run
from warploom.dispatch import serving
from warploom.dispatch.tables import GRID_FOLDER, CardKind, TableEntry, read_tables
from warploom.library import H100
from warploom.library.gpus import H200
from warploom.operators.matmul.problem import Matmul
from warploom.tuning.folder import Folder
from warploom.tuning.report import write_report
from warploom.tuning.results import Method
from warploom.tuning.workflow import method_of
from warploom.workloads import read

TESTS = Path(__file__).parents[1]
PROBLEM = Matmul(40, 72, 264)
BENCH = """Bench:
  ProblemType: {ComputeInputDataType: b, DataTypeC: b, DataTypeD: b, TransposeA: 1}
  TestConfig: {ColdIter: 5, Iter: 40, AlgoMethod: %s, RequestedSolutions: 4, RotatingBuffer: 3,
               Device: 1, SolutionIndex: 7}
  ProblemSizes: [[72, 40, 1, 264]]
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    library = FakeLibrary(log=tmp_path / "log")
    without_children(monkeypatch)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tune_run, "Library", lambda: library)
    monkeypatch.setattr(serving, "families", library)
    monkeypatch.setenv("WARPLOOM_TUNING", "out")
    monkeypatch.setenv("WARPLOOM_CACHE", "cache")
    Path("work.csv").write_text("m,n,k,count\n40,72,264,3\n")
    dispatch.reload()
    yield library
    dispatch.reload()


def tune(*options, text=None):
    if text:
        Path("work.yaml").write_text(text)
    return main(["tune", "work.yaml" if text else "work.csv", "-o", "out", "-j1", *options])


def entries(table_folder="1_LogicYaml"):
    return [entry for table in read_tables(Path("out", table_folder)) for entry in table]


def test_progress_tells_apart_problems_of_one_size(library, capsys):
    Path("work.csv").write_text("m,n,k,dtype\n40,72,264,bf16\n40,72,264,f16\n")
    assert tune() == 0
    lines = [line for line in capsys.readouterr().err.splitlines() if line.startswith("[")]
    assert sorted(" f16 " in line for line in lines) == [False, True]


def test_a_tuned_folder_serves_its_winner(library, capsys):
    assert tune() == 0
    summary = capsys.readouterr().out
    assert main(["which", "--linear", "-m", "40", "-n", "72", "-k", "264", "--gpu", "h100"]) == 0
    assert (
        main(["which", "-m72", "-n40", "-k264", "--transA", "T", "-r", "bf16_r", "--gpu=H100"]) == 0
    )

    assert dispatch.choose(PROBLEM, H100).config == fake(110, 100)
    assert "360.0 us untuned, 300.0 us tuned (1.20x)" in summary
    assert capsys.readouterr().out.count("100.00 us measured on NVIDIA H100") == 2
    (table,) = Path("out/1_LogicYaml").iterdir()
    assert yaml.safe_load(table.read_text())["format"] == 1
    assert Path("out/report.html").exists()


def test_which_says_why_an_entry_of_the_same_sizes_is_not_used(library, capsys):
    tune("--no-grid")

    assert main(["which", "-m", "72", "-n", "40", "-k", "264", "--gpu", "H100"]) == 0

    answer = capsys.readouterr().out
    assert "cost model (predicted)" in answer and "differs in a, b, out, trans_b" in answer


def test_only_the_named_groups_are_tuned(library):
    Path("work.csv").write_text("group,m,n,k\nPrefill,40,72,264\ndecode,1,72,264\n")

    assert tune("--group", "prefill") == 0
    assert [entry.problem for entry in entries()] == [PROBLEM]
    assert tune("--group", "training") == 2


def test_a_workload_with_nothing_to_run_makes_no_folder(library, capsys):
    Path("work.csv").write_text("m,n,k,dtype\n4,4,4,int8\n")

    assert tune() == 0

    printed = capsys.readouterr()
    assert "int8 is not supported" in printed.err and "nothing to tune" in printed.err
    assert not printed.out and not Path("out").exists()


def test_a_run_that_is_cut_short_does_not_speak_for_the_whole_workload(library, capsys):
    Path("work.csv").write_text("m,n,k\n" + "".join(f"{m},72,264\n" for m in range(1, 31)))

    assert tune("--budget", "0") == 0

    summary = capsys.readouterr().out
    assert " of 30 problems, measured" in summary and "Whole workload" not in summary


def test_problems_of_the_same_sizes_are_told_apart(library, capsys):
    Path("work.csv").write_text("m,n,k,dtype\n40,72,264,bf16\n40,72,264,f16\n")
    tune("--no-grid")
    library.configs = [fake(1, 200)]
    main(["tune", "work.csv", "-o", "slower", "-j1", "--no-grid"])

    assert main(["compare", "out", "slower"]) == 1

    assert capsys.readouterr().out.count("m=40 n=72 k=264 (matmul 40x72x264 f16 nt)") == 3


def test_a_template_sets_the_method_and_the_device(library, capsys):
    assert tune(text=BENCH % "index") == 0

    assert "index" in capsys.readouterr().err
    assert method_of(read(["work.yaml"]).settings) == Method(False, 4, 5, 40, 3 << 20)
    assert library.noted("attach")[0].startswith("1 ")


def test_each_stage_runs_only_if_present_and_the_later_ones_read_earlier_results(library):
    assert tune(text=BENCH % "all") == 0
    assert len(Folder(Path("out")).results) == 1 and not entries() and not entries(GRID_FOLDER)

    assert tune(text="CreateLogic: {}\n") == 0
    assert [entry.config for entry in entries()] == [fake(110, 100)] and not entries(GRID_FOLDER)

    assert tune(text="UpdateGrid: {}\n") == 0
    assert [entry.problem for entry in entries(GRID_FOLDER)] == [PROBLEM]
    assert len(library.noted("open")) == 1


def test_later_stages_with_nothing_to_read_are_refused(library, capsys):
    assert tune(text="CreateLogic: {}\n") == 2
    assert "no earlier results" in capsys.readouterr().err and not Path("out").exists()


def test_find_exact_makes_its_build_folder_the_kernel_cache(library):
    Path("t.yaml").write_text(BENCH % "all" + "CreateLogic: {}\n")

    assert main(["find-exact", "t.yaml", "a/build", "out", "-j1"]) == 0

    assert Path(os.environ["WARPLOOM_CACHE"]).samefile("a/build") and len(entries()) == 1
    assert main(["find-exact", "t.yaml", "out"]) == 2


@pytest.mark.parametrize(
    ("newcomer", "replaces"),
    [(fake(110, 100), True), (fake(110, 118), False), (fake(110, 100, quick_to=40), False)],
    ids=["faster", "within the noise", "slower at the point's size"],
)
def test_update_grid_needs_a_measurable_gain_at_the_point(library, newcomer, replaces):
    holder, point = fake(100, 120), PROBLEM.resized(m=64)
    library.configs = [holder, newcomer]
    folder = Folder(Path("out"))
    folder.create()
    folder.merge(GRID_FOLDER, CardKind.of(H100), [TableEntry(point, holder, 500.0, True)])

    assert tune() == 0

    assert [entry.config for entry in entries()] == [newcomer]
    assert [(e.problem, e.config) for e in entries(GRID_FOLDER)] == [
        (point, newcomer if replaces else holder)
    ]


def test_a_prediction_is_marked_and_never_replaces_a_measurement(library, capsys):
    assert tune("--gpu", "H100") == 0
    assert "predicted time" in capsys.readouterr().out
    assert [(e.config, e.measured) for e in entries()] == [(fake(100, 120), False)]
    assert not entries(GRID_FOLDER)

    assert tune() == 0
    assert tune("--gpu", "H100", "--again") == 0
    shutil.rmtree("out/0_Bench")
    assert tune("--gpu", "H100") == 0

    assert [(e.config, e.measured) for e in entries()] == [(fake(110, 100), True)]


def test_results_from_different_cards_stay_apart(library):
    tune()
    library.card, library.configs = H200, [fake(90)]
    tune()

    tables = read_tables(Path("out/1_LogicYaml"))
    assert {table.card.name: [entry.config for entry in table] for table in tables} == {
        H100.name: [fake(110, 100)],
        H200.name: [fake(90)],
    }


def test_a_second_run_searches_only_what_has_changed(library):
    tune()
    Path("work.csv").write_text("m,n,k,count\n40,72,264,9\n8,72,264,1\n")
    tune("--no-grid")
    assert [line.split()[0] for line in library.noted("open")] == ["40", "8"]
    assert Folder(Path("out")).results[CardKind.of(H100), PROBLEM].count == 9

    library.release = "2"
    tune("--no-grid")
    assert len(library.noted("open")) == 4


def test_a_failed_run_exits_1_and_leaves_earlier_results_whole(library, capsys):
    tune()
    library.configs = [fake(1, does="cheat")]

    assert tune("--again") == 1

    assert "FAILED" in capsys.readouterr().err
    assert [entry.config for entry in entries()] == [fake(110, 100)]


def test_damaged_files_are_reported_and_made_again(library, capsys):
    tune()
    for path in Path("out").glob("[012]_*/*"):
        path.write_text(path.read_text()[:90])

    assert tune() == 0

    assert capsys.readouterr().err.count("damaged") >= 3
    assert dispatch.choose(PROBLEM, H100).config == fake(110, 100)


@pytest.mark.parametrize("options", [(), ("--no-grid",), ("--gpu", "H100")])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("._NVIDIA_H100_sm90_132sms.yaml", "\0\5\26\7 Mac OS X"),
        ("gfx942_Cijk.yaml", LOGIC + "- &a []\n- *a\n"),
        ("Another_card_sm80_108sms.yaml", '{"format": 1, "ca'),
    ],
    ids=["macOS", "AMD", "another card's, damaged"],
)
@pytest.mark.filterwarnings("ignore:.*was not written by")
def test_whenever_tune_succeeds_its_folder_serves(library, name, content, options):
    for folder in ("1_LogicYaml", GRID_FOLDER):
        Path("out", folder).mkdir(parents=True)
        Path("out", folder, name).write_text(content)

    assert tune(*options) == 0

    assert dispatch.choose(PROBLEM, H100).source == "user"
    assert sum(path.read_text() == content for path in Path("out").glob("[12]_*/*")) == 2


@pytest.mark.parametrize("locked", ["1_LogicYaml/*.yaml", "0_Bench/*.json", "2_GridYaml"])
def test_what_cannot_be_read_for_lack_of_rights_is_an_error_and_stays(library, capsys, locked):
    tune()
    before = {path: path.read_bytes() for path in Path("out").glob("[012]_*/*")}
    (path,) = Path("out").glob(locked)

    # Permissions would not stop root, as whom CI runs.
    def refusing(method):
        def call(self, *arguments, **keywords):
            if self == path:
                raise PermissionError(13, "Permission denied")
            return method(self, *arguments, **keywords)

        return call

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "open", refusing(Path.open))
        patch.setattr(Path, "iterdir", refusing(Path.iterdir))
        assert tune("--again") == 2

    assert f"cannot read {path}: Permission denied" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path("out").glob("[012]_*/*")} == before


def test_a_second_damaged_table_does_not_replace_the_first(library):
    tune()
    (table,) = Path("out/1_LogicYaml").iterdir()
    for text in ("first", "second"):
        table.write_text(text)
        assert tune() == 0

    assert sorted(p.read_text() for p in table.parent.glob("*.damaged*")) == ["first", "second"]


def test_other_files_in_the_folder_are_left_alone(library, capsys):
    for name in ("report.html", ".lock"):
        Path(name).write_text("mine")

    for _ in range(2):
        assert main(["tune", "work.csv", "-o", ".", "-j1"]) == 0

    assert Path("report.html").read_text() == Path(".lock").read_text() == "mine"
    assert capsys.readouterr().out.count("Report: report-2.html") == 2


def test_two_tuners_on_one_folder_keep_each_others_measurements(library):
    other = Folder(Path("out"))
    Path("work.csv").write_text("m,n,k\n40,72,264\n8,72,264\n")
    tune()
    measured = Folder(Path("out")).results[CardKind.of(H100), PROBLEM]

    assert other.save(dataclasses.replace(measured, measured=False)) == measured

    assert all(result.measured for result in Folder(Path("out")).results.values())
    assert write_report(other).read_text().count("<circle") == 2


def test_a_folder_of_a_later_format_is_left_alone(library, capsys):
    tune()
    (path,) = Path("out/0_Bench").iterdir()
    later = json.dumps({"format": 99})
    path.write_text(later)

    assert tune() == 2

    assert "Upgrade Warploom" in capsys.readouterr().err and path.read_text() == later


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("tune work.csv -o work.csv", "cannot write a tuning folder"),
        ("tune work.csv -o out --gpu V100", "not a known card"),
        ("tune work.csv -o 12:00", "separates its folders"),
        ("tune missing.csv -o out", "missing.csv"),
        ("tune work.csv -o out --budget nan", "--budget"),
        ("compare out out", "has no results"),
        ("which", "no problem to look up"),
        ("which -m 8 -n 8 -k 8", "not a tuning folder"),
    ],
)
def test_refusals_exit_2_with_one_message(library, capsys, arguments, message):
    assert main(arguments.split()) == 2
    assert message in capsys.readouterr().err


def test_precompile_reaches_every_choice_up_to_the_bound(library):
    spill = fake(20, most_m=256, does="spill")
    library.configs = [
        fake(10, most_m=16),
        spill,
        fake(30, most_m=512),
        fake(40, most_m=999),
        fake(50),
    ]
    Path("work.csv").write_text("m,n,k\n2000,72,264\n")

    assert tune("--gpu", "H100", "--precompile", "500") == 0

    reached = {str(config) for config in library.configs} - {str(fake(40, most_m=999))}
    assert set(library.noted("compile")) == reached


def test_compare_exits_1_only_for_a_regression_beyond_the_noise(library, capsys):
    for name, time_us in ("before", 100), ("alike", 102), ("slower", 110):
        library.configs = [fake(1, time_us)]
        main(["tune", "work.csv", "-o", name, "-j1"])
    main(["tune", "work.csv", "-o", "predicted", "-j1", "--gpu", "H100"])
    capsys.readouterr()

    assert main(["compare", "before", "slower"]) == 1
    assert "+10.0%  REGRESSION" in capsys.readouterr().out
    assert main(["compare", "before", "slower", "--threshold", "15"]) == 0
    assert main(["compare", "slower", "before"]) == 0
    assert main(["compare", "before", "alike"]) == 0
    assert main(["compare", "before", "predicted"]) == 2


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_killing_the_tuner_loses_no_finished_problem_and_leaves_no_child(library, number):
    # Only the last problem, which is the lightest, can run the candidate that hangs.
    Path("work.csv").write_text("m,n,k,count\n40,72,264,3\n30,72,264,2\n1,72,264,1\n")
    program = """
import signal
from pathlib import Path
from fake_library import FakeLibrary, fake
from warploom.cli.tune_run import Options, run
signal.signal(signal.SIGINT, signal.default_int_handler)
library = FakeLibrary([fake(100), fake(101, does="hang", most_m=1)], log=Path("log"))
raise SystemExit(run(["work.csv"], Path("out"), Options(jobs=1, time_limit_s=600), library))
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(TESTS), *sys.path])}
    with subprocess.Popen([sys.executable, "-c", program], env=environment) as tuner:
        try:
            wait_for(lambda: library.noted("hanging"))
            children = psutil.Process(tuner.pid).children()
            tuner.send_signal(number)
            assert tuner.wait(60) == (-9 if number == signal.SIGKILL else 130)
        finally:
            tuner.kill()

    def ended(child):
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert len(children) == 2
    wait_for(lambda: all(map(ended, children)))
    if number != signal.SIGKILL:
        assert sorted(entry.problem.m for entry in entries()) == [30, 40]
    library.log.unlink()
    assert tune("--no-grid") == 0
    assert [line.split()[0] for line in library.noted("open")] == ["1"]
    assert sorted(entry.problem.m for entry in entries()) == [1, 30, 40]
