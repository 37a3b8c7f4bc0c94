"""4-bit linear layers that share their input, such as Q, K and V, as one product."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from warploom.calls import perform
from warploom.errors import Error
from warploom.library import Strided
from warploom.library.request import Request, Signature
from warploom.operators.matmul.kernels.joined import BIASES
from warploom.operators.matmul.request import bias_vector
from warploom.operators.quantized.api import LINEAR
from warploom.operators.quantized.packing import PARTS, ROW_MULTIPLE, Packed
from warploom.operators.quantized.problem import QuantizedLinear
from warploom.operators.quantized.request import packed_operands, product_request
from warploom.operators.quantized.weight import QuantizedWeight
from warploom.runtime import Array


def joined_linear(
    x: Any,
    weights: Sequence[QuantizedWeight],
    biases: Sequence[Any] = (),
    *,
    activation: str | None = None,
    constant_weights: bool = False,
) -> Any:
    """`linear` with the weights, and the biases, laid end to end. Neither is copied to do that.

    With "swiglu" the first of two weights is the gate. This has no gradient.
    """
    if not 1 < len(weights) <= len(PARTS) or len(biases) not in (0, len(weights)):
        raise Error(
            f"a joined layer has 2 to {len(PARTS)} weights, and a bias for each or for none. This "
            f"has {len(weights)} weights and {len(biases)} biases."
        )
    if any(weight._order is not None for weight in weights):
        raise Error("a weight with a shuffled `g_idx` cannot be joined.")
    packed = [array for weight in weights for array in weight._packed]
    packed += [None] * len(Packed._fields) * (len(PARTS) - len(weights))
    arrays = x, *packed, *biases, *[None] * (len(PARTS) - len(biases)), None
    shapes = tuple(weight.shape for weight in weights)
    return perform(_JOINED, arrays, [1.0], (shapes, activation, constant_weights))


def _request(
    arrays: Mapping[str, Array],
    shapes: tuple[tuple[int, ...], ...],
    activation: str | None,
    constant: bool,
) -> Request:
    k = shapes[0][-1]
    if any(shape[1:] != (k,) or shape[0] % ROW_MULTIPLE for shape in shapes):
        raise Error(
            f"joined 4-bit weights have one K, and rows in {ROW_MULTIPLE}s. These are {shapes}."
        )
    if activation == "swiglu" and shapes != shapes[:1] * 2:
        raise Error(f"swiglu takes two weights of one shape, and these have shapes {shapes}.")

    encodings, biases = set(), {}
    weights: dict[str, Strided] = {}
    for prefix, bias, shape in zip(PARTS, BIASES, shapes, strict=False):
        encoding, views = packed_operands(arrays, shape, prefix, bool(constant))
        encodings.add(encoding)
        weights |= views
        if bias in arrays:
            biases[bias] = replace(bias_vector(arrays[bias], shape[0], 2), base=bias)
    if len(encodings) > 1 or len({bias.dtype for bias in biases.values()}) > 1:
        raise Error("joined 4-bit weights are encoded alike, and their biases have one type.")

    shape = sum(n for n, _ in shapes), k
    whole = product_request({"x": arrays["x"]}, shape, encodings.pop(), weights, activation)
    assert isinstance(whole.problem, QuantizedLinear)
    problem = replace(whole.problem, bias=bool(biases))
    return replace(whole, problem=problem, operands={**whole.operands, **biases})


_JOINED = Signature(
    "quantized_linear",
    _request,
    inputs={"x": LINEAR.inputs["x"]}
    | {prefix + name: (*LINEAR.inputs[name], None) for prefix in PARTS for name in Packed._fields}
    | dict.fromkeys(BIASES, LINEAR.inputs["bias"]),
    outputs=LINEAR.outputs,
    numbers=("alpha",),
    options=("shapes", "activation", "constant_weights"),
    keywords={name: f"biases[{number}]" for number, name in enumerate(BIASES)},
)
