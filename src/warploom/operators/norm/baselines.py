"""The row operators by PyTorch, as it is and under `torch.compile`."""

from functools import partial

import torch
from torch.nn import functional

from warploom.library.baseline import Baseline
from warploom.library.reference import Operands
from warploom.operators.norm.problem import LayerNorm, Rows, Softmax


def baselines(problem: Rows, on_gpu: bool) -> dict[str, Baseline]:
    run = partial(_backward if problem.backward else _forward, problem)
    return {"torch": Baseline(run), "torch.compile": Baseline(run, compiled=True)}


def _forward(problem: Rows, operands: Operands) -> Operands:
    x, weight = operands["x"], operands.get("weight")
    if isinstance(problem, Softmax):
        return {"y": x.softmax(-1)}
    found = {"sum": x + operands["residual"]} if "residual" in operands else {}
    x, eps = found["sum"] if found else x, problem.numbers()["eps"]
    if isinstance(problem, LayerNorm):
        return found | {
            "y": functional.layer_norm(x, x.shape[-1:], weight, operands.get("bias"), eps)
        }
    return found | {"y": functional.rms_norm(x, x.shape[-1:], weight, eps)}


def _backward(problem: Rows, operands: Operands) -> Operands:
    """Like our kernel, it finds the row statistics again."""
    if isinstance(problem, Softmax):
        return {
            "dx": torch._softmax_backward_data(
                operands["dy"], operands["x"], -1, operands["x"].dtype
            )
        }

    def mean(values: torch.Tensor) -> torch.Tensor:
        return values.mean(-1, keepdim=True)

    x, dy = operands["x"].float(), operands["dy"].float()
    scaled = dy * operands.get("weight", 1)
    if isinstance(problem, LayerNorm):
        x, scaled = x - mean(x), scaled - mean(scaled)
    inverse = torch.rsqrt(mean(x * x) + problem.numbers()["eps"])
    normal = x * inverse
    found = {
        "dx": (scaled - normal * mean(scaled * normal)) * inverse + operands.get("residual", 0)
    }
    for name in problem.vectors():
        if name != "weight":
            found[name] = (dy * normal if name == "dweight" else dy).sum(0)
    return {name: result.to(operands["x"].dtype) for name, result in found.items()}
