"""The four operators. Each sorts its arguments into arrays, numbers and options."""

import numbers
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from warploom.calls.epilogues import formula_of
from warploom.calls.performing import perform
from warploom.errors import Error, a_type
from warploom.library.request import Operator
from warploom.operators.conv.request import conv_request
from warploom.operators.matmul.request import NUMBER_BASES, dot_request, product_request

Epilogue = Callable[[Any], Any]

_ADDENDS = {"bias": "bias", "c": "c", "scale_a": "scale_a", "scale_b": "scale_b", "d": "out"}
_OPTIONS = ("activation", "epilogue", "fast_accumulate", "constant_weights", "out_dtype")
MATMUL, LINEAR = (
    Operator(
        name,
        factors | _ADDENDS,
        ("alpha", "beta"),
        _OPTIONS,
        partial(product_request, flag),
        f"warploom.operators.matmul.torch_op:call_{name}",
    )
    for name, factors, flag in [
        ("matmul", {"a": "a", "b": "b"}, False),
        ("linear", {"a": "x", "b": "weight"}, True),
    ]
)
# With alpha=0 the factors are checked and never read, so a NaN in them has no effect.
_WITHOUT_PRODUCT = {
    each: replace(each, request=partial(each.request, skip_product=True))
    for each in (MATMUL, LINEAR)
}
TRAINING = Operator(
    "matmul",
    {"a": "a", "b": "b", "z": "z"} | _ADDENDS,
    ("alpha", "beta"),
    (*_OPTIONS, "training"),
    MATMUL.request,
)
CONV2D = Operator(
    "conv2d",
    {"x": "x", "w": "weight", "bias": "bias", "c": "residual", "d": "out"},
    (),
    ("stride", "padding", "dilation", "groups", *_OPTIONS[:2], *_OPTIONS[3:]),
    conv_request,
    "warploom.operators.conv.torch_op:call_conv2d",
)
DOT = Operator(
    "dot",
    {"a": "x", "b": "y", "scale_a": "scale_x", "scale_b": "scale_y", "d": "out"},
    tuple(NUMBER_BASES.values()),
    ("scale_x_is_number", "scale_y_is_number", "out_dtype"),
    dot_request,
    "warploom.operators.dot.torch_op:call_dot",
)


def matmul(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    activation: str | None = None,
    alpha: float = 1.0,
    beta: float | None = None,
    c: Any = None,
    scale_a: Any = None,
    scale_b: Any = None,
    epilogue: Epilogue | None = None,
    fast_accumulate: bool = False,
    constant_weights: bool = False,
    out_dtype: Any = None,
    out: Any = None,
) -> Any:
    """`epilogue(activation(alpha * scale_a * scale_b * (a @ b) + beta * c + bias))`.

    As in `addmm`, `beta` is 1 unless given, and a term whose factor is 0 is never read. Shapes
    and broadcasting are those of `torch.matmul`. GPU arrays run on their own device and its
    current stream; host arrays run the kernel that an H100 would get, in the simulator.

    `activation` is "relu", "gelu", "gelu_tanh", "silu" or "swiglu", which halves the columns. A
    scale is one number, or float32 of shape [M, 1] and [1, N], or, for FP8 blocks, [M, K / 128]
    and [K / 128, N / 128]. `fast_accumulate` leaves FP8 sums in the tensor core's short
    accumulator. `constant_weights` promises that no unfinished work writes `b`, which may then be
    read before the kernel ahead of this one has ended.
    """
    options = activation, epilogue, fast_accumulate, constant_weights, out_dtype
    return _product(MATMUL, a, b, bias, c, scale_a, scale_b, out, alpha, beta, options)


def linear(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    activation: str | None = None,
    alpha: float = 1.0,
    beta: float | None = None,
    c: Any = None,
    scale_a: Any = None,
    scale_b: Any = None,
    epilogue: Epilogue | None = None,
    fast_accumulate: bool = False,
    constant_weights: bool = False,
    out_dtype: Any = None,
    out: Any = None,
) -> Any:
    """`matmul(x, weight.T, bias=bias, ...)`, as `torch.nn.functional.linear`.

    `scale_b` is laid out as the weight is: [N, 1], or [N / 128, K / 128] for blocks.
    """
    options = activation, epilogue, fast_accumulate, constant_weights, out_dtype
    return _product(LINEAR, x, weight, bias, c, scale_a, scale_b, out, alpha, beta, options)


