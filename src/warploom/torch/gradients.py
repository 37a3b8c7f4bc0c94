"""The operators' gradients. Products run on our kernels, and a convolution's are PyTorch's.

Each is made of differentiable calls, so gradients of gradients work too.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad

from warploom.errors import Error
from warploom.torch.aten import Arguments, named, with_beta

Gradients = dict[str, Tensor]

aten = torch.ops.aten


def track(op: Any, keyset: Any, *arguments: Any) -> Tensor:
    """An operator's kernel for autograd. The one that PyTorch would make drops tangents."""
    refuse_tangents(arguments)
    below = partial(_below_autograd, op, keyset)
    if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
        return _Tracked.apply(op, below, *arguments)
    return below(*arguments)


def refuse_tangents(arguments: Iterable[Any]) -> None:
    if forward_ad._current_level >= 0 and any(
        isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in arguments
    ):
        raise Error("Warploom's operators have no forward-mode derivative. Use PyTorch's here.")


def _below_autograd(op: Any, keyset: Any, *arguments: Any) -> Tensor:
    with torch._C._AutoDispatchBelowAutograd():
        return op.redispatch(keyset & torch._C._after_autograd_keyset, *arguments)


class _Tracked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: Any, compute: Callable[..., Tensor], *arguments: Any) -> Tensor:
        result = compute(*arguments)
        ctx.op = op
        _save(ctx, with_beta(named(op, arguments, {})), result)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_backward(ctx.op, ctx, ctx.needs_input_grad[2:], grad)


def _save(ctx: Any, given: Arguments, result: Tensor) -> None:
    tensors = {name: value for name, value in given.items() if isinstance(value, Tensor)}
    ctx.options = {name: value for name, value in given.items() if name not in tensors}
    ctx.like = {name: (value.shape, value.dtype) for name, value in tensors.items()}
    # ReLU's slope can be read from its result, unless FP8 has rounded small values to zero.
    if given.get("activation") == "relu" and result.element_size() > 1:
        tensors["result"] = result
    if "result" in tensors or not given.get("activation"):
        # Addends are needed only to compute an activation's argument again.
        tensors = {n: x for n, x in tensors.items() if n not in ("bias", "c", "residual")}
    ctx.names = tuple(tensors)
    ctx.save_for_backward(*tensors.values())


def _backward(op: Any, ctx: Any, needs: Sequence[bool], grad: Tensor) -> tuple[Tensor | None, ...]:
    names = [entry.name for entry in op._schema.arguments][: len(needs)]
    wanted = {name for name, needed in zip(names, needs, strict=True) if needed}
    given = ctx.options | dict(zip(ctx.names, ctx.saved_tensors, strict=True))
    if grad.layout is not torch.strided:
        grad = grad.to_dense()
    if grad.element_size() == 1:  # PyTorch has next to no arithmetic on FP8
        grad, given["out_dtype"] = grad.float(), torch.float32
    # A number that scales `dot` arrives as a tensor with no dimensions.
    numbers = {name for name in ("scale_x", "scale_y") if name in ctx.like and not given[name].ndim}
    _refuse_if_unknown(given, {n: x for n, x in ctx.like.items() if n not in numbers - wanted})
    grad = _before_activation(op, given, grad)
    found = _FORMULAS[op._opname](given, grad, wanted)

    def fitted(name: str) -> Tensor:
        shape, dtype = ctx.like[name]
        return found[name].sum_to_size(shape).to(dtype)

    return tuple(fitted(name) if name in wanted & found.keys() else None for name in names)


def _refuse_if_unknown(given: Arguments, like: dict[str, Any]) -> None:
    if given.get("epilogue"):
        cause = "an `epilogue`. Apply the function to the result instead"
    elif any(name.startswith("scale") for name in like):
        cause = "scales in arrays. Multiply by them outside the call"
    elif any(dtype.itemsize == 1 for _, dtype in like.values()):
        cause = "FP8 operands. Give them a gradient in an autograd.Function of your own"
    else:
        return
    raise Error(f"Warploom has no gradient for a call with {cause}.")


