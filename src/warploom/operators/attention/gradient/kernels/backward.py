"""The backward kernel, in the manner of FlashAttention-3.

It is persistent and warp-specialised. One warp draws tickets and loads queries, one loads keys and
values, and two order the sums into dQ. Two consumer warpgroups multiply.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from warploom import isa, lang
from warploom.lang import Array
from warploom.operators.attention.gradient.kernels.consumers import (
    WARPS,
    Gradients,
    SplitKeys,
    SplitProducts,
)
from warploom.operators.attention.gradient.kernels.loads import TileStream
from warploom.operators.attention.gradient.kernels.query_sums import THREADS, WRITERS, QuerySums
from warploom.operators.attention.gradient.kernels.spec import Spec
from warploom.operators.attention.gradient.kernels.weights import Weights, statistic_count
from warploom.operators.attention.gradient.kernels.work import (
    Order,
    Slots,
    Tiling,
    WorkQueue,
)
from warploom.operators.attention.kernels.sequences import Sequences, Window
from warploom.operators.attention.kernels.softmax import Scoring
from warploom.tile.pipeline import initialize_barriers

_REGISTERS = 504  # for one thread of each warpgroup


class Scratch(NamedTuple):
    """A kernel parameter: what `Prepare` sets up for each slot, and the counter of tickets."""

    statistics: Any
    turns: Any
    tickets: Any


@dataclass(frozen=True, slots=True)
class Backward:
    name: ClassVar[str] = "attention_gradient"

    spec: Spec

    def __call__(
        self,
        q: Array,
        k: Array,
        v: Array,
        do: Array,
        gradients: Gradients,
        sums: Array,
        scratch: Scratch,
        order: Order,
        slots: Slots,
        sequences: Sequences,
        window: Window,
        scoring: Scoring,
    ) -> None:
        isa.launch(order.total, threads=THREADS + 128, persistent=True, dependent=True)
        spec, is_packed = self.spec, sequences.cu_seqlens_q is not None
        tiling = Tiling(window, spec.tile_queries, spec.tile_keys)
        work = WorkQueue(order, slots, sequences, tiling, readers=WARPS + 1 + WRITERS)
        keys = TileStream(
            (k, v),
            (spec.key_width, spec.value_width),
            spec.tile_keys,
            isa.Ring(spec.key_stages, releases=WARPS),
            is_packed,
        )
        queries = TileStream(
            (q, do),
            (spec.width, spec.value_width),
            spec.tile_queries,
            isa.Ring(spec.stages, releases=WARPS),
            is_packed,
            scratch.statistics,
            statistic_count(scoring.is_additive),
        )
        query_sums = QuerySums(
            sums, scratch.turns, spec.part_width // 2, spec.staged, spec.discards
        )
        consumers = (SplitKeys if spec.splits_keys else SplitProducts)(
            spec, keys, queries, query_sums, Weights(scoring, window), gradients
        )
        initialize_barriers(1, work, keys, queries, query_sums, consumers)
        isa.wait_for_previous_kernel()

        with isa.role("producer", range(WARPS, WARPS + 4), _REGISTERS - 2 * spec.registers):
            with lang.when(isa.warp_index() == WARPS):
                self._load_queries(queries, work, scratch.tickets)
            with lang.when(isa.warp_index() == WARPS + 1):
                self._load_keys(keys, work)
            with lang.when(isa.warp_index() >= WARPS + 2):
                steps = (step for tile in work.take() for step in work.steps(tile))
                query_sums.write(isa.warp_index() % WRITERS, steps)
        consumers.run(work)

    def _load_queries(self, stream: TileStream, work: WorkQueue, tickets: Array) -> None:
        stream.open()
        for tile in work.draw(tickets[0, ...]):
            for step in work.steps(tile):
                stream.load(tile.batch, step.head, tile.query_span, step.row, step.slot)
        isa.let_next_kernel_start()

    def _load_keys(self, stream: TileStream, work: WorkQueue) -> None:
        stream.open()
        for tile in work.take():
            first = tile.number * stream.rows
            stream.load(
                tile.batch, tile.kv_head, tile.key_span, first, early=stream.ring.stages == 1
            )
