"""Convolutions of stride 1 with few filters, on wgmma, from patches of the image.

im2col loads each pixel once for each tap, and so few filters wait for L2. Here a tile is a patch 8
pixels wide, which is one period of the swizzle. The patch for the filter's next row then starts 8
lines later in the same stage, so a pixel is loaded only once for each column of the filter.
"""

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from warploom import isa, lang
from warploom.errors import Error
from warploom.lang import Array, Value
from warploom.library import HALVES, Config, Gpu, Plan, Strided, roofline
from warploom.library.launching import Contiguous, step
from warploom.library.repack import Copy
from warploom.library.settings import as_config, read_settings
from warploom.operators.conv.problem import Conv2d
from warploom.operators.matmul.kernels import wgmma
from warploom.operators.matmul.kernels.canonical import CanonicalForm, suits_tma
from warploom.operators.matmul.kernels.products import epilogue_of
from warploom.tile import gemm
from warploom.tile.epilogue import EpilogueOperands
from warploom.tile.indexing import Box
from warploom.tile.mainloop import Hook, MainLoop
from warploom.tile.pipeline import DeferredRelease
from warploom.tile.producer import TmaProducer
from warploom.tile.scheduler import PersistentScheduler, TileGrid, WorkTile
from warploom.tile.spec import ROWS, Chunk, GemmSpec, Operand, Output, Tiling
from warploom.tile.stores import Stores

_WIDTH, _DEPTH = 8, 64  # a patch's pixels across, and a step's channels
_MOST_FILTERS, _MOST_HEIGHT = 128, 32
_CYCLES_PER_US = 1450.0  # at the power cap
_RAGGED_LINE_CYCLES = 3.1  # to load a pixel whose channels straddle lines of L2


@dataclass(frozen=True, slots=True)
class Settings:
    height: int = 16  # of a patch
    stages: int = 3


@dataclass(frozen=True)
class _Spec(GemmSpec):
    """The filters are the left operand. A stage has all the taps of one of their columns."""

    filter_height: int = 1

    @functools.cached_property
    def loaded_lines(self) -> tuple[int, int]:
        return ROWS * self.filter_height, self.tiling.tile_n + _WIDTH * (self.filter_height - 1)


