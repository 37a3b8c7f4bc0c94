"""Batched dot products, which are all memory traffic: wide loads, and many of them in flight."""

import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

from warploom import isa, lang
from warploom.errors import Error
from warploom.ir.dtypes import f32
from warploom.isa.fragments import accumulator_layout
from warploom.lang import Array, Value
from warploom.library import Config, Gpu
from warploom.library.launching import contiguous_if, has_dependent_launch, step
from warploom.library.plan import Plan, Step, Strided, can_skew, vector_length
from warploom.library.roofline import LAUNCH_US, memory_us, slowest
from warploom.library.settings import as_config, read_settings
from warploom.operators.dot.problem import Dot
from warploom.tile.epilogue import Epilogue, EpilogueOperands, linear_combination
from warploom.tile.pipeline import wait_and_launch_dependents
from warploom.tile.vectors import (
    VECTOR_BYTES,
    all_reduce,
    load_or_zero,
    move,
    multiply_vectors,
    phase_of,
    widen,
    words_of,
)

_LANES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)
_UNROLLS = (1, 2, 4, 8)
_MOST_SPLITS = 4096
_ROUND_TRIP_US = 0.65  # of a load that misses L2
_START_US = 1.1
_THREADS_PER_SM = 2048


@dataclass(frozen=True, slots=True)
class Settings:
    """`lanes` threads share a row, and each has `unroll` vectors of each operand in flight.

    With `split_k` above 1 that many blocks share a row too, and a second kernel adds their sums.
    With `prefetch`, a block asks L2 for its first vectors while the kernel before still runs.
    With `mma`, the tensor cores multiply whole vectors, which spares FP8 most of its conversions.
    """

    lanes: int = 32
    unroll: int = 4
    threads: int = 256
    split_k: int = 1
    prefetch: bool = True
    mma: bool = False


_ADDING = Settings(lanes=32, unroll=8, threads=128, prefetch=False)


