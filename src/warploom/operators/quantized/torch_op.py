"""A linear layer with a 4-bit weight in PyTorch. The weight has no gradient; all else does."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from warploom.calls.epilogues import Formula
from warploom.calls.torch_ops import Arguments, Gradient, Gradients, TorchOp
from warploom.ir.dtypes import as_dtype, u8
from warploom.operators.matmul import api, gradients
from warploom.operators.matmul.torch_op import ENDING, MATMUL, beta_of, of_bias, spelled
from warploom.operators.quantized.joined import joined_linear
from warploom.operators.quantized.packing import BLOCK_K, Format, Packed
from warploom.operators.quantized.weight import QuantizedWeight

WEIGHT = "Tensor codes, Tensor scales, Tensor? zeros, Tensor? order, int[] shape"
_WEIGHT_NAMES = ("codes", "scales", "zeros", "order", "shape")


def call_linear(x: Tensor, **options: Any) -> Tensor:
    """Where `wl.linear` sends a call that autograd or a tracer must see."""
    return LINEAR(x, **spelled(options))


def linear(x: Tensor, weight: QuantizedWeight, **options: Any) -> Tensor:
    """`wt.linear`, with options as a schema takes them."""
    options.pop("fast_accumulate", None)  # which concerns only FP8
    return LINEAR(x, *weight._packed, weight._order, list(weight.shape), **options)


def weight_of(
    codes: Tensor, scales: Tensor, zeros: Tensor | None, order: Tensor | None, shape: Any
) -> QuantizedWeight:
    group_size = BLOCK_K * codes.shape[1] // scales.shape[1]
    format: Format = "mxfp4" if as_dtype(scales.dtype) == u8 else "int4"
    return QuantizedWeight(shape, format, group_size, Packed(codes, scales, zeros), order)


def _linear(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    order: Tensor | None,
    shape: list[int],
    bias: Tensor | None,
    c: Tensor | None,
    scale_a: Tensor | None,
    scale_b: Tensor | None,
    alpha: float,
    beta: float | None,
    activation: str | None,
    epilogue: str | None,
    constant_weights: bool,
    out_dtype: torch.dtype | None,
) -> Tensor:
    formula: Any = epilogue and Formula(epilogue)
    return api.linear(
        x, weight_of(codes, scales, zeros, order, shape), bias, c=c, scale_a=scale_a,
        scale_b=scale_b, alpha=alpha, beta=beta, activation=activation,
        epilogue=formula, constant_weights=constant_weights,
        out_dtype=out_dtype,
    )  # fmt: skip


def _fake_linear(x: Tensor, *rest: Any) -> Tensor:
    given = dict(zip(LINEAR.names[1:], rest, strict=True))
    columns = given["shape"][0] // (2 if given["activation"] == "swiglu" else 1)
    return x.new_empty((*x.shape[:-1], columns), dtype=given["out_dtype"] or x.dtype)


def _joined_linear(
    x: Tensor,
    codes: list[Tensor],
    scales: list[Tensor],
    zeros: list[Tensor],
    biases: list[Tensor],
    activation: str | None,
    constant_weights: bool,
) -> Tensor:
    weights = [
        weight_of(*arrays, None, (arrays[0].shape[2], x.shape[-1]))
        for arrays in itertools.zip_longest(codes, scales, zeros)
    ]
    return joined_linear(
        x, weights, biases, activation=activation, constant_weights=constant_weights
    )


def _fake_joined_linear(x: Tensor, codes: list[Tensor], *rest: Any) -> Tensor:
    widths, (*_, activation, _) = [each.shape[2] for each in codes], rest
    return x.new_empty((*x.shape[:-1], widths[0] if activation == "swiglu" else sum(widths)))


def _keep(given: Arguments, result: Tensor, wanted: set[str]) -> Arguments:
    weight = {name: given[name] for name in _WEIGHT_NAMES}
    others = {name: value for name, value in given.items() if name not in weight}
    kept = gradients.keep(others, result, wanted) | weight | {"beta": beta_of(given)}
    if given["activation"] is None or "result" in kept:
        kept["x"] = given["x"].new_empty(0)  # only its type is needed
    return kept


def _backward(kept: Arguments, wanted: set[str], grad: Tensor) -> Gradients:
    if "scales" in wanted:
        gradients.refuse("a 4-bit weight whose scales require one")
    grad = gradients.before_activation(LINEAR, kept, grad)
    found = {"bias": of_bias(grad)} if "bias" in wanted else {}
    if "x" in wanted:
        # The product runs across the groups, so it takes a 16-bit copy that lives for this call.
        dtype = kept["x"].dtype
        weight = DEQUANTIZE(*(kept[name] for name in _WEIGHT_NAMES), dtype)
        found["x"] = MATMUL(grad.to(dtype), weight, alpha=kept["alpha"])
    if "c" in wanted and kept["beta"]:
        found["c"] = grad * kept["beta"]
    return found


LINEAR: TorchOp = TorchOp(
    f"quantized_linear(Tensor x, {WEIGHT}, Tensor? bias=None, Tensor? c=None, "
    f"Tensor? scale_a=None, Tensor? scale_b=None, float alpha=1.0, float? beta=None, {ENDING}) "
    "-> Tensor",
    _linear,
    _fake_linear,
    gradient=Gradient(_keep, _backward),
    autocast=("x",),
    flops=lambda x, *rest, out_shape: 2 * math.prod(x[:-1]) * math.prod(rest[4]),
)
# Each weight's N is a multiple of 16, so its codes show it.
JOINED_LINEAR = TorchOp(
    "quantized_joined_linear(Tensor x, Tensor[] codes, Tensor[] scales, Tensor[] zeros, "
    "Tensor[] biases, str? activation, bool constant_weights) -> Tensor",
    _joined_linear,
    _fake_joined_linear,
    flops=lambda x, codes, *_, out_shape: 2 * math.prod(x) * sum(each[2] for each in codes),
)
DEQUANTIZE = TorchOp(
    f"dequantize({WEIGHT}, ScalarType dtype) -> Tensor",
    lambda *given: weight_of(*given[:-1]).dequantize(given[-1]),
    lambda codes, *rest: codes.new_empty(rest[-2], dtype=rest[-1]),
    one_call=False,
)
