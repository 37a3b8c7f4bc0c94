"""`dot` in PyTorch."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor

from warploom.calls.torch_ops import Arguments, Gradient, Gradients, TorchOp, is_direct, refuse_out
from warploom.operators.dot import api
from warploom.operators.dot.request import NUMBER_BASES
from warploom.operators.matmul import gradients
from warploom.operators.matmul.torch_op import MATMUL, spelled

_SCALES = ("scale_x", "scale_y")


def dot(x: Tensor, y: Tensor, **options: Any) -> Tensor:
    """`wl.dot`, with its options but for `out`."""
    refuse_out(options)
    if is_direct((x, y, *options.values())):
        return api.dot(x, y, **options)
    return call_dot(x, y, **options)


def call_dot(x: Tensor, y: Tensor, **options: Any) -> Tensor:
    """Where `wl.dot` sends a call that autograd or a tracer must see."""
    for name, base in zip(_SCALES, NUMBER_BASES.values(), strict=True):
        number = options.pop(base, None)  # `wl.dot` passes a scale that is a number apart
        if options.pop(f"{name}_is_number", False):
            options[name] = number
        if isinstance(options.get(name), numbers.Real):
            options[name] = x.new_full((), options[name], dtype=torch.float32)
    return DOT(x, y, **spelled(options))


def _kernel(x: Tensor, y: Tensor, scale_x: Any, scale_y: Any, out_dtype: Any) -> Tensor:
    return api.dot(x, y, scale_x=scale_x, scale_y=scale_y, out_dtype=out_dtype)


def _fake(x: Tensor, y: Tensor, scale_x: Any, scale_y: Any, out_dtype: Any) -> Tensor:
    torch._check(x.shape[-1] == y.shape[-1], lambda: f"no dot of {x.shape} and {y.shape}.")
    rows = torch.broadcast_shapes(x.shape[:-1], y.shape[:-1])
    return x.new_empty(rows, dtype=out_dtype or torch.float32)


def _backward(kept: Arguments, wanted: set[str], grad: Tensor) -> Gradients:
    # A scale that was a number has become a tensor with no dimensions and no gradient.
    scales = {name: kept[name] for name in _SCALES if kept[name] is not None}
    if any(scale.ndim or name in wanted for name, scale in scales.items()):
        gradients.refuse(gradients.SCALES_REFUSAL)
    if 1 in (kept["x"].element_size(), kept["y"].element_size()):
        gradients.refuse(gradients.FP8_REFUSAL)
    factor = math.prod(scales.values(), start=grad.float())[..., None, None]

    def times(other: Tensor) -> Tensor:
        rows = other.expand(*grad.shape, -1)[..., None]
        if torch.is_grad_enabled():  # a scale has no gradient of its own
            return MATMUL(rows, factor.to(other.dtype))[..., 0]
        # As a scale, the gradient keeps its float32 whatever the operands' type.
        return MATMUL(rows, other.new_ones(1, 1), scale_a=factor)[..., 0]

    return {name: times(kept[other]) for name, other in ("xy", "yx") if name in wanted}


DOT = TorchOp(
    "dot(Tensor x, Tensor y, Tensor? scale_x=None, Tensor? scale_y=None, "
    "ScalarType? out_dtype=None) -> Tensor",
    _kernel,
    _fake,
    gradient=Gradient(lambda given, result, wanted: given, _backward),
    autocast=("x", "y"),
    flops=lambda x, *_, out_shape: 2 * math.prod(out_shape) * x[-1],
)
