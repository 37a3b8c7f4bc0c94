import os
import time

import pytest

from warploom.errors import Error
from warploom.problems import Matmul
from warploom.tuning.isolation import Isolated


@pytest.fixture
def child():
    with Isolated(preload=("warploom.tuning.isolation",)) as child:
        yield child


def test_one_child_serves_calls_until_one_fails(child):
    first, second = (child.call(os.getpid, limit_s=60) for _ in range(2))

    assert first == second != os.getpid()


@pytest.mark.parametrize(
    ("call", "limit_s", "message"),
    [
        ((os._exit, 3), 60, "died, with status 3"),
        ((time.sleep, 600), 0.2, "did not end in 0.2 s"),
        ((int, "x"), 60, "ValueError: invalid literal"),
        ((Matmul, -1, 1, 1), 60, "^m=-1 is outside"),
    ],
)
def test_a_failure_costs_one_call_and_its_process(child, call, limit_s, message):
    before = child.call(os.getpid, limit_s=60)

    with pytest.raises(Error, match=message):
        child.call(*call, limit_s=limit_s)

    assert child.call(os.getpid, limit_s=60) != before
    with pytest.raises(ProcessLookupError):
        os.kill(before, 0)


def test_a_new_child_has_the_present_environment(child, monkeypatch):
    child.call(os.getpid, limit_s=60)
    child.close()
    monkeypatch.setenv("WARPLOOM_TUNING", "somewhere")

    assert child.call(os.getenv, "WARPLOOM_TUNING", limit_s=60) == "somewhere"
