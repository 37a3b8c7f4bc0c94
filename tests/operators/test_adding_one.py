"""An operator in a folder of its own is served by all of Warploom, with no other edit."""

import numpy as np
import pytest
from toy_operator.api import pick
from toy_operator.problem import Pick

import warploom as wl
from warploom import cli, dispatch, workloads
from warploom.library import H100
from warploom.tuning import bench
from warploom.tuning.scores import Row

TABLE = np.arange(6 * 70, dtype=np.float32).reshape(6, 70)


@pytest.fixture
def workload(tmp_path):
    path = tmp_path / "picks.csv"
    path.write_text("picks,length,rows,dtype,count\n12,70,6,f32,3\n")
    return path


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_it_returns_both_outputs(dtype):
    index = np.array([5, 0, 5], dtype)
    picked, sums = pick(TABLE[:, ::-1], index)
    np.testing.assert_array_equal(picked, TABLE[index, ::-1])
    np.testing.assert_array_equal(sums, TABLE[index].sum(1))


def test_a_bad_index_is_refused_on_every_call():
    torch = pytest.importorskip("torch")
    table = torch.from_numpy(TABLE)
    pick(table, torch.tensor([5]))
    with pytest.raises(wl.Error, match="outside the table's 6 rows"):
        pick(table, torch.tensor([6]))
    with pytest.raises(wl.Error, match=r"`index`: the element type float32 .* int32, int64"):
        pick(table, torch.tensor([1.0]))


def test_it_is_read_from_csv(workload):
    (entry,) = workloads.read(workload).entries
    assert (entry.problem, entry.count) == (Pick(12, 70, 6, wl.f32), 3)


def test_its_columns_change_nothing_in_another_operators_table(tmp_path):
    (tmp_path / "old.csv").write_text("m,n,k,picks\n8,8,8,3\n")
    assert len(workloads.read(tmp_path / "old.csv").entries) == 1


def test_it_tunes_appears_in_the_report_and_is_served(workload, tmp_path, monkeypatch, capsys):
    folder = tmp_path / "tuned"
    assert cli.main(["tune", str(workload), "-o", str(folder), "--gpu", "H100"]) == 0
    assert "pick 12x70x6 f32" in (folder / "report.html").read_text()

    monkeypatch.setenv("WARPLOOM_TUNING", str(folder))
    assert dispatch.choose(Pick(12, 70, 6, wl.f32), H100).source == "user"
    capsys.readouterr()
    assert cli.main(["which", str(workload), "--gpu", "H100"]) == 0
    assert "blocks(threads=2048): 2048 threads are too many" in capsys.readouterr().out


def test_it_is_timed_beside_its_baseline():
    pytest.importorskip("torch")
    settings = bench.BenchOptions(rounds=1, iterations=1)
    row = bench.measure(Row(Pick(3, 40, 6), "toy"), H100, settings, "cpu")
    assert (row.faults, row.notes, row.peer) == ([], [], "torch")
    assert row.untuned_us and row.error < 1e-5


def test_it_is_explained():
    explanation = wl.explain(pick, TABLE, np.zeros(500, np.int32), gpu="H100")
    assert "pick 500x70x6 f32, by blocks(threads=64)" in str(explanation)
