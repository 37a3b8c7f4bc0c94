"""The operators as `torch.ops.warploom.*`: their schemas, kernels, shapes and autocast rules."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from warploom import ops
from warploom.calls.epilogues import Formula
from warploom.operators.conv.request import is_channels_last, pair
from warploom.torch import aten, checking, gradients

_ENDING = (
    "str? activation=None, str? epilogue=None, bool constant_weights=False, "
    "ScalarType? out_dtype=None"
)
_TERMS = (
    "Tensor? bias=None, Tensor? c=None, Tensor? scale_a=None, Tensor? scale_b=None, "
    f"float alpha=1.0, float? beta=None, bool fast_accumulate=False, {_ENDING}"
)
_TRAINING_TERMS = "Tensor a, Tensor b, Tensor? bias, float alpha, str activation"
_SCHEMAS = {
    "matmul": f"Tensor a, Tensor b, {_TERMS}",
    "linear": f"Tensor x, Tensor weight, {_TERMS}",
    "conv2d": (
        "Tensor x, Tensor weight, Tensor? bias=None, int[2] stride=1, int[2] padding=0, "
        f"int[2] dilation=1, int groups=1, Tensor? residual=None, {_ENDING}"
    ),
    "dot": (
        "Tensor x, Tensor y, Tensor? scale_x=None, Tensor? scale_y=None, ScalarType? out_dtype=None"
    ),
    "joined_linear": (
        "Tensor x, Tensor[] weights, Tensor[] biases, str? activation, bool constant_weights"
    ),
    "resolve_neg": "Tensor x",
    "matmul_forward": _TRAINING_TERMS,
    "matmul_backward": f"Tensor z, {_TRAINING_TERMS}",
}
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_AUTOCAST_KEYS = {"cuda": "AutocastCUDA", "cpu": "AutocastCPU"}
_AUTOCAST_OPERANDS = ("a", "b", "x", "y", "weight")  # addends are read in whatever type they have

_library = torch.library.Library("warploom", "DEF")


def _product(
    function: Callable[..., Tensor],
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    c: Tensor | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    alpha: float = 1.0,
    beta: float | None = None,
    fast_accumulate: bool = False,
    activation: str | None = None,
    epilogue: str | None = None,
    constant_weights: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    return function(
        a, b, bias=bias, c=c, scale_a=scale_a, scale_b=scale_b, alpha=alpha,
        beta=aten.beta_of(c, beta), fast_accumulate=fast_accumulate, activation=activation,
        epilogue=epilogue and Formula(epilogue), constant_weights=constant_weights,
        out_dtype=out_dtype,
    )  # fmt: skip


def _conv2d(
    function: Callable[..., Tensor],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1, 1),
    padding: Sequence[int] = (0, 0),
    dilation: Sequence[int] = (1, 1),
    groups: int = 1,
    residual: Tensor | None = None,
    activation: str | None = None,
    epilogue: str | None = None,
    constant_weights: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    return function(
        x, weight, bias, stride, padding, dilation, groups, residual=residual,
        activation=activation, epilogue=epilogue and Formula(epilogue),
        constant_weights=constant_weights, out_dtype=out_dtype,
    )  # fmt: skip


def _dot(
    function: Callable[..., Tensor],
    x: Tensor,
    y: Tensor,
    scale_x: Tensor | None = None,
    scale_y: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    return function(x, y, scale_x=scale_x, scale_y=scale_y, out_dtype=out_dtype)


def _joined_linear(
    x: Tensor, weights: list[Tensor], biases: list[Tensor], activation: str | None, constant: bool
) -> Tensor:
    with torch.no_grad():
        return ops.joined_linear(
            x, weights, biases, activation=activation, constant_weights=constant
        )


def _matmul_forward(a: Tensor, b: Tensor, *terms: Any) -> tuple[Tensor, Tensor]:
    """The activation of a product of two matrices, and its argument."""
    z = _matrix_like_product(a, b)
    return _in_training("forward", z, a, b, *terms), z


def _in_training(
    training: str, z: Tensor, a: Tensor, b: Tensor, bias: Any, alpha: float, activation: str
) -> Tensor:
    return ops.matmul_in_training(
        a, b, z, training=training, activation=activation, bias=bias, alpha=alpha
    )


def _matrix_like_product(a: Tensor, b: Tensor) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[1])


def _fake_matmul(a: Tensor, b: Tensor, *, activation: Any, out_dtype: Any, **_: Any) -> Tensor:
    depth = b.shape[-2] if b.ndim > 1 else b.shape[0]
    torch._check(a.shape[-1] == depth, lambda: f"cannot multiply {a.shape} by {b.shape}.")
    shape = [*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1]]
    if b.ndim > 1:
        shape.append(b.shape[-1] // 2 if activation == "swiglu" else b.shape[-1])
    return a.new_empty(shape, dtype=out_dtype or _usual_output(a))


def _fake_linear(x: Tensor, weight: Tensor, **options: Any) -> Tensor:
    return _fake_matmul(x, weight.t(), **options)


def _fake_conv2d(
    x: Tensor, weight: Tensor, bias: Any, *geometry: Any, out_dtype: Any, **_: Any
) -> Tensor:
    steps = (pair("the geometry", value) for value in geometry[:3])
    sizes = [
        (size + 2 * padding - dilation * (taps - 1) - 1) // stride + 1
        for size, taps, stride, padding, dilation in zip(
            x.shape[-2:], weight.shape[2:], *steps, strict=True
        )
    ]
    leading, dtype = x.shape[:-3], out_dtype or _usual_output(x)
    if any(is_channels_last(each.shape, each.stride()) for each in (x, weight)):
        (height, width), filters = sizes, weight.shape[0]
        strides = (height * width * filters, 1, width * filters, filters)[-x.ndim :]
        return x.new_empty_strided((*leading, filters, *sizes), strides, dtype=dtype)
    return x.new_empty((*leading, weight.shape[0], *sizes), dtype=dtype)


def _fake_dot(x: Tensor, y: Tensor, *, out_dtype: Any, **_: Any) -> Tensor:
    torch._check(x.shape[-1] == y.shape[-1], lambda: f"no dot of {x.shape} and {y.shape}.")
    rows = torch.broadcast_shapes(x.shape[:-1], y.shape[:-1])
    return x.new_empty(rows, dtype=out_dtype or torch.float32)


def _fake_joined_linear(
    x: Tensor, weights: list[Tensor], biases: list[Tensor], activation: str | None, constant: bool
) -> Tensor:
    widths = [weight.shape[0] for weight in weights]
    return x.new_empty((*x.shape[:-1], widths[0] if activation == "swiglu" else sum(widths)))


def _flops(name: str, first: Any, second: Any, *rest: Any, out_shape: Any, **_: Any) -> int:
    """For FlopCounterMode, which gives each tensor as its shape."""
    depth = math.prod(second[1:]) if name == "conv2d" else first[-1]
    return 2 * math.prod(out_shape) * depth * (2 if "swiglu" in rest else 1)


def _usual_output(x: Tensor) -> torch.dtype:
    return torch.bfloat16 if x.dtype in _FP8 else x.dtype


def _autocast(op: Any, device_type: str, *arguments: Any) -> Tensor:
    dtype = torch.get_autocast_dtype(device_type)

    def lowered(name: str, value: Any) -> Any:
        eligible = name in _AUTOCAST_OPERANDS and value.dtype.itemsize in (2, 4)
        return value.to(dtype) if eligible and value.is_floating_point() else value

    names = (entry.name for entry in op._schema.arguments)
    given = {name: lowered(name, value) for name, value in zip(names, arguments, strict=False)}
    if given.get("constant_weights") and arguments[1].dtype != dtype:
        given["constant_weights"] = False  # the caller's promise does not cover our copy
    key = getattr(torch._C.DispatchKey, _AUTOCAST_KEYS[device_type])
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(key)):
        return op(*given.values())


def _register(
    name: str, kernel: Callable[..., Any], fake: Callable[..., Any], results: str = "Tensor"
) -> Any:
    # Held to exact strides, Inductor computes an operand twice if anything else reads it too. Only
    # a convolution needs that, since its operands' layout decides its result's.
    layout = torch.Tag.needs_exact_strides if name == "conv2d" else torch.Tag.flexible_layout
    tags = [torch.Tag.pt2_compliant_tag, layout]
    _library.define(f"{name}({_SCHEMAS[name]}) -> {results}", tags=tags)
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    op = getattr(torch.ops.warploom, name).default
    torch.library.register_fake(op, fake, lib=_library)
    return op


def _register_public(name: str, adapter: Callable[..., Tensor], fake: Callable[..., Tensor]) -> Any:
    function = getattr(ops, name)

    def kernel(*arguments: Any) -> Tensor:
        # Below autograd a tensor may still ask for a gradient, and the operator would come back.
        if not torch.is_grad_enabled():
            return adapter(function, *arguments)
        with torch.no_grad():
            return adapter(function, *arguments)

    def checked_fake(*arguments: Any) -> Tensor:
        checking.request_of(name, aten.with_beta(aten.named(op, arguments, {})))
        return adapter(fake, *arguments)

    op = _register(name, kernel, checked_fake)
    _library.impl(name, partial(gradients.track, op), "Autograd", with_keyset=True)
    register_flop_formula(op.overloadpacket)(partial(_flops, name))
    for device_type, key in _AUTOCAST_KEYS.items():
        _library.impl(name, partial(_autocast, op, device_type), key)
    return op


MATMUL = _register_public("matmul", _product, _fake_matmul)
LINEAR = _register_public("linear", _product, _fake_linear)
CONV2D = _register_public("conv2d", _conv2d, _fake_conv2d)
DOT = _register_public("dot", _dot, _fake_dot)
# Only the Inductor pass calls these, after autograd and autocast have had their turn.
JOINED_LINEAR = _register("joined_linear", _joined_linear, _fake_joined_linear)
RESOLVE_NEG = _register("resolve_neg", torch.clone, torch.empty_like)
MATMUL_FORWARD = _register(
    "matmul_forward",
    _matmul_forward,
    lambda a, b, *_: (_matrix_like_product(a, b), _matrix_like_product(a, b)),
    results="(Tensor, Tensor)",
)
MATMUL_BACKWARD = _register(
    "matmul_backward",
    partial(_in_training, "backward"),
    lambda z, a, b, *_: _matrix_like_product(a, b),
)
