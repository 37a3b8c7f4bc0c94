"""A tile's slots in shared memory, stored the way round that it is in global memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from warploom import ir, lang
from warploom.ir import walk
from warploom.schedule.pipelining import nests
from warploom.schedule.pipelining.nests import ZERO


@dataclass(frozen=True, slots=True)
class StageBuffers:
    """`buffer[stage]` holds `tile`, with the tile's dimensions in `order`."""

    tile: ir.Buffer
    buffer: ir.Buffer
    order: tuple[int, ...]

    @staticmethod
    def allocate(
        tile: ir.Buffer, depth: int, innermost: int | None, body: ir.Block
    ) -> "StageBuffers":
        """`innermost` is the dimension that the loads would like to be contiguous."""
        order = list(range(len(tile.shape)))
        if tile.layout is None:
            required = fp8_depth(tile, body)
            last = innermost if required is None else required
            order.sort(key=lambda dim: (dim == last, tile.extents[dim] > 1))
        shape = (depth, *(tile.extents[dim] for dim in order))
        size = tile.dtype.size_bytes
        if tile.layout is not None:
            span = tile.layout.span("memory")
            layout = tile.layout.tiled(shape, "memory", span + -span % (1024 // size))
        elif len(order) > 1 and shape[-1] * size % 16 == 0:
            layout = ir.Layout.swizzled(shape, size)
        else:
            span = math.prod(shape[1:])
            layout = ir.Layout.row_major(shape[1:]).tiled(shape, "memory", span + -span % 128)
        array = lang.alloc(tile.dtype, *shape, space="shared", layout=layout, name=tile.name)
        return StageBuffers(tile, array.view.buffer, tuple(order))

    def indices(self, stage: ir.Expr, indices: Sequence[ir.Expr]) -> tuple[ir.Expr, ...]:
        return (stage, *(indices[dim] for dim in self.order))

    def view(self, stage: ir.Expr, view: ir.View) -> ir.View:
        dims = tuple(1 + self.order.index(dim) for dim in view.dims)
        return ir.View(self.buffer, self.indices(stage, view.origin), view.shape, dims)

    def element(self, stage: ir.Expr, places: dict[int, ir.Expr]) -> tuple[ir.Expr, ...]:
        return self.indices(stage, [places.get(dim, ZERO) for dim in range(len(self.order))])

    def redirected(self, block: ir.Block, stage: ir.Expr) -> ir.Block:
        """`block`, reading this stage where it read the tile."""

        def load(expr: ir.Expr) -> ir.Expr:
            if isinstance(expr, ir.Load) and expr.buffer == self.tile:
                return ir.Load(self.buffer, self.indices(stage, expr.indices))
            return expr

        def rule(stmt: ir.Stmt) -> ir.Block:
            stmt = walk.map_own_exprs(stmt, lambda expr: walk.rewrite_expr(expr, load))
            if not isinstance(stmt, ir.Call):
                return (stmt,)
            args = [
                self.view(stage, arg)
                if isinstance(arg, ir.View) and arg.buffer == self.tile
                else arg
                for arg in stmt.args
            ]
            return (walk.replace(stmt, args=tuple(args)),)

        return walk.rewrite(block, rule)


def fp8_depth(tile: ir.Buffer, body: ir.Block) -> int | None:
    """The dimension that must be contiguous because tensor cores read FP8 only along K."""
    if not tile.dtype.is_fp8:
        return None
    calls = [(call, nests.operands(call)) for call in nests.calls_in(body)]
    views = [
        (named[port], axis)
        for call, named in calls
        if nests.is_call(call, "wgmma", "mma")
        for port, axis in (("a", 1), ("b", 0))
    ]
    for view, axis in views:
        if view.buffer == tile:
            return int(view.dims[axis])
        for call, named in calls:
            moves = nests.is_call(call, "ldmatrix") and (named["src"].buffer, named["dst"].buffer)
            if moves == (tile, view.buffer):
                return int(named["src"].dims[named["dst"].dims.index(view.dims[axis])])
    return None
