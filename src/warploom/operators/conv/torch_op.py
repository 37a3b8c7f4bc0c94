"""`conv2d` in PyTorch. Its gradients are PyTorch's own."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from warploom.calls.epilogues import Formula
from warploom.calls.torch_ops import Arguments, Gradient, Gradients, TorchOp, is_direct, refuse_out
from warploom.operators.conv import api
from warploom.operators.conv.request import is_channels_last, paddings, pair
from warploom.operators.matmul import gradients
from warploom.operators.matmul.torch_op import ENDING, spelled, usual_output


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    **options: Any,
) -> Tensor:
    """`wl.conv2d`, with its options but for `out`. Its gradients are PyTorch's."""
    refuse_out(options)
    if is_direct((x, weight, bias, *options.values())):
        return api.conv2d(x, weight, bias, stride, padding, dilation, groups, **options)
    geometry = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return call_conv2d(x, weight, bias=bias, **geometry, **options)


def call_conv2d(
    x: Tensor, weight: Tensor, *, stride: Any, padding: Any, dilation: Any, **options: Any
) -> Tensor:
    """Where `wl.conv2d` sends a call that autograd or a tracer must see."""
    stride, dilation = pair("stride", stride), pair("dilation", dilation)
    padding, (below, right) = paddings(padding, weight.shape[2:], stride, dilation)
    if below or right:
        x = F.pad(x, (0, right, 0, below))
    geometry = {"stride": stride, "padding": padding, "dilation": dilation}
    return CONV2D(x, weight, **geometry, **spelled(options))


def _convolution(
    function: Callable[..., Tensor],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    residual: Tensor | None,
    activation: str | None,
    epilogue: str | None,
    constant_weights: bool,
    out_dtype: torch.dtype | None,
) -> Tensor:
    return function(
        x, weight, bias, tuple(stride), tuple(padding), tuple(dilation), groups, residual=residual,
        activation=activation, epilogue=epilogue and Formula(epilogue),
        constant_weights=constant_weights, out_dtype=out_dtype,
    )  # fmt: skip


def _fake(x: Tensor, weight: Tensor, bias: Any, *geometry: Any, out_dtype: Any, **_: Any) -> Tensor:
    steps = (pair("the geometry", value) for value in geometry[:3])
    sizes = [
        (size + 2 * padding - dilation * (taps - 1) - 1) // stride + 1
        for size, taps, stride, padding, dilation in zip(
            x.shape[-2:], weight.shape[2:], *steps, strict=True
        )
    ]
    leading, dtype = x.shape[:-3], out_dtype or usual_output(x)
    if any(is_channels_last(each.shape, each.stride()) for each in (x, weight)):
        (height, width), filters = sizes, weight.shape[0]
        strides = (height * width * filters, 1, width * filters, filters)[-x.ndim :]
        return x.new_empty_strided((*leading, filters, *sizes), strides, dtype=dtype)
    return x.new_empty((*leading, weight.shape[0], *sizes), dtype=dtype)


def _backward(kept: Arguments, wanted: set[str], grad: Tensor) -> Gradients:
    grad = gradients.before_activation(CONV2D, kept, grad)
    x, weight = kept["x"], kept["weight"]
    found = {"residual": grad}
    if x.ndim == 3:
        x, grad = x[None], grad[None]
    if "bias" in wanted:
        found["bias"] = grad.sum((0, 2, 3))
    if wanted & {"x", "weight"}:
        geometry = kept["stride"], kept["padding"], kept["dilation"], False, [0, 0]
        mask = ["x" in wanted, "weight" in wanted, False]
        found["x"], found["weight"], _ = torch.ops.aten.convolution_backward(
            grad.to(x.dtype), x, weight, None, *geometry, kept["groups"], mask
        )
    return found


CONV2D = TorchOp(
    "conv2d(Tensor x, Tensor weight, Tensor? bias=None, int[2] stride=1, int[2] padding=0, "
    f"int[2] dilation=1, int groups=1, Tensor? residual=None, {ENDING}) -> Tensor",
    partial(_convolution, api.conv2d),
    partial(_convolution, _fake),
    gradient=Gradient(gradients.keep, _backward),
    autocast=("x", "weight"),
    flops=lambda x, weight, *_, out_shape: 2 * math.prod(out_shape) * math.prod(weight[1:]),
    exact_strides=True,
)
