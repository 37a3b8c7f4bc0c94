"""Joining linear layers that read the same input: SwiGLU's two, or attention's Q, K and V."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from torch.fx import Node

from warploom.problems.values import TMA_ALIGNMENT_BYTES
from warploom.torch import library
from warploom.torch.inductor.editing import (
    RESHAPES,
    Editor,
    arguments,
    aten,
    is_transpose,
    same_shape,
    value,
)
from warploom.torch.inductor.folding import can_replace, gating
from warploom.torch.stacks import MOST_LAYERS


def fold_gated_pairs(editor: Editor) -> None:
    for gate in editor.products():
        if gate._erased or not (kind := _kind(gate)) or not (found := gating(gate)):
            continue
        other, end = found
        alike = _kind(other) == kind and same_shape(value(other).shape, value(gate).shape)
        if alike and value(end).dtype == value(gate).dtype and can_replace(editor, end):
            editor.replace(end, _stacked(editor, end, [gate, other], swiglu=True))


def stack_siblings(editor: Editor) -> None:
    groups = defaultdict(list)
    for product in editor.products():
        if kind := _kind(product):
            groups[kind].append(product)
    for layers in groups.values():
        if not (1 < len(layers) <= MOST_LAYERS and all(map(editor.may_be_sliced, layers))):
            continue
        first, start = layers[0], 0
        # A part that started off a 16-byte boundary would slow whatever reads it.
        if any(value(x).shape[-1] * value(x).element_size() % TMA_ALIGNMENT_BYTES for x in layers):
            continue
        whole = _stacked(editor, first, layers, swiglu=False)
        for layer in layers:
            stop = start + value(layer).shape[-1]
            editor.replace(layer, editor.add(layer, aten.slice.Tensor, whole, -1, start, stop))
            start = stop


def _kind(product: Node) -> Hashable | None:
    """Equal for plain linear layers on one input, whose parameters are inputs of the graph."""
    if product.target is not library.MATMUL:
        return None
    given = arguments(product)
    extras = ("c", "scale_a", "scale_b", "activation", "epilogue")
    if any(given[name] is not None for name in extras) or given["alpha"] != 1:
        return None
    x, b, bias = given["a"], given["b"], given["bias"]
    if not is_transpose(b):
        return None
    columns, result = value(b).shape[1], value(product)
    if any(node.op != "placeholder" for node in (b.args[0], bias) if node is not None):
        return None
    if type(columns) is not int or result.dtype != value(x).dtype or result.element_size() == 1:
        return None
    if bias is not None and not same_shape(value(bias).shape, [columns]):
        return None
    shape = str(value(x).shape)
    while x.target in RESHAPES:  # each layer flattens the input for itself
        x = x.args[0]
    return x, shape, bias is None, given["constant_weights"]


def _stacked(editor: Editor, before: Node, layers: Sequence[Node], swiglu: bool) -> Node:
    given = [arguments(layer) for layer in layers]
    weights = [each["b"].args[0] for each in given]
    biases = [each["bias"] for each in given if each["bias"] is not None]
    x, constant = given[0]["a"], given[0]["constant_weights"]
    return editor.add(before, library.STACKED_LINEAR, x, weights, biases, swiglu, constant)
