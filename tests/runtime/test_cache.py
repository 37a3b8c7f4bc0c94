import multiprocessing
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from warploom.runtime import cache


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("WARPLOOM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def never():
    raise AssertionError("the entry was built again")


def build_shared_and_own(number, start, log):
    def build():
        with open(log, "a") as file:
            file.write("built\n")
        time.sleep(0.2)
        return b"shared" * 100_000

    start.wait()
    assert cache.fetch(["shared"], build) == b"shared" * 100_000
    cache.fetch(["own", str(number)], lambda: bytes([number]))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_eight_processes_build_one_entry_once_and_lose_none_of_their_own(folder, tmp_path):
    context = multiprocessing.get_context("fork")
    start, log = context.Barrier(8), tmp_path / "log"
    workers = [context.Process(target=build_shared_and_own, args=(n, start, log)) for n in range(8)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()

    assert [worker.exitcode for worker in workers] == [0] * 8
    assert log.read_text() == "built\n"
    assert [cache.fetch(["own", str(n)], never) for n in range(8)] == [bytes([n]) for n in range(8)]
    assert len(list(folder.iterdir())) == 9


def test_threads_build_one_entry_once():
    builds = []

    def build():
        builds.append(time.sleep(0.1))
        return b"value"

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: cache.fetch(["key"], build), range(4)))

    assert (results, len(builds)) == ([b"value"] * 4, 1)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data[: len(data) // 2],
        lambda data: data[:500] + bytes([data[500] ^ 1]) + data[501:],
    ],
    ids=["emptied", "a byte short", "halved", "a flipped bit"],
)
def test_a_damaged_entry_is_rebuilt(folder, damage):
    cache.fetch(["key"], lambda: os.urandom(1000))
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))

    assert cache.fetch(["key"], lambda: b"again") == b"again"
    assert cache.fetch(["key"], never) == b"again"


def test_an_entry_under_anothers_name_is_not_believed(folder):
    cache.fetch(["one"], lambda: b"1")
    (one,) = folder.iterdir()
    cache.fetch(["two"], lambda: b"2")
    (two,) = set(folder.iterdir()) - {one}
    two.replace(one)

    assert cache.fetch(["one"], lambda: b"1") == b"1"


def test_keys_differ_when_their_parts_do():
    assert cache.fetch(["ab", "c"], lambda: b"1") != cache.fetch(["a", "bc"], lambda: b"2")


def test_a_failed_build_leaves_nothing_behind(folder):
    with pytest.raises(AssertionError):
        cache.fetch(["key"], never)

    assert not list(folder.iterdir())
    assert cache.fetch(["key"], lambda: b"value") == b"value"


def test_a_read_only_folder_serves_what_it_has_and_warns_once(folder, monkeypatch):
    cache.fetch(["old"], lambda: b"old")
    folder.chmod(0o555)
    if os.access(folder, os.W_OK):  # root is not bound by permissions

        def denied(*arguments, **named):
            raise PermissionError(13, "Permission denied")

        for function in "mkdir", "open", "replace", "utime":
            monkeypatch.setattr(os, function, denied)

    with pytest.warns(UserWarning, match="cannot write the kernel cache") as caught:
        results = [cache.fetch([name], name.encode) for name in ("new", "newer")]
        results.append(cache.fetch(["old"], never))
    monkeypatch.undo()
    folder.chmod(0o755)

    assert results == [b"new", b"newer", b"old"]
    assert len(caught) == 1


def test_a_folder_that_cannot_exist_still_gives_results(folder):
    folder.write_text("a file")

    with pytest.warns(UserWarning, match="WARPLOOM_CACHE"):
        assert cache.fetch(["key"], lambda: b"value") == b"value"


def test_trimming_drops_the_longest_unused_and_spares_other_files(folder):
    for name in "abc":
        cache.fetch([name], lambda: os.urandom(1000))
    Path(folder, "notes.entry").write_bytes(bytes(5000))
    for path in folder.iterdir():
        os.utime(path, (1, 1))
    kept = {name: cache.fetch([name], never) for name in "ac"}

    cache.trim(2500)

    assert {name: cache.fetch([name], never) for name in "ac"} == kept
    assert cache.fetch(["b"], lambda: b"again") == b"again"
    assert Path(folder, "notes.entry").exists()
