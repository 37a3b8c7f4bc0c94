"""What a call on PyTorch's tensors needs: the warm path, and the way to its custom operator."""

import importlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.autograd import forward_ad

from warploom.calls.programs import Program
from warploom.errors import Error
from warploom.ir.dtypes import u8
from warploom.library import Strided
from warploom.library.request import Request, Signature
from warploom.lower.memory import has_tangent, is_tracing
from warploom.runtime import Array


def needs_torch_op(signature: Signature, arrays: Sequence[Any]) -> bool:
    """Whether autograd or a tracer must see the call. If it cannot, the call is refused."""
    tensors = [x for x in arrays if isinstance(x, torch.Tensor)]
    if any(has_tangent(torch, x) for x in tensors):
        raise Error(f"{signature.name} has no forward-mode derivative. Use PyTorch's here.")
    if is_tracing(torch):
        cause = "PyTorch is tracing"
    elif torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        cause = "a gradient is wanted, outside torch.no_grad()"
    else:
        return False
    if reason := obstacle(signature, arrays):
        raise Error(f"{cause}, {reason}.")
    return True


def obstacle(signature: Signature, arrays: Sequence[Any]) -> str | None:
    """Why the call cannot become one of a custom operator, if it cannot."""
    if signature.torch is None:
        return f"and {signature.name} is no PyTorch operator"
    for name, x in zip(signature.arrays, arrays, strict=True):
        if x is not None and name in signature.outputs:
            return f"and a call with `{signature.keyword(name)}` has no gradient and no trace"
        if x is not None and not isinstance(x, torch.Tensor):
            return f"so `{signature.keyword(name)}` must be a PyTorch tensor too"
    return None


def call_torch_op(
    signature: Signature, arrays: Sequence[Any], numbers: list[Any], options: tuple[Any, ...]
) -> Any:
    """torch.compile traces this function."""
    assert signature.torch is not None
    names = [*map(signature.keyword, signature.inputs), *signature.numbers, *signature.options]
    given = dict(zip(names, [*arrays[: len(signature.inputs)], *numbers, *options], strict=True))
    module, name = signature.torch.split(":")
    _load(module)
    function = getattr(sys.modules[module], name)
    if not torch._C._is_any_autocast_enabled():
        return function(**given)
    # The result's type must not depend on whether there is a gradient.
    with torch.autocast("cuda", enabled=False), torch.autocast("cpu", enabled=False):
        return function(**given)


def _load(module: str) -> None:
    importlib.import_module(module)


# What torch.compiler.assume_constant_result does, without its second of imports.
_load._dynamo_marked_constant = True  # type: ignore[attr-defined]


def with_stored_zeros(signature: Signature, arrays: Sequence[Any]) -> Sequence[Any]:
    """The arrays, with a real tensor for each input that is zeros with no memory."""
    zeros = [isinstance(x, torch.Tensor) and x._is_zerotensor() for x in arrays]
    zeros[len(signature.inputs) :] = [False] * len(signature.outputs)
    if not any(zeros):
        return arrays
    return [x.clone() if is_zero else x for x, is_zero in zip(arrays, zeros, strict=True)]


def warm_call(
    signature: Signature, given: Mapping[str, Array], request: Request, program: Program
) -> Callable[[list[Any], Sequence[Any]], Any]:
    """`call(values, arrays)` for tensors like these. Its None asks for the general path."""
    lead, run, first = next(iter(given.values())), program.run, len(signature.numbers)
    device = lead.device
    current_stream: Any = (lambda device: 0) if device is None else lead.kind.current_stream
    tracked = any(array.owner.requires_grad for array in given.values())
    grad_enabled, mark_written = torch.is_grad_enabled, torch.autograd.graph.increment_version
    jit_tracing, function_modes = torch._C._is_tracing, torch._C._is_torch_function_mode_enabled
    outputs = [
        (signature.arrays.index(name), None if name in given else _allocator(like, device))
        for name, like in request.results.items()
    ]
    scratch_like = Strided.packed("scratch", u8, program.scratch_bytes)
    new_scratch = _allocator(scratch_like, device) if program.scratch_bytes else None
    hazards, is_single = tuple(_hazards(signature, given)), len(outputs) == 1

    def call(values: list[Any], arrays: Sequence[Any]) -> Any:
        if (tracked and grad_enabled()) or jit_tracing() or forward_ad._current_level >= 0:
            return None
        if function_modes() and is_tracing(torch):
            return None
        for output, other, least, most, harmless in hazards:
            distance = values[other] - values[output]
            if least < distance < most and distance != harmless:
                return None
        results = []
        for index, allocate in outputs:
            if allocate is None:
                mark_written(result := arrays[index])
            else:
                result = allocate()
                values[first + index] = result.data_ptr()
            results.append(result)
        if new_scratch is not None:
            scratch = new_scratch()
            values.append(scratch.data_ptr())
        run(current_stream(device), values)
        return result if is_single else tuple(results)

    return call


def _hazards(
    signature: Signature, given: Mapping[str, Array]
) -> Iterator[tuple[int, int, int, int, int | None]]:
    """For a given output and another array, the open range of distances at which they may meet."""
    slot = {name: index for index, name in enumerate(signature.arrays, len(signature.numbers))}
    for output in given.keys() & signature.outputs.keys():
        out = given[output]
        out_low, out_high = (end - out.address for end in out.span())
        for name, array in given.items():
            if name != output:
                low, high = (end - array.address for end in array.span())
                in_place = signature.in_place.get(output) == name and out.is_like(array)
                harmless = 0 if in_place else None
                yield slot[output], slot[name], out_low - high, out_high - low, harmless


def _allocator(like: Strided, device: int | None) -> Callable[[], Any]:
    dtype = getattr(torch, like.dtype.long_name)
    # Inductor's own allocation skips the dispatcher, and so costs a third as much. It knows only
    # the current device.
    direct = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
    if direct and device is not None and torch.cuda.device_count() == 1:
        return partial(direct, like.shape, like.strides, dtype)
    where = torch.device("cpu") if device is None else torch.device("cuda", device)
    return partial(torch.empty_strided, like.shape, like.strides, dtype=dtype, device=where)
