"""Giving a large result rows that TMA can store, such as logits over a vocabulary of odd size.

Operands need nothing from us: Inductor pads the rows of what it computes.
"""

from torch.fx import Node

from warploom.library.problem import TMA_ALIGNMENT_BYTES
from warploom.torch import targets
from warploom.torch.inductor.editing import Editor, arguments, aten, is_transpose, value

_LEAST_PADDED_BYTES = 8 << 20
_LEAST_ROWS_PER_DEPTH = 4  # from here on, a copy of B is small beside the result


def pad(editor: Editor) -> None:
    for product in editor.products():
        if not (missing := _columns_to_add(product)) or not editor.may_be_sliced(product):
            continue
        given = arguments(product)
        for role in "b", "bias":
            if given[role] is not None:
                given[role] = _with_more_columns(editor, product, given[role], missing)
        given["constant_weights"] = False  # the copy is written just before it is read
        wide, width = editor.add(product, targets.MATMUL, **given), value(product).shape[1]
        editor.replace(product, editor.add(product, aten.slice.Tensor, wide, 1, 0, width))


def _columns_to_add(product: Node) -> int:
    result = value(product)
    if product.target is not targets.MATMUL or result.ndim != 2:
        return 0
    given = arguments(product)
    b = value(given["b"])
    if b.ndim != 2 or not all(type(size) is int for size in (*result.shape, *b.shape)):
        return 0
    plain = given["c"] is None and given["scale_b"] is None and given["activation"] != "swiglu"
    whole_bias = given["bias"] is None or value(given["bias"]).shape == result.shape[1:]
    tall = result.shape[0] >= _LEAST_ROWS_PER_DEPTH * b.shape[0]
    large = result.numel() * result.element_size() >= _LEAST_PADDED_BYTES
    if not (plain and whole_bias and tall and large and b.element_size() > 1):
        return 0
    return -result.shape[1] % (TMA_ALIGNMENT_BYTES // result.element_size())


def _with_more_columns(editor: Editor, before: Node, node: Node, count: int) -> Node:
    if not is_transpose(node):
        return editor.add(before, aten.constant_pad_nd.default, node, [0, count])
    longer = editor.add(before, aten.constant_pad_nd.default, node.args[0], [0, 0, 0, count])
    return editor.add(before, aten.permute.default, longer, [1, 0])
