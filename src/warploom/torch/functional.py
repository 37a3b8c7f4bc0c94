"""The operators for PyTorch programs: with autograd, autocast and torch.compile.

A call that needs none of those skips PyTorch's dispatcher, which costs more than the launch.
"""

import numbers
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad

from warploom import ops
from warploom.calls.epilogues import formula_of, is_self_contained
from warploom.errors import Error
from warploom.ir.dtypes import as_dtype
from warploom.library.request import Operator
from warploom.operators.conv.request import paddings, pair
from warploom.torch import library

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def matmul(a: Tensor, b: Tensor, **options: Any) -> Tensor:
    """`wl.matmul`, with its options but for `out`."""
    if _is_direct(a, b, None, options):
        return ops.matmul(a, b, **options)
    return _product(library.MATMUL, a, b, **options)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
    """`wl.linear`, with its options but for `out`."""
    if _is_direct(x, weight, bias, options):
        return ops.linear(x, weight, bias, **options)
    return _product(library.LINEAR, x, weight, bias=bias, **options)


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    **options: Any,
) -> Tensor:
    """`wl.conv2d`, with its options but for `out`. Its gradients are PyTorch's."""
    if _is_direct(x, weight, bias, options):
        return ops.conv2d(x, weight, bias, stride, padding, dilation, groups, **options)
    geometry = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return _convolution(x, weight, bias=bias, **geometry, **options)


def dot(x: Tensor, y: Tensor, **options: Any) -> Tensor:
    """`wl.dot`, with its options but for `out`."""
    if _is_direct(x, y, None, options):
        return ops.dot(x, y, **options)
    return _dot(x, y, **options)


def perform_tracked(
    operator: Operator, arrays: Sequence[Any], values: Sequence[float], options: Sequence[Any]
) -> Tensor:
    """Where a `wl.*` operator sends a call whose result needs a gradient."""
    given = dict(zip(operator.keywords.values(), arrays, strict=True))
    if given.pop("out") is not None:
        raise Error(
            "a call with `out` has no gradient, and one of these tensors requires one. Leave "
            "`out` out, or call it under torch.no_grad()."
        )
    for name, array in given.items():
        if array is not None and not isinstance(array, Tensor):
            raise Error(f"a gradient is wanted, so `{name}` must be a PyTorch tensor too.")
    first, second = (given.pop(name) for name in list(given)[:2])
    given |= zip(operator.options, options, strict=True)
    with torch._C._DisableAutocast():  # the types must not depend on whether there is a gradient
        if operator.name == "conv2d":
            return _convolution(first, second, **given)
        if operator.name == "dot":
            for name, value in zip(("scale_x", "scale_y"), values, strict=True):
                given[name] = value if given.pop(f"{name}_is_number") else given[name]
            return _dot(first, second, **given)
        op = library.LINEAR if operator.name == "linear" else library.MATMUL
        return _product(op, first, second, **given, alpha=values[0], beta=values[1])


def _is_direct(first: Tensor, second: Tensor, bias: Any, options: dict[str, Any]) -> bool:
    if "out" in options:
        raise Error("the operators of warploom.torch take no `out`. Those of warploom do.")
    return (
        not torch.compiler.is_compiling()
        and _is_plain(first)
        and _is_plain(second)
        and (bias is None or _is_plain(bias))
        and all(_is_plain(x) for x in options.values() if isinstance(x, Tensor))
        and not first.is_meta
        and forward_ad._current_level < 0
        and not torch._C._is_any_autocast_enabled()
        and not torch._C._len_torch_dispatch_stack()
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._get_tracing_state()
    )


def _is_plain(x: Any) -> bool:
    """Whether the tensor's memory is its value. The dispatcher makes it so for the others."""
    return type(x) in _PLAIN_TYPES and not (x.is_neg() or x._is_zerotensor())


def _product(
    op: Any,
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    scale_a: Any = None,
    scale_b: Any = None,
    **options: Any,
) -> Tensor:
    # The dispatcher would read a tensor as its number, and drop its gradient.
    if isinstance(alpha, Tensor) or isinstance(options.get("beta"), Tensor):
        raise Error("`alpha` and `beta` must be Python numbers. Multiply by a tensor outside.")
    if isinstance(scale_a, numbers.Real):
        alpha, scale_a = alpha * float(scale_a), None
    if isinstance(scale_b, numbers.Real):
        alpha, scale_b = alpha * float(scale_b), None
    return op(a, b, alpha=alpha, scale_a=scale_a, scale_b=scale_b, **_spelled(options))


def _convolution(
    x: Tensor, weight: Tensor, *, stride: Any, padding: Any, dilation: Any, **options: Any
) -> Tensor:
    stride, dilation = pair("stride", stride), pair("dilation", dilation)
    padding, (below, right) = paddings(padding, weight.shape[2:], stride, dilation)
    if below or right:
        x = F.pad(x, (0, right, 0, below))
    geometry = {"stride": stride, "padding": padding, "dilation": dilation}
    return library.CONV2D(x, weight, **geometry, **_spelled(options))


def _dot(x: Tensor, y: Tensor, **options: Any) -> Tensor:
    for name in "scale_x", "scale_y":
        if isinstance(options.get(name), numbers.Real):
            options[name] = x.new_full((), options[name], dtype=torch.float32)
    return library.DOT(x, y, **_spelled(options))


def _spelled(options: dict[str, Any]) -> dict[str, Any]:
    """The options in the types that a schema has."""
    if options.get("epilogue") is not None:
        options["epilogue"] = _text_of(options["epilogue"])
    if not isinstance(options.get("out_dtype"), torch.dtype | None):
        options["out_dtype"] = getattr(torch, as_dtype(options["out_dtype"]).long_name)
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
