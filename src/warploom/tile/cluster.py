"""Where a block stands in its cluster, and a consumer warpgroup in its block."""

from typing import Any

from warploom import isa, lang
from warploom.tile.spec import GemmSpec, Tiling

# Named barriers. Each consumer adds its index to the first two.
_OWN_BARRIER, _ORDER_BARRIER, _TEAM_BARRIER = 1, 3, 5
_PRODUCERS_START, _CONSUMERS_START = 6, 7
_STAGGER_BARRIER = 8  # and the next, with three consumers

_HELD_STEPS, _LEAST_STAGGERED_COLUMNS = 3, 192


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


class StartBarrier:
    """Publishes what the consumers set up at the kernel's start, such as its mbarriers.

    Nobody waits at `arrive`, so the producers find their first tile meanwhile.
    """

    def __init__(self, spec: GemmSpec) -> None:
        self._threads, self._consumer_warps = 32 * spec.warps, 4 * spec.tiling.consumers
        self._clustered = spec.tiling.cluster > 1

    def arrive(self) -> None:
        """Every thread runs this."""
        if self._clustered:
            isa.cluster_arrive(relaxed=True)
        with lang.when(isa.warp_index() < self._consumer_warps):
            isa.barrier_arrive(_PRODUCERS_START, self._threads)
        isa.schedule_barrier()  # or the assembler would find the tile first

    def wait_as_producer(self) -> None:
        isa.barrier_sync(_PRODUCERS_START, self._threads)
        # Only multicast needs this, but racecheck hangs on a warp that arrives and never waits.
        if self._clustered:
            isa.cluster_wait()

    def wait_as_consumer(self) -> None:
        isa.barrier_sync(_CONSUMERS_START, 32 * self._consumer_warps)
        if self._clustered:
            isa.cluster_wait()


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

    def pass_turn(self, has_next_tile: Any) -> None:
        if self._pingpong:
            with lang.when(has_next_tile):
                isa.barrier_arrive(_ORDER_BARRIER + 1 - self.index, 256)


class Stagger:
    """Has a team's consumers end a tile one after another, so that each stores while the next
    multiplies. Each holds its last few steps back until the one before has issued all of its.

    Fewer are held than the ring has stages, or the first consumer's last loads would find no room.
    A tile with no more steps than the ring has stages is left alone: there, a consumer could get a
    whole tile ahead, and arrive on its barrier twice.
    """

    def __init__(self, tiling: Tiling, consumer: Consumer, steps: Any) -> None:
        self._member, applies = consumer.member, steps > tiling.stages
        self._leads = applies & (consumer.member < tiling.team - 1)
        follows = applies & (consumer.member > 0)
        self._first_held = lang.let(lang.select(follows, steps - _HELD_STEPS, -1), "first_held")

    @staticmethod
    def pays(tiling: Tiling, columns: int) -> bool:
        """One consumer must keep the tensor cores busy alone, and have no other block to await."""
        is_wide = columns >= _LEAST_STAGGERED_COLUMNS and tiling.stages > _HELD_STEPS
        return is_wide and tiling.team > 1 and tiling.cluster_k == 1 and not tiling.stream_k

    def before_step(self, step: Any) -> None:
        with lang.when(step == self._first_held):
            isa.barrier_sync(_STAGGER_BARRIER - 1 + self._member, 256)

    def after_last_step(self) -> None:
        with lang.when(self._leads):
            isa.barrier_arrive(_STAGGER_BARRIER + self._member, 256)
