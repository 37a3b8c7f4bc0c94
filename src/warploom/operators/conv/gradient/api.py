"""`wl.conv_transpose2d`, and the weight gradient that `warploom.torch` calls."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from warploom.calls import perform
from warploom.errors import Error
from warploom.library.reference import Operands
from warploom.library.request import Signature, optional
from warploom.operators.conv.api import channels_second
from warploom.operators.conv.gradient.problem import TYPES, ConvGradient, InputGradient
from warploom.operators.conv.gradient.request import transposed_request, weight_request

_TRANSPOSED = Signature(
    "conv_transpose2d",
    transposed_request,
    inputs={"dy": TYPES, "w": TYPES, "bias": optional(TYPES)},
    outputs={"dx": TYPES},
    options=("stride", "padding", "output_padding", "groups", "dilation"),
    keywords={"dy": "x", "w": "weight", "dx": "out"},
    torch="warploom.operators.conv.torch_op:conv_transpose2d",
)
_WEIGHT_GRADIENT = Signature(
    "conv2d's weight gradient",
    weight_request,
    inputs={"dy": TYPES, "x": TYPES},
    outputs={"dw": TYPES},
    options=("taps", "stride", "padding", "dilation", "groups", "channels_last"),
)


def conv_transpose2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    output_padding: int | Sequence[int] = 0,
    groups: int = 1,
    dilation: int | Sequence[int] = 1,
    *,
    out: Any = None,
) -> Any:
    """`F.conv_transpose2d`, which is the gradient of `conv2d` for its input.

    The result is channels-last if `x` or `weight` is, and that layout is the fast one.
    """
    options = stride, padding, output_padding, groups, dilation
    return perform(_TRANSPOSED, (x, weight, bias, out), [], _hashable(options))


def weight_gradient(dy: Any, x: Any, *options: Any, out: Any = None) -> Any:
    """The options are those that `_WEIGHT_GRADIENT` names, with the first four as pairs."""
    return perform(_WEIGHT_GRADIENT, (dy, x, out), [], _hashable(options))


def output_padding_of(
    size: Sequence[Any],
    taps: Sequence[Any],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> list[Any]:
    """How many rows and columns of a convolution's padded input no window reaches."""
    axes = zip(size, taps, stride, padding, dilation, strict=True)
    return [(n + 2 * pad - spread * (t - 1) - 1) % step for n, t, step, pad, spread in axes]


def public_call(problem: ConvGradient, operands: Operands) -> Callable[[], Any]:
    if any(problem.extra_padding):
        raise Error("no public call pads the two sides of a gradient differently.")
    images = {name: channels_second(x) for name, x in operands.items() if x.ndim == 4}
    geometry = problem.filter, problem.stride, problem.padding, problem.dilation
    if not isinstance(problem, InputGradient):
        options = *geometry, problem.groups, problem.channels_last
        return partial(weight_gradient, images["dy"], images["x"], *options, out=images["dw"])
    given = problem.stride, problem.padding, output_padding_of(problem.size, *geometry)
    return partial(
        conv_transpose2d, images["dy"], images["w"], operands.get("bias"), *given, problem.groups,
        problem.dilation, out=images["dx"],
    )  # fmt: skip


def _hashable(options: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple([tuple(value) if type(value) is list else value for value in options])
