"""A norm in a graph with no gradient: folded into the product after it, or a launch of ours.

Inductor's own kernel is as fast on many rows. On a few, the launch is all of the cost.
"""

import math
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node, map_arg

from warploom import dispatch
from warploom.calls.torch_checks import hint, request_of
from warploom.calls.torch_ops import DEFINED
from warploom.errors import Error
from warploom.library import H100, Gpu, Problem, families
from warploom.operators.decoding.normed.api import normed_linear
from warploom.operators.decoding.normed.problem import NormedLinear
from warploom.torch import targets
from warploom.torch.aten import why_not
from warploom.torch.inductor.editing import (
    RESHAPES,
    Editor,
    arguments,
    aten,
    is_transpose,
    keeps_values,
    value,
)
from warploom.torch.patterns import Call, is_last_axis, same_shape

SAVED_US = 2.0  # about what a norm's own launch adds to a chain of products
_MOST_ROWS_APART, _MOST_WIDTH = 256, 32768


@dataclass(frozen=True)
class Norm:
    x: Node
    gain: Node
    eps: float
    bias: Node | None = None  # only a LayerNorm has one

    @property
    def operands(self) -> list[Node]:
        return [node for node in (self.x, self.gain, self.bias) if node]


def read_norm(call: Call) -> Norm | None:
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
                        return Norm(x.node, gain.node, eps)
    return None


def _read_layer_norm(call: Call) -> Norm | None:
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
                return Norm(x.node, gain.node, eps, bias.node)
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
        if not norm.bias and len(readers) == 1 and _fold(editor, readers[0], node, norm):
            continue
        if all(map(_is_in_memory, norm.operands)) and value(norm.x).shape[-1] <= _MOST_WIDTH:
            op = targets.LAYER_NORM if norm.bias else targets.RMS_NORM
            editor.replace(node, editor.add(node, op, *norm.operands, norm.eps))


def _has_few_rows(node: Node) -> bool:
    fake = node.meta.get("val")
    if node.op != "call_function" or not isinstance(fake, torch.Tensor) or fake.element_size() != 2:
        return False
    if why_not(fake, convolution=False):
        return False
    rows = hint(math.prod(fake.shape[:-1]))
    return rows is not None and 0 < rows <= _MOST_ROWS_APART and bool(node.users)


def _readers(node: Node) -> list[Node]:
    """Those of the node's values, under whatever shape."""
    direct = [_readers(user) if _only_reshapes(user) else [user] for user in node.users]
    return list(dict.fromkeys(reader for readers in direct for reader in readers))


def _only_reshapes(node: Node) -> bool:
    is_slice = node.target is aten.slice.Tensor
    return node.target in RESHAPES or (
        is_slice and same_shape(value(node).shape, value(node.args[0]).shape)
    )


def _is_only_for(end: Node, norm: Norm) -> bool:
    """Whether nothing else, such as a backward pass, reads a step of the norm."""
    steps: set[Node] = set()
    waiting = [end]
    while waiting:
        if (node := waiting.pop()) not in (*norm.operands, *steps):
            steps.add(node)
            waiting += node.all_input_nodes
    return all(user in steps for node in steps - {end} for user in node.users)


def _is_in_memory(node: Node) -> bool:
    while node.target in (*RESHAPES, operator.getitem):
        node = node.args[0]
    return node.op != "call_function" or node.target in DEFINED


def _fold(editor: Editor, product: Node, normed: Node, norm: Norm) -> bool:
    if not (layers := _as_layers(product)) or editor.region(product) != editor.region(normed):
        return False
    x, *options = layers
    if Call(x).past("reshape", "slice").node is not normed or not _is_in_memory(norm.gain):
        return False
    shape = value(x).shape
    if not all(type(size) is int for size in shape) or shape[-1] != value(normed).shape[-1]:
        return False
    if not value(norm.x).is_contiguous() or value(norm.x).storage_offset():
        return False
    fakes = value(x), *map_arg((norm.gain, norm.eps, *options), value)
    try:
        request = request_of(normed_linear, DEFINED[targets.NORMED_LINEAR].names, *fakes)
    except Error:
        return False
    if request is None or not _repays(request.problem, value(x).device):
        return False
    rows = editor.reshaped(product, norm.x, shape)
    folded = editor.add(product, targets.NORMED_LINEAR, rows, norm.gain, norm.eps, *options)
    editor.replace(product, folded)
    return True


def _as_layers(product: Node) -> tuple[Any, ...] | None:
    """The product as the arguments of `joined_linear`, if it is no more than that."""
    if product.target is targets.JOINED_LINEAR:
        return product.args
    if product.target is not targets.MATMUL:
        return None
    given = arguments(product)
    extras = any(given[name] is not None for name in ("c", "scale_a", "scale_b", "epilogue"))
    if extras or given["alpha"] != 1 or not is_transpose(given["b"]):
        return None
    weight, biases = given["b"].args[0], [given["bias"]] * (given["bias"] is not None)
    if value(product).dtype != value(weight).dtype or not _is_in_memory(weight):
        return None
    return given["a"], [weight], biases, given["activation"], given["constant_weights"]


def _repays(problem: Problem, device: torch.device) -> bool:
    """Only the skinny kernel takes a norm, and another may be enough faster for this product."""
    assert isinstance(problem, NormedLinear)
    gpu = dispatch.gpu_at(device.index) if device.type == "cuda" else H100
    return _least_us(problem, gpu) <= _least_us(problem.product, gpu) + SAVED_US


def _least_us(problem: Problem, gpu: Gpu) -> float:
    times = (families.estimate(problem, each, gpu) for each in families.candidates(problem, gpu))
    return min(times, default=math.inf)
