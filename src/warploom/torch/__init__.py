"""Warploom inside PyTorch: differentiable operators, whole models, and their workloads."""

import importlib.util
from typing import TYPE_CHECKING, Any

if importlib.util.find_spec("torch") is None:
    raise ImportError("warploom.torch needs PyTorch: pip install 'warploom[torch]'.")

from warploom.operators.attention.torch_op import attention
from warploom.operators.conv.torch_op import conv2d, conv_transpose2d
from warploom.operators.dot.torch_op import dot
from warploom.operators.loss.torch_op import linear_cross_entropy
from warploom.operators.matmul.torch_op import linear, matmul
from warploom.operators.moe.torch_op import grouped_matmul, moe
from warploom.operators.norm.torch_op import layer_norm, rms_norm, softmax
from warploom.torch.accelerating import accelerate, restore
from warploom.torch.compiling import compile, inductor_options
from warploom.torch.covering import coverage
from warploom.torch.huggingface import register_when_imported
from warploom.torch.quantizing import quantize
from warploom.torch.recording import record
from warploom.torch.user_kernels import kernel_op

if TYPE_CHECKING:
    from warploom.torch.inductor import InductorPass

__all__ = [
    "InductorPass",
    "accelerate",
    "attention",
    "compile",
    "conv2d",
    "conv_transpose2d",
    "coverage",
    "dot",
    "grouped_matmul",
    "inductor_options",
    "kernel_op",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "matmul",
    "moe",
    "quantize",
    "record",
    "restore",
    "rms_norm",
    "softmax",
]

register_when_imported()


def __getattr__(name: str) -> Any:
    if name != "InductorPass":
        raise AttributeError(f"module 'warploom.torch' has no attribute {name!r}")
    from warploom.torch.inductor import InductorPass  # only now, since Inductor is slow to load

    return InductorPass
