"""Element types."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import ml_dtypes
import numpy as np

from warploom.errors import Error


@dataclass(frozen=True, repr=False, eq=False)
class DType:
    """An element type: each is one object. `long_name` is NumPy's and PyTorch's name for it."""

    name: str
    kind: Literal["float", "int", "uint", "bool", "barrier"]
    size_bytes: int
    long_name: str

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[object, ...]:
        return as_dtype, (self.name,)  # so that `is` holds in the tuner's child processes too

    @cached_property
    def is_float(self) -> bool:
        return self.kind == "float"

    @cached_property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def is_fp8(self) -> bool:
        return self.is_float and self.size_bytes == 1

    @cached_property
    def numpy(self) -> np.dtype:
        if self.kind == "barrier":
            return np.dtype(np.uint64)
        return np.dtype(getattr(ml_dtypes, self.long_name, self.long_name))


f32 = DType("f32", "float", 4, "float32")
f16 = DType("f16", "float", 2, "float16")
bf16 = DType("bf16", "float", 2, "bfloat16")
e4m3 = DType("e4m3", "float", 1, "float8_e4m3fn")
e5m2 = DType("e5m2", "float", 1, "float8_e5m2")
i8 = DType("i8", "int", 1, "int8")
i32 = DType("i32", "int", 4, "int32")
i64 = DType("i64", "int", 8, "int64")
u8 = DType("u8", "uint", 1, "uint8")
u16 = DType("u16", "uint", 2, "uint16")
u32 = DType("u32", "uint", 4, "uint32")
u64 = DType("u64", "uint", 8, "uint64")
boolean = DType("boolean", "bool", 1, "bool")
mbarrier = DType("mbarrier", "barrier", 8, "mbarrier")

DTYPES = {
    dtype.name: dtype
    for dtype in (f32, f16, bf16, e4m3, e5m2, i8, i32, i64, u8, u16, u32, u64, boolean, mbarrier)
}
_SPELLINGS = DTYPES | {dtype.long_name: dtype for dtype in DTYPES.values()}


def as_dtype(value: object) -> DType:
    """Our type for one of ours, its name, or a NumPy, ml_dtypes, CuPy or PyTorch type."""
    if isinstance(value, DType):
        return value
    name = value.__name__ if isinstance(value, type) else str(value).removeprefix("torch.")
    if name not in _SPELLINGS:
        known = ", ".join(d.long_name for d in DTYPES.values() if d is not mbarrier)
        raise Error(f"the element type {name} is not supported. Convert to one of: {known}.")
    return _SPELLINGS[name]
