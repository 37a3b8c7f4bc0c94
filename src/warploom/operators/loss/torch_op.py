"""A linear layer and its cross entropy, a few rows of logits at a time.

The gradient of a sum or a mean is known in the forward pass but for one factor. So each piece of
logits gives its share of both gradients while it exists, and is never computed twice.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from warploom.calls.torch_ops import Arguments, Gradient, Gradients, TorchOp
from warploom.errors import Error
from warploom.operators.loss.api import cross_entropy
from warploom.operators.loss.problem import IGNORED, CrossEntropy
from warploom.operators.matmul.api import linear, matmul

_REDUCTIONS = ("mean", "sum", "none")
_TYPES = (torch.float32, torch.float16, torch.bfloat16)
# Fewer rows would spend the weight gradient's time on reading and writing its running sum.
_LEAST_ROWS, _MOST_ROWS = 512, 2048
_MOST_ROUNDINGS = 8  # of the weight's gradient to bf16, as in so many steps of accumulation
_ROW_MULTIPLE = 64  # elements: every row of logits then starts on a line of L2
_FLOAT16_GAIN = 1024.0  # keeps a small probability out of float16's subnormal range


def linear_cross_entropy(
    x: Tensor, weight: Tensor, target: Tensor, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """`F.cross_entropy(F.linear(x, weight).float(), target)`, without ever holding all the logits.

    `x` is [..., features], `weight` is [classes, features], and `target` has `x`'s leading shape.
    On a GPU, a target that is neither a class nor `ignore_index` gives NaN.
    """
    if reduction not in _REDUCTIONS:
        raise Error(f"reduction={reduction!r} is not one of 'mean', 'sum', 'none'.")
    if not x.ndim or target.shape != x.shape[:-1]:
        raise Error(
            f"`x` has shape {tuple(x.shape)}, so `target` must have {tuple(x.shape[:-1])}, and it "
            f"has {tuple(target.shape)}."
        )
    if target.dtype not in (torch.int32, torch.int64):
        raise Error(f"`target` must hold class numbers as int32 or int64, not {target.dtype}.")
    rows = math.prod(target.shape)
    early = torch.is_grad_enabled() and reduction != "none"
    wanted = early and x.requires_grad, early and weight.requires_grad
    flat = x.reshape(rows, x.shape[-1]), weight, target.reshape(rows)
    loss, _, _ = LINEAR_CROSS_ENTROPY(*flat, ignore_index, reduction, None, *wanted)
    return loss.view(target.shape) if reduction == "none" else loss


def _kernel(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    ignore_index: int,
    reduction: str,
    scale: Tensor | None,
    wants_dx: bool,
    wants_dweight: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, and the gradients of the rows' losses summed, each times its `scale`."""
    _, dx, dweight = _results(
        x, weight, target, ignore_index, reduction, scale, wants_dx, wants_dweight
    )
    rows, classes = x.shape[0], weight.shape[0]
    counts = target != ignore_index
    # Any other target outside the classes must stay outside them, in 32 bits too.
    target = torch.where(
        counts, target.clamp(max=classes).where(target >= 0, classes), IGNORED
    ).int()
    gain = _FLOAT16_GAIN if scale is None and x.dtype == torch.float16 else 1.0
    if scale is None and (wants_dx or wants_dweight):
        scale = x.new_full((rows,), gain, dtype=torch.float32)

    pieces = max(1, math.ceil(rows / _piece_rows(weight)))
    height, unused = min(rows, _round_up(math.ceil(rows / pieces), 128)), -classes % _ROW_MULTIPLE
    losses = x.new_empty(rows, dtype=torch.float32)
    memory = x.new_empty(height, classes + unused)
    for first in range(0, max(rows, 1), max(height, 1)):
        own, padded = slice(first, first + height), memory[: rows - first]
        logits = linear(x[own], weight, out=padded[:, :classes])
        slopes = {} if scale is None else {"scale": scale[own], "dx": padded}
        cross_entropy(padded, target[own], unused, loss=losses[own], **slopes)
        if wants_dx:
            matmul(logits, weight, alpha=1 / gain, out=dx[own])
        if wants_dweight:
            matmul(logits.T, x[own], alpha=1 / gain, c=dweight if first else None, out=dweight)
    if reduction == "none":
        return losses, dx, dweight
    return losses.sum() / counts.sum() if reduction == "mean" else losses.sum(), dx, dweight