def matmul_in_training(
    a: Any,
    b: Any,
    z: Any,
    *,
    training: str,
    activation: str,
    bias: Any = None,
    alpha: float = 1.0,
    scale_a: Any = None,
    scale_b: Any = None,
    fast_accumulate: bool = False,
    constant_weights: bool = False,
    out_dtype: Any = None,
    out: Any = None,
) -> Any:
    """`matmul` as `Matmul.training` has it. `z` is the activation's argument, in either pass.

    It is not public, and so trusts that `z` is like the result and overlaps nothing.
    """
    written, read = (z, None) if training == "forward" else (None, z)
    options = activation, None, fast_accumulate, constant_weights, out_dtype, training
    arrays = a, b, written, bias, read, scale_a, scale_b, out
    return perform(TRAINING, arrays, [float(alpha), 1.0], options)


def conv2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    activation: str | None = None,
    residual: Any = None,
    epilogue: Epilogue | None = None,
    constant_weights: bool = False,
    out_dtype: Any = None,
    out: Any = None,
) -> Any:
    """`epilogue(activation(conv(x, weight) + bias + residual))`, as `F.conv2d` has it.

    Shapes are [N, C, H, W] whatever the layout. The result is channels-last if `x` or `weight`
    is, and that layout is the fast one.
    """
    geometry: tuple[Any, ...] = stride, padding, dilation, groups
    if list in (type(stride), type(padding), type(dilation)):
        geometry = tuple(tuple(value) if type(value) is list else value for value in geometry)
    formula = None if epilogue is None else formula_of(epilogue)
    options = *geometry, activation, formula, constant_weights, out_dtype
    return perform(CONV2D, (x, weight, bias, residual, out), [], options)


def dot(
    x: Any,
    y: Any,
    *,
    scale_x: Any = None,
    scale_y: Any = None,
    out_dtype: Any = None,
    out: Any = None,
) -> Any:
    """The sums of `x * y` over the last axis, in float32 unless told otherwise.

    The other axes broadcast. A scale is one number, or float32 with one for each of its
    operand's rows.
    """
    factors, x_number, y_number = [1.0, 1.0], False, False
    if scale_x is not None and (x_number := _is_number(scale_x)):
        factors[0], scale_x = float(scale_x), None
    if scale_y is not None and (y_number := _is_number(scale_y)):
        factors[1], scale_y = float(scale_y), None
    return perform(DOT, (x, y, scale_x, scale_y, out), factors, (x_number, y_number, out_dtype))


def _product(
    operator: Operator,
    a: Any,
    b: Any,
    bias: Any,
    c: Any,
    scale_a: Any,
    scale_b: Any,
    out: Any,
    alpha: Any,
    beta: Any,
    options: tuple[Any, ...],
) -> Any:
    if beta is None:
        beta = 0.0 if c is None else 1.0
    if type(alpha) is not float or type(beta) is not float:
        alpha, beta = _number("alpha", alpha), _number("beta", beta)
    if not beta:
        c = None
    elif c is None:
        raise Error(f"beta is {beta}, and there is no `c` for it to multiply.")
    if scale_a is not None and _is_number(scale_a):
        alpha, scale_a = alpha and alpha * float(scale_a), None
    if scale_b is not None and _is_number(scale_b):
        alpha, scale_b = alpha and alpha * float(scale_b), None
    if not alpha:
        operator = _WITHOUT_PRODUCT[operator]
    if options[1] is not None:
        options = options[0], formula_of(options[1]), *options[2:]
    return perform(operator, (a, b, bias, c, scale_a, scale_b, out), [alpha, beta], options)


def _is_number(value: Any) -> bool:
    # Asking `numbers.Real` about a tensor is slow, and a tensor is the usual case.
    return not hasattr(value, "__dlpack__") and isinstance(value, numbers.Real)


def _number(name: str, value: Any) -> float:
    if not _is_number(value):
        raise Error(
            f"`{name}` must be a Python number, not {a_type(value)}. For a factor that "
            "is in an array, use `scale_a`."
        )
    return float(value)
