"""Runs that share a card take turns on it, so that neither spoils the other's timings.

A run holds the card only while it checks and times. Its start-up and its compiles overlap the
others' turns, so several runs at once finish sooner than they would one after another.
"""

import contextlib
import os
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import filelock

from warploom.runtime import driver

_POLL_S = 0.003
_PATIENCE_S = 300.0


@contextlib.contextmanager
def card_turn(device: int) -> Iterator[None]:
    """Waits until none of this user's other runs is timing on the card, and holds it."""
    # A card's number depends on CUDA_VISIBLE_DEVICES, and its UUID does not.
    name = f"warploom-{os.getuid()}-{driver.card_uuid(device)}.lock"
    lock = filelock.FileLock(Path(tempfile.gettempdir(), name))
    with contextlib.suppress(OSError, NotImplementedError):  # with no lock to be had, go ahead
        try:
            lock.acquire(_PATIENCE_S, poll_interval=_POLL_S)
        except filelock.Timeout:
            message = f"still waiting for GPU {device}: another Warploom run is timing on it."
            warnings.warn(message, RuntimeWarning, stacklevel=3)
            lock.acquire(poll_interval=_POLL_S)
    try:
        yield
    finally:
        lock.release()
