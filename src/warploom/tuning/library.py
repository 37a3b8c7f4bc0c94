"""All that the tuner needs of the families and the card, as one object that children copy."""

import dataclasses
import functools
import hashlib
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from warploom import dispatch, ops, runtime
from warploom.errors import Error
from warploom.library import Config, Gpu, Problem, families
from warploom.operators.conv.problem import Conv2d
from warploom.operators.matmul.problem import Matmul
from warploom.tuning import arena
from warploom.tuning.arena import Arena
from warploom.tuning.operands import host_operands
from warploom.tuning.reference import reference
from warploom.tuning.results import Limits, Method
from warploom.tuning.turns import card_turn

# The packages whose code decides a kernel's speed.
_STAMPED = ("ir", "lang", "isa", "tile", "schedule", "lower", "codegen", "library", "operators")


class Library:
    def candidates(self, problem: Problem, gpu: Gpu, split_k: int = 0) -> list[Config]:
        return families.candidates(problem, gpu, split_k)

    def twins(self, problem: Problem, config: Config, gpu: Gpu) -> list[Config]:
        return families.twins(problem, config, gpu)

    def estimate(self, problem: Problem, config: Config, gpu: Gpu) -> float:
        return families.estimate(problem, config, gpu)

    def kernel_keys(self, problem: Problem, config: Config, gpu: Gpu) -> Hashable:
        """Equal for any two pairs of a problem and a configuration that run the same kernels."""
        plan = families.plan(problem, config, families.packed_operands(problem), gpu)
        return gpu.target, frozenset(step.recipe.key for step in plan.steps)

    def compile(
        self, problem: Problem, config: Config, gpu: Gpu, constant_weights: bool = False
    ) -> None:
        ops.precompile(problem, config, gpu, constant_weights)

    def reduced(self, problem: Problem, config: Config, gpu: Gpu) -> Problem:
        """The smallest problem of the same kind that the configuration accepts."""
        for smaller in _reductions(problem):
            try:
                self.estimate(smaller, config, gpu)
            except Error:
                continue
            return smaller
        return problem

    def simulate(self, problem: Problem, config: Config, gpu: Gpu) -> None:
        """Raises unless the configuration's kernels give the right answer in the simulator."""
        operands = host_operands(problem)
        run = functools.partial(ops.run, problem, config, operands, gpu)
        if fault := reference(problem, operands).check(run, operands["d"]).fault:
            raise Error(f"wrong answer: {fault}")

    def version(self) -> str:
        return _source_digest()

    def gpu(self, device: int) -> Gpu | None:
        """That card of this machine, or None if the machine has none."""
        return dispatch.gpu_at(device) if runtime.device_count() else None

    def turn(self, device: int) -> AbstractContextManager[None]:
        return card_turn(device)

    def preload(self) -> None:
        arena.preload()

    def attach(self, device: int) -> None:
        arena.attach(device)

    def synchronize(self) -> None:
        arena.synchronize()

    def limits(self) -> Limits:
        return arena.measure_limits()

    def open(self, problem: Problem, gpu: Gpu, method: Method, estimate_us: float) -> Arena:
        return arena.ProblemArena(problem, gpu, method, estimate_us)


def _reductions(problem: Problem) -> Iterator[Problem]:
    """Smaller problems, smallest first. Sizes keep their remainders, and so their alignment."""

    def cut(size: int, most: int) -> int:
        return min(size, most + size % 16)

    for depth in (384, 1024, 4096, 16384, 65536):
        for width in (144, 528):
            if isinstance(problem, Conv2d):
                groups = min(problem.groups, 2)
                taps = problem.filter[0] * problem.filter[1]
                channels = max(64, depth // taps // 64 * 64)
                height, breadth = (
                    min(size, dilation * (extent - 1) + 1 + stride * width // 24)
                    for size, extent, stride, dilation in zip(
                        problem.size, problem.filter, problem.stride, problem.dilation, strict=True
                    )
                )
                yield dataclasses.replace(
                    problem,
                    batch=min(problem.batch, 2),
                    size=(height, breadth),
                    groups=groups,
                    in_channels=groups * cut(problem.in_channels // problem.groups, channels),
                    out_channels=groups * cut(problem.out_channels // problem.groups, width),
                )
                continue
            smaller = dataclasses.replace(problem, m=cut(problem.m, width), k=cut(problem.k, depth))
            if isinstance(smaller, Matmul):
                columns = cut(smaller.out_columns, width) * (smaller.n // smaller.out_columns)
                smaller = dataclasses.replace(smaller, n=columns, batch=min(smaller.batch, 2))
            yield smaller


@functools.cache
def _source_digest() -> str:
    root, digest = Path(__file__).parents[1], hashlib.sha256()
    for package in _STAMPED:
        for path in sorted((root / package).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
