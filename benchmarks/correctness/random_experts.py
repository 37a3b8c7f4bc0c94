"""500 random grouped products, expert layers and gradients of both agree with a float64 reference.

    python -m benchmarks.correctness.random_experts [--count N] [--seed S] [--simulate]

Routing is uniform, skewed, all on one expert, or out of range. Half of the batches run the
configuration that a call would get, and half a random candidate. The options are those of
`random_problems`.
"""

import dataclasses
import random
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from benchmarks.correctness import random_problems
from benchmarks.correctness.random_cases import BATCH, Draw
from warploom import calls, dispatch
from warploom.errors import Error
from warploom.ir.dtypes import bf16, f16, f32
from warploom.library import ACTIVATIONS, H100, Problem, families, spell
from warploom.library.reference import reference
from warploom.operators.moe.problem import GroupedGradient, GroupedMatmul, Moe, MoeGradient
from warploom.operators.quantized.experts.problem import QuantizedMoe
from warploom.tuning.calls import public_call
from warploom.tuning.operands import rotating_operands

ROUTINGS = ("uniform", "skewed", "crowded", "sparse", "bad")


@dataclass(frozen=True)
class Case:
    problem: Problem
    seed: int
    routing: str  # empty if the problem has none
    candidate: float | None  # a place in the ranking, from 0 to 1

    def __str__(self) -> str:
        return f"{spell(self.problem)} {self.routing} seed={self.seed} candidate={self.candidate}"


def draw_batch(seed: int, number: int, largest: int) -> list[Case]:
    # Two batches share their kernels, since compiling is most of the cost.
    shared, own = Draw(f"{seed} {number // 2}"), random.Random(f"{seed} {number} cases")
    kinds = [_product, _gradient, _layer, _backward]
    first = shared.choices(kinds, [5, 2, 4, 3])[0](shared, largest)
    candidate = round(shared.random(), 2) if shared.chance(0.5) else None
    rows = getattr(first, first.dynamic) + number % 2 * BATCH
    return [
        Case(
            first.with_dynamic_size(rows + n), own.getrandbits(31), own.choice(ROUTINGS), candidate
        )
        for n in range(BATCH)
    ]


def _sizes(draw: Draw, largest: int) -> tuple[int, int, int, int]:
    """Groups, rows and two widths."""
    unit = draw.choice([1, 16, 16, 64])
    widths = draw.size(largest // 4, unit), draw.size(largest // 4, unit)
    return draw.size(largest // 12), draw.size(largest), *widths


def _product(draw: Draw, largest: int) -> GroupedMatmul:
    (groups, m, n, k), (a, b) = _sizes(draw, largest), draw.types()
    activation = draw.choice([None, None, "swiglu", draw.choice(ACTIVATIONS)])
    scale = draw.choice(
        ["none", "row", "block"] if a.is_fp8 and k > 128 else ["none"] * 5 + ["row"]
    )
    return GroupedMatmul(
        groups, m, n * (2 if activation == "swiglu" else 1), k, a, b, draw.output(a),
        trans_b=draw.chance(0.7), bias=draw.chance(0.3), activation=activation, scale_a=scale,
        scale_b=scale, fast_accumulate=a.is_fp8 and scale != "block" and draw.chance(0.3),
    )  # fmt: skip


def _gradient(draw: Draw, largest: int) -> GroupedGradient:
    return GroupedGradient(*_sizes(draw, largest), draw.choice([bf16, bf16, f16, f32]))


def _layer(draw: Draw, largest: int) -> Moe:
    (experts, rows, hidden, inner), top = _sizes(draw, largest), draw.choice([1, 2, 4, 6, 8, 10])
    return Moe(
        -(-rows // top), experts, top, hidden, inner, draw.choice([bf16] * 4 + [f16, f16, f32]),
        draw.choice(["swiglu"] * 8 + [*ACTIVATIONS]), draw.chance(0.2), draw.chance(0.2),
    )  # fmt: skip


def _backward(draw: Draw, largest: int) -> MoeGradient:
    wanted = {name: draw.chance(0.7) for name in ("dx", "dgate_up", "ddown")}
    return MoeGradient(**_layer(draw, largest).fields() | wanted)


def choices(routing: str, count: int, rows: int, seed: int) -> np.ndarray:
    """An expert for each row, or -1."""
    generator = np.random.default_rng(seed)
    if routing == "skewed":
        return generator.choice(count, rows, p=generator.dirichlet(np.full(count, 0.2)))
    if routing == "crowded":
        return np.full(rows, generator.choice([0, count - 1]))
    chosen = generator.integers(count, size=rows)
    return np.where(generator.random(rows) < 0.7, -1, chosen) if routing == "sparse" else chosen


def indices(case: Case) -> tuple[str, np.ndarray]:
    problem: Any = case.problem
    if isinstance(problem, Moe | QuantizedMoe):
        rows = problem.tokens * problem.top
        name, values = "experts", choices(case.routing, problem.experts, rows, case.seed)
    else:
        chosen = choices(case.routing, problem.groups, problem.m, case.seed)
        name, values = "offsets", np.bincount(chosen + 1, minlength=problem.groups + 1)[1:].cumsum()
    if case.routing == "bad":
        generator = np.random.default_rng(case.seed + 1)
        wild = generator.choice([-(2**31), -2, 0, 5000, 2**31 - 1], len(values))
        values = np.where(generator.random(len(values)) < 0.2, wild, values)
    return name, values


@dataclass(frozen=True)
class Checker:
    device: str

    def check_batch(self, cases: list[Case]) -> list[str]:
        return [f"{case}: {fault}" for case in cases if (fault := self.check(case))]

    def check(self, case: Case) -> str | None:
        import torch

        if self.device == "cpu" and case.routing == "bad":  # which a host array refuses
            case = dataclasses.replace(case, routing="uniform")
        problem = case.problem
        (operands,) = rotating_operands(problem, self.device, cover_bytes=0, seed=case.seed)
        if case.routing:
            name, values = indices(case)
            operands[name].copy_(torch.from_numpy(values).view_as(operands[name]))
        run = public_call(problem, operands)
        if case.candidate is not None:
            gpu = H100 if self.device == "cpu" else dispatch.gpu_at(0)
            ranked = families.candidates(problem.bucket(), gpu)
            config = ranked[int(case.candidate * (len(ranked) - 1))]
            run = partial(calls.run, problem, config, operands, gpu)
        try:
            return reference(problem, operands).check(run, operands).fault
        except Error as error:
            return f"refused: {error}"


if __name__ == "__main__":
    # Under its own name, so that the processes that check can import the cases.
    from benchmarks.correctness import random_experts

    random_problems.main(__doc__, 504, random_experts.draw_batch, random_experts.Checker)
