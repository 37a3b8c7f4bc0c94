"""`wl.moe` with 4-bit weights."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from warploom.calls import perform
from warploom.errors import Error
from warploom.ir.dtypes import f32
from warploom.library import Strided
from warploom.library.problem import HALVES, INDICES
from warploom.library.reference import Operands
from warploom.library.request import Request, Signature, output, window
from warploom.operators.moe.request import check_experts, layer_sizes
from warploom.operators.quantized.api import LINEAR
from warploom.operators.quantized.experts.problem import STACKS, QuantizedMoe
from warploom.operators.quantized.packing import Packed
from warploom.operators.quantized.request import packed_operands
from warploom.operators.quantized.weight import QuantizedWeight
from warploom.runtime import Array

Shape = tuple[int, ...]


def _request(
    arrays: Mapping[str, Array], gate_up_shape: Shape, down_shape: Shape, activation: str
) -> Request:
    x, shapes = arrays["x"], {"gate_up": gate_up_shape, "down": down_shape}
    stand_ins = {name: replace(x, name=name, shape=shape) for name, shape in shapes.items()}
    sizes = layer_sizes({**arrays, **stand_ins}, activation)
    encoding, up = packed_operands(arrays, gate_up_shape, STACKS[0])
    down_encoding, down = packed_operands(arrays, down_shape, STACKS[1])
    if encoding != down_encoding:
        raise Error(
            "`gate_up` and `down` must have the same format, group size and type of scales, and "
            "zero points in both or in neither."
        )
    d = output(arrays.get("d"), x.dtype, Strided.packed("d", x.dtype, *x.shape))
    operands = {name: window(name, arrays[name]) for name in ("x", "experts", "weights")}
    problem = QuantizedMoe(
        sizes["T"], sizes["E"], sizes["top"], sizes["H"], sizes["I"], encoding.group_size, x.dtype,
        activation, encoding.format, encoding.scale_dtype, encoding.zero_points,
    )  # fmt: skip
    check = partial(check_experts, sizes["E"])
    return Request(problem, operands | up | down | {"d": d}, {"d": d}, check=check)


MOE = Signature(
    "quantized_moe",
    _request,
    inputs={"x": HALVES}
    | {prefix + name: LINEAR.inputs[name] for prefix in STACKS for name in Packed._fields}
    | {"experts": INDICES, "weights": (f32, *HALVES)},
    outputs={"d": HALVES},
    options=("gate_up_shape", "down_shape", "activation"),
    keywords={"d": "out"},
    torch="warploom.operators.quantized.experts.torch_op:MOE",
)


def moe(
    x: Any, gate_up: Any, down: Any, experts: Any, weights: Any, activation: str, out: Any = None
) -> Any:
    arrays = x, *packed_arrays(gate_up, down), experts, weights, out
    return perform(MOE, arrays, [], (gate_up.shape, down.shape, activation))


def packed_arrays(gate_up: Any, down: Any) -> tuple[Any, ...]:
    if type(gate_up) is not QuantizedWeight or type(down) is not QuantizedWeight:
        raise Error("`gate_up` and `down` must both be a QuantizedWeight, or neither.")
    if gate_up._order is not None or down._order is not None:
        raise Error("moe takes no weight with a shuffled `g_idx`.")
    return *gate_up._packed, *down._packed


def public_call(problem: QuantizedMoe, operands: Operands, **options: Any) -> Callable[[], Any]:
    gate_up, down = (
        QuantizedWeight(
            (problem.experts, layer.n, layer.k),
            problem.format,
            problem.group_size,
            Packed(*(operands.get(prefix + name) for name in Packed._fields)),
        )
        for prefix, layer in zip(STACKS, problem.layers, strict=True)
    )
    routing = operands["experts"], operands["weights"]
    return partial(moe, operands["x"], gate_up, down, *routing, problem.activation, operands["d"])
