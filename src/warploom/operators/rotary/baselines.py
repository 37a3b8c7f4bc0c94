"""The formula in PyTorch, under torch.compile."""

import torch

from warploom.library.baseline import Baseline
from warploom.library.reference import Operands
from warploom.operators.rotary.problem import Rotary
from warploom.operators.rotary.reference import terms


def baselines(problem: Rotary, on_gpu: bool) -> dict[str, Baseline]:
    def run(operands: Operands) -> Operands:
        wide, eps = {name: x.float() for name, x in operands.items()}, problem.numbers()["eps"]
        q, k = (torch.add(*terms(wide, name, eps)).to(operands[name].dtype) for name in "qk")
        return {"rotated": q, "keys": k, "values": operands["v"].clone()}

    return {"torch": Baseline(run, compiled=on_gpu)}
