"""Writes the program that each thread runs."""

import dataclasses
import math

from warploom import ir, isa
from warploom.ir import walk
from warploom.ir.dtypes import i32
from warploom.lower.binding import vectors
from warploom.lower.binding.barriers import Barriers
from warploom.lower.binding.teams import WARP, Team, ThreadMap, block_index, is_solo
from warploom.schedule import tree
from warploom.schedule.parallel import BLOCKS

_NAMED_BARRIERS = 15


def explicit(proc: ir.Proc, thread_map: ThreadMap, barriers: Barriers) -> ir.Proc:
    writer = _Writer(proc, thread_map, barriers)
    body = writer.block(proc.body, thread_map.block, frozenset(thread_map.blocks))
    shared = sum(isinstance(s, ir.Alloc) and s.buffer.space == "shared" for s in proc.body)
    used = max((BLOCKS.index(axis) for axis in thread_map.blocks), default=0) + 1
    blocks = tuple(thread_map.blocks.get(axis, ir.Const(1)) for axis in BLOCKS[:used])
    body = (*body[:shared], *writer.preamble(), *body[shared:])
    return dataclasses.replace(proc, body=body, grid=ir.Grid(blocks, thread_map.block.size))


class _Writer:
    """Writes one thread's program.

    Each method's `axes` are the grid's axes that no enclosing loop binds. Only block 0 along those
    runs the statement.
    """

    def __init__(self, proc: ir.Proc, thread_map: ThreadMap, barriers: Barriers) -> None:
        self.thread_map, self.barriers = thread_map, barriers
        self.names, self.facts = tree.Names(proc), ir.Facts.of(proc)
        self.uniform = {*proc.sizes, *proc.params}
        self.meetings: list[tuple[ir.Call, Team]] = []
        self.first_numbers: dict[int, int] = {}  # of the named barriers, by the size of a team
        self.free_number = 1
        self.parities: dict[ir.Buffer, ir.Buffer] = {}  # of each mbarrier
        self.fences = _proxy_fences(proc)

    def block(self, block: ir.Block, team: Team, axes: frozenset[str]) -> ir.Block:
        result: list[ir.Stmt] = []
        for number, stmt in enumerate(block):
            if id(stmt) in self.barriers.before:
                result += self.barrier(team)
            result += self.statement(stmt, team, axes, block[number + 1 :])
        return tuple(result)

    def statement(
        self, stmt: ir.Stmt, team: Team, axes: frozenset[str], rest: ir.Block
    ) -> ir.Block:
        if isinstance(stmt, ir.Alloc):
            return (stmt,)
        if isinstance(stmt, ir.Let):
            readers = {loop.kind for loop in tree.loops_of(walk.statements(rest))}
            tests = [_in_first_block(axes - readers), team.leads(1) if is_solo(rest) else tree.TRUE]
            value = tree.zero_unless(tree.conjunction(tests), stmt.value)
            return (dataclasses.replace(stmt, value=value),)
        if is_solo((stmt,)) or not isinstance(stmt, ir.If | ir.For):
            return self.led((stmt,), team, axes, self.thread_map.width(stmt))
        if isinstance(stmt, ir.If):
            yes, no = (self.block(branch, team, axes) for branch in walk.blocks(stmt))
            if not self.meets_beyond(yes + no, team):
                return (dataclasses.replace(stmt, body=yes, otherwise=no),)
            negated = ir.op("not", stmt.condition)
            return self.when(stmt.condition, yes, team) + self.when(negated, no, team)
        if binding := self.thread_map.bindings.get(stmt.var):
            body = self.block(stmt.body, binding.team, axes - {stmt.kind})
            index = ir.Let(stmt.var, binding.value, source=stmt.source)
            return (index, *self.when(binding.active, body, binding.team))
        return self.loop(stmt, team, axes)

    def loop(self, loop: ir.For, team: Team, axes: frozenset[str]) -> ir.Block:
        body = self.block(loop.body, team, axes)
        if id(loop) in self.barriers.ending:
            body += self.barrier(team)
        extent = loop.extent
        if self.meets_beyond(body, team) and not walk.variables(extent) <= self.uniform:
            most = self.facts.bounds(extent)[1]
            if math.isinf(most):
                tree.refuse(
                    f"place a barrier in loop `{loop.var.name}`: threads differ on its extent",
                    loop,
                    "Give it a fixed extent and a guard, or bind the loops around it to warps.",
                )
            body = self.when(ir.op("lt", loop.var, extent), body, team)
            extent = ir.Const(int(most))
        return (dataclasses.replace(loop, extent=extent, body=body),)

    def led(self, block: ir.Block, team: Team, axes: frozenset[str], width: int) -> ir.Block:
        """`block`, run by the first `width` threads of the team."""
        body = walk.rewrite(block, self.lowered)
        condition = tree.conjunction([_in_first_block(axes), team.leads(width)])
        return body if condition == tree.TRUE else (ir.If(condition, body, source=block[0].source),)

    def when(self, condition: ir.Expr, body: ir.Block, team: Team) -> ir.Block:
        """`body` under a condition on which `team` agrees. Wider barriers stay outside it."""
        if condition == tree.TRUE or not body:
            return body
        if not self.meets_beyond(body, team):
            return (ir.If(condition, body),)

        def guard(stmt: ir.Stmt) -> ir.Block:
            if isinstance(stmt, ir.Let) and tree.loads(stmt.value):
                return (dataclasses.replace(stmt, value=tree.zero_unless(condition, stmt.value)),)
            if isinstance(stmt, ir.Alloc | ir.Let):
                return (stmt,)
            if not self.meets_beyond((stmt,), team):
                return (ir.If(condition, (stmt,)),)
            return (walk.map_blocks(stmt, lambda inner: sum(map(guard, inner), ())),)

        return sum(map(guard, body), ())

    def meets_beyond(self, block: ir.Block, team: Team) -> bool:
        wider = {id(call) for call, other in self.meetings if other.contains(team)}
        return bool(wider) and any(id(stmt) in wider for stmt in walk.statements(block))

    def barrier(self, team: Team) -> ir.Block:
        """The narrowest barrier that the hardware has for all of `team`."""
        while not (call := self.meeting(team)):
            assert team.parent is not None
            team = team.parent
        self.meetings.append((call, team))
        return (*self.fences, call)

    def meeting(self, team: Team) -> ir.Call | None:
        if team.parent is None:
            return isa.sync_threads.select()
        if team.unbound is not None:
            return None
        if team.size == 32:
            return isa.sync_warp.select()
        teams = -(-self.thread_map.block.size // team.size)
        outer: Team = team.parent
        while outer.parent is not None:
            if outer.size % team.size:
                return None
            outer = outer.parent
        if team.size not in self.first_numbers:
            if self.free_number + teams - 1 > _NAMED_BARRIERS:
                return None
            self.first_numbers[team.size] = self.free_number
            self.free_number += teams
        number = WARP // (team.size // 32) + self.first_numbers[team.size]
        return isa.barrier_sync.select(number, team.size)

    def lowered(self, stmt: ir.Stmt) -> ir.Block:
        if isinstance(stmt, ir.For) and stmt.kind == "vector":
            return vectors.widened(stmt, self.facts, self.names)
        if isinstance(stmt, ir.Call) and isinstance(stmt.callee, ir.Instr):
            calls = self.finished(stmt, stmt.callee)
            return tuple(dataclasses.replace(call, source=stmt.source) for call in calls)
        return (stmt,)

    def finished(self, call: ir.Call, instr: ir.Instr) -> ir.Block:
        """In a sequential program a call is done when it returns, so its thread waits for it."""
        fences = self.fences if instr.proxy == "async" else ()
        match instr.completion:
            case "wgmma_group":
                after = isa.wgmma_commit.select(), isa.wgmma_wait.select(0)
                return (isa.wgmma_fence.select(), call, *after)
            case "bulk_group":
                return (*fences, call, isa.bulk_commit.select(), isa.bulk_wait.select(0))
            case "cp_async_group":
                return (call, isa.cp_async_commit.select(), isa.cp_async_wait.select(0))
            case "mbarrier":
                tile, barrier = (instr.named(call.args)[port] for port in ("dst", "barrier"))
                assert isinstance(tile, ir.View) and isinstance(barrier, ir.View)
                if barrier.buffer not in self.parities:
                    self.parities[barrier.buffer] = ir.Buffer(
                        self.names.fresh("parity"), i32, (), "local"
                    )
                parity = ir.Load(self.parities[barrier.buffer], ())
                size_bytes = math.prod(tile.extents) * tile.dtype.size_bytes
                return (
                    *fences,
                    isa.mbarrier_arrive.select(barrier, expect_bytes=size_bytes),
                    call,
                    isa.mbarrier_wait.select(barrier, parity),
                    ir.Store(parity.buffer, (), parity ^ 1),
                )
        return (call,)

    def preamble(self) -> ir.Block:
        """Sets up the mbarriers. Each is used by one thread, which keeps its phase."""
        result: list[ir.Stmt] = []
        for barriers, parity in self.parities.items():
            indices = [ir.Var(self.names.fresh("slot")) for _ in barriers.shape]
            init = isa.mbarrier_init.select(ir.View(barriers, tuple(indices), (), ()), 1)
            inits = (
                *tree.nest(indices, barriers.shape, (init,), None),
                isa.fence_proxy_async.select(),
            )
            first = self.thread_map.block.leads(1)
            result += [ir.Alloc(parity), ir.Store(parity, (), ir.Const(0)), ir.If(first, inits)]
        return (*result, isa.sync_threads.select()) if result else ()


def _in_first_block(axes: frozenset[str]) -> ir.Expr:
    return tree.conjunction(ir.op("eq", block_index(axis), 0) for axis in sorted(axes))


def _proxy_fences(proc: ir.Proc) -> ir.Block:
    """The fences that put plain accesses before those of TMA and wgmma, where both use a buffer."""
    calls = [s for s in walk.statements(proc.body) if isinstance(s, ir.Call)]
    special = [c for c in calls if isinstance(c.callee, ir.Instr) and c.callee.proxy == "async"]
    plain = walk.rewrite(proc.body, lambda stmt: () if stmt in special else (stmt,))
    both = {view.buffer for call in special for view in walk.views(call)} & walk.written(proc.body)
    spaces = {buffer.space for buffer in both if buffer.name in tree.mentioned(plain)}
    return tuple(isa.fence_proxy_async.select(s) for s in ("shared", "global") if s in spaces)
