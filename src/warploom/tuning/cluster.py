"""Running searches on Dask's workers, one a GPU. Only the client writes files."""

import atexit
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from warploom.errors import Error
from warploom.library import Gpu
from warploom.tuning.library import Library
from warploom.tuning.local import LocalExecutor, Worker
from warploom.tuning.results import Result, Task

CONNECT_S = 10.0
NO_WORKERS_S = 60.0

# A worker's runner outlives its tasks, and its card times one problem at a time.
_runners: dict[object, LocalExecutor] = {}
_card_lock = threading.Lock()


class DaskExecutor:
    """A worker measures on the card that it sees as `device`. With none, it predicts."""

    def __init__(
        self,
        address: str,
        library: Library,
        device: int = 0,
        gpu: Gpu | None = None,
        jobs: int | None = None,
    ) -> None:
        try:
            import distributed
        except ImportError:
            raise Error("--scheduler needs Dask: pip install 'warploom[cluster]'.") from None
        self._address, self._setup = address, (library, device, gpu, jobs)
        self._seats: dict[str, Worker | None] = {}
        try:
            self._client = distributed.Client(address, timeout=CONNECT_S)
        except (OSError, ValueError) as error:
            raise Error(f"cannot reach a Dask scheduler at {address!r}: {error}") from None
        try:
            self._await_a_worker()
            self._take_seats()
            if not self.workers:
                raise self._gone("has no worker that answers")
        except BaseException:
            self._client.close()
            raise

    @property
    def workers(self) -> list[Worker]:
        """One for each worker that has answered."""
        return [worker for worker in self._seats.values() if worker]

    def run(self, tasks: Sequence[Task], budget_s: float | None = None) -> Iterator[Result]:
        from distributed import wait

        deadline = time.monotonic() + (float("inf") if budget_s is None else budget_s)
        waiting, running = list(reversed(tasks)), set[Any]()
        while waiting or running:
            # One task in reserve for each worker keeps it busy, and the rest can still be dropped.
            workers = self._take_seats()
            while waiting and len(running) < 2 * max(workers, 1):
                search = _search, waiting.pop(), *self._setup
                running.add(self._client.submit(*search, pure=False, priority=len(waiting)))
            try:
                done, running = wait(running, timeout=1, return_when="FIRST_COMPLETED")
            except TimeoutError:
                self._await_a_worker()
                continue
            yield from (result for future in done if (result := self._result(future)))
            if time.monotonic() > deadline:
                waiting.clear()

    def close(self) -> None:
        """Frees the workers' cards."""
        try:
            if self._client.status == "running":
                self._client.run(_close_runners, on_error="ignore")
        except OSError:
            pass  # the scheduler has gone, and the results are saved
        finally:
            self._client.close()

    def _take_seats(self) -> int:
        """How many workers there are now. They start at their own pace, and may come and go."""
        try:
            workers = self._client.nthreads()
        except (OSError, RuntimeError):
            raise self._gone("has gone") from None
        kinds = self._kinds()
        for address in workers.keys() - self._seats.keys():
            try:
                self._seats |= self._client.run(_seat, *self._setup, workers=[address])
            except OSError:  # it has just died
                self._seats[address] = None
            except ImportError as error:
                raise Error(f"the worker at {address} needs this Warploom too: {error}.") from None
        if self._kinds() > max(kinds, 1):
            warnings.warn(
                "the workers' cards differ. Each problem is tuned on one of them and filed under "
                "its name; tune again with one kind of card to complete that kind's table.",
                RuntimeWarning,
                stacklevel=2,
            )
        return len(workers)

    def _kinds(self) -> int:
        return len({(worker.gpu, worker.measures) for worker in self.workers})

    def _result(self, future: Any) -> Result | None:
        from distributed import CancelledError, KilledWorker

        try:
            return future.result()
        except KilledWorker:
            message = "a problem is left untuned: every worker that took it died."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            return None
        except (CancelledError, OSError):
            raise self._gone("has gone") from None

    def _await_a_worker(self) -> None:
        try:
            self._client.wait_for_workers(1, timeout=NO_WORKERS_S)
        except TimeoutError:
            raise self._gone(f"has had no worker for {NO_WORKERS_S:.0f} s") from None
        except (OSError, RuntimeError):
            raise self._gone("has gone") from None

    def _gone(self, what: str) -> Error:
        return Error(
            f"the Dask scheduler at {self._address!r} {what}. Start it with one `dask worker` "
            "for each GPU, and run this command again: finished problems are kept."
        )


def _executor(library: Library, device: int, gpu: Gpu | None, jobs: int | None) -> LocalExecutor:
    key = type(library), device, gpu, jobs
    if key not in _runners:
        _runners[key] = LocalExecutor(library, device, gpu, jobs)
    return _runners[key]


def _seat(*setup: Any) -> Worker:
    return _executor(*setup).workers[0]


def _search(task: Task, *setup: Any) -> Result:
    with _card_lock:
        (result,) = _executor(*setup).run([task])
    return result


@atexit.register
def _close_runners() -> None:
    # Another client's search may hold the card; that client closes the runners in its turn.
    if _card_lock.acquire(blocking=False):
        try:
            while _runners:
                _runners.popitem()[1].close()
        finally:
            _card_lock.release()
