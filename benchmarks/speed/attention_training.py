"""Attention's forward and backward passes together, through autograd, against cuDNN's.

    python -m benchmarks.speed.attention_training [FILE]

It times each `attention_gradient` problem of a workload file, by default the suite's. Set
WARPLOOM_TUNING for the tuned figures.
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import warploom.torch as wt
from benchmarks.speed.table import TARGETS
from benchmarks.verdicts import at_least, finish
from warploom import workloads
from warploom.library import spell
from warploom.library.reference import Operands
from warploom.operators.attention import baselines
from warploom.operators.attention.gradient.problem import AttentionGradient
from warploom.tuning import timing
from warploom.tuning.bench import usable_gpu
from warploom.tuning.operands import rotating_operands

SUITE = Path(__file__).parents[1] / "suite" / "attention_training.csv"
MOST_DIFFERENCE = 0.01  # between our gradients and cuDNN's, relative to their norm


def both_passes(forward: Callable[[Operands], Tensor], operands: Operands) -> tuple[Tensor, ...]:
    leaves = {name: operands[name].detach().requires_grad_() for name in "qkv"}
    return torch.autograd.grad(forward(operands | leaves), list(leaves.values()), operands["do"])


def measure(problem: AttentionGradient) -> float:
    """cuDNN's time over ours, or 0 if the gradients differ."""

    def ours(operands: Operands) -> Tensor:
        q, k, v = (operands[name] for name in "qkv")
        return wt.attention(q, k, v, causal=problem.causal, mask=operands.get("mask"))

    forwards = {"ours": ours, "cudnn": baselines.baselines(problem.forward, True)["cudnn"].run}
    sets = rotating_operands(problem)
    calls = {name: [partial(both_passes, f, one) for one in sets] for name, f in forwards.items()}
    pairs = zip(calls["ours"][0](), calls["cudnn"][0](), strict=True)
    difference = max(float((a - b).float().norm() / b.float().norm()) for a, b in pairs)
    times = timing.benchmark(calls)
    ours_us, cudnn_us = times["ours"].median_us, times["cudnn"].median_us
    rate = (problem.flops + problem.forward.flops) / ours_us / 1e6
    print(
        f"{spell(problem):58} {ours_us:8.1f} us, {rate:3.0f} TFLOP/s; cuDNN {cudnn_us:8.1f} us; "
        f"ratio {cudnn_us / ours_us:.3f}; difference {difference:.1e}",
        flush=True,
    )
    return cudnn_us / ours_us if difference <= MOST_DIFFERENCE else 0.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path, nargs="?", default=SUITE)
    entries = workloads.read(parser.parse_args().file).entries
    print(usable_gpu(0).name)
    ratios = [measure(e.problem) for e in entries if isinstance(e.problem, AttentionGradient)]
    mean = statistics.geometric_mean(ratios) if all(ratios) else 0.0
    least_mean, least = TARGETS["attention-training"]
    finish([at_least("mean", mean, least_mean), at_least("worst", min(ratios), least)])


if __name__ == "__main__":
    main()
