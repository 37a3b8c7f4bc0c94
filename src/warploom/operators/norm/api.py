"""The public functions, and the gradients that `warploom.torch` calls."""

import numbers
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from warploom.calls import perform
from warploom.errors import Error
from warploom.ir.dtypes import DType
from warploom.library.reference import Operands
from warploom.library.request import Signature, optional
from warploom.operators.norm.problem import TYPES, LayerNorm, RmsNorm, Rows, Softmax
from warploom.operators.norm.request import backward_request, forward_request

_BINDING = "warploom.operators.norm.torch_op"
_SOFTMAX = Signature(
    "softmax",
    partial(forward_request, Softmax),
    {"x": TYPES},
    {"y": TYPES},
    torch=f"{_BINDING}:call_softmax",
)
_RMS_NORM = Signature(
    "rms_norm",
    partial(forward_request, RmsNorm),
    inputs={"x": TYPES, "weight": optional(TYPES), "residual": optional(TYPES)},
    outputs={"y": TYPES, "sum": TYPES},
    numbers=("eps",),
    torch=f"{_BINDING}:call_rms_norm",
)
_LAYER_NORM = replace(
    _RMS_NORM,
    name="layer_norm",
    request=partial(forward_request, LayerNorm),
    inputs={**_RMS_NORM.inputs, "bias": optional(TYPES)},
    torch=f"{_BINDING}:call_layer_norm",
)
_GRADIENTS = {
    kind.op: Signature(
        f"{kind.op}'s gradient",
        partial(backward_request, kind),
        inputs={**_RMS_NORM.inputs, "dy": TYPES},
        outputs=dict.fromkeys(("dx", "dweight", "dbias"), TYPES),
        numbers=("eps",),
        options=("dweight", "dbias"),
    )
    for kind in (RmsNorm, LayerNorm, Softmax)
}


def rms_norm(x: Any, weight: Any = None, eps: float = 1e-6, *, residual: Any = None) -> Any:
    """`x / sqrt(mean(x**2) + eps) * weight` over the last axis, in float32 and rounded once.

    With a `residual` it returns `(rms_norm(x + residual), x + residual)`.
    """
    return perform(_RMS_NORM, (x, weight, residual, None, None), [_checked_eps(eps)], ())


def layer_norm(
    x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *, residual: Any = None
) -> Any:
    """`(x - mean) / sqrt(variance + eps) * weight + bias` over the last axis.

    With a `residual` it returns `(layer_norm(x + residual), x + residual)`.
    """
    return perform(_LAYER_NORM, (x, weight, residual, bias, None, None), [_checked_eps(eps)], ())


def softmax(x: Any) -> Any:
    """`exp(x) / sum(exp(x))` over the last axis, in float32 and rounded once."""
    return perform(_SOFTMAX, (x, None), [], ())


def gradient(
    op: str,
    x: Any,
    dy: Any,
    weight: Any = None,
    residual: Any = None,
    eps: float = 0.0,
    dweight: DType | None = None,
    dbias: DType | None = None,
) -> Any:
    """The gradient of the matrix `x`, and of the weight and the bias if their types are given.

    `x` is what the forward pass normalised, or softmax's result. `residual` is added to `dx`.
    """
    arrays = x, weight, residual, dy, None, None, None
    return perform(_GRADIENTS[op], arrays, [eps], (dweight, dbias))


def public_call(problem: Rows, operands: Operands) -> Callable[[], Any]:
    inputs = {name: x for name, x in operands.items() if name not in problem.outputs}
    if problem.backward:
        inputs |= {name: problem.dtype for name in ("dweight", "dbias") if name in operands}
        inputs |= problem.numbers()
        return partial(gradient, problem.op, **inputs)
    functions: dict[str, Any] = {"rms_norm": rms_norm, "layer_norm": layer_norm, "softmax": softmax}
    return partial(functions[problem.op], **inputs)


def _checked_eps(eps: Any) -> float:
    if (type(eps) is not float and not isinstance(eps, numbers.Real)) or not float(eps) >= 0:
        raise Error(f"`eps` must be a Python number that is not negative, not {eps!r}.")
    return float(eps)
