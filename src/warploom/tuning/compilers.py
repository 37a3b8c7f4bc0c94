"""Compiling ahead of the timing, on every core. Tracing holds the GIL, so these are processes."""

import itertools
import os
import queue
import threading
from collections.abc import Hashable
from concurrent.futures import Future
from typing import Any

from warploom.errors import Error
from warploom.tuning.child import Child

LIMIT_S = 300.0
MOST_JOBS = 32

_Job = tuple[Future[Any], str, tuple[object, ...]]


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, MOST_JOBS)


class Compilers:
    """Runs methods of `resident` in up to `jobs` children, the lowest rank first.

    `beside_timing` makes them give way to a process that times, which must never wait for a core.
    """

    def __init__(self, resident: object, jobs: int, beside_timing: bool = False) -> None:
        self.jobs = jobs
        self._niceness = 10 * beside_timing
        self._resident = resident
        self._queue: queue.PriorityQueue[tuple[float, int, _Job | None]] = queue.PriorityQueue()
        self._tickets = itertools.count()
        self._futures: dict[Hashable, Future[Any]] = {}
        self._workers: list[tuple[threading.Thread, Child]] = []

    def submit(self, key: Hashable, rank: float, method: str, *arguments: object) -> Future[Any]:
        """The future of the call. Calls with one key are made once, and share their outcome."""
        if key not in self._futures:
            future = self._futures[key] = Future()
            self._queue.put((rank, next(self._tickets), (future, method, arguments)))
            if len(self._workers) < self.jobs:
                child = Child(self._resident, self._niceness)
                thread = threading.Thread(target=self._work, args=(child,), daemon=True)
                self._workers.append((thread, child))
                thread.start()
        return self._futures[key]

    def cancel(self) -> None:
        """Drop the calls that have not begun."""
        self._futures = {key: one for key, one in self._futures.items() if not one.cancel()}

    def close(self) -> None:
        self.cancel()
        for _ in self._workers:
            self._queue.put((float("-inf"), next(self._tickets), None))
        for thread, child in self._workers:
            while thread.is_alive():
                child.interrupt()
                thread.join(0.05)
        self._workers.clear()

    def _work(self, child: Child) -> None:
        while job := self._queue.get()[2]:
            future, method, arguments = job
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(child.call(method, *arguments, limit_s=LIMIT_S))
                except Exception as error:
                    future.set_exception(error)
        child.stop()


def fault_of(future: Future[Any]) -> str | None:
    """Why a finished call failed, if it did. What is no `Error` is our own bug, and is raised."""
    try:
        future.result()
    except Error as error:
        return str(error)
    return None
