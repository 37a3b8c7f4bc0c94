"""Launching an operator straight from the code that Inductor generates.

That code fixes the types, strides and options of each call, and its guards hold them. So a call
site checks and prepares its call once. After that it reads the addresses, allocates the results
and launches, with no dispatcher in between.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from warploom import dispatch
from warploom.calls import performing
from warploom.calls.performing import LOW_ADDRESS
from warploom.calls.torch_ops import DEFINED, TorchOp

_MOST_LAUNCHES = 512  # that one site keeps, for different sizes
_ALIGNMENT_MASK = 15  # a kernel is chosen for its operands' addresses modulo 16

Launch = Callable[..., Any]

_sites: "weakref.WeakSet[LaunchSite]" = weakref.WeakSet()


class LaunchSite:
    """One call of `torch.ops.warploom.<name>`. `call` takes every argument, by position.

    `varying` lists the positions of those whose sizes, strides or values are symbolic.
    """

    call: Launch

    def __init__(self, name: str, varying: Sequence[int] = ()) -> None:
        self._name, self._varying = name, varying
        self.reset()
        _sites.add(self)

    def reset(self) -> None:
        self._launches: dict[Hashable, Launch] = {}
        self.call = self._call_by_sizes if self._varying else self._first_call

    def _first_call(self, *arguments: Any) -> Any:
        result, self.call = self._prepare(arguments)
        return result

    def _call_by_sizes(self, *arguments: Any) -> Any:
        key = tuple([_facts(arguments[position]) for position in self._varying])
        if launch := self._launches.get(key):
            return launch(*arguments)
        if len(self._launches) >= _MOST_LAUNCHES:
            self._launches.clear()
        result, self._launches[key] = self._prepare(arguments)
        return result

    def _prepare(self, arguments: Sequence[Any]) -> tuple[Any, Launch]:
        """Makes the call in the ordinary way, and a launch that repeats it for other addresses."""
        op = DEFINED[getattr(torch.ops.warploom, self._name).default]
        # Two arguments that are one tensor now may differ later, so each gets its own identity.
        arguments = tree_map_only(Tensor, Tensor.detach, arguments)
        with performing.observed() as calls:
            result = op.run(*arguments)
        return result, _repeat(op, arguments, result, *calls[0]) if len(calls) == 1 else op.run


def _facts(argument: Any) -> Hashable:
    if type(argument) is list:
        return tuple(map(_facts, argument))
    return (argument.shape, argument.stride()) if isinstance(argument, Tensor) else argument


def _repeat(
    op: TorchOp,
    arguments: Sequence[Any],
    result: Any,
    program: Any,
    numbers: Sequence[Any],
    arrays: Sequence[Tensor | None],
) -> Launch:
    """A function that runs `program` on other tensors like `arguments`."""
    slots = {id(x): slot for slot, x in enumerate(arrays, len(numbers)) if x is not None}
    results = [result] if isinstance(result, Tensor) else list(result or ())
    inputs = [
        (slots[id(x)], position, index, x.data_ptr() & _ALIGNMENT_MASK)
        for position, argument in enumerate(arguments)
        for index, x in (enumerate(argument) if type(argument) is list else [(None, argument)])
        if id(x) in slots
    ]
    outputs = [(slots[id(x)], _allocator(x)) for x in results if id(x) in slots]
    given = sum(x is not None for x in arrays)
    if len(outputs) != len(results) or len(inputs) + len(outputs) != given:
        return op.run  # the kernel passed on or returned a view of its own making

    lead = next(x for x in arrays if x is not None)
    device, run, watchers = lead.device.index, program.run, performing.watchers
    current_stream = torch._C._cuda_getCurrentRawStream if lead.is_cuda else lambda device: 0
    blank, is_single = [*numbers, *[0] * len(arrays)], isinstance(result, Tensor)
    new_scratch = None
    if program.scratch_bytes:
        new_scratch = partial(_empty_on(lead), (program.scratch_bytes,), (1,), torch.uint8)

    def launch(*arguments: Any) -> Any:
        values = blank.copy()
        for slot, position, index, low_bits in inputs:
            x = arguments[position] if index is None else arguments[position][index]
            values[slot] = address = x.data_ptr()
            if address & _ALIGNMENT_MASK != low_bits or watchers:
                return op.run(*arguments)
            if address <= LOW_ADDRESS and not x.untyped_storage().data_ptr():  # it has been freed
                return op.run(*arguments)
        made = []
        for slot, allocate in outputs:
            made.append(x := allocate())
            values[slot] = x.data_ptr()
        if new_scratch:
            scratch = new_scratch()
            values.append(scratch.data_ptr())
        run(current_stream(device), values)
        return made[0] if is_single else made

    return launch


def _allocator(like: Tensor) -> Callable[[], Tensor]:
    return partial(_empty_on(like), tuple(like.shape), like.stride(), like.dtype)


def _empty_on(like: Tensor) -> Callable[..., Tensor]:
    """Inductor's own allocation, on the device that its code has made current."""
    return getattr(torch._C._dynamo.guards, f"_empty_strided_{like.device.type}")


def _reset_all() -> None:
    for site in list(_sites):
        site.reset()


dispatch.on_reload(_reset_all)