def _before_activation(op: Any, given: Arguments, grad: Tensor) -> Tensor:
    """The gradient of the activation's argument, which is computed again rather than kept."""
    activation = given.get("activation")
    if activation is None:
        return grad
    if "result" in given:
        return aten.threshold_backward(grad, given["result"], 0)
    x = op(**given | {"activation": None, "constant_weights": False})
    if activation == "relu":
        return aten.threshold_backward(grad, x, 0)
    if activation == "silu":
        return _silu_backward(grad, x)
    if activation == "swiglu":
        gate, value = x.chunk(2, dim=-1)
        return torch.cat([_silu_backward(grad * value, gate), grad * F.silu(gate)], dim=-1)
    return aten.gelu_backward(grad, x, approximate="none" if activation == "gelu" else "tanh")


def _silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    if not torch.is_grad_enabled():  # PyTorch's own has no second derivative
        return aten.silu_backward(grad, x)
    step = x.sigmoid()
    return grad * step * (1 + x * (1 - step))


def _matmul(given: Arguments, grad: Tensor, wanted: set[str]) -> Gradients:
    a, b = given["a"], given["b"]
    found = {"bias": grad} | (
        {"c": grad * given["beta"]} if given["beta"] and "c" in wanted else {}
    )
    grad = grad.to(a.dtype)
    if b.ndim == 1:
        b, grad = b[:, None], grad[..., None]
    if a.ndim == 1:
        a, grad = a[None], grad[..., None, :]

    def times(left: Tensor, right: Tensor) -> Tensor:
        return torch.ops.warploom.matmul.default(left, right, alpha=given["alpha"])

    if "a" in wanted:
        found["a"] = times(grad, b.mT)
    if "b" in wanted:
        if b.ndim == 2:  # one product over every row of the batch, not a sum of rounded ones
            a, grad = (x.reshape(math.prod(x.shape[:-1]), x.shape[-1]) for x in (a, grad))
        # A weight's gradient is made in the weight's layout, or autograd would copy it.
        found["b"] = times(grad.mT, a).mT if b.stride(-2) == 1 else times(a.mT, grad)
        if given["b"].ndim == 1:
            found["b"] = found["b"][..., 0]
    return found


def _linear(given: Arguments, grad: Tensor, wanted: set[str]) -> Gradients:
    roles = {"x": "a", "weight": "b"}
    factors = {"a": given["x"], "b": given["weight"].t()}
    found = _matmul(given | factors, grad, {roles.get(name, name) for name in wanted})
    if "a" in found:
        found["x"] = found["a"]
    if "b" in found:
        found["weight"] = found["b"].t()
    return found


def _dot(given: Arguments, grad: Tensor, wanted: set[str]) -> Gradients:
    for scale in given["scale_x"], given["scale_y"]:
        grad = grad if scale is None else grad.float() * scale

    def times(other: Tensor) -> Tensor:
        # As a scale, the gradient keeps its float32 whatever the operands' type.
        rows = other.expand(*grad.shape, -1)[..., None]
        scale = grad.float()[..., None, None]
        if torch.is_grad_enabled():  # a scale has no gradient of its own
            return torch.ops.warploom.matmul.default(rows, scale.to(other.dtype))[..., 0]
        return torch.ops.warploom.matmul.default(rows, other.new_ones(1, 1), scale_a=scale)[..., 0]

    return {name: times(given[other]) for name, other in ("xy", "yx") if name in wanted}


def _conv2d(given: Arguments, grad: Tensor, wanted: set[str]) -> Gradients:
    x, weight = given["x"], given["weight"]
    found = {"residual": grad}
    if x.ndim == 3:
        x, grad = x[None], grad[None]
    if "bias" in wanted:
        found["bias"] = grad.sum((0, 2, 3))
    if wanted & {"x", "weight"}:
        geometry = given["stride"], given["padding"], given["dilation"], False, [0, 0]
        mask = ["x" in wanted, "weight" in wanted, False]
        found["x"], found["weight"], _ = aten.convolution_backward(
            grad.to(x.dtype), x, weight, None, *geometry, given["groups"], mask
        )
    return found


_FORMULAS = {"matmul": _matmul, "linear": _linear, "dot": _dot, "conv2d": _conv2d}
