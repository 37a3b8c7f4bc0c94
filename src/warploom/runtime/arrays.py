"""One description for the arrays of PyTorch, CuPy, NumPy and any library with DLPack.

A library is looked for in `sys.modules` and never imported: whoever holds its arrays has done so.
"""

import contextlib
import functools
import math
import sys
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np

from warploom.errors import Error, a_type
from warploom.ir.dtypes import DTYPES, DType, as_dtype, mbarrier
from warploom.lower.memory import span, torch_address
from warploom.runtime import dlpack, driver

Sizes = tuple[int, ...]

ANY_TYPE = tuple(dtype for dtype in DTYPES.values() if dtype is not mbarrier)

_OVERLAP_EFFORT = 100_000  # deciding exactly is NP-hard; slices need only a few steps
_FRESH_ALIGNMENT_BYTES = 256  # what cudaMalloc gives, so that host arrays get the same kernels


@dataclass(frozen=True, slots=True)
class Kind:
    """An array library. `allocate(shape, strides, dtype, device)` uses its own allocator."""

    name: str
    current_stream: Callable[[int], int]
    allocate: Callable[[Sizes, Sizes, DType, int | None], Any]


@dataclass(frozen=True, slots=True, eq=False)
class Array:
    """Someone's array, not copied. Strides count elements; `device` is None on the host."""

    name: str
    dtype: DType
    shape: Sizes
    strides: Sizes
    address: int
    device: int | None
    writable: bool
    kind: Kind = field(repr=False)
    owner: Any = field(repr=False)
    loan: object = field(default=None, repr=False)  # keeps borrowed memory alive

    def span(self) -> tuple[int, int]:
        return span(self)

    def overlaps(self, other: "Array") -> bool:
        """Whether the two share a byte. Interleaved slices of one array do not."""
        (low, high), (other_low, other_high) = self.span(), other.span()
        if max(low, other_low) >= min(high, other_high) or self.device != other.device:
            return False
        # NumPy reasons about the addresses and reads no memory, so this serves a GPU's too.
        one, two = (_view(a.address, a.dtype, a.shape, a.strides, a, False) for a in (self, other))
        try:
            return np.shares_memory(one, two, max_work=_OVERLAP_EFFORT)  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True

    def overlaps_itself(self) -> bool:
        """Whether two of its elements may have one address, as in an expanded array."""
        if 0 in self.shape:
            return False
        reach = 1
        for step, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if size > 1 and step < reach:
                return True
            reach += (size - 1) * step
        return False

    def is_like(self, other: "Array") -> bool:
        return (self.dtype, self.shape, self.strides) == (other.dtype, other.shape, other.strides)

    def mark_written(self) -> None:
        """Tell autograd, which then refuses a gradient that needs the old contents."""
        if self.kind.name == "torch":
            sys.modules["torch"].autograd.graph.increment_version(self.owner)

    def numpy(self) -> np.ndarray:
        """A NumPy view of a host array's memory."""
        assert self.device is None, "a GPU array has no NumPy view"
        if type(self.owner) is np.ndarray:
            return self.owner
        return _view(self.address, self.dtype, self.shape, self.strides, self, self.writable)


@dataclass(frozen=True, slots=True)
class Place:
    """Where one call runs, and the library whose arrays it returns."""

    device: int | None
    stream: int
    lead: Array
    shared_stream: bool = True  # whether every operand's library follows `stream`

    def empty(
        self, shape: Sequence[int], dtype: DType, strides: Sequence[int] | None = None
    ) -> Any:
        """An uninitialised array, packed unless `strides` (in elements) says otherwise."""
        steps = packed_strides(shape) if strides is None else tuple(strides)
        return self.lead.kind.allocate(tuple(shape), steps, dtype, self.device)

    def from_host(self, values: np.ndarray) -> Any:
        """A new array with these values. On a GPU this waits for the copy."""
        values = np.ascontiguousarray(values)
        result = self.empty(values.shape, as_dtype(values.dtype))
        array = describe(result)
        if self.device is None:
            array.numpy()[...] = values
            return result
        with driver.in_callers_context(self.device):
            source = values.ctypes.data
            driver.call("cuMemcpyHtoDAsync", array.address, source, values.nbytes, self.stream)
        self.synchronize()
        return result

    def synchronize(self) -> None:
        if self.device is not None:
            driver.synchronize_stream(self.device, self.stream)

    def finish(self) -> None:
        """End the call."""
        if not self.shared_stream:
            # A library whose stream we are not on could read, or free, ahead of our kernels.
            self.synchronize()

    def convert(self, result: Any) -> Any:
        """What `empty` gave, as the caller should get it once the call is finished."""
        if not isinstance(result, Memory):
            return result
        owner = self.lead.owner
        if hasattr(owner, "__array_namespace__"):
            return owner.__array_namespace__().from_dlpack(result)
        library = sys.modules.get(type(owner).__module__.partition(".")[0])
        convert = getattr(library, "from_dlpack", None)
        return convert(result) if convert else result


