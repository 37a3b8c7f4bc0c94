"""An expert layer's forward and backward passes, in eager calls, against `torch._grouped_mm`'s.

    python -m benchmarks.speed.expert_training [--tokens N]

The layers are those of Qwen3-30B-A3B and Mixtral, and every input gets a gradient.
"""

import argparse
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

import warploom.torch as wt
from benchmarks.verdicts import at_least, finish
from warploom.library.reference import Operands
from warploom.operators.moe.baselines import layer_baselines
from warploom.operators.moe.problem import Moe, MoeGradient
from warploom.tuning import timing
from warploom.tuning.bench import usable_gpu
from warploom.tuning.operands import rotating_operands

# Experts, top, hidden and inner.
LAYERS = {"Qwen3-30B-A3B": (128, 8, 2048, 768), "Mixtral": (8, 2, 4096, 14336)}
MOST_DIFFERENCE = 0.01  # between our gradients and PyTorch's, relative to their norm


def ours(operands: Operands) -> Tensor:
    return wt.moe(*(operands[name] for name in ("x", "gate_up", "down", "experts", "weights")))


def both_passes(forward: Callable[[Operands], Tensor], operands: Operands) -> tuple[Tensor, ...]:
    names = ("x", "gate_up", "down", "weights")
    leaves = {name: operands[name].detach().requires_grad_() for name in names}
    return torch.autograd.grad(forward(operands | leaves), list(leaves.values()), operands["dy"])


def eager_clock(calls: Sequence[timing.Call], count: int) -> timing.Lap:
    """With no graph, so the card waits for the host wherever that is the slower."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def lap() -> float:
        start.record()
        timing.rotate(calls, count)
        end.record()
        end.synchronize()
        return 1000 * start.elapsed_time(end) / count

    return lap


def measure(name: str, tokens: int) -> float:
    """PyTorch's time over ours, or 0 if the gradients differ."""
    layer, backward = Moe(tokens, *LAYERS[name]), MoeGradient(tokens, *LAYERS[name])
    (operands,) = rotating_operands(backward, cover_bytes=0)
    forwards = {"ours": ours, "torch": layer_baselines(layer, True)["torch"].run}
    calls = {who: [partial(both_passes, forward, operands)] for who, forward in forwards.items()}
    pairs = zip(calls["ours"][0](), calls["torch"][0](), strict=True)
    difference = max(float((a - b).float().norm() / b.float().norm()) for a, b in pairs)
    times = timing.benchmark(calls, rounds=7, iterations=4, clock=eager_clock)
    ours_us, torch_us = times["ours"].median_us, times["torch"].median_us
    print(
        f"{name:14} {ours_us / 1e3:6.2f} ms; PyTorch {torch_us / 1e3:6.2f} ms; "
        f"ratio {torch_us / ours_us:.3f}; difference {difference:.1e}",
        flush=True,
    )
    return torch_us / ours_us if difference <= MOST_DIFFERENCE else 0.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=4096)
    tokens = parser.parse_args().tokens
    print(usable_gpu(0).name)
    finish([at_least(name, measure(name, tokens), 1.0) for name in LAYERS])


if __name__ == "__main__":
    main()
