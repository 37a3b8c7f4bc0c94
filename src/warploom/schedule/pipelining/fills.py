"""The statements that fill a shared tile, and the TMA call that does the same, where one does."""

from dataclasses import dataclass

from warploom import ir, isa
from warploom.ir import walk
from warploom.ir.dtypes import mbarrier
from warploom.schedule import tree
from warploom.schedule.pipelining import nests
from warploom.schedule.pipelining.nests import ZERO, Nest, refuse

# Stands for the ring's barrier until there is a ring.
NO_BARRIER = ir.View.whole(ir.Buffer("barrier", mbarrier, (), "shared"))


@dataclass(frozen=True, slots=True)
class Fill:
    """`tile[indices] = value` over the whole tile. A dimension of extent 1 has no variable."""

    tile: ir.Buffer
    indices: dict[int, ir.Var]
    value: ir.Expr
    nest: ir.Stmt

    @staticmethod
    def of(stmt: ir.Stmt, tile: ir.Buffer) -> "Fill":
        nest = Nest.of(stmt)
        once = {loop.var: ZERO for loop in nest.loops if loop.extent == ir.Const(1)}
        body = walk.substitute(nest.body, once)
        guards, store = nests.unguarded(body[0])
        extents = {loop.var: loop.extent for loop in nest.loops if loop.var not in once}
        if len(body) == 1 and isinstance(store, ir.Store) and not store.reduce:
            wide = {d: i for d, i in enumerate(store.indices) if tile.shape[d] != ir.Const(1)}
            indices = {d: i for d, i in wide.items() if isinstance(i, ir.Var)}
            whole = {var: tile.shape[dim] for dim, var in indices.items()} == extents
            if whole and len(wide) == len(extents):
                value = ir.op("select", tree.conjunction(guards), store.value, 0)
                return Fill(tile, indices, value, stmt)
        refuse(
            f"`{tile.name}` must be filled whole, by one loop for each of its dimensions, as "
            "cache_read leaves it. The pipeline spreads the copy over threads by itself.",
            stmt.source,
        )

    def copied(self) -> tuple[list[ir.Expr], ir.Load] | None:
        """If the tile is a copy: the conditions for an element not to be 0, and its source."""
        conditions, value = [], self.value
        while isinstance(value, ir.Op) and value.kind == "select" and nests.is_zero(value.args[2]):
            conditions += tree.conjuncts(value.args[0])
            value = value.args[1]
        if not isinstance(value, ir.Load):
            return None
        # A condition may test an index that is read from an array, and nothing else in memory.
        indices = {load for index in value.indices for load in tree.loads(index)}
        if any(load not in indices for test in conditions for load in tree.loads(test)):
            return None
        return conditions, value

    def along_memory(self) -> int | None:
        """The dimension of the tile that steps along contiguous global memory."""
        copy = self.copied()
        for element in [copy[1]] if copy else tree.loads(self.value):
            if (inner := element.buffer.contiguous_dim) is not None:
                used = walk.variables(element.indices[inner])
                if dims := [dim for dim, var in self.indices.items() if var in used]:
                    return dims[-1]
        return None

    def view(self) -> ir.View:
        dims = tuple(self.indices)
        origin = (ZERO,) * len(self.tile.shape)
        return ir.View(self.tile, origin, tuple(self.tile.shape[dim] for dim in dims), dims)


def as_tiled_load(fill: Fill, facts: ir.Facts) -> ir.Call | None:
    """The `tma_load` of a tile that is a box of an array, with zeros only past the array's edge."""
    if (copy := fill.copied()) is None:
        return None
    conditions, element = copy
    box = box_of(element, list(fill.indices.values()), fill.view().shape, facts)
    if box is None or not all(nests.holds_in_bounds(c, element, facts) for c in conditions):
        return None
    return walk.replace(isa.tma_load.select(fill.view(), box, NO_BARRIER), source=fill.nest.source)


def box_of(
    element: ir.Load, along: list[ir.Var], shape: tuple[ir.Expr, ...], facts: ir.Facts
) -> ir.View | None:
    """The box that `element` sweeps as the variables run over `shape`, if TMA can move it."""
    array, origin = element.buffer, []
    dims: dict[ir.Var, int] = {}
    for dim, index in enumerate(element.indices):
        parts = nests.steps_of(index, along)
        if parts is None or list(parts[1].values()) not in ([], [1]) or set(parts[1]) & set(dims):
            return None
        origin.append(parts[0])
        dims.update(dict.fromkeys(parts[1], dim))
    if len(dims) < len(along) or not nests.tma_can_address(array):
        return None
    box = ir.View(array, tuple(origin), shape, tuple(dims[var] for var in along))
    inner, vector = array.contiguous_dim, 16 // array.dtype.size_bytes
    if inner not in box.dims or box.extents[box.dims.index(inner)] % vector:
        return None
    return box if facts.is_multiple(origin[inner], vector) else None
