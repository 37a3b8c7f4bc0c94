"""Makes a sequential program explicit: its bound loops become a grid of blocks of threads.

In order: nests over fragments become `Elements`; each buffer is cut into the shares of those who
use it; barriers go where one thread depends on another; and each thread gets its own program.
"""

import dataclasses

from warploom import ir
from warploom.ir import walk
from warploom.lower.binding import barriers, elements, shares, teams, threads
from warploom.lower.layouts import assign_layouts
from warploom.schedule import parallel, tree


def bind_loops(proc: ir.Proc) -> ir.Proc:
    """The program of each thread. Calls of procedures must have been inlined."""
    if not any(map(_needs_binding, walk.statements(proc.body))):
        return dataclasses.replace(proc, grid=ir.Grid((ir.Const(1),), 1))
    proc = tree.without_index_lets(proc)
    parallel.check(proc)
    proc, widths = elements.with_elements(proc)
    proc = teams.with_named_headers(proc)
    proc = assign_layouts(shares.with_shares(proc, widths))
    thread_map = teams.ThreadMap(proc, widths)
    return threads.explicit(proc, thread_map, barriers.needed(proc, thread_map))


def _needs_binding(stmt: ir.Stmt) -> bool:
    match stmt:
        case ir.For(kind=kind):
            return kind not in ("serial", "unroll")
        case ir.Alloc(buffer):
            return buffer.space == "fragment"
        case ir.Call(ir.Instr() as instr):
            return instr.unit != "thread" or instr.completion != "immediate"
    return False
