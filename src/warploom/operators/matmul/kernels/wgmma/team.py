"""A consumer warpgroup: who it is, and how it takes turns with another."""

from typing import Any

from warploom import isa, lang
from warploom.operators.matmul.kernels.wgmma.spec import Tiling

_OWN_BARRIER, _TURN_BARRIER = 1, 3  # named barriers; each consumer has one of either


class Consumer:
    """`index` tells the warpgroups apart, and `member` those that share a tile."""

    def __init__(self, tiling: Tiling) -> None:
        self._pingpong = tiling.pingpong
        self.index: Any = isa.warp_index() // 4 % tiling.consumers
        self.member: Any = self.index if tiling.team > 1 else 0
        self.thread = isa.thread_index() % 128
        self.leads = self.thread == 0

    def sync(self) -> None:
        isa.barrier_sync(_OWN_BARRIER + self.index, 128)

    def take_turn(self, item: Any) -> None:
        """Waits until the other consumer has started the last step of the item before."""
        if self._pingpong:
            with lang.when(item > 0):
                isa.barrier_sync(_TURN_BARRIER + self.index, 256)

    def pass_turn(self, item: Any, items: Any) -> None:
        if self._pingpong:
            with lang.when(item + 1 < items):
                isa.barrier_arrive(_TURN_BARRIER + 1 - self.index, 256)
