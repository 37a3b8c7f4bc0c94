"""From the arguments of a transposed convolution, or of a weight's gradient, to a request."""

import numbers
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from warploom.errors import Error
from warploom.ir.dtypes import DType
from warploom.library import Strided
from warploom.library.problem import check_sizes
from warploom.library.request import Request, output, settled, window, with_unit_axis
from warploom.operators.conv.gradient.problem import InputGradient, WeightGradient
from warploom.operators.conv.request import is_channels_last, pair
from warploom.runtime import Array


def transposed_request(
    arrays: Mapping[str, Array],
    stride: Any,
    padding: Any,
    output_padding: Any,
    groups: Any,
    dilation: Any,
) -> Request:
    """The caller's `x` is the problem's `dy`."""
    _check_transposed(arrays, groups)
    stride, dilation = pair("stride", stride), pair("dilation", dilation)
    padding, output_padding = pair("padding", padding), pair("output_padding", output_padding)
    check_sizes(1, stride=min(stride), dilation=min(dilation))
    if not all(
        0 <= n < max(s, d) for n, s, d in zip(output_padding, stride, dilation, strict=True)
    ):
        raise Error(
            f"`output_padding`, {output_padding}, must be less than the stride or the dilation."
        )
    dy, w = _channels_fourth(window("dy", arrays["dy"])), _channels_fourth(window("w", arrays["w"]))
    height, width = (
        (dy.shape[1 + n] - 1) * stride[n] - 2 * padding[n] + dilation[n] * (w.shape[1 + n] - 1)
        + output_padding[n] + 1
        for n in (0, 1)
    )  # fmt: skip
    if min(height, width, *dy.shape[1:3]) < 1:
        raise Error(f"`x` of shape {arrays['dy'].shape} would give a result of {height}x{width}.")
    problem = InputGradient(
        dy.shape[0], (height, width), w.shape[3] * int(groups), w.shape[0],
        (w.shape[1], w.shape[2]), stride, padding, dilation, int(groups), dy.dtype, dy.dtype,
        channels_last=dy.strides[3] == 1, bias="bias" in arrays,
    )  # fmt: skip

    channels_last = any(is_channels_last(arrays[n].shape, arrays[n].strides) for n in ("dy", "w"))
    fresh = _fresh(
        "dx", dy.dtype, (problem.batch, problem.in_channels, height, width), channels_last
    )
    if len(arrays["dy"].shape) == 3:
        fresh = replace(fresh, shape=fresh.shape[1:], strides=fresh.strides[1:])
    result = output(arrays.get("dx"), dy.dtype, fresh)
    operands = {"dy": dy, "w": w, "dx": _channels_fourth(result)}
    if "bias" in arrays:
        operands["bias"] = settled(window("bias", arrays["bias"]), (0,))
    return Request(problem, operands, {"dx": result})


def weight_request(
    arrays: Mapping[str, Array],
    taps: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    channels_last: bool,
) -> Request:
    dy, x = (_channels_fourth(window(name, arrays[name])) for name in ("dy", "x"))
    problem = WeightGradient(
        x.shape[0], (x.shape[1], x.shape[2]), x.shape[3], dy.shape[3], taps, stride, padding,
        dilation, groups, x.dtype, x.dtype, x.strides[3] == 1,
    )  # fmt: skip
    if (dy.dtype, dy.shape) != (x.dtype, problem.operands()["dy"].shape):
        raise Error(f"a gradient of shape {arrays['dy'].shape} is not that of this convolution.")
    fresh = _fresh("dw", x.dtype, (dy.shape[3], x.shape[3] // groups, *taps), channels_last)
    result = output(arrays.get("dw"), x.dtype, fresh)
    return Request(problem, {"dy": dy, "x": x, "dw": _channels_fourth(result)}, {"dw": result})


def _check_transposed(arrays: Mapping[str, Array], groups: Any) -> None:
    x, weight = arrays["dy"], arrays["w"]
    if len(x.shape) not in (3, 4) or len(weight.shape) != 4 or x.shape[-3] != weight.shape[0]:
        raise Error(
            f"`x` has shape {x.shape} and `weight` {weight.shape}. conv_transpose2d takes "
            "[N, C, H, W] or [C, H, W], and [C, K / groups, R, S]."
        )
    if x.dtype != weight.dtype:
        raise Error(
            f"`x` is {x.dtype.long_name} and `weight` is {weight.dtype.long_name}. Convert one."
        )
    if not isinstance(groups, numbers.Integral) or int(groups) < 1:
        raise Error(f"`groups` must be a positive integer, not {groups!r}.")
    if "bias" in arrays and arrays["bias"].shape != (channels := weight.shape[1] * int(groups),):
        raise Error(
            f"`bias` has shape {arrays['bias'].shape}, and it must hold one value for each of the "
            f"{channels} output channels."
        )


def _channels_fourth(images: Strided) -> Strided:
    turned = (images if len(images.shape) == 4 else with_unit_axis(images, 0)).permuted(0, 2, 3, 1)
    return settled(turned, (3, 2, 1, 0) if turned.strides[3] == 1 else (2, 1, 3, 0))


def _fresh(name: str, dtype: DType, shape: tuple[int, ...], channels_last: bool) -> Strided:
    if not channels_last:
        return Strided.packed(name, dtype, *shape)
    return Strided.packed(name, dtype, shape[0], *shape[2:], shape[1]).permuted(0, 3, 1, 2)
