"""Which threads run each statement of a sequential program."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass

from warploom import analysis, ir
from warploom.ir import walk
from warploom.schedule import parallel, tree
from warploom.schedule.parallel import BLOCKS, THREADS, WIDTHS

THREAD, WARP = ir.op("thread_index"), ir.op("warp_index")


@dataclass(frozen=True, slots=True, eq=False)
class Team:
    """The threads of one block, or those that share an iteration of a bound loop.

    `first` is the number of its first thread, in terms of the loops' indices. Under a warp or
    warpgroup loop it is `size` consecutive threads. Under a thread loop it is those that differ
    only along the axes in `unbound`, each with the thread's place along it, its stride and extent.
    """

    parent: "Team | None"
    size: int
    first: ir.Expr
    unbound: Mapping[str, tuple[ir.Expr, int, int]] | None = None

    def leads(self, width: int) -> ir.Expr:
        """Whether this thread is among the first `width`, which run what is not bound."""
        if self.unbound is not None:
            places = [place for place, _, extent in self.unbound.values() if extent > 1]
            return tree.conjunction(ir.op("eq", place, 0) for place in places)
        if width >= self.size:
            return tree.TRUE
        if width == 1:
            return ir.op("eq", self.place(THREAD, 1), 0)
        return ir.op("lt", self.place(WARP, 32), width // 32)

    def place(self, counter: ir.Expr, unit: int) -> ir.Expr:
        """The place in this team of the thread or the warp that `counter` numbers in the block."""
        if self.parent is None:
            return counter
        return self.parent.place(counter, unit) % (self.size // unit)

    def contains(self, other: "Team") -> bool:
        """Whether `other` is a proper part of this team."""
        return other.parent is not None and (other.parent is self or self.contains(other.parent))


@dataclass(frozen=True, slots=True)
class LoopBinding:
    """A bound loop's index for this thread, and whether the thread has an iteration at all."""

    value: ir.Expr
    active: ir.Expr
    team: Team
    stride: int


class ThreadMap:
    """Maps each statement to the threads that run it.

    Statements are keyed by identity, so a map holds for one `Proc` object.
    """

    def __init__(self, proc: ir.Proc, fragment_widths: Mapping[str, int]) -> None:
        self.fragment_widths = fragment_widths
        stmts = list(walk.statements(proc.body))
        unit = max(map(self.width, stmts), default=1)
        self.block = Team(None, -(-parallel.span(proc.body) // unit) * unit, ir.Const(0))
        self.blocks = self._grid(proc, tree.loops_of(stmts))
        self.bindings: dict[ir.Var, LoopBinding] = {}
        self._places: dict[int, tuple[Team, int]] = {}
        self._visit(proc.body, self.block, 1)

    def width(self, stmt: ir.Stmt) -> int:
        if isinstance(stmt, ir.Elements):
            return self.fragment_widths[stmt.view.buffer.name]
        return parallel.width(stmt)

    def team(self, stmt: ir.Stmt) -> Team:
        return self._places[id(stmt)][0]

    def thread(self, access: analysis.Access) -> ir.Expr | None:
        """The one thread that makes the access; None if several do."""
        team, width = self._places[id(access.owner)]
        several = width > 1 or (team.size > 1 and not is_solo(access.governs))
        return None if several else team.first

    def _grid(self, proc: ir.Proc, loops: list[ir.For]) -> dict[str, ir.Expr]:
        """The extent of each axis of blocks that is used."""
        facts, extents = ir.Facts.of(proc), {}
        for axis in BLOCKS:
            if own := [loop.extent for loop in loops if loop.kind == axis]:
                outside = any(
                    isinstance(stmt, ir.Store | ir.Call)
                    and axis not in [loop.kind for loop in tree.loops_of(around)]
                    for stmt, around in tree.paths(proc.body)
                )
                extent = ir.as_expr(int(outside))
                for other in own:
                    extent = facts.simplify(ir.op("max", other, extent))
                extents[axis] = extent
        return extents

    def _visit(self, block: ir.Block, team: Team, width: int) -> None:
        for stmt in block:
            own = max(width, self.width(stmt))
            self._places[id(stmt)] = team, own
            inner = team
            if isinstance(stmt, ir.For) and stmt.kind in (*BLOCKS, *WIDTHS):
                self.bindings[stmt.var] = self._binding(stmt, team)
                inner = self.bindings[stmt.var].team
            for body in walk.blocks(stmt):
                self._visit(body, inner, own)

    def _binding(self, loop: ir.For, team: Team) -> LoopBinding:
        within = ir.op("lt", loop.var, loop.extent)
        if loop.kind in BLOCKS:
            active = tree.TRUE if loop.extent == self.blocks[loop.kind] else within
            return LoopBinding(block_index(loop.kind), active, team, 0)
        facts = ir.Facts(threads=self.block.size)
        if loop.kind not in THREADS:
            stride = parallel.strides(loop)[loop.kind]
            value = facts.simplify(team.place(WARP, 32) // (stride // 32))
            inner = Team(team, stride, team.first + loop.var * stride)
            return LoopBinding(
                value,
                tree.TRUE
                if parallel.count(loop) * stride == team.size and loop.extent != ir.Const(0)
                else within,
                inner,
                stride,
            )
        active, axes = ir.as_expr(True), team.unbound
        if axes is None:
            steps, place = list(parallel.strides(loop).values()), team.place(THREAD, 1)
            active = facts.simplify(ir.op("lt", place, steps[-1]))
            axes = {
                axis: (facts.simplify(place // step % (above // step)), step, above // step)
                for axis, step, above in zip(THREADS, steps, steps[1:], strict=False)
            }
        value, stride, extent = axes[loop.kind]
        rest = {axis: entry for axis, entry in axes.items() if axis != loop.kind}
        size = math.prod(extent for _, _, extent in rest.values())
        inner = Team(team, size, team.first + loop.var * stride, rest)
        return LoopBinding(
            value, active if loop.extent == ir.Const(extent) else active & within, inner, stride
        )


def block_index(axis: str) -> ir.Expr:
    return ir.op(f"block_index_{axis[-1]}")


def is_solo(block: ir.Block) -> bool:
    """Whether one thread can run all of `block`."""
    return not any(
        isinstance(stmt, ir.Elements)
        or parallel.width(stmt) > 1
        or (isinstance(stmt, ir.For) and stmt.kind in (*BLOCKS, *WIDTHS))
        for stmt in walk.statements(block)
    )


def with_named_headers(proc: ir.Proc) -> ir.Proc:
    """A condition or extent that many threads read becomes a `Let`, which a barrier can follow."""
    names = tree.Names(proc)

    def rule(stmt: ir.Stmt) -> ir.Block:
        if isinstance(stmt, ir.If | ir.For):
            (header,) = walk.own_exprs(stmt)
            if tree.loads(header) and not is_solo((stmt,)):
                hint = "holds" if isinstance(stmt, ir.If) else "extent"
                var = ir.Var(names.fresh(hint), header.dtype)
                return ir.Let(var, header, source=stmt.source), walk.map_own_exprs(
                    stmt, lambda _: var
                )
        return (dataclasses.replace(stmt),)

    return dataclasses.replace(proc, body=walk.rewrite(proc.body, rule))
