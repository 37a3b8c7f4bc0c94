"""Where an argument's bytes lie, as the simulator and the runtime both need to know."""

import sys
from typing import Any

from warploom.errors import Error, a_type


def span(array: Any) -> tuple[int, int]:
    """The address of an array's lowest byte, and the one after its highest."""
    if 0 in array.shape:
        return array.address, array.address
    reaches = [(size - 1) * step for size, step in zip(array.shape, array.strides, strict=True)]
    low, high = sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + 1
    size = array.dtype.size_bytes
    return array.address + low * size, array.address + high * size


def torch_address(tensor: Any, name: str) -> int:
    """Refuses a PyTorch tensor whose value is more, or other, than its address and strides say."""
    torch = sys.modules["torch"]
    if is_tracing(torch):
        raise Error(
            f"PyTorch is tracing, and would not see a kernel read or write `{name}`. Call the "
            "kernel from a custom operator."
        )
    if str(tensor.layout) != "torch.strided" or tensor.is_nested:
        raise Error(f"`{name}` is a sparse or nested tensor. Pass a dense one.")
    if tensor.is_neg():
        raise Error(f"`{name}` is negated lazily, so its memory is not its value. Use .clone().")
    if has_tangent(torch, tensor):
        raise Error(f"`{name}` has a forward-mode tangent, which would be lost. Use .detach().")
    try:
        storage = tensor.untyped_storage()
        address, held_bytes = tensor.data_ptr(), storage.nbytes() if storage.data_ptr() else 0
    except RuntimeError:
        address = held_bytes = 0
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    if tensor.numel() and held_bytes <= (tensor.storage_offset() + last) * tensor.element_size():
        raise Error(
            f"`{name}` is {a_type(tensor)} with no memory of its own, or whose memory was freed. "
            "Pass a plain tensor, or use the operators of warploom.torch."
        )
    return address


def is_tracing(torch: Any) -> bool:
    """Whether torch.jit.trace, make_fx, torch.export or fake tensors follow this thread's calls."""
    core = torch._C
    if core._is_tracing():
        return True
    if (
        core._is_torch_function_mode_enabled()
        and torch._ops._len_torch_dispatch_stack_pre_dispatch()
    ):
        return True
    modes = range(core._len_torch_dispatch_stack())
    return any(core._get_dispatch_stack_at(index).is_infra_mode() for index in modes)


def has_tangent(torch: Any, tensor: Any) -> bool:
    """Whether the tensor is a dual one, of forward-mode differentiation."""
    forward_ad = torch.autograd.forward_ad
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None
