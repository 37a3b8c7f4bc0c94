"""Linear layers that share their input, such as Q, K and V, as one product."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from warploom.calls.performing import perform
from warploom.errors import Error
from warploom.library import FLOATS
from warploom.library.request import Request, Signature, optional
from warploom.operators.matmul.kernels.joined import BIASES, WEIGHTS, parts
from warploom.operators.matmul.problem import Matmul
from warploom.operators.matmul.request import product_request
from warploom.runtime import Array

_MOST = len(WEIGHTS)
_ABSENT = [(None,) * (_MOST - count) for count in range(_MOST + 1)]


def joined_linear(
    x: Any,
    weights: Sequence[Any],
    biases: Sequence[Any] = (),
    *,
    activation: str | None = None,
    constant_weights: bool = False,
) -> Any:
    """`linear` with the weights, and the biases, laid end to end. Neither is copied to do that.

    With "swiglu" the first of two weights is the gate. This has no gradient.
    """
    if not 1 < len(weights) <= _MOST or len(biases) not in (0, len(weights)):
        raise Error(
            f"a joined layer has 2 to {_MOST} weights, and a bias for each or for none. This has "
            f"{len(weights)} weights and {len(biases)} biases."
        )
    arrays = x, *weights, *_ABSENT[len(weights)], *biases, *_ABSENT[len(biases)], None
    return perform(_JOINED, arrays, [1.0], (activation, constant_weights))


def _request(arrays: Mapping[str, Array], activation: str | None, constant: bool) -> Request:
    def linear(weight: Array, activation: str | None = None, **bias: Any) -> Request:
        given = {"a": arrays["a"], "b": weight, **bias}
        return product_request(True, given, activation, None, False, constant, None)

    weights = list(parts(arrays, WEIGHTS).values())
    shapes = [weight.shape for weight in weights]
    if any(len(shape) != 2 for shape in shapes) or len({w.dtype for w in weights}) > 1:
        raise Error(f"joined weights are matrices of one type, and these have shapes {shapes}.")
    if activation == "swiglu" and shapes != [shapes[0]] * 2:
        raise Error(f"swiglu takes two weights of one shape, and these have shapes {shapes}.")

    total = sum(shape[0] for shape in shapes)
    whole = linear(replace(weights[0], shape=(total, shapes[0][1])), activation)
    assert isinstance(whole.problem, Matmul)
    operands, unaligned = dict(whole.operands), set(whole.problem.unaligned or "")
    for weight, role, bias in zip(weights, WEIGHTS, BIASES, strict=False):
        part = linear(weight, None, **({"bias": arrays[bias]} if bias in arrays else {}))
        assert isinstance(part.problem, Matmul)
        operands[role] = replace(part.operands["b"], base=role)
        if bias in arrays:
            operands[bias] = replace(part.operands["bias"], base=bias)
        if "b" in (part.problem.unaligned or "") or part.problem.trans_b != whole.problem.trans_b:
            unaligned.add("b")
    problem = replace(whole.problem, bias="bias" in arrays, unaligned="".join(sorted(unaligned)))
    return replace(whole, problem=problem, operands=operands)


_JOINED = Signature(
    "linear",
    _request,
    inputs={"a": FLOATS} | dict.fromkeys((*WEIGHTS, *BIASES), optional(FLOATS)),
    outputs={"d": FLOATS},
    numbers=("alpha",),
    options=("activation", "constant_weights"),
    keywords={"a": "x"}
    | {name: f"weights[{number}]" for number, name in enumerate(WEIGHTS)}
    | {name: f"biases[{number}]" for number, name in enumerate(BIASES)},
)
