"""All the phases of an input gradient in one launch of the wgmma kernel.

A block takes a tile of `dy`'s pixels through each phase in turn. So blocks have equal work though
phases have not, `dy` comes from memory once, and neighbouring pixels are written together.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from warploom import lang
from warploom.errors import Error
from warploom.lang import Array
from warploom.library import Config, Gpu, Plan, Strided
from warploom.library.launching import Contiguous
from warploom.operators.conv.gradient.kernels.composing import Convolution, convolution, sliced
from warploom.operators.conv.gradient.kernels.phases import phases_along
from warploom.operators.conv.gradient.problem import InputGradient
from warploom.operators.matmul.kernels import wgmma
from warploom.operators.matmul.kernels.canonical import (
    CanonicalForm,
    canonical_form,
    merged_view,
    suits_tma,
)
from warploom.operators.matmul.kernels.wgmma.cost import time_us
from warploom.operators.matmul.kernels.wgmma.demands import demands_of
from warploom.operators.matmul.kernels.wgmma.kernel import WgmmaKernel
from warploom.operators.matmul.kernels.wgmma.launches import (
    GemmLaunch,
    launch_of,
    plan_of,
    settings_of,
)
from warploom.operators.matmul.kernels.wgmma.producers import FilterProducer, ImageProducer
from warploom.operators.matmul.kernels.wgmma.space import settings_for
from warploom.tile.producer import TmaProducer
from warploom.tile.scheduler import PersistentScheduler, TileGrid, WorkTile
from warploom.tile.spec import GemmSpec

_MOST_PHASES = 4


class Phase(NamedTuple):
    """A kernel parameter. A phase with no tap takes one step past the end of K, which is zeros."""

    first_step: Any
    steps: Any
    pixel: Any  # its first, in `dx`
    width: Any  # in taps
    first_tap: Any  # among the filter's
    top: Any  # of its window, within one that covers every phase's
    left: Any


class PhasedGrid(NamedTuple):
    """A kernel parameter."""

    tiles: TileGrid
    phases: tuple[Phase, ...]


@dataclass(frozen=True, slots=True)
class _PhaseTile(WorkTile):
    phase: Phase


class _PhaseScheduler(PersistentScheduler):
    """In ping-pong a consumer passes over the other's tile, so `steps` are the next tile's."""

    def __init__(self, spec: GemmSpec, grid: PhasedGrid) -> None:
        super().__init__(spec, grid.tiles)
        self.phases, self.steps = grid.phases, grid.phases[0].steps

    def index_of(self, number: Any) -> Any:
        return super().index_of(number // len(self.phases))

    def tiles(self, first: Any = 0, stride: int = 1) -> Iterator[WorkTile]:
        for tile in super().tiles(first, stride):
            self.steps = self._phase(tile.number + 1).steps
            yield tile
        self.steps = self.phases[0].steps

    def tile_at(self, number: Any, out_batch: Any, row: Any, column: Any) -> WorkTile:
        phase, origin = self._phase(number), self.origin(row, column)
        return _PhaseTile(number, 0, phase.pixel, origin, phase.first_step, phase.steps, phase)

    def _phase(self, number: Any) -> Phase:
        def chosen(values: Sequence[Any]) -> Any:
            value = values[0]
            for n, other in enumerate(values[1:], 1):
                value = lang.select(number % len(values) == n, other, value)
            return lang.let(value)

        return Phase._make(map(chosen, zip(*self.phases, strict=True)))


class _PhaseFilters(FilterProducer):
    def positions(self, tile: Any, steps: Any) -> Iterator[tuple[Any, Any]]:
        order = (tile.phase.first_tap, *self.geometry.tap_order[1:])  # type: ignore[index]
        self.geometry = self.geometry._replace(filter_width=tile.phase.width, tap_order=order)
        return super().positions(replace(tile, first_step=0), steps)


class _PhaseImage(_PhaseFilters, ImageProducer):
    def load(self, stage: Any, tile: Any, k: Any, barrier: Array, **options: Any) -> None:
        self.tap_y, self.tap_x = self.tap_y + tile.phase.top, self.tap_x + tile.phase.left
        super().load(stage, tile, k, barrier, **options)


class _PhaseKernel(WgmmaKernel):
    name = "conv_input_gradient"
    scheduler = _PhaseScheduler

    def _producer(self, side: int, a: Array, b: Any, geometry: Any, *timing: Any) -> TmaProducer:
        if geometry is None:
            return super()._producer(side, a, b, geometry, *timing)
        kind, array = (_PhaseImage, a) if side == self.spec.a_side else (_PhaseFilters, b[0])
        return kind(self.spec, side, array, geometry, b[0].shape[3], *timing)


class _Form(NamedTuple):
    """`cover` is a convolution whose window covers every phase's. `steps` count taps here."""

    cover: Convolution
    gemm: CanonicalForm
    phases: list[Phase]


