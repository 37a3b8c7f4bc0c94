"""Copies between any two strided arrays, at the speed of memory.

Tensor cores take only aligned operands that are contiguous the right way. A family repacks any
other into scratch memory first, and may repack its result afterwards.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, NamedTuple

from warploom import isa, lang
from warploom.ir.dtypes import u32, u64
from warploom.lang import Array, Value
from warploom.library import Gpu
from warploom.library.launching import (
    Contiguous,
    contiguous_if,
    has_dependent_launch,
    step,
)
from warploom.library.plan import Step, Strided, can_skew, vector_length
from warploom.library.problem import MAX_SIZE
from warploom.library.roofline import LAUNCH_US, memory_us
from warploom.tile.indexing import Box, within
from warploom.tile.pipeline import wait_and_launch_dependents
from warploom.tile.vectors import VECTOR_BYTES, load_or_zero, move, phase_of

THREADS = 256
_TILE_BYTES = 128  # a transposed tile's side: one line of the cache
_LEAST_TRANSPOSED = 16  # below this side most of a tile is empty, and the cache gathers as well


@dataclass(frozen=True, slots=True)
class Copy:
    """`dst[i + offset] = src[i]`, converted to the type of `dst`; the rest of `dst` becomes zero.

    The arrays have the same rank. `offset` has a number for each axis, or none.
    """

    src: Strided
    dst: Strided
    offset: tuple[int, ...] = ()


def repack(src: Strided, dst: Strided, gpu: Gpu, offset: Sequence[int] = ()) -> Step:
    """The launch of one `Copy`. `dst` is not empty."""
    return repack_all([Copy(src, dst, tuple(offset))], gpu)[0]


def repack_all(copies: Sequence[Copy], gpu: Gpu) -> tuple[Step, ...]:
    """One launch for all the copies, none of which reads what another writes; or none for none."""
    simplified = [_simplified(copy) for copy in copies if 0 not in copy.dst.shape]
    if not simplified:
        return ()
    movers, jobs = zip(*(_Transpose.of(copy) or _Runs.of(copy) for copy in simplified), strict=True)
    return (step(_Repack(movers, has_dependent_launch(gpu)), jobs=jobs),)


def zeroing(array: Strided) -> Copy:
    """The copy that sets all of an array to zero."""
    return Copy(replace(array, shape=(0,) * len(array.shape)), array)


def repack_us(bytes_moved: int, gpu: Gpu) -> float:
    """The time that a repacking launch adds, for the bytes that it reads and writes."""
    return 0.8 * LAUNCH_US + memory_us(bytes_moved, gpu)


class _Job(NamedTuple):
    """One copy's kernel parameters. A phase is the first element's place in its 16 bytes."""

    src: Any
    dst: Any
    blocks: Any
    box: Box
    offset: tuple[Any, ...]  # None along an axis that has none
    src_phase: Any = None
    dst_phase: Any = None

    def source(self, indices: Sequence[Value]) -> list[Value]:
        pairs = zip(indices, self.offset, strict=True)
        return [index if offset is None else index - offset for index, offset in pairs]


@dataclass(frozen=True, slots=True)
class _Runs:
    """Each thread writes a few aligned runs of `length` elements along the last axis.

    It `reads` a run as one vector, element by element, or "skewed": as the two aligned vectors
    that hold it, shifted into place. The rows of a `ragged` destination start anywhere, so each
    is cut at the 16-byte boundaries of memory, and not at multiples of `length`.
    """

    length: int
    reads: Literal["vector", "elements", "skewed"]
    ragged: bool

    @staticmethod
    def of(copy: Copy) -> tuple["_Runs", _Job]:
        src, dst, columns = copy.src, copy.dst, copy.dst.shape[-1]
        full = VECTOR_BYTES // dst.dtype.size_bytes
        length = min(vector_length(dst), 1 << (columns - 1).bit_length())
        ragged = length < full and can_skew(dst)
        length = full if ragged else length
        reads: Literal["vector", "elements", "skewed"] = "elements"
        if src.dtype == dst.dtype and length > 1:
            if not ragged and vector_length(src, -1, copy.offset[-1]) >= length:
                reads = "vector"
            elif length == full and can_skew(src):
                reads = "skewed"
        extents = (*dst.shape[:-1], lang.ceil_div(columns + ragged * (length - 1), length))
        runs = _Runs(length, reads, ragged)
        return runs, _Job(
            src=contiguous_if(reads != "elements" or src.strides[-1] == 1, src),
            dst=contiguous_if(length > 1, dst),
            blocks=lang.ceil_div(math.prod(extents), THREADS * runs.count),
            box=Box.of(extents),
            offset=tuple(offset or None for offset in copy.offset),
            src_phase=src.offset % full if reads == "skewed" else None,
            dst_phase=dst.offset % full if ragged else None,
        )

    @property
    def count(self) -> int:
        return 2 if self.length > 2 else 4

    def __call__(self, block: Value, job: _Job) -> None:
        src, dst = job.src, job.dst
        length, pending = self.length, []
        for turn in range(self.count):  # every load starts before the first store waits for one
            place = turn * THREADS + isa.thread_index()
            exists, (*row, run) = job.box.point(block, THREADS * self.count, place)
            first = run * length
            if self.ragged:
                first = lang.let(first - phase_of(dst, [*row, 0], job.dst_phase))
            source = job.source([*row, first])
            window = lang.alloc(dst.dtype, length * (2 if self.reads == "skewed" else 1))
            skew = self._load(window, src, source, exists, job.src_phase)
            pending.append((exists, row, first, window, skew))

        for exists, row, first, window, skew in pending:
            if skew is not None:
                _shift_down(window, skew * dst.dtype.size_bytes)
            with lang.when(exists):
                with lang.when((first >= 0) & (first + length <= dst.shape[-1])):
                    move(dst[*row, first : first + length], window[:length])
                with lang.otherwise():
                    for i in lang.loops("unroll", i=length):
                        with lang.when((first + i >= 0) & (first + i < dst.shape[-1])):
                            dst[*row, first + i] = window[i]

    def _load(
        self, window: Array, src: Array, source: list[Value], exists: Value, phase: Value | None
    ) -> Value | None:
        """Fills the window. If the run does not start it, returns where the run does start."""
        *row, first = source
        (span,), in_row = window.shape, lang.let(exists & within(src, row))

        def by_element() -> None:
            for i in lang.loops("unroll", i=span):
                inside = in_row & (i < self.length) & (first + i >= 0) & (first + i < src.shape[-1])
                window[i] = lang.select(inside, lang.cast(src[*row, first + i], window.dtype), 0)

        if self.reads == "elements":
            by_element()
            return None
        skew = None if phase is None else lang.let(phase_of(src, source, phase))
        start = first if skew is None else lang.let(first - skew)
        whole = lang.let(in_row & (start >= 0) & (start + span <= src.shape[-1]))
        with lang.when(whole):
            move(window, src[*row, start : start + span])
        with lang.otherwise():
            by_element()
        return None if skew is None else lang.select(whole, skew, 0)


@dataclass(frozen=True, slots=True)
class _Transpose:
    """Each block turns one square tile of the last two axes, through shared memory.

    The source is contiguous along the first of the two, and is read in vectors of `read`
    elements; the destination along the second, and is written in vectors of `written`.
    """

    read: int
    written: int

    @staticmethod
    def of(copy: Copy) -> tuple["_Transpose", _Job] | None:
        last = len(copy.dst.shape) - 1
        axis = next((i for i in reversed(range(last)) if copy.src.strides[i] == 1), None)
        if axis is None or copy.src.strides[last] == 1 or copy.src.dtype != copy.dst.dtype:
            return None
        copy = _permuted(copy, [*(i for i in range(last) if i != axis), axis, last])
        src, dst = copy.src, copy.dst
        if dst.strides[-1] != 1 or min(src.shape[-2:]) < _LEAST_TRANSPOSED:
            return None
        side = _TILE_BYTES // dst.dtype.size_bytes
        extents = (*dst.shape[:-2], *(lang.ceil_div(size, side) for size in dst.shape[-2:]))
        read = vector_length(src, -2, src.shape[-2], copy.offset[-2])
        return _Transpose(read, vector_length(dst, -1, dst.shape[-1])), _Job(
            src=Contiguous(src, -2),
            dst=Contiguous(dst),
            blocks=math.prod(extents),
            box=Box.of(extents),
            offset=tuple(offset or None for offset in copy.offset),
        )

    def __call__(self, block: Value, job: _Job) -> None:
        src, dst = job.src, job.dst
        side, piece = (size // dst.dtype.size_bytes for size in (_TILE_BYTES, VECTOR_BYTES))
        _, (*outer, down, across) = job.box.point(block)
        *plane, top, left = job.source([*outer, down * side, across * side])
        tile = lang.alloc(dst.dtype, side, side // piece, piece, space="shared")

        def line(i: Any, j: Any, length: int) -> Array:
            # Lanes that gather different vectors of one output row then use different banks.
            swizzled = (i // piece) ^ (j // self.written % (side // piece))
            first = i // length % (piece // length) * length
            return tile[j, swizzled, first : first + length]

        def place(turn: Any, length: int) -> tuple[Value, Value]:
            number, runs = turn * THREADS + isa.thread_index(), side // length
            return lang.let(number // runs, "major"), lang.let(number % runs * length, "minor")

        loads = side * side // (THREADS * self.read)
        at_once = min(loads, 8)
        for batch in lang.loops(batch=loads // at_once):
            held = lang.alloc(src.dtype, at_once, self.read)
            places = [place(batch * at_once + turn, self.read) for turn in range(at_once)]
            for turn, (j, i) in enumerate(places):
                column = src[*plane, top + i : top + i + self.read, left + j]
                load_or_zero(held[turn], column, within(src, [*plane, top + i, left + j]))
            for turn, (j, i) in enumerate(places):
                move(line(i, j, self.read), held[turn])
        isa.sync_threads()
        for store in lang.loops(store=side * side // (THREADS * self.written)):
            i, j = place(store, self.written)
            row, first = down * side + i, across * side + j
            with lang.when((row < dst.shape[-2]) & (first < dst.shape[-1])):
                run = lang.alloc(dst.dtype, self.written)
                for step_along in lang.loops("unroll", e=self.written):
                    run[step_along] = line(i, j + step_along, 1)[0]
                move(dst[*outer, row, first : first + self.written], run)


@dataclass(frozen=True, slots=True)
class _Repack:
    """The movers share the grid, each taking the next stretch of blocks."""

    name: ClassVar[str] = "repack"

    movers: tuple[_Runs | _Transpose, ...]
    dependent: bool

    def __call__(self, jobs: Sequence[_Job]) -> None:
        isa.launch(sum(job.blocks for job in jobs), threads=THREADS, dependent=self.dependent)
        wait_and_launch_dependents(self.dependent)
        block = isa.block_index()
        for mover, job in zip(self.movers, jobs, strict=True):
            with lang.when((block >= 0) & (block < job.blocks)):
                mover(block, job)
            block = block - job.blocks


def _simplified(copy: Copy) -> Copy:
    """The same copy in the destination's memory order, with as few axes as will do."""
    src, dst = copy.src, copy.dst
    offset = copy.offset or (0,) * len(dst.shape)
    assert len(src.shape) == len(dst.shape) == len(offset), "a copy keeps the rank"
    axes = list(zip(src.shape, dst.shape, offset, src.strides, dst.strides, strict=True))
    axes = [axis for axis in axes if axis[:3] != (1, 1, 0)] or [(1, 1, 0, 1, 1)]
    axes.sort(key=lambda axis: (axis[1] > 1, -abs(axis[4])))
    merged = axes[:1]
    for inner in axes[1:]:
        outer, size = merged[-1], inner[1]
        nested = inner[:3] == (size, size, 0) and outer[3:] == (inner[3] * size, inner[4] * size)
        if nested and max(outer[0], outer[1], abs(outer[2])) * size <= MAX_SIZE:
            merged[-1] = (outer[0] * size, outer[1] * size, outer[2] * size, inner[3], inner[4])
        else:
            merged.append(inner)
    src_shape, dst_shape, offset, src_strides, dst_strides = zip(*merged, strict=True)
    return Copy(
        replace(src, shape=src_shape, strides=src_strides),
        replace(dst, shape=dst_shape, strides=dst_strides),
        offset,
    )


def _permuted(copy: Copy, order: Sequence[int]) -> Copy:
    offset = tuple(copy.offset[axis] for axis in order)
    return Copy(copy.src.permuted(*order), copy.dst.permuted(*order), offset)


def _shift_down(window: Array, count_bytes: Value) -> None:
    """Moves 16 bytes of a 32-byte window to its start. Registers cannot be indexed at run time."""
    words, count = lang.alloc(u32, 8, over=window), lang.let(count_bytes)
    held = [words[i] for i in range(8)]
    for jump in (2, 1):
        jumps = (count & (4 * jump)) != 0
        pairs = zip(held, held[jump:], strict=False)
        held = [lang.let(lang.select(jumps, high, low), "word") for low, high in pairs]
    for i in range(4):
        both = lang.cast(held[i + 1], u64) << 32 | lang.cast(held[i], u64)
        words[i] = held[i] if window.dtype.size_bytes == 4 else both >> (count & 3) * 8
