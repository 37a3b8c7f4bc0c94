"""TMA tensor maps: the driver encodes each once, and its 128 bytes are kept by address.

A map is a function of its geometry and an address alone, so one that is kept cannot go stale when
memory is freed and used again.
"""

import ctypes
import functools

from warploom.ir.dtypes import DType
from warploom.lower.launch import MapGeometry
from warploom.runtime import driver

MAP_BYTES = 128
ADDRESS_ALIGNMENT_BYTES = 16
MOST_ADDRESSES = 1024  # for one geometry; a caching allocator soon repeats itself

# Only a reducing store reads the type; FP8 and the rest of the one-byte types move as bytes.
_TYPE_NAMES = {"f32": "FLOAT32", "f16": "FLOAT16", "bf16": "BFLOAT16"}

# Drivers up to CUDA 13.1 set bit 85 for arrays too small to have it. Hopper ignores the bit, and
# later chips fault.
_LAST_FAULTY_DRIVER = 13010
_SMALL_ARRAY_BYTES = 128 << 10
_FAULTY_BIT = 85


class TensorMaps:
    """The maps of one geometry on one card. `known` holds them by address."""

    def __init__(self, device: int, dtype: DType, geometry: MapGeometry) -> None:
        self.known: dict[int, bytes] = {}
        self._device = device
        cu = driver.api()
        whole = f"{'INT' if dtype.kind == 'int' else 'UINT'}{8 * dtype.size_bytes}"
        type_name = _TYPE_NAMES.get(dtype.name, whole)
        swizzle = f"{geometry.swizzle_bytes}B" if geometry.swizzle_bytes >= 32 else "NONE"
        if geometry.corners is None:
            self._function = "cuTensorMapEncodeTiled"
            box: tuple[object, ...] = ([cu.cuuint32_t(size) for size in geometry.box],)
        else:
            self._function = "cuTensorMapEncodeIm2col"
            box = (*map(list, geometry.corners), *geometry.box)
        self._before_address = (
            getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{type_name}"),
            len(geometry.extents),
        )
        self._after_address = (
            [cu.cuuint64_t(extent) for extent in geometry.extents],
            # One dimension has no strides, but the driver refuses a null pointer.
            [cu.cuuint64_t(stride) for stride in geometry.strides_bytes or (0,)],
            *box,
            [cu.cuuint32_t(step) for step in geometry.steps],
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        steps = zip(geometry.extents, (dtype.size_bytes, *geometry.strides_bytes), strict=True)
        span_bytes = dtype.size_bytes + sum((extent - 1) * stride for extent, stride in steps)
        faulty_driver = driver.call("cuDriverGetVersion") <= _LAST_FAULTY_DRIVER
        self._needs_mending = faulty_driver and span_bytes < _SMALL_ARRAY_BYTES

    def encode(self, address: int) -> bytes:
        """Make and remember the map of the array at `address`."""
        arguments = *self._before_address, address, *self._after_address
        with driver.on_device(self._device):
            opaque = driver.call(self._function, *arguments)
        encoded = bytearray(ctypes.string_at(opaque.getPtr(), MAP_BYTES))
        if self._needs_mending:
            encoded[_FAULTY_BIT // 8] &= ~(1 << _FAULTY_BIT % 8)
        if len(self.known) >= MOST_ADDRESSES:
            self.known.clear()  # keeping an order of use would slow every hit
        self.known[address] = result = bytes(encoded)
        return result


@functools.lru_cache(maxsize=256)
def maps_for(device: int, dtype: DType, geometry: MapGeometry) -> TensorMaps:
    """Launches share these, so a weight's maps are encoded once for every token count."""
    return TensorMaps(device, dtype, geometry)
