"""From Python to a loaded GEMM kernel: under 2 s cold, and under 50 ms from the disk cache.

    python -m benchmarks.overhead.compile_time

Each figure is the median of three fresh processes, with the CUDA context made and Warploom's
modules imported before the clock starts. A process's first kernel also pays for loading NVRTC and
the tables. With no GPU, the clock stops at the kernel's binary, which nothing can load.
"""

import concurrent.futures
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial

from benchmarks.verdicts import at_most, finish
from warploom import runtime
from warploom.ir.dtypes import f16
from warploom.library import H100
from warploom.operators.matmul.problem import Matmul
from warploom.tuning.calls import precompile, public_call
from warploom.tuning.compilers import usable_cores
from warploom.tuning.operands import rotating_operands

PROBLEMS = {
    "first kernel": Matmul(4096, 4096, 4096),
    "second kernel": Matmul(4096, 4096, 4096, a=f16, b=f16, out=f16),
}
TARGETS_MS = {"cold": 2000, "from the disk cache": 50}
REPEATS = 3


def first_calls_ms() -> dict[str, float]:
    times = {}
    for name, problem in PROBLEMS.items():
        if runtime.device_count():
            (operands,) = rotating_operands(problem, cover_bytes=0)
            operands["a"].sum().item()  # waits for the GPU
            call = public_call(problem, operands)
        else:
            call = partial(precompile, problem, H100)
        start = time.perf_counter()
        call()
        times[name] = 1000 * (time.perf_counter() - start)
    return times


def in_fresh_process(cache: str) -> dict[str, float]:
    environment = os.environ | {"WARPLOOM_CACHE": cache, "CUDA_CACHE_DISABLE": "1"}
    command = [sys.executable, "-m", __spec__.name, "--once"]
    return json.loads(subprocess.check_output(command, env=environment))


def cold_then_warm() -> dict[str, dict[str, float]]:
    with tempfile.TemporaryDirectory() as cache:
        return {state: in_fresh_process(cache) for state in TARGETS_MS}


def main() -> None:
    print(runtime.card(0).name if runtime.device_count() else "no GPU: loading is not timed")
    with concurrent.futures.ThreadPoolExecutor(max(1, usable_cores() // 4)) as threads:
        runs = list(threads.map(lambda _: cold_then_warm(), range(REPEATS)))
    met = [
        at_most(f"{name}, {state}, ms", statistics.median(r[state][name] for r in runs), target)
        for state, target in TARGETS_MS.items()
        for name in PROBLEMS
    ]
    finish(met)


if __name__ == "__main__":
    if sys.argv[1:] == ["--once"]:
        print(json.dumps(first_calls_ms()))
    else:
        main()
