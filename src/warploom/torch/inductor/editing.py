"""Reading and changing a graph whose nodes each carry a fake tensor."""

import copy
import functools
import operator
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._inductor.pattern_matcher import stable_topological_sort
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import is_concrete_int
from torch.utils._pytree import tree_leaves

from warploom.torch import targets
from warploom.torch.aten import Arguments, named
from warploom.torch.patterns import ancestors, same_shape

aten = torch.ops.aten

RESHAPES = (aten.reshape.default, aten.view.default, aten._unsafe_view.default)
CONVERSIONS = (torch.ops.prims.convert_element_type.default,)
PRODUCTS = (targets.MATMUL, targets.CONV2D, targets.QUANTIZED_LINEAR)
_VIEWS = (aten.reshape.default, aten.permute.default, aten.slice.Tensor, aten.unsqueeze.default)
_BY_STRIDES = (aten.as_strided.default, aten.as_strided_scatter.default, aten.as_strided_.default)
_CONTROL_FLOW = ("cond", "while_loop", "while_loop_stack_output", "scan", "map_impl")
# "custom" holds a node's stream. The last three tell the partitioner what to do with it.
_INHERITED = (
    "stack_trace",
    "nn_module_stack",
    "custom",
    "partitioner_tag",
    "recompute",
    "ac_graph_id",
)


class Editor:
    """`free_layouts` says that nothing depends on the strides of a node's result."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        for node in graph.find_nodes(op="call_function", target=aten.as_strided.default):
            if _changes_nothing(node):
                node.replace_all_uses_with(node.args[0])
                graph.erase_node(node)
        by_strides = any(node.target in _BY_STRIDES and not _is_blank(node) for node in graph.nodes)
        self.free_layouts = not (by_strides or _must_keep_strides(graph))
        self._regions = _regions(graph)
        self._mode = detect_fake_mode([node.meta.get("val") for node in graph.nodes])
        # A symbolic size can stand in a shape only as a node. Inputs come before every use.
        self._sizes = {
            size.node.expr: node
            for node in graph.find_nodes(op="placeholder")
            if isinstance(size := node.meta.get("val"), torch.SymInt)
        }

    @functools.cached_property
    def is_backward(self) -> bool:
        inputs = self.graph.find_nodes(op="placeholder")
        return any(node.name.startswith("tangents") for node in inputs)

    def products(self) -> list[Node]:
        return [node for node in self.graph.nodes if node.target in PRODUCTS]

    def region(self, node: Node) -> Hashable:
        """Equal for nodes on one stream, with no wait or write in place between them."""
        return self._regions[node]

    def stream(self, node: Node) -> Hashable:
        return self._regions[node][0]

    def may_fuse(self, end: Node, operands: Any) -> bool:
        """Whether all the work from the nodes among `operands` to `end` is in one region."""
        starts = {x for x in tree_leaves(operands) if isinstance(x, Node)}

        def is_work(node: Node) -> bool:
            is_call = node not in starts and node.op == "call_function"
            return is_call and not isinstance(value(node), torch.SymInt)

        steps = filter(is_work, ancestors([end], is_work))
        return all(self.region(step) == self.region(end) for step in steps)

    def may_be_sliced(self, node: Node) -> bool:
        """Whether part of a wider array can stand for the node.

        Inductor restores the order of a returned view's strides, but does not close its gaps.
        """
        return self.free_layouts and not is_returned(node)

    def add(self, before: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
        if getattr(op, "namespace", None) == "warploom":
            args, kwargs = tuple(named(op, args, kwargs).values()), {}
        with self.graph.inserting_before(before):
            node = self.graph.call_function(op, args, kwargs)
        fakes = map_arg((args, kwargs), value)
        with self._mode, enable_python_dispatcher():
            node.meta["val"] = op(*fakes[0], **fakes[1])
        if torch.Tag.needs_exact_strides in getattr(op, "tags", ()):  # and these are the ones
            node.meta["eager_input_vals"] = fakes
        node.meta |= {key: copy.copy(before.meta[key]) for key in _INHERITED if key in before.meta}
        self._regions[node] = self._regions[before]
        return node

    def spell(self, shape: Sequence[Any]) -> list[Any] | None:
        """The shape as an argument of reshape, if it can be written."""
        sizes = [
            size if type(size) is int else self._sizes.get(size.node.expr, -1) for size in shape
        ]
        unknown = sum(type(size) is int and size == -1 for size in sizes)
        return sizes if unknown <= 1 and not (unknown and 0 in sizes) else None

    def reshaped(self, before: Node, node: Node, shape: Sequence[Any]) -> Node:
        if same_shape(value(node).shape, shape):
            return node
        return self.add(before, aten.reshape.default, node, self.spell(shape))

    def replace(self, old: Node, new: Node) -> None:
        """Put `new`, reshaped, in the place of `old`, and erase what only `old` needed."""
        new = self.reshaped(old, new, value(old).shape)
        old.replace_all_uses_with(new)
        self._update_views(new)
        unused = [old]
        while unused:
            node = unused.pop()
            if not (node.users or node._erased or node.op != "call_function" or node.is_impure()):
                unused += node.all_input_nodes
                self.graph.erase_node(node)

    def replace_all(self, replacements: dict[Node, Node]) -> None:
        """`replace` for each pair. A reader that comes before its new operand moves after it."""
        is_late = any(old < new for old, new in replacements.items())
        for old, new in replacements.items():
            self.replace(old, new)
        if is_late:
            stable_topological_sort(self.graph)

    def replace_with_results(self, olds: Sequence[Node], before: Node, op: Any, *args: Any) -> None:
        results = self.add(before, op, *args)
        news = [self.add(before, operator.getitem, results, index) for index in range(len(olds))]
        self.replace_all(dict(zip(olds, news, strict=True)))

    def _update_views(self, node: Node) -> None:
        for user in node.users:
            if user.target in _VIEWS:
                args, kwargs = map_arg((user.args, user.kwargs), value)
                with self._mode, enable_python_dispatcher():
                    user.meta["val"] = user.target(*args, **kwargs)
                self._update_views(user)


def value(node: Node) -> Any:
    return node.meta["val"]


def arguments(node: Node) -> Arguments:
    return named(node.target, node.args, node.kwargs)


def is_transpose(node: Node) -> bool:
    return node.target is aten.permute.default and list(node.args[1]) == [1, 0]


def keeps_values(node: Node) -> bool:
    """Whether the node only reshapes, or converts between float32 and a 16-bit float."""
    if node.target in CONVERSIONS:
        types = {value(node).dtype, value(node.args[0]).dtype}
        return types - {torch.float32} in ({torch.bfloat16}, {torch.float16})
    return node.target in RESHAPES


def onward(node: Node) -> Iterator[Node]:
    """The node, then each sole user for as long as those keep its values."""
    yield node
    while len(node.users) == 1 and keeps_values(node := next(iter(node.users))):
        yield node


def sole_user(node: Node) -> tuple[Node, Node | None]:
    """The last node that holds this one's values, and the only node that reads it, if one does."""
    *_, last = onward(node)
    return last, next(iter(last.users)) if len(last.users) == 1 else None


