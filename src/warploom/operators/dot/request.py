"""From the arguments of dot to a request."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from warploom.errors import Error
from warploom.ir.dtypes import f32
from warploom.library import Strided
from warploom.library.axes import collapsed
from warploom.library.request import (
    Request,
    Sizes,
    broadcast_shape,
    expanded,
    has_aligned_rows,
    output,
    settled,
    window,
)
from warploom.operators.dot.problem import Dot
from warploom.operators.matmul.scales import Scaled, scale_window, squeezed
from warploom.runtime import Array

NUMBER_BASES = {"scale_a": "number_a", "scale_b": "number_b"}  # of scales given as numbers


def dot_request(
    arrays: Mapping[str, Array], number_a: bool, number_b: bool, out_dtype: Any
) -> Request:
    """`number_a` and `number_b` say which scales the call gave as Python numbers."""
    x, y = arrays["a"], arrays["b"]
    if not x.shape or not y.shape or x.shape[-1] != y.shape[-1]:
        raise Error(
            f"dot sums over the last axis, which `x` and `y` must share, and their shapes are "
            f"{x.shape} and {y.shape}."
        )
    rows, k = broadcast_shape(x.shape[:-1], y.shape[:-1]), x.shape[-1]
    if rows is None:
        raise Error(f"the shapes of `x` and `y`, {x.shape} and {y.shape}, do not broadcast.")
    result = output(arrays.get("d"), out_dtype, Strided.packed("d", f32, *rows))
    given = {role: expanded(window(role, arrays[role]), (*rows, k)) for role in "ab"}
    given["d"], modes = result, []
    for role, operand, is_number in ("scale_a", x, number_a), ("scale_b", y, number_b):
        mode, scale = _scale(role, arrays.get(role), operand, rows)
        if is_number:
            mode, scale = "tensor", expanded(Strided.packed(NUMBER_BASES[role], f32), rows)
        modes.append(mode)
        given |= {role: scale} if scale else {}

    operands, loops = collapsed(given, len(rows))
    operands |= {role: settled(operands[role], (1, 0)) for role in "ab"}
    operands["d"] = settled(operands["d"], (0,))
    unaligned = "".join(role for role in "ab" if not has_aligned_rows(operands[role], 1, [0]))
    (count,) = operands["d"].shape
    problem = Dot(count, k, x.dtype, y.dtype, result.dtype, modes[0], modes[1], unaligned)
    return Request(problem, operands, {"d": result}, loops)


def _scale(role: str, scale: Array | None, operand: Array, rows: Sizes) -> Scaled:
    """The scale of one operand of dot products, whose results have the shape `rows`."""
    given, own = scale_window(role, scale), operand.shape[:-1]
    if scale is None or given is None:
        return "none", None
    if own and given.shape in (own, (*own, 1)):
        return "row", expanded(replace(given, shape=own, strides=given.strides[: len(own)]), rows)
    if math.prod(given.shape) == 1:
        return "tensor", expanded(squeezed(given), rows)
    raise Error(
        f"`{scale.name}` has shape {scale.shape}, and `{operand.name}` has shape {operand.shape}. "
        f"A scale holds one element, or has the shape {own} or {(*own, 1)}: one for each row."
    )
