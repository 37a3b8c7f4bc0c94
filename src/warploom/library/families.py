"""The kernel families. Each turns a problem into candidates, estimates them, and plans one."""

from collections.abc import Mapping
from typing import Any, Protocol

from warploom.errors import Error, TargetError
from warploom.library import Config, Gpu, Problem
from warploom.library.plan import Plan, Recipe, Scalar, Step, Strided
from warploom.operators.conv.kernels import depthwise
from warploom.operators.conv.problem import Conv2d
from warploom.operators.dot.kernels import dot
from warploom.operators.matmul.kernels import joined, mma, simt, skinny, wgmma
from warploom.operators.matmul.kernels.products import epilogue_of
from warploom.operators.matmul.kernels.split_k_reduction import add_slices
from warploom.operators.matmul.operands import packed_operands
from warploom.operators.matmul.problem import Matmul
from warploom.tile.epilogue import EpilogueOperands

__all__ = [
    "Plan", "Recipe", "Scalar", "Step", "Strided", "candidates", "estimate", "packed_operands",
    "plan", "twins", "why_plain",
]  # fmt: skip


class Family(Protocol):
    """A module with these three functions. Each is asked about problems of every operator.

    It may also have `twins`, and `joins` if its kernel can take separate weights.
    """

    def candidates(self, problem: Problem, gpu: Gpu, split_k: int) -> list[Config]:
        """In any order; none if the family cannot serve. A `split_k` of 0 leaves the split free."""

    def estimate(self, problem: Problem, config: Config, gpu: Gpu) -> float:
        """Microseconds. Raises `Error` if the configuration cannot serve the problem."""

    def plan(
        self, problem: Problem, config: Config, operands: Mapping[str, Strided], gpu: Gpu
    ) -> Plan:
        """Called only with a configuration that `estimate` accepts, and an output to write."""


FAMILIES: dict[str, Family] = {
    "wgmma": wgmma,
    "thin": skinny,
    "dot": dot,
    "fma": simt.FMA,
    "depthwise": depthwise,
    "mma": mma,
    "plain": simt.PLAIN,
}


def candidates(problem: Problem, gpu: Gpu, split_k: int = 0) -> list[Config]:
    """The configurations worth timing, best estimate first.

    With a `split_k` above 0, only those that split K that many ways.
    """
    _require_types(problem, gpu)
    estimates = {}
    for family in FAMILIES.values():
        for config in family.candidates(problem, gpu, split_k):
            if split_k in (0, config.as_dict().get("split_k", 1)):
                try:
                    estimates[config] = family.estimate(problem, config, gpu)
                except Error:
                    continue
    return sorted(estimates, key=estimates.__getitem__)


def twins(problem: Problem, config: Config, gpu: Gpu) -> list[Config]:
    """Changes to a configuration that no estimate tells apart, and so are only for timing."""
    family: Any = FAMILIES.get(config.family)
    found = family.twins(problem, config, gpu) if hasattr(family, "twins") else []
    return [twin for twin in dict.fromkeys(found) if twin != config and _serves(problem, twin, gpu)]


def estimate(problem: Problem, config: Config, gpu: Gpu) -> float:
    """The predicted time in microseconds. Raises `Error` if the configuration cannot serve."""
    _require_types(problem, gpu)
    if config.family not in FAMILIES:
        raise Error(f"there is no kernel family {config.family!r}, only {', '.join(FAMILIES)}.")
    return FAMILIES[config.family].estimate(problem, config, gpu)


def plan(problem: Problem, config: Config, operands: Mapping[str, Strided], gpu: Gpu) -> Plan:
    """The launches that compute the problem on these operands. An empty output takes none."""
    estimate(problem, config, gpu)
    if 0 in operands["d"].shape:
        return Plan(())
    family: Any = FAMILIES[config.family]
    if joined.widths(operands):
        assert isinstance(problem, Matmul)
        if not (hasattr(family, "joins") and family.joins(problem, config, operands)):
            return _plan_apart(problem, config, operands, gpu)
    found: Plan = family.plan(problem, config, operands, gpu)
    return found


def _plan_apart(problem: Matmul, config: Config, operands: Mapping[str, Strided], gpu: Gpu) -> Plan:
    def plan_part(part: Matmul, own: Mapping[str, Strided]) -> Plan:
        if part.n == 0:
            return Plan(())
        served = _serves(part, config, gpu)
        return plan(part, config if served else candidates(part, gpu)[0], own, gpu)

    def gate(whole: Strided) -> Step:
        out = EpilogueOperands(operands["d"])
        return add_slices(whole.with_axis(0, 1), epilogue_of(problem), out, gpu)

    return joined.plan_apart(problem, operands, plan_part, gate)


def why_plain(problem: Problem, gpu: Gpu) -> str:
    """Why the card's tensor-core family does not serve a problem that fell to the plain one."""
    try:
        estimate(problem, Config("wgmma" if gpu.capability == (9, 0) else "mma"), gpu)
    except Error as error:
        return str(error)
    return "the plain kernel was judged faster than the tensor-core ones."


def _serves(problem: Problem, config: Config, gpu: Gpu) -> bool:
    try:
        estimate(problem, config, gpu)
    except Error:
        return False
    return True


def _require_types(problem: Problem, gpu: Gpu) -> None:
    inputs = problem.dtype if isinstance(problem, Conv2d) else problem.a
    if (inputs.is_fp8 or problem.out.is_fp8) and gpu.capability < (8, 9):
        raise TargetError(f"FP8 needs sm_89 or later, and the {gpu.name} is {gpu.target}.")
