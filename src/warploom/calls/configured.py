"""Running and compiling one given configuration, as the tuner does."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from warploom.calls.performing import perform
from warploom.calls.programs import load
from warploom.errors import Error
from warploom.library import Config, Gpu, Problem, families
from warploom.library.request import Operator, Request, window
from warploom.operators.conv.problem import Conv2d
from warploom.runtime import Array


def run(problem: Problem, config: Config, operands: Mapping[str, Any], gpu: Gpu) -> None:
    """Compute `operands["d"]`. The operands have the shapes that the families take.

    Alpha and beta are 1. Host arrays of any size are simulated.
    """
    operator = _CONVOLUTION if isinstance(problem, Conv2d) else _PRODUCT
    arrays = [operands.get(role) for role in operator.keywords]
    perform(operator, arrays, [1.0, 1.0], (problem, config, gpu))


def precompile(problem: Problem, config: Config, gpu: Gpu, constant_weights: bool = False) -> None:
    """Put the configuration's kernels into the disk cache. This needs no GPU."""
    operands = families.packed_operands(problem)
    weights = "w" if isinstance(problem, Conv2d) else "b"
    operands[weights] = dataclasses.replace(operands[weights], constant=constant_weights)
    for step in families.plan(problem, config, operands, gpu).steps:
        load(step.recipe, gpu)


def _request(arrays: Mapping[str, Array], problem: Problem, config: Config, gpu: Gpu) -> Request:
    operands = {role: window(role, array) for role, array in arrays.items()}
    given, wanted = (
        {role: operand.shape for role, operand in each.items()}
        for each in (operands, families.packed_operands(problem))
    )
    if given != wanted:
        raise Error(f"the problem's operands have the shapes {wanted}, and these have {given}.")
    return Request(problem, operands, operands["d"], choice=(config, gpu))


_PRODUCT, _CONVOLUTION = (
    Operator(
        "run", {r: r for r in roles}, ("alpha", "beta"), ("problem", "config", "gpu"), _request
    )
    for roles in [
        ("a", "b", "bias", "c", "scale_a", "scale_b", "z", "d"),
        ("x", "w", "bias", "c", "d"),
    ]
)
