"""Attention in float64, a few rows at a time, so that long sequences fit."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from warploom.library.reference import Array, Expected, convert, namespace, roundoff
from warploom.operators.attention.problem import Attention

_MOST_SCORES = 2**25
_SCORE_ERROR = 2.0**-21  # of a float32 score, relative to the sizes that went into it
_TANH_ERROR = 2.0**-10


class QueryBlock(NamedTuple):
    """Some queries of one sequence, for the heads that share one head of keys.

    `rows` indexes them in `q` and its like, and `columns` their keys in `k` and `v`.
    """

    rows: tuple[int, slice, slice]
    columns: tuple[Array | int, int, Array | slice]
    q: Array  # [heads, queries, width]
    k: Array  # [keys, width]
    v: Array
    scores: Array  # capped and masked: [heads, queries, keys]
    weights: Array
    lse: Array
    score_error: Array  # the most that float32 arithmetic changes a score of each row


def reference(
    problem: Attention, inputs: Mapping[str, Array], scale: float, softcap: float
) -> dict[str, Expected]:
    q, xp = inputs["q"], namespace(inputs["q"])
    shape = (*q.shape[:3], problem.v_width)
    out, out_limits = (xp.zeros(shape, dtype=q.dtype, device=q.device) for _ in range(2))
    lse, lse_limits = xp.zeros_like(q[..., 0]), xp.zeros_like(q[..., 0])
    for block in blocks(problem, inputs, scale, softcap):
        out[block.rows], lse[block.rows] = block.weights @ block.v, block.lse
        # The weights are rounded to the operands' type; in float16 the least become 0.
        relative = 1.5 * roundoff(problem.dtype) + 2 * block.score_error[..., None]
        out_limits[block.rows] = (relative * block.weights + 2.0**-25) @ abs(block.v)
        lse_limits[block.rows] = 2 * block.score_error + 1e-5
    found = {"o": Expected(out, out_limits), "lse": Expected(lse, lse_limits)}
    return found if problem.lse else {"o": found["o"]}


def blocks(
    problem: Attention, inputs: Mapping[str, Array], scale: float, softcap: float
) -> Iterator[QueryBlock]:
    """Every query once. Packed ones outside the offsets have no keys."""
    xp, device = namespace(inputs["q"]), inputs["q"].device
    for sequence, start, queries, (key_batch, tokens), keys in _sequences(problem, inputs):
        height = max(1, _MOST_SCORES // max(1, keys * problem.group))
        for kv_head in range(problem.kv_heads):
            heads = slice(kv_head * problem.group, (kv_head + 1) * problem.group)
            columns = key_batch, kv_head, tokens
            k, v = inputs["k"][columns], inputs["v"][columns]
            for first in range(0, queries, height):
                end = min(first + height, queries)
                batch = 0 if problem.packed_queries else sequence
                rows = batch, heads, slice(start + first, start + end)
                q = inputs["q"][rows]
                scores = scale * (q @ k.T)
                sizes = scale * (abs(q) @ abs(k).T) * _SCORE_ERROR
                if problem.softcap:
                    scores = softcap * xp.tanh(scores / softcap)
                    sizes = sizes + _TANH_ERROR * abs(scores)
                if problem.mask:
                    whole = (problem.batch, problem.heads, problem.queries, problem.keys)
                    mask = xp.broadcast_to(inputs["mask"], whole)[rows][..., :keys]
                    is_added = problem.mask == "additive"
                    scores = scores + mask if is_added else xp.where(mask, scores, -math.inf)
                place = xp.arange(first, end, device=device)[:, None] + (keys - queries)
                distance = xp.arange(keys, device=device) - place
                for sign, side in zip((-1, 1), problem.window, strict=True):
                    if side is not None:
                        scores = xp.where(sign * distance <= side, scores, -math.inf)
                sinks = inputs["sinks"][heads, None] if problem.sinks else -math.inf
                weights, lse = _softmax(scores, sinks)
                finite = xp.where(xp.isinf(scores), 0, scores)
                errors = weights * (sizes + _SCORE_ERROR * abs(finite))
                yield QueryBlock(
                    rows, columns, q, k, v, scores, weights, lse, errors.sum(-1).clip(None, 1)
                )


def _softmax(scores: Array, sinks: Array) -> tuple[Array, Array]:
    xp = namespace(scores)
    sink = (xp.zeros_like(scores.sum(-1)) + sinks)[..., None]
    logits = xp.concatenate([scores, sink], -1)
    peak = xp.amax(logits, -1)[..., None]
    is_empty = peak == -math.inf
    weights = xp.exp(logits - xp.where(is_empty, 0, peak))
    total = xp.where(is_empty, 1, weights.sum(-1)[..., None])
    return (weights / total)[..., :-1], (peak + xp.log(total))[..., 0]


def _sequences(
    problem: Attention, inputs: Mapping[str, Array]
) -> Iterator[tuple[int, int, int, tuple[Array | int, Array | slice], int]]:
    """Each one's number, first query, count of queries, place of its keys, and count of keys."""
    xp, device = namespace(inputs["q"]), inputs["q"].device
    names = ("cu_seqlens_q", "cu_seqlens_k", "cache_seqlens")
    query_edges, key_edges, lengths = (inputs[n].tolist() if n in inputs else None for n in names)
    for sequence in range(problem.batch):
        start, end = query_edges[sequence : sequence + 2] if query_edges else (0, problem.queries)
        keys = lengths[sequence] if lengths else problem.keys
        place: tuple[Array | int, Array | slice] = sequence, slice(keys)
        if key_edges:
            keys = key_edges[sequence + 1] - key_edges[sequence]
            place = 0, slice(*key_edges[sequence : sequence + 2])
        elif problem.page_size:
            tokens = xp.arange(keys, device=device)
            pages = convert(inputs["page_table"][sequence], xp.int64)
            place = pages[tokens // problem.page_size], tokens % problem.page_size
        yield sequence, start, end - start, place, keys
    if query_edges:
        for start, end in (0, query_edges[0]), (query_edges[-1], problem.queries):
            yield 0, start, end - start, (0, slice(0)), 0
