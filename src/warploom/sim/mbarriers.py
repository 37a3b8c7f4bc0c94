"""An mbarrier: its phases, their arrivals and bytes, and the rules of its use.

Hardware keeps one bit of the phase, so a program must itself keep its signals and waits within
one phase of each other. The checks here ask the clocks whether it does, on any interleaving.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NoReturn

from warploom import ir
from warploom.ir import walk
from warploom.sim.accesses import TimedAccess
from warploom.sim.barriers import Event, Wait
from warploom.sim.clocks import DONE, INITIALISED, SEEN, Clock
from warploom.sim.lanes import WARP, WARPGROUP, Lanes
from warploom.sim.program_info import CellTable
from warploom.sim.reports import ProgramSite, fault, party

if TYPE_CHECKING:  # a block holds its barriers
    from warploom.sim.machine import Block


class Phase:
    """One phase. A waiter acquires the clock `near`, and with cluster scope also `far`."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.arrived = self.expected_bytes = self.delivered_bytes = 0
        self.arrivals: list[Event] = []
        self.deliveries: list[Event] = []
        self.waits: list[Event] = []  # that passed while this phase was open
        self.near: Clock | None = None
        self.far: Clock | None = None


class Mbarrier:
    def __init__(self, block: Block, table: CellTable, number: int) -> None:
        self.block, self._table = block, table
        self.agent, self.name = block.agents.barrier(block.rank, number), table.element(number)
        block.cluster.barrier_names[self.agent] = f"{self.name} of {block}"
        self._init: Event | None = None
        self._informed: dict[int, int] = {}  # by rank, the threads known to see the init
        self._count = self._first = 0
        self._phase, self._past = Phase(1), list[Phase]()
        self.delivery: tuple[Callable[[], str], int] | None = None  # the latest, and its phase

    def __str__(self) -> str:
        return f"{self.name} of {self.block}"

    def _label(self, phase: Phase) -> str:
        return f"phase {phase.number - self._first}"

    def init(self, site: ProgramSite, lanes: Lanes, count: int) -> None:
        block, event = self.block, Event(site, self.block, lanes, self.block.time.now)
        if not 1 <= count < 2**20:
            raise fault(f"wrong arrival count: {self} cannot count {count}.", str(event))
        if block.checks:
            clock = block.clocks.known(lanes)
            for phase in (*self._past, self._phase):
                for use in (*phase.arrivals, *phase.deliveries, *phase.waits):
                    if not use.precedes(clock):
                        raise fault(
                            f"race on {self}: it is initialised while it may be in use.",
                            use.described("use"),
                            event.described("initialised"),
                        )
        self._init, self._informed, self._count = event, {block.rank: lanes.bits}, count
        self._first = self._phase.number
        self._phase, self._past = Phase(self._first), []

    def _use(self, site: ProgramSite, block: Block, lanes: Lanes) -> Event:
        event, init = Event(site, block, lanes, block.time.now), self._init
        if not lanes.bits & ~self._informed.get(block.rank, 0):
            return event
        informed = init is not None
        if init and block.checks:
            author = block.agents.unit(self.block.rank, init.lanes.first)
            unsure = lanes.of(lanes.bits & ~self._informed.get(block.rank, 0))
            informed = all(
                clock.times[DONE, author] >= init.time
                and clock.times[[SEEN, INITIALISED], author].max() >= init.time
                for _, clock in block.clocks.parts(unsure)
            )
        if not informed:
            calls = block.machine.info.calls
            inits = [
                other.source.quoted()
                for other, call in calls
                if other.what == "isa.mbarrier_init" and other.source and self._in(call)
            ]
            places = [f"  initialised at:\n  {line}" for line in inits[:1]]
            near = "isa.sync_threads()"
            far = "isa.cluster_sync(); a relaxed one needs isa.fence_mbarrier_init() first"
            raise fault(
                f"uninitialised mbarrier: no mbarrier_init of {self} is ordered before this use.",
                *([init.described("initialised")] if init else places),
                event.described("use"),
                advice=f"Follow mbarrier_init with {far if block.cluster.blocks[1:] else near}.",
            )
        self._informed[block.rank] = self._informed.get(block.rank, 0) | lanes.bits
        return event

    def _in(self, call: ir.Call) -> bool:
        return any(view.buffer.name == self._table.buffer.name for view in walk.views(call))

    def _knows_ended(self, clock: Clock, phase: Phase) -> bool:
        if clock.times[DONE, self.agent] >= phase.number:
            return True
        return not phase.deliveries and all(event.precedes(clock) for event in phase.arrivals)

    def _check_phase(self, event: Event, clock: Clock, arriving: bool) -> None:
        """A signal must follow the end of the phase before the one that it is meant for."""
        if not event.block.checks or not self._past or self._knows_ended(clock, self._past[-1]):
            return
        last = self._past[-1]
        ending = event.described("may come before it ends, or after")
        if not arriving:
            raise fault(
                f"wrong byte count: {self._label(last)} of {self} can complete, with "
                f"{last.expected_bytes} bytes expected, before or after more bytes arrive.",
                last.arrivals[-1].described("counted"),
                ending,
                advice="Expect the bytes of all the phase's copies. If this copy is for the next "
                "phase, it is a race: wait until the slot has been released.",
            )
        raise fault(
            f"wrong arrival count or phase: {self._label(last)} of {self} ends after "
            f"{self._count} arrival{'s' * (self._count > 1)}, and one more races with them.",
            last.arrivals[-1].described("counted"),
            ending,
            advice="Make mbarrier_init's count the number of threads that arrive. If this arrival "
            "is for the next phase, wait first until this one has been consumed.",
        )

    def arrive(
        self, site: ProgramSite, block: Block, lanes: Lanes, expected: int, strong: bool
    ) -> None:
        event, phase = self._use(site, block, lanes), self._phase
        clock = block.clocks.release(lanes)
        self._check_phase(event, clock, arriving=True)
        phase.arrived += lanes.count
        phase.expected_bytes += expected
        phase.arrivals.append(event)
        if phase.arrived > self._count:
            raise fault(
                f"wrong arrival count: {self} counts {self._count} in a phase, and "
                f"{self._label(phase)} gets {phase.arrived}.",
                *dict.fromkeys(map(str, (phase.arrivals[0], event))),
                advice="Each thread that runs mbarrier_arrive arrives once. Choose the threads "
                "with isa.elect(), or change mbarrier_init's count.",
            )
        if not 0 <= phase.expected_bytes < 2**20:
            message = f"wrong byte count: {self} cannot expect {phase.expected_bytes} bytes."
            raise fault(message, str(event))
        if block is not self.block:
            phase.far = clock | phase.far if strong else phase.far
            clock = clock.weakened(block.agents)
        phase.near = clock | phase.near
        self._advance()

    def begin(self, site: ProgramSite, block: Block, lanes: Lanes) -> Callable[..., None]:
        """Starts a copy whose bytes complete here. Returns what gives its accesses their time."""
        self._use(site, block, lanes)

        def stamp(access: TimedAccess, *_: object) -> None:
            access.barrier, access.time = self.agent, self._phase.number

        return stamp

    def deliver(self, site: ProgramSite, block: Block, lanes: Lanes, count: int) -> None:
        event, phase = Event(site, block, lanes, block.time.now), self._phase
        clock = block.clocks.release(lanes)
        self._check_phase(event, clock, arriving=False)
        phase.delivered_bytes += count
        phase.deliveries.append(event)
        phase.near = (clock if block is self.block else clock.weakened(block.agents)) | phase.near
        self.delivery = event.described, phase.number
        self._advance()

    def _advance(self) -> None:
        phase = self._phase
        if phase.arrived < self._count or phase.delivered_bytes < phase.expected_bytes:
            return
        if phase.delivered_bytes > phase.expected_bytes:
            raise fault(
                f"wrong byte count: {self._label(phase)} of {self} expects {phase.expected_bytes} "
                f"bytes, and gets {phase.delivered_bytes}, so it can complete before they land.",
                phase.arrivals[-1].described("expects"),
                phase.deliveries[-1].described("delivers"),
                advice="expect_bytes is the size of all the phase's boxes, with their zero fill "
                "and with what other blocks multicast.",
            )
        assert phase.near is not None
        for wait in phase.waits if self.block.checks else ():
            if not (wait.precedes(phase.near) or wait.precedes(phase.near, WARPGROUP)):
                self._report_overtaken(wait, phase)
        phase.near = phase.near.with_time((DONE, SEEN), self.agent, phase.number)
        self._past, self._phase = [*self._past[-1:], phase], Phase(phase.number + 1)

    def _report_overtaken(self, wait: Event, phase: Phase) -> NoReturn:
        raise fault(
            f"wrong phase: {self._label(phase)} of {self} can complete before a wait for the phase "
            "before it has passed, which would then see the wrong parity.",
            wait.described("waits"),
            phase.arrivals[-1].described("completes the next"),
            advice="Check the wait's parity and the barrier's count. Every waiter must signal, as "
            "a consumer releases its slot, before the barrier is used again.",
        )

    def wait(self, site: ProgramSite, lanes: Lanes, parity: int, strong: bool) -> Iterator[Wait]:
        block = self.block
        self._use(site, block, lanes)
        if parity not in (0, 1):
            raise fault(
                f"wrong phase: a parity is 0 or 1, not {parity}.", party(site, block, lanes)
            )

        current = self._phase.number
        if (current - self._first) % 2 == parity:
            if block.checks and self._past:
                self._check_lap(site, lanes, self._past[-1])
            yield Wait(
                site,
                block,
                lanes,
                lambda: self._phase.number > current,
                self._explain,
                self._signals,
            )
            if block.checks and self._phase.number > current + 1:
                self._report_overtaken(Event(site, block, lanes, 0), self._past[-1])
        elif block.checks and len(self._past) == 2:
            self._check_lap(site, lanes, self._past[0])
        self._phase.waits.append(Event(site, block, lanes, block.time.now))
        if self._past:
            phase = self._past[-1]
            assert phase.near is not None
            block.clocks.acquire(lanes, phase.near | phase.far if strong else phase.near)

    def _check_lap(self, site: ProgramSite, lanes: Lanes, older: Phase) -> None:
        """A wait for the phase after `older` must follow the end of `older`."""
        block = self.block
        parts = block.clocks.parts(lanes)
        if all(clock.times[DONE, self.agent] >= older.number for _, clock in parts):
            return
        for warp in lanes.units(WARP):
            if not self._knows_ended(block.clocks.known(warp.rounded(WARP)), older):
                raise fault(
                    f"wrong phase: nothing orders a wait on {self} with the end of "
                    f"{self._label(older)}. Before that end the wait passes, and after it the wait "
                    "is for the next phase.",
                    party(site, block, lanes, "waits"),
                    older.arrivals[-1].described(f"in {self._label(older)}"),
                    advice="Check the wait's parity and the barrier's count. Wait for each phase "
                    "in turn, and signal back before the barrier is used again.",
                )

    def _explain(self) -> str:
        phase = self._phase
        text = (
            f"{self._label(phase)} of {self}, which has {phase.arrived} of {self._count} arrivals"
        )
        if phase.expected_bytes or phase.delivered_bytes:
            text += f" and {phase.delivered_bytes} of {phase.expected_bytes} expected bytes"
        return text

    def _signals(self, instr: ir.Instr, call: ir.Call) -> bool:
        if self._phase.arrived < self._count:
            return instr.effect == "mbarrier_arrive" and self._in(call)
        return (instr.completion == "mbarrier" or instr.effect == "mbarrier_arrive") and self._in(
            call
        )


def barrier_at(block: Block, table: CellTable, number: int) -> Mbarrier:
    if number not in block.mbarriers:
        block.mbarriers[number] = Mbarrier(block, table, number)
    return block.mbarriers[number]
