"""Tuning on a real Dask scheduler and two worker processes, whose cards are fakes."""

import contextlib
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from fake_library import FakeLibrary, fake

from warploom.errors import Error
from warploom.library import H100
from warploom.operators.matmul.problem import Matmul
from warploom.tuning import cluster, workflow
from warploom.tuning.folder import Folder
from warploom.tuning.results import Method, Task

distributed = pytest.importorskip("distributed")


@pytest.fixture
def scheduler():
    with distributed.LocalCluster(
        n_workers=0, host="127.0.0.1", scheduler_port=0, dashboard_address="127.0.0.1:0"
    ) as local:
        yield local


@contextlib.contextmanager
def worker(address, folder):
    options = "--host 127.0.0.1 --dashboard-address 127.0.0.1:0 --no-dashboard --no-nanny"
    path = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    with subprocess.Popen(
        [sys.executable, "-m", "dask", "worker", address, "--nthreads", "1", *options.split()],
        env=os.environ | {"PYTHONPATH": path, "DASK_TEMPORARY_DIRECTORY": str(folder)},
        stderr=subprocess.DEVNULL,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_late_worker_is_used_and_one_killed_mid_search_loses_no_problem(scheduler, tmp_path):
    # The heaviest problem alone has a candidate that hangs, which holds its worker in mid-search.
    configs = [fake(100, 120), fake(110, 100), fake(120, does="hang", most_m=1)]
    library = FakeLibrary(configs, log=tmp_path / "log")
    tasks = [Task(Matmul(m, 72, 264), 100 - m, method=Method(time_limit_s=2)) for m in range(1, 9)]
    folder, address = Folder(tmp_path / "out"), scheduler.scheduler_address
    folder.create()
    over, killed = threading.Event(), []

    def kill_the_worker_that_hangs(workers):
        while not library.noted("hanging"):
            if over.wait(0.02):
                return
        pid = next(int(line[2:]) for line in library.noted("open") if line.startswith("1 "))
        workers[pid].kill()
        killed.append(pid)

    with contextlib.ExitStack() as stack:
        one = stack.enter_context(worker(address, tmp_path))
        executor = stack.enter_context(
            contextlib.closing(cluster.DaskExecutor(address, library, jobs=1))
        )
        # Workers start at their own pace, so the second joins after the tuner has connected.
        other = stack.enter_context(worker(address, tmp_path))
        scheduler.wait_for_workers(2, timeout=120)
        killer = threading.Thread(
            target=kill_the_worker_that_hangs, args=({one.pid: one, other.pid: other},)
        )
        killer.start()
        try:
            list(workflow.bench(tasks, folder, executor, library))
        finally:
            over.set()
            killer.join()

    assert [worker.gpu for worker in executor.workers] == [H100, H100]
    results = Folder(folder.path).results.values()
    assert {result.problem.m: result.winner for result in results} == dict.fromkeys(
        range(1, 9), fake(110, 100)
    )
    searchers = {int(line[2:]) for line in library.noted("open") if line.startswith("1 ")}
    assert len(killed) == 1 and searchers == {one.pid, other.pid}


def test_a_scheduler_with_no_workers_is_refused(scheduler, monkeypatch):
    monkeypatch.setattr(cluster, "NO_WORKERS_S", 0.2)
    with pytest.raises(Error, match="has had no worker"):
        cluster.DaskExecutor(scheduler.scheduler_address, FakeLibrary())


def test_a_malformed_address_is_refused():
    with pytest.raises(Error, match="cannot reach a Dask scheduler"):
        cluster.DaskExecutor("nonsense://127.0.0.1", FakeLibrary())


def test_a_missing_dask_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(Error, match=r"warploom\[cluster\]"):
        cluster.DaskExecutor("unused", FakeLibrary())
