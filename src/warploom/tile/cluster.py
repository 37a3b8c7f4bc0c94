"""Where a block stands in its cluster, and a consumer warpgroup in its block."""

from typing import Any

from warploom import isa, lang
from warploom.tile.spec import Tiling

# Named barriers. Each consumer adds its index to the first two.
_OWN_BARRIER, _ORDER_BARRIER, _TEAM_BARRIER = 1, 3, 5


class ClusterCoordinate:
    """Ranks run along m, then n, then k."""

    def __init__(self, tiling: Tiling) -> None:
        self._size_m, self._size_n = tiling.cluster_m, tiling.cluster_n
        self.rank: Any = isa.cluster_rank() if tiling.cluster > 1 else 0
        self.m = self.rank % self._size_m
        self.n = self.rank // self._size_m % self._size_n
        self.k = self.rank // (self._size_m * self._size_n)

    def rank_of(self, m: Any = None, n: Any = None, k: Any = None) -> Any:
        """The rank of the block that differs from this one in the coordinates given."""
        m = self.m if m is None else m
        n = self.n if n is None else n
        k = self.k if k is None else k
        return m + self._size_m * (n + self._size_n * k)


class Consumer:
    """`index` tells the warpgroups apart, and `member` those that share a tile."""

    def __init__(self, tiling: Tiling) -> None:
        self._pingpong, self._team = tiling.pingpong, tiling.team
        self.index: Any = isa.warp_index() // 4 % tiling.consumers
        self.member: Any = self.index if tiling.team > 1 else 0
        self.thread = isa.thread_index() % 128
        self.is_leader = self.thread == 0

    def sync(self) -> None:
        isa.barrier_sync(_OWN_BARRIER + self.index, 128)

    def sync_team(self) -> None:
        """A barrier for the consumers that share a tile."""
        if self._team == 1:
            self.sync()
        else:
            isa.barrier_sync(_TEAM_BARRIER, 128 * self._team)

    def wait_for_turn(self, number: Any) -> None:
        """In ping-pong, waits until the other consumer has issued the tile before this one."""
        if self._pingpong:
            with lang.when(number > 0):
                isa.barrier_sync(_ORDER_BARRIER + self.index, 256)

    def pass_turn(self, number: Any, count: Any) -> None:
        if self._pingpong:
            with lang.when(number + 1 < count):
                isa.barrier_arrive(_ORDER_BARRIER + 1 - self.index, 256)
