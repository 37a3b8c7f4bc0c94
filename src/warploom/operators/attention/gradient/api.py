"""The call of the backward pass, and its check."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from warploom.calls import perform
from warploom.errors import Error
from warploom.ir.dtypes import f32
from warploom.library.problem import HALVES
from warploom.library.reference import Operands
from warploom.library.request import Request, Signature, optional, output, window
from warploom.operators.attention.api import ATTENTION, INDEX_ARRAYS, factors
from warploom.operators.attention.gradient.problem import AttentionGradient
from warploom.operators.attention.request import as_operands, check_indices, laid_like, problem_of
from warploom.runtime import Array


def request(arrays: Mapping[str, Array], causal: bool, sides: Any, has_softcap: bool) -> Request:
    given = {name: window(name, array) for name, array in arrays.items()}
    forward = problem_of(given, causal, sides, has_softcap, lse="dlse" in given)
    problem, rows = AttentionGradient(**vars(forward)), given["q"].shape[:-1]
    for name in given.keys() & {"o", "do", "lse", "dlse"}:
        is_lse = name.endswith("lse")
        shape, dtype = (rows, f32) if is_lse else ((*rows, problem.v_width), problem.dtype)
        if (given[name].shape, given[name].dtype) != (shape, dtype):
            raise Error(f"`{name}` must be {dtype.long_name}, of shape {shape}.")
    results = {}
    for name in [*"qkv", *["sinks"] * problem.sinks]:
        fresh = laid_like(f"d{name}", given[name], given[name].shape[-1])
        results[fresh.base] = output(arrays.get(fresh.base), None, fresh)
    operands = as_operands(problem, given | results)
    return Request(problem, operands, results, check=functools.partial(check_indices, problem))


ATTENTION_GRADIENT = Signature(
    "attention_gradient",
    request,
    inputs={**ATTENTION.inputs, **ATTENTION.outputs, "do": HALVES, "dlse": optional((f32,))},
    outputs={**dict.fromkeys(("dq", "dk", "dv"), HALVES), "dsinks": (*HALVES, f32)},
    numbers=ATTENTION.numbers,
    options=("causal", "window", "has_softcap"),
)


def attention_gradient(
    *,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    **arrays: Any,
) -> tuple[Any, ...]:
    """The gradients of `q`, `k`, `v`, and of `sinks` if there are any.

    It takes the arguments of `attention` by name, its results `o` and `lse`, and their gradients
    `do` and `dlse`. The last may be left out.
    """
    given = [arrays.get(name) for name in ATTENTION_GRADIENT.arrays]
    numbers = factors(arrays["q"], scale, softcap)
    return perform(ATTENTION_GRADIENT, given, numbers, (causal, window, softcap is not None))


def public_call(
    problem: AttentionGradient, operands: Operands, **options: Any
) -> Callable[[], Any]:
    def as_given(name: str, array: Any) -> Any:
        has_tokens = name not in ("sinks", "dsinks", *INDEX_ARRAYS)
        return array[0].swapaxes(0, 1) if problem.packed_queries and has_tokens else array

    given = {name: as_given(name, array) for name, array in operands.items()}
    given |= {"causal": problem.causal, "window": (problem.left, problem.right)}
    given |= {"softcap": problem.numbers()["softcap"]} if problem.softcap else {}
    return functools.partial(attention_gradient, **given | options)
