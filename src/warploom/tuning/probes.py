"""Timing with nothing but the driver, and the card's bandwidth and launch floor measured that way.

`explain` works without PyTorch, so its clock is this one. The card's health uses the same probes.
"""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from warploom import dispatch, isa, lang, runtime
from warploom.errors import Error
from warploom.runtime import driver
from warploom.tuning.timing import Call, Lap, median_us, rotate

MOST_LAUNCHES = 256  # in a lap

_ROUNDS = 5
_PATIENCE_S = 20
_COPIED_BYTES = 512 << 20


class MemoryAndLaunch(NamedTuple):
    bytes_per_us: float  # read plus written, by a large copy
    launch_us: float  # from one empty kernel of a graph to the next


def probe(device: int) -> MemoryAndLaunch:
    empty = runtime.compile(_nothing.trace(), dispatch.gpu_at(device).target).bind(device, ())
    with timing_stream(device) as timer:
        source, target = timer.allocate(_COPIED_BYTES), timer.allocate(_COPIED_BYTES)

        def copy() -> None:
            for _ in range(4):
                driver.call("cuMemcpyDtoDAsync", target, source, _COPIED_BYTES, timer.stream)

        # Not from a graph, which would hand the copy to the copy engine: a kernel is faster.
        copy_us = statistics.median(timer.elapsed_us(copy) for _ in range(_ROUNDS)) / 4
        launches = timer.clock([functools.partial(empty.launch, timer.stream)], MOST_LAUNCHES)
        return MemoryAndLaunch(2 * _COPIED_BYTES / copy_us, median_us(launches, _ROUNDS))


@lang.kernel
def _nothing() -> None:
    isa.launch(1, threads=32)


class TimingStream:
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

    def clock(self, calls: Sequence[Call], count: int) -> Lap:
        """A `timing.Clock`, for calls that launch on our stream."""
        mode = driver.api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        driver.call("cuStreamBeginCapture", self.stream, mode)
        try:
            rotate(calls, count)
        finally:
            graph = self._own("cuGraphDestroy", "cuStreamEndCapture", self.stream)
        ready = self._own("cuGraphExecDestroy", "cuGraphInstantiate", graph, 0)
        replay = functools.partial(driver.call, "cuGraphLaunch", ready, self.stream)

        def lap() -> float:
            replay()  # keeps the card busy while the host launches the replay that is timed
            return self.elapsed_us(replay) / count

        return lap


@contextlib.contextmanager
def timing_stream(device: int) -> Iterator[TimingStream]:
    with driver.on_device(device), contextlib.ExitStack() as cleanup:
        driver.call("cuCtxSynchronize")  # whatever writes the caller's arrays must end first
        yield TimingStream(cleanup)
