"""The two ends of an expert layer: sorting tokens by expert, and adding up each token's results.

An *assignment* is one token's choice of one expert, numbered `token * top + choice`.
"""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

from warploom import isa, lang
from warploom.ir.dtypes import f32, i32, u32
from warploom.lang import Array, Value
from warploom.library import Gpu
from warploom.library.launching import Sized, contiguous_if, has_dependent_launch, step
from warploom.library.plan import Step, Strided, vector_length
from warploom.tile.indexing import Box, Divisor
from warploom.tile.pipeline import wait_and_launch_dependents
from warploom.tile.vectors import all_reduce, load_or_zero, move, widen

_IN_FLIGHT = 8  # loads that a thread starts before it uses any
_COMBINING_THREADS = 128


class Routing(NamedTuple):
    """The assignments in order of expert, and of number within one. All three are int32.

    `offsets` has each expert's end. `assignments` and `tokens` say which is in each place, up to
    the last offset: one whose expert does not exist has no place.
    """

    offsets: Any
    assignments: Any
    tokens: Any

    @staticmethod
    def of(experts: int, rows: int) -> "Routing":
        """In scratch memory."""
        sizes = zip(Routing._fields, (experts, rows, rows), strict=True)
        return Routing(*(Strided.packed(name, i32, size) for name, size in sizes))

    @property
    def placed(self) -> Value:
        """In a kernel, how many assignments have a place."""
        return self.offsets[self.offsets.shape[0] - 1]


def sort_by_expert(experts: Strided, routing: Routing, gpu: Gpu) -> Step:
    """`experts` is [token, choice]."""
    (tokens, top), (token_stride, stride) = experts.shape, experts.strides
    if tokens == 1 or token_stride == top * stride:  # then finding a choice takes no division
        experts = replace(experts, shape=(tokens * top,), strides=(stride,))
    kernel = _Sort(4 if tokens * top <= 1024 else 32, has_dependent_launch(gpu))
    choices = contiguous_if(stride == 1, experts)
    return step(kernel, experts=choices, top=Divisor.of(top), routing=routing)


@dataclass(frozen=True, slots=True)
class _Sort:
    """A counting sort with a block for each expert, so that no block waits for another.

    Each reads all the assignments twice: to count those that come before its own, and to place its
    own. A warp takes a contiguous run of them, which keeps the sort stable.
    """

    name: ClassVar[str] = "sort_by_expert"

    warps: int
    dependent: bool

    def __call__(self, experts: Array, top: Divisor, routing: Routing) -> None:
        isa.launch(routing.offsets.shape[0], threads=32 * self.warps, dependent=self.dependent)
        own, warp, lane = isa.block_index(), isa.warp_index(), isa.lane_index()
        wait_and_launch_dependents(self.dependent)

        earlier, equal = lang.alloc(i32), lang.alloc(i32)
        earlier[()] = equal[()] = 0
        for _, expert in self._assignments(experts, top):
            earlier[()] += lang.cast((expert >= 0) & (expert < own), i32)
            equal[()] += lang.cast(expert == own, i32)
        by_warp = lang.alloc(i32, 2, self.warps, space="shared")
        totals = _warp_sum(earlier[()]), _warp_sum(equal[()])
        with lang.when(lane == 0):
            by_warp[0, warp], by_warp[1, warp] = totals
        isa.sync_threads()

        before = lang.select(lane < self.warps, by_warp[0, lane], 0)
        place = lang.alloc(i32)
        place[()] = _warp_sum(before + lang.select(lane < warp, by_warp[1, lane], 0))
        with lang.when(isa.thread_index() == 32 * self.warps - 1):
            routing.offsets[own] = place[()] + totals[1]
        with lang.when(totals[1] > 0):
            for number, expert in self._assignments(experts, top):
                matches = isa.ballot(expert == own)
                with lang.when(expert == own):
                    lower_lanes = (lang.cast(1, u32) << lane) - 1
                    at = lang.let(place[()] + isa.popcount(matches & lower_lanes))
                    routing.assignments[at], routing.tokens[at] = number, top.divmod(number)[0]
                place[()] += isa.popcount(matches)

    def _assignments(self, experts: Array, top: Divisor) -> Iterator[tuple[Value, Value]]:
        """A traced loop over this warp's, 32 at a time: the number and the expert."""
        count = math.prod(experts.shape)
        turns = lang.ceil_div(count, 32 * _IN_FLIGHT * self.warps)
        for turn in lang.loops(turn=turns):
            first = lang.let((isa.warp_index() * turns + turn) * _IN_FLIGHT * 32 + isa.lane_index())
            loaded = []
            for number in (first + 32 * n for n in range(_IN_FLIGHT)):
                place = top.divmod(number) if experts.ndim == 2 else number
                loaded.append((number, lang.let(lang.select(number < count, experts[place], -1))))
            yield from loaded


