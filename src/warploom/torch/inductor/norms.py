"""Moving a norm of a few rows to our kernel, in a graph with no gradient.

Inductor's own kernel is as fast, but it breaks the chain of dependent launches. Behind ours, the
next product is already loading its weights.
"""

import math
import operator
from dataclasses import dataclass

import torch
from torch.fx import Node

from warploom.calls.torch_checks import hint
from warploom.calls.torch_ops import DEFINED
from warploom.errors import Error
from warploom.torch import targets
from warploom.torch.aten import why_not
from warploom.torch.inductor.editing import (
    RESHAPES,
    Editor,
    aten,
    keeps_values,
    value,
)
from warploom.torch.patterns import Call, ancestors, is_last_axis, same_shape

_MOST_ROWS, _MOST_WIDTH = 256, 32768


@dataclass(frozen=True)
class NormPattern:
    x: Node
    gain: Node
    eps: float
    bias: Node | None = None  # only a LayerNorm has one

    @property
    def operands(self) -> list[Node]:
        return [node for node in (self.x, self.gain, self.bias) if node]


def read_norm(call: Call) -> NormPattern | None:
    """If the call is `x * rsqrt(mean(x ** 2) + eps) * gain`, with any conversions between."""
    for scaled, gain in _factors(call):
        for x, scale in _factors(scaled):
            match scale:
                case Call(
                    "rsqrt", [Call("add", [Call("mean", [squares, [axis], True]), float(eps)])]
                ):
                    x, gain = _past_widening(x), _past_widening(gain)
                    fits = is_last_axis(x, axis) and same_shape(gain.fake.shape, x.fake.shape[-1:])
                    if fits and _is_square_of(squares, x) and x.fake.dtype == call.fake.dtype:
                        return NormPattern(x.node, gain.node, eps)
    return None


def _read_layer_norm(call: Call) -> NormPattern | None:
    """If the call is what Inductor makes of `layer_norm` with a weight and a bias."""
    match _past_widening(call):
        case Call(
            "add", [Call("mul", [Call("mul", [centred, scale]), Call() as gain]), Call() as bias]
        ):
            pass
        case _:
            return None
    match centred, scale:
        case (
            Call("sub", [x, Call("getitem", [moments, 1])]),
            Call("rsqrt", [Call("add", [Call("getitem", [same, 0]), float(eps)])]),
        ) if same == moments:
            x, gain, bias = map(_past_widening, (x, gain, bias))
        case _:
            return None
    match moments:
        case Call("var_mean", [rows, [axis]]) if _past_widening(rows) == x and is_last_axis(
            x, axis
        ):
            plain = moments.node.kwargs == {"correction": 0, "keepdim": True}
            fits = all(same_shape(each.fake.shape, x.fake.shape[-1:]) for each in (gain, bias))
            if plain and fits and x.fake.dtype == call.fake.dtype:
                return NormPattern(x.node, gain.node, eps, bias.node)
    return None


def _factors(call: Call) -> list[tuple[Call, Call]]:
    match _past_widening(call):
        case Call("mul", [Call() as first, Call() as second]):
            return [(first, second), (second, first)]
    return []


def _past_widening(call: Call) -> Call:
    while call.name == "to" and keeps_values(call.node):
        call = call.args[0]
    return call


def _is_square_of(squares: Call, x: Call) -> bool:
    match squares:
        case Call("pow", [base, 2]):
            return _past_widening(base) == x
        case Call("mul", [Call() as first, Call() as second]):
            return _past_widening(first) == _past_widening(second) == x
    return False


def route_norms(editor: Editor) -> None:
    for node in reversed(list(editor.graph.nodes)):
        if node._erased or not _has_few_rows(node):
            continue
        if not (norm := read_norm(Call(node)) or _read_layer_norm(Call(node))):
            continue
        # Only between kernels of ours is there nothing for Inductor to fuse it with.
        readers = _readers(node)
        if not editor.free_layouts or not all(reader.target in DEFINED for reader in readers):
            continue
        if not _is_only_for(node, norm) or not editor.may_fuse(node, norm.operands):
            continue
        if not all(map(_is_in_memory, norm.operands)) or value(norm.x).shape[-1] > _MOST_WIDTH:
            continue
        op = targets.LAYER_NORM if norm.bias else targets.RMS_NORM
        try:
            DEFINED[op].request(*map(value, norm.operands), norm.eps)
        except Error:
            continue  # such as a gain of integers, which PyTorch takes
        editor.replace(node, editor.add(node, op, *norm.operands, norm.eps))


def _has_few_rows(node: Node) -> bool:
    fake = node.meta.get("val")
    if node.op != "call_function" or not isinstance(fake, torch.Tensor) or fake.element_size() != 2:
        return False
    if why_not(fake, convolution=False):
        return False
    rows = hint(math.prod(fake.shape[:-1]))
    return rows is not None and 0 < rows <= _MOST_ROWS and bool(node.users)


def _readers(node: Node) -> list[Node]:
    """Those of the node's values, under whatever shape."""
    direct = [_readers(user) if _only_reshapes(user) else [user] for user in node.users]
    return list(dict.fromkeys(reader for readers in direct for reader in readers))


def _only_reshapes(node: Node) -> bool:
    is_slice = node.target is aten.slice.Tensor
    return node.target in RESHAPES or (
        is_slice and same_shape(value(node).shape, value(node.args[0]).shape)
    )


def _is_only_for(end: Node, norm: NormPattern) -> bool:
    """Whether nothing else, such as a backward pass, reads a step of the norm."""
    steps = ancestors([end], lambda node: node not in norm.operands) - {*norm.operands}
    return all(user in steps for node in steps - {end} for user in node.users)


def _is_in_memory(node: Node) -> bool:
    while node.target in (*RESHAPES, operator.getitem):
        node = node.args[0]
    return node.op != "call_function" or node.target in DEFINED
