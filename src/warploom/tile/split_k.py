"""Adds up the accumulators of blocks that split K between them, always in the same order.

Threads with the same index hold the same elements in each block, so registers travel as they are.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from warploom import isa, lang
from warploom.ir.dtypes import f32, i32
from warploom.isa.atomics import atomic_add
from warploom.lang import Array
from warploom.tile.cluster import ClusterCoordinate, Consumer
from warploom.tile.scheduler import StreamKScheduler, WorkTile
from warploom.tile.spec import ROWS, Chunk, GemmSpec
from warploom.tile.stores import Stores


class SplitKReduction:
    """What lies between the main loop and the stores. With K whole, that is nothing."""

    def init(self) -> None:
        """Sets up its mbarriers."""

    def finish(
        self, consumer: Consumer, tile: WorkTile, accumulator: Array, stores: Stores
    ) -> None:
        stores.store(accumulator)


class ClusterReduction(SplitKReduction):
    """Through shared memory. Chunks are dealt out to the cluster's blocks, and each stores its own.

    A large inbox lies over `stages`.
    """

    def __init__(self, spec: GemmSpec, stages: Array) -> None:
        self.spec, self.ways = spec, spec.tiling.cluster_k
        self.coordinate = ClusterCoordinate(spec.tiling)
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
        owned_columns = sum(
            lang.select(self.coordinate.k == k, sum(widths[k :: self.ways]), 0)
            for k in range(self.ways)
        )
        column_bytes = spec.inbox_bytes // (spec.owned_chunks * spec.chunk_width)
        isa.mbarrier_arrive(self.delivered, expect_bytes=owned_columns * column_bytes)
        if spec.inbox_reuses_stages:
            isa.mbarrier_init(self.drained, self.ways * spec.tiling.team * 4)

    def finish(
        self, consumer: Consumer, tile: WorkTile, accumulator: Array, stores: Stores
    ) -> None:
        quads = _quads(accumulator)
        if self.spec.inbox_reuses_stages:  # every block must have left its main loop
            with lang.when(isa.lane_index() < self.ways):
                isa.mbarrier_arrive(self.drained.at(self.coordinate.rank_of(k=isa.lane_index())))
            isa.mbarrier_wait(self.drained, 0)
        self._send(consumer, quads)
        isa.mbarrier_wait(self.delivered, 0, scope="cluster")
        self._add_received(consumer, quads)
        stores.store(accumulator, lambda number: self._owns(consumer, number))

    def _send(self, consumer: Consumer, quads: Array) -> None:
        """Each block begins with its neighbour, so that no block is everyone's first."""
        own, ways = self.coordinate, self.ways
        for turn in lang.loops(turn=ways - 1):
            owner_k = lang.let((own.k + 1 + turn) % ways, "owner_k")
            owner, sender = lang.let(own.rank_of(k=owner_k)), ways - 2 - turn
            for number, chunk in enumerate(self.spec.chunks):
                mailbox, chunk_k = divmod(self._in_tile(consumer, number), ways)
                with lang.when(chunk_k == owner_k):
                    for part, group, quad in self._parts(quads, chunk):
                        slot = self.inbox[mailbox, sender, part, group, consumer.thread]
                        isa.store_async(slot.at(owner), quad, self.delivered.at(owner))

    def _add_received(self, consumer: Consumer, quads: Array) -> None:
        for number, chunk in enumerate(self.spec.chunks):
            mail = self.inbox[self._in_tile(consumer, number) // self.ways]
            with lang.when(self._owns(consumer, number)):
                for sender in lang.loops("unroll", sender=self.ways - 1):
                    for part, group, quad in self._parts(quads, chunk):
                        _add(quad, mail[sender, part, group, consumer.thread])

    def _owns(self, consumer: Consumer, number: int) -> Any:
        return self._in_tile(consumer, number) % self.ways == self.coordinate.k

    def _in_tile(self, consumer: Consumer, number: int) -> Any:
        """The number of a consumer's chunk among all the tile's."""
        return consumer.member * len(self.spec.chunks) + number

    def _parts(self, quads: Array, chunk: Chunk) -> Iterator[tuple[int, Any, Array]]:
        for part, (row, column) in enumerate(self.spec.parts_of(chunk)):
            for group in lang.loops("unroll", group=chunk.width // 8):
                yield part, group, quads[row // ROWS, column // 8 + group]


class StreamKWorkspace(NamedTuple):
    """A kernel parameter. `partials` is [block, *Tiling.partials_shape].

    `flags` is [block + 1, consumer], and starts at zero. Its last row counts the tickets.
    """

    partials: Any
    flags: Any

    def take_ticket(self, cluster_size: int) -> lang.Value:
        """Numbers the clusters in the order in which they really start. Every thread runs this."""
        ticket, held = lang.alloc(i32, 1, space="shared"), lang.alloc(i32, 1)
        rank = isa.cluster_rank() if cluster_size > 1 else 0
        counter = self.flags[self.flags.shape[0] - 1, 0, ...]
        with lang.when((isa.thread_index() == 0) & (rank == 0)):
            isa.wait_for_previous_kernel()
            ticket[0] = atomic_add(counter, 1, order="relaxed")
        if cluster_size == 1:
            isa.sync_threads()
            return lang.let(ticket[0], "cluster")
        isa.cluster_sync()
        isa.copy(held, ticket.at(0))
        isa.cluster_sync()  # the first block must outlive those reads
        return lang.let(held[0], "cluster")


class StreamKReduction(SplitKReduction):
    """Through global memory. The cluster that ends a tile adds the others' partial sums."""

    def __init__(self, scheduler: StreamKScheduler, workspace: StreamKWorkspace) -> None:
        self.scheduler, self.workspace = scheduler, workspace
        self.cluster_size = scheduler.spec.tiling.cluster
        self.block = scheduler.cluster_index * self.cluster_size + scheduler.coordinate.rank

    def finish(
        self, consumer: Consumer, tile: WorkTile, accumulator: Array, stores: Stores
    ) -> None:
        with lang.when(self.scheduler.ends(tile)):
            for earlier in lang.loops(earlier=self.scheduler.contributors(tile)):
                block = lang.let(self.block - (earlier + 1) * self.cluster_size)
                self._collect(consumer, accumulator, block)
            stores.store(accumulator)
        with lang.otherwise():
            self._publish(consumer, accumulator)

    def _publish(self, consumer: Consumer, accumulator: Array) -> None:
        for quad, place in self._pairs(consumer, accumulator, self.block):
            isa.copy(place, quad)
        consumer.sync()
        with lang.when(consumer.is_leader):
            isa.flag_set(self.workspace.flags[self.block, consumer.index, ...], 1)

    def _collect(self, consumer: Consumer, accumulator: Array, block: Any) -> None:
        with lang.when(consumer.is_leader):
            isa.flag_wait(self.workspace.flags[block, consumer.index, ...], 1)
        consumer.sync()
        for quad, place in self._pairs(consumer, accumulator, block):
            _add(quad, place)

    def _pairs(
        self, consumer: Consumer, accumulator: Array, block: Any
    ) -> Iterator[tuple[Array, Array]]:
        """Each four of this thread's registers, and their place in a block's partial sums."""
        quads, partials = _quads(accumulator), self.workspace.partials[block, consumer.index]
        for row, group in lang.loops("unroll", row=quads.shape[0], group=quads.shape[1]):
            yield quads[row, group], partials[row, group, consumer.thread]


def _quads(accumulator: Array) -> Array:
    """A thread's registers, by block of 64 rows and group of 8 columns."""
    rows, columns = accumulator.shape
    return lang.alloc(f32, rows // ROWS, columns // 8, 4, over=accumulator, name="quads")


def _add(quad: Array, source: Array) -> None:
    addends = lang.alloc(f32, 4)
    isa.copy(addends, source)
    for e in lang.loops("unroll", e=4):
        quad[e] += addends[e]
