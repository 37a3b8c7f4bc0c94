"""The function that compiled graphs call."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from warploom.calls import perform
from warploom.errors import Error
from warploom.ir.dtypes import bf16
from warploom.library.problem import TMA_ALIGNMENT_BYTES
from warploom.library.reference import Operands
from warploom.library.request import Request, Signature, optional, window
from warploom.operators.decoding.normed.problem import NormedLinear
from warploom.operators.matmul.joined import joined_request
from warploom.operators.matmul.kernels.joined import BIASES, WEIGHTS, widths
from warploom.operators.matmul.problem import Matmul
from warploom.runtime import Array

COLUMN_MULTIPLE = 32  # the most that a block takes; none of them then reads two weights


def normed_linear(
    x: Any,
    gain: Any,
    eps: float,
    weights: Sequence[Any],
    biases: Sequence[Any] = (),
    activation: str | None = None,
    constant_weights: bool = False,
    out: Any = None,
) -> Any:
    """`joined_linear(rms_norm(x, gain, eps), weights, biases, ...)`, for one to four weights."""
    absent = [(None,) * (len(WEIGHTS) - len(each)) for each in (weights, biases)]
    arrays = x, gain, *weights, *absent[0], *biases, *absent[1], out
    return perform(_NORMED_LINEAR, arrays, [1.0, eps], (activation, constant_weights))


def public_call(problem: NormedLinear, operands: Operands, **options: Any) -> Callable[[], Any]:
    biases = [operands["bias"]] if problem.bias else []
    given = operands["a"][0], operands["gain"], problem.numbers()["eps"], [operands["b"][0].T]
    return partial(
        normed_linear, *given, biases, problem.activation, out=operands["d"][0], **options
    )


def _request(arrays: Mapping[str, Array], activation: str | None, constant: bool) -> Request:
    whole, gain = joined_request(arrays, activation, constant), window("gain", arrays["gain"])
    product = whole.problem
    assert isinstance(product, Matmul)
    problem = NormedLinear(product.m, product.n, product.k, product.bias, activation)
    if gain.shape != (problem.k,) or gain.vector_bytes() < TMA_ALIGNMENT_BYTES:
        raise Error(f"`gain` must be {problem.k} aligned numbers that lie side by side.")
    if (
        whole.loops
        or replace(product, unaligned=None) != problem.product
        or set(product.unaligned or "") - {"d"}
    ):
        raise Error("a norm joins only a product of aligned rows.")
    if activation is None and any(width % COLUMN_MULTIPLE for width in widths(whole.operands)[:-1]):
        raise Error(f"a norm joins only weights whose rows come in {COLUMN_MULTIPLE}s.")
    return replace(whole, problem=problem, operands={**whole.operands, "gain": gain})


_NORMED_LINEAR = Signature(
    "normed_linear",
    _request,
    inputs={"a": (bf16,), "gain": (bf16,)} | dict.fromkeys((*WEIGHTS, *BIASES), optional((bf16,))),
    outputs={"d": (bf16,)},
    numbers=("alpha", "eps"),
    options=("activation", "constant_weights"),
    keywords={"a": "x", "d": "out"},
)
