"""Stores a fragment through shared memory, so that whole rows reach global memory at once.

Each warp stages its own 16 rows, 128 bytes of columns at a time, so no warp waits for another.
TMA then takes the piece if it is a box of the array; otherwise the lanes store 16 bytes each.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from warploom import ir, isa, lang
from warploom.ir import walk
from warploom.ir.dtypes import bf16, f16, f32, i32
from warploom.lang.builder import current
from warploom.schedule import tree
from warploom.schedule.pipelining import nests
from warploom.schedule.pipelining.fills import box_of
from warploom.schedule.pipelining.nests import ZERO, refuse

ROWS = 16
_ROW_BYTES = 128
_VECTOR_BYTES = 16


@dataclass(frozen=True, slots=True)
class StoreNest:
    """A loop over a fragment that ends by storing one element of an array where `guards` hold."""

    nest: ir.Elements
    guards: list[ir.Expr]
    store: ir.Store

    @staticmethod
    def find(body: ir.Block, array: ir.Buffer) -> "StoreNest":
        loops = [stmt for stmt in walk.statements(body) if isinstance(stmt, ir.Elements)]
        writers = [loop for loop in loops if array in walk.written((loop,))]
        if len(writers) == 1 and len(writers[0].vars) == 2 and writers[0] in body:
            nest = writers[0]
            guards, store = nests.unguarded(nest.body[-1])
            after = loops[[id(loop) for loop in loops].index(id(nest)) + 1 :]
            others = (*nest.body[:-1], *after)
            sets = isinstance(store, ir.Store) and store.buffer == array and not store.reduce
            if sets and array not in walk.written(others) | nests.buffers_in(tuple(after)):
                assert isinstance(store, ir.Store)
                return StoreNest(nest, guards, store)
        refuse(
            f"`{array.name}` can be staged only if the last statement of one outermost nest over "
            "the sums sets it, and nothing uses it afterwards. Leave it out of `stores`.",
            writers[0].source if writers else None,
        )

    @property
    def element(self) -> ir.Load:
        return ir.Load(self.store.buffer, self.store.indices)

    @property
    def columns(self) -> int:
        """Of one piece."""
        return math.gcd(self.nest.view.extents[1], _ROW_BYTES // self.element.dtype.size_bytes)

    def box(self, facts: ir.Facts) -> ir.View | None:
        """The piece at the fragment's corner, if TMA can store it."""
        array, shape = self.store.buffer, (ir.Const(ROWS), ir.Const(self.columns))
        box = box_of(self.element, list(self.nest.vars), shape, facts)
        inner = array.contiguous_dim
        if box is None or inner is None or self.columns * array.dtype.size_bytes < _VECTOR_BYTES:
            return None
        # TMA writes up to the next 16 bytes of a row, so rows must end on one.
        ends = _rows_end_aligned(array, inner, facts)
        clips = all(nests.holds_in_bounds(guard, self.element, facts) for guard in self.guards)
        starts_inside = all(facts.bounds(start)[0] >= 0 for start in box.origin)
        return box if ends and clips and starts_inside else None

    def has_vectors(self, facts: ir.Facts) -> bool:
        """Whether the columns form aligned runs of 16 bytes, which only the row's end can cut."""
        array, column = self.store.buffer, self.nest.vars[1]
        inner, width = array.contiguous_dim, _VECTOR_BYTES // array.dtype.size_bytes
        if inner is None or not nests.rows_align(array, _VECTOR_BYTES) or self.columns % width:
            return False
        parts = nests.steps_of(self.store.indices[inner], [column])
        moves = sum(column in walk.variables(index) for index in self.store.indices)
        varying = [guard for guard in self.guards if column in walk.variables(guard)]
        return (
            parts is not None
            and (parts[1], moves) == ({column: 1}, 1)
            and facts.is_multiple(parts[0], width)
            and all(nests.holds_in_bounds(guard, self.element, facts) for guard in varying)
        )


