"""Folding an activation into the products on either side of it, in a training step.

Forward, the product before it writes both the activation and its saved argument. Backward, the
product that makes the activation's gradient reads that argument, and multiplies by the slope.
"""

import operator
from typing import Any

from torch.fx import Node

from warploom.library.problem import SMOOTH_ACTIVATIONS
from warploom.torch import targets
from warploom.torch.aten import Arguments
from warploom.torch.inductor.activations import activation_of, slope_of
from warploom.torch.inductor.editing import RESHAPES, Editor, arguments, is_transpose, value
from warploom.torch.inductor.folding import OUTPUT_TYPES, can_replace, narrowed


def fold_for_training(editor: Editor) -> None:
    for product in editor.products():
        if product._erased or (terms := _plain_terms(product)) is None:
            continue
        if kept := activation_of(product, saved=True):
            _fold_forward(editor, product, terms | {"activation": kept[0]}, narrowed(kept[1]))
        elif slope := slope_of(product):
            name, z, end = slope
            _fold_backward(editor, product, terms | {"activation": name}, z, narrowed(end))


def _plain_terms(product: Node) -> Arguments | None:
    """Those of a product of two matrices, whose result has their type and at most a bias."""
    if product.target is not targets.MATMUL:
        return None
    given = arguments(product)
    if any(given[name] for name in ("c", "scale_a", "scale_b", "activation", "epilogue")):
        return None
    a, b, result = value(given["a"]), value(given["b"]), value(product)
    if not (a.ndim == b.ndim == 2 and a.dtype == result.dtype in OUTPUT_TYPES):
        return None
    return {name: given[name] for name in ("a", "b", "bias", "alpha")}


def _fold_forward(editor: Editor, product: Node, terms: Arguments, end: Node) -> None:
    if terms["activation"] in SMOOTH_ACTIVATIONS and _repays(editor, product, end, terms):
        both = editor.add(product, targets.MATMUL_FORWARD, **terms)
        activated, z = (editor.add(product, operator.getitem, both, index) for index in (0, 1))
        editor.replace(end, activated)
        editor.replace(product, z)


def _fold_backward(editor: Editor, product: Node, terms: Arguments, z: Node, end: Node) -> None:
    shape = value(product).shape
    fits = value(z).dtype in OUTPUT_TYPES and editor.spell(shape)
    if fits and _repays(editor, product, end, [terms, z]):
        z = editor.reshaped(end, z, shape)
        editor.replace(end, editor.add(end, targets.MATMUL_BACKWARD, z=z, **terms))


def _repays(editor: Editor, product: Node, end: Node, operands: Any) -> bool:
    """If only arithmetic reads `end`, Inductor never writes it, and neither should we."""
    alike = value(end).dtype == value(product).dtype
    return alike and can_replace(editor, end, operands) and _is_written(end)


def _is_written(node: Node) -> bool:
    return any(
        user.op == "output"
        or getattr(user.target, "namespace", None) == "warploom"
        or ((user.target in RESHAPES or is_transpose(user)) and _is_written(user))
        for user in node.users
    )
