"""Asking an operator whether it takes a call, from tensors that need have no memory."""

from typing import Any

import torch
from torch import Tensor

from warploom import ops
from warploom.calls.epilogues import Formula
from warploom.calls.programs import MOST_SIMULATED_BYTES, MOST_SIMULATED_PRODUCTS
from warploom.errors import Error
from warploom.ir.dtypes import as_dtype
from warploom.library.request import Request
from warploom.runtime import Array


def request_of(name: str, keywords: dict[str, Any]) -> Request | None:
    """What `wl.<name>(**keywords)` would compute. It raises what the real call would.

    A symbolic size stands for the value that it was traced with, and gets no guard. The answer is
    None if a size depends on data.
    """
    tensors = {key: value for key, value in keywords.items() if isinstance(value, Tensor)}
    if not all(map(is_dense, tensors.values())):
        raise Error("sparse, nested and quantized tensors are not supported.")
    (first, lead), *others = tensors.items()
    for key, other in others:
        if other.device != lead.device:
            raise Error(
                f"`{first}` is on {lead.device} and `{key}` is on {other.device}. Move them to "
                "one device."
            )
    arrays = {key: _describe(key, tensor) for key, tensor in tensors.items()}
    if None in arrays.values():
        return None
    if isinstance(keywords.get("epilogue"), str):
        keywords = keywords | {"epilogue": Formula(keywords["epilogue"])}
    return ops.request_of(getattr(ops, name), **keywords | arrays)


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


def fits_simulator(multiply_adds: Any, elements: Any, dtype: torch.dtype) -> Any:
    """`elements` counts those of the factors and of the result. Either count may be symbolic."""
    size_bytes = 2 * elements * dtype.itemsize  # with room for a residual or a wider result
    return (multiply_adds <= MOST_SIMULATED_PRODUCTS) & (size_bytes <= MOST_SIMULATED_BYTES)


def _describe(name: str, tensor: Tensor) -> Array | None:
    """The tensor as it would lie on a GPU, whose allocations are aligned."""
    dtype = as_dtype(tensor.dtype)
    shape, strides = tuple(map(_hint, tensor.shape)), tuple(map(_hint, tensor.stride()))
    if None in shape or None in strides:
        return None
    address = (_hint(tensor.storage_offset()) or 0) * dtype.size_bytes
    return Array(name, dtype, shape, strides, address, None, False, None, None)  # type: ignore[arg-type]


def _hint(size: Any) -> Any:
    return size.node.hint if isinstance(size, torch.SymInt) else size
