"""Tile expressions: each operation on whole tiles is one `elements` loop into a new fragment.

So a result is an ordinary fragment, and holds the value that it had at its line. `lang/fusion.py`
later joins the loops wherever that changes nothing.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from warploom import ir
from warploom.errors import Error
from warploom.ir import pseudo
from warploom.lang.builder import current, here

Shape = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Tile:
    """A view as an operand. `new_axes` are the places of the axes of length 1 that `None` adds."""

    view: ir.View
    new_axes: tuple[int, ...] = ()

    @property
    def shape(self) -> Shape:
        view, name = self.view, self.view.buffer.name
        if not all(isinstance(extent, ir.Const) for extent in view.shape):
            raise Error(
                f"a tile has a fixed shape, and this slice of `{name}` has none. Take a fixed "
                f"slice of it, as in {name}[:end][0:64]: what passes `end` is zero, or is dropped."
            )
        if view.bounds and view.buffer.space in ("local", "fragment"):
            raise Error(f"this tile may pass the slice that it is cut from. Slice `{name}` itself.")
        if view.buffer.space != "global" and any(map(self._overruns, view.dims, view.extents)):
            raise Error(
                f"{ir.print_view(view)} passes the edge of `{name}`. Only global memory is clipped."
            )
        extents = list(view.extents)
        for place in self.new_axes:
            extents.insert(place, 1)
        return tuple(extents)

    def _overruns(self, dim: int, extent: int) -> bool:
        start, size = self.view.origin[dim], self.view.buffer.shape[dim]
        least = start.value if isinstance(start, ir.Const) else 0
        is_clipped = any(bound.dim == dim for bound in self.view.bounds)
        return isinstance(size, ir.Const) and least + extent > size.value and not is_clipped

    def element(self, indices: Sequence[ir.Expr]) -> ir.Load:
        """The element that broadcasts to `indices`, which may have more axes than the tile."""
        shape = self.shape
        own = zip(indices[len(indices) - len(shape) :], shape, strict=True)
        within = [
            index if extent > 1 else ir.Const(0)
            for place, (index, extent) in enumerate(own)
            if place not in self.new_axes
        ]
        return ir.Load(self.view.buffer, self.view.indices(within))


def elementwise(function: Callable[..., ir.Expr], operands: Sequence[Any]) -> ir.View:
    """A new fragment of `function` of the operands' elements. Numbers and tiles broadcast."""
    shape = broadcast_shape([x.shape for x in operands if isinstance(x, Tile)])
    held = [_in_registers(x) if isinstance(x, Tile) else _computed_once(x) for x in operands]

    def value(indices: Sequence[ir.Expr]) -> ir.Expr:
        return function(*(x.element(indices) if isinstance(x, Tile) else x for x in held))

    return generated(shape, value)


def generated(shape: Shape, value: Callable[[Sequence[ir.Expr]], ir.Expr]) -> ir.View:
    """A new fragment, each of whose elements is `value` of its indices."""
    indices = _indices(shape)
    expr = value(indices)
    result = temporary(expr.dtype, shape)
    _store_each(result, indices, expr)
    return result


def assign(dst: ir.View, src: Tile | ir.Expr | float) -> None:
    """`dst[...] = src`, in any memory space. The source is broadcast and converted."""
    shape = Tile(dst).shape
    if src == Tile(dst):
        return
    if isinstance(src, Tile) and broadcast_shape([src.shape, shape]) != shape:
        raise Error(f"a tile of shape {src.shape} does not fit `{dst.buffer.name}`'s {shape}.")
    if dst.rank is not None:
        raise Error("another block's shared memory is reached by isa.copy, not by a whole tile.")
    plain = src.view if isinstance(src, Tile) and src == Tile(src.view) else None
    if plain and plain.extents != shape:
        plain = None
    statements = current().statements
    if dst.buffer.space in ("global", "shared"):
        if not (plain and is_whole_fragment(plain)):
            staged = temporary(plain.dtype if plain else _type_of(src, dst.dtype), shape)
            assign(staged, src)
            plain = staged
        statements.append(pseudo.copy(dst, plain, here()))
    elif plain and plain.buffer.space in ("global", "shared") and is_whole_fragment(dst):
        if plain.rank is not None:
            raise Error("another block's shared memory is reached by isa.copy, not as a tile.")
        statements.append(pseudo.copy(dst, plain, here()))
    elif plain and plain.buffer.space == "local":
        _copy_in_thread(dst, plain)
    else:
        _assign_registers(dst, _in_registers(src) if isinstance(src, Tile) else _computed_once(src))


