"""Random convolution gradients on a GPU, through the public calls, against the float64 reference.

python -m benchmarks.correctness.conv_gradients [--cases 500] [--seed 0]
"""

import argparse
import contextlib
import random
import sys

from warploom.errors import Error
from warploom.ir.dtypes import bf16, f16, f32
from warploom.library import spell
from warploom.library.reference import reference
from warploom.operators.conv.gradient.problem import ConvGradient, InputGradient, WeightGradient
from warploom.tuning.calls import public_call
from warploom.tuning.operands import rotating_operands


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


def fault_of(problem: ConvGradient) -> str | None:
    (operands,) = rotating_operands(problem, cover_bytes=0)
    try:
        return reference(problem, operands).check(public_call(problem, operands), operands).fault
    except Error as error:
        return f"refused: {error}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    options, wrong = parser.parse_args(), 0
    for seed in range(options.seed, options.seed + options.cases):
        problem = random_problem(random.Random(seed))
        if fault := fault_of(problem):
            wrong += 1
            print(f"seed {seed}, {spell(problem)}: {fault}", flush=True)
    print(f"{options.cases - wrong} of {options.cases} are right")
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
