"""Fair timing: contenders replay from CUDA graphs, take turns, and share the card's drift."""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from warploom.ir.collector import collector_paused

Call = Callable[[], object]
Lap = Callable[[], float]
"""Runs a fixed list of calls once, and returns the microseconds that a call took on the mean."""
Clock = Callable[[Sequence[Call], int], Lap]
"""Makes the lap of so many calls, taken from the list in rotation."""

Spacing = Literal["chained", "apart", "mixed"]
"""Chained calls run back to back, where a launch of ours overlaps the one before. Calls that are
apart each have a small PyTorch kernel after them, whose own time is taken off. Mixed ones have it
after every other call, so their time is the mean of the two."""

Name = TypeVar("Name", bound=Hashable)

ROUNDS = 7
SPAN_US = 2000.0
_MOST_CALLS = 1000  # capturing costs host time, and more calls than this add no precision
_SPACER_PERIODS = {"chained": 0, "apart": 1, "mixed": 2}


@dataclass(frozen=True, slots=True)
class Timing:
    """Microseconds a call. `spread` is the interquartile range as a fraction of the median."""

    median_us: float
    spread: float


def benchmark(
    contenders: Mapping[Name, Sequence[Call]],
    *,
    rounds: int = ROUNDS,
    warmup: int = 1,
    iterations: int | None = None,
    span_us: float = SPAN_US,
    clock: Clock | None = None,
) -> dict[Name, Timing]:
    """Times each contender, which is a list of calls, one for each rotating set of operands.

    `warmup` untimed calls come first, and at least one, which does any compiling. A round then
    times `iterations` calls of each contender: by default whole passes over its list, for about
    `span_us`.
    """
    laps = {
        name: prepare(calls, warmup=warmup, iterations=iterations, span_us=span_us, clock=clock)
        for name, calls in contenders.items()
    }
    return interleave(laps, rounds)


def prepare(
    calls: Sequence[Call],
    *,
    warmup: int = 1,
    iterations: int | None = None,
    span_us: float = SPAN_US,
    clock: Clock | None = None,
) -> Lap:
    """The lap that `benchmark` makes of one contender, for callers that outlive its failure."""
    clock = clock or graph_clock
    for index in range(max(warmup, 1)):
        calls[index % len(calls)]()
    lap = clock(calls, iterations or len(calls))
    call_us = lap()  # a graph's first replay also uploads it, so it never counts
    if iterations is None:
        passes = int(min(span_us / max(call_us, 1e-3), _MOST_CALLS)) // len(calls)
        if passes > 1:
            lap = clock(calls, passes * len(calls))
            lap()
    return lap


def interleave(laps: Mapping[Name, Lap], rounds: int = ROUNDS) -> dict[Name, Timing]:
    """Runs each lap once a round, starting one further along each time.

    A round's samples are scaled to the median round's speed before medians are taken. Otherwise a
    change of clock in the middle round would fall on some contenders' medians and not on others'.
    """
    names = list(laps)
    if not names:
        return {}
    samples: dict[Name, list[float]] = {name: [] for name in names}
    for round_ in range(rounds):
        first = round_ % len(names)
        for name in names[first:] + names[:first]:
            samples[name].append(max(laps[name](), 1e-6))
    levels = [statistics.geometric_mean(row) for row in zip(*samples.values(), strict=True)]
    usual = statistics.median(levels)

    def summary(raw: list[float]) -> Timing:
        steady = [sample * usual / level for sample, level in zip(raw, levels, strict=True)]
        # Two contenders' scaled samples mirror each other, and one's are constant, so the spread
        # is that of the raw samples.
        return Timing(statistics.median(steady), _spread(raw))

    return {name: summary(raw) for name, raw in samples.items()}


def median_us(lap: Lap, rounds: int = ROUNDS) -> float:
    """The time of a lap that is compared with no other."""
    return statistics.median(lap() for _ in range(rounds))


def fastest(timings: Mapping[Name, Timing]) -> Name:
    return min(timings, key=lambda name: timings[name].median_us)


