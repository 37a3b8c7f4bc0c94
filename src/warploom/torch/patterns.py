"""Reading an FX graph with `match` statements, whether Dynamo made it or it holds ATen's operators.

match Call(node):
    case Call("mul", [Call("silu", [gate]), value]): ...
"""

import functools
import re
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

_SYNONYMS = {
    "bitwise_and": "and", "logical_and": "and", "view": "reshape", "unsafe_view": "reshape",
    "convert_element_type": "to", "to_copy": "to", "type_as": "to", "float": "to", "int": "to",
    "long": "to", "bool": "to", "half": "to", "bfloat16": "to",
}  # fmt: skip
_PYTORCHS = re.compile(r"torch\._ops\.(aten|prims)|torch(?!\._ops\.)(\..*)?|_operator|builtins")
_FIRST_KEYWORDS = ("input", "self", "tensor")
_MODE_SWITCHES = ("set_grad_enabled", "enter_inference_mode", "exit_inference_mode")


class Call:
    """A node as a name and positional arguments, among which each node is a `Call` too.

    The name is the same for a function, a method and an operator: `a & b`, `a.__and__(b)` and
    `torch.bitwise_and(a, b)` are all "and". A conversion that changes nothing is looked through.
    """

    __match_args__ = ("name", "args")

    def __init__(self, node: Node) -> None:
        while _changes_nothing(node):
            node = node.args[0]
        self.node, self.name = node, name_of(node)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Call) and other.node is self.node

    def __hash__(self) -> int:
        return hash(self.node)

    @functools.cached_property
    def args(self) -> list[Any]:
        """The first is here even if it was passed by keyword."""
        first = [value for name, value in self.node.kwargs.items() if name in _FIRST_KEYWORDS]
        return [_wrapped(each) for each in self.node.args or first]

    @property
    def fake(self) -> Any:
        return fake_of(self.node)

    def argument(self, position: int, keyword: str, default: Any = None) -> Any:
        if position < len(self.args):
            return self.args[position]
        return _wrapped(self.node.kwargs.get(keyword, default))

    def past(self, *names: str) -> "Call":
        """The first argument, again and again, for as long as the call has one of these names."""
        call = self
        while call.name in names:
            call = call.args[0]
        return call


def name_of(node: Node) -> str:
    """In-place forms keep their last underscore. What is no call has its kind for a name.

    A call that only shares its name with the usual one, such as our own `linear`, gets another.
    """
    if node.op not in ("call_function", "call_method"):
        return node.op
    target = node.target
    name = getattr(target, "_opname", None) or getattr(target, "__name__", str(target))
    name = name.strip("_") if name.endswith("__") or name in ("and_", "or_") else name.lstrip("_")
    if not _PYTORCHS.fullmatch(module := getattr(target, "__module__", None) or "torch"):
        return f"{module}.{name}"
    if name in ("add", "sub") and (node.kwargs.get("alpha", 1) != 1 or len(node.args) > 2):
        return f"scaled_{name}"
    if name == "view" and torch.dtype in map(type, (*node.args, *node.kwargs.values())):
        return "bitcast"
    if name == "getitem" and isinstance(parts := node.args[1], tuple):  # such as `x[:, None]`
        return "reshape" if all(part in (None, slice(None), ...) for part in parts) else name
    return _SYNONYMS.get(name, name)


def stream_of(call: Call) -> Hashable:
    return call.node.meta.get("custom", {}).get("stream")


def may_merge(steps: Iterable[Call], end: Call) -> bool:
    """Whether `steps` can be done as part of `end`, in a graph from before autograd.

    They must be on its stream, with no wait between, and autograd must see all of them or none.
    """
    steps = list(steps)
    node = min(step.node for step in steps)
    while (node := node.next) < end.node:
        if (name := name_of(node)) in _MODE_SWITCHES or name.startswith("torch._ops.streams."):
            return False
    return all(stream_of(step) == stream_of(end) for step in steps)


def ancestors(ends: Iterable[Node], passes: Callable[[Node], object]) -> set[Node]:
    """`ends` and the nodes that they are computed from, going back only through what `passes`."""
    seen, waiting = set(), list(ends)
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += node.all_input_nodes if passes(node) else ()
    return seen


def fake_of(value: Any) -> Any:
    """The fake tensor or symbolic number of a node or a `Call`. Anything else stands for itself."""
    node = value.node if isinstance(value, Call) else value
    return node.meta.get("example_value", node.meta.get("val")) if isinstance(node, Node) else node


def same_shape(first: Any, second: Any) -> bool:
    """Whether the shapes are equal for every size. Asking adds no guard."""
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(statically_known_true(a == b) for a, b in pairs)


def is_last_axis(call: Call, axis: Any) -> bool:
    return axis in (-1, call.fake.ndim - 1)


def _wrapped(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return [_wrapped(each) for each in argument]
    return Call(argument) if isinstance(argument, Node) else argument


def _changes_nothing(node: Node) -> bool:
    copies = node.kwargs.get("copy") or any(each is True for each in node.args[3:])
    if name_of(node) != "to" or not node.args or copies:
        return False
    after, before = fake_of(node), fake_of(node.args[0])
    if not (isinstance(after, torch.Tensor) and isinstance(before, torch.Tensor)):
        return False
    return (after.dtype, after.device) == (before.dtype, before.device)
