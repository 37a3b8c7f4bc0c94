"""Convolutions by cuDNN, through PyTorch and `torch.compile`."""

from dataclasses import replace
from functools import partial

import torch
from torch.nn import functional

from warploom.errors import Error
from warploom.library.baseline import Baseline
from warploom.library.reference import Array, Operands
from warploom.operators.conv.problem import Conv2d
from warploom.operators.matmul.baselines import finish


def baselines(problem: Conv2d, on_gpu: bool) -> dict[str, Baseline]:
    if problem.epilogue:
        raise Error("a user's epilogue function has no baseline")
    eager = Baseline(partial(convolution, problem), arrange=channels_second)
    found = {"cudnn" if on_gpu else "torch": eager}
    if on_gpu and problem.activation == "relu" and problem.out == problem.dtype:
        found["cudnn fused"] = replace(eager, run=partial(_fused_convolution, problem))
    if problem.activation or problem.residual or problem.bias:
        found["torch.compile"] = replace(eager, compiled=True)
    return found


def channels_second(operands: Operands) -> Operands:
    return {name: t.permute(0, 3, 1, 2) if t.dim() == 4 else t for name, t in operands.items()}


def convolution(problem: Conv2d, operands: Operands) -> Array:
    bias, addends = operands.get("bias"), [operands["c"]] if problem.residual else []
    if problem.bias and problem.out != problem.dtype:
        bias, addends = None, [operands["bias"][:, None, None], *addends]
    result = torch.conv2d(_padded(problem, operands), operands["w"], bias, *_geometry(problem))
    return finish(problem, result, addends).permute(0, 2, 3, 1)


def _fused_convolution(problem: Conv2d, operands: Operands) -> Array:
    x, w, bias = _padded(problem, operands), operands["w"], operands.get("bias")
    if problem.residual:
        y = torch.cudnn_convolution_add_relu(x, w, operands["c"], 1, bias, *_geometry(problem))
    else:
        y = torch.cudnn_convolution_relu(x, w, bias, *_geometry(problem))
    return y.permute(0, 2, 3, 1)


def _geometry(problem: Conv2d) -> tuple[object, ...]:
    return problem.stride, problem.padding, problem.dilation, problem.groups


def _padded(problem: Conv2d, operands: Operands) -> Array:
    below, right = problem.extra_padding
    return functional.pad(operands["x"], (0, right, 0, below)) if below or right else operands["x"]
