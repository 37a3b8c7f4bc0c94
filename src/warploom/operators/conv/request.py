"""From the arguments of conv2d to a request."""

import itertools
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from warploom.errors import Error
from warploom.library import Strided
from warploom.library.problem import Pair
from warploom.library.request import Request, addend, output, settled, window, with_unit_axis
from warploom.operators.conv.problem import Conv2d
from warploom.operators.matmul.factors import usual_output
from warploom.runtime import Array


def conv_request(
    arrays: Mapping[str, Array],
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
    activation: str | None,
    epilogue: str | None,
    constant_weights: bool,
    out_dtype: Any,
) -> Request:
    _check_shapes(arrays["x"], arrays["w"], arrays.get("bias"), groups)
    batched = len(arrays["x"].shape) == 4

    def channels_fourth(images: Strided) -> Strided:
        return (images if batched else with_unit_axis(images, 0)).permuted(0, 2, 3, 1)

    x = channels_fourth(window("x", arrays["x"]))
    w = window("w", arrays["w"], bool(constant_weights)).permuted(0, 2, 3, 1)
    if x.dtype != w.dtype:
        raise Error(
            f"`x` is {x.dtype.long_name} and `weight` is {w.dtype.long_name}. Convert one of them."
        )
    taps = w.shape[1], w.shape[2]
    stride, dilation = pair("stride", stride), pair("dilation", dilation)
    padding, extra_padding = paddings(padding, taps, stride, dilation)
    problem = Conv2d(
        batch=x.shape[0],
        size=(x.shape[1], x.shape[2]),
        in_channels=x.shape[3],
        out_channels=w.shape[0],
        filter=taps,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=int(groups),
        dtype=x.dtype,
        channels_last=x.strides[3] == 1,
        bias="bias" in arrays,
        activation=activation,
        residual="c" in arrays,
        epilogue=epilogue and str(epilogue),
        extra_padding=extra_padding,
    )

    dtype, images, filters = usual_output(x.dtype), problem.batch, problem.out_channels
    if any(is_channels_last(arrays[role].shape, arrays[role].strides) for role in "xw"):
        fresh = Strided.packed("d", dtype, images, *problem.out_size, filters).permuted(0, 3, 1, 2)
    else:
        fresh = Strided.packed("d", dtype, images, filters, *problem.out_size)
    if not batched:
        fresh = replace(fresh, shape=fresh.shape[1:], strides=fresh.strides[1:])
    result = output(arrays.get("d"), out_dtype, fresh)
    operands = {"x": x, "w": w, "d": channels_fourth(result)}
    if "c" in arrays:
        operands["c"] = channels_fourth(addend("c", arrays["c"], result.shape))
    for role, operand in operands.items():
        order = (3, 2, 1, 0) if operand.strides[3] == 1 else (2, 1, 3, 0)
        operands[role] = settled(operand, order)
    if "bias" in arrays:
        operands["bias"] = settled(window("bias", arrays["bias"]), (0,))
    return Request(replace(problem, out=result.dtype), operands, {"d": result})


def pair(name: str, value: Any) -> Pair:
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    if len(values) not in (1, 2) or not all(isinstance(v, numbers.Integral) for v in values):
        raise Error(f"`{name}` must be an integer or a pair of integers, not {value!r}.")
    return int(values[0]), int(values[-1])


def paddings(padding: Any, taps: Pair, stride: Pair, dilation: Pair) -> tuple[Pair, Pair]:
    """The padding of every side, and what is added to it below and to the right."""
    if not isinstance(padding, str):
        return pair("padding", padding), (0, 0)
    if padding == "valid":
        return (0, 0), (0, 0)
    if padding != "same":
        raise Error(f"`padding` must be integers, 'same' or 'valid', not {padding!r}.")
    if stride != (1, 1):
        raise Error(f"padding='same' needs a stride of 1, and this one is {stride}.")
    height, width = (step * (extent - 1) for step, extent in zip(dilation, taps, strict=True))
    return (height // 2, width // 2), (height % 2, width % 2)


def _check_shapes(x: Array, weight: Array, bias: Array | None, groups: Any) -> None:
    if len(x.shape) not in (3, 4):
        raise Error(f"`x` has shape {x.shape}, and conv2d takes [N, C, H, W] or [C, H, W].")
    if len(weight.shape) != 4:
        raise Error(f"`weight` has shape {weight.shape}, and conv2d takes [K, C / groups, R, S].")
    if not isinstance(groups, numbers.Integral) or int(groups) < 1:
        raise Error(f"`groups` must be a positive integer, not {groups!r}.")
    if x.shape[-3] != weight.shape[1] * int(groups):
        raise Error(
            f"`x` of shape {x.shape} has {x.shape[-3]} channels, and `weight` of shape "
            f"{weight.shape} with groups={groups} takes {weight.shape[1] * int(groups)}. Shapes "
            "are [N, C, H, W] whatever the layout in memory."
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise Error(
            f"`bias` has shape {bias.shape}, and it must hold one value for each of the "
            f"{weight.shape[0]} output channels."
        )


def is_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """As PyTorch judges it: each of C, W, H and N steps over all of the one before.

    Where sizes of 1 make both layouts true, the strides still tell.
    """
    order = (-3, -1, -2, -4)[: len(shape)]
    nested = all(strides[b] >= strides[a] * shape[a] for a, b in itertools.pairwise(order))
    return bool(nested and 0 < strides[-3] < strides[-2] * shape[-2] and 0 not in shape[-3:])
