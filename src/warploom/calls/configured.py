"""Running and compiling one given configuration, as the tuner does."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from warploom.calls import overlapping_rows
from warploom.calls.performing import perform
from warploom.calls.programs import load
from warploom.errors import Error
from warploom.library import Config, Gpu, Problem, families
from warploom.library.request import Request, Signature, window
from warploom.runtime import Array
from warploom.runtime.arrays import ANY_TYPE


def run(problem: Problem, config: Config, operands: Mapping[str, Any], gpu: Gpu) -> None:
    """Compute the outputs among `operands`, which have the shapes of `problem.operands()`.

    The numbers are the problem's usual ones. Host arrays of any size are simulated.
    """
    numbers = problem.numbers()
    signature = _signature(tuple(operands), problem.outputs, tuple(numbers))
    arrays = [operands[name] for name in signature.arrays]
    perform(signature, arrays, list(numbers.values()), (problem, config, gpu))


def precompile(problem: Problem, config: Config, gpu: Gpu, constant_weights: bool = False) -> None:
    """Put the configuration's kernels into the disk cache. This needs no GPU."""
    operands = problem.operands()
    if name := problem.weights:
        operands[name] = dataclasses.replace(operands[name], constant=constant_weights)
    plan = families.plan(problem, config, operands, gpu)
    for step in plan.steps:
        load(step.recipe, gpu)
    if overlapping_rows.occur_in(plan):
        overlapping_rows.probe_kernel(gpu)


@functools.cache
def _signature(
    names: tuple[str, ...], outputs: tuple[str, ...], numbers: tuple[str, ...]
) -> Signature:
    inputs = {name: ANY_TYPE for name in names if name not in outputs}
    written = {name: ANY_TYPE for name in names if name in outputs}
    return Signature("run", _request, inputs, written, numbers, ("problem", "config", "gpu"))


def _request(arrays: Mapping[str, Array], problem: Problem, config: Config, gpu: Gpu) -> Request:
    operands = {name: window(name, array) for name, array in arrays.items()}
    given, wanted = (
        {name: operand.shape for name, operand in each.items()}
        for each in (operands, problem.operands())
    )
    if given != wanted:
        raise Error(f"the problem's operands have the shapes {wanted}, and these have {given}.")
    results = {name: operands[name] for name in problem.outputs if name in operands}
    return Request(problem, operands, results, choice=(config, gpu))
