"""Keep chosen arrays in the GPU's L2 cache while other data streams past.

    with wl.l2.persist(weight) as grant:
        for x in batches:
            wl.linear(x, weight)

A policy can lose as well as win, so measure with and without.
"""

import contextlib
import itertools
import math
import operator
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from warploom import runtime
from warploom.errors import Error, TargetError, a_type
from warploom.ir.dtypes import u8
from warploom.runtime import attributes, driver

__all__ = ["Grant", "pack", "persist"]

_PACKING_BYTES = 256  # the alignment of an allocation of its own
_DEFAULT_STREAMS = (0, 1, 2)  # the null, legacy and per-thread handles


@dataclass(frozen=True, slots=True)
class Grant:
    """What a scope got, which may be less than it asked for.

    Kernels see a window of `window_bytes`, and `hit_ratio` of the lines that they touch in it
    persist, so that those fit in `granted_bytes` and do not evict each other.
    """

    requested_bytes: int
    granted_bytes: int
    window_bytes: int
    hit_ratio: float

    def __str__(self) -> str:
        requested, granted, window = (
            f"{size / 2**20:.4g} MiB"
            for size in (self.requested_bytes, self.granted_bytes, self.window_bytes)
        )
        return (
            f"{granted} of L2 set aside ({requested} asked), for a window of {window} "
            f"with hit ratio {self.hit_ratio:.2f}"
        )


@dataclass(slots=True)
class _SetAside:
    """A card's set-aside while any scope is open: the limit to restore, and each one's share."""

    limit_before_bytes: int
    shares_bytes: list[int] = field(default_factory=list)


_set_asides: dict[int, _SetAside] = {}
_lock = threading.RLock()


@contextlib.contextmanager
def persist(
    *arrays: Any, set_aside_bytes: int | None = None, stream: Any = None
) -> Iterator[Grant]:
    """Keep `arrays` in L2 for the Warploom kernels that this thread launches, on any stream.

    Several arrays must be neighbours in memory, as `pack` leaves them. `set_aside_bytes` defaults
    to their size. `stream`, a created stream, extends the window to every library's kernels on it.

    Leaving the scope waits for the GPU, releases the lines and restores the card's limit. For a
    CUDA graph, enter before the capture and replay inside.
    """
    described = _describe(arrays, "persist")
    place = runtime.locate(described)
    card = _capable_card(place)
    address, span_bytes, touched_bytes = _range(described)
    requested_bytes = touched_bytes if set_aside_bytes is None else _size(set_aside_bytes)
    handle = None if stream is None else _created_stream(stream)
    _refuse_capture(card.ordinal, [place.stream, handle or 0])

    window_bytes = min(span_bytes, card.window_bytes)
    # An array with gaps touches only part of its window.
    competing_bytes = touched_bytes * window_bytes // max(span_bytes, 1)
    with contextlib.ExitStack() as scope:
        granted_bytes = scope.enter_context(_share(card, requested_bytes if window_bytes else 0))
        if not granted_bytes:
            yield Grant(requested_bytes, 0, 0, 0.0)
            return
        hit_ratio = min(1.0, granted_bytes / max(competing_bytes, 1))
        window = attributes.AccessPolicyWindow(card.ordinal, address, window_bytes, hit_ratio)
        if handle is not None:
            scope.enter_context(_stream_window(handle, window))
        attributes.open_windows.append(window)
        scope.callback(attributes.open_windows.remove, window)
        yield Grant(requested_bytes, granted_bytes, window_bytes, hit_ratio)


def pack(*arrays: Any) -> tuple[Any, ...]:
    """Copies of PyTorch, CuPy or NumPy arrays in one allocation, so that one window covers them.

    Each keeps its shape, its type and the order of its axes in memory.
    """
    described = _describe(arrays, "pack")
    place = runtime.locate(described)
    libraries = {array.kind.name for array in described}
    if len(libraries) > 1 or "dlpack" in libraries:
        raise Error("l2.pack takes arrays that are all PyTorch's, all CuPy's or all NumPy's.")
    sizes = [math.prod(array.shape) * array.dtype.size_bytes for array in described]
    *starts, total = itertools.accumulate((n + -n % _PACKING_BYTES for n in sizes), initial=0)
    block = place.empty((total,), u8)
    copies = []
    for array, start, size in zip(described, starts, sizes, strict=True):
        axes = range(len(array.shape))
        order = sorted(axes, key=lambda axis: -abs(array.strides[axis]))
        back = [order.index(axis) for axis in axes]
        stored = block[start : start + size].view(array.owner.dtype)
        stored = stored.reshape([array.shape[axis] for axis in order])
        if array.kind.name == "torch":
            copy = stored.permute(back).copy_(array.owner.detach())
        else:
            copy = stored.transpose(back)
            copy[...] = array.owner
        copies.append(copy)
    return tuple(copies)


