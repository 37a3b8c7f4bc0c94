"""A warm call takes no more host time than PyTorch's, and a new M compiles nothing.

    python -m benchmarks.overhead.host_time

Inputs rotate over 64 addresses and each call allocates its output. The problems are small, so the
GPU keeps up and the host never waits for it.
"""

import os
import tempfile
from functools import partial

import torch

import warploom as wl
from benchmarks.verdicts import at_least, at_most, finish
from warploom import dispatch, runtime
from warploom.operators.matmul.problem import Matmul
from warploom.tuning.bench import usable_gpu
from warploom.tuning.timing import Call, Lap, host_clock, interleave, prepare

ADDRESSES = 64
CALLS = 512  # under the depth of the driver's queue of launches
ROUNDS = 21


def rotating(*shape: int) -> tuple[torch.Tensor, ...]:
    return torch.randn(ADDRESSES, *shape, device="cuda", dtype=torch.bfloat16).unbind()


def from_idle(calls: list[Call]) -> Lap:
    lap = prepare(calls, warmup=CALLS, iterations=CALLS, clock=host_clock)

    def synchronised() -> float:
        torch.cuda.synchronize()
        return lap()

    return synchronised


def host_ratio(name: str, ours, theirs, *columns) -> float:
    """Prints both host times, and returns PyTorch's over ours."""
    laps = {
        function: from_idle([partial(function, *row) for row in zip(*columns, strict=True)])
        for function in (ours, theirs)
    }
    our_us, their_us = (timing.median_us for timing in interleave(laps, ROUNDS).values())
    print(f"{name}: {our_us:.2f} us of host time a call, and PyTorch {their_us:.2f} us")
    return their_us / our_us


def needless_compilations() -> int:
    """Kernels compiled for a new M whose configuration an earlier M has already had."""
    n = k = 1024
    gpu, seen, needless = usable_gpu(0), set(), 0
    rows = range(1000, 1400, 7)
    x, weight = (torch.randn(size, k, device="cuda", dtype=torch.bfloat16) for size in (1400, n))
    for m in rows:
        config, before = dispatch.choose(Matmul(m, n, k), gpu).config, runtime.compile_count()
        wl.linear(x[:m], weight)
        needless += (runtime.compile_count() - before) * (config in seen)
        seen.add(config)
    print(f"{len(rows)} values of M ran on {len(seen)} configurations")
    return needless


def main() -> None:
    print(usable_gpu(0).name)
    met = []
    for m, n, k in (128, 128, 128), (16, 1024, 1024):
        x, weights = rotating(m, k), rotating(n, k)
        transposed = [weight.T for weight in weights]
        ratio = host_ratio(f"matmul {m}x{n}x{k}", wl.matmul, torch.mm, x, transposed)
        met.append(at_least("torch.mm's host time over ours", ratio, 1))
        linear = torch.nn.functional.linear
        host_ratio(f"linear {m}x{n}x{k} with bias", wl.linear, linear, x, weights, rotating(n))
    met.append(at_most("kernels compiled for a new M", needless_compilations(), 0))
    finish(met)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["WARPLOOM_CACHE"] = cache  # a warm cache would hide a needless compilation
        main()
