"""Scheduled loops against the library's explicit kernel, cuBLASLt and cuDNN.

    python -m benchmarks.speed.schedules [gemm] [auto] [--compile-only]

`gemm` races examples/scheduled_gemm.py on the suite's large group against the explicit kernel with
the same tile, and the library's own schedule beside them. `auto` races `auto()` on a matrix product
and on a convolution against the vendor. A kernel that spills is refused.
"""

import argparse
import functools
import importlib
import math
import multiprocessing
import runpy
import sys
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import warploom as wl
from benchmarks.verdicts import at_least, at_most, finish
from warploom import calls, dispatch, ir, runtime
from warploom.library import H100, Config, Problem
from warploom.operators.conv.problem import Conv2d
from warploom.operators.matmul.problem import Matmul
from warploom.tuning.turns import card_turn
from warploom.workloads import read

ROOT = Path(__file__).parents[2]
EXAMPLE = runpy.run_path(str(ROOT / "examples" / "scheduled_gemm.py"))
EXPLICIT = Config.of("wgmma", tile_m=128, tile_n=256, stages=4, cluster_m=2)
LIBRARY = Config.of("wgmma", **EXPLICIT.as_dict(), scheduled=True)
CUBE = Matmul(4096, 4096, 4096)
CONVOLUTION = Conv2d(256, (14, 14), 256, 512, (3, 3), padding=(1, 1), dtype=wl.f16, out=wl.f16)
AUTOMATIC = {CUBE: 0.90, CONVOLUTION: 0.95}  # of the vendor's speed
ROUNDS = 21


@wl.kernel
def convolution(x, w, d):
    (batch, height, width, channels), (filters, rows, columns, _) = x.shape, w.shape
    for n, p, q, k in wl.loops(n=batch, p=height, q=width, k=filters):
        acc = wl.alloc(wl.f32)
        acc[()] = 0
        for r, s, c in wl.loops(r=rows, s=columns, c=channels):
            y, z = p + r - 1, q + s - 1
            pixel = wl.select((y >= 0) & (y < height) & (z >= 0) & (z < width), x[n, y, z, c], 0)
            acc[()] += wl.cast(pixel, wl.f32) * wl.cast(w[k, r, s, c], wl.f32)
        d[n, p, q, k] = acc[()]


def loops(problem: Problem) -> wl.Schedule:
    if isinstance(problem, Conv2d):
        shapes = (256, 14, 14, 256), (512, 3, 3, 256), (256, 14, 14, 512)
        return wl.Schedule(convolution.trace(*(wl.tensor(wl.f16, *shape) for shape in shapes)))
    m, n, k = problem.m, problem.n, problem.k
    a = wl.tensor(problem.a, m, k, strides=(1, "lda") if problem.trans_a else ("lda", 1))
    b = wl.tensor(problem.b, k, n, strides=(1, "ldb") if problem.trans_b else ("ldb", 1))
    return wl.Schedule(EXAMPLE["matmul"].trace(a, b, wl.tensor(problem.out, m, n)))


def build(problem: Problem, name: str, run: str) -> tuple[runtime.Kernel, float]:
    """A contender, and the seconds that its steps took: none if this `run` has built it before."""
    seconds = 0.0

    def program() -> ir.Proc:
        nonlocal seconds
        start, began = loops(problem), time.process_time()
        result = start.auto() if name == "auto" else EXAMPLE["schedule"](start)
        seconds = time.process_time() - began
        return result.proc

    return runtime.load(repr((problem, name, run)), "sm_90a", program), seconds


def prebuild(problem: Problem, name: str, run: str) -> float:
    return build(problem, name, run)[1]


