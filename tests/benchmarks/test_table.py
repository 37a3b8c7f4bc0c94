from dataclasses import replace

from benchmarks.speed.table import report
from warploom.ir.dtypes import e4m3, f16
from warploom.operators.dot.problem import Dot
from warploom.operators.matmul.problem import Matmul
from warploom.tuning.health import Health
from warploom.tuning.scores import BenchRun, Row

HEALTH = Health("NVIDIA H100", (9, 0), 132, 700.0, 3.0, 1.0)


def row(group, m, ratio, **rest):
    times = {"tuned_us": 10, "untuned_us": 20, "peer_us": 10 * ratio, "floor_us": 9}
    return Row(Matmul(m, 8, 8), f"m={m}", group, tuned_config="x()", **times, **rest)


def cells(text, first):
    (line,) = (line for line in text.splitlines() if line.startswith(f"| {first} |"))
    return [cell.strip() for cell in line.split("|")[1:-1]]


def text_of(*runs):
    return report([BenchRun("warploom bench", [HEALTH, HEALTH], list(rows)) for rows in runs])


def groups_of(*runs):
    return text_of(*runs).split("###")[0]


def test_a_group_meets_its_target_only_on_both_the_mean_and_the_worst_row():
    met = cells(groups_of([row("large", 1, 1.21), row("large", 2, 1.0)]), "large")
    missed = cells(groups_of([row("large", 1, 2.0), row("large", 2, 0.95)]), "large")

    assert met == ["large", "2", "1.10", "1.00", "0.55", "0.50", "1.00 / 0.96", "yes", "90%"]
    assert missed[-2] == "no"


def test_a_failed_row_misses_the_target_and_is_listed_with_the_losses():
    failed = Row(Matmul(3, 8, 8), "m=3", "large", faults=["wrong"])

    groups, losses = text_of([row("large", 1, 2), row("large", 2, 0.99), failed]).split(
        "### Losses"
    )

    assert cells(groups, "large")[1::6] == ["3 (1 failed)", "no"]
    assert [name in losses for name in ("m=1", "m=2", "m=3")] == [False, True, True]


def test_float32_must_also_be_as_accurate_as_its_peer():
    fast = row("float32", 1, 2.5, error=2e-7, peer_error=5e-7)

    assert cells(groups_of([fast]), "float32")[-2] == "yes"
    assert cells(groups_of([replace(fast, error=6e-7)]), "float32")[-2] == "no"


def test_an_fp8_dot_is_judged_against_our_float16_one():
    def dot(m, dtype, time_us):
        return Row(Dot(m, 1024, dtype, dtype), "", untuned_us=time_us, floor_us=1, spread=0.02)

    text = text_of([dot(64, f16, 2), dot(64, e4m3, 2.02), dot(8192, f16, 12), dot(8192, e4m3, 7)])

    assert cells(text, "64x1024")[3:] == ["0.99", "1.00", "", "yes"]
    assert cells(text, "8192x1024")[3::3] == ["1.71", "no"]


def test_a_later_run_replaces_a_row_and_names_stay_text():
    text = groups_of([row("large", 1, 0.5)], [row("large", 1, 1.5), row("a|<b>", 2, 1)])

    assert cells(text, "large")[1:3] == ["1", "1.50"]
    assert r"| a\|\<b> |" in text
