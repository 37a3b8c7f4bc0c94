"""100,000 mixed calls stay exact, with flat host and device memory.

    python -m benchmarks.correctness.soak [--calls N]

A call takes a random run of rows (or images) out of a larger problem, so shapes and addresses keep
changing, and its right answer is the same rows of one reference. The data are small integers, so
that answer is exact. Each tenth of the run starts new threads, which switch between streams.
"""

import argparse
import concurrent.futures
import contextlib
import dataclasses
import os
import random
from pathlib import Path

import pynvml
import torch

from benchmarks.verdicts import at_most, finish
from warploom import dispatch
from warploom.ir.dtypes import e4m3, f16, f32
from warploom.library import Gpu, Problem, spell
from warploom.library.reference import poison, reference
from warploom.operators.conv.problem import Conv2d
from warploom.operators.dot.problem import Dot
from warploom.operators.matmul.problem import Matmul
from warploom.tuning.bench import usable_gpu
from warploom.tuning.calls import public_call
from warploom.tuning.compilers import Compilers, usable_cores
from warploom.tuning.library import Library
from warploom.tuning.operands import rotating_operands

PROBLEMS = [
    Matmul(600, 512, 256),
    Matmul(64, 1024, 1024, bias=True),
    Matmul(64, 128, 16384),  # split along K
    Matmul(300, 384, 192, a=f16, b=f16, out=f32, trans_b=False, activation="relu", residual=True),
    Matmul(300, 257, 131),  # repacked, in scratch memory
    Matmul(300, 256, 512, a=e4m3, b=e4m3, scale_a="row", scale_b="row"),
    Matmul(200, 128, 128, a=f32, b=f32, out=f32),
    Conv2d(8, (14, 14), 64, 64, (3, 3), padding=(1, 1), bias=True),
    Dot(500, 1024, f16, f16),
    Dot(8, 65536, e4m3, e4m3),
]
THREADS, STREAMS, STAGES = 4, 6, 10
# As in a server, most calls repeat a size. The others are enough to overflow the operators' tables.
USUAL_SIZES, ANY_SIZE = 16, 0.25
SETTLED = 5  # stages after which the caches and the allocator should have stopped growing
MOST_GROWTH_MIB = 16


class Subject:
    """A problem's operands and its exact answer, from which calls take their rows."""

    def __init__(self, problem: Problem, device: str) -> None:
        self.problem = problem
        self.axis = int(isinstance(problem, Matmul))
        self.size = "batch" if isinstance(problem, Conv2d) else "m"
        self.rows = getattr(problem, self.size)
        self.usual = random.Random(0).choices(range(1, self.rows + 1), k=USUAL_SIZES)
        self.by_row = {"a", "x", "c", "d", "scale_a"} | ({"b"} if problem.op == "dot" else set())
        (self.operands,) = rotating_operands(problem, device, cover_bytes=0)
        for name, tensor in self.operands.items():
            least = 1 if name.startswith("scale") else -2
            tensor.copy_(torch.randint(least, 3, tensor.shape, device=device).float())
        self.expected = reference(problem, self.operands)["d"].values.to(self.operands["d"].dtype)

    def with_rows(self, rows: int) -> Problem:
        return dataclasses.replace(self.problem, **{self.size: rows})

    def differs(self, draw: random.Random) -> torch.Tensor:
        """Makes one call. The answer stays on the device, so that nothing waits for it."""
        rows = draw.randint(1, self.rows) if draw.random() < ANY_SIZE else draw.choice(self.usual)
        window = self.axis, draw.randint(0, self.rows - rows), rows
        operands = {
            n: x.narrow(*window) if n in self.by_row else x for n, x in self.operands.items()
        }
        result = operands["d"] = torch.empty_like(operands["d"])
        if draw.random() < 0.5:
            poison(result)
            public_call(self.problem, operands)()
        else:
            result = public_call(self.problem, operands, out=None, out_dtype=result.dtype)()
            result = result.permute(0, 2, 3, 1) if isinstance(self.problem, Conv2d) else result
        return (result != self.expected.narrow(*window)).any()


def compile_ahead(subjects: list[Subject], gpu: Gpu) -> None:
    with contextlib.closing(Compilers(Library(), usable_cores())) as pool:
        builds = set()
        for subject in subjects:
            for problem in map(subject.with_rows, range(1, subject.rows + 1)):
                config = dispatch.choose(problem, gpu).config
                builds.add(pool.submit((subject, config), 0, "compile", problem, config, gpu))
        concurrent.futures.wait(builds)


def wrong_calls(subjects: list[Subject], streams: list, calls: int, seed: str) -> list[int]:
    """One thread's work: how many of each subject's calls were not exact."""
    draw, counts = random.Random(seed), {}
    for _ in range(calls):
        stream, index = draw.choice(streams), draw.randrange(len(subjects))
        with torch.cuda.stream(stream):
            counts[stream, index] = counts.get((stream, index), 0) + subjects[index].differs(draw)
    torch.cuda.synchronize()
    return [sum(int(counts.get((s, i), 0)) for s in streams) for i in range(len(subjects))]


def memory_mib() -> tuple[float, float]:
    """The process's resident memory, and what it holds on the card."""
    resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
    torch.cuda.empty_cache()  # what PyTorch's allocator holds unused is no leak
    return resident_pages * os.sysconf("SC_PAGE_SIZE") / 2**20, device_bytes() / 2**20


def device_bytes() -> int:
    """Where a container hides our process id from the driver, all that is in use on the card."""
    pynvml.nvmlInit()
    card = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(0).uuid}")
    for process in pynvml.nvmlDeviceGetComputeRunningProcesses(card):
        if process.pid == os.getpid() and process.usedGpuMemory:
            return process.usedGpuMemory
    free, total = torch.cuda.mem_get_info()
    return total - free


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--calls", type=int, default=100_000)
    share = -(-parser.parse_args().calls // (THREADS * STAGES))
    gpu = usable_gpu(0)
    print(gpu.name)
    subjects = [Subject(problem, "cuda") for problem in PROBLEMS]
    compile_ahead(subjects, gpu)
    streams = [torch.cuda.default_stream(), *(torch.cuda.Stream() for _ in range(STREAMS - 1))]
    torch.cuda.synchronize()
    tallies, memory = [], []
    for stage in range(STAGES):
        with concurrent.futures.ThreadPoolExecutor(THREADS) as threads:
            seeds = [f"{stage} {thread}" for thread in range(THREADS)]
            tallies += threads.map(lambda seed: wrong_calls(subjects, streams, share, seed), seeds)
        memory.append(memory_mib())
        done, (host, device) = share * len(tallies), memory[-1]
        state = f"{sum(map(sum, tallies))} wrong, host {host:.0f} MiB, device {device:.0f} MiB"
        print(f"{done} calls: {state}", flush=True)
    for subject, counts in zip(subjects, zip(*tallies, strict=True), strict=True):
        if any(counts):
            print(f"{spell(subject.problem)}: {sum(counts)} calls were wrong")
    met = [at_most("wrong calls", sum(map(sum, tallies)), 0)]
    for place, early, late in zip(("host", "device"), memory[SETTLED - 1], memory[-1], strict=True):
        met.append(at_most(f"growth of {place} memory, MiB", late - early, MOST_GROWTH_MIB))
    finish(met)


if __name__ == "__main__":
    main()
