"""Where an argument's bytes lie, as the simulator and the runtime both need to know."""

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
    """Refuses a PyTorch tensor whose value is not what its address and strides say."""
    if str(tensor.layout) != "torch.strided" or tensor.is_nested:
        raise Error(f"`{name}` is a sparse or nested tensor. Pass a dense one.")
    if tensor.is_neg():
        raise Error(f"`{name}` is negated lazily, so its memory is not its value. Use .clone().")
    try:
        address = tensor.data_ptr()
    except RuntimeError:
        address = 0
    if not address and tensor.numel():
        raise Error(
            f"`{name}` is {a_type(tensor)} with no memory of its own. Pass a plain "
            "tensor; under torch.compile, use warploom.torch."
        )
    return address
