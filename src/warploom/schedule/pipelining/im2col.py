"""Recognises a tile of a convolution's input, however its indices are spelled.

Fusing and splitting leave the geometry deep inside divisions. So it is read off the first pixels'
coordinates, as a guess, and `tensorize` then proves the call equal to the nest or rejects it.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from warploom import ir, isa
from warploom.errors import Error
from warploom.ir import walk
from warploom.ir.exprs import INTEGER_OPERATORS
from warploom.schedule import tensorize, tree
from warploom.schedule.pipelining import nests
from warploom.schedule.pipelining.fills import NO_BARRIER, Fill
from warploom.schedule.pipelining.nests import ZERO

MAX_STRIDE = 8
MAX_OFFSET = 255
CORNERS = range(-128, 128)
_OPERATORS = INTEGER_OPERATORS | {"min": np.minimum, "max": np.maximum}


def as_im2col_load(
    fill: Fill, proc: ir.Proc, tile_loops: Sequence[ir.For], facts: ir.Facts
) -> ir.Call | None:
    """The `tma_load_im2col` of a tile of output pixels by channels of an NHWC image."""
    try:
        call = _guess(fill, tile_loops, facts)
        if call is not None:
            assert isinstance(fill.nest, ir.For)
            tensorize.substitute_call(proc, fill.nest.var.name, call)
    except Error:
        return None
    return call


def _guess(fill: Fill, tile_loops: Sequence[ir.For], facts: ir.Facts) -> ir.Call | None:
    copy, across = fill.copied(), fill.along_memory()
    if copy is None or across is None or len(fill.indices) != 2:
        return None
    conditions, element = copy
    image, vector = element.buffer, 16 // element.dtype.size_bytes
    if len(image.shape) != 4 or image.contiguous_dim != 3:
        return None
    down = next(dim for dim in fill.indices if dim != across)
    view = fill.view() if down < across else fill.view().transposed()
    channels = nests.steps_of(element.indices[3], [fill.indices[across]])
    if channels is None or not facts.is_multiple(channels[0], vector):
        return None
    if not nests.tma_can_address(image) or view.extents[1] % vector:
        return None

    used = {var for index in element.indices[:3] for var in walk.variables(index)}
    pixels = _Pixels(
        {loop.var: loop.extent for loop in tile_loops if loop.var in used}
        | {fill.indices[down]: view.shape[0]}
    )
    n, y, x = element.indices[:3]
    rows, columns = ir.exprs.fixed(image.shape[1:3], "an image's size")
    width, stride_x = _run(pixels.values(x, np.arange(columns + len(CORNERS))))
    starts = np.arange(rows + len(CORNERS)) * width
    height, stride_y = _run(pixels.values(y, starts))
    if not pixels.values(n, starts).any():  # one image: nothing wraps, and a guard ends it
        height = pixels.count(conditions, (height + 1) * width, view.extents[0]) // width

    geometry: dict[str, Any] = {"height": height, "width": width}
    axes = (("y", y, height, stride_y, rows), ("x", x, width, stride_x, columns))
    for axis, index, outputs, stride, inputs in axes:
        tap = facts.simplify(walk.substitute_expr(index, dict.fromkeys(pixels.extents, ZERO)))
        low, high = facts.bounds(tap)
        last = low + (outputs - 1) * stride - (inputs - 1)
        if stride > MAX_STRIDE or high - low > MAX_OFFSET or not {low, last} <= set(CORNERS):
            return None
        geometry |= {f"stride_{axis}": stride, f"padding_{axis}": -int(low)}
        geometry[f"d{axis}"] = facts.simplify(tap - int(low))
    call = isa.tma_load_im2col.select(
        view, ir.View.whole(image), NO_BARRIER, pixel=pixels.first, channel=channels[0], **geometry
    )
    return walk.replace(call, source=fill.nest.source)


def _run(coordinates: np.ndarray) -> tuple[int, int]:
    """How many coordinates rise evenly from the first, and by how much."""
    steps = np.diff(coordinates)
    if steps[0] <= 0:
        return 1, 1
    return 1 + int(np.argmax(np.append(steps != steps[0], True))), int(steps[0])


class _Pixels:
    """The loops that count output pixels, outermost first. The last runs down the tile."""

    def __init__(self, extents: Mapping[ir.Var, ir.Expr]) -> None:
        self.extents = extents
        self._radix = [1, *ir.exprs.fixed(tuple(extents.values())[1:], "a tile loop's extent")]

    @property
    def first(self) -> ir.Expr:
        outer = list(self.extents)[:-1]
        return sum((var * math.prod(self._radix[n + 1 :]) for n, var in enumerate(outer)), ZERO)

    def values(self, expr: ir.Expr, pixels: Any) -> np.ndarray:
        """`expr` at these pixels, with every other variable at 0."""
        places = dict(zip(self.extents, nests.digits(pixels, self._radix), strict=True))

        def value(node: ir.Expr) -> Any:
            if isinstance(node, ir.Op) and node.kind in _OPERATORS:
                return _OPERATORS[node.kind](*map(value, node.args))
            return places.get(node, 0) if isinstance(node, ir.Var) else getattr(node, "value", 0)

        return np.broadcast_to(value(expr), pixels.shape)

    def count(self, conditions: Sequence[ir.Expr], limit: int, tile: int) -> int:
        """How many pixels there are: those of all the tiles, less the last tile's guarded ones."""
        extents = ir.exprs.fixed(tuple(self.extents.values()), "a tile loop's extent")
        total = math.prod(extents)
        last = np.arange(total - tile, total)
        own = [c for c in conditions if walk.variables(c) <= set(self.extents)]
        live = last[self.values(tree.conjunction(own), last)]
        return min(limit, int(live[-1]) + 1 if len(live) else total)
