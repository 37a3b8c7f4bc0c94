"""`normed_linear` in PyTorch. The Inductor pass calls it, in graphs with no gradient."""

from typing import Any

from torch import Tensor

from warploom.calls.torch_ops import TorchOp
from warploom.library.problem import TMA_ALIGNMENT_BYTES
from warploom.operators.decoding.normed.api import normed_linear
from warploom.operators.matmul.api import linear
from warploom.operators.matmul.joined import joined_linear
from warploom.operators.norm.api import rms_norm


def _run(
    x: Tensor,
    gain: Tensor,
    eps: float,
    weights: list[Tensor],
    biases: list[Tensor],
    activation: str | None,
    constant_weights: bool,
) -> Tensor:
    """A compiled graph may be given weights that are less aligned than those that it traced."""
    rows = [x, gain, *weights]
    if all(each.is_contiguous() and each.data_ptr() % TMA_ALIGNMENT_BYTES == 0 for each in rows):
        return normed_linear(x, gain, eps, weights, biases, activation, constant_weights)
    x = rms_norm(x, gain, eps)
    if len(weights) > 1:
        return joined_linear(x, weights, biases, activation=activation)
    return linear(x, weights[0], *biases, activation=activation)


def _fake(x: Tensor, gain: Tensor, eps: float, weights: list[Tensor], *rest: Any) -> Tensor:
    columns = sum(weight.shape[0] for weight in weights)
    return x.new_empty((*x.shape[:-1], columns // 2 if "swiglu" in rest else columns))


NORMED_LINEAR = TorchOp(
    "normed_linear(Tensor x, Tensor gain, float eps, Tensor[] weights, Tensor[] biases, "
    "str? activation, bool constant_weights) -> Tensor",
    _run,
    _fake,
    checked=False,
)
