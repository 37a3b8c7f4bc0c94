"""The one family of the row operators: its tilings, their estimates and their launches."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from warploom.errors import Error, TargetError
from warploom.ir.dtypes import f32
from warploom.library import Config, Gpu, Plan, Scalar, Step, Strided, roofline
from warploom.library.launching import Argument, Sized, has_dependent_launch, step
from warploom.library.plan import vector_length
from warploom.library.settings import as_config, read_settings
from warploom.operators.norm.kernels import backward, forward
from warploom.operators.norm.kernels.tiling import RowKernel, Tiling
from warploom.operators.norm.problem import RmsNorm, Rows, Softmax
from warploom.tile.vectors import VECTOR_BYTES

_THREADS = (32, 64, 128, 256, 512, 1024)
_CLUSTERS = (1, 2, 4, 8, 16)
_REGISTERS, _MOST_HELD = 65536, 80
_KERNELS = {  # by whether the problem is a softmax, and whether it is a gradient
    (True, False): forward.Softmax,
    (True, True): backward.SoftmaxGradient,
    (False, False): forward.Norm,
    (False, True): backward.NormGradient,
}


def candidates(problem: Rows, gpu: Gpu, split_k: int) -> list[Config]:
    large = problem.bytes_moved > gpu.l2_bytes // 2 and not _loops(problem)
    has_weights = problem.vectors() and not problem.backward
    found = []
    for shape, early, ahead in itertools.product(
        _shapes(problem), (False, True) if has_weights else (False,), (0, 5) if large else (0,)
    ):
        tiling = replace(shape, early_weights=early, lookahead_mib=ahead)
        resident = max(1, _resident_blocks(problem, tiling, gpu))
        found.append(as_config("rows", replace(tiling, blocks_per_sm=resident)))
    return found


def _shapes(problem: Rows) -> list[Tiling]:
    """Those that give each thread whole vectors, and leave under half of a tile empty."""
    vector, found = VECTOR_BYTES // problem.dtype.size_bytes, []
    for cluster, row_threads in itertools.product(_CLUSTERS, (1, 2, 4, 8, 16, *_THREADS)):
        vectors = max(1, -(-problem.width // (cluster * row_threads * vector)))
        tile_n = vectors * row_threads * vector
        too_wide = tile_n * cluster >= 2 * max(problem.width, vector)
        too_narrow = (cluster > 1 and tile_n < 2048) or (row_threads < 32 and vectors > 1)
        if too_wide or too_narrow or vectors * vector > _MOST_HELD:
            continue
        for threads, repeats in itertools.product((64, 128, 256), (1, 2, 4)):
            threads = max(threads, row_threads)
            if repeats * vectors * vector <= (_MOST_HELD if cluster > 1 else 32) or repeats == 1:
                found.append(Tiling(threads // row_threads * repeats, tile_n, threads, cluster))
    return list(dict.fromkeys(found))


def estimate(problem: Rows, config: Config, gpu: Gpu) -> float:
    return time_us(demands(problem, config, gpu))


class Demands(NamedTuple):
    memory_us: float
    weights_us: float  # the same, for weights that are too long to stay in L1
    waves: float
    held: float
    reductions: float
    warps: float  # doublings of those that share a row
    blocks: float  # the same, for the blocks of a cluster
    ahead: float
    late_weights: float
    crowd: float  # thousands of elements that share an SM


def demands(problem: Rows, config: Config, gpu: Gpu) -> Demands:
    t = _tiling(problem, config, gpu)
    blocks = -(-problem.rows // t.tile_m) * t.cluster
    weights = 0 if problem.backward else len(problem.vectors())
    weight_bytes = weights * problem.width * problem.dtype.size_bytes
    missed = min(1.0, weight_bytes / (256 << 10))
    return Demands(
        memory_us=roofline.memory_us(problem.bytes_moved, gpu, efficiency=1),
        weights_us=roofline.memory_us(missed * weight_bytes * blocks / t.cluster, gpu, 1),
        waves=max(1.0, blocks / (gpu.sms * t.blocks_per_sm)),
        held=t.held * (1 + ("dy" in problem.matrices())),
        reductions=problem.reductions_of_a_row,
        warps=math.log2(max(1.0, t.threads / t.tile_m / 32)),
        blocks=math.log2(t.cluster),
        ahead=t.lookahead_mib > 0 or _loops(problem),
        late_weights=weights > 0 and not t.early_weights,
        crowd=min(t.blocks_per_sm, -(-blocks // gpu.sms)) * t.tile_m * t.tile_n / 1000,
    )


def time_us(d: Demands, rates: Any = (0.8, 0.3, 0.1, 0.03, 0.08, 0.004, 0.1, 0.01, 0.5)) -> float:
    load, saved, reduction, warps, blocks, held, late, crowd, weights = rates
    waits = d.reductions * (reduction + warps * d.warps + blocks * d.blocks)
    life = load - saved * d.ahead + waits + held * d.held + late * d.late_weights + crowd * d.crowd
    return roofline.slowest(d.memory_us, weights * (d.memory_us + d.weights_us), d.waves * life)


def _loops(problem: Rows) -> bool:
    return isinstance(problem, RmsNorm) and problem.backward


def _column_sums(problem: Rows) -> int:
    return sum(name in problem.outputs for name in problem.vectors())


def _registers(problem: Rows, tiling: Tiling) -> int:
    """About how many a thread needs, so as not to spill."""
    words = problem.dtype.size_bytes / 4
    if _loops(problem):
        sums = _column_sums(problem) * (tiling.held <= backward.MOST_HELD)
        return int(36 + tiling.held * (2.2 + words + sums))
    if problem.width * problem.dtype.size_bytes % VECTOR_BYTES:  # each element has an address
        return 32 + 2 * tiling.held
    others = words * (len(problem.matrices()) > 2) * 1.5
    weights = len(problem.vectors()) * (words if tiling.early_weights else 0.12)
    return int(22 + 4 * problem.reductions_of_a_row + tiling.held * (1 + others + weights))


def _resident_blocks(problem: Rows, tiling: Tiling, gpu: Gpu) -> int:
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


def launch(kernel: RowKernel, **arguments: Argument) -> Step:
    """A block that has all of an SM's registers has no better tiling to fall back on."""
    found = step(kernel, **arguments)
    return replace(found, recipe=replace(found.recipe, may_spill=kernel.tiling.blocks_per_sm == 1))


def _gradient_plan(
    problem: Rows,
    tiling: Tiling,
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


def _tiling(problem: Rows, config: Config, gpu: Gpu) -> Tiling:
    allowed = {
        "tile_m": range(1, 1025),
        "tile_n": range(1, 65537),
        "blocks_per_sm": range(1, 33),
        "lookahead_mib": range(65),
    }
    tiling = read_settings(
        Tiling, config, threads=range(32, 1025, 32), cluster=_CLUSTERS, **allowed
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