class Memory:
    """An array allocated for a library that we know only through DLPack."""

    def __init__(self, shape: Sizes, strides: Sizes, dtype: DType, device: int | None) -> None:
        self.shape, self.dtype, self.device = shape, dtype, device
        if device is None:
            self._view = _numpy_allocate(shape, strides, dtype, None)
        else:
            block = _DeviceBlock(device, _extent(shape, strides) * dtype.size_bytes)
            self._view = _view(block.address, dtype, shape, strides, block, writable=True)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (dlpack.CPU, 0) if self.device is None else (dlpack.CUDA, self.device)

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a Warploom result is shared where it is. Copy it after from_dlpack.")
        # `Place.finish` has waited for the work, so the consumer's stream needs no ordering.
        return dlpack.export(self._view, self.dtype, self.device, max_version)


def describe(value: Any, name: str = "array", types: Collection[DType] = ANY_TYPE) -> Array:
    """The facts of an array, whose type must be one of `types`. Messages call it `name`."""
    if isinstance(value, Array):
        checked_dtype(value.dtype, name, types)
        return value
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch is not None and isinstance(value, torch.Tensor):
        array = _describe_torch(torch, value, name, types)
    elif isinstance(value, np.ndarray):
        if isinstance(value, np.ma.MaskedArray):
            raise Error(f"`{name}` is a masked array, whose mask would be lost. Use .filled(0).")
        dtype, strides = _typed_strides(value, name, types)
        address, writable = value.ctypes.data, value.flags.writeable
        array = Array(name, dtype, value.shape, strides, address, None, writable, _NUMPY, value)
    elif cupy is not None and isinstance(value, cupy.ndarray):
        dtype, strides = _typed_strides(value, name, types)
        address, device = value.data.ptr, value.device.id
        array = Array(name, dtype, value.shape, strides, address, device, True, _cupy(cupy), value)
    elif hasattr(value, "__dlpack__") and hasattr(value, "__dlpack_device__"):
        array = _describe_dlpack(value, name, types)
    elif (jax := sys.modules.get("jax")) and isinstance(value, jax.core.Tracer):
        raise Error(f"JAX is tracing `{name}`, so it has no memory. Call Warploom outside jax.jit.")
    else:
        raise Error(
            f"`{name}` is {a_type(value)}, not an array. Pass a PyTorch tensor, a CuPy "
            "or NumPy array, or an object with __dlpack__."
        )
    if array.address % array.dtype.size_bytes and 0 not in array.shape:
        raise Error(
            f"`{name}` starts at an address that is no multiple of its {array.dtype.size_bytes}"
            "-byte elements. Pass a copy."
        )
    return array


