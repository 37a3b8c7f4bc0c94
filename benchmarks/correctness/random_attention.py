"""500 random attention calls, and their gradients, agree with a float64 reference.

    python -m benchmarks.correctness.random_attention [--count N] [--seed S] [--simulate]

A batch shares its options and its kernels, since compiling is most of the cost. Its cases differ in
their sizes, heads, windows and offsets. Half of the batches run the configurations that their first
call gets, and half a random candidate. The options are those of `random_problems`.
"""

import contextlib
from dataclasses import dataclass
from functools import partial

import numpy as np

from benchmarks.correctness import random_problems
from benchmarks.correctness.random_cases import BATCH, Draw
from warploom import calls, dispatch
from warploom.errors import Error
from warploom.ir.dtypes import bf16, f16
from warploom.library import H100, Config, Problem, families, spell
from warploom.library.reference import Operands, reference
from warploom.operators.attention.gradient.problem import AttentionGradient
from warploom.tuning.calls import public_call
from warploom.tuning.operands import rotating_operands

WIDTHS = [(64, 64), (128, 128), (256, 256), (192, 128), (40, 40), (72, 72), (96, 96)]


@dataclass(frozen=True)
class Case:
    problem: AttentionGradient
    seed: int
    candidate: float | None  # a place in the ranking, from 0 to 1

    def __str__(self) -> str:
        return f"{spell(self.problem)} seed={self.seed} candidate={self.candidate}"


def draw_batch(seed: int, number: int, largest: int) -> list[Case]:
    draw = Draw(f"{seed} {number} attention")
    widths = draw.choice(WIDTHS) if draw.chance(0.7) else (draw.size(256, 8), draw.size(256, 8))
    packed, has_left, has_right = draw.chance(0.3), draw.chance(0.3), draw.chance(0.2)
    options = {
        **dict(zip(("width", "value_width"), widths, strict=True)),
        **dict.fromkeys(("packed_queries", "packed_keys"), packed),
        **{name: draw.chance(0.25) for name in ("softcap", "sinks", "lse")},
        "dtype": draw.choice([bf16, f16]),
        "causal": draw.chance(0.5),
        "mask": draw.choice(["boolean", "additive"]) if not packed and draw.chance(0.35) else None,
    }
    candidate = round(draw.random(), 2) if draw.chance(0.5) else None

    def case() -> Case:
        kv_heads, queries = draw.choice([1, 2, 5]), draw.randint(2, largest // 2)
        problem = AttentionGradient(
            batch=draw.choice([1, 2, 7] if packed else [1, 2, 3]),
            heads=kv_heads * draw.choice([1, 1, 2, 4, 7]),
            kv_heads=kv_heads,
            queries=queries,
            keys=queries if draw.chance(0.5) else draw.size(largest // 2),
            left=draw.size(largest // 4) - 1 if has_left else None,
            right=draw.size(largest // 4) - 1 if has_right else None,
            **options,
        )
        return Case(problem, draw.getrandbits(31), candidate)

    return [case() for _ in range(BATCH)]


@dataclass(frozen=True)
class Checker:
    device: str

    def check_batch(self, cases: list[Case]) -> list[str]:
        configs: dict[str, Config] = {}  # by operator
        return [f"{case}: {fault}" for case in cases if (fault := self.check(case, configs))]

    def check(self, case: Case, configs: dict[str, Config]) -> str | None:
        import torch

        problem, generator = case.problem, np.random.default_rng(case.seed)
        (operands,) = rotating_operands(problem, self.device, cover_bytes=0, seed=case.seed)
        for name, total in ("cu_seqlens_q", problem.queries), ("cu_seqlens_k", problem.keys):
            if name in operands:  # some sequences are empty, and some tokens are in none
                drawn = generator.integers(-total // 4, total * 5 // 4 + 1, problem.batch + 1)
                operands[name].copy_(torch.from_numpy(np.sort(drawn.clip(0, total))))
        forward = {name: operands[name] for name in problem.forward.operands()}
        fault = self.fault(case, problem.forward, forward, configs)
        return fault or self.fault(case, problem, operands, configs)

    def fault(
        self, case: Case, problem: Problem, operands: Operands, configs: dict[str, Config]
    ) -> str | None:
        gpu = H100 if self.device == "cpu" else dispatch.gpu_at(0)
        run, is_first = public_call(problem, operands), problem.op not in configs
        if is_first and case.candidate is None:
            configs[problem.op] = dispatch.choose(problem, gpu).config
        else:
            ranked = families.candidates(problem, gpu)
            drawn = ranked[int((case.candidate or 0) * (len(ranked) - 1))]
            config = configs.setdefault(problem.op, drawn)
            with contextlib.suppress(Error):  # it may spill, or not serve these sizes
                calls.precompile(problem, config, gpu)
                run = partial(calls.run, problem, config, operands, gpu)
        try:
            return reference(problem, operands).check(run, operands).fault
        except Error as error:
            return f"{problem.op} refused: {error}"


if __name__ == "__main__":
    # Under its own name, so that the processes that check can import the cases.
    from benchmarks.correctness import random_attention

    random_problems.main(__doc__, 504, random_attention.draw_batch, random_attention.Checker)
