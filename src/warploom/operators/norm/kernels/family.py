"""The one family of the row operators: its tilings, their estimates and their launches."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from warploom.errors import Error, TargetError
from warploom.ir.dtypes import f32
from warploom.library import Config, Gpu, Plan, Scalar, Step, Strided, roofline
from warploom.library.launching import Argument, Sized, has_dependent_launch, step
from warploom.library.plan import vector_length
from warploom.library.settings import as_config, read_settings
from warploom.operators.norm.kernels import backward, forward
from warploom.operators.norm.kernels.tiling import RowTiling
from warploom.operators.norm.problem import RmsNorm, Rows, Softmax
from warploom.tile.vectors import VECTOR_BYTES

_CANDIDATES = 6
_ROW_THREADS = tuple(1 << doublings for doublings in range(11))
_CLUSTERS = (1, 2, 4, 8, 16)
_REGISTERS, _MOST_HELD, _L1_BYTES = 65536, 80, 128 << 10
_KERNELS = {  # by whether the problem is a softmax, and whether it is a gradient
    (True, False): forward.SoftmaxForward,
    (True, True): backward.SoftmaxGradient,
    (False, False): forward.NormForward,
    (False, True): backward.NormGradient,
}


def candidates(problem: Rows, gpu: Gpu, split_k: int) -> list[Config]:
    large = problem.bytes_moved > gpu.l2_bytes // 2 and not _loops(problem)
    has_weights = problem.vectors() and not problem.backward
    found = []
    for shape in _shapes(problem):
        for early in (True, False) if has_weights else (False,):
            tiling = replace(shape, early_weights=early, lookahead_mib=5 * large)
            resident = _resident_blocks(problem, tiling, gpu)
            found.append(replace(tiling, blocks_per_sm=max(resident, 1)))

    def rank(tiling: RowTiling) -> tuple[bool, float]:
        refused = tiling.cluster > 1 and gpu.capability < (9, 0)
        return refused or not _resident_blocks(problem, tiling, gpu), _time_us(problem, tiling, gpu)

    best = sorted(found, key=rank)[:_CANDIDATES]
    roomy = [replace(tiling, blocks_per_sm=1) for tiling in best[:1]]  # in case the others spill
    return [as_config("rows", tiling) for tiling in dict.fromkeys(best + roomy)]


def _shapes(problem: Rows) -> list[RowTiling]:
    """Those that give each thread whole vectors, and leave under half of a tile empty."""
    vector, found = VECTOR_BYTES // problem.dtype.size_bytes, []
    for cluster, row_threads in itertools.product(_CLUSTERS, _ROW_THREADS):
        vectors = max(1, -(-problem.width // (cluster * row_threads * vector)))
        tile_n = vectors * row_threads * vector
        too_wide = tile_n * cluster >= 2 * max(problem.width, vector)
        too_narrow = (cluster > 1 and tile_n < 2048) or (row_threads < 32 and vectors > 1)
        if too_wide or too_narrow or vectors * vector > _MOST_HELD:
            continue
        threads = max(row_threads, 64 if _loops(problem) and row_threads == 32 else 128)
        for repeats in (1, 2) if vectors == 1 and cluster == 1 else (1,):
            found.append(RowTiling(threads // row_threads * repeats, tile_n, threads, cluster))
    return found


def estimate(problem: Rows, config: Config, gpu: Gpu) -> float:
    return _time_us(problem, _tiling(problem, config, gpu), gpu)


def _time_us(problem: Rows, t: RowTiling, gpu: Gpu) -> float:
    """The slower of the memory and of the waves of blocks. The rates were fitted on an H200."""
    blocks, reductions = -(-problem.rows // t.tile_m) * t.cluster, problem.reductions_of_a_row
    waves, hops = max(1.0, blocks / (gpu.sms * t.blocks_per_sm)), math.log2(t.cluster)
    held = t.held * (1 + ("dy" in problem.matrices()))
    sharing = min(t.blocks_per_sm, -(-blocks // gpu.sms)) * t.tile_m * t.tile_n
    life = 0.6 + reductions * (0.26 + 0.14 * hops) + 0.0114 * held
    life += 1.34e-5 * sharing * (1 + reductions) + 0.0006 * max(t.threads - 256, 0)
    # While a block reduces, only its neighbors on the SM load.
    idle = (0.083 + 0.072 * hops) * reductions / t.blocks_per_sm
    if problem.vectors() and not problem.backward and not t.early_weights:
        life += 0.1
        idle += (
            0.15 * len(problem.vectors()) * (problem.width * problem.dtype.size_bytes > _L1_BYTES)
        )
    memory_us = roofline.memory_us(problem.bytes_moved, gpu, efficiency=1) * (1 + idle)
    return roofline.slowest(memory_us, waves * life, sharpness=4)


def _loops(problem: Rows) -> bool:
    return isinstance(problem, RmsNorm) and problem.backward


def _column_sums(problem: Rows) -> int:
    return sum(name in problem.outputs for name in problem.vectors())


def _registers(problem: Rows, tiling: RowTiling) -> int:
    """About how many a thread needs, so as not to spill."""
    words = problem.dtype.size_bytes / 4
    if _loops(problem):
        sums = _column_sums(problem) * (tiling.held <= backward.MOST_HELD)
        return int(36 + 4 * _column_sums(problem) + tiling.held * (2.2 + words + sums))
    if problem.width * problem.dtype.size_bytes % VECTOR_BYTES:  # each element has an address
        return int(32 + 2 * tiling.held + len(problem.vectors()) * (4 + 0.35 * tiling.held))
    others = words * (len(problem.matrices()) > 2) * 1.5
    weights = len(problem.vectors()) * (words if tiling.early_weights else 0.12)
    return int(22 + 4 * problem.reductions_of_a_row + tiling.held * (1 + others + weights))


def _resident_blocks(problem: Rows, tiling: RowTiling, gpu: Gpu) -> int:
    """Each of an SM's four quarters has its own registers, which it deals to warps in eights."""
    warps = 4 * min(16, _REGISTERS // 128 // (-(-_registers(problem, tiling) // 8) * 8))
    shared_bytes = 2048 + 4 * tiling.tile_m * tiling.tile_n * _column_sums(problem)
    return min(warps * 32 // tiling.threads, gpu.shared_bytes // shared_bytes, 32)


def plan(problem: Rows, config: Config, operands: Mapping[str, Strided], gpu: Gpu) -> Plan:
    kind = _KERNELS[isinstance(problem, Softmax), problem.backward]
    kernel, arguments = kernel_and_arguments(kind, problem, config, operands, gpu)
    arguments |= {name: Scalar(name) for name in problem.numbers()}
    if isinstance(kernel, backward.NormGradient):
        return _gradient_plan(problem, _tiling(problem, config, gpu), kernel, arguments, gpu)
    return Plan((launch(kernel, **arguments),))


def kernel_and_arguments(
    kind: Any, problem: Rows, config: Config, operands: Mapping[str, Strided], gpu: Gpu
) -> tuple[Any, dict[str, Argument]]:
    """A `RowKernel` of that kind for these operands, and the operands as it takes them."""
    tiling, name = _tiling(problem, config, gpu), problem.op + "_backward" * problem.backward
    ragged = tiling.tile_n * tiling.cluster != problem.width
    vector = min(vector_length(operands[name], -1, problem.width) for name in problem.matrices())
    usual, wide = problem.operands(), {*problem.matrices(), *problem.vectors()}
    if any(_form(x) != _form(usual[each]) for each, x in operands.items() if each in wide):
        tiling = replace(tiling, blocks_per_sm=1)  # they need more registers than were counted
    arguments: dict[str, Argument] = dict(operands)
    for each in operands.keys() & wide:
        arguments[each] = _argument(operands[each], problem.width, ragged)
    return kind(name, tiling, vector, ragged, has_dependent_launch(gpu)), arguments


def launch(kernel: Any, **arguments: Argument) -> Step:
    """A block that has all of an SM's registers has no better tiling to fall back on."""
    found = step(kernel, **arguments)
    return replace(found, recipe=replace(found.recipe, may_spill=kernel.tiling.blocks_per_sm == 1))


def _gradient_plan(
    problem: Rows,
    tiling: RowTiling,
    kernel: backward.NormGradient,
    arguments: dict[str, Argument],
    gpu: Gpu,
) -> Plan:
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
    steps = [launch(kernel, clusters=clusters, **arguments, **parts)]
    if totals:
        height = next((rows for rows in (8, 64) if rows >= clusters), 512)
        adder = backward.ColumnSums(height, kernel.dependent)
        steps.append(step(adder, parts=(*parts.values(),), totals=(*totals.values(),)))
    return Plan(tuple(steps), dict.fromkeys(parts, clusters * problem.width * f32.size_bytes))


def _form(array: Strided) -> tuple[int, int]:
    return array.dtype.size_bytes, vector_length(array, -1, array.shape[-1])


def _argument(array: Strided, width: int, ragged: bool) -> Sized:
    array = array.with_axis(0, 1) if len(array.shape) == 2 else array
    sizes = ("batches", "rows", "width" if ragged else width)[-len(array.shape) :]
    contiguous = len(sizes) - 1 if array.strides[-1] == 1 else None
    aligned = vector_length(array, -1, width) * array.dtype.size_bytes == VECTOR_BYTES
    return Sized(array, sizes, contiguous, aligned=aligned)


def _tiling(problem: Rows, config: Config, gpu: Gpu) -> RowTiling:
    allowed = {
        "tile_m": range(1, 1025),
        "tile_n": range(1, 65537),
        "blocks_per_sm": range(1, 33),
        "lookahead_mib": range(65),
    }
    tiling = read_settings(
        RowTiling, config, threads=range(32, 1025, 32), cluster=_CLUSTERS, **allowed
    )
    if tiling.cluster > 1 and gpu.capability < (9, 0):
        raise TargetError(f"clusters need sm_90, and the {gpu.name} is {gpu.target}.")
    if tiling.tile_n * tiling.cluster < problem.width:
        raise Error(f"a cluster holds {tiling.tile_n * tiling.cluster} of {problem.width} columns.")
    if not _resident_blocks(problem, tiling, gpu) or tiling.held > _MOST_HELD:
        raise Error(f"{tiling.held} elements a thread do not fit in one SM.")
    row_threads = tiling.threads // math.gcd(tiling.threads, tiling.tile_m)
    if tiling.tile_n % (row_threads * VECTOR_BYTES // problem.dtype.size_bytes):
        raise Error("the tile does not give each thread whole vectors.")
    return tiling
