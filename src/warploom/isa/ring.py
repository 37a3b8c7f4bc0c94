"""The ring of shared-memory slots between a producer and its consumers, and the order of tiles."""

from typing import Any

from warploom import lang
from warploom.errors import Error
from warploom.ir.dtypes import i32, mbarrier
from warploom.isa.barriers import mbarrier_arrive, mbarrier_init, mbarrier_wait


class Ring:
    """The barriers of `stages` slots. The slots are the caller's: buffers indexed by a stage.

    A slot is full once each of the `producers` has acquired it and their bytes have come, and
    empty after `releases` arrivals.
    """

    def __init__(self, stages: int, releases: int, producers: int = 1) -> None:
        if not isinstance(stages, int) or stages < 1:
            raise Error(f"a ring has a fixed, positive number of stages, not {stages!r}.")
        self.stages, self.releases, self.producers = stages, releases, producers
        self.full = lang.alloc(mbarrier, stages, space="shared")
        self.empty = lang.alloc(mbarrier, stages, space="shared")

    def init(self) -> None:
        """One thread runs this, and a barrier follows before any other uses the ring."""
        for slot in lang.loops("unroll", slot=self.stages):
            mbarrier_init(self.full[slot], self.producers)
            mbarrier_init(self.empty[slot], self.releases)

    def cursor(self) -> "Cursor":
        """A position at the first slot. Each role keeps its own, across all its tiles."""
        return Cursor(self)

    def release(self, stage: Any, rank: Any = None) -> None:
        """One arrival that frees the slot, in this block or in block `rank` of the cluster."""
        mbarrier_arrive(self.empty[stage] if rank is None else self.empty[stage].at(rank))


class Cursor:
    """A slot of a ring, and the parity of the lap."""

    def __init__(self, ring: Ring) -> None:
        self.ring = ring
        self._stage, self._parity = lang.alloc(i32, name="stage"), lang.alloc(i32, name="parity")
        self._stage[()] = self._parity[()] = 0

    @property
    def stage(self) -> lang.Value:
        return self._stage[()]

    def acquire(self, expect_bytes: Any) -> lang.Array:
        """The producer waits for the slot to be empty. Returns the barrier for its loads."""
        self.wait_until_empty()
        mbarrier_arrive(self.ring.full[self.stage], expect_bytes=expect_bytes)
        return self.ring.full[self.stage]

    def wait_until_empty(self) -> None:
        """With no arrival: for threads that write the slot themselves, or to drain the ring."""
        mbarrier_wait(self.ring.empty[self.stage], self._parity[()] ^ 1)

    def wait(self) -> None:
        """A consumer waits for the slot to be full."""
        mbarrier_wait(self.ring.full[self.stage], self._parity[()])

    def advance(self, slots: Any = 1) -> None:
        stages = self.ring.stages
        if isinstance(slots, int) and slots == 1:
            wraps = lang.let(self.stage == stages - 1)
            self._parity[()] ^= lang.cast(wraps, i32)
            self._stage[()] = lang.select(wraps, 0, self.stage + 1)
        else:
            ahead = lang.let(lang.maximum(self.stage + slots, 0))
            self._parity[()] ^= ahead // stages % 2
            self._stage[()] = ahead % stages


def grouped_tile(index: Any, rows: Any, columns: Any, group: Any) -> tuple[lang.Value, lang.Value]:
    """The row and column of tile `index`, walking `group` rows at a time, column by column.

    The tiles in flight then form a squarish patch, and share their operands in L2.
    """
    band = lang.let(index // (group * columns))
    within = lang.let(index % (group * columns))
    height = lang.let(lang.maximum(lang.minimum(group, rows - band * group), 1))
    across = lang.let(within // height)
    # Odd bands run backwards, so that each starts on the columns that the last left in L2.
    column = lang.select(band % 2 == 0, across, columns - 1 - across)
    return lang.let(band * group + within % height, "tile_row"), lang.let(column, "tile_column")
