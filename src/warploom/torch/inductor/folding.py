"""Folding a bias, a residual, an activation or SwiGLU into the product before it."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from warploom.torch import targets
from warploom.torch.aten import Arguments
from warploom.torch.inductor.activations import activation_of
from warploom.torch.inductor.editing import (
    CONVERSIONS,
    Editor,
    arguments,
    aten,
    is_transpose,
    onward,
    other_factor,
    same_shape,
    sole_user,
    source,
    value,
)

OUTPUT_TYPES = (torch.bfloat16, torch.float16, torch.float32)


def fold(editor: Editor) -> None:
    # From the end: where two products are added, the later one takes the earlier as its residual.
    for product in reversed(editor.products()):
        node: Node | None = product
        while node is not None and not node._erased and _is_open(node):
            node = (
                _fold_addend(editor, node)
                or _fold_halves(editor, node)
                or _activate(editor, node)
                or _widen(editor, node)
            )


def _is_open(product: Node) -> bool:
    """Whether the product's result is still a plain sum, to which more can be done."""
    given = arguments(product)
    finished = given["activation"] or given["epilogue"]
    return not finished and value(product).dtype in OUTPUT_TYPES and value(product).ndim > 1


def gating(gate: Node) -> tuple[Node, Node] | None:
    """If only `silu(gate) * other` reads `gate`: where `other` comes from, and that product."""
    match activation_of(gate):
        case "silu", activated:
            last, user = sole_user(activated)
        case _:
            return None
    other = other_factor(user, last)
    if not (user and other) or len(other.users) > 1 or not _have_one_shape(last, other):
        return None
    return source(other), user


def can_replace(editor: Editor, old: Node, operands: Any) -> bool:
    """Whether one product of these operands, reshaped, can stand for `old`."""
    fake = value(old)
    laid_out = editor.free_layouts or (fake.ndim != 4 and fake.is_contiguous())
    fits = laid_out and fake.dtype in OUTPUT_TYPES and editor.spell(fake.shape) is not None
    return fits and editor.may_fuse(old, operands)


def narrowed(end: Node) -> Node:
    """The node, or the conversion to a narrower type that is its only use, reshapes apart."""
    ends = [node for node in onward(end) if node is end or node.target in CONVERSIONS]
    return min(reversed(ends), key=lambda node: value(node).element_size())


def _refit(editor: Editor, product: Node, end: Node, changes: Arguments) -> Node | None:
    """The product with these changes, in place of `end` and any narrowing that follows it."""
    end = narrowed(end)
    given = arguments(product) | changes | {"out_dtype": value(end).dtype}
    if not can_replace(editor, end, given):
        return None
    if residual := changes.get("c"):
        given["c"] = editor.reshaped(end, residual, value(product).shape)
    node = editor.add(end, product.target, **given)
    editor.replace(end, node)
    return node


def _fold_addend(editor: Editor, product: Node) -> Node | None:
    last, add = sole_user(product)
    if add is None or add.target is not aten.add.Tensor or add.kwargs:
        return None
    others = [node for node in add.all_input_nodes if node is not last]
    if not others or not isinstance(addend := value(others[0]), torch.Tensor):
        return None
    given, result = arguments(product), value(product)
    fits = addend.dtype in OUTPUT_TYPES and addend.device == result.device
    if not fits or not _have_one_shape(add, last):
        return None
    changes: Arguments | None = None
    if product.target is targets.CONV2D:
        if given["residual"] is None and _have_one_shape(product, add, others[0]):
            changes = {"residual": others[0]}
    elif same_shape(addend.shape, result.shape[-1:]) and (
        "b" not in given or value(given["b"]).ndim > 1
    ):
        changes = {"bias": others[0]} if given["bias"] is None else None
    elif given["c"] is None and _have_one_shape(add, others[0]) and editor.spell(result.shape):
        changes = {"c": others[0], "beta": 1.0}
    return changes and _refit(editor, product, add, changes)


def _activate(editor: Editor, product: Node) -> Node | None:
    found = activation_of(product)
    if found is None:
        return None
    return _refit(editor, product, found[1], {"activation": found[0]})


def _widen(editor: Editor, product: Node) -> Node | None:
    """A result that only leaves the graph as float32, as a weight's gradient does under autocast.

    Any other conversion costs nothing: Inductor folds it into the kernel that reads it.
    """
    last, user = sole_user(product)
    if user is None or value(product).dtype == torch.float32:
        return None
    turned = is_transpose(user) and last is product
    if turned:
        last, user = sole_user(user)
    if user is None or user.op != "output" or value(last).dtype != torch.float32:
        return None
    if not turned:
        return _refit(editor, product, last, {})
    if last.target not in CONVERSIONS or not is_transpose(last.args[0]):
        return None
    if not editor.may_fuse(last, product.args):
        return None
    wide = editor.add(last, product.target, **arguments(product) | {"out_dtype": torch.float32})
    editor.replace(last, editor.add(last, aten.permute.default, wide, [1, 0]))
    return wide


def _fold_halves(editor: Editor, product: Node) -> Node | None:
    """SwiGLU over one product, whose columns are the gate and then the value."""
    if product.target is not targets.MATMUL or arguments(product)["beta"]:
        return None
    last, _ = sole_user(product)
    columns = value(product).shape[-1]
    if type(columns) is not int or value(arguments(product)["b"]).ndim < 2:
        return None
    if not same_shape(value(last).shape[-1:], [columns]):
        return None
    match sorted(_column_ranges(last), key=operator.itemgetter(0)):
        case [(0, middle, gate), (start, stop, other)] if middle == start == stop - middle:
            found = gating(gate)
            if stop == columns and found and found[0] is other:
                return _refit(editor, product, found[1], {"activation": "swiglu"})
    return None


def _column_ranges(node: Node) -> Iterator[tuple[Any, Any, Node]]:
    """Each use of the node, with the columns that it takes, or -1 if it is any other kind."""
    rank, columns = value(node).ndim, value(node).shape[-1]
    for user in node.users:
        cuts = (aten.slice.Tensor, aten.split.Tensor, aten.split_with_sizes.default)
        if user.target not in cuts or arguments(user)["dim"] % rank != rank - 1:
            yield -1, -1, user
        elif user.target is aten.slice.Tensor:
            bounds = [arguments(user)[name] for name in ("start", "end", "step")]
            fixed = all(type(bound) is int or bound is None for bound in bounds) and bounds[2] == 1
            yield *(slice(*bounds).indices(columns)[:2] if fixed else (-1, -1)), user
        else:
            widths = [part.shape[-1] for part in value(user)]
            fixed = all(type(width) is int for width in widths)
            for part in user.users:
                start = sum(widths[: part.args[1]])
                yield *((start, start + widths[part.args[1]]) if fixed else (-1, -1)), part


def _have_one_shape(first: Node, *others: Node) -> bool:
    fakes = [value(node) for node in (first, *others)]
    return all(isinstance(x, torch.Tensor) and same_shape(x.shape, fakes[0].shape) for x in fakes)
