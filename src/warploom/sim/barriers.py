"""Barriers that count threads (`bar.sync` and the cluster's), and what a waiting thread yields."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from warploom import ir
from warploom.sim.clocks import DONE, Clock
from warploom.sim.lanes import WARP, Lanes
from warploom.sim.reports import ProgramSite, fault, party

if TYPE_CHECKING:  # a block holds its barriers
    from warploom.sim.machine import Block


@dataclass(slots=True)
class Wait:
    """What a coroutine yields. `signals` picks the calls that could end the wait."""

    site: ProgramSite
    block: Block
    lanes: Lanes
    ready: Callable[[], Any]
    explain: Callable[[], str]
    signals: Callable[[ir.Instr, ir.Call], bool]
    collective: bool = False  # every thread of some unit must come


@dataclass(slots=True)
class Event:
    """Something that some threads did, which others must be ordered after."""

    site: ProgramSite
    block: Block
    lanes: Lanes
    time: int

    def __str__(self) -> str:
        return self.described()

    def described(self, label: str = "") -> str:
        return party(self.site, self.block, self.lanes, label)

    def precedes(self, clock: Clock, size: int = WARP) -> bool:
        """Whether `clock` covers this event. A warp's lanes act together, so any one counts."""
        agents = self.block.agents.unit(self.block.rank, self.lanes.threads, size)
        return bool(clock.times[DONE][agents].min() >= self.time)


class BarrierPhase:
    """One use of a barrier. `clock` gathers what the arrivals know."""

    def __init__(self, expected: int = 0) -> None:
        self.expected, self.count = expected, 0
        self.arrivals: list[Event] = []
        self.clock: Any = None
        self.complete = False


class NamedBarrier:
    """Barrier `number` of a block. It counts whole warps."""

    def __init__(self, block: Block, number: int) -> None:
        self.block, self.number = block, number
        self.name = f"named barrier {number}" if number else "the block's barrier"
        self._phase, self._last = BarrierPhase(), BarrierPhase()

    def arrive(self, site: ProgramSite, lanes: Lanes, threads: int) -> BarrierPhase:
        block, current = self.block, self._phase
        event = Event(site, block, lanes, block.time.now)
        clock = block.clocks.release(lanes)
        if current.arrivals and current.expected != threads:
            raise fault(
                f"wrong arrival count: {self.name} is given {current.expected} threads in one "
                f"place and {threads} in another.",
                *map(str, (current.arrivals[0], event)),
            )
        current.expected, current.clock = threads, clock | current.clock
        current.count += len(lanes.units(WARP)) * WARP
        current.arrivals.append(event)
        if block.checks and self.number:
            others = [other for other in self._last.arrivals if not other.precedes(clock)]
            if others or current.count > threads:
                raise fault(
                    f"wrong arrival count: {self.name} counts {threads} threads, and more than "
                    "that can reach it at once, so which of them meet is left to chance.",
                    *dict.fromkeys(map(str, (*(others or current.arrivals)[:1], event))),
                    advice="Give each group of threads a barrier number of its own, or order "
                    "this use after the last.",
                )
        if current.count >= threads:
            current.complete = True
            self._last, self._phase = current, BarrierPhase()
            if threads >= block.everyone.count and self.number == 0:
                for detector in block.detectors:
                    detector.settle(block, not block.machine.info.has_remote_writes)
        return current

    def wait(self, site: ProgramSite, lanes: Lanes, current: BarrierPhase) -> Iterator[Wait]:
        def explain() -> str:
            return f"{self.name}, where {current.count} of {current.expected} threads have arrived"

        def signals(instr: ir.Instr, call: ir.Call) -> bool:
            if instr.effect not in ("barrier_sync", "barrier_arrive"):
                return False
            return bool(self.number) and getattr(call.args[0], "value", self.number) == self.number

        if not current.complete:
            whole = self.number == 0
            yield Wait(site, self.block, lanes, lambda: current.complete, explain, signals, whole)
        self.block.clocks.assign(lanes, current.clock)


class ClusterBarrier:
    """A thread that has exited counts as having arrived."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self._blocks, self._phase = blocks, BarrierPhase()
        self._arrived = [0] * len(blocks)
        # By rank: the threads that have arrived at a phase, and not yet waited for it.
        self._phases: list[list[tuple[int, BarrierPhase]]] = [[] for _ in blocks]
        self._exits: Clock | None = None

    def arrive(self, site: ProgramSite, block: Block, lanes: Lanes, relaxed: bool) -> None:
        if any(bits & lanes.bits for bits, _ in self._phases[block.rank]):
            raise fault(
                "wrong arrival count: threads arrive twice at the cluster's barrier with no "
                "cluster_wait between.",
                party(site, block, lanes),
            )
        clock = block.clocks.release(lanes)
        self._phase.clock = (clock.weakened(block.agents) if relaxed else clock) | self._phase.clock
        self._arrived[block.rank] |= lanes.bits
        self._phases[block.rank].append((lanes.bits, self._phase))
        self._advance()

    def leave(self, clock: Clock) -> None:
        self._exits = clock | self._exits
        self._advance()

    def _missing(self) -> list[tuple[Block, int]]:
        pairs = [(block, block.running & ~self._arrived[block.rank]) for block in self._blocks]
        return [pair for pair in pairs if pair[1]]

    def _advance(self) -> None:
        if any(self._arrived) and not self._missing():
            self._phase.clock |= self._exits
            self._phase.complete = True
            self._phase, self._arrived = BarrierPhase(), [0] * len(self._blocks)

    def wait(self, site: ProgramSite, block: Block, lanes: Lanes) -> Iterator[Wait]:
        phases = self._phases[block.rank]
        mine = [(bits & lanes.bits, current) for bits, current in phases if bits & lanes.bits]
        phases[:] = [
            (bits & ~lanes.bits, current) for bits, current in phases if bits & ~lanes.bits
        ]
        if absent := lanes.bits - sum(bits for bits, _ in mine):
            raise fault(
                "deadlock: threads wait at the cluster's barrier, where they have not arrived.",
                party(site, block, lanes.of(absent)),
                advice="Call isa.cluster_arrive() first.",
            )

        def explain() -> str:
            names = [f"{lanes.of(bits)} of {other}" for other, bits in self._missing()]
            return f"the cluster's barrier, which lacks {' and '.join(names)}"

        def ready() -> bool:
            return all(current.complete for _, current in mine)

        if not ready():
            yield Wait(
                site, block, lanes, ready, explain, lambda i, _: i.effect == "cluster_arrive"
            )
        for bits, current in mine:
            block.clocks.acquire(lanes.of(bits), current.clock)


class Rendezvous:
    """Warps that run apart, gathering to issue one instruction as a warpgroup."""

    def __init__(self, site: ProgramSite, key: Any) -> None:
        self.site, self.key = site, key
        self.bits, self.over = 0, False
