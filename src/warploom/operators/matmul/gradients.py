"""The gradients of a product and of its epilogue, which a convolution shares.

Each is made of differentiable calls, so gradients of gradients work too.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from warploom.calls.torch_ops import Arguments, Gradients
from warploom.errors import Error

aten = torch.ops.aten

_ADDENDS = ("bias", "c", "residual")


def keep(given: Arguments, result: Tensor, wanted: set[str]) -> Arguments:
    """The arguments that the backward pass reads."""
    kept = given | {"refusal": _why_no_gradient(given)}
    # ReLU's slope can be read from its result, unless FP8 has rounded small values to zero.
    if given["activation"] == "relu" and result.element_size() > 1:
        kept["result"] = result
    elif given["activation"]:
        return kept  # its argument will be computed again
    return kept | {name: None for name in _ADDENDS if name in given}


def refuse(cause: str | None) -> None:
    if cause:
        raise Error(f"Warploom has no gradient for a call with {cause}.")


SCALES_REFUSAL = "scales in arrays. Multiply by them outside the call"
FP8_REFUSAL = "FP8 operands. Give them a gradient in an autograd.Function of your own"


def _why_no_gradient(given: Arguments) -> str | None:
    if given.get("epilogue"):
        return "an `epilogue`. Apply the function to the result instead"
    if given.get("scale_a") is not None or given.get("scale_b") is not None:
        return SCALES_REFUSAL
    if any(isinstance(x, Tensor) and x.element_size() == 1 for x in given.values()):
        return FP8_REFUSAL
    return None


def before_activation(op: Callable[..., Tensor], kept: Arguments, grad: Tensor) -> Tensor:
    """The gradient of the activation's argument, which `op` computes again if it must."""
    refuse(kept["refusal"])
    activation, out_dtype = kept["activation"], kept["out_dtype"]
    if grad.element_size() == 1:  # PyTorch has next to no arithmetic on FP8
        grad, out_dtype = grad.float(), torch.float32
    if activation is None:
        return grad
    if "result" in kept:
        return aten.threshold_backward(grad, kept["result"], 0)
    given = {name: value for name, value in kept.items() if name != "refusal"}
    given |= {"activation": None, "out_dtype": out_dtype}
    if "constant_weights" in given:
        given["constant_weights"] = False
    return through_activation(activation, op(**given), grad)


def activate(activation: str | None, x: Tensor) -> Tensor:
    if activation == "swiglu":
        gate, value = x.chunk(2, dim=-1)
        return F.silu(gate) * value
    if activation == "gelu_tanh":
        return F.gelu(x, approximate="tanh")
    return getattr(F, activation)(x) if activation else x


def through_activation(activation: str, x: Tensor, grad: Tensor) -> Tensor:
    """The gradient of `x`, from that of its activation."""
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


def of_factors(
    times: Callable[[Tensor, Tensor], Tensor],
    a: Tensor,
    b: Tensor,
    grad: Tensor,
    wanted: tuple[bool, bool],
) -> Gradients:
    """The gradients of `times(a, b)`, a scaled `torch.matmul`, under the names "a" and "b"."""
    found, b_is_vector = {}, b.ndim == 1
    if grad.dtype != a.dtype:
        grad = grad.to(a.dtype)
    if b_is_vector:
        b, grad = b[:, None], grad[..., None]
    if a.ndim == 1:
        a, grad = a[None], grad[..., None, :]
    if wanted[0]:
        found["a"] = times(grad, b.mT)
    if wanted[1]:
        if b.ndim == 2 < a.ndim:  # one product over all the batch, not a sum of rounded ones
            a, grad = (x.reshape(math.prod(x.shape[:-1]), x.shape[-1]) for x in (a, grad))
        # A weight's gradient is made in the weight's layout, or autograd would copy it.
        whole = times(grad.mT, a).mT if b.stride(-2) == 1 else times(a.mT, grad)
        found["b"] = whole[..., 0] if b_is_vector else whole
    return found
