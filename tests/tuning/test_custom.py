"""`wl.tune`, on a kernel whose parameters say how it behaves."""

import numpy as np
import pytest
from fake_library import FakeLibrary, without_children

import warploom as wl
from warploom import isa, runtime
from warploom.tuning import custom, custom_runner

SIZE = 200


@wl.kernel
def accumulate(x, alpha, y, *, threads, covered):
    isa.launch(wl.ceil_div(x.shape[0], threads), threads=threads)
    i = isa.block_index() * threads + isa.thread_index()
    with wl.when(i < wl.minimum(x.shape[0], covered)):
        y[i] += alpha * x[i]


def schedule(threads, covered=1 << 30):
    if threads % 32:
        raise wl.ScheduleError("threads come in warps.")
    x, y = wl.tensor(wl.f32, "N", strides=(2,)), wl.tensor(wl.f32, "N")
    return accumulate.trace(x, wl.f32, y, threads=threads, covered=covered)


def arguments():
    return np.arange(2 * SIZE, dtype=np.float32)[::2], 3.0, np.ones(SIZE, np.float32)


EXPECTED = {"y": 1 + 3 * arguments()[0]}


@pytest.fixture
def no_card(monkeypatch):
    monkeypatch.setattr(runtime, "device_count", lambda: 0)


@pytest.fixture
def card(monkeypatch):
    """The real arena on CPU tensors: the simulator runs a kernel, and 128 threads is fastest."""
    pytest.importorskip("torch")
    procs, compile = {}, runtime.compile

    def remembering(proc, target):
        kernel = compile(proc, target)
        procs[kernel.cuda] = proc
        return kernel

    class Runner(custom_runner.KernelRunner):
        def lap(self, config, spacing):
            return lambda: 100 + abs(self._kernel(config).launch.threads - 128)

    class Library(FakeLibrary):
        def open(self, work, gpu, method, estimate_us):
            return Runner(work, gpu, "cpu")

    without_children(monkeypatch)
    monkeypatch.setattr(custom, "KernelLibrary", Library)
    monkeypatch.setattr(runtime, "compile", remembering)
    monkeypatch.setattr(runtime, "device_count", lambda: 1)
    monkeypatch.setattr(runtime.Kernel, "__call__", lambda k, *a: wl.simulate(procs[k.cuda], *a))


@pytest.mark.parametrize("expected", [EXPECTED, None])
def test_the_fastest_wins_and_the_callers_arrays_are_untouched(card, expected):
    x, alpha, y = arguments()

    best = wl.tune(schedule, x, alpha, y, space={"threads": [50, 64, 128, 256]}, expected=expected)

    assert (best.parameters, best.time_us) == ({"threads": 128}, pytest.approx(100))
    assert best.kernel.launch.threads == 128
    assert str(best).splitlines() == [
        "threads=128: 100.00 us",
        "threads=64: 164.00 us",
        "threads=256: 228.00 us",
        "threads=50: refused: threads come in warps.",
    ]
    assert (y == 1).all()


def test_a_fast_candidate_that_writes_half_of_the_output_loses(card):
    def halves(threads):
        return schedule(threads, SIZE // 2 if threads == 128 else SIZE)

    best = wl.tune(halves, *arguments(), space={"threads": [128, 64]}, expected=EXPECTED)

    assert best.parameters == {"threads": 64}
    assert "100 of 200 elements of `y` are wrong" in best.trials[1].fault
    with pytest.raises(wl.Error, match="the candidates disagree"):
        wl.tune(halves, *arguments(), space={"threads": [128, 64]})


def test_no_more_than_most_candidates_are_compiled(card):
    space = {"threads": range(32, 300, 32), "covered": [1000, 2000]}

    assert len(wl.tune(schedule, *arguments(), space=space, most=3).trials) == 3


def test_with_no_gpu_the_first_sound_candidate_is_the_answer_and_has_no_time(no_card):
    space = {"threads": [50, 64, 128], "covered": [7, SIZE]}

    best = wl.tune(schedule, *arguments(), space=space, expected=EXPECTED)

    assert (best.parameters, best.time_us) == ({"threads": 64, "covered": SIZE}, None)
    assert "193 of 200 elements" in str(best) and "not timed" in str(best)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"space": [64]}, "maps each parameter"),
        ({"space": {"threads": 64}}, "must list one or more"),
        ({"space": {"threads": range(10**12)}}, "more than 100000"),
        ({"space": {"threads": [50, 70]}}, "none of the 2 candidates.*come in warps"),
        ({"most": 0}, "1 or more"),
        ({"tolerance": float("nan")}, "0 or more"),
        ({"expected": {"x": EXPECTED["y"]}}, r"writes.*'y': \(200,\)"),
        ({"expected": EXPECTED["y"]}, "names each array"),
    ],
)
def test_a_bad_request_is_refused(no_card, options, message):
    with pytest.raises(wl.Error, match=message):
        wl.tune(schedule, *arguments(), **{"space": {"threads": [64]}} | options)


def test_a_function_that_returns_no_program_is_refused(no_card):
    with pytest.raises(wl.Error, match="returned a NoneType"):
        wl.tune(lambda threads: None, *arguments(), space={"threads": [64]})


@pytest.mark.gpu
def test_on_a_gpu_a_candidate_that_faults_costs_only_itself():
    import torch

    @wl.kernel
    def stray(x, alpha, y):
        isa.launch(1, threads=32)
        y[wl.cast(x[1], wl.i64) * (1 << 40)] = alpha

    def either(threads):
        types = wl.tensor(wl.f32, "N", strides=(2,)), wl.f32, wl.tensor(wl.f32, "N")
        return schedule(threads) if threads else stray.trace(*types)

    x, y = torch.arange(2e6, device="cuda")[::2], torch.ones(1_000_000, device="cuda")

    best = wl.tune(either, x, 3.0, y, space={"threads": [0, 32, 256]})
    best.kernel(x, 3.0, y)

    assert best.parameters == {"threads": 256}, str(best)
    assert [bool(trial.fault) for trial in best.trials] == [False, False, True], str(best)
    assert torch.equal(y, 1 + 3 * x)
