"""Asking an operator's kernel families for candidates, estimates and plans."""

from collections.abc import Mapping
from typing import Any, Protocol

from warploom.errors import Error, TargetError
from warploom.library.config import Config
from warploom.library.gpus import Gpu
from warploom.library.plan import Plan, Strided
from warploom.library.problem import Problem
from warploom.library.registry import operator_of


class Family(Protocol):
    """A module or an object with these three functions. It may also have `variants` and `notes`."""

    def candidates(self, problem: Any, gpu: Gpu, split_k: int) -> list[Config]:
        """In any order; `estimate` may refuse some. A `split_k` of 0 leaves the split free."""

    def estimate(self, problem: Any, config: Config, gpu: Gpu) -> float:
        """Microseconds. Raises `Error`, with the reason, if the configuration cannot serve."""

    def plan(self, problem: Any, config: Config, operands: Mapping[str, Strided], gpu: Gpu) -> Plan:
        """Called only with a configuration that `estimate` accepts, and an output to write."""


def families_of(problem: Problem) -> Mapping[str, Family]:
    return operator_of(problem).part("families")


def survey(problem: Problem, gpu: Gpu, split_k: int = 0) -> dict[Config, float | Error]:
    """Each candidate's estimate, or why it is refused. A family with none is tried as it is."""
    _require_types(problem, gpu)
    found: dict[Config, float | Error] = {}
    for name, family in families_of(problem).items():
        configs = family.candidates(problem, gpu, split_k)
        for config in configs or [Config(name)]:
            if split_k in (0, config.as_dict().get("split_k", 1)):
                try:
                    time_us = family.estimate(problem, config, gpu)
                    found[config] = time_us if configs else Error("it lists no candidate.")
                except Error as error:
                    found[config] = error.with_traceback(None)
    return found


def candidates(problem: Problem, gpu: Gpu, split_k: int = 0) -> list[Config]:
    """The configurations worth timing, best estimate first.

    With a `split_k` above 0, only those that split K that many ways.
    """
    found = survey(problem, gpu, split_k).items()
    estimates = {config: answer for config, answer in found if not isinstance(answer, Error)}
    return sorted(estimates, key=estimates.__getitem__)


def variants(problem: Problem, config: Config, gpu: Gpu) -> list[Config]:
    """Changes to a configuration that no estimate tells apart, and so are only for timing."""
    found = dict.fromkeys(_ask("variants", problem, config, gpu))
    return [variant for variant in found if variant != config and serves(problem, variant, gpu)]


def notes(problem: Problem, config: Config, gpu: Gpu) -> list[str]:
    """Where the kernel that runs differs from what the configuration says."""
    return _ask("notes", problem, config, gpu)


def estimate(problem: Problem, config: Config, gpu: Gpu) -> float:
    """The predicted time in microseconds. Raises `Error` if the configuration cannot serve."""
    _require_types(problem, gpu)
    known = families_of(problem)
    if config.family not in known:
        raise Error(
            f"{problem.op} has no kernel family {config.family!r}, only {', '.join(known)}."
        )
    return known[config.family].estimate(problem, config, gpu)


def plan(problem: Problem, config: Config, operands: Mapping[str, Strided], gpu: Gpu) -> Plan:
    """The launches that compute the problem on these operands. Empty outputs take none."""
    estimate(problem, config, gpu)
    if all(0 in operands[name].shape for name in problem.outputs if name in operands):
        return Plan(())
    # A kernel's parameters may follow the operands' order, which must not depend on who asks.
    ordered = dict(sorted(operands.items()))
    return families_of(problem)[config.family].plan(problem, config, ordered, gpu)


def serves(problem: Problem, config: Config, gpu: Gpu) -> bool:
    try:
        estimate(problem, config, gpu)
    except Error:
        return False
    return True


def _ask(question: str, problem: Problem, config: Config, gpu: Gpu) -> list[Any]:
    function = getattr(families_of(problem).get(config.family), question, None)
    return function(problem, config, gpu) if function else []


def _require_types(problem: Problem, gpu: Gpu) -> None:
    if gpu.capability < (8, 9) and any(dtype.is_fp8 for dtype in problem.dtypes):
        raise TargetError(f"FP8 needs sm_89 or later, and the {gpu.name} is {gpu.target}.")
