"""Replaces each copy and reduction of a tile with the instructions that its layout allows."""

import dataclasses
import itertools
from collections.abc import Callable

from warploom import ir, isa
from warploom.errors import Error
from warploom.ir import pseudo, walk
from warploom.isa.encoding import layout_of
from warploom.isa.targets import Target
from warploom.lang.builder import Builder
from warploom.lang.snapshots import inline_snapshots
from warploom.lower.fragments import require_transparent
from warploom.lower.layouts import assign_layouts
from warploom.lower.tiles.copies import TileCopy
from warploom.lower.tiles.exchange import Exchange
from warploom.lower.tiles.reductions import Reduction
from warploom.lower.tiles.teams import BarrierNumbers, Teams
from warploom.lower.tiles.uniformity import check_stores


def expand_tiles(proc: ir.Proc, target: Target) -> ir.Proc:
    if not any(map(pseudo.effect, walk.statements(proc.body))):
        return proc
    assert proc.grid is not None
    expansion = _Expansion(proc, target)
    check_stores(proc, expansion.facts)
    threads = range(proc.grid.threads)
    expanded = [expansion.statement(stmt, threads, in_loop=False) for stmt in proc.body]
    body = [*itertools.chain(*expanded)]
    if expansion.set_up:
        # No block may be sent anything before it has set up. The wait for that comes as late as it
        # can, so that the kernel's first loads are under way.
        uses = [any(map(_uses_cluster, walk.statements(block))) for block in expanded]
        first = sum(map(len, expanded[: uses.index(True)]))
        body[first:first] = expansion.written(isa.cluster_wait)
        body[:0] = *expansion.set_up, *expansion.written(_announce_set_up)
    return assign_layouts(dataclasses.replace(proc, body=tuple(body)))


def _announce_set_up() -> None:
    isa.sync_threads()
    isa.cluster_arrive(relaxed=True)


def _uses_cluster(stmt: ir.Stmt) -> bool:
    name = stmt.callee.name if isinstance(stmt, ir.Call) else None
    return name in ("isa.store_async", "isa.cluster_arrive")


class _Expansion:
    def __init__(self, proc: ir.Proc, target: Target) -> None:
        self.target, self.facts = target, ir.Facts.of(proc)
        self.barriers = BarrierNumbers(proc, self.facts)
        self.builder = Builder()
        self.builder.grid = proc.grid
        self.builder.taken |= walk.names(proc)
        self.set_up: list[ir.Stmt] = []  # of the exchanges between blocks
        copies = (s for s in walk.statements(proc.body) if pseudo.effect(s) == pseudo.COPY)
        self.copied_from = {walk.views(copy)[1].buffer for copy in copies}

    def block(self, block: ir.Block, threads: range, in_loop: bool) -> ir.Block:
        return tuple(new for stmt in block for new in self.statement(stmt, threads, in_loop))

    def statement(self, stmt: ir.Stmt, threads: range, in_loop: bool) -> ir.Block:
        if isinstance(stmt, ir.Call) and pseudo.effect(stmt):
            try:
                written = self.written_out(stmt, threads, in_loop)
            except Error as error:
                raise type(error)(ir.located(str(error), stmt.source)) from None
            return walk.rewrite(written, lambda s: (dataclasses.replace(s, source=stmt.source),))
        if isinstance(stmt, ir.Role):
            threads = range(stmt.warps.start * 32, stmt.warps.stop * 32)
        in_loop |= not isinstance(stmt, ir.If | ir.Role)
        return (walk.map_blocks(stmt, lambda body: self.block(body, threads, in_loop)),)

    def written_out(self, call: ir.Call, threads: range, in_loop: bool) -> ir.Block:
        tile = next(view.buffer for view in walk.views(call) if view.buffer.space == "fragment")
        require_transparent(tile, None)
        assert self.builder.grid is not None
        teams = Teams(threads, layout_of(tile).span("thread"), self.builder.grid, self.barriers)
        if pseudo.effect(call) == pseudo.REDUCE:
            reduction, exchanges = Reduction(call, teams, in_loop), []
            if reduction.over_cluster:
                facts = reduction.out.dtype, reduction.result_layout, teams, in_loop
                self.set_up += self.written(lambda: exchanges.append(Exchange(*facts)))
            return self.written(lambda: reduction.write(*exchanges))
        dst, src = walk.views(call)
        # In `x[...] += 1`, one holder writes what all have read.
        waits = layout_of(tile).replicas and dst.buffer in self.copied_from - {tile}
        copy = self.written(TileCopy(dst, src, self.facts, self.target).write)
        return (*self.written(teams.sync), *copy) if waits else copy

    def written(self, write: Callable[[], object]) -> ir.Block:
        with self.builder.active():
            depth = self.builder.open_block(None)
            write()
            return inline_snapshots(self.builder.close_block(depth), self.builder)
