"""The producers: one thread for each operand keeps the ring of stages full."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from warploom import isa, lang
from warploom.ir.dtypes import i32
from warploom.lang import Array
from warploom.operators.matmul.kernels.wgmma.spec import Spec
from warploom.operators.matmul.kernels.wgmma.work import Item, Place, Work

# The kernel's parameters that make a `Window`.
GEOMETRY = (
    "filter_w", "out_h", "out_w", "stride_y", "stride_x", "pad_y", "pad_x", "dilation_y",
    "dilation_x",
)  # fmt: skip


@dataclass(frozen=True, slots=True)
class Window:
    """A convolution's geometry, as values of the launch. Pairs are (height, width)."""

    out_size: tuple[Any, Any]
    stride: tuple[Any, Any]
    padding: tuple[Any, Any]
    dilation: tuple[Any, Any]
    filter_width: Any
    channels: Any  # of one group

    @staticmethod
    def of(given: Mapping[str, Any], channels: Any) -> "Window":
        width, *sizes = (given[name] for name in GEOMETRY)
        out_size, stride, padding, dilation = zip(sizes[::2], sizes[1::2], strict=True)
        return Window(out_size, stride, padding, dilation, width, channels)


class Feed:
    """One side's stages, and the loads that fill them.

    An array is an NHWC image, or [batch, part, line, k]. A part is a piece of a float32, a half of
    a gated weight or a tap of a filter. There is one array, or one for each separate weight.
    """

    def __init__(
        self, spec: Spec, side: int, arrays: Sequence[Array], place: Place, window: Window | None
    ) -> None:
        t, self.source = spec.tiling, spec.sources[side]
        self.spec, self.side, self.place, self.window = spec, side, place, window
        self.arrays, self.array = arrays, arrays[0]
        self.side_by_side = len(arrays) > 1 and spec.halves[side] == 1
        shape = (spec.extents[side], t.tile_k)[:: -1 if self.source.transposed else 1]
        self.extent = spec.extents[side] // spec.halves[side]
        name = ("left", "right")[side]
        self.stages = lang.alloc(
            self.array.dtype, t.stages, spec.pieces, *shape, space="shared", name=name
        )

    def tile(self, stage: Any, piece: int = 0) -> Array:
        """Lines by K, however they are stored."""
        stored = self.stages[stage, piece]
        return stored.T if self.source.transposed else stored

    def produce(self, ring: isa.Ring, work: Work, prefetch: Any, lead: Any) -> None:
        for share in self._shares():
            self.share = share
            self._produce(ring, work, prefetch, lead)

    def _shares(self) -> Iterator[tuple[Any, int]]:
        """The first and the number of the lines that this block loads for all that need them.

        Lines are dealt in eights. If they do not go round evenly, each size is a traced branch.
        """
        rank = self.place.m if self.side else self.place.n
        lines = self.spec.tiling.tile_k if self.source.transposed else self.extent
        eights, longer = divmod(lines // 8, self.spec.sharers[self.side])
        if not longer:
            yield rank * eights * 8, eights * 8
            return
        with lang.when(rank < longer):
            yield rank * (eights + 1) * 8, (eights + 1) * 8
        with lang.otherwise():
            yield (rank * eights + longer) * 8, eights * 8

    def _produce(self, ring: isa.Ring, work: Work, prefetch: Any, lead: Any) -> None:
        cursor, options = ring.cursor(), self._options()
        for item in work.items():
            self.top = self._top(item)
            if not self.source.constant:
                with lang.when(item.number == 0):
                    self._prefetch(item, prefetch)
                    isa.wait_for_previous_kernel()
            # The next kernel starts late, so that its prefetch keeps memory busy while we finish.
            last = item.number == work.count - 1
            opening = lang.let(lang.select(last, lang.maximum(item.steps - 1 - lead, 0), -1))
            for step, position in self._positions(item, item.steps):
                barrier = cursor.acquire(self.spec.stage_bytes[self.side])
                self._load(cursor.stage, item, position, barrier, options)
                cursor.advance()
                if self.side == int(self.spec.tiling.swap):
                    with lang.when(step == opening):
                        isa.let_next_kernel_start()
        if max(self.spec.sharers) > 1:  # our barriers must outlive our neighbours' last arrivals
            for _ in lang.loops(drained=ring.stages):
                cursor.wait_until_empty()
                cursor.advance()

    def _top(self, item: Item) -> Any:
        """The first line to load. TMA is slow past the edge, and no output needs those lines."""
        top = item.origin[self.side] + (0 if self.source.transposed else self.share[0])
        lines = sum(self.source.widths) if self.side_by_side else self.array.shape[2]
        if self.window and self.source.image:
            lines = self.array.shape[0] * self.window.out_size[0] * self.window.out_size[1]
        return lang.let(lang.select(top < lines, top, 0), "first_line")

    def _options(self) -> dict[str, Any]:
        options = {"policy": isa.cache_policy(self.source.policy)} if self.source.policy else {}
        if (count := self.spec.sharers[self.side]) > 1:
            stride = 1 if self.side else self.spec.tiling.cluster_m
            first = self.place.rank_of(m=0) if self.side else self.place.rank_of(n=0)
            options["multicast"] = lang.let(
                sum(1 << n * stride for n in range(count)) << first, "mask"
            )
        return options

    def _prefetch(self, item: Item, steps: Any) -> None:
        if not self.source.image:
            for _, position in self._positions(item, lang.minimum(steps, item.steps)):
                for tile, region in self._boxes(0, item, position):
                    isa.tma_prefetch(tile, region)

    def _positions(self, item: Item, steps: Any) -> Iterator[tuple[Any, tuple[Any, Any, Any]]]:
        """A traced loop over steps, each with its offset along K and its tap's row and column."""
        depth, window = self.spec.tiling.tile_k, self.window
        if window is None:
            for step in lang.loops(step=steps):
                yield step, ((item.first + step) * depth, 0, 0)
            return
        # Counted, since three divisions a step would hold the loads back.
        k, y, x = (lang.alloc(i32, name=name) for name in ("channel", "tap_y", "tap_x"))
        per_tap = lang.ceil_div(window.channels, depth)
        tap = lang.let(item.first // per_tap)
        k[()] = item.first % per_tap * depth
        y[()], x[()] = tap // window.filter_width, tap % window.filter_width
        for step in lang.loops(step=steps):
            yield step, (k[()], y[()], x[()])
            k[()] += depth
            with lang.when(k[()] >= window.channels):
                k[()] = 0
                x[()] += 1
                with lang.when(x[()] == window.filter_width):
                    x[()] = 0
                    y[()] += 1

    def _load(
        self, stage: Any, item: Item, position: tuple[Any, ...], barrier: Array, options: Any
    ) -> None:
        if not self.source.image:
            for tile, region in self._boxes(stage, item, position):
                isa.tma_load(tile, region, barrier, **options)
            return
        window, (k, y, x) = self.window, position
        assert window is not None
        start, count = self.share
        isa.tma_load_im2col(
            self.tile(stage)[start : start + count], self.array, barrier,
            pixel=self.top, channel=item.batch * window.channels + k,
            dy=y * window.dilation[0], dx=x * window.dilation[1],
            height=window.out_size[0], width=window.out_size[1],
            stride_y=window.stride[0], stride_x=window.stride[1],
            padding_y=window.padding[0], padding_x=window.padding[1], **options,
        )  # fmt: skip

    def _boxes(
        self, stage: Any, item: Item, position: tuple[Any, ...]
    ) -> Iterator[tuple[Array, Array]]:
        """This block's share of a step: where each part goes, and where it comes from."""
        spec, (k, y, x) = self.spec, position
        line, lines = (0, self.extent) if self.source.transposed else self.share
        deep, depth = self.share if self.source.transposed else (0, spec.tiling.tile_k)
        batch = lang.minimum(item.batch, self.array.shape[0] - 1)  # one batch serves all
        if self.side_by_side:
            for array, first, start, count in self._runs():
                tile = self.tile(stage)[line + start : line + start + count]
                yield tile, array[batch, 0, first : first + count, k : k + depth]
            return
        tap = 0 if self.window is None else y * self.window.filter_width + x
        for piece, half in itertools.product(range(spec.pieces), range(spec.halves[self.side])):
            tile = self.tile(stage, piece)[half * self.extent :][line : line + lines]
            array, part = (self.arrays[half], 0) if self.source.widths else (self.array, half)
            region = array[batch, tap + piece + part, self.top : self.top + lines]
            yield tile[:, deep : deep + depth], region[:, k + deep : k + deep + depth]

    def _runs(self) -> Iterator[tuple[Array, Any, int, int]]:
        """The runs of this block's share that each lie in one weight, inside traced branches.

        A run is its weight, its first line there, its first line in the share, and its length. A
        box's size is compiled in, so each share that spans two weights has a branch of its own.
        """
        count, top = self.share[1], self.top
        *starts, total = itertools.accumulate(self.source.widths, initial=0)
        ends = [*starts[1:], total + count]  # TMA fills what is past the last with zeros
        spans = list(zip(self.arrays, starts, ends, strict=True))
        for array, start, end in spans:
            if end - start >= count:
                with lang.when((top >= start) & (top <= end - count)):
                    yield array, top - start, 0, count
        for first in self._tops(count, total):
            if any(first < seam < first + count for seam in starts):
                with lang.when(top == first):
                    for array, start, end in spans:
                        low, high = max(start, first), min(end, first + count)
                        if low < high:
                            yield array, low - start, low - first, high - low

    def _tops(self, count: int, total: int) -> list[int]:
        """Every value that `_top` can have, for a share of `count` lines."""
        sharers = self.spec.sharers[self.side]
        eights, longer = divmod(self.extent // 8, sharers)
        ranks = [rank for rank in range(sharers) if 8 * (eights + (rank < longer)) == count]
        offsets = [8 * (rank * eights + min(rank, longer)) for rank in ranks]
        return sorted({0, *(top + n for top in range(0, total, self.extent) for n in offsets)})
