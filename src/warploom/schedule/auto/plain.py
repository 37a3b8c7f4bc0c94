"""A schedule for any program: neighbouring threads touch neighbouring elements."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

from warploom import ir
from warploom.errors import ScheduleError
from warploom.ir import walk
from warploom.schedule import tree
from warploom.schedule.auto import rows
from warploom.schedule.auto.contraction import extent
from warploom.schedule.auto.merging import independent_first
from warploom.schedule.auto.rows import coalescing

if TYPE_CHECKING:
    from warploom.schedule.schedule import Schedule

_THREADS = 256
_SHORTEST_ROW = 128  # for threads to share; a shorter one stays in L1 while its thread walks it
_SYMBOLIC = 1 << 16


def schedule(s: Schedule) -> tuple[Schedule, list[str]]:
    tops = [stmt.var.name for stmt in s.proc.body if isinstance(stmt, ir.For)]
    if len(tops) == 1:
        ready, free = independent_first(s, tops[0])
        if free:
            for attempt in (_team_a_row, _thread_an_iteration):
                with contextlib.suppress(ScheduleError):
                    return attempt(ready, free), []
    try:
        return rows.share_nests(s, s.proc.body, _THREADS), [
            "it runs in one block: no loop around all of it has independent iterations."
        ]
    except ScheduleError:
        return s, ["it runs on one thread: no loop of it has independent iterations."]


def _thread_an_iteration(s: Schedule, free: Sequence[ir.For]) -> Schedule:
    lead = max(reversed(free), key=coalescing)
    # Only the outermost of the loops that are fused can have a symbolic extent.
    order = sorted(free, key=lambda loop: (loop is lead, isinstance(loop.extent, ir.Const)))
    if order != list(free):
        s = s.reorder(*(loop.var.name for loop in order))
    s, names = _fused(s, order)
    fresh = tree.Names(s.proc).fresh
    block, thread = fresh("block"), fresh("thread")
    s = s.split(names[-1], _THREADS, into=(block, thread))
    return _on_blocks(s, [*names[:-1], block]).bind(thread, "thread.x")


def _team_a_row(s: Schedule, free: Sequence[ir.For]) -> Schedule:
    """Where only an inner loop walks along memory, as in a sum over rows, threads share that."""
    body = tree.find_loop(s.proc, free[-1].var.name)[0].body
    inner = [
        loop
        for loop in tree.loops_of(walk.statements(body))
        if extent([loop], _SYMBOLIC) >= _SHORTEST_ROW
    ]
    best_outer = max(map(coalescing, free))
    if not any(coalescing(loop) > best_outer for loop in inner):
        raise ScheduleError("a thread for each iteration coalesces as well.")
    threads = max(rows.team_size(loop) for loop in inner if coalescing(loop) > best_outer)
    s, names = _fused(rows.share_nests(s, body, threads), free)
    if threads == rows.WARP:  # an SM holds too few blocks of one warp to keep memory busy
        with contextlib.suppress(ScheduleError):
            fresh = tree.Names(s.proc).fresh
            block, warp = fresh("block"), fresh("warp")
            several = s.split(names[-1], _THREADS // rows.WARP, into=(block, warp))
            return _on_blocks(several.bind(warp, "warp"), [*names[:-1], block])
    return _on_blocks(s, names)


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
