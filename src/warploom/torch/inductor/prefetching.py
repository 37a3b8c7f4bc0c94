"""Finding the weights that a kernel may read before the kernel ahead of it has ended.

Our kernels are dependent launches, which start early. One may load its weights at once if nothing
that is still running writes them. That holds for a frozen weight, and for a parameter if the caller
promises it. It also holds for any input of the graph once an ordinary kernel of the graph has
started, because that kernel waited for all earlier work.
"""

import operator

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._pytree import tree_leaves

from warploom.calls.torch_ops import DEFINED
from warploom.torch import targets
from warploom.torch.inductor.editing import (
    CONVERSIONS,
    RESHAPES,
    Editor,
    arguments,
    aten,
    value,
    viewed,
    writes,
)

# For each operator, the arguments that hold its weights, and their rank if they have a usual one.
WEIGHTS = {
    targets.MATMUL: (["b"], 2),
    targets.CONV2D: (["weight"], 4),
    targets.JOINED_LINEAR: (["weights"], 2),
    targets.QUANTIZED_LINEAR: (["codes", "scales", "zeros", "order"], None),
    targets.QUANTIZED_JOINED_LINEAR: (["codes", "scales", "zeros"], None),
}
# Inductor cannot do these without a kernel, as it might a copy or a conversion.
_ORDINARY = (aten.embedding.default, aten.rsqrt.default, aten.index.Tensor)


def mark_constant_weights(editor: Editor, promised: bool) -> None:
    after_ordinary: set[Node] = set()
    for node in editor.graph.nodes:
        stream = editor.stream(node)
        earlier = (each for each in node.all_input_nodes if editor.stream(each) == stream)
        if _is_ordinary_kernel(node) or (
            _needs_values(node) and not after_ordinary.isdisjoint(earlier)
        ):
            after_ordinary.add(node)
        if node.target not in WEIGHTS:
            continue
        roles, rank = WEIGHTS[node.target]
        given = arguments(node)
        weights = [viewed(w) for w in tree_leaves([given[role] for role in roles]) if w]
        waited = node in after_ordinary
        if all(_is_constant(weight, rank, promised, waited) for weight in weights):
            # A traced call leaves out the arguments at its end that have their defaults.
            node.args, node.kwargs = tuple((given | {"constant_weights": True}).values()), {}


def _is_ordinary_kernel(node: Node) -> bool:
    if node.target not in _ORDINARY or torch._inductor.config.triton.enable_pdl:
        return False
    return statically_known_true(value(node).numel() > 0)


def _needs_values(node: Node) -> bool:
    """Whether the node must read its inputs. A size, a slice or a `zeros_like` of them need not."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return node.target is operator.getitem and node.args[0].target in DEFINED
    if node.target in DEFINED or node.target in (*RESHAPES, *CONVERSIONS, aten.permute.default):
        return True
    return node.target in (aten.add.Tensor, aten.mul.Tensor) and len(node.all_input_nodes) == 2


def _is_constant(weight: Node, rank: int | None, promised: bool, waited: bool) -> bool:
    if weight.op == "get_attr":
        return str(weight.target).startswith("_frozen_param")
    if weight.op != "placeholder" or rank not in (None, value(weight).ndim) or _is_written(weight):
        return False
    return waited or (promised and _is_parameter(weight))


def _is_written(node: Node) -> bool:
    views = (user for user in node.users if getattr(user.target, "is_view", False))
    return any(map(writes, node.users)) or any(map(_is_written, views))


def _is_parameter(weight: Node) -> bool:
    context = torch._guards.TracingContext.try_get()
    if not (context and context.fw_metadata) or "desc" not in weight.meta:
        return False  # the input of a nested graph, which the outer one may have just computed
    inputs = weight.graph.find_nodes(op="placeholder")
    if not all(node.name.startswith("arg") for node in inputs):
        return False  # a graph with gradients, whose inputs are numbered differently
    return inputs.index(weight) in context.fw_metadata.static_input_indices
