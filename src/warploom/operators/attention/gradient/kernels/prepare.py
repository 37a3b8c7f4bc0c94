"""The small kernels before the backward kernel."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from warploom import isa, lang
from warploom.ir.dtypes import f32, i32
from warploom.isa.copying import copy
from warploom.lang import Array, Value
from warploom.operators.attention.gradient.kernels.backward import Scratch
from warploom.operators.attention.gradient.kernels.weights import DELTA, REST, SHIFT
from warploom.operators.attention.gradient.kernels.work import Slots, Tiling
from warploom.operators.attention.gradient.problem import SATURATED_LSE
from warploom.operators.attention.kernels.sequences import Sequences, Span, Window, clamp
from warploom.operators.attention.kernels.softmax import LOG2_E
from warploom.tile.indexing import Box
from warploom.tile.pipeline import wait_and_launch_dependents

THREADS = 256


class SinkParts(NamedTuple):
    """A kernel parameter: the sinks, and each slot's part of their gradient."""

    logits: Any
    parts: Any


@dataclass(frozen=True, slots=True)
class Prepare:
    """A block fills one slot's statistics, and starts its turns.

    It also zeroes the dQ of a tile that sees no key, which the backward kernel never visits.
    Blocks go from the last slots to the first, which leaves in L2 what is needed soonest.
    """

    name: ClassVar[str] = "attention_gradient_prepare"

    width: int
    value_width: int
    tile_queries: int

    def __call__(
        self,
        o: Array,
        do: Array,
        lse: Array,
        dq: Array,
        scratch: Scratch,
        blocks: Box,
        slots: Slots,
        sequences: Sequences,
        window: Window,
        dlse: Array | None = None,
        additive_mask: Array | None = None,
        sinks: SinkParts | None = None,
    ) -> None:
        count = scratch.turns.shape[0]
        isa.launch(count, threads=THREADS, dependent=True)
        wait_and_launch_dependents(True)
        _, (batch, tile, head) = blocks.point(count - 1 - isa.block_index())
        slot, sequence = slots.number(batch, head, tile), batch
        if sequences.cu_seqlens_q is not None:
            sequence, tile = sequences.find_tile(tile, self.tile_queries)
        queries, keys = sequences.query_span(sequence), sequences.key_span(sequence).length
        row = lang.let(tile * self.tile_queries)

        def rows_of(array: Array, *columns: slice) -> Array:
            first, end = queries.start + row, queries.start + queries.length
            return array[batch, head, :end][first : first + self.tile_queries, *columns]

        columns = slice(0, self.value_width)
        delta = lang.sum(rows_of(o, columns) * rows_of(do, columns), axis=1)
        if dlse is not None:
            delta -= rows_of(dlse)
        given = lang.let(rows_of(lse))
        index = lang.indices(given)
        # A row that sees nothing, or is past the sequence's end, gets weights of 0.
        is_real = (index < queries.length - row) & (given != -math.inf)
        shift = lang.where(is_real, -given, -math.inf)
        statistics = scratch.statistics[slot, :, 0 : self.tile_queries]
        copy(statistics[DELTA], delta)
        copy(statistics[SHIFT], shift * LOG2_E if additive_mask is None else shift)
        if additive_mask is not None:
            mask = additive_mask[batch, head]
            self._find_rests(statistics[REST], lse[batch, head], mask, row, queries, keys, window)
        if sinks is not None:
            part = lang.sum(lang.exp(sinks.logits[head] + shift) * delta)
        first_key, end_key = Tiling(window, self.tile_queries, 0).seen_keys(
            row, queries.length, keys
        )
        with lang.when(end_key <= first_key):
            rows_of(dq, slice(0, self.width))[...] = 0.0
        with lang.when(isa.thread_index() == 0):
            scratch.turns[slot] = 0
            if sinks is not None:
                sinks.parts[slot] = -part
            with lang.when(slot == 0):
                scratch.tickets[0] = 0

    def _find_rests(
        self,
        rests: Array,
        lse: Array,
        mask: Array,
        first_row: Value,
        queries: Span,
        keys: Value,
        window: Window,
    ) -> None:
        """A saturated log-sum-exp has saturated scores, so the mask alone gives the total."""
        warps, lane = THREADS // 32, isa.lane_index()
        for turn in lang.loops(turn=self.tile_queries // warps):
            index = turn * warps + isa.warp_index()
            row = lang.let(first_row + index)
            given = lang.let(lang.select(row < queries.length, lse[row], 0.0))
            total = lang.alloc(f32)
            total[()] = 0
            with lang.when((abs(given) >= SATURATED_LSE) & (given != -math.inf)):
                place = row + keys - queries.length
                first = lang.let(lang.maximum(window.first_key(place), 0) + lane)
                end = lang.let(window.end_key(place, keys))
                for step in lang.loops(step=lang.ceil_div(lang.maximum(end - first, 0), 32)):
                    added = (mask[row] if mask.ndim == 2 else mask)[first + 32 * step]
                    total[()] += lang.exp(added - given)
            for distance in 1, 2, 4, 8, 16:
                total[()] += isa.shuffle_xor(total[()], distance)
            with lang.when(lane == 0):
                rests[index] = -lang.log2(lang.maximum(total[()], 1.0))


@dataclass(frozen=True, slots=True)
class RaiseOffsets:
    """Copies the offsets of packed sequences, each raised to the highest before it.

    Offsets that fell would give two sequences the same slots, and a block could then wait for a
    turn that never comes. Block 0 takes the queries' offsets, and block 1 the keys'.
    """

    name: ClassVar[str] = "attention_gradient_offsets"

    def __call__(self, sequences: Sequences, raised: Array) -> None:
        isa.launch(2, threads=THREADS, dependent=True)
        wait_and_launch_dependents(True)
        side, thread, count = isa.block_index(), isa.thread_index(), raised.shape[1]
        each = lang.ceil_div(count, THREADS)
        own = lang.let(lang.maximum(lang.minimum(count - thread * each, each), 0))
        peaks, highest = lang.alloc(i32, THREADS, space="shared"), lang.alloc(i32)

        def take(place: Value) -> None:
            of_queries = clamp(sequences.cu_seqlens_q[place], 0, sequences.queries)
            of_keys = clamp(sequences.cu_seqlens_k[place], 0, sequences.keys)
            highest[()] = lang.maximum(highest[()], lang.select(side == 0, of_queries, of_keys))

        highest[()] = 0
        for n in lang.loops(n=own):
            take(thread * each + n)
        peaks[thread] = highest[()]
        isa.sync_threads()
        highest[()] = 0
        for earlier in lang.loops(earlier=lang.select(own > 0, thread, 0)):
            highest[()] = lang.maximum(highest[()], peaks[earlier])
        for n in lang.loops(n=own):
            take(thread * each + n)
            raised[side, thread * each + n] = highest[()]