def locate(arrays: Iterable[Array]) -> Place:
    """The device that the arrays share, and the current stream of the first one's library.

    Work that another operand's library has queued on a different stream is waited for.
    """
    lead, *others = arrays
    for other in others:
        if other.device != lead.device:
            raise Error(
                f"`{lead.name}` is on {_where(lead.device)} and `{other.name}` is on "
                f"{_where(other.device)}. Move them to one device."
            )
    if lead.device is None:
        return Place(None, 0, lead)
    kinds = {array.kind.name: array.kind for array in (lead, *others)}
    stream, *rest = (kind.current_stream(lead.device) for kind in kinds.values())
    elsewhere = set(rest) - {stream}
    if elsewhere and any(driver.is_capturing(lead.device, each) for each in (stream, *elsewhere)):
        raise Error(
            f"a graph is being captured, and the arrays' libraries ({', '.join(kinds)}) are on "
            "different streams. Pass one library's arrays, or give both the capturing stream."
        )
    for other_stream in elsewhere:
        driver.synchronize_stream(lead.device, other_stream)
    return Place(lead.device, stream, lead, not elsewhere and _DLPACK.name not in kinds)


def to_host(array: Array) -> np.ndarray:
    """The array's values, once the work on its library's current stream has ended."""
    if array.device is None:
        return array.numpy()
    (low, high), place = array.span(), locate([array])
    memory = np.empty(high - low, np.uint8)
    with driver.in_callers_context(array.device):
        driver.call("cuMemcpyDtoHAsync", memory.ctypes.data, low, memory.size, place.stream)
    place.synchronize()
    first = memory.ctypes.data + array.address - low
    return _view(first, array.dtype, array.shape, array.strides, memory, writable=True)


def checked_dtype(native: Any, name: str, types: Collection[DType]) -> DType:
    """Our type for any library's, if it is one of `types`."""
    with contextlib.suppress(Error, TypeError):
        if (dtype := _known_dtype(native)) in types:
            return dtype
    spelled = getattr(native, "long_name", getattr(native, "__name__", native))
    raise Error(
        f"`{name}`: the element type {str(spelled).removeprefix('torch.')} is not supported. "
        f"Convert to one of: {', '.join(dtype.long_name for dtype in types)}."
    )


def packed_strides(shape: Sequence[int]) -> Sizes:
    """Row-major strides, in elements."""
    return tuple(math.prod(max(n, 1) for n in shape[axis + 1 :]) for axis in range(len(shape)))


def host_view(address: int, dtype: DType, shape: Sizes, strides: Sizes) -> np.ndarray:
    """A writable view of host memory, which the caller keeps alive."""
    return _view(address, dtype, shape, strides, None, writable=True)


def _where(device: int | None) -> str:
    return "the host" if device is None else f"cuda:{device}"


def _extent(shape: Sizes, strides: Sizes) -> int:
    """How many elements an allocation with these strides must hold."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))


_known_dtype = functools.cache(as_dtype)


def _typed_strides(value: Any, name: str, types: Collection[DType]) -> tuple[DType, Sizes]:
    dtype = checked_dtype(value.dtype, name, types)
    steps = zip(value.shape, value.strides, strict=True)
    if any(size > 1 and step % dtype.size_bytes for size, step in steps):
        raise Error(
            f"`{name}` has strides of {value.strides} bytes, which are not whole elements of "
            f"{dtype.long_name}. Pass a copy."
        )
    return dtype, tuple(step // dtype.size_bytes for step in value.strides)


def _view(
    address: int, dtype: DType, shape: Sizes, strides: Sizes, owner: object, writable: bool
) -> np.ndarray:
    if 0 in shape:  # its address may be null, which NumPy does not take
        return np.empty(shape, dtype.numpy)
    interface = {
        "version": 3,
        "typestr": f"<u{dtype.size_bytes}",
        "shape": shape,
        "strides": tuple(step * dtype.size_bytes for step in strides),
        "data": (address, not writable),
    }
    holder = SimpleNamespace(__array_interface__=interface, owner=owner)
    return np.asarray(holder).view(dtype.numpy)


def _describe_dlpack(value: Any, name: str, types: Collection[DType]) -> Array:
    jax, fx = sys.modules.get("jax"), sys.modules.get("torch.fx")
    if fx is not None and isinstance(value, fx.Proxy):
        raise Error(f"`{name}` is a torch.fx proxy, with no memory. Trace with make_fx instead.")
    device = dlpack.device_of(value, name)
    if device is not None and any(driver.is_capturing(device, s) for s in _current_streams(device)):
        raise Error(
            f"a graph is being captured, and `{name}` is known only through DLPack, so the call "
            "would have to wait for it. Convert it to a PyTorch or CuPy array before the capture."
        )
    lent = dlpack.read(value, name, device)
    strides = packed_strides(lent.shape) if lent.strides is None else lent.strides
    writable = lent.writable and not (jax is not None and isinstance(value, jax.Array))
    facts = checked_dtype(lent.dtype, name, types), lent.shape, strides, lent.address, device
    return Array(name, *facts, writable, _DLPACK, value, lent.capsule)


def _current_streams(device: int) -> set[int]:
    """Those of every library that is using the GPU."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    kinds = [_DLPACK, torch and torch.cuda.is_initialized() and _torch(torch), cupy and _cupy(cupy)]
    return {kind.current_stream(device) for kind in kinds if kind}


