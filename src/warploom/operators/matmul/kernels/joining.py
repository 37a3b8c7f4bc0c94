"""Lets every family take separate weights, if need be as a product for each."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from warploom.library import Config, Gpu, Plan, Step, Strided, families
from warploom.operators.matmul.kernels import joined
from warploom.operators.matmul.kernels.products import epilogue_of
from warploom.operators.matmul.kernels.split_k_reduction import add_slices
from warploom.operators.matmul.problem import Matmul
from warploom.tile.epilogue import EpilogueOperands


@dataclass(frozen=True)
class Joining:
    """The family, which may say with `joins` that one of its kernels takes the weights together."""

    family: Any

    def __getattr__(self, name: str) -> Any:
        return getattr(self.family, name)

    def plan(
        self, problem: Matmul, config: Config, operands: Mapping[str, Strided], gpu: Gpu
    ) -> Plan:
        joins = getattr(self.family, "joins", None)
        if joined.widths(operands) and not (joins and joins(problem, config, operands)):
            return _plan_apart(problem, config, operands, gpu)
        return self.family.plan(problem, config, operands, gpu)


def _plan_apart(problem: Matmul, config: Config, operands: Mapping[str, Strided], gpu: Gpu) -> Plan:
    def plan_part(part: Matmul, own: Mapping[str, Strided]) -> Plan:
        if part.n == 0:
            return Plan(())
        served = families.serves(part, config, gpu)
        return families.plan(
            part, config if served else families.candidates(part, gpu)[0], own, gpu
        )

    def gate(whole: Strided) -> Step:
        out = EpilogueOperands(operands["d"])
        return add_slices(whole.with_axis(0, 1), epilogue_of(problem), out, gpu)

    return joined.plan_apart(problem, operands, plan_part, gate)
