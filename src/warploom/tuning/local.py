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
from warploom.tuning.gpu_process import GpuProcess
from warploom.tuning.library import Library
from warploom.tuning.results import Result, Task
from warploom.tuning.search import Search, SearchContext, Waits

# This many problems compile ahead of the one on the GPU.
_AHEAD = 24


@dataclass(frozen=True, slots=True)
class Worker:
    """One place where searches run. It predicts unless it `measures`."""

    gpu: Gpu
    measures: bool
    jobs: int


class Executor(Protocol):
    @property
    def workers(self) -> Sequence[Worker]: ...

    def run(self, tasks: Sequence[Task], budget_s: float | None) -> Iterator[Result]:
        """Results as they come. Tasks begin in order, and none begins past the budget."""

    def close(self) -> None: ...


@dataclass(slots=True, eq=False)
class _Running:
    search: Generator[Waits, None, Result]
    waits: Waits
    begun: bool = False


class LocalExecutor:
    """Measures on `device`. It predicts if `gpu` names a card, or if this machine has none."""

    def __init__(
        self, library: Library, device: int = 0, gpu: Gpu | None = None, jobs: int | None = None
    ) -> None:
        present = None if gpu else library.gpu(device)
        # The process that times needs a core to itself, or its launches come late.
        jobs = jobs or max(1, usable_cores() - (present is not None))
        self.workers = [Worker(gpu or present or H100, present is not None, jobs)]
        self._library, self._device = library, device
        self._untuned = dispatch.Lookup([], library)
        self._context: SearchContext | None = None

    def run(self, tasks: Sequence[Task], budget_s: float | None = None) -> Iterator[Result]:
        if not tasks:
            return
        context = self._new_context()
        context.deadline = float("inf")
        waiting = deque(enumerate(tasks))
        running: list[_Running] = []
        began = None
        while waiting or running:
            while waiting and len(running) < _AHEAD:
                rank, task = waiting.popleft()
                running.append(_Running(Search(task, context, rank).run(), []))
                yield from _advance(running, running[-1])
            if began is None:
                if context.gpu_process:
                    context.gpu_process.limits()  # starts the card while the first kernels compile
                began = time.monotonic()
            if running:
                ready = _first_ready(running)
                ready.begun = True
                # The deadline holds only from here on, so any budget tunes at least one problem.
                context.deadline = float("inf") if budget_s is None else began + budget_s
                yield from _advance(running, ready)
            if context.late:
                waiting.clear()
                running = [one for one in running if one.begun]
        context.compilers.cancel()

    def close(self) -> None:
        context, self._context = self._context, None
        if context:
            context.compilers.close()
            if context.gpu_process:
                context.gpu_process.close()

    def _new_context(self) -> SearchContext:
        if self._context is None:
            (worker,) = self.workers
            gpu_process = GpuProcess(self._library, self._device) if worker.measures else None
            compilers = Compilers(self._library, worker.jobs, beside_timing=worker.measures)
            self._context = SearchContext(
                self._library, worker.gpu, compilers, gpu_process, self._untuned
            )
        return self._context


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
