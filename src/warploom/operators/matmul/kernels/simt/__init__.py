"""Products on the FMA units. One kernel serves under two family names.

`plain` takes every GEMM and convolution: any types, strides, scales and geometry. `fma` loads by
cp.async, and takes float32 GEMMs that are too small or too thin to repay bf16x3.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from warploom.errors import Error
from warploom.ir.dtypes import f32
from warploom.library import Config, Gpu
from warploom.library.plan import Plan, Step, Strided
from warploom.library.roofline import CYCLES_PER_US, ROUND_TRIP_US, launch_us, memory_us
from warploom.library.settings import as_config, read_settings
from warploom.operators.conv.problem import Conv2d
from warploom.operators.matmul.kernels.products import ProductSizes, epilogue_of
from warploom.operators.matmul.kernels.simt.kernel import simt_plan
from warploom.operators.matmul.kernels.simt.mainloop import QUAD, ThreadTiling
from warploom.operators.matmul.kernels.split_k_reduction import (
    block_count,
    reduction_us,
    split_counts,
)
from warploom.operators.matmul.problem import Matmul

_L2_BYTES_PER_CYCLE = 28  # to one SM


@dataclass(frozen=True, slots=True)
class SimtFamily:
    name: str
    asynchronous: bool
    tilings: tuple[ThreadTiling, ...]

    def candidates(self, problem: Matmul | Conv2d, gpu: Gpu, split_k: int) -> list[Config]:
        if not self._serves(problem):
            return []
        sizes, blocks_per_sm = ProductSizes.of(problem), (1, 2) if self.asynchronous else (2,)
        found = []
        for t in self.tilings:
            counts = split_counts(sizes, (t.rows, t.columns, t.depth), gpu, blocks_per_sm)
            found += [replace(t, split_k=count) for count in ([split_k] if split_k else counts)]
        return [as_config(self.name, tiling) for tiling in found]

    def estimate(self, problem: Matmul | Conv2d, config: Config, gpu: Gpu) -> float:
        if not self._serves(problem):
            served = "only float32 GEMMs" if self.asynchronous else "GEMMs and convolutions"
            raise Error(f"the {self.name} family serves {served}.")
        t, sizes = read_settings(ThreadTiling, config), ProductSizes.of(problem)
        t.check(gpu)
        blocks = math.ceil(block_count(sizes, t.rows, t.columns, t.split_k) / gpu.sms)  # on an SM
        panels, warps = math.ceil(sizes.k / (t.depth * t.split_k)), t.threads // 32
        registers = t.threads * (2 * t.thread_rows * t.thread_columns + 48)
        room = min(gpu.shared_bytes // (t.shared_floats * f32.size_bytes), 65536 // registers)
        resident = max(1, min(room, blocks))

        # An SM issues from four warps a cycle, and takes about eight to keep that up.
        rate = min(warps * resident / 2, 3.4) / (2 if gpu.capability == (8, 0) else 1)
        computing = blocks * warps * self._instructions(problem, t, panels) / (rate * CYCLES_PER_US)
        ahead = t.stages - 1 if self.asynchronous else 1
        waiting = math.ceil(blocks / resident) * math.ceil(panels / ahead) * ROUND_TRIP_US
        staged_bytes = blocks * panels * (t.rows + t.columns) * t.depth * f32.size_bytes
        from_l2 = staged_bytes / (_L2_BYTES_PER_CYCLE * CYCLES_PER_US)
        streaming = max(memory_us(problem.bytes_moved, gpu, 0.95), from_l2)
        return launch_us(computing, waiting, streaming) + reduction_us(sizes, t.split_k, gpu)

    def plan(
        self, problem: Matmul | Conv2d, config: Config, operands: Mapping[str, Strided], gpu: Gpu
    ) -> Plan:
        tiling = read_settings(ThreadTiling, config)
        return simt_plan(problem, tiling, operands, gpu, self.asynchronous)

    def _serves(self, problem: Matmul | Conv2d) -> bool:
        return not self.asynchronous or problem.dtypes[0] == f32

    def _instructions(self, problem: Matmul | Conv2d, t: ThreadTiling, panels: int) -> float:
        """One thread's, for one tile."""
        per_element = 3 if self.asynchronous else 40 if isinstance(problem, Conv2d) else 14
        staging = (t.rows + t.columns) * t.depth * per_element / t.threads
        loads = (t.thread_rows + t.thread_columns) / QUAD
        multiplying = t.depth / t.slices * max(t.thread_rows * t.thread_columns + loads, 8 * loads)
        per_output = 30 + 2 * t.slices + epilogue_of(problem).instructions
        return panels * (multiplying + staging + 20) + t.rows * t.columns / t.threads * per_output


PLAIN = SimtFamily(
    "plain",
    asynchronous=False,
    tilings=(
        ThreadTiling(64, 64, 16),
        ThreadTiling(128, 16, 16),  # few columns, as a grouped convolution has
        ThreadTiling(16, 16, 32, slices=8),
    ),
)
FMA = SimtFamily(
    "fma",
    asynchronous=True,
    tilings=(
        ThreadTiling(128, 128, 16, 8, 8, stages=3),
        ThreadTiling(128, 64, 32, 8, 8, slices=2, stages=3),
        ThreadTiling(64, 64, 32, 8, 4, slices=2, stages=3),
        ThreadTiling(32, 64, 64, 8, 4, slices=4, stages=4),
        ThreadTiling(32, 32, 64, 4, 4, slices=4, stages=4),
        ThreadTiling(16, 128, 32, 8, 4, slices=4, stages=4),
        ThreadTiling(16, 64, 64, 8, 4, slices=8, stages=4),
        ThreadTiling(16, 32, 128, 8, 4, slices=16, stages=5),
        ThreadTiling(16, 32, 128, 4, 4, slices=16, stages=5),
        ThreadTiling(16, 16, 128, 4, 4, slices=16, stages=3),
        ThreadTiling(8, 32, 128, 4, 4, slices=16, stages=5),
        ThreadTiling(8, 16, 128, 4, 4, slices=16, stages=3),
        ThreadTiling(32, 8, 128, 4, 4, slices=16, stages=5),
    ),
)


def guarded(problem: Matmul, operands: Mapping[str, Strided], flags: Strided, gpu: Gpu) -> Step:
    """A float32 GEMM that ends at once unless one of the i32 `flags` is set."""
    return simt_plan(problem, FMA.tilings[0], operands, gpu, True, guard=flags).steps[0]
