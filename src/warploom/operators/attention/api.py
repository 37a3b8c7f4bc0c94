"""The public function. It sorts its arguments into arrays, numbers and options."""

import numbers
from collections.abc import Callable
from functools import partial
from typing import Any

from warploom.calls import perform
from warploom.errors import Error
from warploom.ir.dtypes import boolean, f32
from warploom.library.problem import HALVES, INDICES
from warploom.library.reference import Operands
from warploom.library.request import Signature, optional
from warploom.operators.attention.problem import Attention
from warploom.operators.attention.request import request

INDEX_ARRAYS = ("cache_seqlens", "page_table", "cu_seqlens_q", "cu_seqlens_k")
_FACTOR_LIMITS = 1e-18, 1e18  # so that their quotient is a normal float32

ATTENTION = Signature(
    "attention",
    request,
    inputs={
        **dict.fromkeys("qkv", HALVES),
        "mask": optional((boolean, *HALVES, f32)),
        "sinks": optional((*HALVES, f32)),
        **dict.fromkeys(INDEX_ARRAYS, optional(INDICES)),
    },
    outputs={"o": HALVES, "lse": (f32,)},
    numbers=("scale", "softcap"),
    options=("causal", "window", "has_softcap", "return_lse"),
    keywords={"o": "out"},
    torch="warploom.operators.attention.torch_op:call_attention",
)


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    mask: Any = None,
    sinks: Any = None,
    cache_seqlens: Any = None,
    page_table: Any = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    return_lse: bool = False,
    out: Any = None,
) -> Any:
    """`softmax(scale * q @ k.T) @ v` for each head, on [batch, heads, tokens, width].

    `k` and `v` may have fewer heads, and `v` another width. With `causal`, the last query sees
    the last key. A query that sees no key gives zeros. docs/attention.md has every option.
    """
    indices = cache_seqlens, page_table, cu_seqlens_q, cu_seqlens_k
    sides = tuple(window) if isinstance(window, list) else window
    options = causal, sides, softcap is not None, return_lse
    arrays = q, k, v, mask, sinks, *indices, out, None
    return perform(ATTENTION, arrays, factors(q, scale, softcap), options)


def factors(q: Any, scale: float | None, softcap: float | None) -> list[float]:
    """The numbers of a call, checked."""
    return [
        _default_scale(q) if scale is None else _positive("scale", scale),
        1.0 if softcap is None else _positive("softcap", softcap),
    ]


def public_call(problem: Attention, operands: Operands, **options: Any) -> Callable[[], Any]:
    def as_given(name: str, is_packed: bool) -> Any:
        return operands[name][0].swapaxes(0, 1) if is_packed else operands[name]

    q, out = (as_given(name, problem.packed_queries) for name in "qo")
    k, v = (as_given(name, problem.packed_keys) for name in "kv")
    given = {name: operands[name] for name in ("mask", "sinks", *INDEX_ARRAYS) if name in operands}
    given |= {"causal": problem.causal, "window": (problem.left, problem.right), "out": out}
    given |= {"softcap": problem.numbers()["softcap"]} if problem.softcap else {}
    call = partial(attention, q, k, v, return_lse=problem.lse, **given | options)
    if not problem.lse:
        return call

    def call_and_keep_lse() -> None:
        as_given("lse", problem.packed_queries)[...] = call()[1]

    return call_and_keep_lse


def _default_scale(q: Any) -> float:
    shape = getattr(q, "shape", None)  # if there is none, `perform` says what `q` should be
    return shape[-1] ** -0.5 if shape and shape[-1] else 1.0


def _positive(name: str, value: Any) -> float:
    least, most = _FACTOR_LIMITS
    if not isinstance(value, numbers.Real) or not least <= float(value) <= most:
        raise Error(f"`{name}` must be a positive number from {least} to {most}, not {value!r}.")
    return float(value)
