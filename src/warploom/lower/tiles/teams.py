"""Teams: the runs of neighbouring threads that each hold one tile, and the barrier of each."""

from dataclasses import dataclass

from warploom import ir, isa, lang
from warploom.errors import Error
from warploom.ir import walk

_NAMED_BARRIERS = range(1, 16)


class BarrierNumbers:
    """Hands out the named barriers that the kernel does not use itself."""

    def __init__(self, proc: ir.Proc, facts: ir.Facts) -> None:
        self.free = set(_NAMED_BARRIERS)
        self.given: dict[tuple[range, int], int] = {}
        for call in walk.statements(proc.body):
            match call:
                case ir.Call(ir.Instr(effect="barrier_sync" | "barrier_arrive"), (number, _)):
                    assert not isinstance(number, ir.View)
                    low, high = facts.bounds(number)
                    self.free = {n for n in self.free if not low <= n <= high}

    def first(self, threads: range, team_size: int) -> int:
        """The first of a run of numbers, one for each team among `threads`."""
        if (threads, team_size) not in self.given:
            count = len(threads) // team_size
            starts = [n for n in sorted(self.free) if self.free >= set(range(n, n + count))]
            if not starts:
                raise Error(
                    f"this needs {count} named barriers, one for each {team_size} threads, and "
                    "the kernel leaves too few of the 15."
                )
            self.given[threads, team_size] = starts[0]
            self.free -= set(range(starts[0], starts[0] + count))
        return self.given[threads, team_size]


@dataclass(frozen=True, slots=True)
class Teams:
    """`threads` are those of the block or the role, in teams of `size`."""

    threads: range
    size: int
    grid: ir.Grid
    barriers: BarrierNumbers

    @property
    def count(self) -> int:
        if len(self.threads) % self.size:
            raise Error(
                f"this tile lies in {self.size} threads, which do not divide the "
                f"{len(self.threads)} that reach it."
            )
        return len(self.threads) // self.size

    @property
    def index(self) -> lang.Value:
        """Which team this thread is in."""
        return (isa.thread_index() - self.threads.start) // self.size % self.count

    def sync(self) -> None:
        if self.size <= 32:
            isa.sync_warp()
        elif self.size == self.grid.threads:
            isa.sync_threads()
        else:
            isa.barrier_sync(self.barriers.first(self.threads, self.size) + self.index, self.size)
