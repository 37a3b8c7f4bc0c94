"""500 random gradients of convolutions agree with a float64 reference.

    python -m benchmarks.correctness.conv_gradients [--count N] [--seed S] [--simulate]

Half of the cases run the configuration that a call would get, and half a random candidate. The
options are those of `random_problems`.
"""

import contextlib
import random

from benchmarks.correctness import random_experts, random_problems
from benchmarks.correctness.random_cases import BATCH
from benchmarks.correctness.random_experts import Case
from warploom.errors import Error
from warploom.ir.dtypes import bf16, f16, f32
from warploom.operators.conv.gradient.problem import ConvGradient, InputGradient, WeightGradient


def draw_batch(seed: int, number: int, largest: int) -> list[Case]:
    draw = random.Random(f"{seed} {number}")
    sizes = min(40, largest // 16), min(200, largest // 4)
    places = [round(draw.random(), 2) if n % 2 else None for n in range(BATCH)]
    return [Case(random_problem(draw, *sizes), draw.getrandbits(31), "", at) for at in places]


def random_problem(
    choices: random.Random, most_size: int = 40, most_channels: int = 200
) -> ConvGradient:
    def pair(*values: int) -> tuple[int, int]:
        first = choices.choice(values)
        return first, first if choices.random() < 0.7 else choices.choice(values)

    def channels() -> int:
        count = choices.randint(1, max(1, most_channels // groups))
        return groups * (
            count + -count % choices.choice([1, 8, 8]) if groups < 6 else count % 2 + 1
        )

    while True:
        kind = choices.choice([InputGradient, WeightGradient])
        groups, dtype = (
            choices.choice([1, 1, 1, 1, 2, 3, 8]),
            choices.choice([bf16, bf16, f16, f32]),
        )
        with contextlib.suppress(Error):
            return kind(
                choices.randint(1, 4), pair(*range(1, most_size + 1)), channels(), channels(),
                filter=pair(1, 2, 3, 3, 4, 7), stride=pair(1, 1, 2, 2, 3, 4),
                padding=pair(0, 1, 1, 2, 3), dilation=pair(1, 1, 1, 2, 3), groups=groups,
                dtype=dtype, out=dtype, channels_last=choices.random() < 0.75,
                bias=kind is InputGradient and choices.random() < 0.3,
            )  # fmt: skip


if __name__ == "__main__":
    random_problems.main(__doc__, 504, draw_batch, random_experts.Checker)