class StagedStore:
    """The shared memory for one output, and the code that stores through it."""

    def __init__(
        self,
        output: StoreNest,
        warps: int,
        unit: str,
        tma: bool,
        facts: ir.Facts,
        over: ir.Buffer | None = None,
    ) -> None:
        self.output, self.facts = output, facts
        self.band = 64 if unit == "warpgroup" else ROWS  # rows that the unit's warps hold at once
        self.box = box = output.box(facts) if tma else None
        self.by_tma = box is not None
        self.usable = self.by_tma or output.has_vectors(facts)
        self.matrices = tma and output.element.dtype in (f16, bf16)
        if not self.usable:
            return
        self.flipped = box is not None and box.dims[0] == box.buffer.contiguous_dim
        piece = (output.columns, ROWS) if self.flipped else (ROWS, output.columns)
        shape, dtype = (warps, 1 + self.by_tma, *piece), output.element.dtype
        layout = ir.Layout.swizzled(shape, dtype.size_bytes)
        name = f"{output.store.buffer.name}_staged"
        under = None if over is None else lang.Array(ir.View.whole(over))
        self.pieces = lang.alloc(
            dtype, *shape, space="shared", layout=layout, name=name, over=under
        )
        self._turn: Any = None

    def begin(self) -> None:
        """Before the first tile. Two slots alternate, so an odd count of pieces needs a counter."""
        output = self.output
        rows, columns = output.nest.view.extents
        if self.by_tma and rows // self.band * (columns // output.columns) % 2:
            self._turn = lang.alloc(i32, name="next_slot")
            self._turn[()] = 0

    def store(self, spare: bool) -> None:
        """`spare` says that nothing reads the fragment afterwards."""
        output = self.output
        rows, columns = output.nest.view.extents
        count, warp = columns // output.columns, isa.warp_index()
        for band, piece in lang.loops("unroll", band=rows // self.band, piece=count):
            slot = (band * count + piece) % 2 if self.by_tma else 0
            if self._turn is not None:
                slot = lang.let(self._turn[()], "slot")
                self._turn[()] = slot ^ 1
            staged = self.pieces[warp, slot]
            staged = staged.T if self.flipped else staged
            top, left = band * self.band, piece * output.columns
            own = (top + warp % (self.band // ROWS) * ROWS).expr
            self._stage(staged.view, (top.expr, left.expr), own, spare)
            if self.by_tma:
                isa.fence_proxy_async()
            isa.sync_warp()
            if self.box is not None:
                place = walk.replace(self.box, origin=self.box.indices((own, left.expr)))
                with lang.when(isa.elect()):
                    isa.tma_store(place, staged)
                    isa.bulk_commit()
            else:
                self._by_lanes(staged, own, left.expr)

    def finish(self) -> None:
        """After the last tile. Shared memory must outlive the stores that read it."""
        if self.by_tma:
            with lang.when(isa.elect()):
                isa.bulk_wait(0, read=True)

    def _stage(
        self, staged: ir.View, corner: tuple[ir.Expr, ...], own: ir.Expr, spare: bool
    ) -> None:
        output = self.output
        nest, sums = output.nest, output.nest.view.buffer
        shape = (ir.Const(self.band), ir.Const(output.columns))
        row, column = (start + var for start, var in zip(corner, nest.vars, strict=True))
        shifted = dict(zip(nest.vars, (row, column), strict=True))

        def each_element(store: ir.Stmt | None) -> None:
            body = walk.substitute((*nest.body[:-1], *([store] if store else [])), shifted)
            if body:
                view = ir.View(sums, corner, shape, (0, 1))
                current().statements.append(walk.replace(nest, view=view, body=body))

        value = output.store.value
        unrounded = value.args[0] if isinstance(value, ir.Op) and value.kind == "cast" else value
        plain = unrounded == ir.Load(sums, nest.vars)
        if self.matrices and sums.dtype == unrounded.dtype == f32 and (plain or spare):
            result = ir.Store(
                sums, nest.vars, _guarded(output, unrounded, self.facts), source=nest.source
            )
            each_element(None if plain else result)
            self._claim()
            isa.stmatrix(staged, ir.View(sums, (own, corner[1]), staged.shape, (0, 1)))
        else:
            self._claim()
            place = staged.indices((nest.vars[0] % ROWS, nest.vars[1] % output.columns))
            each_element(
                ir.Store(
                    staged.buffer, place, _guarded(output, value, self.facts), source=nest.source
                )
            )

    def _claim(self) -> None:
        """Waits until the slot's last contents have been read."""
        if self.by_tma:
            with lang.when(isa.elect()):
                isa.bulk_wait(1, read=True)
        isa.sync_warp()

    def _by_lanes(self, staged: lang.Array, top: ir.Expr, left: ir.Expr) -> None:
        output = self.output
        array = output.store.buffer
        width, inner = _VECTOR_BYTES // array.dtype.size_bytes, array.contiguous_dim
        assert inner is not None
        whole_runs = self.facts.is_multiple(array.shape[inner], width)

        def at(row: Any, column: Any) -> tuple[ir.Expr, tuple[ir.Expr, ...]]:
            values = dict(zip(output.nest.vars, (top + row.expr, left + column.expr), strict=True))
            exprs = (
                tree.conjunction(output.guards),
                *nests.at_only_index(array, output.store.indices),
            )
            guard, *indices = (walk.substitute_expr(expr, values) for expr in exprs)
            return guard, tuple(indices)

        for row, column in _runs(output.columns // width, width):
            run = lang.alloc(array.dtype, width, name="run")
            isa.copy(run, staged[row, column : column + width])
            with lang.when(at(row, column + (width - 1))[0]):
                isa.copy(ir.View(array, at(row, column)[1], (ir.Const(width),), (inner,)), run)
            if not whole_runs and output.guards:
                with lang.otherwise():
                    for offset in lang.loops("unroll", offset=width - 1):
                        guard, indices = at(row, column + offset)
                        with lang.when(guard):
                            lang.Array(ir.View(array, indices, (), ()))[()] = run[offset]


def _rows_end_aligned(array: ir.Buffer, inner: int, facts: ir.Facts) -> bool:
    """A symbolic length that is also the rows' stride counts, as the launch checks that."""
    length = array.shape[inner]
    is_stride = isinstance(length, ir.Var) and array.strides is None and len(array.shape) > 1
    return is_stride or facts.is_multiple(length, _VECTOR_BYTES // array.dtype.size_bytes)


def _runs(per_row: int, width: int) -> Iterator[tuple[lang.Value, lang.Value]]:
    """Traces a lane's loop over the runs of a piece, giving each one's row and column."""
    if per_row == 1:
        with lang.when(isa.lane_index() < ROWS):
            yield isa.lane_index() % ROWS, lang.Value(ZERO)
        return
    for turn in lang.loops("unroll", turn=ROWS * per_row // 32):
        run = turn * 32 + isa.lane_index()
        yield run // per_row, run % per_row * width


def _guarded(output: StoreNest, value: ir.Expr, facts: ir.Facts) -> ir.Expr:
    """`value`, made safe to compute past the array's edge, where it will be dropped.

    Each load gets only the tests that it needs, so that the rows of a column share its bias.
    """

    def tested(expr: ir.Expr) -> ir.Expr:
        if not isinstance(expr, ir.Load) or expr.buffer.space != "global":
            return expr
        tests = map(facts.simplify, ir.in_bounds(expr.buffer, expr.indices))
        return tree.zero_unless(tree.conjunction(tests), expr)

    if not output.guards:
        return value
    if all(element.buffer.space in ("fragment", "global") for element in tree.loads(value)):
        return walk.rewrite_expr(value, tested)
    return tree.zero_unless(tree.conjunction(output.guards), value)
