"""The function that compiled graphs call."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from warploom.calls import perform
from warploom.errors import Error
from warploom.ir.dtypes import f32
from warploom.library import HALVES
from warploom.library.reference import Operands
from warploom.library.request import Request, Signature, optional, output
from warploom.operators.conv.api import channels_second
from warploom.operators.conv.moments.problem import ConvMoments
from warploom.operators.conv.request import conv_request, pair
from warploom.runtime import Array


def conv2d_moments(x: Any, weight: Any, bias: Any, *geometry: Any, out: Any = (None,) * 3) -> Any:
    """The result, its means and its variances. `geometry` is the stride, padding and dilation."""
    pairs = tuple(pair("the geometry", each) for each in geometry)
    return perform(_SIGNATURE, (x, weight, bias, *out), [], pairs)


def public_call(problem: ConvMoments, operands: Operands) -> Callable[[], Any]:
    if any(problem.extra_padding):
        raise Error("no call with moments pads the two sides differently.")
    x, w, d = (channels_second(operands[name]) for name in "xwd")
    geometry = problem.stride, problem.padding, problem.dilation
    out = d, operands["mean"], operands["variance"]
    return partial(conv2d_moments, x, w, operands.get("bias"), *geometry, out=out)


def _request(arrays: Mapping[str, Array], stride: Any, padding: Any, dilation: Any) -> Request:
    conv = conv_request(arrays, stride, padding, dilation, 1, None, None, False, None)
    problem = ConvMoments(**conv.problem.fields())
    fresh = problem.operands()
    moments = {name: output(arrays.get(name), None, fresh[name]) for name in problem.outputs[1:]}
    return Request(problem, {**conv.operands, **moments}, {**conv.results, **moments})


_SIGNATURE = Signature(
    "conv2d_moments",
    _request,
    inputs={"x": HALVES, "w": HALVES, "bias": optional([*HALVES, f32])},
    outputs={"d": HALVES, "mean": [f32], "variance": [f32]},
    options=("stride", "padding", "dilation"),
)
