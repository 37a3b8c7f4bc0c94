"""Runs that share a card take turns on it, so that neither spoils the other's timings.

A run holds the card only while it checks and times. Its start-up and its compiles overlap the
others' turns, so several runs at once finish sooner than they would one after another.

A file lock alone goes to whoever asks as it comes free, which is nearly always the run that has
just let go. So each run first takes a ticket, a locked file named by the time, and waits for the
earlier ones. The system unlocks the files of a run that is killed, so it holds nobody up.
"""

import contextlib
import os
import tempfile
import threading
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import filelock

from warploom.runtime import driver

_POLL_S = 0.003
_PATIENCE_S = 300.0


@contextlib.contextmanager
def card_turn(device: int) -> Iterator[None]:
    """Waits for this user's runs that asked for the card earlier, and holds it."""
    # A card's number depends on CUDA_VISIBLE_DEVICES, and its UUID does not.
    queue = Path(tempfile.gettempdir(), f"warploom-{os.getuid()}-{driver.card_uuid(device)}")
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError, NotImplementedError):  # with no lock to be had, go ahead
            queue.mkdir(0o700, exist_ok=True)
            own = queue / f"{time.monotonic_ns():020}-{threading.get_native_id()}"
            held.enter_context(_ticket(own, device))
            for earlier in sorted(ticket for ticket in queue.iterdir() if ticket < own):
                with _ticket(earlier, device):
                    pass
        # Tickets give only the order: a run can be overtaken before it has locked its own.
        with contextlib.suppress(OSError, NotImplementedError):
            held.enter_context(_locked(queue.with_suffix(".lock"), device))
        yield


@contextlib.contextmanager
def _ticket(path: Path, device: int) -> Iterator[None]:
    with _locked(path, device):
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


@contextlib.contextmanager
def _locked(path: Path, device: int) -> Iterator[None]:
    lock = filelock.FileLock(path)
    try:
        lock.acquire(_PATIENCE_S, poll_interval=_POLL_S)
    except filelock.Timeout:
        message = f"still waiting for GPU {device}: another Warploom run is timing on it."
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        lock.acquire(poll_interval=_POLL_S)
    try:
        yield
    finally:
        lock.release()