def other_factor(node: Node | None, known: Node) -> Node | None:
    """What `known` is multiplied by, if `node` is its product with another node."""
    if node is None or node.target is not aten.mul.Tensor or len(node.all_input_nodes) != 2:
        return None
    (other,) = (each for each in node.all_input_nodes if each is not known)
    return other


def source(node: Node) -> Node:
    """The inverse of `onward`: where the values come from, if nothing else reads them."""
    while keeps_values(node) and len(node.args[0].users) == 1:
        node = node.args[0]
    return node


def viewed(node: Node) -> Node:
    """The node whose memory this one shows, through transposes and views that never copy."""
    while node.target in (aten.permute.default, *RESHAPES[1:]):
        node = node.args[0]
    return node


def depends_on(nodes: Sequence[Node], sources: Sequence[Node]) -> bool:
    """Whether any of the nodes is one of the sources, or is computed from one."""
    first = min(sources)
    return not ancestors(nodes, lambda node: node > first).isdisjoint(sources)


def writes(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def _regions(graph: Graph) -> dict[Node, tuple[Hashable, int]]:
    regions: dict[Node, tuple[Hashable, int]] = {}
    barriers = 0
    for node in graph.nodes:
        op = node.target
        waits = getattr(op, "namespace", None) == "streams" or (
            isinstance(op, HigherOrderOperator) and op.name() == "control_deps"
        )
        barriers += waits or writes(node)
        regions[node] = node.meta.get("custom", {}).get("stream"), barriers
    return regions


def _must_keep_strides(graph: Graph) -> bool:
    """Whether another graph was traced for this one's strides, and cannot follow a change."""
    called = (node.target for node in graph.nodes)
    if any(isinstance(op, HigherOrderOperator) and op.name() in _CONTROL_FLOW for op in called):
        return True
    (output,) = graph.find_nodes(op="output")
    if "user_visible_output_idxs" not in output.meta:  # a branch, or the body of a loop
        return torch._guards.TracingContext.try_get() is not None
    # The backward graph is told of changed strides as numbers, which hold for one size only.
    saved = [
        node.meta.get("val")
        for index, node in enumerate(tree_leaves(output.args))
        if index not in output.meta["user_visible_output_idxs"] and isinstance(node, Node)
    ]
    strides = [step for x in saved if isinstance(x, torch.Tensor) for step in x.stride()]
    return not all(map(is_concrete_int, strides))


def _is_blank(node: Node) -> bool:
    """Whether its memory is a new vector, as in the gradient of a global average pool."""
    while node.target in _BY_STRIDES:
        node = node.args[0]
    return node.target is aten.full.default and value(node).ndim == 1


def _changes_nothing(view: Node) -> bool:
    """Whether only dimensions of size 1 get other strides, as after a global average pool."""

    def places(x: torch.Tensor) -> list[Any]:
        steps = (step * (size - 1) for size, step in zip(x.shape, x.stride(), strict=True))
        return [x.storage_offset(), *x.shape, *steps]

    return same_shape(places(value(view)), places(value(view.args[0])))


def is_returned(node: Node, saved: bool = False) -> bool:
    """Whether the caller gets the node or a view of it. With `saved`, the backward graph counts."""
    for user in node.users:
        if user.op == "output":
            results = tree_leaves(user.args)
            visible = user.meta.get("user_visible_output_idxs", range(len(results)))
            if saved or any(results[index] is node for index in visible):
                return True
        is_view = user.target is operator.getitem or getattr(user.target, "is_view", False)
        if is_view and is_returned(user, saved):
            return True
    return False
