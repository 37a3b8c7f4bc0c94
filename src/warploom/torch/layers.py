"""The layers that `accelerate` swaps in. Each call that we do not suit goes to PyTorch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import guard_or_true

from warploom.calls import torch_checks
from warploom.calls.torch_ops import PLAIN_TYPES
from warploom.operators.conv.torch_op import conv2d
from warploom.operators.matmul.torch_op import linear

# Autograd and autocast reach our kernels through Python, which costs the host tens of microseconds
# more than PyTorch's layer does. From this many multiply-adds on, the GPU's own time hides that.
LEAST_TRACKED_PRODUCTS = 1 << 36

_TYPES = (torch.bfloat16, torch.float16, torch.float32)


class WarploomLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if not torch.jit.is_scripting() and suits(input, weight, bias, []):
            return linear(input, weight, bias)
        return F.linear(input, weight, bias)


class WarploomConv2d(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        weight, bias, margins = self.weight, self.bias, self._reversed_padding_repeated_twice
        zeros = self.padding_mode == "zeros"
        if not torch.jit.is_scripting() and zeros and suits(input, weight, bias, margins):
            geometry = self.stride, self.padding, self.dilation, self.groups
            return conv2d(input, weight, bias, *geometry)
        return self._conv_forward(input, weight, bias)


@torch.jit.unused
def suits(x: Tensor, weight: Tensor, bias: Tensor | None, margins: list[int]) -> bool:
    """A layer may get what we cannot serve at any time: its model may be cast, or sharded.

    `margins` is a convolution's padding on each of its four sides, and empty for a linear layer.
    """
    return (
        not _is_bound_by_the_host(x, weight, bias)
        and _is_served(x)
        and _is_served(weight)
        and weight.ndim == (4 if margins else 2)
        and weight.numel() > 0
        and (bias is None or (_is_served(bias) and _is_one_for_each_row(bias, weight)))
        and (x.is_cuda or (x.is_cpu and _fits_simulator(x, weight, margins)))
        and forward_ad._current_level < 0
        and not torch._C._are_functorch_transforms_active()
    )


def _is_bound_by_the_host(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if type(x) not in PLAIN_TYPES or not x.is_cuda or torch.compiler.is_compiling():
        return False
    tracked = torch.is_grad_enabled() and torch._C._any_requires_grad(x, weight, bias)
    if not (tracked or torch._C._is_any_autocast_enabled()):
        return False
    if x.is_nested or weight.ndim < 2:
        return True
    channels = x.shape[-3] if weight.ndim == 4 <= x.ndim + 1 else weight.shape[1]
    return x.numel() * weight.numel() < LEAST_TRACKED_PRODUCTS * channels


def _is_served(x: Tensor) -> bool:
    # Dynamo shows a tensor's own type, and torch.export runs the model on stand-ins.
    plain = type(x) in PLAIN_TYPES or (
        torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()
    )
    return plain and x.dtype in _TYPES and x.layout is torch.strided and not x.is_nested


def _is_one_for_each_row(bias: Tensor, weight: Tensor) -> bool:
    return bias.ndim == 1 and bias.shape[0] == weight.shape[0]


def _fits_simulator(x: Tensor, weight: Tensor, margins: list[int]) -> bool:
    if torch.compiler.is_exporting():  # a guard on the sizes would bind the exported program
        return True
    rows = x.numel() // weight.shape[1]
    if margins and x.ndim > 2:  # a convolution has at most one result for each padded pixel
        images = math.prod(x.shape[:-3])
        rows = images * (x.shape[-1] + sum(margins[:2])) * (x.shape[-2] + sum(margins[2:]))
    elements = x.numel() + weight.numel() + rows * weight.shape[0]
    return guard_or_true(torch_checks.fits_simulator(rows * weight.numel(), elements, x.dtype))
