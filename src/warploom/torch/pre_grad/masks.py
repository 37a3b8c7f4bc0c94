"""Reading the structure of an attention mask from the code that builds it.

A compiled model cannot look into its mask to find that it is only causal, so it passes the whole
of it. But that mask is a conjunction, and a term such as `key_index <= query_index` can be told to
the kernel as a number. It then skips the tiles that the term hides, and reads no mask for them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import is_concrete_int, statically_known_true
from torch.utils._python_dispatch import _disable_current_modes

from warploom.torch.patterns import Call, ancestors, fake_of, name_of, same_shape

_MIRRORED = {"le": "ge", "lt": "gt", "ge": "le", "gt": "lt"}
# What may be run while compiling: these have no effects, and the same results each time.
_PURE = {
    "arange", "ones", "new_ones", "add", "sub", "diff", "cumsum", "eq", "ne", "and", "or", "to",
    "getitem", "unsqueeze", "expand", "reshape", "tril", "contiguous", *_MIRRORED,
}  # fmt: skip
_MOST_EVALUATED = 1 << 28  # elements


@dataclass
class Mask:
    """A query sees the keys within the window about its own place, where all of `rest` allow."""

    left: int | None = None
    right: int | None = None
    rest: list[Call] = field(default_factory=list)


@dataclass(frozen=True)
class _Index:
    """`first`, `first + 1` and so on, `length` in all, along `axis`, which counts from the end."""

    axis: int
    length: Any
    first: Any


def read_mask(mask: Call, queries: Any, keys: Any) -> Mask:
    if mask.fake.dtype != torch.bool:
        return Mask(rest=[mask])
    found = Mask()
    for term in _terms(mask):
        if side := _window_side(term, queries, keys):
            name, count = side
            so_far = getattr(found, name)
            setattr(found, name, count if so_far is None else min(count, so_far))
        elif not _is_always_true(term):
            found.rest.append(term)
    return found


def makers(mask: Call) -> list[Call]:
    """The calls that `read_mask` may have relied on."""
    return [Call(node) for node in _ancestors(mask.node)]


def _ancestors(last: Node) -> list[Node]:
    """In order, and as far back as the first calls that we do not read."""
    return sorted(ancestors([last], lambda node: name_of(node) in _PURE))


def _terms(mask: Call) -> Iterator[Call]:
    match mask.past("expand", "contiguous"):
        case Call("and", [Call() as first, Call() as second]) if _are_masks(first, second):
            yield from _terms(first)
            yield from _terms(second)
        case term:
            yield term


def _are_masks(*calls: Call) -> bool:
    return all(isinstance(each.fake, Tensor) and each.fake.dtype == torch.bool for each in calls)


def _window_side(term: Call, queries: Any, keys: Any) -> tuple[str, int] | None:
    """The side of a window that the term amounts to, and how many keys it allows there."""
    match term:
        case Call(name, [Call() as first, Call() as second]) if name in _MIRRORED:
            key, query = _index(first), _index(second)
            if not _runs_along(key, -1, keys) or not _runs_along(query, -2, queries):
                name, key, query = _MIRRORED[name], query, key
            if not (
                key and query and _runs_along(key, -1, keys) and _runs_along(query, -2, queries)
            ):
                return None
            ahead = query.first - key.first
        case Call("tril", [Call("ones"), *_]) if same_shape(term.fake.shape[-2:], (queries, keys)):
            name, ahead = "le", fake_of(term.argument(1, "diagonal", 0))
        case _:
            return None
    # The term compares key j with i + ahead, and query i's own place is i + keys - queries.
    beyond = ahead - (keys - queries) + {"lt": -1, "gt": 1}.get(name, 0)
    side, count = ("right", beyond) if name in ("le", "lt") else ("left", -beyond)
    return (side, int(count)) if is_concrete_int(count) and int(count) >= 0 else None


def _runs_along(index: _Index | None, axis: int, length: Any) -> bool:
    if index is None or not statically_known_true(index.length == length):
        return False
    return index.axis == axis or statically_known_true(length == 1)


def _index(call: Call) -> _Index | None:
    """The call as consecutive whole numbers along one axis, if that is what it is."""
    if not isinstance(fake := call.fake, Tensor) or fake.dtype not in (torch.int32, torch.int64):
        return None
    match call:
        case Call("arange", [_]) if not {"end", "step"} & call.node.kwargs.keys():
            return _Index(-1, fake.shape[0], 0)
        case Call("arange", [start, _]) if "step" not in call.node.kwargs and _is_whole(start):
            return _Index(-1, fake.shape[0], fake_of(start))
        case Call("add" | "sub", [Call() as x, number]) if (
            _is_whole(number) and not call.node.kwargs
        ):
            shift = fake_of(number) if call.name == "add" else -fake_of(number)
            index = _index(x)
            return index and _Index(index.axis, index.length, index.first + shift)
        case Call("unsqueeze" | "reshape", [x, *_]):
            return _moved(_index(x), fake.shape)
    return None


def _moved(index: _Index | None, shape: Any) -> _Index | None:
    """The index, reshaped by adding or dropping axes of length 1."""
    long = [axis for axis in range(-len(shape), 0) if not statically_known_true(shape[axis] == 1)]
    if index is None or len(long) > 1:
        return None
    return _Index(long[0] if long else -1, index.length, index.first)


def _is_whole(argument: Any) -> bool:
    return type(fake_of(argument)) in (int, torch.SymInt)


def _is_always_true(term: Call) -> bool:
    """Runs the term now, if it depends on no input. Positions that are `arange` give such terms."""
    nodes = _ancestors(term.node)
    for node in nodes:
        fake = fake_of(node)
        is_fixed = isinstance(fake, Tensor) and all(type(size) is int for size in fake.shape)
        if name_of(node) not in _PURE or not is_fixed or fake.numel() > _MOST_EVALUATED:
            return False
    values: dict[Node, Any] = {}
    with _disable_current_modes():
        for node in nodes:
            args, kwargs = torch.fx.node.map_aggregate(
                map_arg((node.args, node.kwargs), values.__getitem__), _on_a_real_device
            )
            is_method = node.op == "call_method"
            function = getattr(Tensor, node.target) if is_method else node.target
            values[node] = function(*args, **kwargs)
        return bool(values[term.node].all())


def _on_a_real_device(argument: Any) -> Any:
    is_meta = isinstance(argument, torch.device) and argument.type == "meta"
    return torch.device("cpu") if is_meta else argument
