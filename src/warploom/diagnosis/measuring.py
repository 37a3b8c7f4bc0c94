"""Timing a kernel for `explain`, beside the card's own limits.

A kernel runs on copies of its arrays, so the caller's stay as they were. It replays from a graph,
which leaves host time out, and rotates through enough copies to find none of them in L2.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from warploom import dispatch
from warploom.diagnosis import programs
from warploom.diagnosis.chips import Ceilings
from warploom.diagnosis.subject import ArrayInfo, Subject
from warploom.diagnosis.work import Region
from warploom.errors import Error
from warploom.library import operators
from warploom.runtime import driver
from warploom.tuning import probes, timing
from warploom.tuning.probes import TimingStream

_ROUNDS = 5
_LAP_US = 1500
_L2_COVERS = 3
_PATTERN_BYTES = 1 << 20  # of random data, which repeats
_ALIGNMENT_BYTES = 256
_SLACK_BYTES = 16  # a kernel may read the rest of an aligned vector
_CREDIBLE = 0.8


def time_us(subjects: Sequence[Subject], device: int) -> float:
    """The median time of these launches, one after another."""
    with driver.on_device(device):
        launches = [subject.load(device) for subject in subjects if subject.load]
    assert len(launches) == len(subjects)
    blocks, places = _lay_out(subjects)
    set_bytes = sum(block.span_bytes for block in blocks.values())
    cover = _L2_COVERS * driver.card(device).l2_bytes
    copies = min(math.ceil(cover / max(set_bytes, 1)), probes.MOST_LAUNCHES)
    with probes.timing_stream(device) as timer:
        starts = {key: upload_copies(timer, block, copies) for key, block in blocks.items()}

        def enqueue(copy: int) -> None:
            for launch, own in zip(launches, places, strict=True):
                launch(timer.stream, [starts[key][copy] + at for key, at in own])

        calls = [functools.partial(enqueue, copy) for copy in range(copies)]
        timer.elapsed_us(calls[0])
        once_us = timer.elapsed_us(calls[0])
        if once_us > 100 * _LAP_US:
            return once_us
        return timing.median_us(timing.prepare(calls, span_us=_LAP_US, clock=timer.clock), _ROUNDS)


def _lay_out(
    subjects: Sequence[Subject],
) -> tuple[dict[object, ArrayInfo], list[list[tuple[object, int]]]]:
    """The blocks of memory to allocate, and for each launch each array's block and offset."""
    blocks: dict[object, ArrayInfo] = {}
    places: list[list[tuple[object, int]]] = [[] for _ in subjects]
    for subject, own in zip(subjects, places, strict=True):
        for memory in subject.memories:
            if memory.base is None:
                own.append((len(blocks), 0))
                blocks[len(blocks)] = memory
                continue
            own.append((memory.base, memory.offset_bytes))
            count = math.ceil((memory.offset_bytes + memory.span_bytes) / memory.dtype.size_bytes)
            block = ArrayInfo(memory.dtype, (count,), (1,), memory.contents)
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
def card_limits(device: int, tensor_cores: bool = False) -> Ceilings:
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
    bytes_per_us, launch_us = probes.probe(device)
    rate = driver.api().CUdevice_attribute.CU_DEVICE_ATTRIBUTE_CLOCK_RATE
    khz = driver.call("cuDeviceGetAttribute", rate, driver.call("cuDeviceGet", device))
    gpu = dataclasses.replace(dispatch.gpu_at(device), bytes_per_us=bytes_per_us)
    return Ceilings(gpu, khz / 1000, launch_us, measured=("bandwidth", "launch"))


def upload_copies(timer: TimingStream, memory: ArrayInfo, count: int) -> Sequence[int]:
    """The addresses of so many copies, each aligned as the original is."""
    size = max(memory.span_bytes, 1)
    step = -(-(memory.offset_bytes + size) // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
    base = timer.allocate(step * count)
    first, array = base + memory.offset_bytes, memory.contents
    if array is None or not memory.span_bytes:
        pattern = _pattern(memory)[:size]
        driver.call("cuMemcpyHtoDAsync", first, pattern.ctypes.data, pattern.size, timer.stream)
        _repeat(timer, first, pattern.size, size)
    else:
        copy = "cuMemcpyHtoDAsync" if array.device is None else "cuMemcpyDtoDAsync"
        driver.call(copy, first, array.address, size, timer.stream)
    _repeat(timer, base, step, step * count)
    driver.call("cuStreamSynchronize", timer.stream)
    return range(first, first + step * count, step)


def _repeat(timer: TimingStream, start: int, filled: int, size_bytes: int) -> None:
    """Fills the rest of the bytes with copies of the first `filled`, doubling them each time."""
    while filled < size_bytes:
        length = min(filled, size_bytes - filled)
        driver.call("cuMemcpyDtoDAsync", start + filled, start, length, timer.stream)
        filled += length


def _pattern(memory: ArrayInfo) -> np.ndarray:
    """Bytes to fill an array with. Integers may be indices, so they are zero."""
    if not memory.dtype.is_float:
        return np.zeros(_PATTERN_BYTES, np.uint8)
    count = _PATTERN_BYTES // memory.dtype.size_bytes
    values = np.random.default_rng(0).random(count, np.float32) * 2 - 1
    return values.astype(memory.dtype.numpy).view(np.uint8)
