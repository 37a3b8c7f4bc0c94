"""Pauses Python's cycle collector.

A pass over a program makes many small objects and next to no cycles, so the collector would search
them again and again for nothing.
"""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    if enabled := gc.isenabled():  # else whoever paused it, in any thread, starts it again
        gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
