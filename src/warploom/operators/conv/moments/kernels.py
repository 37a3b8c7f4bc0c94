"""The wgmma kernel, with stores that also add up each channel's outputs and their squares.

They do so for *runs* of at most 256 pixels. Where a variance is small beside its mean, so that
those two sums cancel, they are exact or nearly so: 16-bit values leave float32 that much room. A
second kernel joins the runs, about the mean of the first, in a fixed order.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

from warploom import isa, lang
from warploom.errors import Error
from warploom.ir.dtypes import f32
from warploom.lang import Array, Value
from warploom.library import Config, Gpu, Plan, Strided
from warploom.library.launching import Sized, step
from warploom.library.roofline import LAUNCH_US, memory_us
from warploom.operators.conv.moments.problem import ConvMoments
from warploom.operators.matmul.kernels import wgmma
from warploom.operators.matmul.kernels.canonical import CanonicalForm, canonical_form
from warploom.operators.matmul.kernels.products import epilogue_operands
from warploom.operators.matmul.kernels.wgmma.cost import time_us
from warploom.operators.matmul.kernels.wgmma.demands import demands_of
from warploom.operators.matmul.kernels.wgmma.kernel import WgmmaKernel, output_arguments
from warploom.operators.matmul.kernels.wgmma.launches import (
    GemmLaunch,
    launch_of,
    plan_of,
    settings_of,
)
from warploom.operators.matmul.kernels.wgmma.space import settings_for
from warploom.tile.epilogue import EpilogueOperands
from warploom.tile.mainloop import fragment
from warploom.tile.pipeline import wait_and_launch_dependents
from warploom.tile.spec import ROWS, Chunk, GemmSpec
from warploom.tile.stores import Stores
from warploom.tile.vectors import move

_QUAD = 4  # channels, whose sums for one run fill a sector
_THREADS, _IN_FLIGHT = 512, 8
_INSTRUCTIONS = 4  # for each output


class _Outputs(NamedTuple):
    """A kernel parameter. `sums` is [channel / 4, run, channel % 4, power]."""

    operands: EpilogueOperands
    sums: Any


def _run_length(spec: GemmSpec) -> int:
    return spec.tiling.tile_n if spec.tiling.swap else ROWS


class _SummingStores(Stores):
    """Each chunk is read back from its slot, rounded, with a channel to each row of a fragment."""

    def __init__(self, spec: GemmSpec, out: _Outputs) -> None:
        super().__init__(spec, out.operands)
        self.sums, self.pixels = out.sums, out.operands.d.shape[1]

    def store_chunk(self, accumulator: Array, chunk: Chunk, turn: int) -> None:
        super().store_chunk(accumulator, chunk, turn)
        spec, slot, corner = self.spec, self._slot(turn, chunk), self.corner(chunk)
        swap, top = spec.tiling.swap, isa.warp_index() % 4 * 16
        by_channel = slot if swap else slot.T
        held = fragment(slot.dtype, ROWS, chunk.width, "rounded")
        isa.ldmatrix(held[top : top + 16], by_channel[top : top + 16])
        real = lang.let(self.pixels - corner[spec.a_side], "real")
        # A thread's registers, by group of 8 pixels, upper or lower row, and pixel of a pair.
        own = lang.alloc(slot.dtype, chunk.width // 8, 2, 2, over=held)
        with lang.when(real < chunk.width):
            ahead = lang.let(real - isa.lane_index() % 4 * 2)
            for group, h, e in lang.loops("unroll", group=chunk.width // 8, h=2, e=2):
                own[group, h, e] = lang.select(8 * group + e < ahead, own[group, h, e], 0)
        if not swap or chunk.column == 0:
            self.totals = lang.alloc(f32, 2, 2)  # by upper or lower row, and by power
            for h, power in lang.loops("unroll", h=2, power=2):
                self.totals[h, power] = 0
        for group, h, e in lang.loops("unroll", group=chunk.width // 8, h=2, e=2):
            value = lang.let(lang.cast(own[group, h, e], f32))
            self.totals[h, 0] += value
            self.totals[h, 1] += value * value
        isa.schedule_barrier()  # or the assembler holds these across the next chunk, and spills
        if not swap or chunk.column + chunk.width == spec.tiling.tile_n:
            self._write(corner[spec.a_side] // _run_length(spec), corner[spec.b_side] + top)

    def _write(self, run: Value, first_channel: Value) -> None:
        """A quad of lanes has four totals to add up. They trade halves until each has one."""
        lane, totals = isa.lane_index(), self.totals
        h, power = lane // 2 % 2, lane % 2

        def traded(first: Value, second: Value, bit: int) -> Value:
            keeps_first = lane // bit % 2 == 0
            sent = isa.shuffle_xor(lang.select(keeps_first, second, first), bit)
            return lang.let(lang.select(keeps_first, first, second) + sent)

        sums, squares = (traded(totals[0, n], totals[1, n], 2) for n in range(2))
        total = traded(sums, squares, 1)
        quad, member = divmod(lang.let(first_channel + 8 * h + lane // 4), _QUAD)
        with lang.when((quad < self.sums.shape[0]) & (run < self.sums.shape[1])):
            self.sums[quad, run, member, power] = total


class _Convolution(WgmmaKernel):
    name = "conv_moments"
    stores = _SummingStores


@dataclass(frozen=True, slots=True)
class _JoinRuns:
    """A block takes four channels, and deals their runs out to its threads."""

    name: ClassVar[str] = "join_moments"

    def __call__(
        self, sums: Array, mean: Array, variance: Array, pixels: Value, length: Value
    ) -> None:
        isa.launch(sums.shape[0], threads=_THREADS, dependent=True)
        (way, member), ways = divmod(isa.thread_index(), _QUAD), _THREADS // _QUAD
        own, runs = sums[isa.block_index(), :, member], sums.shape[1]
        wait_and_launch_dependents(True)
        first_sum = lang.let(own[0, 0])
        totals = lang.alloc(f32, 2)  # of the deviations from `centre`, and of their squares
        totals[0], totals[1] = 0, 0
        centre = first_sum / lang.cast(lang.minimum(length, pixels), f32)
        for turn in lang.loops(turn=lang.ceil_div(runs, ways * _IN_FLIGHT)):
            held = lang.alloc(f32, _IN_FLIGHT, 2)
            numbers = [(turn * _IN_FLIGHT + n) * ways + way for n in range(_IN_FLIGHT)]
            for n, run in enumerate(numbers):
                move(held[n], own[lang.minimum(run, runs - 1)])
            at = lang.let(centre)
            for n, run in enumerate(numbers):
                with lang.when(run < runs):
                    count = lang.cast(lang.minimum(length, pixels - run * length), f32)
                    deviation = lang.let(held[n, 0] - count * at)
                    totals[0] += deviation
                    totals[1] += held[n, 1] - at * held[n, 0] - at * deviation

        by_warp = lang.alloc(f32, _THREADS // 32, _QUAD, 2, space="shared")
        for bit in 4, 8, 16:
            for power in range(2):
                totals[power] += isa.shuffle_xor(totals[power], bit)
        with lang.when(isa.lane_index() < _QUAD):
            move(by_warp[isa.warp_index(), member], totals)
        isa.sync_threads()
        with lang.when(way == 0):
            for warp, power in lang.loops("unroll", warp=_THREADS // 32 - 1, power=2):
                totals[power] += by_warp[warp + 1, member, power]
            shift, square = (lang.let(totals[n] / lang.cast(pixels, f32)) for n in range(2))
            channel, spread = isa.block_index() * _QUAD + member, lang.let(square - shift * shift)
            mean[channel] = centre + shift
            variance[channel] = lang.select(spread < 0, 0.0, spread)


def candidates(problem: ConvMoments, gpu: Gpu, split_k: int) -> list[Config]:
    try:
        form = _packed_form(problem, gpu)
    except Error:
        return []
    found = settings_for(problem, form, gpu, split_k=1)
    return [wgmma.config_of(replace(settings, direct=False)) for settings in found]


def estimate(problem: ConvMoments, config: Config, gpu: Gpu) -> float:
    form = _packed_form(problem, gpu)
    launch = _launch(problem, form, config, gpu)
    demands, t = demands_of(problem, form, launch, gpu), launch.spec.tiling
    instructions = demands.ending.instructions + _INSTRUCTIONS * t.tile_m * t.tile_n / 1024
    demands = demands._replace(ending=demands.ending._replace(instructions=instructions))
    sums_bytes = 8 * problem.out_channels * problem.gemm_sizes[0] / _run_length(launch.spec)
    return time_us(demands) + LAUNCH_US + memory_us(2 * sums_bytes, gpu)


def plan(problem: ConvMoments, config: Config, operands: Mapping[str, Strided], gpu: Gpu) -> Plan:
    form = canonical_form(problem, operands)
    launch = _launch(problem, form, config, gpu)
    pixels, length = problem.gemm_sizes[0], _run_length(launch.spec)
    shape = problem.out_channels // _QUAD, lang.ceil_div(pixels, length), _QUAD, 2
    sums = Sized(form.scratch("runs", f32, *shape), ("quads", "runs", _QUAD, 2), packed=True)
    out = _Outputs(output_arguments(epilogue_operands(problem, form.outputs), launch.spec), sums)
    main = plan_of(problem, operands, form, launch, gpu, _Convolution, out=out)
    moments = {name: operands[name] for name in problem.outputs[1:]}
    join = step(_JoinRuns(), sums=sums, pixels=pixels, length=length, **moments)
    return replace(main, steps=(*main.steps, join))


def _launch(problem: ConvMoments, form: CanonicalForm, config: Config, gpu: Gpu) -> GemmLaunch:
    s = settings_of(config)
    if s.split_k > 1 or s.direct or s.whole_rows or not (s.swap or s.tile_n % ROWS == 0):
        raise Error(f"moments are taken of whole sums, in slots of {ROWS} channels.")
    return launch_of(problem, form, s, gpu)


@functools.lru_cache(256)
def _packed_form(problem: ConvMoments, gpu: Gpu) -> CanonicalForm:
    wgmma.require_hopper(gpu)
    form = canonical_form(problem, problem.operands())
    form.line_multiple = ROWS
    return form


FAMILIES = {"wgmma": SimpleNamespace(candidates=candidates, estimate=estimate, plan=plan)}
