"""A batch of products as plain loops, for the families that are a schedule of them.

A convolution is the same loops: a batch is a group, a row is a pixel, and k runs over a window.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from warploom import lang
from warploom.ir.dtypes import f32
from warploom.lang import Array, Value
from warploom.library.epilogue import Epilogue
from warploom.library.indexing import divide, within
from warploom.operators.matmul.kernels.products import MatmulProduct, Traced


@dataclass(frozen=True, slots=True)
class ProductLoops:
    """`d[batch, i, j]` is the sum over k of `a[batch, i, k] * b[batch, j, k]`, finished.

    K is taken in panels of `depth`. "promoted" sums add up each panel by itself, and "scaled" ones
    also multiply it by its block's scales. A gated epilogue has its second factor in `values`.
    With a `run`, `a` is an NHWC image whose groups' channels come in runs of that many, and `b` is
    [batch, j, run, element]. A `d` of four dimensions takes the sums of each part of a split K.
    """

    epilogue: Epilogue
    depth: int
    sums: str = "running"
    run: int = 0

    def __call__(self, given: Traced) -> None:
        b, d = given["b"], given["d"]
        # With at least one panel, the first product can set the sums.
        panels = lang.maximum(lang.ceil_div(b.shape[2], self.depth // max(self.run, 1)), 1)
        if self.sums == "scaled":
            panels = given["blocks_a"].shape[2]
        factors = {"sums": b} | ({"value_sums": given["values"]} if self.epilogue.gated else {})
        split = len(d.shape) == 4
        if split:
            panels = lang.ceil_div(panels, d.shape[0])

        names = ("part", "batch", "i", "j")[not split :]
        for *part, batch, i, j in lang.loops(**dict(zip(names, d.shape, strict=True))):
            totals = [_zero(name) for name in factors]
            for own in lang.loops(panel=panels):
                panel = part[0] * panels + own if split else own
                self._add_panel(given, totals, factors, (batch, i, j), panel)
            sums = [total[()] for total in totals]
            if split:
                d[part[0], batch, i, j] = sums[0]
            else:
                product = MatmulProduct(self.sums == "scaled")
                d[batch, i, j] = product.finish(given, self.epilogue, (batch, i, j), sums)

    def _add_panel(
        self,
        given: Traced,
        totals: list[Array],
        factors: Mapping[str, Array],
        place: tuple[Value, Value, Value],
        panel: Value,
    ) -> None:
        batch, i, j = place
        running = self.sums == "running"
        parts = totals if running else [_zero(f"panel_{name}") for name in factors]
        for name, part, b in zip(("k", "value_k"), parts, factors.values(), strict=False):
            for within_panel in lang.loops(**{name: self.depth}):
                k = panel * self.depth + within_panel
                place_k = (k // self.run, k % self.run) if self.run else (k,)
                right = lang.select(place_k[0] < b.shape[2], b[batch, j, *place_k], 0)
                part[()] += lang.cast(self._left(given, batch, i, k), f32) * lang.cast(right, f32)
        for half, (total, part) in enumerate(() if running else zip(totals, parts, strict=True)):
            column = j + half * given["b"].shape[1]
            total[()] += part[()] * self._scale(given, batch, i, column, panel)

    def _left(self, given: Traced, batch: Value, i: Value, k: Value) -> Value:
        a, depth = given["a"], given["b"].shape[2]
        if not self.run:
            return lang.select(k < depth, a[batch, i, k], 0)
        # Said of the run's first element, which shows that a run is contiguous.
        first = k // self.run * self.run
        tap, channel = divide(first, given, "channels")
        r, s = divide(tap, given, "taps_across")
        row, q = divide(i, given, "out_width")
        image, p = divide(row, given, "out_height")
        y = p * given["stride_y"] + r * given["dilation_y"] - given["padding_y"]
        x = q * given["stride_x"] + s * given["dilation_x"] - given["padding_x"]
        c = (batch * given["channels"] + channel) // self.run * self.run + k % self.run
        return lang.select((k // self.run < depth) & within(a, (image, y, x)), a[image, y, x, c], 0)

    def _scale(self, given: Traced, batch: Value, i: Value, j: Value, panel: Value) -> Any:
        if self.sums != "scaled":
            return 1.0
        product, block = MatmulProduct(True), panel
        if len(given["d"].shape) == 4:  # the last part may have panels past the end, of zeros
            block = lang.minimum(panel, given["blocks_a"].shape[2] - 1)
        left = product.block_scale(given, "a", batch, i, block)
        return left * product.block_scale(given, "b", batch, j, block)


def _zero(name: str) -> Array:
    total = lang.alloc(f32, name=name)
    total[()] = 0
    return total