def candidates(problem: InputGradient, gpu: Gpu) -> list[Config]:
    wgmma.require_hopper(gpu)
    cover, gemm, _ = _form(problem, problem.operands())
    found = [s for s in settings_for(cover.problem, gemm, gpu, 1) if not (s.stream_k or s.lead)]
    found += [replace(s, pingpong=True) for s in found if s.tile_m <= 128 and s.per_sm == 1]
    return list(dict.fromkeys(map(wgmma.config_of, found)))


def estimate(problem: InputGradient, config: Config, gpu: Gpu) -> float:
    wgmma.require_hopper(gpu)
    form = _form(problem, problem.operands())
    launch, count = _launch(form, config, gpu), len(form.phases)
    steps = sum(phase.steps for phase in _in_steps(form, launch))
    d = demands_of(form.cover.problem, form.gemm, launch, gpu)
    return time_us(
        d._replace(
            steps=steps / count,
            rounds=d.rounds * count,
            work=d.work * steps / launch.steps,
            traffic=d.traffic._replace(written=d.traffic.written * count),
        )
    )


def variants(problem: InputGradient, config: Config, gpu: Gpu) -> list[Config]:
    cover, gemm, _ = _form(problem, problem.operands())
    return wgmma.variants(cover.problem, config, gpu, gemm)


def plan(problem: InputGradient, config: Config, operands: Mapping[str, Strided], gpu: Gpu) -> Plan:
    form = _form(problem, operands)
    launch = _launch(form, config, gpu)
    tiles = TileGrid.of(1, launch.grid, launch.settings.group, launch.steps)
    grid = PhasedGrid(tiles, _in_steps(form, launch))
    return plan_of(*form.cover, form.gemm, launch, gpu, _PhaseKernel, grid=grid)


def _launch(form: _Form, config: Config, gpu: Gpu) -> GemmLaunch:
    settings = settings_of(config)
    if settings.split_k > 1 or settings.stream_k:
        raise Error("phases that share a launch do not split K.")
    return launch_of(form.cover.problem, form.gemm, settings, gpu)


def _in_steps(form: _Form, launch: GemmLaunch) -> tuple[Phase, ...]:
    each = launch.steps // form.gemm.taps
    return tuple(
        phase._replace(first_step=0 if phase.steps else each, steps=phase.steps * each or 1)
        for phase in form.phases
    )


def _form(problem: InputGradient, operands: Mapping[str, Strided]) -> _Form:
    dx, w, (down, across) = operands["dx"], operands["w"], problem.stride
    axes = [phases_along(problem, axis) for axis in (0, 1)]
    is_matrix = problem.filter == (1, 1) and problem.padding == (0, 0)
    fits = problem.groups == 1 and problem.dilation == (1, 1) and 1 < down * across <= _MOST_PHASES
    fits &= dx.shape[1] % down == dx.shape[2] % across == 0
    if not (fits and (is_matrix or all(phase.taps for axis in axes for phase in axis))):
        raise Error("phases share a launch if they are a few of one size, in one group.")

    reached = [[phase for phase in axis if phase.taps] for axis in axes]
    origin = [min(phase.origin for phase in axis) for axis in reached]
    ends = [max(phase.origin + len(phase.taps) for phase in axis) for axis in reached]
    filters = w.permuted(3, 1, 2, 0)
    shape = (filters.shape[0], ends[0] - origin[0], ends[1] - origin[1], filters.shape[3])
    first = sliced(sliced(dx, 1, axes[0][0].rows), 2, axes[1][0].rows)
    cover = convolution(
        operands["dy"], replace(filters, shape=shape), first, origin, bias=operands.get("bias")
    )
    gemm, by_tap = cover and canonical_form(*cover, as_stored=True), merged_view(filters, (1, 2, 1))
    in_place = gemm and gemm.scatter and not gemm.scratch_bytes and merged_view(dx, (1, 2, 1))
    if not (cover and gemm and gemm.scatter and by_tap and in_place):
        raise Error("phases share a launch only on aligned channels-last operands.")
    if not (is_matrix or gemm.geometry):
        raise Error("these phases' windows do not suit im2col.")
    if gemm.geometry:
        gemm.b = by_tap.with_axis(0, 1).permuted(0, 2, 1, 3)
        if not suits_tma(gemm.b, 2 if gemm.layouts[1].transposed else 3):
            raise Error("phases share a launch only if TMA can follow all the filters' taps.")
        gemm.geometry = gemm.geometry._replace(tap_order=(0, -down * w.shape[2], -across))
    # The stores take a phase's first pixel for the number of a group.
    image = first.with_axis(3, (down - 1) * dx.shape[2] + across, dx.strides[2])
    gemm.scatter = gemm.scatter._replace(image=Contiguous(image))
    phases = [
        Phase(
            0, len(y.taps) * len(x.taps), y.rows.start * dx.shape[2] + x.rows.start, len(x.taps),
            y.taps.start * w.shape[2] + x.taps.start, y.origin - origin[0], x.origin - origin[1],
        )
        for y, x in itertools.product(*axes)
    ]  # fmt: skip
    return _Form(cover, gemm, phases)