def clock_for(tensor: Any, spacing: Spacing = "chained") -> Clock:
    """The clock that suits work on this PyTorch tensor's device."""
    return functools.partial(graph_clock, spacing=spacing) if tensor.is_cuda else host_clock


def graph_clock(calls: Sequence[Call], count: int, spacing: Spacing = "chained") -> Lap:
    """Times the replay of a CUDA graph on the current device, which leaves host time out."""
    import torch

    device, period = torch.cuda.current_device(), _SPACER_PERIODS[spacing]
    stream, filler, spacer = _device_state(device)
    spacers_us = count // period * _spacer_us(device) if period else 0.0
    release_spare_memory()  # the allocator cannot free old graphs' pools during a capture
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    # `torch.cuda.graph` would also empty the allocator, which takes longer than most benchmarks.
    # Collecting an old graph in the middle of a capture would end the capture.
    with torch.cuda.stream(stream), collector_paused():
        calls[0]()  # libraries make their workspace on a stream's first call
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            rotate(calls, count, spacer, period)
        except BaseException:
            with contextlib.suppress(RuntimeError):
                graph.capture_end()
            raise
        graph.capture_end()
    stream.synchronize()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    # The graph holds bare addresses, so the lap keeps the calls, and with them their operands.
    def lap(_kept: object = calls) -> float:
        # Reading the filler clears the L2 of the last contender's data. It also keeps the card
        # busy while the host launches the graph, so the launch is not timed.
        filler.sum()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return (1000 * start.elapsed_time(end) - spacers_us) / count

    return lap


def release_spare_memory() -> None:
    """Empties PyTorch's allocator, which is slow, if it holds much that other runs may need."""
    import torch

    held = torch.cuda.memory_stats_as_nested_dict()
    reserved, used = (held[kind]["all"]["current"] for kind in ("reserved_bytes", "active_bytes"))
    if reserved - used > torch.cuda.get_device_properties().total_memory // 8:
        torch.cuda.empty_cache()


def host_clock(calls: Sequence[Call], count: int) -> Lap:
    """Times the calls as the host sees them: it waits for no device."""

    def lap() -> float:
        start = time.perf_counter()
        rotate(calls, count)
        return 1e6 * (time.perf_counter() - start) / count

    return lap


def wait_for_device(limit_s: float) -> None:
    """Waits for PyTorch's current stream, but gives up on a kernel that hangs."""
    import torch

    stream, deadline = torch.cuda.current_stream(), time.monotonic() + limit_s
    while not stream.query():
        if time.monotonic() > deadline:
            raise TimeoutError(f"a kernel was still running after {limit_s:.0f} s.")
        time.sleep(1e-4)


def rotate(calls: Sequence[Call], count: int, spacer: Call | None = None, period: int = 0) -> None:
    """Makes `count` calls from the list in rotation, with `spacer` after every `period`-th."""
    # A result lives until its turn comes again, so that outputs which a call allocates rotate too.
    results: list[object] = [None] * len(calls)
    for index in range(count):
        turn = index % len(calls)
        results[turn] = None
        results[turn] = calls[turn]()
        if spacer and period and index % period == period - 1:
            spacer()


def _spread(samples: Sequence[float]) -> float:
    if len(samples) < 2:
        return 0.0
    low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
    return (high - low) / median


@functools.cache
def _spacer_us(device: int) -> float:
    lap = graph_clock([_device_state(device)[2]], _MOST_CALLS // 2)
    lap()
    return median_us(lap)


@functools.cache
def _device_state(device: int) -> tuple[Any, Any, Call]:
    """The stream that graphs are captured on, a buffer that fills L2, and the spacer."""
    import torch

    l2_bytes = torch.cuda.get_device_properties(device).L2_cache_size
    filler, cell = (torch.ones(size, device=f"cuda:{device}") for size in (l2_bytes, 1))
    return torch.cuda.Stream(device), filler, functools.partial(torch.neg, cell, out=cell)
