"""Times every candidate for some problems, beside its estimate and the peers.

This is how the families' cost models are checked and fitted.

python -m benchmarks.calibration.candidates FILE [--groups G...] [--families F...] [--most N]
"""

import argparse
import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from warploom import calls, dispatch, workloads
from warploom.errors import Error
from warploom.library import Config, Gpu, Problem, families, spell
from warploom.tuning import timing
from warploom.tuning.compilers import usable_cores
from warploom.tuning.results import Method
from warploom.tuning.runner import ProblemRunner
from warploom.tuning.turns import card_turn


def compile_all(work: dict[Problem, list[Config]], gpu: Gpu) -> None:
    """Fills the disk cache. A failure shows again, with its message, when the kernel is timed."""
    distinct = {}
    for problem, configs in work.items():
        for config in configs:
            plan = families.plan(problem, config, problem.operands(), gpu)
            distinct[frozenset(step.recipe.key for step in plan.steps)] = problem, config
    with ProcessPoolExecutor(usable_cores(), multiprocessing.get_context("spawn")) as pool:
        for problem, config in distinct.values():
            pool.submit(calls.precompile, problem, config, gpu)


def report(problem: Problem, configs: list[Config], gpu: Gpu, rounds: int) -> None:
    estimate = functools.partial(families.estimate, problem, gpu=gpu)
    runner = ProblemRunner(problem, gpu, Method(), estimate(configs[0]))
    laps: dict[Config | str, timing.Lap] = {**runner.vendors()}
    print(f"\n{spell(problem)}")
    for config in configs:
        try:
            fault = runner.check(config, None)
        except Error as error:
            fault = str(error)
        if fault:
            print(f"  FAILED {config}: {fault}")
        else:
            laps[config] = runner.lap(config)
    timings = timing.interleave(laps, rounds)
    for name in sorted(timings, key=lambda name: timings[name].median_us):
        guess = f"{estimate(name):8.2f}" if isinstance(name, Config) else "    peer"
        print(f"  {timings[name].median_us:8.2f} {guess}  {name}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--groups", nargs="*", help="only the rows of these groups")
    parser.add_argument("--families", nargs="*", help="only the candidates of these families")
    parser.add_argument("--most", type=int, default=12, help="candidates, best estimate first")
    parser.add_argument("--rounds", type=int, default=3)
    options, gpu = parser.parse_args(), dispatch.gpu_at(0)

    work = {}
    for entry in (entry for file in options.files for entry in workloads.read(file).entries):
        configs = [
            config
            for config in families.candidates(entry.problem, gpu)
            if not options.families or config.family in options.families
        ]
        if configs and (not options.groups or entry.group in options.groups):
            work[entry.problem] = configs[: options.most]
    compile_all(work, gpu)
    print(f"{gpu.name}: measured and estimated microseconds")
    for problem, configs in work.items():
        with card_turn(0):
            report(problem, configs, gpu, options.rounds)


if __name__ == "__main__":
    main()
