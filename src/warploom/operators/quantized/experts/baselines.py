"""The same expert layer with 16-bit weights."""

from dataclasses import replace
from functools import partial

import torch

from warploom.library.baseline import Baseline
from warploom.library.reference import Operands
from warploom.operators.moe.baselines import layer_baselines
from warploom.operators.quantized.experts.problem import STACKS, QuantizedMoe
from warploom.operators.quantized.experts.reference import stacks


def baselines(problem: QuantizedMoe, on_gpu: bool) -> dict[str, Baseline]:
    arrange, plain = partial(_dequantized, problem), layer_baselines(problem.unquantized, on_gpu)
    return {name: replace(baseline, arrange=arrange) for name, baseline in plain.items()}


def _dequantized(problem: QuantizedMoe, operands: Operands) -> Operands:
    found = {name: x for name, x in operands.items() if not name.startswith(STACKS)}
    for name, stack in stacks(problem, operands).items():
        found[name] = torch.stack([stack[e].to(found["x"].dtype) for e in range(problem.experts)])
    return found
