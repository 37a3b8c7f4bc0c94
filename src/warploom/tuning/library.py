"""All that the tuner needs of the families and the card, as one object that children copy."""

import contextlib
import functools
import hashlib
from collections.abc import Hashable
from contextlib import AbstractContextManager
from pathlib import Path

from warploom import calls, dispatch, runtime
from warploom.errors import Error
from warploom.library import Config, Gpu, Problem, families
from warploom.library.reference import reference
from warploom.tuning import runner
from warploom.tuning.operands import host_operands
from warploom.tuning.results import Limits, Method
from warploom.tuning.runner import Runner
from warploom.tuning.turns import card_turn

# The packages whose code decides a kernel's speed.
_STAMPED = ("ir", "lang", "isa", "tile", "schedule", "lower", "codegen", "library", "operators")


class Library:
    def candidates(self, problem: Problem, gpu: Gpu, split_k: int = 0) -> list[Config]:
        return families.candidates(problem, gpu, split_k)

    def variants(self, problem: Problem, config: Config, gpu: Gpu) -> list[Config]:
        return families.variants(problem, config, gpu)

    def estimate(self, problem: Problem, config: Config, gpu: Gpu) -> float:
        return families.estimate(problem, config, gpu)

    def kernel_keys(self, problem: Problem, config: Config, gpu: Gpu) -> Hashable:
        """Equal for any two pairs of a problem and a configuration that run the same kernels."""
        plan = families.plan(problem, config, problem.operands(), gpu)
        return gpu.target, frozenset(step.recipe.key for step in plan.steps)

    def compile(
        self, problem: Problem, config: Config, gpu: Gpu, constant_weights: bool = False
    ) -> None:
        calls.precompile(problem, config, gpu, constant_weights)

    def reduced(self, problem: Problem, config: Config, gpu: Gpu) -> Problem:
        """The smallest problem of the same kind that the configuration accepts."""
        for smaller in problem.reductions():
            with contextlib.suppress(Error):
                self.estimate(smaller, config, gpu)
                return smaller
        return problem

    def simulate(self, problem: Problem, config: Config, gpu: Gpu) -> None:
        """Raises unless the configuration's kernels give the right answer in the simulator."""
        operands = host_operands(problem)
        run = functools.partial(calls.run, problem, config, operands, gpu)
        if fault := reference(problem, operands).check(run, operands).fault:
            raise Error(f"wrong answer: {fault}")

    def version(self) -> str:
        return _source_digest()

    def gpu(self, device: int) -> Gpu | None:
        """That card of this machine, or None if the machine has none."""
        return dispatch.gpu_at(device) if runtime.device_count() else None

    def turn(self, device: int) -> AbstractContextManager[None]:
        return card_turn(device)

    def preload(self) -> None:
        runner.preload()

    def attach(self, device: int) -> None:
        runner.attach(device)

    def synchronize(self) -> None:
        runner.synchronize()

    def limits(self) -> Limits:
        return runner.measure_limits()

    def open(self, problem: Problem, gpu: Gpu, method: Method, estimate_us: float) -> Runner:
        return runner.ProblemRunner(problem, gpu, method, estimate_us)


@functools.cache
def _source_digest() -> str:
    root, digest = Path(__file__).parents[1], hashlib.sha256()
    for package in _STAMPED:
        for path in sorted((root / package).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
