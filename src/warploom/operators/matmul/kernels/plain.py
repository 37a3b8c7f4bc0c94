"""The family that serves every GEMM and convolution: any types, strides, scales and geometry."""

from collections.abc import Mapping
from dataclasses import replace

from warploom.errors import Error
from warploom.library import Config, Gpu, Problem
from warploom.library.plan import Plan, Strided
from warploom.library.settings import as_config, read_settings
from warploom.operators.conv.problem import Conv2d
from warploom.operators.dot.problem import Dot
from warploom.operators.matmul.kernels.fma_tiles import Tiling, tiled_plan, tiled_us
from warploom.operators.matmul.kernels.tiles import split_counts
from warploom.operators.matmul.problem import Matmul

_TILINGS = (
    Tiling(64, 64, 16),
    Tiling(128, 16, 16),  # few columns, as a grouped convolution has
    Tiling(16, 16, 32, slices=8),
)


def candidates(problem: Problem, gpu: Gpu, split_k: int) -> list[Config]:
    if isinstance(problem, Dot):
        return []
    return [
        as_config("plain", replace(tiling, split_k=count))
        for tiling in _TILINGS
        for count in ([split_k] if split_k else split_counts(problem, tiling, gpu, (2,)))
    ]


def estimate(problem: Problem, config: Config, gpu: Gpu) -> float:
    return tiled_us(_served(problem), read_settings(Tiling, config), gpu, asynchronous=False)


def plan(problem: Problem, config: Config, operands: Mapping[str, Strided], gpu: Gpu) -> Plan:
    tiling = read_settings(Tiling, config)
    return tiled_plan(_served(problem), tiling, operands, gpu, asynchronous=False)


def _served(problem: Problem) -> Matmul | Conv2d:
    if isinstance(problem, Dot):
        raise Error("the plain family serves GEMMs and convolutions, not dot products.")
    return problem
