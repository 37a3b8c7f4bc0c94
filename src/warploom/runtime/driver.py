"""The CUDA driver: loading it, its cards, and their primary contexts.

Nothing here runs at import. Warploom shares each card's primary context with PyTorch and CuPy,
and leaves a thread's current context as it found it.
"""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from warploom.errors import Error

_OLDEST_DRIVER = 13000  # cubins from CUDA 13's NVRTC need a driver of that major version
_STRICTEST_ALIGNMENT_BYTES = 128  # a tensor map's
_CAPTURE_IMPLICIT = 906  # said of the default stream while a stream that it waits for captures
_KERNEL_FAULTS = {700, 702, 710, *range(714, 720)}  # statuses that leave the context unusable


@dataclass(frozen=True, slots=True)
class Card:
    """What the driver says of one GPU."""

    ordinal: int
    name: str
    capability: tuple[int, int]
    sms: int
    l2_bytes: int
    shared_bytes: int  # the most that one block may have
    persisting_l2_bytes: int  # the largest set-aside; 0 if the card has none
    window_bytes: int  # the largest access-policy window

    def __str__(self) -> str:
        major, minor = self.capability
        return f"cuda:{self.ordinal} ({self.name}, sm_{major}{minor})"


def _bindings() -> Any:
    from cuda.bindings import driver

    return driver


def _library() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def fault() -> str | None:
    """Why this process cannot use a GPU, or None if it can."""
    try:
        cu = _bindings()
        (status,) = cu.cuInit(0)
    except (ImportError, RuntimeError, OSError):
        return "no NVIDIA driver was found. If there is a card, install driver 580 or later."
    if status.name == "CUDA_ERROR_NO_DEVICE":
        return "the NVIDIA driver sees no GPU. Check CUDA_VISIBLE_DEVICES."
    if int(status):
        return f"the NVIDIA driver did not start ({status.name}). Check that nvidia-smi works."
    if cu.cuDriverGetVersion()[1] < _OLDEST_DRIVER:
        return (
            f"the NVIDIA driver supports CUDA {version()}, and Warploom needs 13.0. "
            "Install driver 580 or later."
        )
    return None


def version() -> str:
    """The newest CUDA version that the driver supports."""
    _, number = _bindings().cuDriverGetVersion()
    return f"{number // 1000}.{number % 1000 // 10}"


@functools.cache
def api() -> Any:
    """`cuda.bindings.driver`, initialised."""
    if reason := fault():
        raise Error(
            f"{reason} Without a GPU, wl.simulate, wl.compile and the operators on host arrays "
            "still work; `warploom doctor` says more."
        )
    return _bindings()


def call(function: str, *arguments: object) -> Any:
    """Call the driver function of that name, and return its value or values."""
    status, *values = getattr(api(), function)(*arguments)
    if int(status):
        raise failure(function, int(status))
    return values[0] if len(values) == 1 else tuple(values)


@functools.cache
def entry_point(function: str) -> Any:
    """The bare C function, for the launch path. It returns its status as an integer.

    It has no prototype, which halves the cost of a call, so wrap each pointer with `pointer`.
    """
    api()
    return _library()[function]


def pointer(address: int) -> Any:
    """An address in the form that ctypes passes fastest."""
    return ctypes.c_void_p.from_param(address)


def aligned_memory(size_bytes: int) -> tuple[memoryview, int]:
    """Zeroed host memory, aligned for any of the driver's structures, and its address."""
    memory = memoryview(bytearray(size_bytes + _STRICTEST_ALIGNMENT_BYTES))
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    skipped = -address % _STRICTEST_ALIGNMENT_BYTES
    return memory[skipped : skipped + size_bytes], address + skipped


def failure(what: str, code: int) -> Error:
    """The error to raise for a driver status other than success."""
    try:
        status = api().CUresult(code)
    except ValueError:  # the driver is newer than the bindings
        return Error(f"{what} failed with CUDA error {code}.")
    _, text = api().cuGetErrorString(status)
    reason = text.decode() if text else "no description"
    advice = ""
    if code in _KERNEL_FAULTS:
        advice = (
            " If an earlier kernel faulted, this process cannot use the GPU again; "
            "wl.simulate finds such faults in Warploom kernels."
        )
    return Error(f"{what} failed with {status.name}: {reason}.{advice}")


def device_count() -> int:
    """How many GPUs this process can use: 0 if there is no working driver."""
    try:
        return call("cuDeviceGetCount")
    except Error:
        return 0


@functools.cache
def card(device: int) -> Card:
    """The facts of GPU number `device`. Asking creates no context."""
    handle = _handle(device)

    def attribute(name: str) -> int:
        which = getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return call("cuDeviceGetAttribute", which, handle)

    return Card(
        ordinal=device,
        name=call("cuDeviceGetName", 256, handle).partition(b"\0")[0].decode().strip(),
        capability=(attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")),
        sms=attribute("MULTIPROCESSOR_COUNT"),
        l2_bytes=attribute("L2_CACHE_SIZE"),
        shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        persisting_l2_bytes=attribute("MAX_PERSISTING_L2_CACHE_SIZE"),
        window_bytes=attribute("MAX_ACCESS_POLICY_WINDOW_SIZE"),
    )


def card_uuid(device: int) -> str:
    """What names the card in every process, as hexadecimal digits."""
    return bytes(call("cuDeviceGetUuid", _handle(device)).bytes).hex()


@functools.cache
def context(device: int) -> Any:
    """The card's primary context, retained for the life of the process."""
    return call("cuDevicePrimaryCtxRetain", _handle(device))


def current_device() -> int | None:
    """The card whose context is current in this thread, if one is."""
    status, device = api().cuCtxGetDevice()
    return None if int(status) else int(device)


@contextlib.contextmanager
def on_device(device: int) -> Iterator[None]:
    """Make the card's primary context current in this thread, then put back what was."""
    call("cuCtxPushCurrent", context(device))
    try:
        yield
    finally:
        api().cuCtxPopCurrent()


def in_callers_context(device: int) -> contextlib.AbstractContextManager[None]:
    """Keep the current context if it is on that card, and else use the card's primary one.

    Work on a stream belongs here: each context, green ones too, has a default stream of its own.
    """
    return contextlib.nullcontext() if current_device() == device else on_device(device)


def synchronize_stream(device: int, stream: int) -> None:
    with in_callers_context(device):
        call("cuStreamSynchronize", stream)


def is_capturing(device: int, stream: int) -> bool:
    """Whether work on the stream would join a graph, or spoil the capture of one."""
    with in_callers_context(device):
        status, capture = api().cuStreamIsCapturing(stream)
    if int(status) not in (0, _CAPTURE_IMPLICIT):
        raise failure("cuStreamIsCapturing", int(status))
    return bool(int(status) or int(capture))


@contextlib.contextmanager
def beside_capture() -> Iterator[None]:
    """Let this thread do set-up work, which joins no graph, while a stream is being captured."""
    relaxed = api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    before = call("cuThreadExchangeStreamCaptureMode", relaxed)
    try:
        yield
    finally:
        api().cuThreadExchangeStreamCaptureMode(before)


def _handle(device: int) -> Any:
    count = call("cuDeviceGetCount")
    if not 0 <= device < count:
        raise Error(f"there is no GPU number {device}: this process sees {count}.")
    return call("cuDeviceGet", device)
