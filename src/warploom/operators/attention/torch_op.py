"""`attention` in PyTorch."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from warploom.calls.torch_ops import Arguments, Gradient, Gradients, TorchOp, is_direct, refuse_out
from warploom.errors import Error
from warploom.operators.attention import api
from warploom.operators.attention.gradient.api import attention_gradient
from warploom.operators.attention.problem import Attention
from warploom.operators.attention.request import checked_window

_PARAMETERS = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask=None, Tensor? sinks=None, "
    "Tensor? cache_seqlens=None, Tensor? page_table=None, Tensor? cu_seqlens_q=None, "
    "Tensor? cu_seqlens_k=None, float? scale=None, float? softcap=None, bool causal=False, "
    "int? left=None, int? right=None"
)
_RESULTS = ("o", "lse", "do", "dlse")


def attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """`wl.attention`, with its options but for `out`."""
    refuse_out(options)
    if is_direct((q, k, v, *options.values())):
        return api.attention(q, k, v, **options)
    return call_attention(q, k, v, **options)


def call_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    window: Any = None,
    return_lse: bool = False,
    has_softcap: bool = True,
    **options: Any,
) -> Any:
    """Where `wl.attention` sends a call that autograd or a tracer must see."""
    if not has_softcap:  # `wl.attention` always passes a number
        del options["softcap"]
    sides = checked_window(tuple(window) if isinstance(window, list) else window)
    options["left"], options["right"] = sides
    tensors = [x for x in (q, k, v, options.get("sinks")) if isinstance(x, Tensor)]
    if return_lse:
        return ATTENTION_AND_LSE(q, k, v, **options)
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        return ATTENTION_AND_LSE(q, k, v, **options)[0]
    return ATTENTION(q, k, v, **options)


def _by_name(arguments: Sequence[Any]) -> Arguments:
    """The schema's arguments, as the plain operator takes them."""
    *others, left, right = arguments
    return dict(zip(ATTENTION.names, others, strict=False), window=(left, right))


def _forward(return_lse: bool, *arguments: Any) -> Any:
    return api.attention(**_by_name(arguments), return_lse=return_lse)


def _gradient(*arguments: Any) -> list[Tensor]:
    results = dict(zip(_RESULTS, arguments, strict=False))
    return list(attention_gradient(**results, **_by_name(arguments[len(_RESULTS) :])))


def _empty_like(like: Tensor, width: int) -> Tensor:
    """With its leading axes in the order in which they lie in `like`."""
    order = sorted(range(like.ndim - 1), key=lambda axis: -like.stride(axis))
    shape, order = (*like.shape[:-1], width), [*order, like.ndim - 1]
    return torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)


def _fake_output(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    return _empty_like(q, v.shape[-1])


def _fake_pair(q: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return _fake_output(q, *others), q.new_empty(q.shape[:-1], dtype=torch.float32)


def _fake_gradient(*arguments: Any) -> list[Tensor]:
    q, k, v, _, sinks, *_ = arguments[len(_RESULTS) :]
    return [_empty_like(x, x.shape[-1]) for x in (q, k, v, sinks) if x is not None]


def _keep(given: Arguments, result: tuple[Tensor, Tensor], wanted: set[str]) -> Arguments:
    return given | {"o": result[0], "lse": result[1]}


def _backward(
    kept: Arguments, wanted: set[str], do: Tensor | None, dlse: Tensor | None = None
) -> Gradients:
    if "mask" in wanted:
        raise Error("attention has no gradient for its `mask`. Detach it, or use PyTorch's SDPA.")
    if "lse" not in kept:  # the call was traced when it needed no gradient
        kept = _keep(kept, ATTENTION_AND_LSE(**kept), wanted)
    do = torch.zeros_like(kept["o"]) if do is None else do
    found = ATTENTION_GRADIENT(do=do, dlse=dlse, **kept)
    return dict(zip(("q", "k", "v", "sinks"), found, strict=False))


def _refuse_second_derivative(*_: Any) -> Gradients:
    raise Error("attention has no second derivative. Use SDPA's math backend here.")


def _flops(key_products: int, value_products: int, *shapes: Any, out_shape: Any) -> int:
    """Of the pairs that the window leaves. Packed sequences count as being of one length."""
    given = dict(zip(ATTENTION.names, shapes[-len(ATTENTION.names) :], strict=True))
    q, k, v, offsets, pages = (given[n] for n in ("q", "k", "v", "cu_seqlens_q", "page_table"))
    count = max(offsets[0] - 1, 1) if offsets else 1
    queries = -(-q[0] // count) if offsets else q[2]
    keys = -(-k[0] // count) if given["cu_seqlens_k"] else k[2] * (pages[1] if pages else 1)
    sides = {name: given[name] for name in ("causal", "left", "right")}
    pairs = Attention(1, 1, 1, int(queries), int(keys), 8, **sides).visible_pairs
    heads = count * q[1] if offsets else math.prod(q[:2])
    return 2 * heads * pairs * (key_products * q[-1] + value_products * v[-1])


ATTENTION = TorchOp(
    f"attention({_PARAMETERS}) -> Tensor",
    partial(_forward, False),
    _fake_output,
    gradient=Gradient(lambda given, result, wanted: given, _backward),
    autocast=("q", "k", "v"),
    flops=partial(_flops, 1, 1),
    exact_strides=True,
)
ATTENTION_AND_LSE = TorchOp(
    f"attention_and_lse({_PARAMETERS}) -> (Tensor, Tensor)",
    partial(_forward, True),
    _fake_pair,
    gradient=Gradient(_keep, _backward),
    autocast=("q", "k", "v"),
    flops=partial(_flops, 1, 1),
    exact_strides=True,
)
ATTENTION_GRADIENT = TorchOp(
    f"attention_gradient(Tensor o, Tensor lse, Tensor do, Tensor? dlse, {_PARAMETERS}) -> Tensor[]",
    _gradient,
    _fake_gradient,
    gradient=Gradient(lambda given, result, wanted: {}, _refuse_second_derivative),
    flops=partial(_flops, 3, 2),
    exact_strides=True,
)