def _describe(arrays: Sequence[Any], function: str) -> list[runtime.Array]:
    if not arrays:
        raise Error(f"l2.{function} needs at least one array.")
    return [runtime.describe(array, f"array {number}") for number, array in enumerate(arrays, 1)]


def _capable_card(place: runtime.Place) -> runtime.Card:
    if place.device is None:
        raise Error(
            "cannot keep a host array in L2, which caches only a GPU's memory. Move it to the GPU."
        )
    card = runtime.card(place.device)
    if not (card.persisting_l2_bytes and card.window_bytes):
        raise TargetError(
            f"{card} cannot set L2 aside: that needs compute capability 8.0 or later, outside MIG. "
            "Drop the l2.persist scope, which changes no result."
        )
    return card


def _range(arrays: Sequence[runtime.Array]) -> tuple[int, int, int]:
    """The first address of the arrays, the bytes from there to their end, and those they hold."""
    arrays = sorted((array for array in arrays if 0 not in array.shape), key=runtime.Array.span)
    if not arrays:
        return 0, 0, 0
    first, end = arrays[0].span()
    for array in arrays[1:]:
        low, high = array.span()
        if low - end >= _PACKING_BYTES:
            raise Error(
                f"cannot keep these arrays in L2 together: a window covers one range, and "
                f"`{array.name}` starts {low - end} bytes after the others end. Put them in one "
                "allocation with wl.l2.pack, or give each access a cache policy inside the kernel."
            )
        end = max(end, high)
    held_bytes = sum(
        array.dtype.size_bytes
        * math.prod(size for size, step in zip(array.shape, array.strides, strict=True) if step)
        for array in arrays
    )
    return first, end - first, min(held_bytes, end - first)


def _size(value: Any) -> int:
    with contextlib.suppress(TypeError):
        if operator.index(value) >= 0:
            return operator.index(value)
    raise Error(f"set_aside_bytes is {value!r}. Give a whole number of bytes, 0 or more.")


def _created_stream(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    else:
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(handle, int):
        raise Error(f"stream is {a_type(stream)}. Pass a PyTorch or CuPy stream.")
    if handle in _DEFAULT_STREAMS:
        raise Error(
            "other libraries' kernels can be given a window only on a created stream. Pass one, "
            "or leave `stream` out: Warploom's own kernels get the window on any stream."
        )
    return handle


def _refuse_capture(device: int, streams: Sequence[int]) -> None:
    with runtime.on_device(device):
        for stream in set(streams).difference(_DEFAULT_STREAMS):
            if int(driver.call("cuStreamIsCapturing", stream)):
                raise Error(
                    "cannot open an l2.persist scope while a graph is being captured: the "
                    "set-aside belongs to the context, and a graph does not record it. Enter the "
                    "scope first, then capture and replay inside it."
                )


@contextlib.contextmanager
def _share(card: runtime.Card, wanted_bytes: int) -> Iterator[int]:
    """As much of `wanted_bytes` as other scopes have left of the card's set-aside."""
    device = card.ordinal
    with _lock, runtime.on_device(device):
        state = _set_asides.get(device) or _SetAside(driver.call("cuCtxGetLimit", _limit()))
        others_bytes = sum(state.shares_bytes)
        granted_bytes = min(wanted_bytes, max(card.persisting_l2_bytes - others_bytes, 0))
        if granted_bytes:
            _set_limit(state, others_bytes + granted_bytes)
            # The driver rounds the limit to a size of its own choosing.
            spare_bytes = driver.call("cuCtxGetLimit", _limit()) - others_bytes
            granted_bytes = max(min(granted_bytes, spare_bytes), 0)
        state.shares_bytes.append(granted_bytes)
        _set_asides[device] = state
    try:
        yield granted_bytes
    finally:
        with runtime.on_device(device):
            try:
                # The whole context, since a graph captured in the scope may replay on any stream.
                driver.call("cuCtxSynchronize")
                driver.call("cuCtxResetPersistingL2Cache")
            finally:
                with _lock:
                    state.shares_bytes.remove(granted_bytes)
                    if not state.shares_bytes:
                        del _set_asides[device]
                    _set_limit(state, sum(state.shares_bytes))


def _limit() -> Any:
    return driver.api().CUlimit.CU_LIMIT_PERSISTING_L2_CACHE_SIZE


def _set_limit(state: _SetAside, needed_bytes: int) -> None:
    driver.call("cuCtxSetLimit", _limit(), max(state.limit_before_bytes, needed_bytes))


@contextlib.contextmanager
def _stream_window(stream: int, window: attributes.AccessPolicyWindow) -> Iterator[None]:
    """Give the window to every kernel on `stream`, then put back the one it had."""
    with runtime.on_device(window.device):
        before = attributes.exchange_stream_window(stream, window.value)
    try:
        yield
    finally:
        with runtime.on_device(window.device):
            attributes.exchange_stream_window(stream, before)
