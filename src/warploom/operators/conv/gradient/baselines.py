"""The gradients by cuDNN, through PyTorch."""

from functools import partial

import torch

from warploom.errors import Error
from warploom.library.baseline import Baseline
from warploom.library.reference import Array, Operands
from warploom.operators.conv.baselines import channels_second
from warploom.operators.conv.gradient.problem import ConvGradient, InputGradient


def baselines(problem: ConvGradient, on_gpu: bool) -> dict[str, Baseline]:
    if any(problem.extra_padding):
        raise Error("PyTorch pads both sides alike")
    baseline = Baseline(partial(_gradient, problem), arrange=channels_second)
    return {"cudnn" if on_gpu else "torch": baseline}


def _gradient(problem: ConvGradient, operands: Operands) -> Array:
    of_input = isinstance(problem, InputGradient)
    x, w = (operands[name] for name in (("dx", "w") if of_input else ("x", "dw")))
    geometry = problem.stride, problem.padding, problem.dilation, False, (0, 0), problem.groups
    wanted = of_input, not of_input, False
    dx, dw, _ = torch.ops.aten.convolution_backward(operands["dy"], x, w, None, *geometry, wanted)
    result = (dx if of_input else dw).permute(0, 2, 3, 1)
    return result + operands["bias"] if problem.bias else result
