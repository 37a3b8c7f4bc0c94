"""The backward kernels of cuDNN and of PyTorch's FlashAttention, which SDPA's gradient calls."""

from functools import partial

import torch

from warploom.errors import Error
from warploom.library.baseline import Baseline
from warploom.library.reference import Array, Operands
from warploom.operators.attention.baselines import is_causal, require_sdpa
from warploom.operators.attention.gradient.problem import AttentionGradient

aten = torch.ops.aten


def baselines(problem: AttentionGradient, on_gpu: bool) -> dict[str, Baseline]:
    require_sdpa(problem)
    if problem.lse:
        raise Error("SDPA has no gradient for its log-sum-exp")
    kernels = {"cudnn": _cudnn} if on_gpu else {}
    if not problem.mask and problem.width == problem.v_width:
        kernels |= {"flash": _flash} if on_gpu else {"torch": _on_cpu}
    if not kernels:
        raise Error("SDPA has no backward kernel for these options")

    def run(kernel: partial[tuple[Array, ...]], operands: Operands) -> dict[str, Array]:
        tensors = [operands[name] for name in ("do", "q", "k", "v", "o", "lse")]
        return dict(zip(("dq", "dk", "dv"), kernel(operands, *tensors), strict=True))

    return {
        name: Baseline(partial(run, partial(kernel, problem)), arrange=_as_sdpa_keeps_them)
        for name, kernel in kernels.items()
    }


def _as_sdpa_keeps_them(operands: Operands) -> Operands:
    """Its forward pass makes a boolean mask additive, and leaves a seed for dropout."""
    q, mask = operands["q"], operands.get("mask")
    kept = operands | {"seed": q.new_zeros((), dtype=torch.int64)}
    if mask is not None and mask.dtype is torch.bool:
        kept["mask"] = q.new_zeros(mask.shape).masked_fill(~mask, -torch.inf)
    return kept


def _cudnn(problem: AttentionGradient, operands: Operands, *tensors: Array) -> tuple[Array, ...]:
    *others, lse = tensors
    seed, mask = operands["seed"], operands.get("mask")
    return aten._scaled_dot_product_cudnn_attention_backward(
        *others, lse[..., None], seed, seed, mask, None, None, problem.queries, problem.keys, 0.0,
        is_causal(problem),
    )  # fmt: skip


def _flash(problem: AttentionGradient, operands: Operands, *tensors: Array) -> tuple[Array, ...]:
    sizes, seed = (problem.queries, problem.keys), operands["seed"]
    return aten._scaled_dot_product_flash_attention_backward(
        *tensors, None, None, *sizes, 0.0, is_causal(problem), seed, seed
    )


def _on_cpu(problem: AttentionGradient, operands: Operands, *tensors: Array) -> tuple[Array, ...]:
    return aten._scaled_dot_product_flash_attention_for_cpu_backward(
        *tensors, 0.0, is_causal(problem)
    )
