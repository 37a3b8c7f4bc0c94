"""How long a launch takes: the slowest of the tensor cores, the loads and memory, plus its ends."""

import math
from dataclasses import dataclass

from warploom.kernels.repack import repack_us
from warploom.kernels.wgmma.forms import Form
from warploom.kernels.wgmma.launches import Launch
from warploom.kernels.wgmma.spec import ROWS, Spec
from warploom.problems import Conv2d, Gpu, Matmul


@dataclass(frozen=True, slots=True)
class Rates:
    """Times are microseconds."""

    launch: float = 2.1
    cluster_start: float = 0.0206
    cycles_per_us: float = 1690.0
    step: float = 0.101  # the least that a consumer spends on one
    lone_consumer: float = 0.00654
    promotion: float = 0.266
    load_latency: float = 0.152
    sm_bytes_per_us: float = 1.92e5
    l2_bytes_per_us: float = 1.1e7
    line: float = 0.00115  # each line of a box costs TMA this, however short
    im2col_line: float = 0.0012
    ragged_lines: float = 1.05
    flop_energy: float = 0.599
    shared_energy: float = 0.172
    l2_energy: float = 0.0201
    tile: float = 0.0595
    chunk: float = 0.0365
    output_kb: float = 0.0107
    instruction: float = 0.00529
    staged_kb: float = 0.0287
    direct_kb: float = 0.163
    hidden: float = 0.105
    exchange: float = 0.062
    exchange_kb: float = 0.0459
    stream: float = 2.42
    stream_kb: float = 0.0694
    finish: float = 2.38
    memory: float = 1.12
    reread: float = 0.726
    overlap: float = 0.136  # what is saved when the next kernel's blocks fit beside ours
    sharpness: float = 4.39


RATES = Rates()


