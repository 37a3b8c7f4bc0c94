import dataclasses
import runpy
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import fake_driver
import numpy as np
import pytest
from fake_driver import DEFAULT_SET_ASIDE_BYTES, MIB, array

from warploom import l2, runtime
from warploom.errors import Error, TargetError
from warploom.ir.dtypes import f32, u8
from warploom.lower.launch import Launch

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
IDLE = Launch("idle", (), (), (), (1,), 32, 0, dependent=True)
RESTORED = [DEFAULT_SET_ASIDE_BYTES] * 2


@pytest.fixture
def window(fake, handmade):
    """The window that a launch from this thread gets now."""
    kernel = handmade(IDLE)

    def launch(device=0, stream=0):
        kernel.bind(device, []).launch(stream)
        assert fake.launches[-1].dependent
        return fake.launches[-1].window

    return launch


def test_launches_in_a_scope_get_its_window_on_any_stream_of_its_card(fake, window):
    hot = array(u8, (16 * MIB,), device=1)

    with l2.persist(hot) as grant:
        assert grant == l2.Grant(16 * MIB, 16 * MIB, 16 * MIB, 1.0)
        assert fake.limits == [DEFAULT_SET_ASIDE_BYTES, 16 * MIB]
        assert window(1) == window(1, stream=77) == (hot.address, 16 * MIB, 1.0)
        assert window(0) is None

    assert window(1) is None


def test_an_exception_still_waits_then_releases_then_restores(fake, window):
    with pytest.raises(KeyError), l2.persist(array(u8, (8 * MIB,))):
        fake.events.clear()
        raise KeyError

    assert fake.events == [("synchronize", 0), ("release lines", 0), ("set limit", 0)]
    assert (fake.limits, window(), fake.current_device) == (RESTORED, None, None)


def test_the_limit_is_restored_even_if_waiting_fails(fake, window):
    fake.cuCtxSynchronize = lambda: (fake.CUresult.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,)

    with pytest.raises(Error, match="CAPTURE"), l2.persist(array(u8, (8 * MIB,))):
        pass

    assert (fake.limits, window()) == (RESTORED, None)


def test_nested_scopes_share_the_set_aside_and_the_inner_window_wins(fake, window):
    b, c = array(u8, (20 * MIB,)), array(u8, (20 * MIB,))

    with l2.persist(b):
        with l2.persist(c) as inner:
            assert (inner.granted_bytes, fake.limits[0]) == (10 * MIB, 30 * MIB)
            assert window() == (c.address, 20 * MIB, 0.5)
        assert fake.limits[0] == 20 * MIB
        assert window() == (b.address, 20 * MIB, 1.0)

    assert fake.limits == RESTORED


@pytest.mark.parametrize(
    ("size", "asked", "expected"),
    [
        (8 * MIB, 0, (0, 0, 0, 0.0)),
        (0, None, (0, 0, 0, 0.0)),
        (8 * MIB, 2 * MIB, (2 * MIB, 2 * MIB, 8 * MIB, 0.25)),
        (8 * MIB, 1024 * MIB, (1024 * MIB, 30 * MIB, 8 * MIB, 1.0)),
        (1024 * MIB, None, (1024 * MIB, 30 * MIB, 128 * MIB, 30 / 128)),
    ],
)
def test_what_was_granted_is_reported(fake, window, size, asked, expected):
    with l2.persist(array(u8, (size,)), set_aside_bytes=asked) as grant:
        assert dataclasses.astuple(grant) == expected
        assert (window() or (0, 0, 0.0))[1:] == expected[2:]

    assert fake.limits == RESTORED


def test_the_gaps_of_a_sliced_array_need_no_room(fake):
    with l2.persist(array(f32, (4096, 1024), strides=(4096, 1))) as grant:
        assert (grant.granted_bytes, grant.hit_ratio) == (16 * MIB, 1.0)
        assert grant.window_bytes == (4095 * 4096 + 1024) * 4


