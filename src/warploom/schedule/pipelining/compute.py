"""The side of a pipeline that computes: one tile's body, around the caller's pipelined loop."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from warploom import ir, lang
from warploom.ir import walk
from warploom.ir.instr import UNIT_THREADS
from warploom.lang.builder import current
from warploom.schedule import tree
from warploom.schedule.pipelining import nests, wgmma_groups
from warploom.schedule.pipelining.parts import Parts
from warploom.schedule.pipelining.stores import StagedStore, StoreNest
from warploom.schedule.pipelining.team import ComputeWarps
from warploom.schedule.pipelining.tiles import TileIteration


def emit(block: ir.Block) -> None:
    current().statements.extend(block)


@contextlib.contextmanager
def opened(loop: ir.For) -> Iterator[None]:
    """Emits `loop`, with the body that is traced meanwhile."""
    depth = current().open_block(loop.source)
    yield
    body = current().close_block(depth)
    emit((walk.replace(loop, body=body),))


class Compute:
    def __init__(self, parts: Parts) -> None:
        self.parts, self.team = parts, ComputeWarps(parts)
        self.body = wgmma_groups.without_zero_fills(self.team.spread(), self.team.facts)
        self.notes: list[str] = []
        self._stagings: list[StagedStore] = []

    def allocate(
        self, stores: Sequence[ir.Buffer], tma: bool, spare: ir.Buffer | None = None
    ) -> None:
        """Sets aside the shared memory through which `stores` are written.

        `spare` is memory that is free once the pipelined loop has ended.
        """
        team = self.team
        if stores and not any(nests.is_call(c, "wgmma", "mma") for c in nests.calls_in(self.body)):
            nests.refuse("only the sums of isa.wgmma and isa.mma can be staged.")
        for array in stores:
            output = StoreNest.find(self.body, array)
            later = self.parts.loop.var in tree.bound_variables(
                self.body[: self.body.index(output.nest)]
            )
            over = spare if later and not self._stagings else None
            staging = StagedStore(output, team.threads // 32, team.kind, tma, team.facts, over)
            if staging.usable:
                self._stagings.append(staging)
            else:
                self.notes.append(
                    f"`{array.name}` is stored an element at a time: the sums' columns are not "
                    "aligned runs of 16 bytes in it."
                )

    def begin(self) -> None:
        unit = ir.op("warp_index") // (UNIT_THREADS[self.team.kind] // 32) % self.team.count
        emit((ir.Let(self.team.unit, unit),))
        for staging in self._stagings:
            staging.begin()

    def tile(self, tile: TileIteration, pipelined: Callable[[ir.For], None]) -> None:
        """`pipelined` emits the loop, whose loads are gone and whose products have no waits."""
        path = {loop.var for loop in self.parts.path}

        def statement(stmt: ir.Stmt) -> None:
            staging = next((each for each in self._stagings if each.output.nest is stmt), None)
            if isinstance(stmt, ir.For) and stmt.var == self.parts.loop.var:
                pipelined(walk.replace(stmt, body=_guarded(stmt.body, tile)))
            elif isinstance(stmt, ir.For) and stmt.var in path:
                with opened(stmt):
                    for inner in stmt.body:
                        statement(inner)
            elif staging is not None:
                with lang.when(tile.exists):
                    staging.store(spare=stmt is self.body[-1])
            else:
                emit(wgmma_groups.completed(_guarded((stmt,), tile)))

        for stmt in self.body:
            statement(stmt)

    def finish(self) -> None:
        for staging in self._stagings:
            staging.finish()


def _guarded(block: ir.Block, tile: TileIteration) -> ir.Block:
    """Keeps a block that overhangs the last tile away from global memory. Its sums are zero."""

    def rule(stmt: ir.Stmt) -> ir.Block:
        is_leaf = isinstance(stmt, ir.Elements | ir.Call)
        if is_leaf and any(buffer.space == "global" for buffer in nests.buffers_in((stmt,))):
            held = [buffer for buffer in walk.written((stmt,)) if buffer.space == "fragment"]
            if not held or isinstance(stmt, ir.Call):
                return (ir.If(tile.exists, (stmt,), source=stmt.source),)
            assert isinstance(stmt, ir.Elements)
            held.sort(key=lambda buffer: buffer.name)
            zeros = tuple(ir.Store(each, stmt.vars, ir.const(0, each.dtype)) for each in held)
            return (walk.replace(stmt, body=(ir.If(tile.exists, stmt.body, zeros),)),)
        if isinstance(stmt, ir.Let) and {x.buffer.space for x in tree.loads(stmt.value)} == {
            "global"
        }:
            return (walk.replace(stmt, value=tree.zero_unless(tile.exists, stmt.value)),)
        return (stmt,)

    return block if tile.exists == tree.TRUE else walk.rewrite(block, rule)
