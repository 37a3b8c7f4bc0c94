"""What a launch asks of each part of the card, counted with no regard to how fast that part is."""

import math
from typing import NamedTuple

from warploom.isa.policies import LINE_BYTES
from warploom.library import Gpu
from warploom.library.repack import repack_us
from warploom.operators.conv.problem import Conv2d
from warploom.operators.matmul.kernels.canonical import CanonicalForm
from warploom.operators.matmul.kernels.products import epilogue_of
from warploom.operators.matmul.kernels.wgmma.launches import GemmLaunch
from warploom.operators.matmul.problem import Matmul
from warploom.tile.cluster import Stagger
from warploom.tile.spec import ROWS, GemmSpec

_SECTOR_BYTES = 32


class Loads(NamedTuple):
    """One block's, in one step. A line is a row of a box."""

    lines: float
    straddles: float  # lines that cross from one line of L2 into the next
    split_sectors: float  # and those that start inside a sector
    pixels: float  # lines that im2col finds
    blanks: float  # lines past the array's edge
    cut: float  # lines' worth that the edge cuts off a transposed tile
    padding: float
    hot: float  # lines, by the share of the card that reads them at once
    fetched_kb: float
    window_kb: float  # of an image; less where blocks ask at once, and L2 merges their requests
    received_kb: float
    stages: float


class Ending(NamedTuple):
    """One block's, for one tile."""

    waits: float  # for a slot to empty
    split_sectors: float
    written_kb: float
    staged_kb: float
    direct_kb: float
    conflicted_kb: float  # whole rows have no swizzle, so some widths pass through few banks
    instructions: float  # in thousands
    exchanged_kb: float


class Traffic(NamedTuple):
    """The whole launch's, as microseconds of the card's memory."""

    read: float
    written: float
    reread: float
    unshared: float  # read again because stream-K's clusters are at different depths
    short_runs: float  # of what is read, in runs of no more than a line
    ragged_read: float
    ragged_written: float
    passing: float  # of what is read, under evict_first
    crossed: float  # that several clusters ask for at once, so that both halves of L2 hold it
    echoed: float  # the same, for each doubling of their number
    partials: float


class Demands(NamedTuple):
    """Truths are 0 or 1, so that a fit can work on arrays of all these."""

    steps: float
    rounds: float
    together: float  # blocks on an SM
    warpgroups: float  # that multiply at once
    tensor_cycles: float
    shared_cycles: float
    promoted: float
    scaled: float
    busy: float  # the share of SMs
    full_rate: float  # cycles a microsecond at the card's sustained speed
    work: float  # steps, over all SMs
    overlapped: float  # an ending runs beside the next tile's steps
    staggered: float  # or partly, beside another consumer's last ones
    multicast: float
    wide_cluster: float  # it waits for much of a GPC to be free
    early: float  # the next kernel's blocks fit beside ours
    crowded: float  # and some may then share an SM while others are idle
    lead: float
    prefetched_kb: float
    paired: float  # clusters of two on nearly every SM, which read L2 more slowly
    thirds: float  # K is split three ways on most SMs, which is slow after another's kernel
    streamed_kb: float
    unfused: float
    copies_us: float
    loads: Loads
    ending: Ending
    traffic: Traffic


