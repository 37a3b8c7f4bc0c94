"""From views to the operands of PTX: addresses and registers.

A layout is checked by enumerating the tile, at every origin that the view could have.
"""

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from warploom.errors import Error
from warploom.ir import (
    Address,
    Buffer,
    Const,
    Expr,
    Facts,
    Layout,
    Registers,
    View,
    as_expr,
    cast,
    print_view,
)
from warploom.ir.dtypes import i64
from warploom.ir.exprs import Operand
from warploom.ir.layout import Axis


def layout_of(buffer: Buffer) -> Layout:
    assert buffer.layout is not None, f"lowering gave `{buffer.name}` no layout"
    return buffer.layout


def box(view: View, starts: Sequence[Operand], extents: Sequence[int]) -> View:
    """A part of `view`."""
    return View(view.buffer, view.indices(starts), tuple(map(Const, extents)), view.dims, view.rank)


def offsets(view: View, facts: Facts, axis: Axis = "memory") -> np.ndarray:
    """Each element's position on `axis` less that of the first, wherever the view starts."""
    total = np.zeros(view.extents, np.int64)
    for dim, (relative, _) in enumerate(_positions(view, facts, axis)):
        if relative is None:
            raise Error(
                f"{print_view(view)} may straddle two tiles of its buffer's "
                f"{layout_of(view.buffer)}. Start it on a multiple of its size."
            )
        if dim in view.dims:
            shape = [-1 if other == dim else 1 for other in view.dims]
            total += relative.reshape(shape)
    return total


def start_multiple(view: View, facts: Facts, axis: Axis = "memory") -> int:
    """A number that divides the first element's position on `axis`; 0 if that is always 0."""
    return math.gcd(*(multiple for _, multiple in _positions(view, facts, axis)))


def require_aligned(view: View, facts: Facts, alignment_bytes: int) -> None:
    """In global memory, refuses only a start that is never aligned within its row."""
    size = view.dtype.size_bytes
    if view.buffer.space == "global":
        pairs = zip(view.origin, view.buffer.element_strides, strict=True)
        starts = [start for start, stride in pairs if stride == Const(1, i64)]
        modulus, residue = facts.congruence(as_expr(sum(starts)))
        misses = residue * size % math.gcd(modulus * size, alignment_bytes)
    else:
        misses = start_multiple(view, facts) * size % alignment_bytes
    if misses:
        raise Error(f"{print_view(view)} must start on a multiple of {alignment_bytes} bytes.")


def require_contiguous(view: View, facts: Facts) -> None:
    """The view's elements follow one another in memory, in row-major order."""
    if view.buffer.space == "global":
        expected = 1
        for dim, extent in zip(view.dims[::-1], view.extents[::-1], strict=True):
            if extent > 1 and view.buffer.element_strides[dim] != Const(expected, i64):
                raise Error(
                    f"{print_view(view)} must be contiguous, with strides fixed when traced."
                )
            expected *= extent
    elif (offsets(view, facts).ravel() != np.arange(math.prod(view.extents))).any():
        raise Error(f"{print_view(view)} is not contiguous in its {layout_of(view.buffer)}.")


def require_same_bytes(dst: View, src: View, facts: Facts) -> None:
    """Each shared tile fills a run of memory, and copying the run copies the tile."""
    places, size = offsets(src, facts), src.dtype.size_bytes
    swizzles = {layout_of(view.buffer).swizzle_bytes for view in (dst, src)}
    unit_bytes = 8 * max(swizzles) or 16  # a swizzle repeats after eight of its rows
    alike = len(swizzles) == 1 and (offsets(dst, facts) == places).all()
    if not alike or places.max() >= places.size or places.size * size % unit_bytes:
        raise Error(
            f"{print_view(dst)} and {print_view(src)} must be laid out alike, each in one run of "
            f"memory that is a multiple of {unit_bytes} bytes."
        )
    for view in dst, src:
        require_aligned(view, facts, unit_bytes)


