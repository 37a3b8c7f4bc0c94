"""Experts by PyTorch's grouped product."""

from functools import partial

import torch

from warploom.errors import Error
from warploom.ir.dtypes import DType, bf16
from warploom.library.baseline import Baseline
from warploom.library.reference import Array, Operands
from warploom.operators.matmul.gradients import activate
from warploom.operators.moe.gradients import of_layer, sort_by_expert, unsorted
from warploom.operators.moe.problem import GroupedGradient, GroupedMatmul, Moe, MoeGradient


def product_baselines(problem: GroupedMatmul, on_gpu: bool) -> dict[str, Baseline]:
    dense = problem.one_group(problem.m)
    by_rows = on_gpu and problem.scale_a == problem.scale_b == "row" and problem.trans_b
    unscaled = problem.scale_a == problem.scale_b == "none"
    if dense.out != bf16 or not (by_rows if dense.a.is_fp8 else unscaled):
        raise Error("PyTorch's grouped product takes bfloat16, or FP8 with scales by row")
    _require_support(bf16 if dense.a.is_fp8 else dense.a, problem.n, problem.k)
    found = {"torch": Baseline(partial(_product, problem))}
    if problem.bias or problem.activation:
        found["torch.compile"] = Baseline(partial(_product, problem), compiled=True)
    return found


def gradient_baselines(problem: GroupedGradient, on_gpu: bool) -> dict[str, Baseline]:
    _require_support(problem.dtype, problem.n, problem.k)
    return {"torch": Baseline(lambda x: _gradient(x["a"], x["b"], x["offsets"]))}


def layer_baselines(problem: Moe, on_gpu: bool) -> dict[str, Baseline]:
    """The layer as transformers computes it with `experts_implementation="grouped_mm"`."""
    _require_support(problem.dtype, problem.hidden, problem.inner)
    run = partial(_layer, problem)
    return {"torch": Baseline(run), "torch.compile": Baseline(run, compiled=True)}


def backward_baselines(problem: MoeGradient, on_gpu: bool) -> dict[str, Baseline]:
    """Like ours, it computes the first product again."""
    _require_support(problem.dtype, problem.hidden, problem.inner)

    def run(operands: Operands) -> Operands:
        kept = operands | {"activation": problem.activation}
        found = of_layer(torch._grouped_mm, _gradient, kept, {*problem.wanted}, operands["dy"])
        return {f"d{name}": found[name] for name in problem.wanted}

    return {"torch": Baseline(run), "torch.compile": Baseline(run, compiled=True)}


def _require_support(dtype: DType, *widths: int) -> None:
    # With any other type it reads the offsets on the host, which no graph can capture.
    if dtype != bf16 or any(width % 8 for width in widths):
        raise Error("PyTorch's grouped product takes bfloat16, in rows of whole 16 bytes")


def _product(problem: GroupedMatmul, operands: Operands) -> Array:
    a, b, offsets = operands["a"], operands["b"], operands["offsets"]
    if problem.dtype.is_fp8:
        result = torch._scaled_grouped_mm(
            a, b, operands["scale_a"][:, 0], operands["scale_b"][:, 0], offsets,
            out_dtype=torch.bfloat16, use_fast_accum=problem.fast_accumulate,
        )  # fmt: skip
    else:
        result = torch._grouped_mm(a, b, offsets)
    if problem.bias:
        rows = torch.arange(problem.m, device=a.device)
        result = result + operands["bias"][torch.searchsorted(offsets, rows, right=True)]
    return activate(problem.activation, result)


def _gradient(a: Array, b: Array, offsets: Array) -> Array:
    return torch._grouped_mm(a.T, b, offsets)


def _layer(problem: Moe, operands: Operands) -> Array:
    order, offsets = sort_by_expert(operands["experts"], problem.experts)
    rows = operands["x"][order // problem.top]
    hidden = torch._grouped_mm(rows, operands["gate_up"].mT, offsets)
    results = torch._grouped_mm(activate(problem.activation, hidden), operands["down"].mT, offsets)
    by_token = unsorted(results, order).unflatten(0, (problem.tokens, problem.top))
    return (by_token * operands["weights"][..., None]).sum(1).to(results.dtype)