def demands_of(
    problem: Matmul | Conv2d, form: CanonicalForm, launch: GemmLaunch, gpu: Gpu
) -> Demands:
    spec, t, s = launch.spec, launch.spec.tiling, launch.settings
    slots = launch.resident // s.per_sm  # clusters with an SM for each block
    rounds = launch.tiles / slots if t.stream_k else math.ceil(launch.tiles / slots)
    together = (spec.blocks_per_sm if t.cluster_k > 1 else s.per_sm) if rounds > 1 else 1
    busy = launch.tiles / rounds * t.cluster / gpu.sms
    early = spec.blocks_per_sm > together
    products = (6 if spec.pieces > 1 else 1) * t.tile_m // ROWS
    products *= t.tile_k * spec.a.dtype.size_bytes // 32
    helpers = max(1, slots / launch.tiles)
    return Demands(
        steps=-(-launch.steps // s.split_k),
        rounds=rounds,
        together=together,
        warpgroups=t.team * together,
        tensor_cycles=products * t.tile_n / 2,
        shared_cycles=products * (ROWS + t.tile_n) / 4,
        promoted=(spec.accumulation != "running") * (0.33 if spec.pieces > 1 else 1),
        scaled=spec.accumulation == "scaled",
        busy=busy,
        full_rate=gpu.flops_per_us / gpu.sms / 4096,
        work=launch.tiles * t.cluster * launch.steps / s.split_k / gpu.sms,
        overlapped=t.pingpong or together > 1,
        staggered=spec.accumulation == "running" and Stagger.pays(t, t.tile_n),
        multicast=t.cluster_m + t.cluster_n - 2,
        wide_cluster=(t.cluster > 2) * busy**2,
        early=early,
        crowded=early * max(0.0, 2 * busy - 1) ** 0.5,
        lead=early * (s.lead > 0) * (1 - busy**4),
        prefetched_kb=early * min(s.prefetch * sum(spec.stage_bytes) / 1024, 64),
        paired=t.cluster == 2 and t.cluster_k * launch.slices > 1 and busy > 0.92,
        thirds=t.cluster_k == 3 and busy > 0.75,
        streamed_kb=t.stream_k * (1 + helpers) * t.tile_m * t.tile_n / 256,
        unfused=not launch.fused,
        copies_us=_copies_us(form, gpu),
        loads=_loads(problem, form, launch, rounds),
        ending=_ending(form, spec),
        traffic=_traffic(problem, form, launch, gpu),
    )


def _copies_us(form: CanonicalForm, gpu: Gpu) -> float:
    launches = [[(c.src, c.dst) for c in group] for group in (*form.before, form.after) if group]
    launches += [[pair] for pair in form.bf16x3]
    sizes = [
        sum(math.prod(a.shape) * a.dtype.size_bytes for p in pairs for a in p) for pairs in launches
    ]
    return sum(repack_us(size, gpu) for size in sizes) + repack_us(0, gpu) * bool(form.bf16x3)


def _straddling(width: int, *steps: int) -> float:
    """The share of runs of `width` bytes, so many bytes apart, that cross a line of L2."""
    return max(0, width - math.gcd(LINE_BYTES, *steps)) / LINE_BYTES


def _loads(
    problem: Matmul | Conv2d, form: CanonicalForm, launch: GemmLaunch, rounds: float
) -> Loads:
    spec, t = launch.spec, launch.spec.tiling
    order = slice(None, None, -1 if t.swap else 1)
    sizes, pitches = form.outputs["d"].shape[1:][order], form.pitches[order]
    tiles = launch.grid[0] * t.cluster_m, launch.grid[1] * t.cluster_n
    total = [0.0] * 10
    for side, operand in enumerate(spec.operands):
        size, extent = operand.dtype.size_bytes, spec.outputs[side]
        run = size * (spec.loaded_lines[side] if operand.transposed else t.tile_k)
        width = math.gcd(LINE_BYTES, run)
        lines = spec.stage_bytes[side] / width / spec.sharers[side]
        offset = size * (extent * (tiles[side] > 1) if operand.transposed else t.tile_k)
        real = lines * min(1.0, sizes[side] / (tiles[side] * extent))
        # The block that has the most tiles at the edge is the one to wait for.
        at_edge = min(1.0, 1 / rounds + 1 / launch.grid[side])
        share = extent / (1 if operand.transposed else spec.sharers[side])
        blanks = lines * at_edge * (-sizes[side] % share) / share
        padding = _padding_share(problem) if isinstance(problem, Conv2d) and operand.image else 0
        readers = min(launch.grid[1 - side], launch.resident) / launch.resident
        askers = launch.sharers[side] / spec.sharers[side]
        parts = (
            lines,
            real * _straddling(width, pitches[side], offset),
            real * _split_sectors(pitches[side], offset),
            lines * operand.image,
            blanks * (not operand.transposed),
            blanks * operand.transposed,
            lines * padding,
            real * readers,
            real * width / 1024,
            real * width / 1024 * operand.image / math.sqrt(askers),
        )
        total = [sum(pair) for pair in zip(total, parts, strict=True)]
    return Loads._make([*total, sum(spec.stage_bytes) / 1024, t.stages])


def _padding_share(problem: Conv2d) -> float:
    """Roughly, how many of the windows' pixels lie outside the image."""
    axes = zip(problem.padding, problem.filter, problem.size, strict=True)
    return min(1.0, sum(pad * (pad + 1) / (taps * size) for pad, taps, size in axes))


def _split_sectors(*steps: int) -> float:
    """The share of runs, so many bytes apart, that start in the middle of a sector."""
    return 1 - math.gcd(_SECTOR_BYTES, *steps) / _SECTOR_BYTES


def _output_pitch(form: CanonicalForm, spec: GemmSpec) -> int:
    d = form.outputs["d"]
    return d.strides[2 if spec.output.column_major else 1] * spec.output.epilogue.out.size_bytes


def _partial_sectors(form: CanonicalForm, spec: GemmSpec) -> float:
    """How many sectors a stored line writes only in part."""
    size = spec.output.epilogue.out.size_bytes
    run = size * (ROWS if spec.stores_transposed else math.gcd(spec.chunk_width, spec.outputs[1]))
    return 2 * _split_sectors(_output_pitch(form, spec), run)


def _ending(form: CanonicalForm, spec: GemmSpec) -> Ending:
    t, output = spec.tiling, spec.output
    outputs = math.prod(spec.outputs) / t.cluster_k
    kb = spec.planes * outputs * max(2, output.epilogue.out.size_bytes) / 1024
    chunks = spec.planes * (spec.owned_chunks / t.team if t.cluster_k > 1 else len(spec.chunks))
    lines = chunks * t.team * (spec.chunk_width if spec.stores_transposed else ROWS)
    extras = 2 * (output.bias is not None) + 2 * (output.scale_b == "row")
    extras += (output.c is not None) * (4 if spec.stages_c else 12)
    extras += 8 * (output.epilogue.out.is_fp8 and not spec.stores_pairs)
    return Ending(
        waits=max(0, chunks - spec.slots) / spec.slots if spec.slots else 0,
        split_sectors=lines * _partial_sectors(form, spec),
        written_kb=kb,
        staged_kb=kb * (spec.route == "staged"),
        direct_kb=kb * (spec.route == "direct"),
        conflicted_kb=kb * output.whole_rows * math.gcd(spec.chunk_width // 8, 8),
        instructions=outputs * (output.epilogue.instructions + extras) / 1024,
        exchanged_kb=spec.inbox_bytes / 1024,
    )


def _traffic(
    problem: Matmul | Conv2d, form: CanonicalForm, launch: GemmLaunch, gpu: Gpu
) -> Traffic:
    spec, t, d = launch.spec, launch.spec.tiling, form.outputs["d"]
    written = math.prod(d.shape) * d.dtype.size_bytes * (1 + epilogue_of(problem).keeps)
    read = max(1, problem.bytes_moved - written)
    order, patch = slice(None, None, -1 if t.swap else 1), launch.patch
    short = ragged = passing = crossed = echoed = 0.0
    for side, operand in enumerate(spec.operands):
        pitch, share = form.pitches[order][side], read * d.shape[1:][order][side] / sum(d.shape[1:])
        run = (
            spec.loaded_lines[side] if operand.transposed else t.tile_k
        ) * operand.dtype.size_bytes
        narrow = min(1.0, LINE_BYTES / run)
        short += share * narrow * (pitch > 4 * run)
        ragged += share * narrow * _straddling(LINE_BYTES, pitch)
        passing += share * (operand.policy == "evict_first")
        crossed += share * (1 - 1 / patch[1 - side])
        echoed += share * math.log2(patch[1 - side])
    line_bytes = LINE_BYTES if spec.stores_transposed else spec.chunk_width * d.dtype.size_bytes
    split = written * _partial_sectors(form, spec) * LINE_BYTES / max(line_bytes, LINE_BYTES)
    partials = (
        launch.tiles * t.cluster_m * t.cluster_n * t.tile_m * t.tile_n * 4 * (not launch.fused)
    )
    again = _reread_bytes(launch, patch, gpu)
    sizes = read, written, *again, short, ragged, split, passing, crossed, echoed, partials
    return Traffic(*(size / gpu.bytes_per_us for size in sizes))


def _reread_bytes(launch: GemmLaunch, patch: tuple[float, float], gpu: Gpu) -> tuple[float, float]:
    """Operands that do not stay in L2 are read again in each round of tiles."""
    spec, t = launch.spec, launch.spec.tiling
    (rows, columns), (down, across) = launch.grid, patch
    left, right = (size * launch.steps for size in spec.stage_bytes)
    left, right = left * t.cluster_m, right * t.cluster_n
    once = rows * left + columns * right
    missed = min(1.0, max(0.0, 1.5 * (down * left + across * right) / gpu.l2_bytes - 0.25))
    every_round = rows * columns * (left / across + right / down)
    batches = launch.tiles / launch.slices / (rows * columns)
    streamed = t.stream_k * min(
        1.0, (launch.tiles % launch.resident + launch.resident) / launch.tiles
    )
    lost = streamed * min(1.0, max(0.0, streamed * once / gpu.l2_bytes - 0.3))
    unshared = rows * columns * (left + right) - once
    return batches * missed * max(0.0, every_round - once), batches * lost * unshared
