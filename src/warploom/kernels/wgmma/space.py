"""The configurations that are worth estimating for a problem.

Tiles are ranked first, by a rough count of rounds and bytes. Only the best get their variations.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from warploom.errors import Error
from warploom.kernels.epilogue import Epilogue
from warploom.kernels.wgmma.forms import Form
from warploom.kernels.wgmma.launches import Settings, launch_of, sums_of, usual_depth
from warploom.kernels.wgmma.spec import (
    BLOCK_SHARED_BYTES,
    HALF_SHARED_BYTES,
    MAX_SUM_REGISTERS,
    PIECES,
    ROWS,
    SCALE_BLOCK,
)
from warploom.problems import Conv2d, Gpu, Matmul

_TILES = (
    *((64, n) for n in (8, 16, 32, 48, 64, 96, 128, 192, 256)),
    *((128, n) for n in (8, 16, 32, 48, 64, 80, 96, 112, 128, 144, 160, 176, 192, 208, 224, 256)),
    *((256, n) for n in (32, 64, 96, 112, 128, 144, 160, 176, 192)),
)
_SPLITS = (1, 2, 3, 4, 6, 8)
_MOST_STAGES = 12
_FEW_OUTPUTS = 64 * 32  # that one block finishes
_TILES_KEPT = 12


class _Tile(NamedTuple):
    m: int
    n: int
    swap: bool
    split: int
    rows: int
    columns: int
    blocks: int  # with one for each split of each tile


def settings_for(
    problem: Matmul | Conv2d, form: Form, gpu: Gpu, split_k: int, kept: int = _TILES_KEPT
) -> Iterator[Settings]:
    depth = usual_depth(problem, form)
    steps = form.steps(depth)
    line_bytes = depth * form.b.dtype.size_bytes * (PIECES if form.splits else 1)
    work = depth * form.b.dtype.size_bytes / 128 * (6 if form.splits else 1)

    def rough(tile: _Tile) -> float:
        cycles = work * tile.m / 16 * max(tile.n / 2, 16 + tile.n / 4)
        step = max(cycles, 100) + (tile.m + tile.n) * line_bytes / 128
        ending = 600 + tile.m * tile.n / 20 + (tile.split > 1) * (800 + tile.m * tile.n / 12)
        narrow = not tile.swap and tile.n % 64 and tile.n > 64  # it leaves in narrow chunks
        rounds = math.ceil(tile.blocks / (gpu.sms if tile.split < 3 else gpu.sms * 0.97))
        return rounds * (math.ceil(steps / tile.split) * step + ending * (1.5 if narrow else 1))

    tiles = sorted(_tiles(problem, form, gpu, steps, split_k), key=rough)
    largest = [tile for tile in tiles[kept:] if tile.split == 1 and tile.m * tile.n == 128 * 256]
    for tile in tiles[:kept] + [tile for tile in largest[:2] if tile.blocks > gpu.sms // 4]:
        for settings in _variations(tile, steps, gpu):
            yield from _with_stages(problem, form, settings, line_bytes, tile, steps, gpu)


def _tiles(
    problem: Matmul | Conv2d, form: Form, gpu: Gpu, steps: int, split_k: int
) -> Iterator[_Tile]:
    kind, (batches, *sizes) = sums_of(problem), form.outputs["d"].shape
    gated = Epilogue.of(problem).gated
    sizes[1] *= 1 + gated
    for swap, (m, n) in itertools.product((False, True), _TILES):
        left, right = sizes[:: -1 if swap else 1]
        registers = (max(1, m // 128) + (kind != "running")) * n // 2
        oversized = m > max(ROWS * (1 + (gated and swap)), left + 63) or n > max(8, 2 * right - 1)
        if registers > MAX_SUM_REGISTERS or oversized or (gated and (m < 128 if swap else n % 16)):
            continue
        if kind == "scaled" and (swap or SCALE_BLOCK % n):
            continue
        rows, columns = -(-left // m), -(-right // n)
        count = batches * rows * columns
        filling = gpu.sms // max(count, 1)
        splits = {split for split in _SPLITS if split <= max(1, filling + 1)}
        splits |= {filling, filling // 2 * 2} if filling > 8 and steps >= 4 * filling else set()
        for split in {split_k} if split_k else splits:
            if split <= (steps if split_k else max(1, steps // 2)):
                yield _Tile(m, n, swap, split, rows, columns, count * split)


def _variations(tile: _Tile, steps: int, gpu: Gpu) -> Iterator[Settings]:
    base = Settings(tile.m, tile.n, swap=tile.swap, split_k=tile.split)
    if tile.split > 8:
        base = replace(base, cluster_k=1)
    clusters = [(1, 1)]
    if tile.m * tile.n >= 64 * 64 and steps // tile.split >= 4 and tile.split <= 4:
        shapes = [(2, 1), (1, 2)] + [(2, 2)] * (tile.blocks <= gpu.sms and tile.split <= 2)
        clusters += [(m, n) for m, n in shapes if tile.rows >= m and tile.columns >= n]
    for m, n in clusters:
        # Walk a patch of tiles that is about square.
        group = round(math.sqrt(gpu.sms * tile.n / tile.m) / m)
        sized = replace(base, cluster_m=m, cluster_n=n, group=1 << max(0, round(math.log2(group))))
        yield sized
        if tile.split > 1:
            continue
        if tile.blocks > gpu.sms and tile.m <= 128 and tile.m * tile.n <= 128 * 192:
            yield replace(sized, pingpong=True)
        ragged = tile.blocks % gpu.sms and tile.blocks < 4 * gpu.sms
        if ragged and tile.m * tile.n >= 128 * 192 and steps >= 32:
            yield replace(sized, stream_k=True)


def _with_stages(
    problem: Matmul | Conv2d,
    form: Form,
    settings: Settings,
    line_bytes: int,
    tile: _Tile,
    steps: int,
    gpu: Gpu,
) -> Iterator[Settings]:
    """As many stages as fill shared memory, and as many as leave half of it to another block."""
    stage_bytes = (tile.m + tile.n) * line_bytes
    if tile.swap and tile.m == 128 and Epilogue.of(problem).gated and not settings.pingpong:
        settings = replace(settings, consumers=1)  # which holds both the gate and the value
    if tile.m * tile.n <= _FEW_OUTPUTS * (1 + (tile.m == 128)):
        settings = replace(settings, direct=True)
    rooms = [BLOCK_SHARED_BYTES] * (stage_bytes > HALF_SHARED_BYTES // 10)
    rooms += [HALF_SHARED_BYTES] * (stage_bytes <= HALF_SHARED_BYTES // 3 and not settings.pingpong)
    for room in rooms:
        most = min(_MOST_STAGES, room // stage_bytes)
        for stages in range(most, max(1, most - 4), -1):
            sized = replace(settings, stages=stages)
            try:
                spec = launch_of(problem, form, sized, gpu).spec
            except Error:
                continue
            wanted = len(spec.chunks) if steps <= 4 else min(2, len(spec.chunks))
            roomy = spec.route != "tma" or spec.slots * tile.split >= wanted or stages <= 3
            if spec.shared_bytes <= room and roomy:
                yield sized
                if spec.blocks_per_sm > 1 and tile.blocks > gpu.sms and tile.split == 1:
                    yield replace(sized, per_sm=2)
                break
