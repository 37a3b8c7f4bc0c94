"""The public functions. Each sorts its arguments into arrays, numbers and options."""

import numbers
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from warploom.calls import perform
from warploom.calls.epilogues import formula_of
from warploom.errors import Error, a_type
from warploom.library import FLOATS
from warploom.library.reference import Array, Operands
from warploom.library.request import Signature, optional
from warploom.operators.matmul.problem import Matmul
from warploom.operators.matmul.request import product_request
from warploom.operators.quantized import api as quantized
from warploom.operators.quantized.weight import QuantizedWeight

Epilogue = Callable[[Any], Any]

MATMUL = Signature(
    "matmul",
    partial(product_request, False),
    inputs={"a": FLOATS, "b": FLOATS}
    | dict.fromkeys(("bias", "c", "scale_a", "scale_b"), optional(FLOATS)),
    outputs={"d": FLOATS},
    numbers=("alpha", "beta"),
    options=("activation", "epilogue", "fast_accumulate", "constant_weights", "out_dtype"),
    keywords={"d": "out"},
    in_place={"d": "c"},
    torch="warploom.operators.matmul.torch_op:call_matmul",
)
LINEAR = replace(
    MATMUL,
    name="linear",
    request=partial(product_request, True),
    keywords={"a": "x", "b": "weight", "d": "out"},
    torch="warploom.operators.matmul.torch_op:call_linear",
)
TRAINING = replace(
    MATMUL, outputs={"d": FLOATS, "z": FLOATS}, options=(*MATMUL.options, "training"), torch=None
)
# With alpha=0 the factors are checked and never read, so a NaN in them has no effect.
_WITHOUT_PRODUCT = {
    each.name: replace(each, request=partial(each.request, skip_product=True))
    for each in (MATMUL, LINEAR)
}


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

    `scale_b` is laid out as the weight is: [N, 1], or [N / 128, K / 128] for blocks. The weight
    may be a `QuantizedWeight`, for float16 or bfloat16 `x`.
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

    The forward pass returns the result and `z`, which it allocates if that is None.
    """
    written, read = (z, None) if training == "forward" else (None, z)
    options = activation, None, fast_accumulate, constant_weights, out_dtype, training
    arrays = a, b, bias, read, scale_a, scale_b, out, written
    return perform(TRAINING, arrays, [float(alpha), 1.0], options)


def public_call(problem: Matmul, operands: Operands, **options: Any) -> Callable[[], Any]:
    if problem.batch == 1:
        operands = {name: x[0] if x.ndim == 3 else x for name, x in operands.items()}
    given = {
        "bias": operands.get("bias"),
        "activation": problem.activation,
        "scale_a": given_scale(problem.scale_a, operands.get("scale_a")),
        "scale_b": given_scale(problem.scale_b, operands.get("scale_b")),
        "fast_accumulate": problem.fast_accumulate,
        "out": operands["d"],
    }
    factors = operands["a"], operands["b"]
    if problem.training:
        z = operands["c" if problem.reads_c else "z"]
        given["training"] = problem.training
        return partial(matmul_in_training, *factors, z, **given | options)
    given |= {"c": operands.get("c"), "beta": float(problem.residual)}
    return partial(matmul, *factors, **given | options)


def given_scale(mode: str, scale: Array) -> Array:
    """A problem's scale operand, as a caller would pass it."""
    if mode != "tensor":
        return scale
    # An empty problem has no element to take, and no result that a scale could change.
    return scale[(0,) * scale.ndim + (...,)] if all(scale.shape) else None


def _product(
    signature: Signature,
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
    if scale_a is not None and is_number(scale_a):
        alpha, scale_a = alpha and alpha * float(scale_a), None
    if scale_b is not None and is_number(scale_b):
        alpha, scale_b = alpha and alpha * float(scale_b), None
    if options[1] is not None:
        options = options[0], formula_of(options[1]), *options[2:]
    if type(b) is QuantizedWeight:
        if signature is not LINEAR:
            raise Error("a QuantizedWeight is [out, in]. Multiply by it with `linear`.")
        terms = bias, c, scale_a, scale_b, out
        return quantized.linear(a, b, terms, [alpha, beta], *options[:2], *options[3:])
    if not alpha:
        signature = _WITHOUT_PRODUCT[signature.name]
    return perform(signature, (a, b, bias, c, scale_a, scale_b, out), [alpha, beta], options)


def is_number(value: Any) -> bool:
    # Asking `numbers.Real` about a tensor is slow, and a tensor is the usual case.
    return not hasattr(value, "__dlpack__") and isinstance(value, numbers.Real)


def _number(name: str, value: Any) -> float:
    if not is_number(value):
        raise Error(
            f"`{name}` must be a Python number, not {a_type(value)}. For a factor that "
            "is in an array, use `scale_a`."
        )
    return float(value)