def benchmark(problem: Problem, ours: Mapping[str, Callable[[Any], object]]) -> dict[str, float]:
    """Microseconds by contender; NaN for a wrong result. "vendor" is the fastest peer."""
    from warploom.library import reference
    from warploom.tuning import baselines, operands, timing

    with card_turn(0):
        sets = operands.rotating_operands(problem)
        expected = reference.reference(problem, sets[0])
        laps = {}
        for name, run in ours.items():
            lap = timing.prepare([functools.partial(run, each) for each in sets])
            if fault := expected.check(lap, sets[0]).fault:
                print(f"{name} is wrong on {problem}: {fault}.")
            else:
                laps[name] = lap
        vendors = baselines.find_baselines(problem, sets, quick=True, expected=expected).laps
        times = {n: t.median_us for n, t in timing.interleave(laps | vendors, ROUNDS).items()}
    result = {name: times.get(name, math.nan) for name in ours}
    result["vendor"] = min(map(times.get, vendors), default=math.nan)
    print(f"{problem}\n   ", *(f"{name} {us:.1f} us " for name, us in result.items()), flush=True)
    return result


def launcher(kernel: runtime.Kernel) -> Callable[[Any], object]:
    def launch(arrays: Mapping[str, Any]) -> None:
        if "x" in arrays:
            kernel(arrays["x"], arrays["w"], arrays["d"])
        else:
            kernel(arrays["a"][0], arrays["b"][0], arrays["d"][0])

    return launch


def large_group() -> list[Matmul]:
    workload = read(ROOT / "benchmarks" / "suite" / "gemm_dot.csv")
    return [entry.problem for entry in workload.entries if entry.group == "large"]


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="{gemm,auto}")
    parser.add_argument("--compile-only", action="store_true", help="needs no GPU")
    options = parser.parse_args(arguments)
    if unknown := set(options.parts) - {"gemm", "auto"}:
        parser.error(f"there is no part called {unknown.pop()}")
    if not options.compile_only and not runtime.device_count():
        sys.exit("This benchmark needs a Hopper GPU and PyTorch, or --compile-only.")
    parts = options.parts or ["gemm", "auto"]
    gpu = H100 if options.compile_only else dispatch.gpu_at(0)
    large = large_group() if "gemm" in parts else []
    automatic = AUTOMATIC if "auto" in parts else {}
    wanted = [(problem, "auto") for problem in automatic]
    wanted += [(problem, "scheduled") for problem in large]

    run = uuid.uuid4().hex
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        explicit = [
            pool.submit(calls.precompile, p, c, gpu) for p in large for c in (EXPLICIT, LIBRARY)
        ]
        jobs = {key: pool.submit(prebuild, *key, run) for key in wanted}
        if not options.compile_only:
            importlib.import_module("torch")  # takes as long as the compiles
        seconds = {key: job.result() for key, job in jobs.items()}
        for job in explicit:
            job.result()
    built = {key: build(*key, run)[0] for key in wanted}
    met = []
    if large:
        slowest = max(taken for (_, name), taken in seconds.items() if name != "auto")
        met.append(at_most("seconds to apply the schedule, at worst", slowest, 1))
    if options.compile_only:
        finish(met)

    print(runtime.card(0).name)
    for problem, target in automatic.items():
        times = benchmark(problem, {"auto": launcher(built[problem, "auto"])})
        what = f"auto() on the {problem.op} against the vendor"
        met.append(at_least(what, times["vendor"] / times["auto"], target))
    ratios = []
    for problem in large:
        ours = {"scheduled": launcher(built[problem, "scheduled"])}
        ours["library"] = functools.partial(calls.run, problem, LIBRARY, gpu=gpu)
        ours["explicit"] = functools.partial(calls.run, problem, EXPLICIT, gpu=gpu)
        times = benchmark(problem, ours)
        ratios.append(times["explicit"] / times["scheduled"])
    if ratios:
        what = "the schedule against the explicit kernel"
        print(f"{what}, geometric mean: {np.exp(np.log(ratios).mean()):.4g}")
        met.append(at_least(f"{what}, at worst", np.min(ratios), 0.98))
    finish(met)


if __name__ == "__main__":
    main(sys.argv[1:])
