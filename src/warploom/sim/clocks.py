"""Vector clocks: what each thread knows to have happened, and so what is ordered before it.

An agent is whatever does things in order: a thread, a warp or warpgroup acting as one, or an
mbarrier, whose time is its count of completed phases. A clock holds, for each agent of a cluster,
the latest time that is known of it, in each of several senses.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from warploom.sim.lanes import WARP, WARPGROUP, Lanes

DONE = 0  # it has run, so what it read may be overwritten
SEEN = 1  # its writes are visible
FENCED = {"shared": 2, "global": 3}  # a proxy fence has followed its writes
INITIALISED = 4  # its mbarrier_init calls are visible
_SENSES = 5

PREVIOUS_KERNEL = 0  # an agent, whose time is 1 once it has ended
NEVER = 2**31 - 1  # the time of an operation that has not been seen to complete


class Agents:
    """Numbers the agents of a cluster: for each block its threads, warps, warpgroups, barriers."""

    def __init__(self, threads: int, barriers: int, blocks: int) -> None:
        self.threads = threads
        warps = threads + -(-threads // WARP)
        self.starts = {1: 0, WARP: threads, WARPGROUP: warps}
        self.first_barrier = warps + -(-threads // WARPGROUP)
        self.per_block = self.first_barrier + barriers
        self.count = 1 + blocks * self.per_block
        self.is_barrier = np.arange(-1, self.count - 1) % self.per_block >= self.first_barrier
        self.is_barrier[PREVIOUS_KERNEL] = True

    def unit(self, rank: int, threads: Any, size: int = 1) -> Any:
        """The agents of threads, or of their warps or warpgroups."""
        return (threads if size == 1 else threads // size) + (
            1 + rank * self.per_block + self.starts[size]
        )

    def barrier(self, rank: int, number: int) -> int:
        return 1 + rank * self.per_block + self.first_barrier + number

    def speaking_for(self, rank: int, lanes: Lanes) -> np.ndarray:
        """The agents whose accesses a release by `lanes` publishes: they and their warps."""
        found = lanes.memo.get(("agents", rank))
        if found is None:
            every = [self.unit(rank, lanes.threads, size) for size in (1, WARP)]
            found = lanes.keep(("agents", rank), np.unique(np.concatenate(every)))
        return found

    def threads_of(self, agent: int) -> range | None:
        """None for a barrier."""
        number = (agent - 1) % self.per_block
        if number >= self.first_barrier:
            return None
        size, start = [pair for pair in self.starts.items() if pair[1] <= number][-1]
        return range((number - start) * size, min((number - start + 1) * size, self.threads))


@dataclass(frozen=True, slots=True, eq=False)
class Clock:
    """`times[sense, agent]`, and the same for other clusters, which flags tell of. Immutable."""

    times: np.ndarray
    others: Mapping[int, np.ndarray]

    @staticmethod
    def zero(agents: Agents) -> Clock:
        return Clock(np.zeros((_SENSES, agents.count), np.int32), {})

    def __or__(self, other: Clock | None) -> Clock:
        if other is None or other is self:
            return self
        others = self.others
        if other.others and other.others is not others:
            others = dict(others)
            for cluster, times in other.others.items():
                mine = others.get(cluster, times)
                others[cluster] = times if mine is times else np.maximum(mine, times)
        return Clock(np.maximum(self.times, other.times), others)

    __ror__ = __or__

    def with_time(self, senses: Any, agents: Any, time: int) -> Clock:
        times = self.times.copy()
        for sense in senses:
            times[sense][agents] = time
        return Clock(times, self.others)

    def weakened(self, agents: Agents) -> Clock:
        """The clock that a relaxed signal carries: it orders accesses, and publishes no writes."""
        times = self.times.copy()
        times[SEEN] *= agents.is_barrier
        return Clock(times, {})

    def moved(self, home: int, to: int) -> Clock:
        """Converts a clock kept by cluster `home` into the form in which cluster `to` keeps it."""
        if home == to:
            return self
        others = {**self.others, home: self.times}
        return Clock(others.pop(to, np.zeros_like(self.times)), others)


def joined(clocks: Iterable[Clock]) -> Clock:
    total: Clock | None = None
    for clock in clocks:
        total = clock | total
    assert total is not None
    return total


class Time:
    """One count for the whole run. It moves on whenever someone publishes what it has done."""

    def __init__(self) -> None:
        self.now = 1

    def tick(self) -> int:
        self.now += 1
        return self.now - 1


class ThreadClocks:
    """The clocks of one block's threads. Threads that know the same share a clock."""

    def __init__(self, agents: Agents, rank: int, time: Time, everyone: Lanes) -> None:
        self._agents, self._rank, self._time = agents, rank, time
        self._parts = [(everyone.bits, Clock.zero(agents))]

    def parts(self, lanes: Lanes) -> list[tuple[int, Clock]]:
        return [(bits & lanes.bits, clock) for bits, clock in self._parts if bits & lanes.bits]

    def known(self, lanes: Lanes) -> Clock:
        """What any of `lanes` knows, their own past included."""
        clock = joined(clock for _, clock in self.parts(lanes))
        own = self._agents.speaking_for(self._rank, lanes)
        return clock.with_time((DONE, SEEN), own, self._time.now)

    def release(self, lanes: Lanes) -> Clock:
        clock = self.known(lanes)
        self._time.tick()
        return clock

    def meet(self, lanes: Lanes) -> None:
        """Records that whole warpgroups have run an instruction together.

        A later signal from any one thread then also tells of its whole warpgroup's accesses.
        """
        now = self._time.tick()
        for team in lanes.units(WARPGROUP):
            agent = self._agents.unit(self._rank, team.first, WARPGROUP)
            parts = self.parts(team)
            self._replace(team, [(b, c.with_time((DONE, SEEN), agent, now)) for b, c in parts])

    def assign(self, lanes: Lanes, clock: Clock) -> None:
        """`clock` must hold all that `lanes` know."""
        self._replace(lanes, [(lanes.bits, clock)])

    def acquire(self, lanes: Lanes, clock: Clock) -> None:
        self._replace(lanes, [(bits, mine | clock) for bits, mine in self.parts(lanes)])

    def fence(self, lanes: Lanes, sense: int) -> None:
        """Records a fence of the kind `sense` after every write that `lanes` have made or seen."""
        now, fenced = self._time.tick(), []
        for bits, clock in self.parts(lanes):
            own = self._agents.speaking_for(self._rank, lanes.of(bits))
            times = _fenced(clock.times, sense)
            times[sense][own] = now
            others = {cluster: _fenced(theirs, sense) for cluster, theirs in clock.others.items()}
            fenced.append((bits, Clock(times, others)))
        self._replace(lanes, fenced)

    def _replace(self, lanes: Lanes, parts: list[tuple[int, Clock]]) -> None:
        rest = ~lanes.bits
        self._parts = [(bits & rest, clock) for bits, clock in self._parts if bits & rest] + parts


def _fenced(times: np.ndarray, sense: int) -> np.ndarray:
    result = times.copy()
    np.maximum(times[sense], times[SEEN], out=result[sense])
    return result
