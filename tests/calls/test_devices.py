"""Threads and devices, against a driver with two cards that record launches."""

import concurrent.futures
import warnings

import fake_driver
import numpy as np
import pytest
from fake_driver import array

import warploom as wl
from warploom import calls, dispatch, runtime
from warploom.calls import programs
from warploom.library import Config


@pytest.fixture
def fake():
    def forget():
        calls.forget()
        dispatch.gpu_at.cache_clear()

    forget()
    with fake_driver.installed() as installed:
        yield installed
    forget()


def operands(device, m=256):
    return array(wl.bf16, (m, 128), device), array(wl.bf16, (256, 128), device)


def test_a_new_threads_first_call_works(fake):
    x, weight = operands(0)
    wl.linear(x, weight)
    first = len(fake.launches)
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        thread.submit(wl.linear, x, weight).result()
    assert len(fake.launches) == 2 * first > 0


def test_operands_on_another_card_run_there_and_leave_the_current_one(fake):
    for device in 0, 1:
        fake.launches.clear()
        with runtime.on_device(1 - device):
            result = wl.linear(*operands(device))
            assert fake.current_device == 1 - device
        assert {launch.device for launch in fake.launches} == {result.device} == {device}


def test_operands_on_two_devices_are_refused_naming_both(fake):
    with pytest.raises(wl.Error, match="`x` is on cuda:0 and `weight` is on cuda:1"):
        wl.linear(operands(0)[0], operands(1)[1])
    with pytest.raises(wl.Error, match="`x` is on cuda:0 and `bias` is on the host"):
        wl.linear(*operands(0), np.zeros(256, np.float32))
    assert not fake.launches


def test_an_empty_result_launches_nothing(fake):
    assert wl.linear(*operands(0, m=0)).shape == (0, 256)
    assert not fake.launches and not fake.modules


def test_a_new_row_count_compiles_and_loads_nothing(fake):
    wl.linear(*operands(0, m=256))
    before = runtime.compile_count(), len(fake.modules)
    wl.linear(*operands(0, m=250))
    assert (runtime.compile_count(), len(fake.modules)) == before


def test_a_missing_driver_is_one_clear_message(fake):
    x, weight = operands(0)
    with fake_driver.missing(), pytest.raises(wl.Error, match="no NVIDIA driver was found"):
        wl.linear(x, weight)


def test_a_large_problem_on_the_plain_kernel_warns_once(fake, monkeypatch):
    monkeypatch.setattr(dispatch, "serve", lambda problem, gpu, build: build(Config("plain")))
    monkeypatch.setattr(programs, "_warned", set())
    with warnings.catch_warnings(record=True, action="always") as caught:
        for m in 256, 1 << 16, 1 << 17:
            wl.linear(*operands(0, m))
    (warning,) = caught
    assert "65536x256x128 bf16 nt runs on the plain kernel" in str(warning.message)
    assert warning.filename == __file__


@pytest.mark.parametrize("kind", [fake_driver.GREEN, fake_driver.OWN], ids=["green", "own"])
def test_a_call_stays_in_the_current_context_of_its_card(fake, kind):
    x, weight = operands(1)
    wl.linear(x, weight)
    for device, expected in (1, kind), (0, 0):
        fake.launches.clear()
        with fake.context(device, kind):
            wl.linear(x, weight)
        assert {(launch.device, launch.context) for launch in fake.launches} == {(1, expected)}


def test_a_call_that_would_wait_is_refused_during_a_capture(fake):
    x, weight = operands(0)
    fake.capturing.add(0)
    with pytest.raises(wl.Error, match="a graph is being captured"):
        wl.linear(x, weight)
    assert not fake.launches and not fake.events
