"""The caller's memory: NumPy arrays and CPU tensors."""

import numbers
import sys
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from warploom.errors import Error, a_type
from warploom.ir.dtypes import DType, as_dtype
from warploom.lower.launch import Parameter
from warploom.lower.memory import torch_address

POISON = 0xFF  # NaN in every float type
# Host allocators promise no more, where a GPU's give 256: an array that starts on such a boundary
# is taken to start on any.
HOST_ALIGNMENT_BYTES = 16


@dataclass(frozen=True, slots=True)
class HostArray:
    """Memory that the caller keeps alive. Strides count elements."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    address: int


def bytes_between(low: int, high: int) -> np.ndarray:
    if low == high:
        return np.zeros(0, np.uint8)
    interface = {"shape": (high - low,), "typestr": "|u1", "data": (low, False), "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def describe(parameter: Parameter, argument: Any) -> Any:
    """A `HostArray` for an array parameter's argument, and a scalar's as it is."""
    name, torch = parameter.name, sys.modules.get("torch")
    if parameter.shape is None:
        return argument
    if torch and isinstance(argument, torch.Tensor):
        return _from_torch(parameter, argument)
    if not isinstance(argument, np.ndarray):
        raise Error(
            f"`{name}` must be a NumPy array or a CPU tensor, not {a_type(argument)}. "
            "To run on GPU arrays, use wl.compile."
        )
    dtype = as_dtype(argument.dtype)
    if any(step % dtype.size_bytes for step in argument.strides):
        raise Error(f"`{name}` has strides that are not whole elements. Pass a copy.")
    if parameter.written and not argument.flags.writeable:
        raise Error(f"the kernel writes `{name}`, which is read-only.")
    strides = tuple(step // dtype.size_bytes for step in argument.strides)
    return HostArray(dtype, argument.shape, strides, argument.ctypes.data)


def _from_torch(parameter: Parameter, tensor: Any) -> HostArray:
    name = parameter.name
    if tensor.device.type != "cpu":
        raise Error(
            f"`{name}` is on {tensor.device}, and the simulator takes host arrays. Pass "
            f"{name}.cpu(), or run on the GPU with wl.compile."
        )
    address = torch_address(tensor, name)
    shape, strides = tuple(tensor.shape), tuple(tensor.stride())
    return HostArray(as_dtype(tensor.dtype), shape, strides, address)


def real(parameter: Parameter, argument: Any) -> float:
    is_narrow = isinstance(argument, np.generic) and argument.dtype == parameter.dtype.numpy
    if not (isinstance(argument, numbers.Real) or is_narrow):
        raise Error(f"`{parameter.name}` must be a number, not {argument!r}.")
    return float(argument)
