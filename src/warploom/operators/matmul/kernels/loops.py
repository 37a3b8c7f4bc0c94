"""A batch of products as plain loops, for the families that are a schedule of them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from warploom import lang
from warploom.ir.dtypes import f32
from warploom.lang import Array, Value
from warploom.operators.matmul.kernels.products import ImplicitGemm
from warploom.tile.epilogue import Epilogue, EpilogueOperands
from warploom.tile.indexing import within
from warploom.tile.mainloop import BlockScales
from warploom.tile.spec import Accumulation


@dataclass(frozen=True, slots=True)
class ProductLoops:
    """`out.d[batch, i, j]` is the epilogue of the sum over k of `a[batch, i, k] * b[batch, j, k]`.

    K is taken in panels of `depth`. A "promoted" accumulation adds up each panel by itself, and a
    "scaled" one also multiplies it by its block's scales. A gated epilogue has its second factor
    in `values`. With `conv`, `a` is an NHWC image whose groups' channels come in runs, and `b` is
    [batch, j, run, element]. With four dimensions, `out.d` takes the slices of a split K.
    """

    epilogue: Epilogue
    depth: int
    accumulation: Accumulation
    a: Array
    b: Array
    out: EpilogueOperands
    values: Array | None = None
    scales: BlockScales | None = None
    conv: ImplicitGemm | None = None

    def trace(self) -> None:
        d, run = self.out.d, self.b.shape[3] if self.conv else 1
        # With at least one panel, the first product can set the sums.
        panels = lang.maximum(lang.ceil_div(self.b.shape[2], self.depth // run), 1)
        if self.scales:
            panels = self.scales.a.shape[2]
        factors = {"sums": self.b} | ({"value_sums": self.values} if self.values else {})
        is_split = d.ndim == 4
        if is_split:
            panels = lang.ceil_div(panels, d.shape[0])

        names = ("part", "batch", "i", "j") if is_split else ("batch", "i", "j")
        for *part, batch, i, j in lang.loops(**dict(zip(names, d.shape, strict=True))):
            totals = [_zero(name) for name in factors]
            for own in lang.loops(panel=panels):
                panel = part[0] * panels + own if is_split else own
                self._add_panel(totals, factors, (batch, i, j), panel)
            sums = [total[()] for total in totals]
            if is_split:
                d[part[0], batch, i, j] = sums[0]
            else:
                d[batch, i, j] = self.out.output(self.epilogue, (batch, i, j), sums)

    def _add_panel(
        self,
        totals: list[Array],
        factors: Mapping[str, Array],
        place: tuple[Value, Value, Value],
        panel: Value,
    ) -> None:
        batch, i, j = place
        running = self.accumulation == "running"
        parts = totals if running else [_zero(f"panel_{name}") for name in factors]
        for name, part, b in zip(("k", "value_k"), parts, factors.values(), strict=False):
            for within_panel in lang.loops(**{name: self.depth}):
                k = panel * self.depth + within_panel
                place_k = divmod(k, b.shape[3]) if self.conv else (k,)
                right = lang.select(place_k[0] < b.shape[2], b[batch, j, *place_k], 0)
                part[()] += lang.cast(self._left(batch, i, k), f32) * lang.cast(right, f32)
        if not running:
            for half, (total, part) in enumerate(zip(totals, parts, strict=True)):
                total[()] += part[()] * self._scale(batch, i, j + half * self.b.shape[1], panel)

    def _left(self, batch: Value, i: Value, k: Value) -> Value:
        a, conv, depth = self.a, self.conv, self.b.shape[2]
        if conv is None:
            return lang.select(k < depth, a[batch, i, k], 0)
        # Locating the run's first element, and not this one, shows that a run is contiguous.
        run = self.b.shape[3]
        r, s, channel = conv.tap(k // run * run)
        pixel = conv.input_pixel(i, r, s)
        c = (batch * conv.channels.value + channel) // run * run + k % run
        return lang.select((k // run < depth) & within(a, pixel), a[*pixel, c], 0)

    def _scale(self, batch: Value, i: Value, j: Value, block: Value) -> Any:
        if self.scales is None:
            return 1.0
        if self.out.d.ndim == 4:  # the last part may have panels past the end, of zeros
            block = lang.minimum(block, self.scales.a.shape[2] - 1)
        return self.scales.a[batch, i, block] * self.scales.of_b(batch, block, j)


def _zero(name: str) -> Array:
    total = lang.alloc(f32, name=name)
    total[()] = 0
    return total
