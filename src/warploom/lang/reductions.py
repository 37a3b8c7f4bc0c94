"""Reductions along the axes of a tile, and a tile's own indices."""

from collections.abc import Sequence
from typing import Any

from warploom.errors import Error
from warploom.ir import pseudo
from warploom.ir.exprs import arithmetic_type
from warploom.lang import tiles
from warploom.lang.builder import current, here
from warploom.lang.constructs import let
from warploom.lang.values import Array, Broadcast, Value, operand

Axes = int | Sequence[int] | None


def sum(
    tile: Any, axis: Axes = None, *, keepdims: bool = False, cluster: bool = False, out: Any = None
) -> Any:
    """The sum along `axis`, or of the whole tile as a number, in float32 or int32.

    Every thread that holds part of the tile must reach it, and all get the same bits. With
    `cluster`, the blocks of the cluster add their tiles too.
    """
    return _reduce("sum", tile, axis, keepdims, cluster, out)


def max(
    tile: Any, axis: Axes = None, *, keepdims: bool = False, cluster: bool = False, out: Any = None
) -> Any:
    """Like `sum`, for the largest element. NaN if any is NaN."""
    return _reduce("max", tile, axis, keepdims, cluster, out)


def min(
    tile: Any, axis: Axes = None, *, keepdims: bool = False, cluster: bool = False, out: Any = None
) -> Any:
    """Like `sum`, for the smallest element. NaN if any is NaN."""
    return _reduce("min", tile, axis, keepdims, cluster, out)


def indices(like: Any) -> Any:
    """`rows, columns = wl.indices(S)`: each element's place along each axis of a tile or a shape.

    They are as long as the tile on their own axis and 1 on the others, so they broadcast. A tile
    of one axis gives one result.
    """
    shape = tuple(getattr(like, "shape", like)) if not isinstance(like, int) else (like,)
    if not shape or not all(isinstance(extent, int) and extent > 0 for extent in shape):
        raise Error(f"wl.indices takes a tile or a shape, of fixed sizes, not {like!r}.")

    def along(axis: int) -> Array:
        own = tuple(extent if place == axis else 1 for place, extent in enumerate(shape))
        return Array(tiles.generated(own, lambda position: position[axis]))

    return along(0) if len(shape) == 1 else tuple(map(along, range(len(shape))))


def _reduce(name: str, tile: Any, axis: Axes, keepdims: bool, cluster: bool, out: Any) -> Any:
    source = operand(tile)
    if not isinstance(source, tiles.Tile) or isinstance(axis, Array | Broadcast | Value | float):
        pair = {"max": "wl.maximum(a, b)", "min": "wl.minimum(a, b)", "sum": "a + b"}[name]
        raise Error(f"wl.{name} reduces one tile. For two operands, write {pair}.")
    axes, dtype = _checked_axes(name, axis, len(source.shape)), arithmetic_type(source.view.dtype)
    if dtype.size_bytes > 4:
        raise Error(f"wl.{name} takes elements of at most 32 bits, not {source.view.dtype}.")
    kept = tuple(extent for place, extent in enumerate(source.shape) if place not in axes)
    shape, whole = kept or (1,), tiles.whole_fragment(source)
    is_fresh = out is None
    if is_fresh:
        out = Array(tiles.temporary(dtype, shape))
    elif not (
        isinstance(out, Array)
        and tiles.is_whole_fragment(out.view)
        and (out.dtype, out.shape) == (dtype, shape)
    ):
        raise Error(f"wl.{name}: `out` must be a whole {dtype} fragment of shape {shape}.")
    current().statements.append(pseudo.reduce(name, whole, out.view, axes, bool(cluster), here()))
    if not kept:
        # As a number of its own, it may be used under any condition without binding the tile.
        return let(out[0], "reduced") if is_fresh else out[0]
    return Broadcast(tiles.Tile(out.view, axes)) if keepdims else out


def _checked_axes(name: str, axis: Axes, rank: int) -> tuple[int, ...]:
    given: Any = range(rank) if axis is None else axis
    given = given if isinstance(given, Sequence) else [given]
    if not given or not all(isinstance(n, int) and -rank <= n < rank for n in given):
        raise Error(f"wl.{name}: a tile of {rank} axes has no axis {axis!r}.")
    return tuple(sorted({n % rank for n in given}))
