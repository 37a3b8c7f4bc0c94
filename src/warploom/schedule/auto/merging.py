"""Makes one nest of a program that was written in stages, as far as its dependences allow."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

from warploom import analysis, ir
from warploom.errors import ScheduleError
from warploom.ir import walk
from warploom.schedule import tree

if TYPE_CHECKING:
    from warploom.schedule.schedule import Schedule

_MOST_NODES = 200


def merged(s: Schedule) -> Schedule:
    """Inlines the temporaries that one store sets, and moves each nest into the one before it."""
    for stmt in list(walk.statements(s.proc.body)):
        if isinstance(stmt, ir.Alloc):
            with contextlib.suppress(ScheduleError):
                s = s.inline(stmt.buffer.name)
    while (better := next(_merges(s), None)) is not None:
        s = better
    return s


def without_named_inputs(s: Schedule) -> Schedule:
    """Inlines each small `wl.let` that reads only inputs, so that a product's factors show."""
    changed = walk.written(s.proc.body)
    for name in [x.var.name for x in walk.statements(s.proc.body) if isinstance(x, ir.Let)]:
        lets = (x for x in walk.statements(s.proc.body) if isinstance(x, ir.Let))
        value = next((let.value for let in lets if let.var.name == name), None)
        read = {load.buffer for load in tree.loads(value)} if value is not None else set()
        if value is not None and read and not read & changed:
            s = s.inline(name) if len(list(walk.subexprs(value))) <= _MOST_NODES else s
    return s


def independent_first(s: Schedule, top: str) -> tuple[Schedule, list[ir.For]]:
    """Moves the loops of a perfect nest whose iterations are independent outside the others."""
    band = tree.perfect_nest(tree.find_loop(s.proc, top)[0])
    every = analysis.accesses(s.proc.body)
    indices = {loop.var for loop in band}
    free = [
        loop
        for loop in band
        if not (walk.variables(loop.extent) & indices or tree.loads(loop.extent))
        and not analysis.carried(every, loop)
    ]
    if free != band[: len(free)]:
        try:
            s = s.reorder(*(loop.var.name for loop in sorted(band, key=lambda x: x not in free)))
        except ScheduleError:
            return s, list(itertools.takewhile(free.__contains__, band))
        # A loop that was independent within one iteration of another may not be outside it.
        every = analysis.accesses(s.proc.body)
        moved = (tree.find_loop(s.proc, loop.var.name)[0] for loop in free)
        free = list(itertools.takewhile(lambda loop: not analysis.carried(every, loop), moved))
    return s, free


def _merges(s: Schedule) -> Iterator[Schedule]:
    inner = (block for stmt in walk.statements(s.proc.body) for block in walk.blocks(stmt))
    for block in (s.proc.body, *inner):
        nests = [stmt for stmt in block if isinstance(stmt, ir.For)]
        for first, second in reversed(list(itertools.pairwise(nests))):
            own = {stmt.buffer for stmt in walk.statements((second,)) if isinstance(stmt, ir.Alloc)}
            outputs = sorted(buffer.name for buffer in walk.written((second,)) - own)
            host, loops = independent_first(s, first.var.name)
            for loop, output in itertools.product(reversed(loops), outputs[:1]):
                with contextlib.suppress(ScheduleError):
                    moved = host.reverse_compute_at(output, loop.var.name)
                    if _is_inside(moved.proc, second, loop):
                        yield _squeezed(moved, second)


def _is_inside(proc: ir.Proc, nest: ir.For, host: ir.For) -> bool:
    return host.var in (loop.var for loop in tree.loops_of(tree.find_loop(proc, nest.var.name)[1]))


def _squeezed(s: Schedule, nest: ir.For) -> Schedule:
    band = tree.perfect_nest(tree.find_loop(s.proc, nest.var.name)[0])
    once = [loop.var.name for loop in band if loop.extent == ir.Const(1)]
    return s.squeeze(*once) if once else s
