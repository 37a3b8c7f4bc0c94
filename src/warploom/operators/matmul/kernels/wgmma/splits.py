"""Adds up the sums of blocks that split K between them, always in the same order.

Threads with the same index hold the same elements in each block, so registers travel as they are.
"""

import math
from collections.abc import Iterator
from typing import Any

from warploom import isa, lang
from warploom.ir.dtypes import f32
from warploom.lang import Array
from warploom.operators.matmul.kernels.wgmma.spec import ROWS, Chunk, Spec
from warploom.operators.matmul.kernels.wgmma.team import Consumer
from warploom.operators.matmul.kernels.wgmma.work import Place


def _quads(sums: Array) -> Array:
    """A thread's sums, by block of 64 rows and group of 8 columns."""
    return lang.alloc(f32, sums.shape[0] // ROWS, sums.shape[1] // 8, 4, over=sums, name="quads")


def _add(quad: Array, source: Array) -> None:
    addends = lang.alloc(f32, 4)
    isa.copy(addends, source)
    for e in lang.loops("unroll", e=4):
        quad[e] += addends[e]


class ClusterSplit:
    """Within a cluster. Chunks are dealt out to the blocks, and each finishes its own."""

    def __init__(self, spec: Spec, place: Place, stages: Array) -> None:
        self.spec, self.place, self.ways = spec, place, spec.tiling.cluster_k
        parts, groups = math.prod(spec.halves), spec.chunk_width // 8
        shape = (spec.owned_chunks, self.ways - 1, parts, groups, 128, 4)
        over = stages if spec.inbox_reuses_stages else None
        self.inbox = lang.alloc(f32, *shape, space="shared", over=over)
        self.delivered = lang.alloc(isa.mbarrier, space="shared")
        self.drained = lang.alloc(isa.mbarrier, space="shared")

    def init(self) -> None:
        spec = self.spec
        isa.mbarrier_init(self.delivered, 1)
        widths = [chunk.width for chunk in spec.chunks] * spec.tiling.team
        owned = sum(
            lang.select(self.place.k == k, sum(widths[k :: self.ways]), 0) for k in range(self.ways)
        )
        column_bytes = spec.inbox_bytes // (spec.owned_chunks * spec.chunk_width)
        isa.mbarrier_arrive(self.delivered, expect_bytes=owned * column_bytes)
        if spec.inbox_reuses_stages:
            isa.mbarrier_init(self.drained, self.ways * spec.tiling.team * 4)

    def owns(self, consumer: Consumer, number: int) -> Any:
        return self._ticket(consumer, number) % self.ways == self.place.k

    def exchange(self, consumer: Consumer, sums: Array) -> None:
        """Afterwards the chunks that this block owns hold whole sums."""
        spec, place, quads = self.spec, self.place, _quads(sums)
        if spec.inbox_reuses_stages:
            with lang.when(isa.lane_index() < self.ways):
                isa.mbarrier_arrive(self.drained.at(place.rank_of(k=isa.lane_index())))
            isa.mbarrier_wait(self.drained, 0)
        for number, chunk in enumerate(spec.chunks):
            ticket = self._ticket(consumer, number)
            with lang.when(~self.owns(consumer, number)):
                owner = lang.let(place.rank_of(k=ticket % self.ways))
                sender = lang.let((place.k + self.ways - 1 - ticket % self.ways) % self.ways)
                for part, group, quad in self._parts(quads, chunk):
                    slot = self.inbox[ticket // self.ways, sender, part, group, consumer.thread]
                    isa.store_async(slot.at(owner), quad, self.delivered.at(owner))
        isa.mbarrier_wait(self.delivered, 0, scope="cluster")
        for number, chunk in enumerate(spec.chunks):
            mail = self.inbox[self._ticket(consumer, number) // self.ways]
            with lang.when(self.owns(consumer, number)):
                for sender in lang.loops("unroll", sender=self.ways - 1):
                    for part, group, quad in self._parts(quads, chunk):
                        _add(quad, mail[sender, part, group, consumer.thread])

    def _ticket(self, consumer: Consumer, number: int) -> Any:
        return consumer.member * len(self.spec.chunks) + number

    def _parts(self, quads: Array, chunk: Chunk) -> Iterator[tuple[int, Any, Array]]:
        for part, (row, column) in enumerate(self.spec.parts_of(chunk)):
            for group in lang.loops("unroll", group=chunk.width // 8):
                yield part, group, quads[row // ROWS, column // 8 + group]


class StreamSplit:
    """Across clusters, through global memory. The flags, one for each consumer, start at zero.

    A block waits only for blocks of lower index, which started before it and wait for no later one.
    """

    def __init__(self, spec: Spec, partials: Array, flags: Array) -> None:
        self.spec, self.partials, self.flags = spec, partials, flags

    def hand_on(self, consumer: Consumer, sums: Array) -> None:
        block = isa.block_index()
        for quad, place in self._pairs(consumer, sums, block):
            isa.copy(place, quad)
        consumer.sync()
        with lang.when(consumer.leads):
            isa.flag_set(self.flags[block, consumer.index, ...], 1)

    def collect(self, consumer: Consumer, sums: Array, helpers: Any) -> None:
        for helper in lang.loops(helper=helpers):
            block = lang.let(isa.block_index() - (helper + 1) * self.spec.tiling.cluster)
            with lang.when(consumer.leads):
                isa.flag_wait(self.flags[block, consumer.index, ...], 1)
            consumer.sync()
            for quad, place in self._pairs(consumer, sums, block):
                _add(quad, place)

    def _pairs(self, consumer: Consumer, sums: Array, block: Any) -> Iterator[tuple[Array, Array]]:
        quads, mine = _quads(sums), self.partials[block, consumer.index]
        for row, group in lang.loops("unroll", row=quads.shape[0], group=quads.shape[1]):
            yield quads[row, group], mine[row, group, consumer.thread]