def whole_fragment(tile: Tile) -> ir.View:
    """The tile as all of one fragment, which is a copy unless it is that already."""
    if tile.new_axes or not is_whole_fragment(tile.view):
        return elementwise(lambda element: element, [tile])
    return tile.view


def is_whole_fragment(view: ir.View) -> bool:
    """A procedure's parameter is not: its caller may pass a slice."""
    buffer = view.buffer
    is_own = buffer.space == "fragment" and buffer.name not in current().parameters
    return is_own and view == ir.View.whole(buffer)


def temporary(dtype: ir.DType, shape: Shape, layout: ir.Layout | None = None) -> ir.View:
    builder = current()
    extents = tuple(map(ir.Const, shape))
    buffer = ir.Buffer(builder.name("tile"), dtype, extents, "fragment", layout=layout)
    builder.temporaries.add(buffer.name)
    builder.statements.append(ir.Alloc(buffer, source=here()))
    return ir.View.whole(buffer)


def broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    result = tuple(map(max, zip(*padded, strict=True)))
    if any(n not in (1, most) for shape in padded for n, most in zip(shape, result, strict=True)):
        raise Error(
            f"tiles of shapes {' and '.join(map(str, shapes))} do not broadcast. One value for "
            "each row is written `values[:, None]`."
        )
    return result


def _assign_registers(dst: ir.View, src: Tile | ir.Expr | float) -> None:
    if isinstance(src, Tile) and _may_overlap(dst, src.view):
        src = Tile(elementwise(lambda element: element, [src]))
    target = dst if dst.buffer.space == "fragment" else _thread_private(dst)
    indices = _indices(dst.extents)
    value = src.element(indices) if isinstance(src, Tile) else src
    _store_each(target, indices, ir.cast(value, dst.dtype))
    if target is not dst:
        _copy_in_thread(dst, target)


def _in_registers(tile: Tile) -> Tile:
    view = tile.view
    if view.buffer.space == "fragment":
        return tile
    is_local = view.buffer.space == "local"
    held = _thread_private(view) if is_local else temporary(view.dtype, view.extents)
    assign(held, Tile(view))
    return dataclasses.replace(tile, view=held)


def _thread_private(like: ir.View) -> ir.View:
    """A fragment that each thread holds whole, as it does a local buffer."""
    layout = ir.Layout([]).tiled(like.extents, "register")
    return temporary(like.dtype, like.extents, layout)


def _copy_in_thread(dst: ir.View, src: ir.View) -> None:
    if _may_overlap(dst, src) or (dst.buffer.space == "fragment" and not dst.buffer.layout):
        return _assign_registers(dst, _in_registers(Tile(src)))
    indices, source = _indices(dst.extents), here()
    value = ir.cast(ir.Load(src.buffer, src.indices(indices)), dst.dtype)
    stmt: ir.Stmt = ir.Store(dst.buffer, dst.indices(indices), value, source=source)
    for var, extent in zip(indices[::-1], dst.shape[::-1], strict=True):
        stmt = ir.For(var, extent, (stmt,), "unroll", source=source)
    current().statements.append(stmt)


def _may_overlap(a: ir.View, b: ir.View) -> bool:
    return current().storage_of(a.buffer) == current().storage_of(b.buffer)


def _type_of(src: Tile | ir.Expr | float, default: ir.DType) -> ir.DType:
    return src.view.dtype if isinstance(src, Tile) else default


def _indices(shape: Shape) -> tuple[ir.Var, ...]:
    letters = "ijk" if len(shape) <= 3 else "e" * len(shape)
    return tuple(ir.Var(current().name(letter)) for letter in letters[: len(shape)])


def _computed_once(number: Any) -> Any:
    if not isinstance(number, ir.Op):
        return number
    builder = current()
    var = ir.Var(builder.name("scalar"), number.dtype)
    builder.statements.append(ir.Let(var, number, source=here()))
    return var


def _store_each(dst: ir.View, indices: tuple[ir.Var, ...], value: ir.Expr) -> None:
    builder, source = current(), here()
    store = ir.Store(dst.buffer, dst.indices(indices), value, source=source)
    builder.tile_loops.add(indices)
    builder.statements.append(ir.Elements(indices, dst, (store,), source=source))
