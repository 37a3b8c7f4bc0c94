"""`wl.copy`: a whole tile between global memory, shared memory and registers."""

import math
from typing import Any

from warploom.errors import Error
from warploom.isa.barriers import mbarrier_arrive
from warploom.isa.ring import Cursor
from warploom.isa.tma import tma_load
from warploom.lang import Array


def copy(dst: Any, src: Any, barrier: Any = None, **options: Any) -> None:
    """`dst[...] = src`: the threads that reach it share the work, and the type is converted.

    Global memory past a view's bounds reads as zero, and is not written. With a `barrier`, one
    thread starts a TMA load and arrives there with its bytes; a ring's cursor stands for its
    slot, which is first acquired. The `options` are those of `tma_load`.
    """
    if not isinstance(dst, Array) or not dst.shape:
        raise Error("wl.copy writes a tile: a buffer or a slice of one, with at least one axis.")
    if barrier is None:
        if options:
            raise Error(f"wl.copy takes {', '.join(options)} only for TMA, with a barrier.")
        dst[...] = src
        return
    spaces = dst.view.buffer.space, src.view.buffer.space if isinstance(src, Array) else None
    if spaces != ("shared", "global"):
        raise Error("wl.copy takes a barrier only from global memory to shared.")
    size_bytes = math.prod(dst.view.extents) * dst.dtype.size_bytes
    if isinstance(barrier, Cursor):
        barrier = barrier.acquire(expect_bytes=size_bytes)
    else:
        mbarrier_arrive(barrier, expect_bytes=size_bytes)
    tma_load(dst, src, barrier, **options)
