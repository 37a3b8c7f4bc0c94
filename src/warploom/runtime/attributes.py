"""Launch attributes: programmatic dependent launch, and the L2 windows that threads have open."""

import ctypes
import struct
import threading
from dataclasses import dataclass, field

from warploom.runtime import driver

_VALUE_BYTES = 64
_ATTRIBUTE = struct.Struct(f"I4x{_VALUE_BYTES}s")  # CUlaunchAttribute
_WINDOW = struct.Struct("PNfII")  # CUaccessPolicyWindow
_ACCESS_POLICY_WINDOW, _PROGRAMMATIC_STREAM_SERIALIZATION = 1, 6
_STREAMING, _PERSISTING = 1, 2


class _List:
    """Attributes in C memory. `fields` is the end of a CUlaunchConfig that points to them."""

    def __init__(self, *attributes: bytes) -> None:
        self._memory = ctypes.create_string_buffer(b"".join(attributes))
        address = ctypes.addressof(self._memory) if attributes else 0
        self.fields = struct.pack("PI4x", address, len(attributes))


_DEPENDENT = _ATTRIBUTE.pack(_PROGRAMMATIC_STREAM_SERIALIZATION, struct.pack("i", 1))
_PLAIN = {False: _List(), True: _List(_DEPENDENT)}


@dataclass(eq=False, slots=True)
class AccessPolicyWindow:
    """Addresses, `hit_ratio` of which stay in L2 once the creating thread's kernels touch them."""

    device: int
    address: int
    size_bytes: int
    hit_ratio: float
    thread: int = field(init=False, default_factory=threading.get_ident)
    lists: dict[bool, _List] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        window = _ATTRIBUTE.pack(_ACCESS_POLICY_WINDOW, self.value)
        self.lists = {False: _List(window), True: _List(window, _DEPENDENT)}

    @property
    def value(self) -> bytes:
        """The window as the driver takes it."""
        return _WINDOW.pack(self.address, self.size_bytes, self.hit_ratio, _PERSISTING, _STREAMING)


# Of every thread, oldest first. A launch looks no further when it finds this empty.
open_windows: list[AccessPolicyWindow] = []


def plain(dependent: bool) -> bytes:
    """The `attrs` and `numAttrs` of a launch outside any window."""
    return _PLAIN[dependent].fields


def windowed(device: int, dependent: bool) -> bytes:
    """The same, with this thread's innermost window on `device` if it has one."""
    thread = threading.get_ident()
    for window in open_windows[::-1]:
        if window.thread == thread and window.device == device:
            return window.lists[dependent].fields
    return plain(dependent)


def exchange_stream_window(stream: int, value: bytes) -> bytes:
    """Set the window of a created stream, and return the one that it had."""
    before = ctypes.create_string_buffer(_VALUE_BYTES)
    after = ctypes.create_string_buffer(value, _VALUE_BYTES)
    for function, cell in ("cuStreamGetAttribute", before), ("cuStreamSetAttribute", after):
        call = driver.entry_point(function)
        if status := call(driver.pointer(stream), _ACCESS_POLICY_WINDOW, cell):
            raise driver.failure(function, status)
    return before.raw
