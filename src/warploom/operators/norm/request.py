"""From the arguments of a row operator to a request."""

from collections.abc import Mapping

from warploom.errors import Error
from warploom.ir.dtypes import DType
from warploom.library import Strided
from warploom.library.axes import along, inside, leading_axes, unit_axis
from warploom.library.request import Request, settled, window
from warploom.operators.norm.problem import Rows
from warploom.runtime import Array

_VECTORS = ("weight", "bias")
_MOST_BATCHES = 65535  # a grid's second dimension


def forward_request(kind: type[Rows], arrays: Mapping[str, Array]) -> Request:
    x = _checked(kind, arrays)
    names = ["y", "sum"] if "residual" in arrays else ["y"]
    results = {name: Strided.packed(name, x.dtype, *x.shape) for name in names}
    return _request(kind, arrays, results, backward=False, bias="bias" in arrays)


def backward_request(
    kind: type[Rows], arrays: Mapping[str, Array], dweight: DType | None, dbias: DType | None
) -> Request:
    """`dweight` and `dbias` are the types of those gradients, or None if one is not wanted."""
    x = _checked(kind, arrays)
    assert len(x.shape) == 2, "one launch must see every row, to sum the columns"
    results = {"dx": Strided.packed("dx", x.dtype, *x.shape)}
    for name, dtype in ("dweight", dweight), ("dbias", dbias):
        if dtype is not None:
            results[name] = Strided.packed(name, dtype, x.shape[-1])
    return _request(kind, arrays, results, backward=True, bias=dbias is not None)


def _checked(kind: type[Rows], arrays: Mapping[str, Array]) -> Array:
    x = arrays["x"]
    if not x.shape:
        raise Error(f"`x` has no dimensions, and {kind.op} works along the last one.")
    for name, array in arrays.items():
        wanted = x.shape[-1:] if name in _VECTORS else x.shape
        if array.shape != wanted:
            raise Error(
                f"`{array.name}` has shape {array.shape}, and for `x` of shape {x.shape} it must "
                f"have {wanted}."
            )
        if name not in _VECTORS and array.dtype != x.dtype:
            raise Error(
                f"`x` is {x.dtype.long_name} and `{array.name}` is {array.dtype.long_name}. "
                "Convert one of them."
            )
    return x


def _request(
    kind: type[Rows],
    arrays: Mapping[str, Array],
    results: dict[str, Strided],
    backward: bool,
    bias: bool,
) -> Request:
    """The kernels take [batch, rows, width], so that the heads of a fused QKV need one launch."""
    x, rank = arrays["x"], len(arrays["x"].shape) - 1
    operands = {name: window(name, array) for name, array in arrays.items()} | results
    matrices = {name: m for name, m in operands.items() if name.removeprefix("d") not in _VECTORS}
    unit = unit_axis(matrices.values())
    *loops, batch, rows = unit, unit, *leading_axes(matrices.values(), rank)
    if batch.extent > _MOST_BATCHES:
        loops, batch = [*loops, batch], unit
    loops = [loop for loop in loops if loop is not unit]
    for name, matrix in matrices.items():
        stacked = along(rows, inside(loops, matrix), rank)
        operands[name] = settled(stacked.with_axis(0, batch.extent, batch.strides[name]), (2, 1, 0))

    present = {"weight": "weight" in arrays, "residual": "residual" in arrays, "bias": bias}
    options = {name: value for name, value in present.items() if hasattr(kind, name)}
    problem = kind(batch.extent * rows.extent, x.shape[-1], x.dtype, backward, **options)
    return Request(problem, operands, results, tuple(loops))