def _warp_sum(value: Value) -> Value:
    return all_reduce(value, operator.add, 32, 32)


def combine(
    results: Strided, experts: Strided, weights: Strided | None, d: Strided, count: int, gpu: Gpu
) -> Step:
    """`d[token]` is the sum of `weights[token, choice] * results[token, choice]`, in order of
    choice, over those of the `experts` that are among the `count` that exist. With no `weights`
    it is the plain sum.

    No kernel that may still be running writes `experts` or `weights`.
    """
    length = vector_length(results, -1, d.shape[1])
    wide_store = length > 1 and vector_length(d) >= min(length, 16 // d.dtype.size_bytes)
    at_once = next(n for n in (2, 4, _IN_FLIGHT) if n >= min(experts.shape[1], _IN_FLIGHT))
    extents = (d.shape[0], d.shape[1] // length)
    return step(
        _Combine(length, at_once, wide_store, has_dependent_launch(gpu)),
        results=contiguous_if(length > 1, results),
        experts=Sized(experts, ("tokens", "top"), constant=True),
        weights=weights and Sized(weights, ("tokens", "top"), constant=True),
        d=contiguous_if(wide_store, d),
        count=count,
        runs=Box.of(extents),
        blocks=lang.ceil_div(math.prod(extents), _COMBINING_THREADS),
    )


@dataclass(frozen=True, slots=True)
class _Combine:
    """A thread has a run of `length` outputs, and loads so many choices' results `at_once`."""

    name: ClassVar[str] = "combine_experts"

    length: int
    at_once: int
    wide_store: bool
    dependent: bool

    def __call__(
        self,
        results: Array,
        experts: Array,
        d: Array,
        count: Value,
        runs: Box,
        blocks: Value,
        weights: Array | None = None,
    ) -> None:
        length, top = self.length, experts.shape[1]
        isa.launch(blocks, threads=_COMBINING_THREADS, dependent=self.dependent)
        exists, (token, run) = runs.point(isa.block_index(), _COMBINING_THREADS, isa.thread_index())
        columns = slice(run * length, run * length + length)
        totals = lang.alloc(f32, length)
        for e in lang.loops("unroll", e=length):
            totals[e] = 0
        for turn in lang.loops(turn=lang.maximum(lang.ceil_div(top, self.at_once), 1)):
            choices = []
            for n in range(self.at_once):
                choice = turn * self.at_once + n
                chosen = exists & (choice < top)
                expert = lang.let(lang.select(chosen, experts[token, choice], -1))
                weight = lang.cast(weights[token, choice] if weights else 1, f32)
                weight = lang.let(lang.select(chosen, weight, 0))
                choices.append((choice, (expert >= 0) & (expert < count), weight))
            wait_and_launch_dependents(self.dependent)
            held = lang.alloc(results.dtype, self.at_once, length)
            for n, (choice, valid, _) in enumerate(choices):
                load_or_zero(held[n], results[token, choice, columns], valid)
            for n, (_, valid, weight) in enumerate(choices):
                factor = lang.let(lang.select(valid, weight, 0))
                for e, value in enumerate(widen(held[n])):
                    totals[e] = lang.fma(factor, value, totals[e])
        with lang.when(exists):
            self._store(d[token, columns], totals)

    def _store(self, run: Array, totals: Array) -> None:
        rounded = lang.alloc(run.dtype, self.length) if self.wide_store else run
        for e in lang.loops("unroll", e=self.length):
            rounded[e] = totals[e]
        if self.wide_store:
            move(run, rounded)
