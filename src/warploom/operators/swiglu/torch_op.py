"""Both passes in PyTorch. The Inductor pass calls them, after autograd has had its turn."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from warploom.calls.torch_ops import TorchOp
from warploom.library.problem import TMA_ALIGNMENT_BYTES
from warploom.operators.swiglu.api import swiglu_backward, swiglu_forward


def _on_aligned(function: Callable[..., Any], *matrices: Tensor) -> Any:
    """A compiled graph may be given weights that are less aligned than those that it traced."""

    def aligned(x: Tensor) -> Tensor:
        offsets = x.data_ptr() | x.stride(0) * x.element_size()
        fits = x.stride(1) == 1 and x.stride(0) and offsets % TMA_ALIGNMENT_BYTES == 0
        return x if fits else x.clone(memory_format=torch.contiguous_format)

    return function(*map(aligned, matrices))


FORWARD = TorchOp(
    "swiglu_forward(Tensor x, Tensor gate_weight, Tensor value_weight) -> (Tensor, Tensor, Tensor)",
    partial(_on_aligned, swiglu_forward),
    lambda x, weight, _: tuple(x.new_empty(x.shape[0], weight.shape[0]) for _ in range(3)),
    checked=False,
)
BACKWARD = TorchOp(
    "swiglu_backward(Tensor grad, Tensor weight, Tensor gate, Tensor value) -> (Tensor, Tensor)",
    partial(_on_aligned, swiglu_backward),
    lambda grad, weight, gate, _: (gate.new_empty(gate.shape), gate.new_empty(gate.shape)),
    checked=False,
)
