"""A linear layer and its cross entropy, a few rows of logits at a time.

The gradient of a sum or a mean is known in the forward pass but for one factor. So each piece of
logits gives its share of both gradients while it exists, and is never computed twice.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from warploom import dispatch
from warploom.calls.torch_checks import has_aligned_rows
from warploom.calls.torch_ops import Arguments, Gradient, Gradients, TorchOp
from warploom.errors import Error
from warploom.library.problem import LINE_ROWS
from warploom.operators.dot.api import dot
from warploom.operators.loss.api import cross_entropy
from warploom.operators.loss.fused.api import linear_loss
from warploom.operators.loss.problem import IGNORED, CrossEntropy
from warploom.operators.matmul.api import linear, matmul

_REDUCTIONS = ("mean", "sum", "none")
_TYPES = (torch.float32, torch.float16, torch.bfloat16)
# Fewer rows would spend the weight gradient's time on reading and writing its running sum.
_LEAST_ROWS, _MOST_ROWS = 512, 2048
_MOST_ROUNDINGS = 8  # of the weight's gradient to bf16, as in so many steps of accumulation
_FLOAT16_GAIN = 1024.0


class _Factors(NamedTuple):
    """With a piece's slopes S, dx is `of_dx * S @ weight`, and dweight `of_dweight * S.T @ x`."""

    of_dx: Tensor | None
    x: Tensor
    of_dweight: Tensor | None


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
    """The loss, and its gradients. Those of unreduced losses are summed, each times its `scale`."""
    _, dx, dweight = _results(
        x, weight, target, ignore_index, reduction, scale, wants_dx, wants_dweight
    )
    rows, classes = x.shape[0], weight.shape[0]
    counts = target != ignore_index
    # Any other target outside the classes must stay outside them, in 32 bits too.
    target = torch.where(
        counts, target.clamp(max=classes).where(target >= 0, classes), IGNORED
    ).int()
    divisor = counts.sum() if reduction == "mean" else counts.new_ones(())
    if scale is None and (wants_dx or wants_dweight):
        scale = (1 / divisor.clamp(min=1).float()).expand(rows)

    pieces = max(1, math.ceil(rows / _piece_rows(*x.shape)))
    height = min(rows, _round_up(math.ceil(rows / pieces), 128))
    losses = x.new_empty(rows, dtype=torch.float32)
    memory = x.new_empty(height, _round_up(classes, LINE_ROWS))
    solve = _in_epilogue if _suits_epilogue(x, weight) else _in_a_pass
    for first in range(0, max(rows, 1), max(height, 1)):
        own, padded = slice(first, first + height), memory[: rows - first]
        own_scale = None if scale is None else scale[own]
        terms = solve(x[own], weight, target[own], own_scale, losses[own], padded)
        slopes = padded[:, :classes]
        if wants_dx:
            matmul(slopes, weight, scale_a=terms.of_dx, out=dx[own])
        if wants_dweight:
            earlier = dweight if first else None
            matmul(slopes.T, terms.x, scale_a=terms.of_dweight, c=earlier, out=dweight)
        del terms  # before the next piece's are made
    if reduction == "none":
        return losses, dx, dweight
    return dot(losses, torch.ones_like(losses), scale_x=1 / divisor.float()), dx, dweight


def _suits_epilogue(x: Tensor, weight: Tensor) -> bool:
    if x.dtype != torch.bfloat16 or not x.numel() or x.shape[1] % 8:
        return False
    on_hopper = not x.is_cuda or dispatch.gpu_at(x.device.index).capability == (9, 0)
    return on_hopper and has_aligned_rows(x) and has_aligned_rows(weight)


def _in_epilogue(
    x: Tensor, weight: Tensor, target: Tensor, scale: Tensor | None, loss: Tensor, slopes: Tensor
) -> _Factors:
    results = linear_loss(x, weight, target, scale, loss=loss, slopes=slopes)
    if scale is None:
        return _Factors(None, x, None)
    _, _, factor, scaled_x = results
    return _Factors(factor[:, None], scaled_x, None)


def _in_a_pass(
    x: Tensor, weight: Tensor, target: Tensor, scale: Tensor | None, loss: Tensor, slopes: Tensor
) -> _Factors:
    classes, shrink = weight.shape[0], None
    if scale is not None and x.dtype == torch.float16 and len(scale):
        # Stored at their true size, small probabilities would be subnormal.
        shrink = scale.abs().max().clamp(min=2**-100) / _FLOAT16_GAIN
        scale = scale / shrink
    linear(x, weight, out=slopes[:, :classes])
    backward = {} if scale is None else {"scale": scale, "dx": slopes}
    cross_entropy(slopes, target, slopes.shape[1] - classes, loss=loss, **backward)
    return _Factors(shrink, x, shrink)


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
    dx = x.new_empty(
        x.shape if wants_dx else 0, dtype=torch.float32 if x.dtype == torch.float16 else x.dtype
    )
    # A running sum in bf16 is half the size, and its product takes larger tiles.
    is_short = x.dtype == torch.bfloat16 and guard_or_false(
        x.shape[0] <= _MOST_ROUNDINGS * _MOST_ROWS
    )
    dtype = x.dtype if is_short else torch.float32
    return loss, dx, x.new_empty(weight.shape if wants_dweight else 0, dtype=dtype)


def _piece_rows(rows: int, features: int) -> int:
    """A piece may be as large as the weight, or a quarter of the logits."""
    return min(max(features, math.ceil(rows / 4), _LEAST_ROWS), _MOST_ROWS)


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def _keep(given: Arguments, result: Any, wanted: set[str]) -> Arguments:
    if given["reduction"] == "none":
        return {name: given[name] for name in ("x", "weight", "target", "ignore_index")}
    return {"dx": result[1], "dweight": result[2], "dtype": given["x"].dtype}


def _backward(kept: Arguments, wanted: set[str], grad: Tensor, *_: Any) -> Gradients:
    if torch.is_grad_enabled():
        raise Error("linear_cross_entropy has no second derivative. Use PyTorch's here.")
    if "target" in kept:  # each row has a factor of its own, so the logits are redone
        given = kept["x"], kept["weight"], kept["target"], kept["ignore_index"], "none"
        _, dx, dweight = LINEAR_CROSS_ENTROPY(*given, grad, "x" in wanted, "weight" in wanted)
        return {"x": dx, "weight": dweight}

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
