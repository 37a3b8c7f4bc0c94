"""Float32 GEMM on the FMA units, for products too small or too thin to repay bf16 pieces."""

from collections.abc import Mapping
from dataclasses import replace

from warploom.errors import Error
from warploom.ir.dtypes import f32
from warploom.library import Config, Gpu, Problem
from warploom.library.plan import Plan, Step, Strided
from warploom.library.settings import as_config, read_settings
from warploom.operators.matmul.kernels.fma_tiles import Tiling, tiled_plan, tiled_us
from warploom.operators.matmul.kernels.tiles import split_counts
from warploom.operators.matmul.problem import Matmul

_LARGE = Tiling(128, 128, 16, 8, 8, stages=3)
_TILINGS = (
    _LARGE,
    Tiling(128, 64, 32, 8, 8, slices=2, stages=3),
    Tiling(64, 64, 32, 8, 4, slices=2, stages=3),
    Tiling(32, 64, 64, 8, 4, slices=4, stages=4),
    Tiling(32, 32, 64, 4, 4, slices=4, stages=4),
    Tiling(16, 128, 32, 8, 4, slices=4, stages=4),
    Tiling(16, 64, 64, 8, 4, slices=8, stages=4),
    Tiling(16, 32, 128, 8, 4, slices=16, stages=5),
    Tiling(16, 32, 128, 4, 4, slices=16, stages=5),
    Tiling(16, 16, 128, 4, 4, slices=16, stages=3),
    Tiling(8, 32, 128, 4, 4, slices=16, stages=5),
    Tiling(8, 16, 128, 4, 4, slices=16, stages=3),
    Tiling(32, 8, 128, 4, 4, slices=16, stages=5),
)


def candidates(problem: Problem, gpu: Gpu, split_k: int) -> list[Config]:
    if not isinstance(problem, Matmul) or problem.a != f32:
        return []
    return [
        as_config("fma", replace(tiling, split_k=count))
        for tiling in _TILINGS
        for count in ([split_k] if split_k else split_counts(problem, tiling, gpu, (1, 2)))
    ]


def estimate(problem: Problem, config: Config, gpu: Gpu) -> float:
    return tiled_us(_served(problem), read_settings(Tiling, config), gpu, asynchronous=True)


def plan(problem: Problem, config: Config, operands: Mapping[str, Strided], gpu: Gpu) -> Plan:
    tiling = read_settings(Tiling, config)
    return tiled_plan(_served(problem), tiling, operands, gpu, asynchronous=True)


def guarded(problem: Matmul, operands: Mapping[str, Strided], flags: Strided, gpu: Gpu) -> Step:
    """A launch that ends at once unless one of the i32 `flags` is set, and else computes it all."""
    plan = tiled_plan(_served(problem), _LARGE, operands, gpu, asynchronous=True, guard=flags)
    return plan.steps[0]


def _served(problem: Problem) -> Matmul:
    if not isinstance(problem, Matmul) or problem.a != f32:
        raise Error("the fma family serves only float32 GEMMs.")
    return problem