def time_us(
    problem: Matmul | Conv2d, form: Form, launch: Launch, gpu: Gpu, rates: Rates = RATES
) -> float:
    spec, t, r = launch.spec, launch.spec.tiling, rates

    def slowest(*times: float) -> float:
        return sum(time**r.sharpness for time in times) ** (1 / r.sharpness)

    steps = -(-launch.steps // launch.settings.split_k)
    per_sm = launch.settings.per_sm
    if t.cluster_k > 1:
        per_sm = spec.blocks_per_sm
    slots = launch.resident // launch.settings.per_sm  # clusters with an SM for each block
    rounds = launch.tiles / slots if t.stream_k else math.ceil(launch.tiles / slots)
    together = per_sm if rounds > 1 else 1
    busy = min(launch.tiles, slots) * t.cluster if not t.stream_k else slots * t.cluster

    tensor, shared = _cycles(spec)
    multiply = max(tensor, shared) / r.cycles_per_us
    warpgroups = t.team * together
    multiply *= (
        1
        + r.lone_consumer * (warpgroups == 1)
        + r.promotion * (spec.sums != "running") / warpgroups
    )
    fetched = sum(
        size / sharers for size, sharers in zip(spec.stage_bytes, spec.sharers, strict=True)
    )
    pressure = 1 + r.ragged_lines * _ragged_share(form)
    step = slowest(
        multiply,
        r.step / together,
        r.load_latency / (max(t.stages - 1, 0.7) * together),
        sum(spec.stage_bytes) / r.sm_bytes_per_us,
        _issue_us(spec, r) * pressure,
        fetched * pressure * busy / r.l2_bytes_per_us,
    )
    main, ending = steps * step, _epilogue_us(spec, r)
    overlapped = t.pingpong or together > 1
    each = max(main, (main + ending) / 2) + r.hidden * ending if overlapped else main + ending
    working = (rounds - 1) * each + main + ending
    if t.cluster_k > 1:
        working += math.ceil(rounds / together) * (
            r.exchange + r.exchange_kb * spec.inbox_bytes / 1024
        )
    if t.stream_k:
        helpers = max(1, slots / launch.tiles)
        working += r.stream + (1 + helpers) * r.stream_kb * t.tile_m * t.tile_n / 512

    # At the power cap, time is energy.
    all_steps = launch.tiles * t.cluster * launch.steps / launch.settings.split_k
    full_rate = gpu.flops_per_us / gpu.sms / 4096
    energy = (r.flop_energy * tensor + r.shared_energy * shared) / full_rate
    energy += r.l2_energy * fetched * gpu.sms / r.l2_bytes_per_us
    memory = r.memory * _memory_bytes(problem, launch, gpu, r) / gpu.bytes_per_us
    total = r.launch + r.cluster_start * (t.cluster > 1)
    total += slowest(slowest(working, memory), all_steps * energy / gpu.sms)
    if spec.blocks_per_sm > together:
        total -= r.overlap * min(1.0, 0.3 + memory / total)
    if not launch.fused:
        sums_bytes = launch.tiles * t.cluster_m * t.cluster_n * t.tile_m * t.tile_n * 4
        total += r.finish + sums_bytes / gpu.bytes_per_us
    return max(total, 1.0) + copies_us(form, gpu)


def copies_us(form: Form, gpu: Gpu) -> float:
    launches = [[(c.src, c.dst) for c in group] for group in (*form.before, form.after) if group]
    launches += [[pair] for pair in form.splits]
    sizes = [
        sum(math.prod(a.shape) * a.dtype.size_bytes for p in pairs for a in p) for pairs in launches
    ]
    return sum(repack_us(size, gpu) for size in sizes) + repack_us(0, gpu) * bool(form.splits)


def _cycles(spec: Spec) -> tuple[float, float]:
    """Those that one step keeps the tensor cores busy, and those that it keeps shared memory."""
    t = spec.tiling
    products = 6 if spec.pieces > 1 else 1
    count = products * t.tile_m // ROWS * t.tile_k * spec.a.dtype.size_bytes // 32
    return count * t.tile_n / 2, count * (ROWS + t.tile_n) / 4


def _issue_us(spec: Spec, r: Rates) -> float:
    t, total = spec.tiling, 0.0
    for source, extent, sharers in zip(
        spec.sources, (t.tile_m, t.tile_n), spec.sharers, strict=True
    ):
        size = source.dtype.size_bytes
        width = math.gcd(128, (extent if source.transposed else t.tile_k) * size)
        lines = spec.pieces * extent * t.tile_k * size / width / sharers
        total += lines * (r.im2col_line if source.image else r.line)
    return total


def _ragged_share(form: Form) -> float:
    """How many of the operands have rows that straddle lines of L2."""
    arrays = (form.a, form.b)
    pitches = [
        a.strides[3 if s.transposed else 2] * a.dtype.size_bytes
        for a, s in zip(arrays, form.sources, strict=True)
    ]
    return sum(1 - math.gcd(pitch, 128) / 128 for pitch in pitches) / 2


def _epilogue_us(spec: Spec, r: Rates) -> float:
    t, sink = spec.tiling, spec.sink
    outputs = math.prod(spec.outputs) / t.cluster_k
    extras = 2 * (sink.bias is not None) + 2 * (sink.scale_b == "row")
    extras += (sink.c is not None) * (4 if spec.stages_c else 12)
    per_kb = {"tma": r.output_kb, "staged": r.staged_kb, "direct": r.direct_kb}[spec.route]
    chunks = len(spec.chunks) / t.cluster_k * bool(spec.slots) * (2 if spec.slots == 1 else 1)
    work = (
        outputs
        / 1024
        * (
            per_kb * max(2, sink.epilogue.out.size_bytes)
            + r.instruction * (sink.epilogue.instructions + extras)
        )
    )
    return r.tile + r.chunk * chunks + work


def _memory_bytes(problem: Matmul | Conv2d, launch: Launch, gpu: Gpu, r: Rates) -> float:
    """Operands that do not stay in L2 are read again in each round of tiles."""
    spec, t = launch.spec, launch.spec.tiling
    rows, columns = launch.grid
    down: float = min(launch.settings.group, rows)
    across = min(columns, max(1, launch.resident / down))
    down = min(rows, max(down, launch.resident / across))
    left, right = (size * launch.steps for size in spec.stage_bytes)
    left, right = left * t.cluster_m, right * t.cluster_n
    once = rows * left + columns * right
    every_round = rows * columns * (left / across + right / down)
    missed = min(1.0, max(0.0, once / gpu.l2_bytes - 0.4))
    batches = launch.tiles / launch.slices / (rows * columns)
    return problem.bytes_moved + r.reread * missed * batches * max(0.0, every_round - once)
