"""Which tiles a block computes, and which steps of K of each. Every role walks the same list."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from warploom import isa, lang
from warploom.library.indexing import divide, divisors
from warploom.library.launching import Argument
from warploom.operators.matmul.kernels.wgmma.spec import Spec


@dataclass(frozen=True, slots=True)
class Item:
    """`steps` steps of K from `first`, for the outputs from `origin` of the batch `out_batch`.

    `number` counts the block's items. `origin` is (left, right). Under stream-K, an item that is
    not `last` in its tile hands its sums on, and the last collects them.
    """

    number: Any
    batch: Any
    out_batch: Any
    origin: tuple[Any, Any]
    first: Any
    steps: Any
    last: Any = True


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


def work_arguments(
    batches: int, slices: int, grid: tuple[int, int], group: int, steps: int, ways: int
) -> dict[str, Argument]:
    """What `Work` takes. `grid` counts a cluster's tiles, and K is split so many `ways` in all.

    The host does all the dividing that it can: it would delay each tile's first step.
    """
    (rows, columns), group = grid, min(group, grid[0])
    return {
        "tiles": slices * batches * rows * columns,
        "columns": columns,
        "full_bands": rows // group,
        "least_steps": steps // ways,
        "longer_parts": steps % ways,
        **divisors(
            batches=batches, batch_tiles=rows * columns, band_tiles=group * columns, group=group,
            last_group=rows % group or group, steps=steps,
        ),
    }  # fmt: skip


class Work:
    """Clusters take tiles in turn, in the order of `isa.grouped_tile`.

    With several slices of K, each has its own batches of the output. Under stream-K the last one or
    two rounds of tiles are laid end to end, and cut into an equal number of steps for each cluster.
    """

    def __init__(self, spec: Spec, place: Place, given: Mapping[str, Any]) -> None:
        t, tiles = spec.tiling, given["tiles"]
        self.spec, self.place, self.given, self.steps = spec, place, given, given["steps"]
        self.cluster = lang.let(isa.block_index() // t.cluster, "cluster")
        self.clusters = lang.let(lang.maximum(isa.grid_size() // t.cluster, 1), "launched")

        self.streamed: Any = 0
        self.segments: Any = 0
        if t.stream_k:
            ragged = lang.let(lang.maximum(tiles, 0) % self.clusters)
            wanted = lang.select(ragged == 0, 0, ragged + self.clusters)
            self.streamed = lang.let(lang.minimum(wanted, tiles), "streamed")
            total = lang.maximum(self.streamed * self.steps, 0)
            self.share = lang.let(lang.maximum(lang.ceil_div(total, self.clusters), 1), "share")
            self.start = lang.let(lang.minimum(self.cluster * self.share, total), "start")
            self.stop = lang.let(lang.minimum(self.start + self.share, total), "stop")
            self.stop_tile, _ = divide(self.stop + self.steps - 1, given, "steps")
            touched = self.stop_tile - divide(self.start, given, "steps")[0]
            self.segments = lang.let(lang.select(self.start < self.stop, touched, 0), "segments")
        whole = lang.maximum(tiles - self.streamed - self.cluster, 0)
        count = self.segments + lang.ceil_div(whole, self.clusters)
        self.count: Any = 1 if t.cluster_k > 1 else lang.let(count, "count")

    def items(self, first: Any = 0, stride: int = 1) -> Iterator[Item]:
        """A traced loop over every `stride`-th item from `first`."""
        if self.spec.tiling.cluster_k > 1:  # the grid has a cluster for each tile
            yield self._item(0)
            return
        for turn in lang.loops(turn=lang.ceil_div(self.count - first, stride)):
            yield self._item(turn * stride + first)

    def _item(self, number: Any) -> Item:
        t, given = self.spec.tiling, self.given
        later = lang.maximum(number - self.segments, 0)
        index = self.streamed + self.cluster + later * self.clusters
        if t.stream_k:
            # Backwards: sums that another cluster needs are made first, and ours are needed last.
            streams = number < self.segments
            index = lang.select(streams, self.stop_tile - 1 - number, index)
        index = lang.let(index)
        out_batch, within = divide(index, given, "batch_tiles")
        origin = self._origin(within)
        if t.stream_k:
            base = lang.let(lang.select(streams, index, 0) * self.steps)
            first = lang.let(lang.select(streams, lang.maximum(self.start - base, 0), 0))
            stop = lang.minimum(self.stop - base, self.steps)
            end = lang.let(lang.select(streams, stop, self.steps))
            last = end == self.steps
            return Item(number, out_batch, out_batch, origin, first, end - first, last)
        if t.pingpong:
            return Item(number, out_batch, out_batch, origin, 0, self.steps)
        slice_, batch = divide(out_batch, given, "batches")
        part, longer = lang.let(slice_ * t.cluster_k + self.place.k), given["longer_parts"]
        first = lang.let(part * given["least_steps"] + lang.minimum(part, longer))
        steps = lang.let(given["least_steps"] + lang.select(part < longer, 1, 0))
        return Item(number, batch, out_batch, origin, first, steps)

    def helpers(self, item: Item) -> Any:
        """Under stream-K, how many clusters before this one have made sums of the item's tile."""
        return lang.ceil_div(lang.maximum(item.first, 0), self.share)

    def _origin(self, tile: Any) -> tuple[Any, Any]:
        t, given = self.spec.tiling, self.given
        band, within = divide(tile, given, "band_tiles")
        full, last = divide(within, given, "group"), divide(within, given, "last_group")
        across, down = (lang.select(band < given["full_bands"], full[n], last[n]) for n in (0, 1))
        row = band * given["group"] + down
        column = lang.select(band % 2 == 0, across, given["columns"] - 1 - across)
        top = lang.maximum(row * t.cluster_m + self.place.m, 0) * self.spec.outputs[0]
        left = lang.maximum(column * t.cluster_n + self.place.n, 0) * self.spec.outputs[1]
        return lang.let(top, "top"), lang.let(left, "left")
