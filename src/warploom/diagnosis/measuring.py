"""Timing a kernel, and the card's own limits, with nothing but the driver.

A kernel runs on copies of its arrays, so the caller's stay as they were. It replays from a graph,
which leaves host time out, and rotates through enough copies to find none of them in L2.
"""

import contextlib
import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from warploom import dispatch, isa, lang, runtime
from warploom.diagnosis import programs
from warploom.diagnosis.chips import Limits
from warploom.diagnosis.subject import Memory, Subject
from warploom.diagnosis.work import Region
from warploom.errors import Error
from warploom.library import operators
from warploom.runtime import driver

_ROUNDS = 5
_LAP_US = 1500
_MOST_LAUNCHES = 256  # in a lap
_L2_COVERS = 3
_PATTERN_BYTES = 1 << 20  # of random data, which repeats
_PATIENCE_S = 20
_COPIED_BYTES = 512 << 20
_ALIGNMENT_BYTES = 256
_SLACK_BYTES = 16  # a kernel may read the rest of an aligned vector
_CREDIBLE = 0.8


def time_us(subjects: Sequence[Subject], device: int) -> float:
    """The median time of these launches, one after another."""
    launches = [subject.load(device) for subject in subjects if subject.load]
    assert len(launches) == len(subjects)
    blocks, places = _lay_out(subjects)
    set_bytes = sum(block.span_bytes for block in blocks.values())
    cover = _L2_COVERS * driver.card(device).l2_bytes
    copies = min(math.ceil(cover / max(set_bytes, 1)), _MOST_LAUNCHES)
    with bench_on(device) as bench:
        starts = {key: bench.copies(block, copies) for key, block in blocks.items()}

        def enqueue(count: int) -> None:
            for turn in range(count):
                for launch, own in zip(launches, places, strict=True):
                    launch(bench.stream, [starts[key][turn % copies] + at for key, at in own])

        bench.elapsed_us(functools.partial(enqueue, 1))
        once_us = bench.elapsed_us(functools.partial(enqueue, 1))
        if once_us > 100 * _LAP_US:
            return once_us
        count = copies * max(min(int(_LAP_US / once_us), _MOST_LAUNCHES) // copies, 1)
        return bench.replayed_us(functools.partial(enqueue, count)) / count


def _lay_out(
    subjects: Sequence[Subject],
) -> tuple[dict[object, Memory], list[list[tuple[object, int]]]]:
    """The blocks of memory to allocate, and for each launch each array's block and offset."""
    blocks: dict[object, Memory] = {}
    places: list[list[tuple[object, int]]] = [[] for _ in subjects]
    for subject, own in zip(subjects, places, strict=True):
        for memory in subject.memories:
            if memory.base is None:
                own.append((len(blocks), 0))
                blocks[len(blocks)] = memory
                continue
            own.append((memory.base, memory.offset_bytes))
            count = math.ceil((memory.offset_bytes + memory.span_bytes) / memory.dtype.size_bytes)
            block = Memory(memory.dtype, (count,), (1,))
            blocks[memory.base] = max(
                blocks.get(memory.base, block), block, key=lambda b: b.span_bytes
            )
    return blocks, places


def refuse_overruns(subject: Subject, regions: Sequence[Region]) -> None:
    """A launch that leaves its arrays would cost this process its GPU."""
    for region in regions:
        if region.parameter is None:
            continue
        memory = subject.memory(region.parameter)
        if memory is None:
            raise Error("the launch would touch an address that lies in none of its arrays.")
        start, end = (edge - memory.offset_bytes for edge in (region.start, region.end))
        if start < -_SLACK_BYTES or end > memory.span_bytes + _SLACK_BYTES:
            raise Error(
                f"the launch would touch bytes {start} to {end} of argument "
                f"{region.parameter + 1}, which has {memory.span_bytes}."
            )


@functools.cache
def card_limits(device: int, tensor_cores: bool = False) -> Limits:
    """The card's description, with its bandwidth and the floor of a launch as they are now.

    With `tensor_cores`, also the rate of the library's own large bfloat16 product.
    """
    if tensor_cores:
        limits = card_limits(device)
        probe = next(operator.probe for operator in operators().values() if operator.probe)
        us = time_us(programs.problem_subjects(probe, limits.gpu), device)
        if probe.flops / us < _CREDIBLE * limits.gpu.flops_per_us:
            return limits  # that shows the library's limit on this card, and not the card's
        gpu = dataclasses.replace(limits.gpu, flops_per_us=probe.flops / us)
        return dataclasses.replace(limits, gpu=gpu, measured=(*limits.measured, "tensor"))
    empty = runtime.compile(_nothing.trace(), dispatch.gpu_at(device).target).bind(device, ())
    with bench_on(device) as bench:
        source, target = bench.allocate(_COPIED_BYTES), bench.allocate(_COPIED_BYTES)

        def copy() -> None:
            for _ in range(4):
                driver.call("cuMemcpyDtoDAsync", target, source, _COPIED_BYTES, bench.stream)

        def launches() -> None:
            for _ in range(_MOST_LAUNCHES):
                empty.launch(bench.stream)

        # A graph would hand the copy to the copy engine, which is slower than a kernel.
        copy_us = statistics.median(bench.elapsed_us(copy) for _ in range(_ROUNDS)) / 4
        launch_us = bench.replayed_us(launches) / _MOST_LAUNCHES
    rate = driver.api().CUdevice_attribute.CU_DEVICE_ATTRIBUTE_CLOCK_RATE
    khz = driver.call("cuDeviceGetAttribute", rate, driver.call("cuDeviceGet", device))
    gpu = dataclasses.replace(dispatch.gpu_at(device), bytes_per_us=2 * _COPIED_BYTES / copy_us)
    return Limits(gpu, khz / 1000, launch_us, measured=("bandwidth", "launch"))


@lang.kernel
def _nothing() -> None:
    isa.launch(1, threads=32)


class Bench:
    """A stream of our own. All that is made on it is freed at the end."""

    def __init__(self, cleanup: contextlib.ExitStack) -> None:
        self._cleanup = cleanup
        self.stream = int(self._own("cuStreamDestroy", "cuStreamCreate", 1))
        self._start, self._end = (self._own("cuEventDestroy", "cuEventCreate", 0) for _ in range(2))

    def _own(self, destroy: str, create: str, *arguments: Any) -> Any:
        made = driver.call(create, *arguments)
        self._cleanup.callback(getattr(driver.api(), destroy), made)
        return made

    def allocate(self, size_bytes: int) -> int:
        return int(self._own("cuMemFree", "cuMemAlloc", size_bytes))

    def copies(self, memory: Memory, count: int) -> Sequence[int]:
        """The addresses of so many copies, each aligned as the original is."""
        size = max(memory.span_bytes, 1)
        step = -(-(memory.offset_bytes + size) // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
        base = self.allocate(step * count)
        first, array = base + memory.offset_bytes, memory.contents
        if array is None or not memory.span_bytes:
            pattern = _pattern(memory)[:size]
            driver.call("cuMemcpyHtoDAsync", first, pattern.ctypes.data, pattern.size, self.stream)
            self._repeat(first, pattern.size, size)
        else:
            copy = "cuMemcpyHtoDAsync" if array.device is None else "cuMemcpyDtoDAsync"
            driver.call(copy, first, array.address, size, self.stream)
        self._repeat(base, step, step * count)
        driver.call("cuStreamSynchronize", self.stream)
        return range(first, first + step * count, step)

    def _repeat(self, start: int, filled: int, size_bytes: int) -> None:
        while filled < size_bytes:
            length = min(filled, size_bytes - filled)
            driver.call("cuMemcpyDtoDAsync", start + filled, start, length, self.stream)
            filled += length

    def elapsed_us(self, enqueue: Callable[[], object]) -> float:
        driver.call("cuEventRecord", self._start, self.stream)
        enqueue()
        driver.call("cuEventRecord", self._end, self.stream)
        deadline = time.monotonic() + _PATIENCE_S
        while driver.api().cuEventQuery(self._end)[0].name == "CUDA_ERROR_NOT_READY":
            if time.monotonic() > deadline:
                self._cleanup.pop_all()  # freeing memory would wait for the kernel
                raise Error(f"the kernel was still running after {_PATIENCE_S} s.")
        driver.call("cuEventSynchronize", self._end)
        return max(1000 * driver.call("cuEventElapsedTime", self._start, self._end), 1e-3)

    def replayed_us(self, enqueue: Callable[[], None]) -> float:
        mode = driver.api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        driver.call("cuStreamBeginCapture", self.stream, mode)
        try:
            enqueue()
        finally:
            graph = self._own("cuGraphDestroy", "cuStreamEndCapture", self.stream)
        ready = self._own("cuGraphExecDestroy", "cuGraphInstantiate", graph, 0)
        replay = functools.partial(driver.call, "cuGraphLaunch", ready, self.stream)

        def lap() -> float:
            replay()  # keeps the card busy while the host launches the replay that is timed
            return self.elapsed_us(replay)

        return statistics.median(lap() for _ in range(_ROUNDS))


@contextlib.contextmanager
def bench_on(device: int) -> Iterator[Bench]:
    with driver.on_device(device), contextlib.ExitStack() as cleanup:
        driver.call("cuCtxSynchronize")  # whatever writes the caller's arrays must end first
        yield Bench(cleanup)


def _pattern(memory: Memory) -> np.ndarray:
    """Bytes to fill an array with. Integers may be indices, so they are zero."""
    if not memory.dtype.is_float:
        return np.zeros(_PATTERN_BYTES, np.uint8)
    count = _PATTERN_BYTES // memory.dtype.size_bytes
    values = np.random.default_rng(0).random(count, np.float32) * 2 - 1
    return values.astype(memory.dtype.numpy).view(np.uint8)
