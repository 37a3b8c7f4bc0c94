"""Views whose rows overlap. CUDA's manual does not allow TMA those, and the hardware follows them.

So a process tests each card once, and where it fails the rows are copied apart.
"""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np

from warploom import dispatch, isa, lang, runtime
from warploom.errors import Error
from warploom.ir.dtypes import f16
from warploom.isa.copying import copy
from warploom.lang import Array
from warploom.library import Gpu, Plan, Step, Strided
from warploom.library.launching import Contiguous, step
from warploom.library.repack import repack
from warploom.runtime import driver

_PIXELS, _CHANNELS, _STEP = 64, 32, 8  # each pixel starts 8 elements after the one before
_IMAGE = Strided("image", f16, (1, 2, _PIXELS // 2, _CHANNELS), (1024, 512, _STEP, 1))
_SEEN = Strided.packed("seen", f16, _PIXELS, _CHANNELS)


def for_device(plan: Plan, device: int | None, gpu: Gpu) -> Plan:
    """The plan, or one in which a copy comes before each launch that reads such a view."""
    if device is None or not occur_in(plan) or are_followed(device):
        return plan
    return copied_apart(plan, gpu)


def copied_apart(plan: Plan, gpu: Gpu) -> Plan:
    steps: list[Step] = []
    sizes = dict(plan.scratch_bytes)
    for each in plan.steps:
        arguments = list(each.arguments)
        for index, view in enumerate(arguments):
            if isinstance(view, Strided) and view.overlapping:
                *outer, length = view.shape
                dense = Strided.packed(
                    f"{view.base} apart", view.dtype, *outer, length + -length % 16
                )
                size_bytes = math.prod(dense.shape) * view.dtype.size_bytes
                sizes[dense.base] = max(size_bytes, sizes.get(dense.base, 0))
                steps.append(repack(view, dense, gpu))
                arguments[index] = replace(dense, shape=view.shape)
        steps.append(replace(each, arguments=tuple(arguments)))
    return Plan(tuple(steps), sizes)


def occur_in(plan: Plan) -> bool:
    arguments = (argument for each in plan.steps for argument in each.arguments)
    return any(isinstance(argument, Strided) and argument.overlapping for argument in arguments)


def probe_kernel(gpu: Gpu) -> runtime.Kernel:
    recipe = step(_Probe(), image=Contiguous(_IMAGE), seen=_SEEN).recipe
    return runtime.load(recipe.key, gpu.target, lambda: recipe.build(*recipe.arguments))


@dataclass(frozen=True)
class _Probe:
    name = "overlapping_rows"

    def __call__(self, image: Array, seen: Array) -> None:
        isa.launch(1, threads=32)
        tile = lang.alloc(f16, _PIXELS, _CHANNELS, space="shared")
        barrier = lang.alloc(isa.mbarrier, space="shared")
        with lang.when(isa.thread_index() == 0):
            isa.mbarrier_init(barrier, 1)
            isa.fence_mbarrier_init()
            isa.mbarrier_arrive(barrier, expect_bytes=_PIXELS * _CHANNELS * f16.size_bytes)
            isa.tma_load_im2col(
                tile, image, barrier, pixel=0, channel=0, dy=0, dx=0, height=2, width=_PIXELS // 2,
                stride_y=1, stride_x=1, padding_y=0, padding_x=0,
            )  # fmt: skip
        isa.sync_threads()
        isa.mbarrier_wait(barrier, 0)
        copy(seen[:_PIXELS, :_CHANNELS], tile)


@functools.cache
def are_followed(device: int) -> bool:
    """The test has a stream of its own, and so may run while a graph is being captured."""
    kernel = probe_kernel(dispatch.gpu_at(device))
    numbers = np.arange(1024, dtype=np.float16)
    seen = np.zeros(_SEEN.shape, np.float16)
    with driver.on_device(device), driver.beside_capture():
        stream = int(driver.call("cuStreamCreate", 1))
        memory = int(driver.call("cuMemAllocAsync", numbers.nbytes + seen.nbytes, stream))
        try:
            driver.call("cuMemcpyHtoDAsync", memory, numbers.ctypes.data, numbers.nbytes, stream)
            try:
                kernel.bind(device, (_IMAGE, _SEEN)).launch(stream, memory, memory + numbers.nbytes)
            except Error:  # the driver refuses to describe the view
                return False
            result = memory + numbers.nbytes
            driver.call("cuMemcpyDtoHAsync", seen.ctypes.data, result, seen.nbytes, stream)
        finally:
            driver.call("cuMemFreeAsync", memory, stream)
            driver.call("cuStreamSynchronize", stream)
            driver.call("cuStreamDestroy", stream)
    steps_bytes = [stride * f16.size_bytes for stride in _IMAGE.strides]
    expected = np.lib.stride_tricks.as_strided(numbers, _IMAGE.shape, steps_bytes)
    return np.array_equal(seen, expected.reshape(seen.shape))
