"""What the simulator refuses to start, and what it stops."""

import numpy as np
import pytest

import warploom as wl
from warploom import isa


@wl.kernel
def fill(x: wl.tensor(wl.u8, "N"), laps: wl.i32):
    for _ in wl.loops(lap=laps):
        x[0] = 1


def test_arrays_past_the_size_limit_are_refused_before_anything_runs():
    x = np.zeros(2**28 + 1, np.uint8)  # never touched, so it takes no memory

    with pytest.raises(wl.SimulationError, match=r"too large to simulate.* limit is 256 MiB"):
        wl.simulate(fill.trace(), x, 1)

    assert x[0] == 0


def test_work_past_the_step_limit_is_refused_before_anything_runs():
    x = np.zeros(1, np.uint8)

    with pytest.raises(wl.SimulationError, match=r"too large to simulate.* limit is 30,000,000"):
        wl.simulate(fill.trace(), x, 2**31 - 1)
    with pytest.raises(wl.SimulationError, match="limit is 500"):
        wl.simulate(fill.trace(), x, 100, max_steps=500)

    assert x[0] == 0
    wl.simulate(fill.trace(), x, 100, max_steps=5000)
    assert x[0] == 1


def test_a_huge_grid_is_refused():
    @wl.kernel
    def idle():
        isa.launch(2**30, threads=32)

    with pytest.raises(wl.SimulationError, match="too large to simulate"):
        wl.simulate(idle.trace())


def test_a_large_product_of_host_arrays_is_refused():
    a = np.zeros((4096, 4096), wl.bf16.numpy)
    with pytest.raises(wl.SimulationError, match=r"takes up to .* multiply-adds"):
        wl.matmul(a, a)


@pytest.mark.parametrize("checks", [True, False])
def test_a_kernel_that_never_ends_is_stopped_with_a_report(reports, checks):
    @wl.kernel
    def spin(laps, *, slip):
        isa.launch(1, threads=64)
        count = wl.alloc(wl.i32)
        count[()] = laps[int(slip)]
        with isa.role("spinner", warps=range(1, 2)):
            for _ in wl.loops(lap=count[()]):  # !
                isa.sync_warp()

    laps = np.array([10, 2**31 - 1], np.int32)
    says = ["not ended after 20,000 steps", "warp 1 (role 'spinner')", "max_steps"]
    reports(spin, laps, says=says, max_steps=20_000, checks=checks)


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        ((np.zeros(1, np.uint8),), {}, "2 arguments"),
        (([0], 1), {}, "must be a NumPy array or a CPU tensor, not a list"),
        ((np.zeros(1, np.int32), 1), {}, "must be uint8, not int32"),
        ((np.zeros((1, 1), np.uint8), 1), {}, "`x`"),
        ((np.broadcast_to(np.uint8(0), 1), 1), {}, "read-only"),
        ((np.zeros(1, np.uint8), 1.5), {}, "`laps`"),
        ((np.zeros(1, np.uint8), 1), {"sms": 0}, "`sms` is a positive integer"),
        ((np.zeros(1, np.uint8), 1), {"max_steps": 1e9}, "`max_steps` is a positive integer"),
    ],
)
def test_bad_arguments_are_refused_with_the_cause(arguments, options, cause):
    with pytest.raises(wl.Error, match=cause):
        wl.simulate(fill.trace(), *arguments, **options)


@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
def test_a_tensor_with_no_memory_is_refused():
    torch = pytest.importorskip("torch")
    with torch._subclasses.FakeTensorMode():
        fake = torch.zeros(1, dtype=torch.uint8)

    with pytest.raises(wl.Error, match="no memory of its own"):
        wl.simulate(fill.trace(), fake, 1)


def test_an_array_that_only_the_call_holds_lives_through_it(capsys):
    @wl.kernel
    def last(x: wl.tensor(wl.i32, "N")):
        isa.launch(1, threads=1)
        wl.printf("%d", x[x.shape[0] - 1])

    wl.simulate(last.trace(), np.full(2**24, 7, np.int32))  # large, so freeing it unmaps it
    assert capsys.readouterr().out == "7"


def test_a_kernel_must_be_traced_first():
    with pytest.raises(wl.Error, match=r"kernel\.trace"):
        wl.simulate(fill, np.zeros(1, np.uint8), 1)
