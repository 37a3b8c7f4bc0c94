"""PyTorch's convolution gradients and transposed convolutions, read as calls of ours."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from warploom.calls.torch_ops import Arguments, TorchOp
from warploom.operators.conv.gradient.api import output_padding_of
from warploom.operators.conv.request import is_channels_last
from warploom.operators.conv.torch_op import CONV_TRANSPOSE2D, WEIGHT_GRADIENT

aten = torch.ops.aten


def translate(
    op: Any, args: Sequence[Any], tensor: Callable[[Any], Any] = lambda x: x
) -> dict[int, tuple[TorchOp, Arguments]]:
    """A call of ours for each result that it can give, by the result's number.

    `tensor` gives an argument's tensor.
    """
    if op is aten.convolution.default and args[6]:
        x, weight, bias, *geometry = args
        if options := _options(tensor(weight), *geometry):
            return {0: (CONV_TRANSPOSE2D, {"x": x, "weight": weight, "bias": bias} | options)}
    if op is not aten.convolution_backward.default or args[7]:
        return {}
    dy, x, weight, _, *geometry, wanted = args
    filters, calls = tensor(weight), {}
    if not (options := _options(filters, *geometry)):
        return {}
    steps = [options[name] for name in ("stride", "padding", "dilation")]
    del options["output_padding"]
    more = output_padding_of(tensor(x).shape[2:], filters.shape[2:], *steps)
    if wanted[0] and all(type(n) is int for n in more):
        given = {"x": dy, "weight": weight, "bias": None, "output_padding": more}
        calls[0] = CONV_TRANSPOSE2D, given | options
    if wanted[1]:
        layout = is_channels_last(filters.shape, filters.stride())
        given = {"dy": dy, "x": x, "taps": list(filters.shape[2:]), "channels_last": layout}
        calls[1] = WEIGHT_GRADIENT, given | options
    return calls


def _options(
    weight: Any, stride: Any, padding: Any, dilation: Any, _: bool, output_padding: Any, groups: Any
) -> Arguments | None:
    """None unless the convolution has two dimensions and a fixed geometry."""
    pairs = {
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "output_padding": output_padding,
    }
    numbers = [*weight.shape[2:], groups, *(n for values in pairs.values() for n in values)]
    if weight.ndim != 4 or not all(type(n) is int for n in numbers):
        return None
    return {name: [values[0], values[-1]] for name, values in pairs.items()} | {"groups": groups}