def _describe_torch(torch: Any, tensor: Any, name: str, types: Collection[DType]) -> Array:
    if not (tensor.is_cuda or tensor.is_cpu):
        raise Error(f"`{name}` is on {tensor.device}. Move it to an NVIDIA GPU or the CPU.")
    address, dtype = torch_address(tensor, name), checked_dtype(tensor.dtype, name, types)
    device = tensor.get_device() if tensor.is_cuda else None
    shape, strides = tuple(tensor.shape), tensor.stride()
    return Array(name, dtype, shape, strides, address, device, True, _torch(torch), tensor)


@functools.cache
def _torch(torch: Any) -> Kind:
    def allocate(shape: Sizes, strides: Sizes, dtype: DType, device: int | None) -> Any:
        where = "cpu" if device is None else torch.device("cuda", device)
        native = getattr(torch, dtype.long_name)
        return torch.empty_strided(shape, strides, dtype=native, device=where)

    def current_stream(device: int) -> int:
        return torch.cuda.current_stream(device).cuda_stream

    # The private function builds no Stream object, which would cost more than our whole launch.
    quick = getattr(torch._C, "_cuda_getCurrentRawStream", current_stream)
    return Kind("torch", quick, allocate)


@functools.cache
def _cupy(cupy: Any) -> Kind:
    def allocate(shape: Sizes, strides: Sizes, dtype: DType, device: int | None) -> Any:
        steps = tuple(step * dtype.size_bytes for step in strides)
        with cupy.cuda.Device(device), driver.beside_capture():  # the pool may call cudaMalloc
            memory = cupy.cuda.alloc(_extent(shape, strides) * dtype.size_bytes)
            try:
                return cupy.ndarray(shape, dtype.numpy, memory, steps if memory.ptr else None)
            except (TypeError, ValueError):
                raise Error(
                    f"CuPy {cupy.__version__} has no {dtype.long_name}. Ask for another out_dtype."
                ) from None

    def current_stream(device: int) -> int:
        return cupy.cuda.get_current_stream(device).ptr

    return Kind("cupy", current_stream, allocate)


def _numpy_allocate(shape: Sizes, strides: Sizes, dtype: DType, device: int | None) -> np.ndarray:
    size = dtype.size_bytes
    memory = np.empty(_extent(shape, strides) * size + _FRESH_ALIGNMENT_BYTES, np.uint8)
    offset = -memory.ctypes.data % _FRESH_ALIGNMENT_BYTES
    return np.ndarray(shape, dtype.numpy, memory, offset, tuple(step * size for step in strides))


class _DeviceBlock:
    """GPU memory from the driver, freed with the last reference to it."""

    def __init__(self, device: int, size_bytes: int) -> None:
        with driver.on_device(device):
            self.address = int(driver.call("cuMemAlloc", max(size_bytes, 1)))
        weakref.finalize(self, self._free, device, self.address).atexit = False

    @staticmethod
    def _free(device: int, address: int) -> None:
        # The collector may get here in the middle of someone's graph capture.
        with driver.on_device(device), driver.beside_capture():
            driver.call("cuMemFree", address)


_NUMPY = Kind("numpy", lambda device: 0, _numpy_allocate)
_DLPACK = Kind("dlpack", lambda device: 0, Memory)
