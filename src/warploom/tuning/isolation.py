"""Processes for measuring: one that may crash or hang on the GPU, and many that compile ahead."""

import contextlib
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, Self, TypeVar

from warploom.errors import Error

T = TypeVar("T")


class Isolated:
    """Runs functions in a child process, and replaces the child when one of them fails.

    A trap spoils a CUDA context for good, and only killing its process ends a kernel that hangs.
    Children fork from a server that has imported `preload`, so a new one starts in about a second.
    """

    def __init__(self, preload: tuple[str, ...] = ("torch",)) -> None:
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(list(preload))
        self._child: tuple[BaseProcess, Connection] | None = None

    def call(self, function: Callable[..., T], *arguments: object, limit_s: float) -> T:
        """The function's result. Raises `Error` if it raised, died or took too long."""
        process, pipe = self._child = self._child or self._start()
        try:
            pipe.send((function, arguments))
            if pipe.poll(limit_s):
                result, fault = pipe.recv()
            else:
                fault = f"it did not end in {limit_s:g} s."
        except (EOFError, OSError):
            process.join(5)
            fault = f"its process died, with status {process.exitcode}."
        if fault is None:
            return result
        self.close()
        raise Error(fault)

    def close(self) -> None:
        if self._child:
            (process, pipe), self._child = self._child, None
            process.kill()
            process.join()
            pipe.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self) -> tuple[BaseProcess, Connection]:
        ours, theirs = self._context.Pipe()
        process = self._context.Process(target=_serve, args=(theirs, dict(os.environ)))
        process.start()
        theirs.close()
        return process, ours


def wait_for_device(limit_s: float) -> None:
    """Waits for PyTorch's current stream, but gives up on a kernel that hangs."""
    import torch

    stream, deadline = torch.cuda.current_stream(), time.monotonic() + limit_s
    while not stream.query():
        if time.monotonic() > deadline:
            raise TimeoutError(f"a kernel was still running after {limit_s:.0f} s.")
        time.sleep(1e-4)


@contextlib.contextmanager
def compilers(workers: int | None = None) -> Iterator[ProcessPoolExecutor]:
    """A pool for filling the kernel cache. It yields the processor to the one that measures."""
    workers = workers or max(1, len(os.sched_getaffinity(0)) - 1)
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(workers, context, initializer=os.nice, initargs=(10,))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def _serve(pipe: Connection, environment: dict[str, str]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent is interrupted too, and kills us
    os.environ.clear()  # the server's is as old as the server
    os.environ.update(environment)
    sys.stdout = sys.stderr  # the parent's standard output is for results
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            function, arguments = pipe.recv()
            pipe.send(_outcome(function, arguments))


def _outcome(function: Callable[..., Any], arguments: tuple[object, ...]) -> tuple[Any, str | None]:
    try:
        return function(*arguments), None
    except Error as error:
        return None, str(error)
    except Exception as error:
        return None, f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
