"""Places the barriers that keep a team's threads in the sequential program's order."""

import itertools
from dataclasses import dataclass, field

from warploom import analysis, ir
from warploom.analysis import Access
from warploom.lower.binding.teams import ThreadMap, is_solo
from warploom.schedule import tree


@dataclass(frozen=True, slots=True)
class Barriers:
    """The statements that a barrier precedes, and the loops whose body ends in one, by identity."""

    before: set[int] = field(default_factory=set)
    ending: set[int] = field(default_factory=set)


@dataclass(frozen=True, slots=True)
class _Stretch:
    """The accesses before the first barrier and after the last, and whether one is sure to run."""

    head: list[Access]
    tail: list[Access]
    parted: bool = False


def needed(proc: ir.Proc, thread_map: ThreadMap) -> Barriers:
    placer = _Placer(proc, thread_map)
    placer.block(proc.body, 0)
    return placer.barriers


class _Placer:
    """Each barrier goes as late as it can: just before the first statement that needs it."""

    def __init__(self, proc: ir.Proc, thread_map: ThreadMap) -> None:
        self.thread_map, self.barriers = thread_map, Barriers()
        every = analysis.accesses(proc.body)
        written = {access.buffer.name for access in every if access.writes}
        self.every = [
            a for a in every if a.buffer.space in ("shared", "global") and a.buffer.name in written
        ]

    def block(self, block: ir.Block, depth: int) -> _Stretch:
        head: list[Access] = []
        pending: list[Access] = []
        parted = False
        for stmt in block:
            own = self.statement(stmt, depth)
            if self.collide(pending, own.head, depth):
                self.barriers.before.add(id(stmt))
                pending, parted = [], True
            if not parted:
                head = head + own.head
            pending = own.tail if own.parted else pending + own.tail
            parted |= own.parted
        return _Stretch(head, pending, parted)

    def statement(self, stmt: ir.Stmt, depth: int) -> _Stretch:
        own = tree.within(self.every, (stmt,))
        if not own or is_solo((stmt,)) or not isinstance(stmt, ir.If | ir.For):
            return _Stretch(own, own)
        if isinstance(stmt, ir.If):
            yes, no = self.block(stmt.body, depth), self.block(stmt.otherwise, depth)
            return _Stretch(yes.head + no.head, yes.tail + no.tail)
        body = self.block(stmt.body, depth + 1)
        if stmt.var in self.thread_map.bindings:  # its barriers hold only a part of the team
            return _Stretch(own, own)
        if stmt.extent != ir.Const(1) and self.collide(body.tail, body.head, depth, stmt):
            self.barriers.ending.add(id(stmt))
            body = _Stretch(body.head, [], True)
        runs = isinstance(stmt.extent, ir.Const) and stmt.extent.value > 0
        return _Stretch(body.head, body.tail, body.parted and runs)

    def collide(
        self, earlier: list[Access], later: list[Access], depth: int, across: ir.For | None = None
    ) -> bool:
        """Whether two threads touch one element; with `across`, in two iterations of that loop."""

        def next_time(first: analysis.Point, second: analysis.Point) -> str:
            times = (across.var,) if across else (0,), (across.var,) if across else (1,)
            return analysis.earlier(first, times[0], second, times[1])

        return any(
            analysis.apart(
                a, b, depth, [self.thread_map.thread(a)], [self.thread_map.thread(b)], next_time
            )
            for a, b in itertools.product(earlier, later)
            if a.buffer.name == b.buffer.name and (a.writes or b.writes)
        )
