"""Scheduled loops against the library's explicit kernel, cuBLASLt and cuDNN.

    python benchmarks/schedules.py [gemm] [auto] [--compile-only]

`gemm` races examples/scheduled_gemm.py on the suite's large group against the explicit kernel with
the same tile. `auto` races `auto()` on a matrix product and on a convolution against the vendor.
"""

import argparse
import functools
import runpy
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from verdicts import at_least, at_most, finish

import warploom as wl
from warploom import dispatch, ops, runtime
from warploom.problems import H100, Config, Conv2d, Matmul, Problem
from warploom.tuning.turns import card_turn
from warploom.workloads import read

ROOT = Path(__file__).parents[1]
EXAMPLE = runpy.run_path(str(ROOT / "examples" / "scheduled_gemm.py"))
EXPLICIT = Config.of("wgmma", tile_m=128, tile_n=256, stages=4, cluster_m=2)
CUBE = Matmul(4096, 4096, 4096)
CONVOLUTION = Conv2d(256, (14, 14), 256, 512, (3, 3), padding=(1, 1), dtype=wl.f16, out=wl.f16)
ROUNDS = 11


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
    a = wl.tensor(problem.a, m, k, strides=(1, m) if problem.trans_a else None)
    b = wl.tensor(problem.b, k, n, strides=(1, k) if problem.trans_b else None)
    return wl.Schedule(EXAMPLE["matmul"].trace(a, b, wl.tensor(problem.out, m, n)))


def race(problem: Problem, ours: Mapping[str, Callable[[Any], object]]) -> dict[str, float]:
    """Microseconds by contender, each of them checked first. "vendor" is the fastest peer."""
    from warploom.tuning import operands, peers, reference, timing

    with card_turn(0):
        sets = operands.rotating_operands(problem)
        expected = reference.reference(problem, sets[0])
        laps = {}
        for name, run in ours.items():
            laps[name] = timing.prepare([functools.partial(run, each) for each in sets])
            if fault := expected.check(laps[name], sets[0]["d"]).fault:
                sys.exit(f"{name} is wrong on {problem}: {fault}.")
        vendors = peers.find_peers(problem, sets, quick=True, expected=expected).laps
        times = {n: t.median_us for n, t in timing.interleave(laps | vendors, ROUNDS).items()}
    result = {name: times[name] for name in ours} | {"vendor": min(map(times.get, vendors))}
    print(f"{problem}\n   ", *(f"{name} {time_us:.1f} us " for name, time_us in result.items()))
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
    automatic = {CUBE: 0.90, CONVOLUTION: 0.95} if "auto" in parts else {}

    schedules, seconds = [], []
    for problem in large:
        start = time.perf_counter()
        schedules.append(EXAMPLE["schedule"](loops(problem)))
        seconds.append(time.perf_counter() - start)
    schedules += [loops(problem).auto() for problem in automatic]
    with ThreadPoolExecutor() as pool:
        kernels = list(pool.map(lambda s: wl.compile(s.proc, target="sm_90a"), schedules))
        list(pool.map(lambda problem: ops.precompile(problem, EXPLICIT, gpu), large))
    met = [at_most("spilled bytes", sum(k.resources.spill_bytes for k in kernels), 0)]
    if large:
        met.append(at_most("seconds to apply the schedule, at worst", max(seconds), 1))
    if options.compile_only:
        finish(met)

    print(runtime.card(0).name)
    ratios = []
    for problem, kernel in zip(large, kernels, strict=False):
        explicit = functools.partial(ops.run, problem, EXPLICIT, gpu=gpu)
        times = race(problem, {"scheduled": launcher(kernel), "explicit": explicit})
        ratios.append(times["explicit"] / times["scheduled"])
    if ratios:
        met.append(
            at_least("the schedule against the explicit kernel, at worst", min(ratios), 0.98)
        )
    for (problem, target), kernel in zip(automatic.items(), kernels[len(large) :], strict=True):
        times = race(problem, {"auto": launcher(kernel)})
        what = f"auto() on the {problem.op} against the vendor"
        met.append(at_least(what, times["vendor"] / times["auto"], target))
    finish(met)


if __name__ == "__main__":
    main(sys.argv[1:])
