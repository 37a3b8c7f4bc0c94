"""Giving large matrices rows that TMA can follow, where Inductor can do it for little or nothing.

A language model whose vocabulary has an odd size needs both: for its logits, and their gradient.
"""

import torch
from torch.fx import Node

from warploom.torch import library
from warploom.torch.inductor.editing import (
    CONVERSIONS,
    RESHAPES,
    Editor,
    arguments,
    aten,
    is_transpose,
    value,
)

_ROW_BYTES = 16
_LEAST_PADDED_BYTES = 8 << 20
_LEAST_ROWS_PER_DEPTH = 4  # from here on, a copy of B is small beside the result


def pad(editor: Editor) -> None:
    padded: dict[Node, Node] = {}
    for product in editor.products():
        if product.target is not library.MATMUL:
            continue
        given = arguments(product)
        missing = _columns_to_add(product) if editor.may_be_sliced(product) else 0
        for role in "a" if missing else "ab":
            given[role] = _with_aligned_rows(editor, product, given[role], padded)
        if missing:
            given["b"] = _with_more_columns(editor, product, given["b"], missing)
            given["constant_weights"] = False  # the copy is written just before it is read
            if given["bias"] is not None:
                given["bias"] = _with_more_columns(editor, product, given["bias"], missing)
            wide, width = editor.add(product, library.MATMUL, **given), value(product).shape[1]
            editor.replace(product, editor.add(product, aten.slice.Tensor, wide, 1, 0, width))
        elif given != arguments(product):
            editor.replace(product, editor.add(product, library.MATMUL, **given))


def _with_aligned_rows(
    editor: Editor, before: Node, matrix: Node, padded: dict[Node, Node]
) -> Node:
    """Whatever computes the matrix writes it padded, so that we need no copy."""
    turned = is_transpose(matrix)
    maker = rows = matrix.args[0] if turned else matrix
    while maker.target in RESHAPES:
        maker = maker.args[0]
    pointwise = torch.Tag.pointwise in getattr(maker.target, "tags", ())
    if not (pointwise or maker.target in CONVERSIONS) or not (missing := _missing(value(rows))):
        return matrix
    if rows not in padded:
        wide = editor.add(before, aten.constant_pad_nd.default, rows, [0, missing])
        padded[rows] = editor.add(before, aten.slice.Tensor, wide, 1, 0, value(rows).shape[1])
    return _transposed(editor, before, padded[rows]) if turned else padded[rows]


def _columns_to_add(product: Node) -> int:
    given, result = arguments(product), value(product)
    missing, b = _missing(result), value(given["b"])
    if not missing or b.ndim != 2 or type(b.shape[0]) is not int:
        return 0
    plain = given["c"] is None and given["scale_b"] is None and given["activation"] != "swiglu"
    whole_bias = given["bias"] is None or value(given["bias"]).shape == result.shape[1:]
    tall = result.shape[0] >= _LEAST_ROWS_PER_DEPTH * b.shape[0]
    return missing if plain and whole_bias and tall and b.element_size() > 1 else 0


def _with_more_columns(editor: Editor, before: Node, node: Node, count: int) -> Node:
    if not is_transpose(node):
        return editor.add(before, aten.constant_pad_nd.default, node, [0, count])
    longer = editor.add(before, aten.constant_pad_nd.default, node.args[0], [0, 0, 0, count])
    return _transposed(editor, before, longer)


def _missing(matrix: torch.Tensor) -> int:
    """The elements that each row lacks, if this is a large, packed matrix of fixed size."""
    if matrix.ndim != 2 or type(matrix.numel()) is not int or not matrix.is_contiguous():
        return 0
    large = matrix.numel() * matrix.element_size() >= _LEAST_PADDED_BYTES
    return -matrix.shape[1] % (_ROW_BYTES // matrix.element_size()) if large else 0


def _transposed(editor: Editor, before: Node, matrix: Node) -> Node:
    return editor.add(before, aten.permute.default, matrix, [1, 0])
