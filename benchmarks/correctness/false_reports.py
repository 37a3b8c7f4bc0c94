"""Simulates the kernels that the tuner could choose: none may get a report or a wrong answer.

    python -m benchmarks.correctness.false_reports benchmarks/suite/*.csv [--most N] [--seed S]

Each distinct kernel among the problems' candidates runs once, with every check on, at a reduced
size. It needs no GPU. `--most` takes a random sample.
"""

import argparse
import random
from pathlib import Path

from benchmarks.verdicts import at_most, finish
from warploom import workloads
from warploom.errors import Error
from warploom.library import H100, Config, Problem, spell
from warploom.tuning.library import Library


def distinct(problems: list[Problem], library: Library) -> list[tuple[Problem, Config]]:
    return list(
        {
            library.kernel_keys(problem, config, H100): (problem, config)
            for problem in problems
            for config in library.candidates(problem, H100)
        }.values()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--most", type=int, help="kernels to simulate")
    parser.add_argument("--seed", type=int, default=0)
    options, library = parser.parse_args(), Library()

    problems = [entry.problem for file in options.files for entry in workloads.read(file).entries]
    every = distinct(problems, library)
    random.Random(options.seed).shuffle(every)
    chosen, faults = every[: options.most], 0
    for number, (problem, config) in enumerate(chosen, 1):
        smaller = library.reduced(problem, config, H100)
        try:
            library.simulate(smaller, config, H100)
        except Error as error:
            faults += 1
            print(f"{spell(smaller)}, {config}:\n{error}\n", flush=True)
        if number % 50 == 0:
            print(f"{number} of {len(chosen)}", flush=True)
    finish([at_most(f"faults in {len(chosen)} of {len(every)} kernels", faults, 0)])


if __name__ == "__main__":
    main()
