"""cuDNN's convolution, and then PyTorch's `var_mean`."""

from functools import partial

import torch

from warploom.library.baseline import Baseline
from warploom.library.reference import Operands
from warploom.operators.conv.baselines import channels_second, convolution
from warploom.operators.conv.moments.problem import ConvMoments


def baselines(problem: ConvMoments, on_gpu: bool) -> dict[str, Baseline]:
    run = partial(_moments, problem)
    return {
        "cudnn" if on_gpu else "torch": Baseline(run, arrange=channels_second),
        "torch.compile": Baseline(run, arrange=channels_second, compiled=True),
    }


def _moments(problem: ConvMoments, operands: Operands) -> Operands:
    d = convolution(problem, operands)
    variance, mean = torch.var_mean(d.float(), (0, 1, 2), correction=0)
    return {"d": d, "mean": mean, "variance": variance}
