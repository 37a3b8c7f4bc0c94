"""DLPack capsules: reading any library's, and making one for memory of our own."""

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np

from warploom.errors import Error
from warploom.ir.dtypes import DTYPES, DType

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
LEGACY_STREAM = 1  # DLPack's number for the default stream

_READ_ONLY, _IS_COPY = 1, 2  # a versioned capsule's flags
_FAMILY_CODES = {"int": 0, "uint": 1, "float": 2, "bool": 6}
_OWN_CODES = {"bf16": 4, "e4m3": 10, "e5m2": 12}
_CODES = {
    dtype: (_OWN_CODES.get(dtype.name, _FAMILY_CODES[dtype.kind]), 8 * dtype.size_bytes)
    for dtype in DTYPES.values()
    if dtype.kind in _FAMILY_CODES
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


# Prototypes of our own: setting argtypes on ctypes.pythonapi would change them for everyone.
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass(frozen=True, slots=True)
class Exported:
    """Memory that another library lends us for as long as `capsule` lives."""

    dtype: DType | str  # a description, for a type that Warploom lacks
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # None means packed
    address: int
    writable: bool
    capsule: object


def device_of(value: Any, name: str) -> int | None:
    """The GPU that holds `value`, or None for the host."""
    device_type, device_id = map(int, value.__dlpack_device__())
    if device_type not in (CPU, CUDA, CUDA_HOST, CUDA_MANAGED):
        raise Error(
            f"`{name}` is on DLPack device type {device_type}, which is neither the host nor an "
            "NVIDIA GPU. Move it to one of those."
        )
    return device_id if device_type in (CUDA, CUDA_MANAGED) else None


def read(value: Any, name: str, device: int | None) -> Exported:
    """Borrow the memory of `value`. On a GPU it is ready for work on the default stream."""
    stream = {} if device is None else {"stream": LEGACY_STREAM}
    try:
        try:
            capsule = value.__dlpack__(max_version=(1, 1), copy=False, **stream)
        except TypeError:  # a producer from before DLPack 1.0
            capsule = value.__dlpack__(**stream)
    except (BufferError, RuntimeError) as error:
        raise Error(f"`{name}` cannot be shared through DLPack: {error}") from None
    tensor, flags = _open(capsule)
    dtype = _DTYPES.get((tensor.code, tensor.bits)) if tensor.lanes == 1 else None
    # The capsule is left unconsumed, so its own destructor gives the memory back.
    return Exported(
        dtype=dtype or f"of {tensor.lanes * tensor.bits} bits with DLPack code {tensor.code}",
        shape=tuple(tensor.shape[: tensor.ndim]),
        strides=tuple(tensor.strides[: tensor.ndim]) if tensor.strides else None,
        address=tensor.data + tensor.byte_offset,
        writable=not flags & (_READ_ONLY | _IS_COPY),
        capsule=capsule,
    )


def export(
    view: np.ndarray, dtype: DType, device: int | None, max_version: tuple[int, int] | None
) -> object:
    """A capsule for the memory that `view` addresses, labelled with `dtype` and `device`.

    NumPy makes the capsule without touching the memory. Its deleter is C code, which is safe on
    any thread and during shutdown, as a ctypes callback is not.
    """
    bits: Any = view.view(f"u{dtype.size_bytes}")
    capsule = bits.__dlpack__(max_version=max_version) if max_version else bits.__dlpack__()
    tensor, _ = _open(capsule)
    tensor.code, tensor.bits = _CODES[dtype]
    tensor.device_type, tensor.device_id = (CPU, 0) if device is None else (CUDA, device)
    return capsule


def _open(capsule: object) -> tuple[_Tensor, int]:
    label = _capsule_name(capsule)
    pointer = _capsule_pointer(capsule, label)
    if label == b"dltensor":
        # It cannot say whether writing is allowed, and libraries of immutable arrays export it.
        return _Tensor.from_address(pointer), _READ_ONLY
    versioned = _VersionedTensor.from_address(pointer)
    if label != b"dltensor_versioned" or versioned.major != 1:
        raise Error("the array gave a DLPack capsule that is already used, or not of version 1.")
    return versioned.tensor, versioned.flags
