"""Which tiles a block computes, and which steps of K of each. Every role walks the same list."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from warploom import isa, lang
from warploom.kernels.wgmma.spec import Spec


@dataclass(frozen=True, slots=True)
class Item:
    """`steps` steps of K from `first`, for the outputs from `origin` of the batch `out_batch`.

    `number` counts the block's items. `origin` is (left, right). Under stream-K, an item that is
    not `last` in its tile hands its sums on, and the last collects those of `helpers` clusters.
    """

    number: Any
    batch: Any
    out_batch: Any
    origin: tuple[Any, Any]
    first: Any
    steps: Any
    last: Any = True
    helpers: Any = 0


class Place:
    """A block's place in its cluster. Ranks run along m, then n, then k."""

    def __init__(self, spec: Spec) -> None:
        t = self._tiling = spec.tiling
        self.rank: Any = isa.cluster_rank() if t.cluster > 1 else 0
        self.m, self.n = self.rank % t.cluster_m, self.rank // t.cluster_m % t.cluster_n
        self.k = self.rank // (t.cluster_m * t.cluster_n)

    def rank_of(self, m: Any = None, n: Any = None, k: Any = None) -> Any:
        """The rank of the block that differs from this one in the coordinates given."""
        m, n, k = (
            own if new is None else new for own, new in zip(self._own, (m, n, k), strict=True)
        )
        return m + self._tiling.cluster_m * (n + self._tiling.cluster_n * k)

    @property
    def _own(self) -> tuple[Any, Any, Any]:
        return self.m, self.n, self.k


class Work:
    """Clusters take tiles in turn.

    `out_shape` is (batches, left, right). With several `slices` of K, each has its own batches of
    the output. Under stream-K the last one or two rounds of tiles are laid end to end, and cut
    into an equal number of steps for each cluster.
    """

    def __init__(
        self,
        spec: Spec,
        place: Place,
        out_shape: tuple[Any, ...],
        steps: Any,
        slices: Any,
        group: Any,
    ) -> None:
        t = spec.tiling
        self.spec, self.place, self.group = spec, place, lang.maximum(group, 1)
        self.slices = lang.let(lang.maximum(slices, 1), "slices")
        self.steps = lang.let(steps, "steps")
        self.batches = lang.let(out_shape[0] // self.slices, "batches")
        self.rows = lang.let(lang.ceil_div(out_shape[1], spec.outputs[0] * t.cluster_m), "rows")
        self.columns = lang.let(
            lang.ceil_div(out_shape[2], spec.outputs[1] * t.cluster_n), "columns"
        )
        self.cluster = lang.let(isa.block_index() // t.cluster, "cluster")
        self.clusters = lang.let(isa.grid_size() // t.cluster, "clusters")
        tiles = lang.let(out_shape[0] * self.rows * self.columns)

        self.streamed: Any = 0
        self.segments: Any = 0
        if t.stream_k:
            ragged = lang.let(tiles % self.clusters)
            wanted = lang.select(ragged == 0, 0, ragged + self.clusters)
            self.streamed = lang.let(lang.minimum(wanted, tiles), "streamed")
            total = self.streamed * self.steps
            self.share = lang.let(lang.maximum(lang.ceil_div(total, self.clusters), 1), "share")
            self.start = lang.let(lang.minimum(self.cluster * self.share, total), "start")
            self.stop = lang.let(lang.minimum(self.start + self.share, total), "stop")
            touched = lang.ceil_div(self.stop, self.steps) - self.start // self.steps
            self.segments = lang.let(lang.select(self.start < self.stop, touched, 0), "segments")
        whole = lang.maximum(tiles - self.streamed - self.cluster, 0)
        self.count = lang.let(self.segments + lang.ceil_div(whole, self.clusters), "count")

    def items(self, first: Any = 0, stride: int = 1) -> Iterator[Item]:
        """A traced loop over every `stride`-th item from `first`."""
        if self.spec.tiling.cluster_k > 1:  # the grid has a cluster for each tile
            yield self._item(0)
            return
        for turn in lang.loops(turn=lang.ceil_div(self.count - first, stride)):
            yield self._item(turn * stride + first)

    def _item(self, number: Any) -> Item:
        t = self.spec.tiling
        index = (
            self.streamed + self.cluster + lang.maximum(number - self.segments, 0) * self.clusters
        )
        if t.stream_k:
            # Backwards: sums that another cluster needs are made first, and ours are needed last.
            streams = number < self.segments
            tile = lang.maximum(lang.ceil_div(self.stop, self.steps) - 1 - number, 0)
            index = lang.select(streams, tile, index)
        index = lang.let(index)
        out_batch = lang.let(index // (self.rows * self.columns))
        within = lang.let(index % (self.rows * self.columns))
        row, column = isa.grouped_tile(within, self.rows, self.columns, self.group)
        top = lang.let((row * t.cluster_m + self.place.m) * self.spec.outputs[0])
        left = lang.let((column * t.cluster_n + self.place.n) * self.spec.outputs[1])
        if t.stream_k:
            base = lang.let(lang.select(streams, index, 0) * self.steps)
            first = lang.let(lang.select(streams, lang.maximum(self.start - base, 0), 0))
            end = lang.let(
                lang.select(streams, lang.minimum(self.stop - base, self.steps), self.steps)
            )
            helpers = lang.let(lang.select(first > 0, self.cluster - base // self.share, 0))
            last = end == self.steps
            return Item(
                number, out_batch, out_batch, (top, left), first, end - first, last, helpers
            )
        if t.pingpong:
            return Item(number, out_batch, out_batch, (top, left), 0, self.steps)
        part = lang.let(out_batch // self.batches * t.cluster_k + self.place.k)
        parts = self.slices * t.cluster_k
        each, extra = lang.let(self.steps // parts, "each"), lang.let(self.steps % parts, "extra")
        first = lang.let(part * each + lang.minimum(part, extra))
        steps = lang.let(each + lang.select(part < extra, 1, 0))
        return Item(
            number,
            lang.let(out_batch % self.batches, "batch"),
            out_batch,
            (top, left),
            first,
            steps,
        )
