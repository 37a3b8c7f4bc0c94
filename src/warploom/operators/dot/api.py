"""The public function. It sorts its arguments into arrays, numbers and options."""

from collections.abc import Callable
from functools import partial
from typing import Any

from warploom.calls import perform
from warploom.library import FLOATS
from warploom.library.reference import Operands
from warploom.library.request import Signature, optional
from warploom.operators.dot.problem import Dot
from warploom.operators.dot.request import NUMBER_BASES, dot_request
from warploom.operators.matmul.api import given_scale, is_number

DOT = Signature(
    "dot",
    dot_request,
    inputs={"a": FLOATS, "b": FLOATS, "scale_a": optional(FLOATS), "scale_b": optional(FLOATS)},
    outputs={"d": FLOATS},
    numbers=tuple(NUMBER_BASES.values()),
    options=("scale_x_is_number", "scale_y_is_number", "out_dtype"),
    keywords={"a": "x", "b": "y", "scale_a": "scale_x", "scale_b": "scale_y", "d": "out"},
    torch="warploom.operators.dot.torch_op:call_dot",
)


def dot(
    x: Any,
    y: Any,
    *,
    scale_x: Any = None,
    scale_y: Any = None,
    out_dtype: Any = None,
    out: Any = None,
) -> Any:
    """The sums of `x * y` over the last axis, in float32 unless told otherwise.

    The other axes broadcast. A scale is one number, or float32 with one for each of its
    operand's rows.
    """
    factors, x_number, y_number = [1.0, 1.0], False, False
    if scale_x is not None and (x_number := is_number(scale_x)):
        factors[0], scale_x = float(scale_x), None
    if scale_y is not None and (y_number := is_number(scale_y)):
        factors[1], scale_y = float(scale_y), None
    return perform(DOT, (x, y, scale_x, scale_y, out), factors, (x_number, y_number, out_dtype))


def public_call(problem: Dot, operands: Operands, **options: Any) -> Callable[[], Any]:
    given = {
        "scale_x": given_scale(problem.scale_a, operands.get("scale_a")),
        "scale_y": given_scale(problem.scale_b, operands.get("scale_b")),
        "out": operands["d"],
    }
    return partial(dot, operands["a"], operands["b"], **given | options)
