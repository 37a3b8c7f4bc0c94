"""An expert layer's gradients as differentiable calls, for second derivatives and as a baseline."""

from collections.abc import Callable

import torch
from torch import Tensor

from warploom.calls.torch_ops import Arguments, Gradients
from warploom.operators.matmul.gradients import activate, through_activation

Grouped = Callable[[Tensor, Tensor, Tensor], Tensor]


def sort_by_expert(experts: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The numbers of the tokens' choices in order of expert, and each expert's end among them.

    Choices of an expert that does not exist come last.
    """
    experts = experts.flatten()
    in_order, order = experts.where(experts >= 0, count).sort(stable=True)
    numbers = torch.arange(count, dtype=experts.dtype, device=experts.device)
    return order, torch.searchsorted(in_order, numbers, right=True, out_int32=True)


def unsorted(rows: Tensor, order: Tensor) -> Tensor:
    places = torch.arange(order.shape[0], device=order.device)
    return rows[torch.empty_like(order).scatter(0, order, places)]


def of_stack(gradient: Grouped, a: Tensor, b: Tensor, offsets: Tensor, like: Tensor) -> Tensor:
    """`gradient(a, b, offsets)` in the layout of the weights `like`, or autograd would copy it."""
    return gradient(b, a, offsets).mT if like.stride(-2) == 1 else gradient(a, b, offsets)


def of_layer(
    product: Grouped, gradient: Grouped, kept: Arguments, wanted: set[str], grad: Tensor
) -> Gradients:
    """The forward pass keeps nothing but its arguments, so the first product is computed again."""
    x, gate_up, down, activation = kept["x"], kept["gate_up"], kept["down"], kept["activation"]
    by_token = kept["experts"].shape
    order, offsets = sort_by_expert(kept["experts"], down.shape[0])
    tokens, weights = order // max(by_token[1], 1), kept["weights"].flatten()[order, None]
    rows, grad_rows = x[tokens], grad[tokens]
    argument = product(rows, gate_up.mT, offsets)
    hidden, found = activate(activation, argument.float()), {}

    if "down" in wanted:
        found["down"] = of_stack(gradient, grad_rows, (hidden * weights).to(x.dtype), offsets, down)
    if wanted == {"down"}:
        return found
    # The routing weight is applied after this product, whose result then serves its gradient too.
    unweighted = product(grad_rows, down, offsets)
    if "weights" in wanted:
        found["weights"] = unsorted((unweighted * hidden).sum(-1), order).view(by_token)
    grad_argument = through_activation(activation, argument, (unweighted * weights).to(x.dtype))
    if "gate_up" in wanted:
        found["gate_up"] = of_stack(gradient, grad_argument, rows, offsets, gate_up)
    if "x" in wanted:
        by_choice = unsorted(product(grad_argument, gate_up, offsets), order)
        found["x"] = by_choice.reshape(*by_token, x.shape[1]).sum(1)
    return found
