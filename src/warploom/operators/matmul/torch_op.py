"""`matmul` and `linear` in PyTorch, and the forms of them that only the Inductor pass calls."""

import math
import numbers
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from warploom.calls.epilogues import Formula, formula_of, is_self_contained
from warploom.calls.torch_ops import (
    Arguments,
    Gradient,
    Gradients,
    TorchOp,
    is_direct,
    refuse_out,
    torch_dtype,
)
from warploom.errors import Error
from warploom.operators.matmul import api, gradients
from warploom.operators.matmul.joined import joined_linear
from warploom.operators.quantized.weight import QuantizedWeight

ENDING = (
    "str? activation=None, str? epilogue=None, bool constant_weights=False, "
    "ScalarType? out_dtype=None"
)
_TERMS = (
    "Tensor? bias=None, Tensor? c=None, Tensor? scale_a=None, Tensor? scale_b=None, "
    f"float alpha=1.0, float? beta=None, bool fast_accumulate=False, {ENDING}"
)
_TRAINING_TERMS = "Tensor a, Tensor b, Tensor? bias, float alpha, str activation"


def matmul(a: Tensor, b: Tensor, **options: Any) -> Tensor:
    """`wl.matmul`, with its options but for `out`."""
    refuse_out(options)
    if is_direct((a, b, *options.values())):
        return api.matmul(a, b, **options)
    return call_matmul(a, b, **options)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
    """`wl.linear`, with its options but for `out`."""
    refuse_out(options)
    if is_direct((x, weight, bias, *options.values())):
        return api.linear(x, weight, bias, **options)
    if type(weight) is QuantizedWeight:
        from warploom.operators.quantized import torch_op  # which imports this module

        return torch_op.linear(x, weight, bias=bias, **_with_factors(options))
    return call_linear(x, weight, bias=bias, **options)


def call_matmul(a: Tensor, b: Tensor, **options: Any) -> Tensor:
    """Where `wl.matmul` sends a call that autograd or a tracer must see."""
    return MATMUL(a, b, **_with_factors(options))


def call_linear(x: Tensor, weight: Tensor, **options: Any) -> Tensor:
    """Where `wl.linear` sends a call that autograd or a tracer must see."""
    return LINEAR(x, weight, **_with_factors(options))


def _with_factors(options: Arguments) -> Arguments:
    """The options as the schema takes them, with any scale that is a number moved into alpha."""
    # The dispatcher would read a tensor as its number, and drop its gradient.
    if isinstance(options.get("alpha"), Tensor) or isinstance(options.get("beta"), Tensor):
        raise Error("`alpha` and `beta` must be Python numbers. Multiply by a tensor outside.")
    for name in "scale_a", "scale_b":
        if options.get(name) is not None and isinstance(options[name], numbers.Real):
            options["alpha"] = options.get("alpha", 1.0) * float(options.pop(name))
    return spelled(options)


def spelled(options: Arguments) -> Arguments:
    """The options, with the epilogue and the result's type as a schema takes them."""
    if options.get("epilogue") is not None:
        options["epilogue"] = _text_of(options["epilogue"])
    if "out_dtype" in options:
        options["out_dtype"] = torch_dtype(options["out_dtype"])
    return options


def _text_of(epilogue: Callable[[Any], Any]) -> str:
    """torch.compile would not notice a change in a variable that the epilogue reads."""
    if torch.compiler.is_compiling() and isinstance(epilogue, FunctionType):
        code = epilogue.__code__
        if not code.co_freevars and code.co_argcount == 1 and (text := _constant_text(epilogue)):
            return text
    return _current_text(epilogue)


@torch.compiler.assume_constant_result
def _constant_text(epilogue: Callable[[Any], Any]) -> str:
    return str(formula_of(epilogue)) if is_self_contained(epilogue) else ""


@torch.compiler.disable(reason="the epilogue reads variables. Write their values into it.")
def _current_text(epilogue: Callable[[Any], Any]) -> str:
    return str(formula_of(epilogue))


def beta_of(given: Arguments) -> float:
    """Left out, it is 1 if there is a `c`, as in `addmm`."""
    return float(given["c"] is not None) if given["beta"] is None else given["beta"]


def usual_output(x: Tensor) -> torch.dtype:
    return torch.bfloat16 if x.element_size() == 1 else x.dtype


def _product(
    function: Callable[..., Tensor],
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    c: Tensor | None,
    scale_a: Tensor | None,
    scale_b: Tensor | None,
    alpha: float,
    beta: float | None,
    fast_accumulate: bool,
    activation: str | None,
    epilogue: str | None,
    constant_weights: bool,
    out_dtype: torch.dtype | None,
) -> Tensor:
    return function(
        a, b, bias=bias, c=c, scale_a=scale_a, scale_b=scale_b, alpha=alpha, beta=beta,
        fast_accumulate=fast_accumulate, activation=activation,
        epilogue=epilogue and Formula(epilogue), constant_weights=constant_weights,
        out_dtype=out_dtype,
    )  # fmt: skip


