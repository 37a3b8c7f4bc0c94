"""Products by PyTorch, cuBLASLt and `torch.compile`, in the same types and accumulation mode."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from warploom.errors import Error
from warploom.ir.dtypes import f32
from warploom.library.baseline import Baseline, Run
from warploom.library.reference import Array, Operands
from warploom.operators.matmul import cublaslt
from warploom.operators.matmul.gradients import activate
from warploom.operators.matmul.problem import Matmul


def baselines(problem: Matmul, on_gpu: bool) -> dict[str, Baseline]:
    if problem.epilogue:
        raise Error("a user's epilogue function has no baseline")
    eager = Baseline(partial(_matmul, problem), arrange=partial(_arranged, problem))
    found = {"torch": eager}
    if on_gpu:
        found["cublaslt"] = replace(eager, run=None, algorithms=partial(_algorithms, problem))
    if problem.activation or problem.residual:  # PyTorch fuses a bias by itself
        found["torch.compile"] = replace(eager, compiled=True)
    return found


def _algorithms(problem: Matmul, example: Operands, most: int) -> list[Run]:
    if cublaslt.fuses(problem):
        product = cublaslt.Product(problem, example)
        return [partial(product.run, algorithm) for algorithm in product.algorithms(most)]
    # The bare product goes to a scratch array, and PyTorch applies the activation.
    scratch = {"d": example["d"].new_empty(*example["d"].shape[:-1], problem.n)}

    def finished(run: Run, operands: Operands) -> Array:
        return finish(problem, run(operands | scratch), c=operands.get("c"))

    bare = replace(problem, activation=None, training=None)
    return [partial(finished, run) for run in _algorithms(bare, example | scratch, most)]


def _arranged(problem: Matmul, operands: Operands) -> Operands:
    if problem.batch != 1:
        return operands
    matrices = {name: t[0] if t.dim() == 3 else t for name, t in operands.items()}
    return matrices | _fp8_scales(problem, matrices) if problem.a.is_fp8 else matrices


def _fp8_scales(problem: Matmul, matrices: Operands) -> Operands:
    """Both scales, of one mode, in the order that cuBLASLt and `torch._scaled_mm` demand."""
    if problem.scale_a == "block":
        # A's are column-major; B's run along K, in rows of whole 16 bytes.
        a, b = matrices["scale_a"], matrices["scale_b"]
        padded = functional.pad(b.T, (0, -len(b) % 4)).contiguous()
        return {"scale_a": a.T.contiguous().T, "scale_b": padded[:, : len(b)].T}
    by_row = "row" in (problem.scale_a, problem.scale_b)
    scales = {}
    for name, shape in ("scale_a", (problem.m, 1)), ("scale_b", (1, problem.n)):
        scale = (
            matrices[name] if name in matrices else torch.ones(1, 1, device=matrices["a"].device)
        )
        scales[name] = scale.expand(shape).contiguous() if by_row else scale[0, 0]
    return scales


def _matmul(problem: Matmul, operands: Operands) -> Array:
    a, b, out = operands["a"], operands["b"], getattr(torch, problem.out.long_name)
    added = ("bias", "c") if problem.residual else ("bias",)
    addends = [operands[name] for name in added if name in operands]
    if problem.a.is_fp8:
        if problem.batch != 1:
            raise Error("PyTorch has no batched FP8 product.")
        fused_bias = problem.bias and problem.out != f32 and problem.scale_a != "block"
        result = torch._scaled_mm(
            a.contiguous() if problem.trans_a else a,
            b if problem.trans_b else b.T.contiguous().T,
            operands["scale_a"],
            operands["scale_b"],
            bias=addends.pop(0) if fused_bias else None,
            out_dtype=torch.bfloat16 if problem.out.is_fp8 else out,
            use_fast_accum=problem.fast_accumulate,
        )
    else:
        scales = [operands[name] for name in ("scale_a", "scale_b") if name in operands]
        plain, adding = (torch.mm, torch.addmm) if a.dim() == 2 else (torch.bmm, torch.baddbmm)
        if problem.out == f32 != problem.a:
            result = plain(a, b, out_dtype=out)
        elif addends and not scales and problem.out == problem.a:
            result = adding(addends.pop(0), a, b)
        else:
            result = plain(a, b)
        for scale in scales:
            result = result * scale
    return finish(problem, result, addends, operands.get("c"))


def finish(problem: Any, result: Array, addends: Sequence[Array] = (), c: Array = None) -> Array:
    for addend in addends:
        result = result + addend
    if isinstance(problem, Matmul) and problem.training == "backward":
        form = "tanh" if problem.activation == "gelu_tanh" else "none"
        gelu_backward = partial(torch.ops.aten.gelu_backward, approximate=form)
        backward = torch.ops.aten.silu_backward if problem.activation == "silu" else gelu_backward
        result = result * (c > 0) if problem.activation == "relu" else backward(result, c)
    else:
        result = activate(problem.activation, result)
    return result.to(getattr(torch, problem.out.long_name))
