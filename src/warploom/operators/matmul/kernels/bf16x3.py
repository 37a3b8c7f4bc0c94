"""Float32 as three bfloat16 pieces, whose products tensor cores can sum to float32 accuracy."""

import math
from dataclasses import dataclass
from typing import ClassVar

from warploom import isa, lang
from warploom.ir.dtypes import bf16, f32, i32, u32
from warploom.lang import Array, Value
from warploom.library import Gpu
from warploom.library.launching import Contiguous, contiguous_if, has_dependent_launch, step
from warploom.library.plan import Step, Strided, vector_length
from warploom.tile.indexing import Box
from warploom.tile.pipeline import wait_and_launch_dependents
from warploom.tile.vectors import all_reduce, move

_THREADS, _RUNS, _LENGTH = 512, 2, 4
_BLOCKS_PER_SM = 3
# The last bit of a float32 is 23 binades below its first. From here up, every piece is normal.
_LEAST_BITS = (1 + 23) << 23
_INFINITY_BITS = 0xFF << 23


def flag_count(dst: Strided, gpu: Gpu) -> int:
    """How many flags `split` writes for this destination."""
    return max(1, min(_groups(dst), _BLOCKS_PER_SM * gpu.sms))


def split(src: Strided, dst: Strided, flags: Strided, gpu: Gpu) -> Step:
    """Writes the high, middle and low pieces of `src`, which add up to it exactly.

    `src` is float32 [batch, rows, columns], with any strides, and is read fastest along its last
    axis. `dst` is bfloat16 [3, batch, rows, padded columns]: not empty, its rows aligned and a
    multiple of 4 long, and zero past the columns of `src`. Each of the i32 `flags` is written, and
    some flag is not 0 if a value is infinite, NaN, or so small that a piece would underflow.
    """
    assert vector_length(dst, -1, dst.shape[-1]) >= _LENGTH, "the pieces' rows are aligned"
    aligned = vector_length(src) == _LENGTH
    return step(
        _Split(aligned, has_dependent_launch(gpu)),
        src=contiguous_if(aligned, src),
        dst=Contiguous(dst),
        flags=flags,
        groups=_groups(dst),
        runs=Box.of((*dst.shape[1:3], dst.shape[3] // _LENGTH)),
    )


def _groups(dst: Strided) -> int:
    return lang.ceil_div(math.prod(dst.shape[1:]), _THREADS * _RUNS * _LENGTH)


@dataclass(frozen=True, slots=True)
class _Split:
    """There is a block for each flag, and the blocks take groups of runs in rotation."""

    name: ClassVar[str] = "split_pieces"

    aligned: bool
    dependent: bool

    def __call__(self, src: Array, dst: Array, flags: Array, groups: Value, runs: Box) -> None:
        (blocks,), block = flags.shape, isa.block_index()
        isa.launch(blocks, threads=_THREADS, dependent=self.dependent, blocks_per_sm=_BLOCKS_PER_SM)
        wait_and_launch_dependents(self.dependent)
        lost = lang.alloc(i32)
        lost[()] = 0
        for turn in lang.loops(turn=lang.ceil_div(groups - block, blocks)):
            pending = []
            for run in range(_RUNS):
                place = run * _THREADS + isa.thread_index()
                exists, at = runs.point(turn * blocks + block, _THREADS * _RUNS, place)
                at[2] *= _LENGTH
                pending.append((exists, at, self._load(src, exists, *at)))
            for exists, (batch, row, first), values in pending:
                pieces = lang.alloc(bf16, 3, _LENGTH)
                for i in lang.loops("unroll", i=_LENGTH):
                    lost[()] |= lang.select(_cut(values[i], pieces[:, i]), 0, 1)
                with lang.when(exists):
                    for piece in range(3):
                        move(dst[piece, batch, row, first : first + _LENGTH], pieces[piece])
        flag = all_reduce(lost[()], lambda x, y: x | y, _THREADS, _THREADS)
        with lang.when(isa.thread_index() == 0):
            flags[block] = flag

    def _load(self, src: Array, exists: Value, batch: Value, row: Value, first: Value) -> Array:
        values, columns = lang.alloc(f32, _LENGTH), src.shape[2]

        def by_element() -> None:
            for i in lang.loops("unroll", i=_LENGTH):
                inside = exists & (first + i < columns)
                values[i] = lang.select(inside, src[batch, row, first + i], 0)

        if not self.aligned:
            by_element()
            return values
        with lang.when(exists & (first + _LENGTH <= columns)):
            move(values, src[batch, row, first : first + _LENGTH])
        with lang.otherwise():
            by_element()
        return values


def _cut(x: Value, pieces: Array) -> Value:
    """Sets the three pieces, and returns whether they carry `x`."""
    bits = lang.let(lang.bitcast(x, u32))
    # The high piece is truncated, because rounding could take a finite value to infinity.
    high = lang.let(lang.bitcast(bits & 0xFFFF0000, f32))
    rest = lang.let(x - high)
    middle = lang.let(lang.cast(rest, bf16))
    pieces[0], pieces[1], pieces[2] = high, middle, rest - middle
    size = lang.let(bits & 0x7FFFFFFF)
    return (size == 0) | ((size >= _LEAST_BITS) & (size < _INFINITY_BITS))
