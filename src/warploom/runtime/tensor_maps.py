"""TMA tensor maps: the driver encodes each once, and its 128 bytes are kept by address.

A map is a function of its geometry and an address alone, so one that is kept cannot go stale when
memory is freed and used again.
"""

import collections
import ctypes
import functools
import threading
from collections.abc import Sequence
from typing import Any

from warploom.ir.dtypes import DType
from warploom.lower.launch import MapGeometry
from warploom.runtime import driver

MAP_BYTES = 128
ADDRESS_ALIGNMENT_BYTES = 16
MOST_MAPS = 16384  # in all, about 5 MB; a caching allocator soon repeats its addresses

# Only a reducing store reads the type; FP8 and the rest of the one-byte types move as bytes.
_TYPE_NAMES = {"f32": "FLOAT32", "f16": "FLOAT16", "bf16": "BFLOAT16"}

# Drivers up to CUDA 13.1 set bit 85 for arrays too small to have it. Hopper ignores the bit, and
# later chips fault.
_LAST_FAULTY_DRIVER = 13010
_SMALL_ARRAY_BYTES = 128 << 10
_FAULTY_BIT = 85

_kept: collections.deque[tuple[dict[int, bytes], int]] = collections.deque()


class TensorMaps:
    """The maps of one geometry on one card. `known` holds them by address."""

    def __init__(self, device: int, dtype: DType, geometry: MapGeometry) -> None:
        self.known: dict[int, bytes] = {}
        self._device, self._context = device, int(driver.context(device))
        self._name = f"cuTensorMapEncode{'Im2col' if geometry.corners else 'Tiled'}"
        self._encode = driver.entry_point(self._name)
        self._get_context = driver.entry_point("cuCtxGetCurrent")
        # A fresh result can be at a new address on every call, so a miss is prepared for as well.
        self._lock = threading.Lock()
        self._map, map_address = driver.aligned_memory(MAP_BYTES)
        self._address, self._current = ctypes.c_void_p(), ctypes.c_void_p()
        self._arguments = _arguments(map_address, dtype, self._address, geometry)

        steps = zip(geometry.extents, (dtype.size_bytes, *geometry.strides_bytes), strict=True)
        span_bytes = dtype.size_bytes + sum((extent - 1) * stride for extent, stride in steps)
        faulty_driver = driver.call("cuDriverGetVersion") <= _LAST_FAULTY_DRIVER
        self._needs_mending = faulty_driver and span_bytes < _SMALL_ARRAY_BYTES

    def encode(self, address: int) -> bytes:
        """Make and remember the map of the array at `address`."""
        with self._lock:
            self._address.value = address
            self._get_context(ctypes.byref(self._current))
            if self._current.value == self._context:
                status = self._encode(*self._arguments)
            else:
                with driver.on_device(self._device):
                    status = self._encode(*self._arguments)
            if status:
                raise driver.failure(self._name, status)
            if self._needs_mending:
                self._map[_FAULTY_BIT // 8] &= ~(1 << _FAULTY_BIT % 8)
            encoded = self._map.tobytes()
        self.known[address] = encoded
        _kept.append((self.known, address))
        while len(_kept) > MOST_MAPS:  # the oldest goes: an order of use would slow every hit
            known, oldest = _kept.popleft()
            known.pop(oldest, None)
        return encoded


@functools.lru_cache(maxsize=256)
def maps_for(device: int, dtype: DType, geometry: MapGeometry) -> TensorMaps:
    """Launches share these, so a weight's maps are encoded once for every token count."""
    return TensorMaps(device, dtype, geometry)


def _arguments(
    map_address: int, dtype: DType, address: ctypes.c_void_p, geometry: MapGeometry
) -> tuple[Any, ...]:
    """Those of cuTensorMapEncodeTiled or cuTensorMapEncodeIm2col."""
    cu = driver.api()
    whole = f"{'INT' if dtype.kind == 'int' else 'UINT'}{8 * dtype.size_bytes}"
    type_name = _TYPE_NAMES.get(dtype.name, whole)
    swizzle = f"{geometry.swizzle_bytes}B" if geometry.swizzle_bytes >= 32 else "NONE"
    if geometry.corners:
        box = [*(_array(ctypes.c_int32, corner) for corner in geometry.corners), *geometry.box]
    else:
        box = [_array(ctypes.c_uint32, geometry.box)]
    return (
        driver.pointer(map_address),
        int(getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{type_name}")),
        len(geometry.extents),
        address,
        _array(ctypes.c_uint64, geometry.extents),
        _array(ctypes.c_uint64, geometry.strides_bytes or (0,)),
        *box,
        _array(ctypes.c_uint32, geometry.steps),
        int(cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
        int(getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}")),
        # Fetching 256 bytes on a miss was never faster, and is up to 10% slower on ragged rows.
        int(cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
        int(cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
    )


def _array(element: Any, values: Sequence[int]) -> Any:
    return ctypes.byref((element * len(values))(*values))
