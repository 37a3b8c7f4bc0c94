"""PyTorch's norm and linear layer, under torch.compile."""

import torch.nn.functional as F
from torch import Tensor

from warploom.library.baseline import Baseline
from warploom.library.reference import Operands
from warploom.operators.decoding.normed.problem import NormedLinear
from warploom.operators.matmul.baselines import finish


def baselines(problem: NormedLinear, on_gpu: bool) -> dict[str, Baseline]:
    def run(operands: Operands) -> Tensor:
        x = F.rms_norm(operands["a"][0], [problem.k], operands["gain"], problem.numbers()["eps"])
        result = F.linear(x, operands["b"][0].T, operands.get("bias"))
        return finish(problem.product, result)

    return {"torch": Baseline(run, compiled=on_gpu)}
