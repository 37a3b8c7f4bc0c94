"""Folding an activation into the products on either side of it, in a training step.

Forward, the product before it writes both the activation and its saved argument. Backward, the
product that makes the activation's gradient reads that argument, and multiplies by the slope.
"""

import itertools
import math
from typing import Any

from torch.fx import Node

from warploom.calls.torch_checks import hint
from warploom.library.problem import SMOOTH_ACTIVATIONS
from warploom.torch import targets
from warploom.torch.aten import Arguments
from warploom.torch.inductor.activations import activated_from, activation_of, slope_of
from warploom.torch.inductor.editing import (
    RESHAPES,
    Editor,
    arguments,
    depends_on,
    is_transpose,
    onward,
    other_factor,
    sole_user,
    value,
)
from warploom.torch.inductor.folding import OUTPUT_TYPES, can_replace, narrowed
from warploom.torch.patterns import Call, same_shape

LEAST_GATED = 1 << 22  # outputs. Fewer stay in L2, and do not fill the card with large tiles


def fold_for_training(editor: Editor) -> None:
    for product in editor.products():
        if product._erased or (terms := _plain_terms(product)) is None:
            continue
        if kept := activation_of(product, saved=True):
            _fold_forward(editor, product, terms | {"activation": kept[0]}, narrowed(kept[1]))
        elif slope := slope_of(product) or _relu_slope_of(product):
            name, z, end = slope
            _fold_backward(editor, product, terms | {"activation": name}, z, narrowed(end))


def _relu_slope_of(product: Node) -> tuple[str, Node, Node] | None:
    last, user = sole_user(product)
    match user and Call(user):
        case Call("where", [mask, Call("full", [_, 0]), grad]) if grad.node is last:
            match mask.past("reshape"):
                case Call("le", [z, 0]) if same_shape(mask.fake.shape, value(last).shape):
                    return "relu", z.node, user
    return None


def fold_swiglu_for_training(editor: Editor) -> None:
    for product in editor.products():
        if product._erased or not _suits_swiglu(product):
            continue
        if not _fold_swiglu_forward(editor, product):
            _fold_swiglu_backward(editor, product)


def _suits_swiglu(product: Node) -> bool:
    terms, result = _plain_terms(product), value(product)
    if not terms or terms["bias"] or terms["alpha"] != 1 or result.element_size() != 2:
        return False
    sizes = [hint(size) or 0 for size in (*result.shape, value(terms["a"]).shape[1])]
    fixed = type(result.shape[1]) is int and sizes[1] % 8 == sizes[2] % 8 == 0
    return fixed and math.prod(sizes[:2]) >= LEAST_GATED and value(terms["a"]).stride(1) == 1


def _fold_swiglu_forward(editor: Editor, gate: Node) -> bool:
    match any(user.op == "output" for user in gate.users) and activation_of(gate, saved=True):
        case "silu", activated:
            last, end = sole_user(activated)
        case _:
            return False
    if not end or not (other := _other_factor(end, last)):
        return False
    layers = gate, Call(other).past("reshape").node
    if not _suits_swiglu(layers[1]) or not same_shape(*(value(x).shape for x in layers)):
        return False
    (a, b), (same, b1) = (layer.args[:2] for layer in layers)
    if Call(a).past("reshape") != Call(same).past("reshape") or not (
        is_transpose(b) and is_transpose(b1)
    ):
        return False
    weights = b.args[0], b1.args[0]
    if not all(value(w).stride(1) == 1 and w < min(layers) for w in weights):
        return False
    if not _repays(editor, gate, end, [a, same, b, b1]):
        return False
    first = min(layers)
    editor.replace_with_results(
        [end, *layers], first, targets.SWIGLU_FORWARD, first.args[0], *weights
    )
    return True


def _fold_swiglu_backward(editor: Editor, product: Node) -> bool:
    *_, grad = onward(product)
    for first, second in itertools.permutations(grad.users, 2) if len(grad.users) == 2 else ():
        values, activated = _other_factor(first, grad), _other_factor(second, grad)
        if not (values and activated and (slope := slope_of(first))):
            continue
        name, gates, end = slope
        if name != "silu" or activated_from(activated) != ("silu", gates):
            continue
        (a, b), shape = product.args[:2], value(product).shape
        ends = [narrowed(end), second]
        saved = [Call(each).past("reshape").node for each in (gates, values)]
        if not all(x.op == "placeholder" and same_shape(value(x).shape, shape) for x in saved):
            continue
        alike = (
            all(value(x).dtype == value(product).dtype for x in saved) and value(b).stride(1) == 1
        )
        if alike and all(_repays(editor, product, each, [a, b, *saved]) for each in ends):
            again = [
                user
                for user in activated.users
                if _other_factor(user, activated) is values
                and editor.region(user) == editor.region(product)
                and _repays(editor, product, user, saved)
                and not depends_on([a, b], [user])
            ][:1]
            op = targets.SWIGLU_RECOMPUTING_BACKWARD if again else targets.SWIGLU_BACKWARD
            editor.replace_with_results(ends + again, product, op, a, b, *saved)
            return True
    return False


def _other_factor(node: Node, known: Node) -> Node | None:
    other = other_factor(node, known)
    return other if other and same_shape(value(other).shape, value(known).shape) else None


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
        editor.replace_with_results(
            [end, product], product, targets.MATMUL_FORWARD, *terms.values()
        )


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