def _results(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    ignore_index: int,
    reduction: str,
    scale: Tensor | None,
    wants_dx: bool,
    wants_dweight: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Checks a call, and gives its results unwritten. A gradient that is not wanted is empty."""
    if weight.ndim != 2 or weight.shape[1] != x.shape[1]:
        raise Error(
            f"`weight` has shape {tuple(weight.shape)}, and must be [classes, {x.shape[1]}]."
        )
    if x.dtype != weight.dtype or x.dtype not in _TYPES:
        raise Error(
            f"`x` is {x.dtype} and `weight` is {weight.dtype}. Both must be float32, float16 or "
            "bfloat16, and the same."
        )
    if not 0 < weight.shape[0] <= CrossEntropy.max_width:
        raise Error(f"there may be 1 to {CrossEntropy.max_width:,} classes, not {weight.shape[0]}.")
    loss = x.new_empty(target.shape if reduction == "none" else (), dtype=torch.float32)
    dx = x.new_empty(x.shape if wants_dx else 0, dtype=torch.float32)
    # A running sum in bf16 is half the size, and its product takes larger tiles.
    is_short = x.dtype == torch.bfloat16 and guard_or_false(
        x.shape[0] <= _MOST_ROUNDINGS * _piece_rows(weight)
    )
    dtype = x.dtype if is_short else torch.float32
    return loss, dx, x.new_empty(weight.shape if wants_dweight else 0, dtype=dtype)


def _piece_rows(weight: Tensor) -> int:
    return min(max(weight.shape[1], _LEAST_ROWS), _MOST_ROWS)


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def _keep(given: Arguments, result: Any, wanted: set[str]) -> Arguments:
    kept = {name: given[name] for name in ("target", "ignore_index", "reduction")}
    if given["reduction"] == "none":
        return kept | {"x": given["x"], "weight": given["weight"]}
    return kept | {"dx": result[1], "dweight": result[2], "dtype": given["x"].dtype}


def _backward(kept: Arguments, wanted: set[str], grad: Tensor, *_: Any) -> Gradients:
    if torch.is_grad_enabled():
        raise Error("linear_cross_entropy has no second derivative. Use PyTorch's here.")
    target, ignore_index = kept["target"], kept["ignore_index"]
    if kept["reduction"] == "none":  # each row has a factor of its own, so the logits are redone
        _, dx, dweight = LINEAR_CROSS_ENTROPY(
            kept["x"],
            kept["weight"],
            target,
            ignore_index,
            "none",
            grad,
            "x" in wanted,
            "weight" in wanted,
        )
        return {"x": dx, "weight": dweight}
    if kept["reduction"] == "mean":
        grad = grad / (target != ignore_index).sum().clamp(min=1)

    def scaled(sums: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return (sums.float() * grad).to(kept["dtype"])
        return torch.mul(sums, grad, out=torch.empty_like(sums, dtype=kept["dtype"]))  # no copy

    return {name: scaled(kept[f"d{name}"]) for name in wanted}


def _flops(x: Any, weight: Any, *options: Any, out_shape: Any) -> int:
    return 2 * x[0] * math.prod(weight) * (1 + sum(options[-2:]))


LINEAR_CROSS_ENTROPY = TorchOp(
    "linear_cross_entropy(Tensor x, Tensor weight, Tensor target, int ignore_index, str reduction, "
    "Tensor? scale, bool wants_dx, bool wants_dweight) -> (Tensor, Tensor, Tensor)",
    _kernel,
    _results,
    gradient=Gradient(_keep, _backward),
    autocast=("x", "weight"),
    flops=_flops,
    one_call=False,
)
