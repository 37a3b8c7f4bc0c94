"""`conv2d` and `conv_transpose2d` in PyTorch.

With the weight's gradient they are three views of one trilinear form, so the gradients of each are
the other two, to any order.
"""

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
from warploom.operators.conv.gradient import api as gradient_api
from warploom.operators.conv.moments.api import conv2d_moments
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
    """`wl.conv2d`, with its options but for `out`."""
    refuse_out(options)
    if is_direct((x, weight, bias, *options.values())):
        return api.conv2d(x, weight, bias, stride, padding, dilation, groups, **options)
    geometry = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return call_conv2d(x, weight, bias=bias, **geometry, **options)


def conv_transpose2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    output_padding: int | Sequence[int] = 0,
    groups: int = 1,
    dilation: int | Sequence[int] = 1,
) -> Tensor:
    """`wl.conv_transpose2d`."""
    geometry = (
        pair("stride", stride),
        pair("padding", padding),
        pair("output_padding", output_padding),
    )
    return CONV_TRANSPOSE2D(x, weight, bias, *geometry, groups, pair("dilation", dilation))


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
    channels_last = any(is_channels_last(each.shape, each.stride()) for each in (x, weight))
    shape = (*x.shape[:-3], weight.shape[0], *sizes)
    return _empty_images(x, shape, channels_last, out_dtype or usual_output(x))


def _fake_moments(x: Tensor, weight: Tensor, *options: Any) -> tuple[Tensor, ...]:
    moments = (x.new_empty(weight.shape[0], dtype=torch.float32) for _ in range(2))
    return _fake(x, weight, *options, out_dtype=None), *moments


def _fake_transposed(x: Tensor, weight: Tensor, bias: Any, *geometry: Any) -> Tensor:
    stride, padding, output_padding, groups, dilation = geometry
    axes = zip(
        x.shape[-2:], weight.shape[2:], stride, padding, output_padding, dilation, strict=True
    )
    sizes = [(n - 1) * s - 2 * p + d * (taps - 1) + more + 1 for n, taps, s, p, more, d in axes]
    channels_last = any(is_channels_last(each.shape, each.stride()) for each in (x, weight))
    return _empty_images(
        x, (*x.shape[:-3], weight.shape[1] * groups, *sizes), channels_last, x.dtype
    )


def _fake_weight_gradient(dy: Tensor, x: Tensor, taps: Sequence[int], *options: Any) -> Tensor:
    *_, groups, channels_last = options
    return _empty_images(x, (dy.shape[-3], x.shape[-3] // groups, *taps), channels_last, x.dtype)


def _empty_images(like: Tensor, shape: Sequence[Any], channels_last: bool, dtype: Any) -> Tensor:
    if not channels_last:
        return like.new_empty(shape, dtype=dtype)
    channels, height, width = shape[-3:]
    strides = (height * width * channels, 1, width * channels, channels)[-len(shape) :]
    return like.new_empty_strided(shape, strides, dtype=dtype)


def _geometry(kept: Arguments) -> tuple[Any, ...]:
    return *(pair(name, kept[name]) for name in ("stride", "padding", "dilation")), kept["groups"]


def _of_input(dy: Tensor, weight: Tensor, size: Sequence[Any], kept: Arguments) -> Tensor:
    stride, padding, dilation, groups = _geometry(kept)
    more = gradient_api.output_padding_of(size, weight.shape[2:], stride, padding, dilation)
    return CONV_TRANSPOSE2D(dy, weight, None, stride, padding, more, groups, dilation)


def _of_weight(dy: Tensor, x: Tensor, weight: Tensor, kept: Arguments) -> Tensor:
    channels_last = is_channels_last(weight.shape, weight.stride())
    return WEIGHT_GRADIENT(dy, x, list(weight.shape[2:]), *_geometry(kept), channels_last)


def _backward(kept: Arguments, wanted: set[str], grad: Tensor) -> Gradients:
    grad = gradients.before_activation(CONV2D, kept, grad)
    x, weight = kept["x"], kept["weight"]
    found, dy = {"residual": grad}, grad.to(x.dtype)
    if "bias" in wanted:
        found["bias"] = _per_channel(grad)
    if "x" in wanted:
        found["x"] = _of_input(dy, weight, x.shape[-2:], kept)
    if "weight" in wanted:
        found["weight"] = _of_weight(dy, x, weight, kept)
    return found


def _transposed_backward(kept: Arguments, wanted: set[str], grad: Tensor) -> Gradients:
    x, weight, found = kept["x"], kept["weight"], {}
    # An output padding of a whole stride or more makes room for windows that `x` does not have.
    axes = zip(
        pair("output_padding", kept["output_padding"]), pair("stride", kept["stride"]), strict=True
    )
    below, right = (more // stride for more, stride in axes)
    if "bias" in wanted:
        found["bias"] = _per_channel(grad)
    if "x" in wanted:
        found["x"] = CONV2D(grad, weight, None, *_geometry(kept))[..., : x.shape[-2], : x.shape[-1]]
    if "weight" in wanted:
        padded = F.pad(x, (0, right, 0, below)) if below or right else x
        found["weight"] = _of_weight(padded, grad, weight, kept)
    return found


def _weight_gradient_backward(kept: Arguments, wanted: set[str], grad: Tensor) -> Gradients:
    found = {}
    if "dy" in wanted:
        found["dy"] = CONV2D(kept["x"], grad, None, *_geometry(kept))
    if "x" in wanted:
        found["x"] = _of_input(kept["dy"], grad, kept["x"].shape[-2:], kept)
    return found


def _per_channel(grad: Tensor) -> Tensor:
    return grad.sum((0, 2, 3) if grad.ndim == 4 else (1, 2))


def _keep_all(given: Arguments, result: Tensor, wanted: set[str]) -> Arguments:
    return given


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
CONV2D_MOMENTS = TorchOp(
    "conv2d_moments(Tensor x, Tensor weight, Tensor? bias, int[2] stride, int[2] padding, "
    "int[2] dilation) -> (Tensor, Tensor, Tensor)",
    conv2d_moments,
    _fake_moments,
    exact_strides=True,
)
CONV_TRANSPOSE2D = TorchOp(
    "conv_transpose2d(Tensor x, Tensor weight, Tensor? bias, int[2] stride, int[2] padding, "
    "SymInt[2] output_padding, int groups, int[2] dilation) -> Tensor",
    gradient_api.conv_transpose2d,
    _fake_transposed,
    gradient=Gradient(_keep_all, _transposed_backward),
    autocast=("x", "weight"),
    flops=lambda x, weight, *_, out_shape: 2 * math.prod(x) * math.prod(weight[1:]),
    exact_strides=True,
)
WEIGHT_GRADIENT = TorchOp(
    "conv2d_weight_gradient(Tensor dy, Tensor x, SymInt[2] taps, int[2] stride, int[2] padding, "
    "int[2] dilation, int groups, bool channels_last) -> Tensor",
    gradient_api.weight_gradient,
    _fake_weight_gradient,
    gradient=Gradient(_keep_all, _weight_gradient_backward),
    flops=lambda dy, *_, out_shape: 2 * math.prod(dy) * math.prod(out_shape[1:]),
    exact_strides=True,
)
