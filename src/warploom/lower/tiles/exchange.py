"""How the blocks of a cluster trade the partial results of a reduction.

Each sends its own to all with st.async, and waits on an mbarrier for the others'. A cluster barrier
would cost a fence of all the block's memory traffic, and empty its L1.
"""

import math

from warploom import ir, isa, lang
from warploom.ir.dtypes import i32, mbarrier
from warploom.lower.tiles import digits
from warploom.lower.tiles.teams import Teams


class Exchange:
    """Making one writes its set-up, which belongs at the start of the kernel.

    In a loop, turns alternate between two slots. A block that is two turns ahead of another has had
    that one's message for the turn between, which is sent only after the slot was read.
    """

    def __init__(self, dtype: ir.DType, layout: ir.Layout, teams: Teams, in_loop: bool) -> None:
        self.layout, self.teams, self.slots = layout, teams, 2 if in_loop else 1
        shape = (teams.count, self.slots, *layout.shape, teams.grid.cluster)
        self.parts = lang.alloc(dtype, *shape, space="shared", name="parts")
        self.barriers = lang.alloc(mbarrier, *shape[:2], space="shared", name="arrived")
        self.turn = lang.alloc(i32, name="turn")
        self.turn[()] = 0
        with lang.when(isa.thread_index() == 0):
            for team, slot in lang.loops(team=teams.count, slot=self.slots):
                isa.mbarrier_init(self.barriers[team, slot, ...], 1)
            isa.fence_mbarrier_init()

    def trade(self, totals: lang.Array) -> lang.Array:
        """Every block's `totals`, with the block's rank as the last axis."""
        teams, blocks, own = self.teams, self.teams.grid.cluster, isa.cluster_rank()
        turn = lang.let(self.turn[()], "turn") if self.slots > 1 else 0
        parts = self.parts[teams.index, turn % self.slots]
        barrier = self.barriers[teams.index, turn % self.slots, ...]
        with lang.when((isa.thread_index() - teams.threads.start) % teams.size == 0):
            isa.mbarrier_arrive(barrier, expect_bytes=4 * blocks * math.prod(self.layout.shape))
        # The threads that hold copies of an element share out the blocks to send it to.
        copies = digits.count(self.layout.replicas)
        for step in lang.loops("unroll", step=-(-blocks // copies)):
            rank = step * copies + digits.thread_number(self.layout.replicas)
            with lang.when(rank < blocks):
                for register, indices in digits.held_elements(self.layout.dims):
                    slot, value = (
                        parts[(*indices, slice(own, own + 1))],
                        totals[register : register + 1],
                    )
                    isa.store_async(slot.at(rank), value, barrier.at(rank))
        isa.mbarrier_wait(barrier, turn // self.slots % 2)
        self.turn[()] = turn + 1
        return parts
