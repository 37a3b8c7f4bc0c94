import csv

import pytest

from warploom.errors import Error
from warploom.operators.conv.problem import Conv2d
from warploom.operators.dot.problem import Dot
from warploom.operators.matmul.problem import Matmul
from warploom.tuning.health import Health
from warploom.tuning.scores import Ratios, Recorder, Row, read_run, summarise

HEALTH = Health("NVIDIA H100", (9, 0), 132, 700.0, 3.0, 1.0, 1400, 60, ("power cap",))
ROWS = [
    Row(Matmul(8, 8, 8), "a", "g", tuned_us=1, untuned_us=8, peer_us=4, tuned_config="x()"),
    Row(Dot(8, 8), "b", "dot", untuned_us=4, floor_us=3, notes=["no peer"]),
    Row(Matmul(8, 8, 9), "c", "g", tuned_us=4, untuned_us=8, peer_us=1, others_us={"torch": 1.0}),
    Row(Conv2d(1, (4, 4), 8, 8, (3, 3)), "d", "g", peer_us=1, faults=["wrong result"]),
]


def test_a_group_has_the_geometric_mean_and_the_worst_of_its_timed_rows():
    products, dots = summarise(ROWS)

    assert (products.name, products.rows, products.failed) == ("g", 3, 1)
    assert products.tuned == Ratios(pytest.approx(1), 0.25)
    assert products.untuned == Ratios(pytest.approx(0.25), 0.125)
    assert (dots.untuned, dots.of_limit.worst) == (None, 0.75)


def test_each_row_is_on_disk_as_soon_as_it_is_added(tmp_path):
    json_path, csv_path = tmp_path / "a.jsonl", tmp_path / "a.csv"
    with Recorder(json_path, csv_path, "warploom bench") as recorder:
        recorder.add(HEALTH)
        for count, row in enumerate(ROWS, 1):
            recorder.add(row)

            recording = read_run(json_path)
            assert (recording.health, recording.rows) == ([HEALTH], ROWS[:count])
            assert len(list(csv.DictReader(csv_path.read_text().splitlines()))) == count


def test_a_line_that_was_cut_short_loses_no_other(tmp_path):
    path = tmp_path / "a.jsonl"
    with Recorder(path, None, "") as recorder:
        recorder.add(ROWS[0])
        recorder.add(ROWS[1])
    path.write_text(path.read_text()[:-20])

    assert read_run(path).rows == ROWS[:1]


def test_a_run_with_no_result_leaves_the_earlier_file(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text("earlier")

    with Recorder(path, None, ""):
        pass

    assert path.read_text() == "earlier"


def test_a_name_from_a_users_file_is_no_formula(tmp_path):
    path = tmp_path / "a.csv"
    with Recorder(None, path, "") as recorder:
        recorder.add(Row(Dot(1, 1), "x", "=SUM(A1),2"))

    (row,) = csv.DictReader(path.read_text().splitlines())

    assert row["group"] == "'=SUM(A1),2"


@pytest.mark.parametrize("text", ["", "m,n,k\n", "[]\n", '{"format": 1}\n{"kind": "row"}\n'])
def test_another_kind_of_file_is_refused(tmp_path, text):
    (tmp_path / "a").write_text(text)

    with pytest.raises(Error, match="is not a file that"):
        read_run(tmp_path / "a")


def test_a_path_that_cannot_be_written_is_refused_before_any_timing(tmp_path):
    with pytest.raises(Error, match="there is no folder"):
        Recorder(tmp_path / "missing" / "a.jsonl", None, "")
