"""From a call's arrays to a problem and its operands, or to the reason that it is refused."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from warploom.errors import Error
from warploom.library import ACTIVATIONS, Strided
from warploom.library.operands import dense
from warploom.library.problem import check_choice
from warploom.library.request import (
    Request,
    addend,
    broadcast_shape,
    expanded,
    output,
    window,
)
from warploom.operators.matmul.factors import usual_output
from warploom.operators.matmul.scales import scale_window, squeezed
from warploom.operators.moe.problem import GroupedGradient, GroupedMatmul, Moe, MoeGradient
from warploom.runtime import Array
from warploom.tile.spec import SCALE_BLOCK

Arrays = Mapping[str, Array]


def product_request(
    arrays: Arrays, activation: str | None, fast_accumulate: bool, out_dtype: Any
) -> Request:
    sizes = match_sizes(arrays, a="M K", b="G K N", offsets="G")
    groups, m, n, k = (sizes[name] for name in "GMNK")
    operands = {name: window(name, arrays[name]) for name in ("a", "b", "offsets")}
    a, b = operands["a"], operands["b"]
    fresh = Strided.packed("d", usual_output(a.dtype), m, n // 2 if activation == "swiglu" else n)
    operands["d"] = d = output(arrays.get("d"), out_dtype, fresh)
    if "bias" in arrays:
        operands["bias"] = addend("bias", arrays["bias"], (groups, n))
    mode, scales = _scales(arrays, groups, m, n, k)
    scale_a, scale_b = (mode if name in scales else "none" for name in ("scale_a", "scale_b"))
    problem = GroupedMatmul(
        groups, m, n, k, a.dtype, b.dtype, d.dtype, not lies_along(b, 2), "bias" in arrays,
        activation, scale_a, scale_b, bool(fast_accumulate) and a.dtype.is_fp8 and mode != "block",
    )  # fmt: skip
    return Request(problem, operands | scales, {"d": d}, check=partial(_check_offsets, m))


def gradient_request(arrays: Arrays) -> Request:
    sizes = match_sizes(arrays, a="M K", b="M N", offsets="G")
    groups, m, n, k = (sizes[name] for name in "GMNK")
    dtype = _one_type(arrays, "a", "b", "d")
    operands = {name: window(name, arrays[name]) for name in ("a", "b", "offsets")}
    operands["d"] = d = output(arrays.get("d"), None, Strided.packed("d", dtype, groups, k, n))
    problem = GroupedGradient(groups, m, n, k, dtype)
    return Request(problem, operands, {"d": d}, check=partial(_check_offsets, m))


def layer_sizes(arrays: Arrays, activation: str) -> dict[str, int]:
    """T, E, top, H and I."""
    check_choice("activation", activation, ("swiglu", *ACTIVATIONS))
    width = "2I" if activation == "swiglu" else "I"
    sizes = match_sizes(
        arrays, x="T H", down="E H I", gate_up=f"E {width} H", experts="T top", weights="T top"
    )
    if sizes[width] != sizes["I"] * (2 if activation == "swiglu" else 1):
        raise Error(
            f"`gate_up` has shape {arrays['gate_up'].shape}. With swiglu it has twice as many rows "
            f"as `down` has columns, which is {sizes['I']}: the gates, and then the values."
        )
    return sizes


def layer_request(arrays: Arrays, activation: str) -> Request:
    sizes = layer_sizes(arrays, activation)
    dtype = _one_type(arrays, "x", "gate_up", "down", "d")
    operands = {name: window(name, array) for name, array in arrays.items() if name != "d"}
    fresh = Strided.packed("d", dtype, sizes["T"], sizes["H"])
    operands["d"] = d = output(arrays.get("d"), None, fresh)
    problem = Moe(
        sizes["T"], sizes["E"], sizes["top"], sizes["H"], sizes["I"], dtype, activation,
        lies_along(operands["gate_up"], 1), lies_along(operands["down"], 1),
    )  # fmt: skip
    return Request(problem, operands, {"d": d}, check=partial(check_experts, sizes["E"]))


def backward_request(arrays: Arrays, activation: str, *wanted: bool) -> Request:
    """`wanted` says whether to find `dx`, `dgate_up` and `ddown`."""
    inputs = {name: x for name, x in arrays.items() if name not in MoeGradient.outputs}
    forward = layer_request(inputs, activation)
    match_sizes(arrays, x="T H", dy="T H")
    _one_type(arrays, "x", "dy", "dx", "dgate_up", "ddown")
    flags: dict[str, Any] = dict(zip(MoeGradient.outputs, wanted, strict=False))
    problem = MoeGradient(**forward.problem.fields() | flags)
    operands, results = {name: forward.operands[name] for name in inputs}, {}
    for name in problem.wanted:
        like = operands[name]
        order = tuple(range(len(like.shape)))
        if len(order) == 3 and lies_along(like, 1):  # in any other layout autograd would copy it
            order = (0, 2, 1)
        fresh = dense(f"d{name}", like.dtype, like.shape, order)
        results[fresh.base] = output(arrays.get(fresh.base), None, fresh)
    return Request(problem, operands | results, results, check=forward.check)


def match_sizes(arrays: Arrays, **patterns: str) -> dict[str, int]:
    """The size of each name in the patterns, which have a name for each of an array's axes."""
    sizes: dict[str, int] = {}
    sources: dict[str, str] = {}
    for key, pattern in patterns.items():
        array, names = arrays[key], pattern.split()
        wanted = f"`{array.name}` has shape {array.shape}, and must be [{', '.join(names)}]"
        if len(array.shape) != len(names):
            raise Error(f"{wanted}.")
        for name, size in zip(names, array.shape, strict=True):
            source = sources.setdefault(name, array.name)
            if sizes.setdefault(name, size) != size:
                raise Error(f"{wanted}, where `{source}` makes {name} {sizes[name]}.")
    return sizes


