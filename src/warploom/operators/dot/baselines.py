"""Dot products by PyTorch."""

import torch

from warploom.errors import Error
from warploom.library.baseline import Baseline
from warploom.library.reference import Array, Operands
from warploom.operators.dot.problem import Dot


def baselines(problem: Dot, on_gpu: bool) -> dict[str, Baseline]:
    if problem.a.is_fp8:
        raise Error("PyTorch has no FP8 dot")
    return {"vecdot": Baseline(_vecdot), "bmm": Baseline(_bmm_dot, competes=False)}


def _vecdot(operands: Operands) -> Array:
    return _scaled_dot(torch.linalg.vecdot(operands["a"], operands["b"]), operands)


def _bmm_dot(operands: Operands) -> Array:
    return _scaled_dot(operands["a"][:, None].bmm(operands["b"][:, :, None])[:, 0, 0], operands)


def _scaled_dot(result: Array, operands: Operands) -> Array:
    for name in ("scale_a", "scale_b"):
        if name in operands:
            result = result * operands[name]
    return result
