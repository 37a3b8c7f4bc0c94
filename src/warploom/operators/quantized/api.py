"""`wl.linear` with a 4-bit weight."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from warploom.calls import perform
from warploom.ir.dtypes import f32, i32, u8
from warploom.library import FLOATS
from warploom.library.problem import HALVES
from warploom.library.reference import Operands
from warploom.library.request import Signature, optional
from warploom.operators.quantized.packing import Packed
from warploom.operators.quantized.problem import QuantizedLinear
from warploom.operators.quantized.request import linear_request
from warploom.operators.quantized.weight import QuantizedWeight

LINEAR = Signature(
    "quantized_linear",
    linear_request,
    inputs={
        "x": HALVES,
        "codes": (i32,),
        "scales": (*HALVES, f32, u8),
        "zeros": optional([u8]),
        "order": optional([i32]),
        "bias": optional(FLOATS),
        "c": optional(FLOATS),
        "scale_a": optional([f32]),
        "scale_b": optional([f32]),
    },
    outputs={"d": FLOATS},
    numbers=("alpha", "beta"),
    options=("shape", "activation", "epilogue", "constant_weights", "out_dtype"),
    keywords={"d": "out"},
    in_place={"d": "c"},
    torch="warploom.operators.quantized.torch_op:call_linear",
)
_WITHOUT_PRODUCT = replace(LINEAR, request=partial(linear_request, skip_product=True))


def linear(
    x: Any, weight: QuantizedWeight, terms: tuple[Any, ...], numbers: list[float], *options: Any
) -> Any:
    """`terms` are the bias, C, the two scales and the output, and `options` follow `shape`."""
    arrays = x, *weight._packed, weight._order, *terms
    signature = LINEAR if numbers[0] else _WITHOUT_PRODUCT
    return perform(signature, arrays, numbers, (weight.shape, *options))


def public_call(problem: QuantizedLinear, operands: Operands, **options: Any) -> Callable[[], Any]:
    from warploom.operators.matmul import api  # which imports this module

    packed = Packed(*map(operands.get, Packed._fields))
    shape, order = (problem.n, problem.k), operands.get("order")
    weight = QuantizedWeight(shape, problem.format, problem.group_size, packed, order)
    given: dict[str, Any] = {name: operands.get(name) for name in ("bias", "c")}
    given |= {name: operands[name][:, None] for name in ("scale_a", "scale_b") if name in operands}
    given |= {"activation": problem.activation, "out": operands["d"]}
    return partial(api.linear, operands["x"], weight, **given | options)
