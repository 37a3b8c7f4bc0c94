"""The one family of the row operators: its tilings, their estimates and their launches."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from warploom.errors import Error, TargetError
from warploom.ir.dtypes import f32
from warploom.library import Config, Gpu, Plan, Scalar, Strided, roofline
from warploom.library.launching import Argument, Sized, has_dependent_launch, step
from warploom.library.plan import vector_length
from warploom.library.settings import as_config, read_settings
from warploom.operators.norm.kernels import backward, forward
from warploom.operators.norm.kernels.tiling import Tiling
from warploom.operators.norm.problem import RmsNorm, Rows, Softmax
from warploom.tile.vectors import VECTOR_BYTES

_THREADS = (32, 64, 128, 256, 512, 1024)
_CLUSTERS = (1, 2, 4, 8, 16)
_REGISTERS = 65536
_KERNELS = {  # by whether the problem is a softmax, and whether it is a gradient
    (True, False): forward.Softmax,
    (True, True): backward.SoftmaxGradient,
    (False, False): forward.Norm,
    (False, True): backward.NormGradient,
}


def candidates(problem: Rows, gpu: Gpu, split_k: int) -> list[Config]:
    vector, found = 16 // problem.dtype.size_bytes, []
    for cluster, row_threads in itertools.product(_CLUSTERS, (1, 2, 4, 8, 16, *_THREADS)):
        vectors = -(-problem.width // (cluster * row_threads * vector))
        tile_n = max(vectors, 1) * row_threads * vector
        if tile_n * cluster >= 2 * max(problem.width, vector) or (cluster > 1 and tile_n < 1024):
            continue
        if vectors > 8 or (row_threads < 32 and vectors > 1):
            continue
        for threads, repeats in itertools.product((128, 256), (1, 2, 4)):
            threads = max(threads, row_threads)
            if repeats == 1 or (vectors * repeats <= 4 and cluster == 1):
                tiling = Tiling(threads // row_threads * repeats, tile_n, threads, cluster)
                found += _with_options(problem, tiling)
    return [as_config("rows", tiling) for tiling in dict.fromkeys(found)]


def _with_options(problem: Rows, tiling: Tiling) -> list[Tiling]:
    if not isinstance(problem, RmsNorm):
        return [tiling]
    if problem.backward:
        return [replace(tiling, blocks_per_sm=max(1, _resident_blocks(problem, tiling)))]
    return [replace(tiling, early_weights=early) for early in (False, True)]


def estimate(problem: Rows, config: Config, gpu: Gpu) -> float:
    tiling = _tiling(problem, config, gpu)
    unusual = 0.01 * tiling.cluster + 0.001 * abs(tiling.held - 24) + 0.00001 * tiling.threads
    return roofline.launch_us(roofline.memory_us(problem.bytes_moved, gpu)) * (1 + unusual)


def _column_sums(problem: Rows) -> int:
    return sum(name in problem.outputs for name in problem.vectors())


def _registers(problem: Rows, tiling: Tiling) -> int:
    """About how many a thread needs."""
    if "dy" not in problem.matrices():
        early = len(problem.vectors()) * problem.dtype.size_bytes / 4 * tiling.early_weights
        return int(24 + tiling.held * (1.15 + early))
    sums = _column_sums(problem) * (tiling.held <= backward.MOST_HELD)
    return int(40 + tiling.held * (2.7 + sums))


def _resident_blocks(problem: Rows, tiling: Tiling) -> int:
    by_registers = _REGISTERS // (_registers(problem, tiling) * tiling.threads)
    return min(by_registers, 2048 // tiling.threads)


def plan(problem: Rows, config: Config, operands: Mapping[str, Strided], gpu: Gpu) -> Plan:
    kind = _KERNELS[isinstance(problem, Softmax), problem.backward]
    kernel, arguments = kernel_and_arguments(kind, problem, config, operands, gpu)
    arguments |= {name: Scalar(name) for name in problem.numbers()}
    if isinstance(kernel, backward.NormGradient):
        return _gradient_plan(problem, kernel, arguments, gpu)
    return Plan((step(kernel, **arguments),))


def kernel_and_arguments(
    kind: Any, problem: Rows, config: Config, operands: Mapping[str, Strided], gpu: Gpu
) -> tuple[Any, dict[str, Argument]]:
    """A `RowKernel` of that kind for these operands, and the operands as it takes them."""
    tiling, name = _tiling(problem, config, gpu), problem.op + "_backward" * problem.backward
    ragged = tiling.tile_n * tiling.cluster != problem.width
    vector = min(vector_length(operands[name], -1, problem.width) for name in problem.matrices())
    arguments: dict[str, Argument] = dict(operands)
    for each in operands.keys() & {*problem.matrices(), *problem.vectors()}:
        arguments[each] = _argument(operands[each], problem.width, ragged)
    return kind(name, tiling, vector, ragged, has_dependent_launch(gpu)), arguments


def _gradient_plan(
    problem: Rows, kernel: backward.NormGradient, arguments: dict[str, Argument], gpu: Gpu
) -> Plan:
    tiling = kernel.tiling
    totals = {
        f"{name}_sums": arguments.pop(f"d{name}")
        for name in ("weight", "bias")
        if f"d{name}" in arguments
    }
    tiles = -(-problem.rows // tiling.tile_m)
    resident = max(gpu.sms * tiling.blocks_per_sm // tiling.cluster, 1)
    clusters = max(min(tiles, resident) if totals else tiles, 1)
    parts = {
        name: Sized(
            Strided.packed(name, f32, clusters, problem.width),
            ("parts", "width"),
            1,
            aligned=problem.width % 4 == 0,
        )
        for name in totals
    }
    steps = [step(kernel, clusters=clusters, **arguments, **parts)]
    if totals:
        adder = backward.ColumnSums(kernel.dependent)
        steps.append(step(adder, parts=(*parts.values(),), totals=(*totals.values(),)))
    return Plan(tuple(steps), dict.fromkeys(parts, clusters * problem.width * f32.size_bytes))


def _argument(array: Strided, width: int, ragged: bool) -> Sized:
    array = array.with_axis(0, 1) if len(array.shape) == 2 else array
    sizes = ("batches", "rows", "width" if ragged else width)[-len(array.shape) :]
    contiguous = len(sizes) - 1 if array.strides[-1] == 1 else None
    aligned = vector_length(array, -1, width) * array.dtype.size_bytes == VECTOR_BYTES
    return Sized(array, sizes, contiguous, aligned=aligned)


def _tiling(problem: Rows, config: Config, gpu: Gpu) -> Tiling:
    allowed = {"tile_m": range(1, 1025), "tile_n": range(1, 65537), "blocks_per_sm": range(1, 33)}
    tiling = read_settings(
        Tiling, config, threads=range(32, 1025, 32), cluster=_CLUSTERS, **allowed
    )
    if tiling.cluster > 1 and gpu.capability < (9, 0):
        raise TargetError(f"clusters need sm_90, and the {gpu.name} is {gpu.target}.")
    if tiling.tile_n * tiling.cluster < problem.width:
        raise Error(f"a cluster holds {tiling.tile_n * tiling.cluster} of {problem.width} columns.")
    if _registers(problem, tiling) > min(255, _REGISTERS // tiling.threads):
        raise Error(f"{tiling.held} elements a thread do not fit in its registers.")
    if 4 * tiling.tile_m * tiling.tile_n * _column_sums(problem) > gpu.shared_bytes - 4096:
        raise Error("the column sums do not fit in shared memory.")
    return tiling
