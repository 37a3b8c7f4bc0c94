"""`grouped_matmul` and `moe` in PyTorch."""

import itertools
from typing import Any

import torch
from torch import Tensor

from warploom.calls.torch_ops import (
    Arguments,
    Gradient,
    Gradients,
    TorchOp,
    is_direct,
    is_vectorized,
    refuse_out,
)
from warploom.operators.matmul import gradients
from warploom.operators.matmul.torch_op import spelled, usual_output
from warploom.operators.moe import api
from warploom.operators.moe.gradients import of_layer, of_stack
from warploom.operators.quantized.weight import QuantizedWeight

_OPTIONAL = ("x", "gate_up", "down")  # the inputs whose gradients `MOE_GRADIENT` can leave out


def grouped_matmul(a: Tensor, b: Tensor, offsets: Tensor, **options: Any) -> Tensor:
    """`wl.grouped_matmul`, with its options but for `out`."""
    refuse_out(options)
    if is_direct((a, b, offsets, *options.values())):
        return api.grouped_matmul(a, b, offsets, **options)
    return call_grouped_matmul(a, b, offsets, **options)


def moe(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    experts: Tensor,
    weights: Tensor,
    *,
    activation: str = "swiglu",
) -> Tensor:
    """`wl.moe`, but for `out`."""
    if QuantizedWeight in (type(gate_up), type(down)):
        from warploom.operators.quantized.experts import torch_op  # which imports this module

        return torch_op.moe(x, gate_up, down, experts, weights, activation)
    return MOE(x, gate_up, down, experts, weights, activation)


def call_grouped_matmul(a: Tensor, b: Tensor, offsets: Tensor, **options: Any) -> Tensor:
    """Where `wl.grouped_matmul` sends a call that autograd or a tracer must see."""
    return GROUPED_MATMUL(a, b, offsets, **spelled(options))


def _product(a: Tensor, b: Tensor, offsets: Tensor, *options: Any) -> Tensor:
    return api.grouped_matmul(
        a, b, offsets, **dict(zip(GROUPED_MATMUL.names[3:], options, strict=True))
    )


def _fake_product(a: Tensor, b: Tensor, offsets: Tensor, *options: Any) -> Tensor:
    given = dict(zip(GROUPED_MATMUL.names[3:], options, strict=True))
    columns = b.shape[2] // 2 if given["activation"] == "swiglu" else b.shape[2]
    return a.new_empty((a.shape[0], columns), dtype=given["out_dtype"] or usual_output(a))


def _product_backward(kept: Arguments, wanted: set[str], grad: Tensor) -> Gradients:
    a, b, offsets = kept["a"], kept["b"], kept["offsets"]
    grad, found = gradients.before_activation(GROUPED_MATMUL, kept, grad).to(a.dtype), {}
    if "a" in wanted:
        found["a"] = GROUPED_MATMUL(grad, b.mT, offsets)
    if "b" in wanted:
        found["b"] = of_stack(GROUPED_GRADIENT, a, grad, offsets, b)
    if "bias" in wanted:
        ones = a.new_ones(a.shape[0], 8)  # a row of whole 16 bytes needs no copy
        found["bias"] = GROUPED_GRADIENT(ones, grad, offsets)[:, 0]
    return found


def _gradient_backward(kept: Arguments, wanted: set[str], grad: Tensor) -> Gradients:
    factors = {"a": (kept["b"], grad.mT), "b": (kept["a"], grad)}
    return {name: GROUPED_MATMUL(*factors[name], kept["offsets"]) for name in wanted}


def layer_backward(kept: Arguments, wanted: set[str], grad: Tensor) -> Gradients:
    # With gradients enabled, these will be differentiated in their turn.
    if torch.is_grad_enabled() or is_vectorized(grad):
        return of_layer(GROUPED_MATMUL, GROUPED_GRADIENT, kept, wanted, grad)
    *inputs, activation = (kept[name] for name in MOE.names)
    found = MOE_GRADIENT(*inputs, grad, activation, *(name in wanted for name in _OPTIONAL))
    return dict(zip([*(n for n in _OPTIONAL if n in wanted), "weights"], found, strict=True))


def _layer_gradient(*given: Any) -> list[Tensor]:
    return api.moe_gradient(dict(zip(api.MOE_GRADIENT.inputs, given, strict=False)), *given[6:])


def _fake_layer_gradient(*given: Any) -> list[Tensor]:
    def like(x: Tensor) -> Tensor:
        transposed = x.ndim == 3 and x.stride(1) == 1 and x.stride(2) != 1
        order = (0, 2, 1) if transposed else tuple(range(x.ndim))
        return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device)

    return [like(x) for x in (*itertools.compress(given[:3], given[7:]), given[4])]


def _layer_gradient_flops(x: Any, gate_up: Any, down: Any, *rest: Any, out_shape: Any) -> int:
    experts, *_, dx, dgate_up, ddown = rest
    columns = gate_up[1] * (1 + dx + dgate_up) + down[2] * (1 + ddown)
    return 2 * experts[0] * experts[1] * x[1] * columns


def _layer_flops(x: Any, gate_up: Any, down: Any, experts: Any, *_: Any, out_shape: Any) -> int:
    return 2 * experts[0] * experts[1] * x[1] * (gate_up[1] + down[2])


GROUPED_MATMUL: TorchOp = TorchOp(
    "grouped_matmul(Tensor a, Tensor b, Tensor offsets, Tensor? bias=None, str? activation=None, "
    "Tensor? scale_a=None, Tensor? scale_b=None, bool fast_accumulate=False, "
    "ScalarType? out_dtype=None) -> Tensor",
    _product,
    _fake_product,
    gradient=Gradient(gradients.keep, _product_backward),
    autocast=("a", "b"),
    flops=lambda a, b, *_, out_shape: 2 * a[0] * a[1] * b[2],
)
GROUPED_GRADIENT: TorchOp = TorchOp(
    "grouped_gradient(Tensor a, Tensor b, Tensor offsets) -> Tensor",
    api.grouped_gradient,
    lambda a, b, offsets: a.new_empty(offsets.shape[0], a.shape[1], b.shape[1]),
    gradient=Gradient(lambda given, result, wanted: given, _gradient_backward),
    autocast=("a", "b"),
    flops=lambda a, b, *_, out_shape: 2 * a[0] * a[1] * b[1],
)
MOE: TorchOp = TorchOp(
    "moe(Tensor x, Tensor gate_up, Tensor down, Tensor experts, Tensor weights, "
    "str activation='swiglu') -> Tensor",
    lambda *given: api.moe(*given[:-1], activation=given[-1]),
    lambda x, *_: x.new_empty(x.shape),
    gradient=Gradient(lambda given, result, wanted: given, layer_backward),
    autocast=("x", "gate_up", "down"),
    flops=_layer_flops,
)
MOE_GRADIENT: TorchOp = TorchOp(
    "moe_gradient(Tensor x, Tensor gate_up, Tensor down, Tensor experts, Tensor weights, "
    "Tensor dy, str activation, bool dx, bool dgate_up, bool ddown) -> Tensor[]",
    _layer_gradient,
    _fake_layer_gradient,
    flops=_layer_gradient_flops,
    exact_strides=True,
)
