"""From the arguments of `wl.linear` with a 4-bit weight to a request."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from warploom.errors import Error
from warploom.ir.dtypes import u8
from warploom.library import Strided
from warploom.library.axes import collapsed
from warploom.library.request import Request, addend, has_aligned_rows, output, settled, window
from warploom.operators.matmul.request import bias_vector
from warploom.operators.quantized.packing import GROUP_SIZES, Encoding, Format, Packed
from warploom.operators.quantized.problem import QuantizedLinear, ScaleMode
from warploom.runtime import Array


def linear_request(
    arrays: Mapping[str, Array],
    shape: tuple[int, ...],
    activation: str | None,
    epilogue: str | None,
    constant_weights: bool,
    out_dtype: Any,
    skip_product: bool = False,
) -> Request:
    """`shape` is the weight's. `skip_product` asks for a sum of no terms."""
    if len(shape) != 2:
        raise Error(f"`weight` has shape {shape}, and a linear layer's is [out, in]. Use moe.")
    encoding, weight = packed_operands(arrays, shape, constant=bool(constant_weights))
    options = activation, epilogue, out_dtype, skip_product
    return product_request(arrays, shape, encoding, weight, *options)


def product_request(
    arrays: Mapping[str, Array],
    shape: tuple[int, ...],
    encoding: Encoding,
    weight: Mapping[str, Strided],
    activation: str | None,
    epilogue: str | None = None,
    out_dtype: Any = None,
    skip_product: bool = False,
) -> Request:
    """Adds the other operands to those of a checked `weight`."""
    x = window("x", arrays["x"])
    (n, k), leading = shape, x.shape[:-1]
    if x.shape[-1:] != (k,):
        raise Error(
            f"cannot multiply `x` of shape {x.shape} by `weight` of shape {shape}: the inner sizes "
            "differ."
        )
    columns = n // 2 if activation == "swiglu" else n
    result = output(arrays.get("d"), out_dtype, Strided.packed("d", x.dtype, *leading, columns))
    by_token = {"x": x, "d": result}
    if "c" in arrays:
        by_token["c"] = addend("c", arrays["c"], result.shape)
    if "scale_a" in arrays:
        by_token["scale_a"] = _token_scales(arrays["scale_a"], leading)
    operands, loops = collapsed(by_token, len(leading))
    operands |= {name: settled(operands[name], (1, 0)) for name in {"x", "d", "c"} & {*operands}}
    operands |= weight
    if "order" in arrays:
        if arrays["order"].shape != (k,):
            raise Error(f"the weight's order has shape {arrays['order'].shape}, and K is {k}.")
        operands["order"] = window("order", arrays["order"])
    if "bias" in arrays:
        operands["bias"] = bias_vector(arrays["bias"], n, len(result.shape))
    if "scale_b" in arrays:
        operands["scale_b"] = _column_scales(arrays["scale_b"], n)
    if skip_product:
        k, operands = 0, _without_product(operands)
    problem = QuantizedLinear(
        operands["x"].shape[0],
        n,
        k,
        encoding.group_size,
        x.dtype,
        result.dtype,
        encoding.format,
        encoding.scale_dtype,
        encoding.zero_points,
        act_order="order" in operands,
        bias="bias" in operands,
        activation=activation,
        residual="c" in operands,
        scale_a=_mode(operands.get("scale_a")),
        scale_b=_mode(operands.get("scale_b")),
        epilogue=epilogue and str(epilogue),
        unaligned=not has_aligned_rows(operands["x"], 1, ()),
    )
    return Request(problem, operands, {"d": result}, loops)


def packed_operands(
    arrays: Mapping[str, Array], shape: tuple[int, ...], prefix: str = "", constant: bool = False
) -> tuple[Encoding, dict[str, Strided]]:
    """What a weight's arrays hold. They can pass through PyTorch's hands, so they are checked."""
    given = {name: arrays[name] for name in (prefix + f for f in Packed._fields) if name in arrays}
    scales, (*experts, n, k) = given[f"{prefix}scales"], shape
    for group_size in GROUP_SIZES:
        format: Format = "mxfp4" if scales.dtype == u8 else "int4"
        encoding = Encoding(format, group_size, scales.dtype, f"{prefix}zeros" in given)
        wanted = {x.base: x for x in encoding.arrays(math.prod(experts), n, k, prefix) if x}
        if all(_is_stored_as(given[name], view) for name, view in wanted.items()):
            return encoding, {name: replace(x, constant=constant) for name, x in wanted.items()}
    raise Error(f"these are not the packed arrays of a 4-bit weight of shape {shape}.")


def _is_stored_as(array: Array, view: Strided) -> bool:
    steps = zip(array.shape, array.strides, view.strides, strict=False)
    is_dense = all(size == 1 or own == wanted for size, own, wanted in steps)
    return array.shape == view.shape and is_dense and array.address % 16 == 0


def _token_scales(scale: Array, leading: tuple[int, ...]) -> Strided:
    if math.prod(scale.shape) == 1:
        return replace(window("scale_a", scale), shape=leading, strides=(0,) * len(leading))
    if scale.shape[-1] != 1:
        raise Error(
            f"`scale_a` has shape {scale.shape}. It must hold one element, or have the shape "
            f"{(*leading, 1)}: one for each row."
        )
    whole = addend("scale_a", scale, (*leading, 1))
    return replace(whole, shape=leading, strides=whole.strides[:-1])


def _column_scales(scale: Array, n: int) -> Strided:
    if math.prod(scale.shape) != 1 and scale.shape not in ((n, 1), (1, n)):
        raise Error(
            f"`scale_b` has shape {scale.shape}. It must hold one element, or have the shape "
            f"{(n, 1)}: one for each column of the result."
        )
    step = 0 if math.prod(scale.shape) == 1 else scale.strides[scale.shape.index(n)]
    return replace(window("scale_b", scale), shape=(n,), strides=(step,))


def _mode(scale: Strided | None) -> ScaleMode:
    return "none" if scale is None else "row" if scale.strides[0] else "tensor"


def _without_product(operands: Mapping[str, Strided]) -> dict[str, Strided]:
    kept = {name: x for name, x in operands.items() if name not in ("order", "scale_a", "scale_b")}
    for name in {"x", *Packed._fields} & kept.keys():
        first, _, *rest = kept[name].shape
        kept[name] = Strided.packed(name, kept[name].dtype, first, 0, *rest)
    return kept
