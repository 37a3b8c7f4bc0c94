"""Checks a call of attention, and states it as a problem."""

import functools
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from warploom.errors import Error
from warploom.ir.dtypes import boolean, f32
from warploom.library import Strided
from warploom.library.operands import dense
from warploom.library.request import Request, broadcast_shape, expanded, output, window
from warploom.operators.attention.problem import MAX_TOKENS, MAX_WIDTH, Attention
from warploom.runtime import Array


def request(
    arrays: Mapping[str, Array], causal: bool, sides: Any, has_softcap: bool, return_lse: bool
) -> Request:
    given = {name: window(name, array) for name, array in arrays.items()}
    problem = problem_of(given, causal, sides, has_softcap, return_lse)
    q = given["q"]
    results = {"o": output(arrays.get("o"), None, laid_like("o", q, problem.v_width))}
    if results["o"].dtype != q.dtype:
        raise Error(f"`out` must be {q.dtype.long_name}, as `q` is.")
    if return_lse:
        results["lse"] = Strided.packed("lse", f32, *q.shape[:-1])
    operands = as_operands(problem, given | results)
    return Request(problem, operands, results, check=functools.partial(check_indices, problem))


def laid_like(name: str, like: Strided, width: int) -> Strided:
    """A result with rows of that width, whose other axes lie in memory as those of `like` do."""
    order = (*sorted(range(len(like.shape) - 1), key=lambda axis: -abs(like.strides[axis])), -1)
    return dense(name, like.dtype, (*like.shape[:-1], width), order)


def problem_of(
    given: Mapping[str, Strided], causal: bool, sides: Any, has_softcap: bool, lse: bool
) -> Attention:
    _check_combination(given)
    q, k, v = (_with_batch(given[name]) for name in "qkv")
    batch = given["cu_seqlens_q"].shape[0] - 1 if "cu_seqlens_q" in given else q.shape[0]
    _check_heads(given, q, k, v)
    keys, page_size = k.shape[2], None
    if "page_table" in given:
        table, page_size = given["page_table"].shape, k.shape[2]
        if len(table) != 2 or table[0] != batch or page_size == 0:
            raise Error(
                f"`page_table` has shape {table} and pages hold {page_size} keys. It must be "
                f"[{batch}, pages of a sequence], and a page must hold at least one."
            )
        keys = table[1] * page_size
    elif "cu_seqlens_k" not in given and k.shape[0] != batch:
        raise Error(f"there are {batch} sequences of queries, and `k` has {k.shape[0]}.")
    for name, shape in [
        ("cache_seqlens", (batch,)),
        ("cu_seqlens_k", (batch + 1,)),
        ("sinks", (q.shape[1],)),
    ]:
        if name in given and given[name].shape != shape:
            raise Error(f"`{name}` has shape {given[name].shape}, and must have {shape}.")
    mask, whole = given.get("mask"), (batch, *q.shape[1:3], keys)
    if mask and broadcast_shape(mask.shape, whole) != whole:
        raise Error(f"`mask` has shape {mask.shape}, which does not broadcast to {whole}.")
    left, right = checked_window(sides)
    return Attention(
        batch,
        heads=q.shape[1],
        kv_heads=k.shape[1],
        queries=q.shape[2],
        keys=keys,
        width=q.shape[3],
        dtype=q.dtype,
        value_width=v.shape[3],
        causal=bool(causal),
        left=left,
        right=right,
        softcap=has_softcap,
        mask=None if mask is None else "boolean" if mask.dtype is boolean else "additive",
        sinks="sinks" in given,
        lengths="cache_seqlens" in given,
        page_size=page_size,
        packed_queries="cu_seqlens_q" in given,
        packed_keys="cu_seqlens_k" in given,
        lse=bool(lse),
    )


def as_operands(problem: Attention, arrays: Mapping[str, Strided]) -> dict[str, Strided]:
    """The caller's arrays, with the axes that the problem's operands have."""
    operands = dict(arrays)
    for name, wanted in problem.operands().items():
        if name == "mask":
            whole = (problem.batch, problem.heads, problem.queries, problem.keys)
            operands[name] = expanded(arrays[name], whole)
        elif len(arrays[name].shape) < len(wanted.shape):
            operands[name] = _unpacked(arrays[name])
    return operands