class _Geometry(NamedTuple):
    """A kernel parameter. `patches` counts images, rows and columns."""

    patches: Box
    padding: tuple[Any, Any]
    mirrored: bool  # the filters' taps are stored from the last

    def corner(self, spec: GemmSpec, tile: WorkTile) -> tuple[Value, Value, Value]:
        """A tile's image, and its first output's row and column."""
        _, (image, row, column) = self.patches.point(tile.origin[1] // spec.tiling.tile_n)
        return image, lang.let(row * (spec.tiling.tile_n // _WIDTH)), lang.let(column * _WIDTH)


def _by_row(lines: Array, *shape: int) -> Array:
    """Tiles of pixels in shared memory, as the rows of patches."""
    shape = (*shape, _WIDTH, lines.shape[-1])
    layout = isa.Layout.swizzled(shape, lines.dtype.size_bytes)
    return lang.alloc(lines.dtype, *shape, space="shared", layout=layout, over=lines)


class _Producer(TmaProducer):
    """The filters, or the image. Steps run through the filter's columns, then the channels."""

    def __init__(
        self, spec: _Spec, side: int, array: Array, geometry: _Geometry, taps: Any
    ) -> None:
        super().__init__(spec, side, array)
        self.geometry, self.taps = geometry, taps
        if side:
            self.patches = _by_row(self.stages, spec.tiling.stages, spec.loaded_lines[1] // _WIDTH)

    def array_lines(self) -> Any:
        return self.array.shape[0]

    def positions(self, tile: WorkTile, steps: Any) -> Iterator[tuple[Any, Any]]:
        self.corner = self.geometry.corner(self.spec, tile)
        for block in lang.loops(block=lang.ceil_div(self.array.shape[3], _DEPTH)):
            for column in lang.loops(column=self.taps[1]):
                self.column = column
                yield block * self.taps[1] + column, block * _DEPTH

    def boxes(self, stage: Any, tile: WorkTile, k: Any) -> Iterator[tuple[Array, Array]]:
        (rows, columns), channels = self.taps, slice(k, k + _DEPTH)
        if self.side:
            (image, y, x), (above, before) = self.corner, self.geometry.padding
            top, left, patch = y - above, x + self.column - before, self.patches[stage]
            region = slice(top, top + patch.shape[0]), slice(left, left + _WIDTH)
            yield patch, self.array[image, *region, channels]
            return
        for row in range(rows):
            tap = row, self.column
            tap = (rows - 1 - row, columns - 1 - self.column) if self.geometry.mirrored else tap
            filters = self.array[self.first_line : self.first_line + ROWS, *tap, channels]
            yield self.tile(stage)[row * ROWS : row * ROWS + ROWS], filters


class _MainLoop(MainLoop):
    def accumulate(
        self, accumulator: Array, tile: WorkTile, beside_first: Hook | None, after_issue: Hook
    ) -> None:
        cursor, deferred = self.cursor, DeferredRelease(self.release)
        for number in lang.loops(step=tile.steps):
            cursor.wait()
            isa.wgmma_fence()
            filters, patch = (producer.tile(cursor.stage) for producer in self.producers)
            for row in range(filters.shape[0] // ROWS):
                pixels = patch[row * _WIDTH : row * _WIDTH + accumulator.shape[1]]
                taps = filters[row * ROWS : row * ROWS + ROWS]
                isa.wgmma(accumulator, taps, pixels.T, accumulate=row > 0 or number > 0)
            isa.wgmma_commit()
            isa.wgmma_wait(1)
            deferred.exchange(cursor.stage, number > 0)
            cursor.advance()
        after_issue()
        deferred.finish()


class _PatchStores(Stores):
    """A chunk is some rows of the patch."""

    def __init__(self, spec: _Spec, d: Array, biases: Any, geometry: _Geometry) -> None:
        super().__init__(spec, EpilogueOperands(d[0], biases=biases))
        self.image, self.geometry = d, geometry
        self.patches = _by_row(self.staging, *self.staging.shape[:2], spec.chunk_width // _WIDTH)

    def _send(self, outputs: Array, array: Array, chunk: Chunk, turn: int) -> None:
        consumer, top, height = self.consumer, isa.warp_index() % 4 * 16, chunk.width // _WIDTH
        self._wait_for_slot(turn)
        isa.stmatrix(self._slot(turn, chunk)[top : top + 16], outputs[top : top + 16])
        isa.fence_proxy_async()
        consumer.sync()
        with lang.when(consumer.is_leader):
            (image, y, x), k = self.geometry.corner(self.spec, self.tile), self.origin[0]
            y += chunk.column // _WIDTH
            rows = self.patches[consumer.index, turn % self.spec.slots, :height]
            isa.tma_store(self.image[image, y : y + height, x : x + _WIDTH, k : k + ROWS], rows)
            isa.bulk_commit()


@dataclass(frozen=True, slots=True)
class _Kernel:
    name = "conv_patches"

    spec: _Spec

    def __call__(
        self, x: Array, w: Array, d: Array, clusters: Value, grid: TileGrid, geometry: _Geometry,
        biases: tuple[Array, ...],
    ) -> None:  # fmt: skip
        spec, taps = self.spec, (self.spec.filter_height, w.shape[2])
        gemm.launch(spec, clusters)
        producers = _Producer(spec, 0, w, geometry, taps), _Producer(spec, 1, x, geometry, taps)
        loop, stores = _MainLoop(spec, producers), _PatchStores(spec, d, biases, geometry)
        gemm.run(PersistentScheduler(spec, grid), loop, stores)


def candidates(problem: Conv2d, gpu: Gpu, split_k: int) -> list[Config]:
    if problem.out_channels > _MOST_FILTERS or problem.in_channels < _DEPTH // 2:
        return []
    counts = range(lang.ceil_div(problem.out_size[0], _MOST_HEIGHT), problem.out_size[0] + 1)
    heights = list(dict.fromkeys(lang.ceil_div(problem.out_size[0], n) for n in counts))[:4]
    return [as_config("patches", Settings(h, stages)) for h in heights for stages in (3, 4)]


def estimate(problem: Conv2d, config: Config, gpu: Gpu) -> float:
    wgmma.require_hopper(gpu)
    spec = _spec(problem, config, problem.operands())
    (rows, columns), pixels = _grid(problem, spec), spec.tiling.tile_n
    # Cycles of one wgmma. With three stages, a short step waits for its loads.
    product = max(pixels / 2, 16 + pixels / 4) + (spec.tiling.stages < 4) * max(0, 28 - pixels / 8)
    ragged_lines = sum(spec.loaded_lines) * bool(problem.in_channels % _DEPTH)
    each = max(product * spec.filter_height * _DEPTH // 16, _RAGGED_LINE_CYCLES * ragged_lines)
    cycles = lang.ceil_div(rows * columns, gpu.sms) * _steps(problem) * each + 4 * pixels
    compute_us = cycles / _CYCLES_PER_US
    copies_us = 0 if problem.channels_last else roofline.memory_us(2 * problem.bytes_moved, gpu)
    memory_us = roofline.memory_us(problem.bytes_moved, gpu)
    return roofline.launch_us(compute_us, memory_us) + copies_us


def plan(problem: Conv2d, config: Config, operands: Mapping[str, Strided], gpu: Gpu) -> Plan:
    form, w, d = CanonicalForm(), operands["w"], operands["d"]
    if mirrored := w.strides[1] < 0:
        last = (w.shape[1] - 1) * w.strides[1] + (w.shape[2] - 1) * w.strides[2]
        strides = (w.strides[0], -w.strides[1], -w.strides[2], w.strides[3])
        w = replace(w, strides=strides, offset=w.offset + last)
    if not suits_tma(d, 3):
        d = form.scratch("d copy", d.dtype, *d.shape)
        form.after.append(Copy(d, operands["d"]))
    spec = _spec(problem, config, operands)
    minor, grid = 0 if spec.b.transposed else 3, _grid(problem, spec)
    rounds = lang.ceil_div(grid[0] * grid[1], gpu.sms)
    bias = operands.get("bias")
    main = step(
        _Kernel(spec),
        x=Contiguous(form.for_tma(operands["x"])),
        w=Contiguous(form.for_tma(w, minor), minor),
        d=Contiguous(d),
        clusters=lang.ceil_div(grid[0] * grid[1], rounds),
        grid=TileGrid.of(1, grid, grid[0], _steps(problem)),
        geometry=_Geometry(Box.of(_patches(problem, spec)), problem.padding, mirrored),
        biases=(bias.with_axis(0, 1).cut(1, 1),) if bias else (),
    )
    return form.around([main], gpu)


def _spec(problem: Conv2d, config: Config, operands: Mapping[str, Strided]) -> _Spec:
    s = read_settings(Settings, config, height=range(1, _MOST_HEIGHT + 1), stages=range(2, 9))
    if problem.stride != (1, 1) or problem.dilation != (1, 1) or problem.filter[0] == 1:
        raise Error("patches serve filters of several rows, with no stride or dilation.")
    if problem.dtype not in HALVES or problem.out not in HALVES or not problem.flops:
        raise Error("patches serve 16-bit images that are not empty.")
    if problem.groups > 1 or problem.out_channels % 8 or problem.residual:
        raise Error("patches serve one group of filters in eights, with no residual.")
    w, bias = operands["w"], operands.get("bias")
    tiling = Tiling(ROWS, _WIDTH * s.height, _DEPTH, s.stages, 2, pingpong=True, swap=True)
    filters = Operand(w.dtype, transposed=w.strides[0] == 1 != w.strides[3])
    output = Output(epilogue_of(problem), bias=bias.dtype if bias else None)
    return _Spec(tiling, Operand(w.dtype), filters, "running", output, 0, problem.filter[0])


def _patches(problem: Conv2d, spec: GemmSpec) -> tuple[int, int, int]:
    (height, width), rows = problem.out_size, spec.tiling.tile_n // _WIDTH
    return problem.batch, lang.ceil_div(height, rows), lang.ceil_div(width, _WIDTH)


def _grid(problem: Conv2d, spec: GemmSpec) -> tuple[int, int]:
    if (count := math.prod(_patches(problem, spec))) * spec.tiling.tile_n >= 2**30:
        raise Error(f"{count} patches are too many to count their pixels in 32 bits.")
    return lang.ceil_div(problem.out_channels, ROWS), count


def _steps(problem: Conv2d) -> int:
    return lang.ceil_div(problem.in_channels, _DEPTH) * problem.filter[1]