def lies_along(stack: Strided, axis: int) -> bool:
    """Whether a stack of matrices is contiguous along this axis, 1 or 2, and not the other."""
    return stack.strides[axis] == 1 and stack.strides[3 - axis] != 1


def _one_type(arrays: Arrays, *names: str) -> Any:
    first, *others = (arrays[name] for name in names if name in arrays)
    for other in others:
        if other.dtype != first.dtype:
            raise Error(
                f"`{first.name}` is {first.dtype.long_name} and `{other.name}` is "
                f"{other.dtype.long_name}. Convert one of them."
            )
    return first.dtype


def _scales(arrays: Arrays, groups: int, m: int, n: int, k: int) -> tuple[str, dict[str, Strided]]:
    """Their mode, and the scales in its shapes. One number for many rows is repeated."""
    windows = {name: scale_window(name, arrays.get(name)) for name in ("scale_a", "scale_b")}
    given = {name: squeezed(scale) for name, scale in windows.items() if scale}
    k_blocks, n_blocks = math.ceil(k / SCALE_BLOCK), math.ceil(n / SCALE_BLOCK)
    by_row = {"scale_a": (m, 1), "scale_b": (groups, 1, n)}
    by_block = {"scale_a": (m, k_blocks), "scale_b": (groups, k_blocks, n_blocks)}

    def fits_rows(name: str) -> bool:
        shape, whole = given[name].shape, by_row[name]
        return len(shape) in (0, len(whole)) and broadcast_shape(shape, whole) == whole

    if all(map(fits_rows, given)):
        return "row", {name: expanded(scale, by_row[name]) for name, scale in given.items()}
    shapes = {name: arrays[name].shape for name in given}
    if shapes == by_block:
        return "block", {name: expanded(scale, by_block[name]) for name, scale in given.items()}
    raise Error(
        f"the scales have the shapes {shapes}. Each must hold one element, or have its shape in "
        f"{by_row}, or both must have those in {by_block}, one for each block. A vector's axis is "
        "never guessed."
    )


def _check_offsets(rows: int, arrays: Mapping[str, np.ndarray]) -> None:
    offsets = arrays["offsets"]
    lows = np.concatenate([[0], offsets[:-1]])
    for group in np.flatnonzero((offsets < lows) | (offsets > rows))[:1]:
        raise Error(
            f"`offsets[{group}]` is {offsets[group]}, and must be from {lows[group]} to {rows}. "
            "Each offset is a group's end, so they never fall, and never pass the rows of `a`."
        )


def check_experts(count: int, arrays: Mapping[str, np.ndarray]) -> None:
    experts = arrays["experts"]
    for token, choice in np.argwhere((experts < -1) | (experts >= count))[:1]:
        raise Error(
            f"`experts[{token}, {choice}]` is {experts[token, choice]}. There are {count} experts, "
            "numbered from 0, and -1 stands for none."
        )
