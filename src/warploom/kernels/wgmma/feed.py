"""The producers: one thread for each operand keeps the ring of stages full."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from warploom import isa, lang
from warploom.ir.dtypes import i32
from warploom.kernels.wgmma.spec import Spec
from warploom.kernels.wgmma.work import Item, Place, Work
from warploom.lang import Array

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

    `array` is an NHWC image, or [batch, part, line, k]. A part is a piece of a float32, a half of
    a gated weight or a tap of a filter.
    """

    def __init__(
        self, spec: Spec, side: int, array: Array, place: Place, window: Window | None
    ) -> None:
        t, self.source = spec.tiling, spec.sources[side]
        self.spec, self.side, self.array, self.place, self.window = spec, side, array, place, window
        shape = ((t.tile_m, t.tile_n)[side], t.tile_k)[:: -1 if self.source.transposed else 1]
        name = ("left", "right")[side]
        self.stages = lang.alloc(
            array.dtype, t.stages, spec.pieces, *shape, space="shared", name=name
        )

    def tile(self, stage: Any, piece: int = 0) -> Array:
        """Lines by K, however they are stored."""
        stored = self.stages[stage, piece]
        return stored.T if self.source.transposed else stored

    def produce(self, ring: isa.Ring, work: Work, prefetch: Any, lead: Any, hold: Any) -> None:
        cursor, options = ring.cursor(), self._options()
        for item in work.items():
            if not self.source.constant:
                with lang.when(item.number == 0):
                    self._prefetch(item, prefetch)
                    isa.wait_for_previous_kernel()
            left = lang.alloc(i32, name="steps_left")
            left[()] = (work.count - 1 - item.number) * work.steps + item.steps
            for position in self._positions(item, item.steps):
                barrier = cursor.acquire(self.spec.stage_bytes[self.side])
                self._load(cursor.stage, item, position, barrier, options)
                cursor.advance()
                if self.side == int(self.spec.tiling.swap):
                    left[()] -= 1
                    with lang.when(left[()] == lang.minimum(lead, item.steps - 1)):
                        isa.let_next_kernel_start()
        if self.side == int(self.spec.tiling.swap):
            with lang.when(work.count == 0):
                isa.wait_for_previous_kernel()
                isa.let_next_kernel_start()
                isa.pause(hold)
        if max(self.spec.sharers) > 1:  # our barriers must outlive our neighbours' last arrivals
            for _ in lang.loops(drained=ring.stages):
                cursor.wait_until_empty()
                cursor.advance()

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
            for position in self._positions(item, lang.minimum(steps, item.steps)):
                for tile, region in self._boxes(0, item, position):
                    isa.tma_prefetch(tile, region)

    def _positions(self, item: Item, steps: Any) -> Iterator[tuple[Any, Any, Any]]:
        """A traced loop over steps: the offset along K, and the filter tap's row and column."""
        depth, window = self.spec.tiling.tile_k, self.window
        if window is None:
            for step in lang.loops(step=steps):
                yield (item.first + step) * depth, 0, 0
            return
        # Counted, since three divisions a step would hold the loads back.
        k, y, x = (lang.alloc(i32, name=name) for name in ("channel", "tap_y", "tap_x"))
        per_tap = lang.ceil_div(window.channels, depth)
        tap = lang.let(item.first // per_tap)
        k[()] = item.first % per_tap * depth
        y[()], x[()] = tap // window.filter_width, tap % window.filter_width
        for _ in lang.loops(step=steps):
            yield k[()], y[()], x[()]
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
        start, count = self._share(self.spec.outputs[self.side])
        isa.tma_load_im2col(
            self.tile(stage)[start : start + count], self.array, barrier,
            pixel=item.origin[self.side] + start, channel=item.batch * window.channels + k,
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
        extent, origin = spec.outputs[self.side], item.origin[self.side]
        (line, lines), (deep, depth) = (0, extent), (0, spec.tiling.tile_k)
        if self.source.transposed:
            deep, depth = self._share(depth)
        else:
            line, lines = self._share(lines)
        batch = lang.minimum(item.batch, self.array.shape[0] - 1)  # one batch serves all
        tap = 0 if self.window is None else y * self.window.filter_width + x
        for piece in range(spec.pieces):
            for half in range(spec.halves[self.side]):
                tile = self.tile(stage, piece)[half * extent :][line : line + lines]
                region = self.array[
                    batch, tap + piece + half, origin + line : origin + line + lines
                ]
                yield tile[:, deep : deep + depth], region[:, k + deep : k + deep + depth]

    def _share(self, extent: int) -> tuple[Any, int]:
        count = extent // self.spec.sharers[self.side]
        return (self.place.m if self.side else self.place.n) * count, count
