"""A schedule for any program: neighbouring threads touch neighbouring elements."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

from warploom import analysis, ir
from warploom.errors import ScheduleError
from warploom.ir import walk
from warploom.schedule import tree
from warploom.schedule.auto.contraction import contiguous_variables, extent
from warploom.schedule.auto.merging import independent_first
from warploom.schedule.pipelining import nests

if TYPE_CHECKING:
    from warploom.schedule.schedule import Schedule

_THREADS = 256
_ROW_THREADS = 64  # one of them adds up their partial results, so more would cost more
_SHORTEST_ROW = 128  # for a block to share; a shorter one stays in L1 while its thread walks it
_SYMBOLIC = 1 << 16


def schedule(s: Schedule) -> tuple[Schedule, list[str]]:
    tops = [stmt.var.name for stmt in s.proc.body if isinstance(stmt, ir.For)]
    if len(tops) == 1:
        ready, free = independent_first(s, tops[0])
        if free:
            for attempt in (_block_a_row, _thread_an_iteration):
                with contextlib.suppress(ScheduleError):
                    return attempt(ready, free), []
    try:
        return _in_one_block(s, s.proc.body), [
            "it runs in one block: no loop around all of it has independent iterations."
        ]
    except ScheduleError:
        return s, ["it runs on one thread: no loop of it has independent iterations."]


def _thread_an_iteration(s: Schedule, free: Sequence[ir.For]) -> Schedule:
    lead = max(reversed(free), key=_coalescing)
    # Only the outermost of the loops that are fused can have a symbolic extent.
    order = sorted(free, key=lambda loop: (loop is lead, isinstance(loop.extent, ir.Const)))
    if order != list(free):
        s = s.reorder(*(loop.var.name for loop in order))
    s, names = _fused(s, order)
    fresh = tree.Names(s.proc).fresh
    block, thread = fresh("block"), fresh("thread")
    s = s.split(names[-1], _THREADS, into=(block, thread))
    return _on_blocks(s, [*names[:-1], block]).bind(thread, "thread.x")


def _block_a_row(s: Schedule, free: Sequence[ir.For]) -> Schedule:
    """Where only an inner loop walks along memory, as in a sum over rows, threads share that."""
    body = tree.find_loop(s.proc, free[-1].var.name)[0].body
    inner = [
        loop
        for loop in tree.loops_of(walk.statements(body))
        if extent([loop], _SYMBOLIC) >= _SHORTEST_ROW
    ]
    if max(map(_coalescing, inner), default=0) <= max(map(_coalescing, free)):
        raise ScheduleError("a thread for each iteration coalesces as well.")
    s, names = _fused(_in_one_block(s, body), free)
    return _on_blocks(s, names)


def _in_one_block(s: Schedule, block: ir.Block) -> Schedule:
    """Shares one loop of each nest of `block` among a block's threads."""
    start, shared = s, [stmt.buffer.name for stmt in block if isinstance(stmt, ir.Alloc)]
    for nest in block:
        loops = [x for x in tree.loops_of(walk.statements((nest,))) if x.kind == "serial"]
        loops.sort(key=_coalescing)
        for loop in reversed(loops):  # the innermost, of those that coalesce alike
            with contextlib.suppress(ScheduleError):
                s = _on_threads(s, loop.var.name)
                break
    if s is start:
        raise ScheduleError("no loop can be shared among threads.")
    for name in shared:
        s = s.set_space(name, "shared")
    return s


def _on_threads(s: Schedule, name: str) -> Schedule:
    fresh = tree.Names(s.proc).fresh
    turn, thread, partial = fresh(f"{name}_turn"), fresh(f"{name}_thread"), fresh(f"{name}_partial")
    loop, around = tree.find_loop(s.proc, name)
    reduces = analysis.carried(s.proc, loop) is not None
    outer = [x for x in around if isinstance(x, ir.For)]
    for scope in outer:
        for stmt in scope.body:
            if isinstance(stmt, ir.Alloc) and stmt.buffer.name in tree.mentioned((loop,)):
                s = s.set_space(stmt.buffer.name, "shared") if stmt.buffer.space == "local" else s
    s = s.split(name, _ROW_THREADS if reduces or outer else _THREADS, into=(turn, thread))
    if reduces:
        s = s.rfactor(thread, name=partial).set_space(partial, "shared")
        s = s.bind(f"{thread}_init", "thread.x")
    return s.reorder(thread, turn).bind(thread, "thread.x")


def _coalescing(loop: ir.For) -> int:
    """How many accesses of global memory step to the next element with this loop."""
    elements = {e for e in nests.elements_touched(loop.body) if e.buffer.space == "global"}
    along = sum(loop.var in contiguous_variables(element) for element in elements)
    across = sum(any(loop.var in walk.variables(i) for i in e.indices) for e in elements) - along
    return 2 * along - across if loop.extent != ir.Const(1) else -len(elements)


def _fused(s: Schedule, loops: Sequence[ir.For]) -> tuple[Schedule, list[str]]:
    """Fuses each loop of fixed extent into the one outside it, while the count fits 32 bits."""
    groups: list[list[ir.For]] = []
    for loop in loops:
        if (
            groups
            and isinstance(loop.extent, ir.Const)
            and extent([*groups[-1], loop], _SYMBOLIC) < 2**30
        ):
            groups[-1].append(loop)
        else:
            groups.append([loop])
    names = []
    for group in groups:
        parts = [loop.var.name for loop in group]
        names.append(parts[0] if len(parts) == 1 else tree.Names(s.proc).fresh("_".join(parts)))
        s = s.fuse(*parts, into=names[-1]) if len(parts) > 1 else s
    return s, names


def _on_blocks(s: Schedule, names: Sequence[str]) -> Schedule:
    """A grid is long only along x, which the loop with the most iterations takes."""

    def length(name: str) -> int:
        count = tree.find_loop(s.proc, name)[0].extent
        sizes = dict.fromkeys(walk.variables(count), ir.Const(_SYMBOLIC))
        return getattr(walk.substitute_expr(count, sizes), "value", _SYMBOLIC)

    for name, axis in zip(sorted(names, key=length, reverse=True), "xyz", strict=False):
        s = s.bind(name, f"block.{axis}")
    return s
