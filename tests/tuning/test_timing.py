import itertools

import pytest

from warploom.ir.dtypes import e4m3, f32
from warploom.operators.dot.problem import Dot
from warploom.operators.matmul.problem import Matmul
from warploom.tuning.health import Health, measure_health
from warploom.tuning.timing import (
    benchmark,
    fastest,
    graph_clock,
    host_clock,
    interleave,
    prepare,
    rotate,
)

SOUND = Health("NVIDIA H100", (9, 0), 132, 700.0, 3.0, 1.0, 1400, 60, ("power cap",))


@pytest.mark.parametrize("order", [(100, 110), (110, 100)])
@pytest.mark.parametrize(
    "drift",
    [lambda t: 1 + 0.2 * t / 13, lambda t: 1.2 - 0.2 * t / 13]
    + [lambda t, at=at: 1.2 if t >= at else 1 for at in range(1, 14)],
)
def test_a_drifting_clock_does_not_change_the_winner(order, drift):
    ticks = itertools.count()
    laps = {true: lambda true=true: true * drift(next(ticks)) for true in order}

    timings = interleave(laps, rounds=7)

    assert fastest(timings) == 100
    assert timings[110].median_us / timings[100].median_us == pytest.approx(1.1, abs=0.02)


def test_each_round_starts_one_contender_further_along():
    turns = []

    interleave({name: lambda name=name: turns.append(name) or 1.0 for name in "abc"}, rounds=3)

    assert "".join(turns) == "abc" + "bca" + "cab"


def test_one_disturbed_round_moves_no_median():
    samples = iter([10, 10, 10, 90, 10, 10, 10])

    timings = interleave({"noisy": lambda: next(samples), "quiet": lambda: 20.0})

    assert timings["noisy"].median_us == pytest.approx(10)
    assert timings["quiet"].median_us == pytest.approx(20)


def test_a_lap_is_whole_passes_that_fill_the_span():
    counts = []

    def clock(calls, count):
        counts.append(count)
        return lambda: 10.0

    prepare([lambda: None] * 3, span_us=1000, clock=clock)

    assert counts[-1] == 99


def test_warm_up_and_iterations_do_what_they_say():
    made = []
    calls = [lambda index=index: made.append(index) for index in range(3)]

    benchmark({"x": calls}, rounds=1, warmup=2, iterations=4, clock=host_clock)

    assert made == [0, 1] + 2 * [0, 1, 2, 0]


@pytest.mark.parametrize(("period", "order"), [(0, "abab"), (1, "a-b-a-b-"), (2, "ab-ab-")])
def test_a_spacer_follows_every_so_many_calls(period, order):
    made = []
    a, b, spacer = (lambda letter=letter: made.append(letter) for letter in "ab-")

    rotate([a, b], 4, spacer, period)

    assert "".join(made) == order


@pytest.mark.gpu
def test_the_spacers_own_time_is_taken_off():
    import torch

    cell = torch.zeros(1, device="cuda")
    laps = {way: graph_clock([cell.neg_], 500, way) for way in ("chained", "apart")}

    timings = interleave(laps)

    # PyTorch's kernels never overlap, so they are no slower apart. Left in, the time would double.
    assert timings["apart"].median_us < 1.5 * timings["chained"].median_us


def test_a_slow_or_hot_card_is_unhealthy():
    slow = Health("NVIDIA H100", (9, 0), 132, 180.0, 3.0, 1.0)
    hot = Health("NVIDIA H100", (9, 0), 132, 700.0, 3.0, 1.0, 900, 90, ("power brake",))

    assert (SOUND.faults, slow.faults, hot.faults) == ([], ["under 396 TFLOP/s"], ["power brake"])
    assert "UNHEALTHY" in str(hot)


def test_the_floor_is_the_largest_of_arithmetic_memory_and_a_launch():
    cube_us = 2 * 8192**3 / 700e6

    assert SOUND.floor_us(Matmul(8192, 8192, 8192)) == pytest.approx(cube_us)
    assert SOUND.floor_us(Matmul(8192, 8192, 8192, a=e4m3, b=e4m3)) == pytest.approx(cube_us / 2)
    assert SOUND.floor_us(Matmul(8192, 8192, 8192, a=f32, b=f32)) == pytest.approx(cube_us * 6)
    assert SOUND.floor_us(Dot(1000, 3000)) == pytest.approx(4.0, rel=1e-3)
    assert SOUND.floor_us(Matmul(8, 8, 8)) == 1.0


@pytest.mark.gpu
def test_a_graph_lap_runs_its_calls_inside_its_time():
    import torch

    small, large = (torch.zeros(size << 20, device="cuda") for size in (64, 256))
    laps = {x.numel(): graph_clock([lambda x=x: x.add_(1)], 3) for x in (small, large)}

    timings = interleave(laps, rounds=5)

    assert small[0].item() == 1 + 3 * 5
    # No card moves 10 TB/s, and whatever shares this one only adds time.
    assert all(timing.median_us > 8 * count / 10e6 for count, timing in timings.items()), timings


@pytest.mark.gpu
def test_health_reads_the_card():
    health = measure_health(0.1)

    assert health.sm_mhz, f"NVML gave no clock: {health}"
    assert health.launch_us < health.floor_us(Matmul(4096, 4096, 4096)), str(health)
