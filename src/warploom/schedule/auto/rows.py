"""Shares the long inner loops of a program, such as those along a row, among a team of threads.

Each thread takes 16 bytes at a time. In a reduction it keeps a partial result, and one warp then
combines those by shuffles.
"""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

from warploom import analysis, ir, isa
from warploom.errors import ScheduleError
from warploom.ir import walk
from warploom.schedule import tree
from warploom.schedule.auto.contraction import contiguous_variables
from warploom.schedule.pipelining import nests

if TYPE_CHECKING:
    from warploom.schedule.schedule import Schedule

WARP = 32
_VECTOR_BYTES = 16
_VECTORS_A_THREAD = 4  # enough to pay for the barriers of a reduction
_MOST_THREADS, _THREADS_IF_SYMBOLIC = 1024, 256


def coalescing(loop: ir.For) -> int:
    """Scores a loop by the accesses of global memory that step to the next element with it."""
    elements = _global_elements(loop)
    along = sum(loop.var in contiguous_variables(element) for element in elements)
    across = sum(any(loop.var in walk.variables(i) for i in e.indices) for e in elements) - along
    return 2 * along - across if loop.extent != ir.Const(1) else -len(elements)


def team_size(loop: ir.For) -> int:
    """How many threads should share `loop`."""
    if not isinstance(loop.extent, ir.Const):
        return _THREADS_IF_SYMBOLIC
    wanted = -(-loop.extent.value // (_lanes(loop) * _VECTORS_A_THREAD))
    return min(max(-(-wanted // WARP) * WARP, WARP), _MOST_THREADS)


def share_nests(s: Schedule, block: ir.Block, threads: int) -> Schedule:
    """Shares one loop of each nest of `block` among so many threads."""
    start, temporaries = s, [stmt.buffer.name for stmt in block if isinstance(stmt, ir.Alloc)]
    for nest in block:
        loops = [x for x in tree.loops_of(walk.statements((nest,))) if x.kind == "serial"]
        loops.sort(key=coalescing)
        for loop in reversed(loops):  # the innermost, of those that coalesce alike
            with contextlib.suppress(ScheduleError):
                s = _share_loop(s, loop, threads)
                break
    if s is start:
        raise ScheduleError("no loop can be shared among threads.")
    for name in temporaries:
        s = s.set_space(name, "shared")
    return s


def _share_loop(s: Schedule, loop: ir.For, threads: int) -> Schedule:
    if (lanes := _lanes(loop)) > 1:
        with contextlib.suppress(ScheduleError):
            return _split_and_bind(s, loop.var.name, threads, lanes)
    return _split_and_bind(s, loop.var.name, threads, 1)


def _split_and_bind(s: Schedule, name: str, threads: int, lanes: int) -> Schedule:
    fresh = tree.Names(s.proc).fresh
    turn, thread, lane = (fresh(f"{name}_{part}") for part in ("turn", "thread", "lane"))
    loop, around = tree.find_loop(s.proc, name)
    for scope in tree.loops_of(around):
        for stmt in scope.body:
            is_local = isinstance(stmt, ir.Alloc) and stmt.buffer.space == "local"
            if is_local and walk.bound_names(stmt)[0] in tree.mentioned((loop,)):
                s = s.set_space(walk.bound_names(stmt)[0], "shared")
    s = s.split(name, threads * lanes, into=(turn, thread))
    if lanes > 1:
        s = s.split(thread, lanes, into=(thread, lane))
    while analysis.carried(s.proc, tree.find_loop(s.proc, thread)[0]):
        s = _with_partial_results(s, thread, fresh(f"{name}_partial"))
    s = s.reorder(thread, turn).bind(thread, "thread.x")
    return s.vectorize(lane) if lanes > 1 else s


def _with_partial_results(s: Schedule, thread: str, partial: str) -> Schedule:
    """Gives each thread its own result for one of the loop's reductions."""
    known = walk.names(s.proc)
    s = s.rfactor(thread, name=partial).set_space(partial, "shared")
    added = [x for x in tree.loops_of(walk.statements(s.proc.body)) if x.var.name not in known]
    init, tail = (loop for loop in added if loop.var.name.startswith(thread))
    s = s.bind(init.var.name, "thread.x")
    combine = next(stmt for stmt in walk.statements((tail,)) if isinstance(stmt, ir.Store))
    with contextlib.suppress(ScheduleError):  # else one thread combines them
        s = s.tensorize(tail.var.name, isa.warp_reduce, operation=combine.reduce)
    return s


def _global_elements(loop: ir.For) -> set[ir.Load]:
    return {e for e in nests.elements_touched(loop.body) if e.buffer.space == "global"}


def _lanes(loop: ir.For) -> int:
    """How many iterations make 16 bytes of the narrowest array that the loop walks along."""
    if tree.loops_of(walk.statements(loop.body)):
        return 1
    along = [e for e in _global_elements(loop) if loop.var in contiguous_variables(e)]
    sizes = [element.dtype.size_bytes for element in along if element.dtype.size_bytes <= 4]
    return _VECTOR_BYTES // min(sizes, default=_VECTOR_BYTES)
