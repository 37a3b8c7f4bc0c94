"""Replaces each copy and reduction of a tile with the instructions that its layout allows."""

import dataclasses

from warploom import ir
from warploom.errors import Error
from warploom.ir import pseudo, walk
from warploom.isa.encoding import layout_of
from warploom.isa.targets import Target
from warploom.lang.builder import Builder
from warploom.lang.snapshots import inline_snapshots
from warploom.lower.fragments import require_transparent
from warploom.lower.layouts import assign_layouts
from warploom.lower.tiles.copies import Copy
from warploom.lower.tiles.reductions import Reduction
from warploom.lower.tiles.teams import BarrierNumbers, Teams


def expand_tiles(proc: ir.Proc, target: Target) -> ir.Proc:
    if not any(map(pseudo.effect, walk.statements(proc.body))):
        return proc
    assert proc.grid is not None
    body = _Expansion(proc, target).block(proc.body, range(proc.grid.threads), in_loop=False)
    return assign_layouts(dataclasses.replace(proc, body=body))


class _Expansion:
    def __init__(self, proc: ir.Proc, target: Target) -> None:
        self.target, self.facts = target, ir.Facts.of(proc)
        self.barriers = BarrierNumbers(proc, self.facts)
        self.builder = Builder()
        self.builder.grid = proc.grid
        self.builder.taken |= walk.names(proc)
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
        with self.builder.active():
            depth = self.builder.open_block(call.source)
            if pseudo.effect(call) == pseudo.REDUCE:
                Reduction(call, teams, in_loop).write()
            else:
                dst, src = walk.views(call)
                if layout_of(tile).replicas and dst.buffer in self.copied_from - {tile}:
                    teams.sync()  # in `x[...] += 1`, one holder writes what all have read
                Copy(dst, src, self.facts, self.target).write()
            return inline_snapshots(self.builder.close_block(depth), self.builder)
