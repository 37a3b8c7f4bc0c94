"""Running searches on this machine: one card, with compiles running ahead of it."""

import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass
from typing import Protocol

from warploom import dispatch
from warploom.library import H100, Gpu
from warploom.tuning.compilers import Compilers, usable_cores
from warploom.tuning.library import Library
from warploom.tuning.results import Result, Task
from warploom.tuning.search import Search, Waits, Workshop
from warploom.tuning.stopwatch import Stopwatch

# This many problems compile ahead of the one on the GPU.
_AHEAD = 24


@dataclass(frozen=True, slots=True)
class Seat:
    """One place where searches run. It predicts unless it `measures`."""

    gpu: Gpu
    measures: bool
    jobs: int


class Runner(Protocol):
    @property
    def seats(self) -> Sequence[Seat]: ...

    def run(self, tasks: Sequence[Task], budget_s: float | None) -> Iterator[Result]:
        """Results as they come. Tasks begin in order, and none begins past the budget."""

    def close(self) -> None: ...


@dataclass(slots=True, eq=False)
class _Running:
    search: Generator[Waits, None, Result]
    waits: Waits
    begun: bool = False


class Local:
    """Measures on `device`. It predicts if `gpu` names a card, or if this machine has none."""

    def __init__(
        self, library: Library, device: int = 0, gpu: Gpu | None = None, jobs: int | None = None
    ) -> None:
        present = None if gpu else library.gpu(device)
        # The process that times needs a core to itself, or its launches come late.
        jobs = jobs or max(1, usable_cores() - (present is not None))
        self.seats = [Seat(gpu or present or H100, present is not None, jobs)]
        self._library, self._device = library, device
        self._untuned = dispatch.Lookup([], library)
        self._shop: Workshop | None = None

    def run(self, tasks: Sequence[Task], budget_s: float | None = None) -> Iterator[Result]:
        if not tasks:
            return
        shop = self._workshop()
        shop.deadline = float("inf")
        waiting = deque(enumerate(tasks))
        running: list[_Running] = []
        began = None
        while waiting or running:
            while waiting and len(running) < _AHEAD:
                rank, task = waiting.popleft()
                running.append(_Running(Search(task, shop, rank).run(), []))
                yield from _advance(running, running[-1])
            if began is None:
                if shop.stopwatch:
                    shop.stopwatch.limits()  # the card starts up while the first kernels compile
                began = time.monotonic()
            if running:
                ready = _first_ready(running)
                ready.begun = True
                # The deadline holds only from here on, so any budget tunes at least one problem.
                shop.deadline = float("inf") if budget_s is None else began + budget_s
                yield from _advance(running, ready)
            if shop.late:
                waiting.clear()
                running = [one for one in running if one.begun]
        shop.compilers.cancel()

    def close(self) -> None:
        shop, self._shop = self._shop, None
        if shop:
            shop.compilers.close()
            if shop.stopwatch:
                shop.stopwatch.close()

    def _workshop(self) -> Workshop:
        if self._shop is None:
            (seat,) = self.seats
            stopwatch = Stopwatch(self._library, self._device) if seat.measures else None
            compilers = Compilers(self._library, seat.jobs, beside_timing=seat.measures)
            self._shop = Workshop(self._library, seat.gpu, compilers, stopwatch, self._untuned)
        return self._shop


def _advance(running: list[_Running], one: _Running) -> Iterator[Result]:
    try:
        one.waits = next(one.search)
    except StopIteration as stop:
        running.remove(one)
        yield stop.value


def _first_ready(running: list[_Running]) -> _Running:
    """Waits until a search has all that it asked for."""
    while True:
        pending = [[future for future in one.waits if not future.done()] for one in running]
        if [] in pending:
            return running[pending.index([])]
        futures.wait({own[-1] for own in pending}, return_when=futures.FIRST_COMPLETED)
