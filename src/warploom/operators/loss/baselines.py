"""The cross entropy by PyTorch, as it is and under `torch.compile`."""

from functools import partial

import torch
from torch.nn import functional

from warploom.library.baseline import Baseline
from warploom.library.reference import Operands
from warploom.operators.loss.problem import IGNORED, CrossEntropy


def baselines(problem: CrossEntropy, on_gpu: bool) -> dict[str, Baseline]:
    run = partial(_run, problem)
    return {"torch": Baseline(run), "torch.compile": Baseline(run, compiled=True)}


def _run(problem: CrossEntropy, operands: Operands) -> Operands:
    x, target = operands["x"][:, : problem.classes].float(), operands["target"].long()
    loss = functional.cross_entropy(x, target, ignore_index=IGNORED, reduction="none")
    if not problem.backward:
        return {"loss": loss}
    is_target = torch.arange(problem.classes, device=x.device) == target[:, None]
    dx = (x.softmax(-1) - is_target.float()) * (operands["scale"] * (target != IGNORED))[:, None]
    return {"loss": loss, "dx": functional.pad(dx.to(operands["x"].dtype), (0, problem.unused))}
