"""An expert layer with 4-bit weights in PyTorch. Tokens and routing weights have gradients."""

import math
from typing import Any

from torch import Tensor

from warploom.calls.torch_ops import Arguments, Gradient, Gradients, TorchOp
from warploom.operators.matmul import gradients
from warploom.operators.moe.torch_op import layer_backward
from warploom.operators.quantized.experts import api
from warploom.operators.quantized.experts.problem import STACKS
from warploom.operators.quantized.packing import Packed
from warploom.operators.quantized.torch_op import DEQUANTIZE, weight_of


def moe(
    x: Tensor, gate_up: Any, down: Any, experts: Tensor, weights: Tensor, activation: str
) -> Tensor:
    arrays = api.packed_arrays(gate_up, down)
    return MOE(x, *arrays, experts, weights, list(gate_up.shape), list(down.shape), activation)


def _weight(given: Arguments, prefix: str) -> tuple[Any, ...]:
    return *(given[prefix + name] for name in Packed._fields), None, given[f"{prefix}shape"]


def _moe(*arguments: Any) -> Tensor:
    given = dict(zip(MOE.names, arguments, strict=True))
    gate_up, down = (weight_of(*_weight(given, prefix)) for prefix in STACKS)
    return api.moe(
        given["x"], gate_up, down, given["experts"], given["weights"], given["activation"]
    )


def _backward(kept: Arguments, wanted: set[str], grad: Tensor) -> Gradients:
    """The products run across the groups, so they take 16-bit copies that live for this call."""
    if wanted - {"x", "weights"}:
        gradients.refuse("a 4-bit weight whose scales require one")
    dtype = kept["x"].dtype
    gate_up, down = (DEQUANTIZE(*_weight(kept, prefix), dtype) for prefix in STACKS)
    return layer_backward(kept | {"gate_up": gate_up, "down": down}, wanted, grad)


def _flops(*shapes: Any, out_shape: Any) -> int:
    experts, _, gate_up, down, _ = shapes[-5:]
    return 2 * math.prod(experts) * (math.prod(gate_up[1:]) + math.prod(down[1:]))


_ARRAYS = ", ".join(f"Tensor {p}codes, Tensor {p}scales, Tensor? {p}zeros" for p in STACKS)
MOE: TorchOp = TorchOp(
    f"quantized_moe(Tensor x, {_ARRAYS}, Tensor experts, Tensor weights, int[] gate_up_shape, "
    "int[] down_shape, str activation='swiglu') -> Tensor",
    _moe,
    lambda x, *_: x.new_empty(x.shape),
    gradient=Gradient(lambda given, result, wanted: given, _backward),
    autocast=("x",),
    flops=_flops,
)
