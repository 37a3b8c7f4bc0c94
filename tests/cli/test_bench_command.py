"""The command's options and output. The measurements are made up: tests/tuning has real ones."""

from dataclasses import replace

import pytest

from warploom import runtime
from warploom.cli import main
from warploom.operators.matmul.problem import Matmul
from warploom.tuning import bench
from warploom.tuning.health import Health
from warploom.tuning.scores import read_run

HEALTH = Health("NVIDIA H100", (9, 0), 132, 700.0, 3.0, 1.0)
WORKLOAD = "group,m,n,k\nbig,64,64,64\nbig,256,64,64\nsmall,8,8,8\n"


@pytest.fixture
def asked(monkeypatch, tmp_path):
    """Runs commands on a card where ours takes 32 us, the peer `m`, and 13 rows go wrong."""
    calls = []

    def made_up(rows, settings):
        calls.append(([row.problem for row in rows], settings))
        yield HEALTH
        for row in rows:
            if row.problem.m == 13:
                yield replace(row, faults=["wrong result"])
                continue
            tuned = {"tuned_us": 16.0, "tuned_config": "x()"} if settings.folders else {}
            yield replace(row, untuned_us=32.0, peer_us=row.problem.m, floor_us=8.0, **tuned)
        yield HEALTH

    monkeypatch.setattr(bench, "bench", made_up)
    monkeypatch.delenv("WARPLOOM_TUNING", raising=False)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "w.csv").write_text(WORKLOAD)
    return calls


def last_lines(capsys, count):
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()[-count:]]


def test_groups_end_with_their_mean_and_worst_row(asked, capsys):
    assert main(["bench", "w.csv"]) == 0

    assert last_lines(capsys, 2) == ["big 2 4.00 / 2.00 25%", "small 1 0.25 / 0.25 25%"]


def test_a_tuning_folder_adds_a_column_beside_the_untuned_one(asked, capsys, monkeypatch):
    monkeypatch.setenv("WARPLOOM_TUNING", "tuned")

    main(["bench", "w.csv", "--group", "big"])

    assert last_lines(capsys, 2) == [
        "group rows tuned untuned of limit",
        "big 2 8.00 / 4.00 4.00 / 2.00 50%",
    ]


def test_hipblaslt_flags_are_column_major_and_mix_with_ours(asked, capsys):
    flags = "-m 768 -n 48 --quick -k 320 --transA T -r bf16_r --bias_vector -i 40 --rotating 0"

    assert main(["bench", *flags.split(), "--rounds", "9", "--device=1"]) == 0

    ((problems, settings),) = asked
    assert problems == [Matmul(48, 768, 320, bias=True)]
    assert settings == bench.BenchOptions(
        device=1, rounds=9, iterations=40, cover_bytes=0, quick=True
    )
    assert "M=768 N=48 K=320" in capsys.readouterr().out


def test_a_flag_overrides_a_template(asked, tmp_path):
    template = "Bench:\n  TestConfig: {ColdIter: 5, Iter: 40}\n  ProblemSizes: [[8, 8, 1, 8]]\n"
    (tmp_path / "t.yaml").write_text(template)

    main(["bench", "t.yaml", "-i", "3"])

    assert (asked[0][1].warmup, asked[0][1].iterations) == (5, 3)


def test_a_failed_row_is_reported_and_the_rest_are_kept(asked, capsys, tmp_path):
    (tmp_path / "w.csv").write_text("m,n,k\n13,8,8\n64,8,8\n")

    assert main(["bench", "w.csv", "--json", "out.jsonl"]) == 1

    assert "FAILED: wrong result" in capsys.readouterr().out
    assert [row.untuned_ratio for row in read_run(tmp_path / "out.jsonl").rows] == [None, 2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "there is nothing to time"),
        (
            ["w.csv", "--group", "big,tiny"],
            "'tiny' is no group of these problems: theirs are 'big'",
        ),
        (["missing.csv"], "missing.csv"),
        (["-m", "many"], "many"),
        (["w.csv", "--csv", "nowhere/out.csv"], "there is no folder nowhere"),
        (["w.csv", "--csv", "w.csv"], "w.csv is one of the workload files"),
    ],
)
def test_bad_input_is_refused_before_any_timing(asked, capsys, arguments, message):
    assert main(["bench", *arguments]) == 2

    assert message in capsys.readouterr().err
    assert asked == []


def test_a_machine_with_no_gpu_gets_one_message_and_keeps_its_results(
    capsys, monkeypatch, tmp_path
):
    monkeypatch.setattr(runtime, "device_count", lambda: 0)
    (tmp_path / "out.jsonl").write_text("earlier")

    assert main(["bench", "-m", "64", "--json", str(tmp_path / "out.jsonl")]) == 2

    assert capsys.readouterr().err.startswith("error: timing needs an NVIDIA GPU")
    assert (tmp_path / "out.jsonl").read_text() == "earlier"