def test_scopes_of_two_threads_may_end_in_any_order(fake, window):
    b, c = array(u8, (8 * MIB,)), array(u8, (6 * MIB,))
    entered, first_left = threading.Event(), threading.Event()

    def second():
        outside = window()
        with l2.persist(c):
            entered.set()
            assert first_left.wait(10)
            return outside, window(), fake.limits[0]

    with ThreadPoolExecutor(1) as pool:
        with l2.persist(b):
            seen = pool.submit(second)
            assert entered.wait(10)
            assert (window()[0], fake.limits[0]) == (b.address, 14 * MIB)
        first_left.set()

    assert seen.result() == (None, (c.address, 6 * MIB, 1.0), 6 * MIB)
    assert fake.limits == RESTORED


def test_a_created_stream_has_the_window_for_the_scope_and_then_its_own_again(fake):
    hot = array(u8, (MIB,))
    fake.stream_windows[77] = (4096, 512, 0.5)

    with l2.persist(hot, stream=SimpleNamespace(cuda_stream=77)):
        assert fake.stream_windows[77] == (hot.address, MIB, 1.0)

    assert fake.stream_windows[77] == (4096, 512, 0.5)


def test_neighbours_share_a_window_and_separate_arrays_are_refused_with_advice(fake):
    whole = runtime.describe(array(u8, (4096,)))
    first, second, apart = (
        dataclasses.replace(whole, address=whole.address + start, shape=(1000,))
        for start in (0, 1024, 3000)
    )

    with l2.persist(second, first) as grant:
        assert grant.window_bytes == 2024
    with pytest.raises(Error, match=r"one range.*wl\.l2\.pack.*cache policy"):
        l2.persist(first, apart).__enter__()


def test_bad_requests_are_refused_and_change_nothing(fake):
    hot = array(u8, (MIB,))
    fake.capturing.add(77)
    for arrays, options, message in [
        ((), {}, "at least one array"),
        ((np.zeros(4, np.float32),), {}, "host array"),
        ((hot,), {"set_aside_bytes": -1}, "0 or more"),
        ((hot,), {"set_aside_bytes": 1.5}, "whole number"),
        ((hot,), {"stream": 0}, "only on a created stream"),
        ((hot,), {"stream": "side"}, "stream is a str"),
        ((hot,), {"stream": 77}, "Enter the scope first"),
    ]:
        with pytest.raises(Error, match=message), l2.persist(*arrays, **options):
            pass

    assert not fake.events


def test_a_card_without_the_feature_is_named():
    with fake_driver.installed([fake_driver.H100 | {"MAX_PERSISTING_L2_CACHE_SIZE": 0}]):
        with pytest.raises(TargetError, match=r"cuda:0 .* cannot set L2 aside"):
            l2.persist(array(u8, (MIB,))).__enter__()


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_packed_copies_are_neighbours_and_keep_their_values_and_axis_order(library):
    originals = [
        np.arange(120, dtype=np.float32).reshape(2, 3, 4, 5).transpose(0, 3, 1, 2),
        np.arange(14, dtype=np.float16)[::2],
        np.zeros((0, 3), np.float32),
        np.array(5, np.int32),
    ]
    convert = pytest.importorskip("torch").from_numpy if library == "torch" else np.asarray

    copies = [runtime.describe(copy) for copy in l2.pack(*map(convert, originals))]

    for copy, original in zip(copies, originals, strict=True):
        assert copy.kind.name == library
        np.testing.assert_array_equal(copy.numpy(), original, strict=True)
    assert copies[0].strides == (60, 1, 20, 5)
    assert [copies[n].address - copies[0].address for n in (1, 3)] == [512, 768]


def test_the_benchmarks_kernels_are_right_and_stream_their_loads(capsys):
    script = runpy.run_path(str(BENCHMARKS / "speed" / "l2_reread.py"))
    script["simulate"]()
    assert capsys.readouterr().out.count("right in the simulator") == len(script["POLICIES"])
    for once in False, True:
        ptx = runtime.compile(script["traced"](script["Hints"](once=once), writes=False)).ptx
        assert ("ld.global.L1::no_allocate" in ptx) == once
