"""From the arguments of matmul and linear to a request."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from warploom.errors import Error
from warploom.library import Strided
from warploom.library.axes import Axis, along, inside, joined, leading_axes, unit_axis
from warploom.library.request import (
    Request,
    Sizes,
    addend,
    broadcast_shape,
    expanded,
    has_aligned_rows,
    output,
    settled,
    window,
    with_unit_axis,
)
from warploom.operators.matmul.factors import usual_output
from warploom.operators.matmul.problem import Matmul
from warploom.operators.matmul.scales import product_scales
from warploom.runtime import Array

_HAVE_ROWS = ("a", "c", "d", "z", "scale_a")


def product_request(
    linear: bool,
    arrays: Mapping[str, Array],
    activation: str | None,
    epilogue: str | None,
    fast_accumulate: bool,
    constant_weights: bool,
    out_dtype: Any,
    training: str | None = None,
    skip_product: bool = False,
) -> Request:
    """For `linear`, "b" is a weight, [N, K]. `skip_product` asks for a sum of no terms."""
    a, b = window("a", arrays["a"]), window("b", arrays["b"], bool(constant_weights))
    batch = _checked_batch(linear, arrays["a"], arrays["b"])
    has_rows, has_columns = len(a.shape) > 1, len(b.shape) > 1
    a = a if has_rows else with_unit_axis(a, 0)
    b = with_unit_axis(b, 1) if not has_columns else b.permuted(1, 0) if linear else b
    (m, k), n = a.shape[-2:], b.shape[-1]
    columns = n // 2 if activation == "swiglu" else n
    shape = (*batch, *[m] * has_rows, *[columns] * has_columns)

    def as_matrices(operand: Strided) -> Strided:
        operand = operand if has_columns else with_unit_axis(operand, -1)
        return operand if has_rows else with_unit_axis(operand, -2)

    scales = (arrays.get("scale_a"), arrays.get("scale_b"))
    (mode_a, scale_a), (mode_b, scale_b) = product_scales(*scales, batch, (m, n, k), linear)
    if skip_product:
        k, mode_a, scale_a, mode_b, scale_b = 0, "none", None, "none", None
        a, b = replace(a, shape=(*a.shape[:-1], 0)), replace(b, shape=(*b.shape[:-2], 0, n))
    result = output(arrays.get("d"), out_dtype, Strided.packed("d", usual_output(a.dtype), *shape))
    results = {"d": result}
    if training == "forward":
        results["z"] = output(
            arrays.get("z"), result.dtype, Strided.packed("z", result.dtype, *shape)
        )
    given = {
        "a": expanded(a, (*batch, m, k)),
        "b": expanded(b, (*batch, k, n)),
        "d": as_matrices(result),
        "c": as_matrices(addend("c", arrays["c"], shape)) if "c" in arrays else None,
        "z": as_matrices(results["z"]) if "z" in results else None,
        "scale_a": scale_a,
        "scale_b": scale_b,
    }
    operands, loops = _collapsed({role: x for role, x in given.items() if x}, len(batch))
    if "bias" in arrays:
        operands["bias"] = bias_vector(arrays["bias"], n, len(shape))
    elif _is_column_major(operands["d"]) and activation != "swiglu" and mode_a != "block":
        operands, mode_a, mode_b = _transposed(operands), mode_b, mode_a

    trans_a = _is_column_major(operands["a"])
    trans_b = not _is_column_major(operands["b"].permuted(0, 2, 1))
    inner = {"a": 1 if trans_a else 2, "b": 1 if trans_b else 2, "d": 2, "c": 2, "z": 2}
    for role in inner.keys() & operands.keys():
        operands[role] = settled(operands[role], (inner[role], 3 - inner[role], 0))
    count, m, k = operands["a"].shape
    problem = Matmul(
        m=m,
        n=operands["b"].shape[2],
        k=k,
        batch=count,
        a=operands["a"].dtype,
        b=operands["b"].dtype,
        out=result.dtype,
        trans_a=trans_a,
        trans_b=trans_b,
        bias="bias" in operands,
        activation=activation,
        residual="c" in operands and not training,
        scale_a=mode_a,
        scale_b=mode_b,
        fast_accumulate=bool(fast_accumulate) and a.dtype.is_fp8,
        epilogue=epilogue and str(epilogue),
        unaligned="".join(r for r in "abd" if not has_aligned_rows(operands[r], inner[r], [0])),
        training=training,
    )
    return Request(problem, operands, results, loops)


def _checked_batch(linear: bool, a: Array, b: Array) -> Sizes:
    for array in (a, b):
        if not array.shape:
            raise Error(f"`{array.name}` has no dimensions, and a product needs at least one.")
    if linear and len(b.shape) > 2:
        raise Error(f"`weight` has shape {b.shape}, and a linear layer's is [out, in]. Use matmul.")
    depth = b.shape[-1 if linear or len(b.shape) == 1 else -2]
    both = f"`{a.name}` of shape {a.shape} by `{b.name}` of shape {b.shape}"
    if a.shape[-1] != depth:
        raise Error(f"cannot multiply {both}: the inner sizes, {a.shape[-1]} and {depth}, differ.")
    batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
    if batch is None:
        raise Error(f"cannot multiply {both}: their batch dimensions do not broadcast.")
    return batch


def bias_vector(bias: Array, n: int, rank: int) -> Strided:
    *leading, last = (1, *bias.shape)
    if last not in (1, n) or set(leading) != {1} or len(bias.shape) > max(rank, 1):
        raise Error(
            f"`bias` has shape {bias.shape}, and it must hold one value for each of the {n} "
            "columns. Pass any other addend as `c`."
        )
    step = bias.strides[-1] if last > 1 else int(n == 1)
    return replace(window("bias", bias), shape=(n,), strides=(step,))


def _collapsed(
    given: Mapping[str, Strided], rank: int
) -> tuple[dict[str, Strided], tuple[Axis, ...]]:
    """The operands with one batch dimension, and the loops that the others become.

    A batch that shares its B becomes more rows, as in a linear layer on [batch, tokens, features].
    """
    steps = {x.base: x.strides[-2] if role in _HAVE_ROWS else 0 for role, x in given.items()}
    rows = Axis(given["a"].shape[-2], steps)
    axes: list[Axis] = []
    for axis in reversed(leading_axes(given.values(), rank)):
        shares_b = not axis.strides["b"] and not axis.strides.get("scale_b")
        if shares_b and (longer := joined(rows, axis)):
            rows = longer
        else:
            axes.insert(0, axis)
    *loops, batch = axes or [unit_axis(given.values())]
    operands = {}
    for role, whole in given.items():
        x = inside(loops, whole)
        if role in _HAVE_ROWS:
            x = along(rows, x, rank + 1)
        operands[role] = along(batch, x, len(x.shape) - 2)
    return operands, tuple(loops)


def _is_column_major(matrices: Strided) -> bool:
    """Whether only the columns are contiguous. A single row or column counts as row-major."""
    (_, rows, columns), (_, down, across) = matrices.shape, matrices.strides
    return down == 1 and across != 1 and rows > 1 and columns > 1


def _transposed(operands: Mapping[str, Strided]) -> dict[str, Strided]:
    """The operands of B.T @ A.T, whose output is row-major where this one's is column-major."""
    partners = {"a": "b", "b": "a", "scale_a": "scale_b", "scale_b": "scale_a"}
    return {partners.get(role, role): x.permuted(0, 2, 1) for role, x in operands.items()}