def candidates(problem: Dot, gpu: Gpu, split_k: int) -> list[Config]:
    vectors, found = max(1, _vectors(problem)), []
    for lanes, unroll in itertools.product(_LANES, _UNROLLS):
        span = lanes * unroll
        # Few lanes read short pieces of memory, which is only worth it on short rows.
        if span >= 2 * vectors or (lanes < 32 and 2 * span < vectors):
            continue
        threads = max(lanes, 128 if problem.m * lanes < 256 * gpu.sms else 256)
        blocks = max(1, lang.ceil_div(problem.m, threads // lanes))
        wanted = {gpu.sms * per_sm // blocks for per_sm in (1, 2, 4, 8)} if lanes == 256 else set()
        splits = {1} | {count for count in wanted if 1 < count <= vectors // span}
        for count in {split_k} if split_k else splits:
            found.append(Settings(lanes, unroll, threads, split_k=count))
    if problem.a.is_fp8:
        found += [replace(settings, mma=True) for settings in found if settings.lanes >= 4]
    return [as_config("dot", settings) for settings in found]


def variants(problem: Dot, config: Config, gpu: Gpu) -> list[Config]:
    settings = _settings(config)
    sizes = (threads for threads in (128, 256, 512) if threads >= settings.lanes)
    return [as_config("dot", replace(settings, threads=threads)) for threads in sizes]


def estimate(problem: Dot, config: Config, gpu: Gpu) -> float:
    settings = _settings(config)
    if settings.mma and (settings.lanes < 4 or problem.a == f32):
        raise Error("mma needs at least 4 lanes for a row, and elements of at most 16 bits.")
    lanes, unroll, splits = settings.lanes, settings.unroll, settings.split_k
    blocks = lang.ceil_div(problem.m, settings.threads // lanes) * splits
    turns = max(1, math.ceil(_vectors(problem) / (lanes * unroll * splits)))
    resident = _THREADS_PER_SM // (settings.threads * max(1, unroll // 2))
    waves = max(1.0, blocks / (gpu.sms * resident))
    waiting = waves * turns * _ROUND_TRIP_US
    # One SM draws at most about twice its share of the card's bandwidth.
    busiest = math.ceil(blocks / gpu.sms) / max(blocks, 1) * gpu.sms / 2
    streaming = memory_us(problem.bytes_moved, gpu, efficiency=1) * max(1.0, busiest)
    if _by_element(problem):
        streaming *= 1.2 if problem.a.size_bytes > 1 else 1.6
    elif lanes < 4 and _vectors(problem) > lanes:
        streaming *= 1.1
    # Long-lived blocks leave a ragged end, and short-lived ones cannot start fast enough.
    streaming *= 0.93 + 0.015 * abs(math.log2(turns * unroll**1.5 / 2) + 0.5 * (turns == 1))
    adding = math.log2(lanes) * (0.01 + 0.002 * waves) + 0.05 * (lanes > 32) + 0.01 * unroll
    adding += 0.15 - 0.02 * streaming if settings.mma else 0
    second = 0.6 * LAUNCH_US * (splits > 1)
    return _START_US + slowest(waiting, streaming) + adding + second


def plan(problem: Dot, config: Config, operands: Mapping[str, Strided], gpu: Gpu) -> Plan:
    settings, a, b, d = _settings(config), operands["a"], operands["b"], operands["d"]
    scale_a, scale_b = operands.get("scale_a"), operands.get("scale_b")
    out = EpilogueOperands(d.with_axis(1, 1, 1), scale_a=scale_a, scale_b=scale_b)
    if settings.split_k == 1:
        return Plan((_launch(settings, (a, b), out, gpu),))
    partial = Strided.packed("partial", f32, d.shape[0], settings.split_k)
    steps = (
        _launch(settings, (a, b), EpilogueOperands(partial), gpu),
        _launch(_ADDING, (partial,), out, gpu),
    )
    return Plan(steps, {"partial": math.prod(partial.shape) * f32.size_bytes})


def _launch(
    settings: Settings, factors: Sequence[Strided], out: EpilogueOperands, gpu: Gpu
) -> Step:
    first, splits = factors[0], out.d.shape[1]
    length = min(map(vector_length, factors)) if len(factors) > 1 else 1
    full, phase = VECTOR_BYTES // first.dtype.size_bytes, None
    phases = {(x.offset % full, x.strides[0] % full * (x.shape[0] > 1)) for x in factors}
    if length < full and len(factors) > 1 and len(phases) == 1 and all(map(can_skew, factors)):
        length, phase = full, first.offset % full
    turns = lang.ceil_div(first.shape[1] // length, settings.lanes * settings.unroll)
    mma = settings.mma and length == full
    return step(
        _Kernel(
            settings.lanes,
            settings.unroll,
            settings.threads,
            length,
            mma,
            has_dependent_launch(gpu),
        ),
        factors=tuple(contiguous_if(length > 1, factor) for factor in factors),
        out=out,
        turns=_Turns(*divmod(turns, splits)),
        prefetching_blocks=settings.prefetch * gpu.sms * _THREADS_PER_SM // settings.threads,
        phase=phase,
    )


class _Turns(NamedTuple):
    least: Any
    longer_splits: Any  # how many splits take one more


@dataclass(frozen=True, slots=True)
class _Kernel:
    """`d[i, split]` is the sum of `a[i] * b[i]`, or of `a[i]` alone, over that split's turns.

    A turn is `lanes * unroll` vectors of `length` elements, and the splits take them in rotation.
    With a `phase`, rows start anywhere, but alike in both: vectors begin after each row's head.
    """

    name: ClassVar[str] = "dot"

    lanes: int
    unroll: int
    threads: int
    length: int
    mma: bool
    dependent: bool

    def __call__(
        self,
        factors: Sequence[Array],
        out: EpilogueOperands,
        turns: _Turns,
        prefetching_blocks: Value,
        phase: Value | None = None,
    ) -> None:
        d, rows_per_block = out.d, self.threads // self.lanes
        blocks = lang.ceil_div(d.shape[0], rows_per_block)
        isa.launch(blocks, d.shape[1], threads=self.threads, dependent=self.dependent)
        number = isa.block_index() * rows_per_block + isa.thread_index() // self.lanes
        row = _Row(self, number, factors, out, phase)
        if self.dependent:
            with lang.when(isa.block_index() < prefetching_blocks):
                opening = row.runs(0)
                with lang.when(opening[-1][0]):
                    for source in itertools.chain(*(sources for _, sources in opening)):
                        isa.prefetch(source)
        wait_and_launch_dependents(self.dependent)
        row.add_up(turns)


class _Row:
    """One thread's part of one row."""

    def __init__(
        self,
        kernel: _Kernel,
        row: Value,
        factors: Sequence[Array],
        out: EpilogueOperands,
        phase: Value | None,
    ) -> None:
        self.kernel, self.row, self.factors = kernel, lang.let(row, "row"), factors
        self.out, self.d = out, out.d
        self.lane, self.split = isa.thread_index() % kernel.lanes, isa.block_index("y")
        self.exists, self.depth = self.row < out.d.shape[0], self.factors[0].shape[1]
        self.head: Value | int = 0
        if phase is not None:
            phase = phase_of(self.factors[0], [self.row, 0], phase)
            self.head = lang.let(-phase % kernel.length, "head")
        count = lang.select(self.exists, (self.depth - self.head) // kernel.length, 0)
        self.vectors = lang.let(count, "vectors")

    def runs(self, turn: Value | int) -> list[tuple[Value, list[Array]]]:
        """For each of this thread's vectors, whether it exists, and where in each factor."""
        lanes, unroll, length = self.kernel.lanes, self.kernel.unroll, self.kernel.length
        first = lang.let((turn * self.d.shape[1] + self.split) * (unroll * lanes) + self.lane)
        starts = (self.head + (first + i * lanes) * length for i in range(unroll))
        return [
            (
                first + i * lanes < self.vectors,
                [x[self.row, at : at + length] for x in self.factors],
            )
            for i, at in enumerate(starts)
        ]

    def add_up(self, turns: _Turns) -> None:
        kernel = self.kernel
        scale_a, scale_b = (
            array and lang.let(lang.select(self.exists, array[self.row], 0), "scale")
            for array in (self.out.scale_a, self.out.scale_b)
        )
        self.sums = sums = lang.alloc(f32, 4)
        for i in range(4):
            sums[i] = 0
        longer = lang.select(self.split < turns.longer_splits, 1, 0)
        for turn in lang.loops(turn=turns.least + longer):
            self._add_vectors(self._load(turn))
        self._add_ends()
        own = (sums[0] + sums[1]) + (sums[2] + sums[3])
        total = all_reduce(own, operator.add, kernel.lanes, kernel.threads)
        with lang.when(self.exists & (self.lane == 0)):
            scaled = linear_combination(total, scale_a=scale_a, scale_b=scale_b)
            self.d[self.row, self.split] = Epilogue(self.d.dtype)(scaled)

    def _load(self, turn: Value) -> list[Array]:
        shape, wanted = (self.kernel.unroll, self.kernel.length), self.runs(turn)
        held = [lang.alloc(x.dtype, *shape, name="held") for x in self.factors]
        # With no guard between them, the loads share one address and differ by constants.
        with lang.when(wanted[-1][0]):
            for i, (_, sources) in enumerate(wanted):
                for registers, source in zip(held, sources, strict=True):
                    move(registers[i], source)
        with lang.otherwise():
            for i, (exists, sources) in enumerate(wanted):
                for registers, source in zip(held, sources, strict=True):
                    load_or_zero(registers[i], source, exists)
        return held

    def _add_vectors(self, held: list[Array]) -> None:
        if self.kernel.mma:
            self._add(0, _quad_sum(*held))
            return
        for i in range(self.kernel.unroll):
            for j, values in enumerate(zip(*(widen(x[i]) for x in held), strict=True)):
                self._add(i + j, *values)

    def _add_ends(self) -> None:
        """The elements before the first whole vector, and after the last."""
        lanes, length, head = self.kernel.lanes, self.kernel.length, self.head
        left_over = head + (self.depth - head) % length
        with lang.when((self.lane < left_over) & self.exists & (self.split == 0)):
            for rest in lang.loops(rest=lang.ceil_div(left_over - self.lane, lanes)):
                number = rest * lanes + self.lane
                k = lang.let(lang.select(number < head, number, number + self.vectors * length))
                self._add(0, *(x[self.row, k] for x in self.factors))

    def _add(self, i: int, x: Value, y: Value | float = 1.0) -> None:
        self.sums[i % 4] = lang.fma(x, y, self.sums[i % 4])


def _quad_sum(x: Array, y: Array) -> Value:
    """The sum of products of four neighbouring threads, in one of them, and zero in the others."""
    sums = lang.alloc(f32, 16, 8, space="fragment", layout=accumulator_layout(8, rows=16))
    for i, j in isa.elements(sums):
        sums[i, j] = 0.0
    lefts, rights = words_of(x), words_of(y)
    for u in lang.loops("unroll", u=x.shape[0]):
        multiply_vectors(sums, lefts[u : u + 1], rights[u], x.dtype, y.dtype)
    own, quad = lang.alloc(f32, 4, over=sums), isa.lane_index() // 4
    diagonal = lang.select(quad % 2 == 0, own[0], own[1])
    return lang.select(isa.lane_index() % 4 == quad // 2, diagonal, 0)


def _vectors(problem: Dot) -> int:
    return problem.k if _by_element(problem) else problem.k * problem.a.size_bytes // VECTOR_BYTES


def _by_element(problem: Dot) -> bool:
    """A guess at what the strides will allow. Packed rows of an odd length still take vectors."""
    row_bytes = problem.k * problem.a.size_bytes
    odd = problem.unaligned == "ab" and row_bytes % VECTOR_BYTES and row_bytes > 128
    return bool(problem.unaligned and not odd)


def _settings(config: Config) -> Settings:
    settings = read_settings(
        Settings,
        config,
        lanes=_LANES,
        unroll=_UNROLLS,
        threads=(64, 128, 256, 512),
        split_k=range(1, _MOST_SPLITS + 1),
    )
    if settings.lanes > settings.threads:
        raise Error(f"{settings.lanes} lanes do not fit in a block of {settings.threads} threads.")
    return settings
