"""The float64 reference of a linear layer with a 4-bit weight."""

from collections.abc import Mapping
from typing import Any

from warploom.ir.dtypes import DType
from warploom.library.reference import Array, Expected, convert, namespace, roundoff
from warploom.operators.matmul.reference import finished, sum_error
from warploom.operators.quantized.packing import (
    BLOCK_K,
    E2M1_VALUES,
    SYMMETRIC_ZERO,
    Encoding,
    Packed,
    place_of,
)
from warploom.operators.quantized.problem import QuantizedLinear


def reference(
    problem: QuantizedLinear, inputs: Mapping[str, Array], alpha: float, **options: Any
) -> dict[str, Expected]:
    packed = Packed(inputs["codes"], inputs["scales"], inputs.get("zeros"))
    x, weight = inputs["x"], unpacked(problem.encoding, packed, problem.n, problem.k)[0]
    if problem.act_order:
        x = x[:, inputs["order"]]
    if "scale_a" in inputs:
        x = x * inputs["scale_a"][:, None]
    if "scale_b" in inputs:
        weight = weight * inputs["scale_b"][:, None]
    squares = (x * x).sum(-1)[:, None] * (weight * weight).sum(-1)
    sizes = abs(alpha) * (squares / max(problem.k, 1)) ** 0.5
    error = product_error(problem.k, problem.dtype)
    return finished(problem, alpha * (x @ weight.T), sizes, error, inputs, **options)


def product_error(depth: int, dtype: DType) -> float:
    """As `sum_error`, where each weight may first be rounded to `dtype`."""
    return sum_error(depth, dtype) + 3 * roundoff(dtype)


def unpacked_codes(codes: Array, n: int, k: int) -> Array:
    """Each weight's code from 0 to 15, as [E, N, K]."""
    xp = namespace(codes)
    word, nibble = place_of(xp.arange(BLOCK_K, device=codes.device, dtype=xp.int32))
    blocks = codes[:, :, :n][..., word] >> 4 * nibble & 0xF
    return blocks.swapaxes(1, 2).reshape(len(codes), n, codes.shape[1] * BLOCK_K)[..., :k]


def unpacked(encoding: Encoding, packed: Packed, n: int, k: int) -> Array:
    """The weight in float64, as [E, N, K]."""
    xp, device = namespace(packed.codes), packed.codes.device
    group = xp.arange(k, device=device) // encoding.group_size

    def for_each_weight(table: Array) -> Array:
        return convert(table, xp.float64).swapaxes(1, 2)[:, :n][..., group]

    codes, scales = unpacked_codes(packed.codes, n, k), for_each_weight(packed.scales)
    if encoding.format == "mxfp4":
        signed = [*E2M1_VALUES, *(-value for value in E2M1_VALUES)]
        return xp.asarray(signed, dtype=xp.float64, device=device)[codes] * 2.0 ** (scales - 127)
    zeros = SYMMETRIC_ZERO if packed.zeros is None else for_each_weight(packed.zeros)
    return (codes - zeros) * scales