def offset_bytes(buffer: Buffer, indices: Sequence[Expr]) -> Expr:
    """An element's distance from the buffer's start, before any swizzle."""
    if buffer.space == "global":
        pairs = zip(indices, buffer.element_strides, strict=True)
        return (
            cast(sum(cast(i, i64) * stride for i, stride in pairs), i64) * buffer.dtype.size_bytes
        )
    return as_expr(layout_of(buffer).position(indices, "memory")) * buffer.dtype.size_bytes


def address(view: View, within: Sequence[Operand] | None = None) -> Expr:
    """Where a thread finds the view's first element, or the one at `within`, in its own block."""
    buffer = view.buffer
    offset = offset_bytes(buffer, view.origin if within is None else view.indices(within))
    return Address(buffer) + (buffer.layout.swizzle(offset) if buffer.layout else offset)


def tile_address(view: View) -> Expr:
    """The start of a shared tile for hardware that applies the swizzle itself."""
    return Address(view.buffer) + offset_bytes(view.buffer, view.origin)


def registers(
    view: View, facts: Facts, tile: Layout | None = None, reads: bool = True, writes: bool = False
) -> Registers:
    """The registers that hold a view, in the order that the instruction numbers them.

    A fragment must be spread over threads as `tile` is. A local view goes in row-major order.
    """
    layout = layout_of(view.buffer)
    axis: Axis = "memory" if tile is None else "register"
    held = offsets(view, facts, axis)
    order = held.ravel()
    if tile is not None:
        order = np.zeros(tile.span("register"), np.int64)
        order[tile.positions("register")] = held
        if (
            (layout.opaque, layout.replicas) != (tile.opaque, tile.replicas)
            or (offsets(view, facts, "thread") != tile.positions("thread")).any()
            or (order[tile.positions("register")] != held).any()
            or start_multiple(view, facts, "thread") % tile.span("thread")
        ):
            raise Error(f"{print_view(view)} must be held as {tile}; its buffer has {layout}.")
    packed = max(1, 4 // view.dtype.size_bytes)
    firsts = order[::packed]
    whole = len(order) % packed == 0 and start_multiple(view, facts, axis) % packed == 0
    if (
        not whole
        or (
            order.reshape(-1, packed) != firsts[:, None] // packed * packed + np.arange(packed)
        ).any()
    ):
        raise Error(f"{print_view(view)} must fill whole 32-bit registers, in order.")
    start = first_register(view, facts, axis)
    return Registers(view.buffer, tuple(start + int(n) // packed for n in firsts), reads, writes)


def first_register(view: View, facts: Facts, axis: Axis) -> Expr:
    """The number of the register that holds the view's first element."""
    start = layout_of(view.buffer).position([facts.expand(i) for i in view.origin], axis)
    return facts.simplify(as_expr(start) // max(1, 4 // view.dtype.size_bytes))


def _positions(view: View, facts: Facts, axis: Axis) -> Iterator[tuple[np.ndarray | None, int]]:
    """`_along` each dimension of the buffer, from every origin that the view could have."""
    layout = layout_of(view.buffer)
    lengths = dict(zip(view.dims, view.extents, strict=True))
    for dim, (origin, extent) in enumerate(zip(view.origin, layout.shape, strict=True)):
        length = lengths.get(dim, 1)
        modulus, residue = facts.congruence(origin)
        low, high = facts.bounds(origin)
        low, high = max(0, low), min(high, extent - length)
        starts = tuple([n for n in range(residue, extent, modulus or extent) if low <= n <= high])
        if not starts:
            raise Error(f"{print_view(view)} lies outside its buffer, of shape {layout.shape}.")
        yield _along(layout, dim, starts, length, axis)


@functools.lru_cache(maxsize=4096)
def _along(
    layout: Layout, dim: int, starts: tuple[int, ...], length: int, axis: Axis
) -> tuple[np.ndarray | None, int]:
    """A run's positions less its first, or None if the start changes them; and the firsts' gcd."""
    positions = layout.along(dim, np.array(starts)[:, None] + np.arange(length), axis)
    relative = positions - positions[:, :1]
    same = (relative == relative[0]).all()
    return relative[0].copy() if same else None, int(np.gcd.reduce(positions[:, 0]))
