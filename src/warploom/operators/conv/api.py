"""The public function. It sorts its arguments into arrays and options."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from warploom.calls import perform
from warploom.calls.epilogues import formula_of
from warploom.library import FLOATS
from warploom.library.reference import Array, Operands
from warploom.library.request import Signature, optional
from warploom.operators.conv.problem import Conv2d
from warploom.operators.conv.request import conv_request
from warploom.operators.matmul.api import Epilogue

_GEOMETRY = ("stride", "padding", "dilation", "groups")
CONV2D = Signature(
    "conv2d",
    conv_request,
    inputs={"x": FLOATS, "w": FLOATS, "bias": optional(FLOATS), "c": optional(FLOATS)},
    outputs={"d": FLOATS},
    options=(*_GEOMETRY, "activation", "epilogue", "constant_weights", "out_dtype"),
    keywords={"w": "weight", "c": "residual", "d": "out"},
    in_place={"d": "c"},
    torch="warploom.operators.conv.torch_op:call_conv2d",
)


def conv2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    activation: str | None = None,
    residual: Any = None,
    epilogue: Epilogue | None = None,
    constant_weights: bool = False,
    out_dtype: Any = None,
    out: Any = None,
) -> Any:
    """`epilogue(activation(conv(x, weight) + bias + residual))`, as `F.conv2d` has it.

    Shapes are [N, C, H, W] whatever the layout. The result is channels-last if `x` or `weight`
    is, and that layout is the fast one.
    """
    geometry: tuple[Any, ...] = stride, padding, dilation, groups
    if list in (type(stride), type(padding), type(dilation)):
        geometry = tuple(tuple(value) if type(value) is list else value for value in geometry)
    formula = None if epilogue is None else formula_of(epilogue)
    options = *geometry, activation, formula, constant_weights, out_dtype
    return perform(CONV2D, (x, weight, bias, residual, out), [], options)


def public_call(problem: Conv2d, operands: Operands, **options: Any) -> Callable[[], Any]:
    images = {name: channels_second(x) for name, x in operands.items() if x.ndim == 4}
    given = {
        "stride": problem.stride,
        "padding": "same" if any(problem.extra_padding) else problem.padding,
        "dilation": problem.dilation,
        "groups": problem.groups,
        "activation": problem.activation,
        "out": images["d"],
    }
    if problem.residual:
        given["residual"] = images["c"]
    return partial(conv2d, images["x"], images["w"], operands.get("bias"), **given | options)


def channels_second(image: Array) -> Array:
    order = (0, 3, 1, 2)
    return image.transpose(order) if isinstance(image, np.ndarray) else image.permute(order)