def _fake_matmul(a: Tensor, b: Tensor, *, activation: Any, out_dtype: Any, **_: Any) -> Tensor:
    depth = b.shape[-2] if b.ndim > 1 else b.shape[0]
    torch._check(a.shape[-1] == depth, lambda: f"cannot multiply {a.shape} by {b.shape}.")
    shape = [*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1]]
    if b.ndim > 1:
        shape.append(b.shape[-1] // 2 if activation == "swiglu" else b.shape[-1])
    return a.new_empty(shape, dtype=out_dtype or usual_output(a))


def _fake_linear(x: Tensor, weight: Tensor, **options: Any) -> Tensor:
    return _fake_matmul(x, weight.t(), **options)


def _flops(a: Any, *rest: Any, out_shape: Any) -> int:
    return 2 * math.prod(out_shape) * a[-1] * (2 if "swiglu" in rest else 1)


def _keep(given: Arguments, result: Tensor, wanted: set[str]) -> Arguments:
    kept = gradients.keep(given, result, wanted)
    kept["beta"] = beta_of(given)
    if given["activation"] is None or "result" in kept:  # else the product is done again
        first, second = list(given)[:2]
        for name, other in (first, second), (second, first):
            if other not in wanted:  # as in PyTorch, a frozen layer's input may then be overwritten
                x = given[name]
                kept[name] = x.new_empty_strided([0] * x.ndim, x.stride())
    return kept


def of_bias(grad: Tensor) -> Tensor:
    """The sums of the columns."""
    # A graph gets autograd's sum, which `wt.compile` folds into the weight's gradient.
    if grad.ndim < 2 or torch.compiler.is_compiling():
        return grad
    if torch._C._is_any_autocast_enabled():  # it would round our terms, but not autograd's
        return grad
    rows = grad.reshape(math.prod(grad.shape[:-1]), grad.shape[-1])
    ones = torch.ones(rows.shape[0], dtype=grad.dtype, device=grad.device)
    return MATMUL(ones, rows, out_dtype=torch.float32)


def _backward(op: TorchOp, kept: Arguments, wanted: set[str], grad: Tensor) -> Gradients:
    grad = gradients.before_activation(op, kept, grad)
    first, second = op.names[:2]
    a, b = kept[first], kept[second].t() if op is LINEAR else kept[second]
    times = partial(MATMUL, alpha=kept["alpha"])
    factors = gradients.of_factors(times, a, b, grad, (first in wanted, second in wanted))
    found = {"bias": of_bias(grad)} if "bias" in wanted else {}
    if "a" in factors:
        found[first] = factors["a"]
    if "b" in factors:
        found[second] = factors["b"].t() if op is LINEAR else factors["b"]
    if "c" in wanted and kept["beta"]:
        found["c"] = grad * kept["beta"]
    return found


MATMUL: TorchOp = TorchOp(
    f"matmul(Tensor a, Tensor b, {_TERMS}) -> Tensor",
    partial(_product, api.matmul),
    partial(_product, _fake_matmul),
    gradient=Gradient(_keep, lambda *given: _backward(MATMUL, *given)),
    autocast=("a", "b"),  # addends are read in whatever type they have
    flops=_flops,
)
LINEAR: TorchOp = TorchOp(
    f"linear(Tensor x, Tensor weight, {_TERMS}) -> Tensor",
    partial(_product, api.linear),
    partial(_product, _fake_linear),
    gradient=Gradient(_keep, lambda *given: _backward(LINEAR, *given)),
    autocast=("x", "weight"),
    flops=_flops,
)


def _joined_linear(
    x: Tensor, weights: list[Tensor], biases: list[Tensor], activation: str | None, constant: bool
) -> Tensor:
    return joined_linear(x, weights, biases, activation=activation, constant_weights=constant)


def _fake_joined_linear(
    x: Tensor, weights: list[Tensor], biases: list[Tensor], activation: str | None, constant: bool
) -> Tensor:
    widths = [weight.shape[0] for weight in weights]
    return x.new_empty((*x.shape[:-1], widths[0] if activation == "swiglu" else sum(widths)))


def _in_training(
    training: str, z: Any, a: Tensor, b: Tensor, bias: Any, alpha: float, activation: str
) -> Any:
    return api.matmul_in_training(
        a, b, z, training=training, activation=activation, bias=bias, alpha=alpha
    )


def _empty_product(a: Tensor, b: Tensor) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[1])


# The pass calls these after autograd and autocast have had their turn.
JOINED_LINEAR = TorchOp(
    "joined_linear(Tensor x, Tensor[] weights, Tensor[] biases, str? activation, "
    "bool constant_weights) -> Tensor",
    _joined_linear,
    _fake_joined_linear,
    flops=_flops,
)
MATMUL_FORWARD = TorchOp(
    f"matmul_forward({_TRAINING_TERMS}) -> (Tensor, Tensor)",
    partial(_in_training, "forward", None),
    lambda a, b, *_: (_empty_product(a, b), _empty_product(a, b)),
    flops=lambda a, *_, out_shape: _flops(a, out_shape=out_shape[0]),
)
MATMUL_BACKWARD = TorchOp(
    f"matmul_backward(Tensor z, {_TRAINING_TERMS}) -> Tensor",
    partial(_in_training, "backward"),
    lambda z, a, b, *_: _empty_product(a, b),
    flops=lambda z, a, *_, out_shape: _flops(a, out_shape=out_shape),
)
