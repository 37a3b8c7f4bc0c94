"""Experts: `wl.grouped_matmul`, the whole layer, `wl.moe`, and their gradients."""

from warploom.library import Operator, Problem, register
from warploom.operators.moe.problem import GroupedGradient, GroupedMatmul, Moe, MoeGradient


def _declared(problem: type[Problem], part: str, *examples: Problem) -> Operator:
    return Operator(
        problem,
        examples,
        families=f".kernels:{part.upper()}_FAMILIES",
        reference=f".reference:{part}_reference",
        call=f".api:{part}_call",
        baselines=f".baselines:{part}_baselines",
    )


register(_declared(GroupedMatmul, "product", GroupedMatmul(3, 40, 48, 64, activation="swiglu")))
register(_declared(GroupedGradient, "gradient", GroupedGradient(3, 90, 48, 40)))
register(_declared(Moe, "layer", Moe(12, 4, 2, 64, 24)))
register(_declared(MoeGradient, "backward", MoeGradient(12, 4, 2, 64, 24)))
