"""The row operators in PyTorch."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from warploom.calls.torch_ops import Arguments, Gradient, Gradients, TorchOp
from warploom.errors import Error
from warploom.ir.dtypes import as_dtype
from warploom.operators.norm import api

# The operators that autocast runs in float32, on a GPU, in this release of PyTorch.
_WIDENED = {
    name
    for name, overload in [("rms_norm", ""), ("layer_norm", ""), ("softmax", ".int")]
    if torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}{overload}", "AutocastCUDA")
}


def rms_norm(
    x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, residual: Tensor | None = None
) -> Any:
    """`wl.rms_norm`. `x` and `residual` may have different types, and are promoted as by `+`."""
    x, residual = _promoted("rms_norm", x, residual)
    return call_rms_norm(x, weight, eps, residual)


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
) -> Any:
    """`wl.layer_norm`. `x` and `residual` may have different types, and are promoted as by `+`."""
    x, residual = _promoted("layer_norm", x, residual)
    return call_layer_norm(x, weight, bias, eps, residual)


def softmax(x: Tensor) -> Tensor:
    """`wl.softmax`."""
    return SOFTMAX(_promoted("softmax", x, None)[0])


def call_rms_norm(x: Tensor, weight: Any, eps: float, residual: Any) -> Any:
    if residual is None:
        return RMS_NORM(x, weight, eps)
    return ADD_RMS_NORM(x, residual, weight, eps)


def call_layer_norm(x: Tensor, weight: Any, bias: Any, eps: float, residual: Any) -> Any:
    if residual is None:
        return LAYER_NORM(x, weight, bias, eps)
    return ADD_LAYER_NORM(x, residual, weight, bias, eps)


def call_softmax(x: Tensor) -> Tensor:
    return SOFTMAX(x)


def _promoted(name: str, x: Tensor, residual: Any) -> tuple[Tensor, Any]:
    """The operands in the type that PyTorch's own operator would work in."""
    if name in _WIDENED and torch.is_autocast_enabled() and x.is_cuda and x.dtype.itemsize == 2:
        dtype = torch.float32
    elif isinstance(residual, Tensor) and residual.dtype != x.dtype:
        dtype = torch.promote_types(x.dtype, residual.dtype)
    else:
        return x, residual
    return x.to(dtype), None if residual is None else residual.to(dtype)


def _keep(given: Arguments, result: Any, wanted: set[str]) -> Arguments:
    bias = given.get("bias")
    return {
        "x": result[1] if "residual" in given else given["x"],
        "weight": given["weight"],
        "eps": given["eps"],
        "bias_dtype": None if bias is None else bias.dtype,
    }


def _backward(op: str, kept: Arguments, wanted: set[str], dy: Any, dsum: Any = None) -> Gradients:
    x, weight = kept["x"], kept["weight"]
    if dy is None:
        return {"x": dsum, "residual": dsum}
    dweight = weight.dtype if "weight" in wanted else None
    dbias = kept["bias_dtype"] if "bias" in wanted else None
    dx, *sums = _gradient(op, x, dy, weight, dsum, kept["eps"], dweight, dbias)
    names = [name for name in ("weight", "bias") if name in wanted]
    return {"x": dx, "residual": dx, **dict(zip(names, sums, strict=True))}


def _softmax_backward(kept: Arguments, wanted: set[str], dy: Tensor) -> Gradients:
    return {"x": _gradient("softmax", kept["y"], dy, None, None, 0.0, None, None)[0]}


def _gradient(op: str, x: Tensor, dy: Tensor, weight: Any, added: Any, *rest: Any) -> list[Tensor]:
    if torch.is_grad_enabled():
        raise Error(f"{op} has no second derivative. Use PyTorch's here.")
    shape = math.prod(x.shape[:-1]), x.shape[-1]
    rows = [None if each is None else each.reshape(shape) for each in (x, dy, added)]
    dx, *sums = ROWS_BACKWARD(op, rows[0], rows[1], weight, rows[2], *rest)
    return [dx.view(x.shape), *sums]


def _run_backward(
    op: str, x: Tensor, dy: Tensor, weight: Any, added: Any, eps: float, *types: Any
) -> Any:
    dweight, dbias = (dtype and as_dtype(dtype) for dtype in types)
    results = api.gradient(op, x, dy, weight, added, eps, dweight, dbias)
    return list(results) if isinstance(results, tuple) else [results]


def _fake_backward(
    op: str, x: Tensor, dy: Tensor, weight: Any, added: Any, eps: float, *types: Any
) -> Any:
    return [_like(x), *(x.new_empty(x.shape[-1], dtype=dtype) for dtype in types if dtype)]


def _like(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _two_like(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _like(x), _like(x)


_RMS, _LAYER = (Gradient(_keep, partial(_backward, op)) for op in ("rms_norm", "layer_norm"))
_AFFINE = "Tensor? weight=None, Tensor? bias=None, float eps=1e-5"

RMS_NORM = TorchOp(
    "rms_norm(Tensor x, Tensor? weight=None, float eps=1e-6) -> Tensor",
    api.rms_norm,
    _like,
    gradient=_RMS,
)
ADD_RMS_NORM = TorchOp(
    "add_rms_norm(Tensor x, Tensor residual, Tensor? weight=None, float eps=1e-6) "
    "-> (Tensor, Tensor)",
    lambda x, residual, *rest: api.rms_norm(x, *rest, residual=residual),
    _two_like,
    gradient=_RMS,
)
LAYER_NORM = TorchOp(
    f"layer_norm(Tensor x, {_AFFINE}) -> Tensor", api.layer_norm, _like, gradient=_LAYER
)
ADD_LAYER_NORM = TorchOp(
    f"add_layer_norm(Tensor x, Tensor residual, {_AFFINE}) -> (Tensor, Tensor)",
    lambda x, residual, *rest: api.layer_norm(x, *rest, residual=residual),
    _two_like,
    gradient=_LAYER,
)
SOFTMAX = TorchOp(
    "softmax(Tensor x) -> Tensor",
    api.softmax,
    _like,
    gradient=Gradient(lambda given, result, wanted: {"y": result}, _softmax_backward),
)
ROWS_BACKWARD = TorchOp(
    "rows_backward(str op, Tensor x, Tensor dy, Tensor? weight, Tensor? added, float eps, "
    "ScalarType? dweight, ScalarType? dbias) -> Tensor[]",
    _run_backward,
    _fake_backward,
)
