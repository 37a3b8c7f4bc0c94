"""The public functions. Each sorts its arguments into arrays and options."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from warploom.calls import perform
from warploom.ir.dtypes import bf16, f16, f32
from warploom.library import FLOATS
from warploom.library.problem import INDICES
from warploom.library.reference import Operands
from warploom.library.request import Signature, optional
from warploom.operators.moe.problem import GroupedGradient, GroupedMatmul, Moe, MoeGradient
from warploom.operators.moe.request import (
    backward_request,
    gradient_request,
    layer_request,
    product_request,
)
from warploom.operators.quantized.experts import api as quantized
from warploom.operators.quantized.weight import QuantizedWeight

_WIDE = (f32, f16, bf16)

GROUPED_MATMUL = Signature(
    "grouped_matmul",
    product_request,
    inputs={"a": FLOATS, "b": FLOATS, "offsets": INDICES}
    | dict.fromkeys(("bias", "scale_a", "scale_b"), optional(FLOATS)),
    outputs={"d": FLOATS},
    options=("activation", "fast_accumulate", "out_dtype"),
    keywords={"d": "out"},
    torch="warploom.operators.moe.torch_op:call_grouped_matmul",
)
GROUPED_GRADIENT = Signature(
    "grouped_gradient",
    gradient_request,
    inputs={"a": _WIDE, "b": _WIDE, "offsets": INDICES},
    outputs={"d": _WIDE},
    keywords={"d": "out"},
    torch="warploom.operators.moe.torch_op:GROUPED_GRADIENT",
)
MOE = Signature(
    "moe",
    layer_request,
    inputs={"x": _WIDE, "gate_up": _WIDE, "down": _WIDE, "experts": INDICES, "weights": _WIDE},
    outputs={"d": _WIDE},
    options=("activation",),
    keywords={"d": "out"},
    torch="warploom.operators.moe.torch_op:MOE",
)
MOE_GRADIENT = Signature(
    "moe_gradient",
    backward_request,
    inputs={**MOE.inputs, "dy": _WIDE},
    outputs=dict.fromkeys(MoeGradient.outputs, _WIDE),
    options=("activation", "dx", "dgate_up", "ddown"),
)


def grouped_matmul(
    a: Any,
    b: Any,
    offsets: Any,
    *,
    bias: Any = None,
    activation: str | None = None,
    scale_a: Any = None,
    scale_b: Any = None,
    fast_accumulate: bool = False,
    out_dtype: Any = None,
    out: Any = None,
) -> Any:
    """`a[start:end] @ b[g]` for each group `g`, where `offsets` holds the groups' ends.

    `a` is [M, K], `b` is [G, K, N] and `bias` is [G, N]. Rows past the last offset are zeros. The
    other options are `matmul`'s, with `scale_b` stacked as `b` is.
    """
    arrays = a, b, offsets, bias, scale_a, scale_b, out
    return perform(GROUPED_MATMUL, arrays, [], (activation, fast_accumulate, out_dtype))


def grouped_gradient(a: Any, b: Any, offsets: Any, *, out: Any = None) -> Any:
    """`a[start:end].T @ b[start:end]` for each group, stacked. An empty group gives zeros."""
    return perform(GROUPED_GRADIENT, (a, b, offsets, out), [], ())


def moe(
    x: Any,
    gate_up: Any,
    down: Any,
    experts: Any,
    weights: Any,
    *,
    activation: str = "swiglu",
    out: Any = None,
) -> Any:
    """An expert layer: each token's sum of `weight * down[e] @ activation(gate_up[e] @ x)`.

    `x` is [T, H], `gate_up` [E, 2I, H] and `down` [E, H, I]. `experts` and `weights` are [T, top].
    An expert number of -1 adds nothing. If the activation has no gate, `gate_up` is [E, I, H].
    Both weights may be a `QuantizedWeight`.
    """
    if QuantizedWeight in (type(gate_up), type(down)):
        return quantized.moe(x, gate_up, down, experts, weights, activation, out)
    return perform(MOE, (x, gate_up, down, experts, weights, out), [], (activation,))


def moe_gradient(arrays: Mapping[str, Any], activation: str, *wanted: bool) -> list[Any]:
    """Those of `dx`, `dgate_up` and `ddown` that are `wanted`, and then `dweights`."""
    given = [arrays.get(name) for name in MOE_GRADIENT.arrays]
    found = perform(MOE_GRADIENT, given, [], (activation, *wanted))
    return list(found) if any(wanted) else [found]


def product_call(problem: GroupedMatmul, operands: Operands, **options: Any) -> Callable[[], Any]:
    given = _with_out(operands)
    given |= {"activation": problem.activation, "fast_accumulate": problem.fast_accumulate}
    return partial(grouped_matmul, **given | options)


def gradient_call(
    problem: GroupedGradient, operands: Operands, **options: Any
) -> Callable[[], Any]:
    return partial(grouped_gradient, **_with_out(operands) | options)


def layer_call(problem: Moe, operands: Operands, **options: Any) -> Callable[[], Any]:
    return partial(moe, activation=problem.activation, **_with_out(operands) | options)


def backward_call(problem: MoeGradient, operands: Operands, **options: Any) -> Callable[[], Any]:
    wanted = problem.dx, problem.dgate_up, problem.ddown
    return lambda: tuple(moe_gradient(operands, problem.activation, *wanted))


def _with_out(operands: Operands) -> dict[str, Any]:
    return {"out" if name == "d" else name: array for name, array in operands.items()}