def check_indices(problem: Attention, arrays: Mapping[str, np.ndarray]) -> None:
    """For host arrays. On a device nothing reads them back, and the kernels clamp them."""
    for name, total in ("cu_seqlens_q", problem.queries), ("cu_seqlens_k", problem.keys):
        if name in arrays and (np.diff(arrays[name], prepend=0, append=total) < 0).any():
            raise Error(f"`{name}` must never fall, and must lie from 0 to the {total} tokens.")
    lengths = arrays.get("cache_seqlens", np.full(problem.batch, problem.keys))
    if ((lengths < 0) | (lengths > problem.keys)).any():
        raise Error(f"`cache_seqlens` must lie from 0 to {problem.keys}, a sequence's room.")
    if problem.page_size:
        table, pages = arrays["page_table"], len(arrays["k"])
        used = table[np.arange(table.shape[1]) * problem.page_size < lengths[:, None]]
        if len(bad := used[(used < 0) | (used >= pages)]):
            raise Error(f"`page_table` names page {bad[0]}, and `k` has {pages} pages.")


def _check_combination(given: Mapping[str, Strided]) -> None:
    packed_queries, packed_keys = "cu_seqlens_q" in given, "cu_seqlens_k" in given
    if packed_keys and not packed_queries:
        raise Error("`cu_seqlens_k` needs `cu_seqlens_q`: packed keys go with packed queries.")
    for name in "cache_seqlens", "page_table":
        if packed_keys and name in given:
            raise Error(f"`{name}` is for a cache, whose lengths are not `cu_seqlens_k`'s to give.")
    if packed_queries and "mask" in given:
        raise Error("packed sequences take no `mask`. Use `causal` or `window`, or pad them.")
    if packed_queries and (len(shape := given["cu_seqlens_q"].shape) != 1 or not shape[0]):
        raise Error(f"`cu_seqlens_q` has shape {shape}, and must be [sequences + 1].")
    for name, is_packed in zip("qkv", (packed_queries, packed_keys, packed_keys), strict=True):
        axes = "tokens, heads, width" if is_packed else "batch, heads, tokens, width"
        if len(given[name].shape) != 4 - is_packed:
            raise Error(f"`{name}` has shape {given[name].shape}, and must be [{axes}].")


def _check_heads(given: Mapping[str, Strided], q: Strided, k: Strided, v: Strided) -> None:
    shapes = ", ".join(f"`{name}` is {given[name].shape}" for name in "qkv")
    if not q.dtype == k.dtype == v.dtype:
        types = ", ".join(x.dtype.long_name for x in (q, k, v))
        raise Error(f"`q`, `k` and `v` must be of one type, and they are {types}.")
    if k.shape[:3] != v.shape[:3] or q.shape[3] != k.shape[3]:
        raise Error(f"`k` must have the width of `q`, and otherwise the shape of `v`: {shapes}.")
    if not k.shape[1] or q.shape[1] % k.shape[1]:
        raise Error(f"the heads of `q` must be a multiple of those of `k`: {shapes}.")
    for name, width in ("q", q.shape[3]), ("v", v.shape[3]):
        if width % 8 or not 0 < width <= MAX_WIDTH:
            raise Error(
                f"`{name}` has a width of {width}. Widths are multiples of 8, up to {MAX_WIDTH}."
            )


def checked_window(sides: Any) -> tuple[int | None, int | None]:
    if sides is None:
        return None, None
    is_pair = isinstance(sides, tuple) and len(sides) == 2
    if not is_pair or not all(
        side is None or (isinstance(side, numbers.Integral) and int(side) >= 0) for side in sides
    ):
        raise Error(
            f"`window` is (left, right), not {sides!r}. Each is a count of keys, from 0, or None "
            "for no limit."
        )
    left, right = (None if side is None or side >= MAX_TOKENS else int(side) for side in sides)
    return left, right


def _with_batch(array: Strided) -> Strided:
    return _unpacked(array) if len(array.shape) == 3 else array


def _unpacked(array: Strided) -> Strided:
    """From [tokens, heads, ...] to [1, heads, tokens, ...]."""
    return array.permuted(1, 0, *range(2, len(array.shape))).with_axis(0, 1)
