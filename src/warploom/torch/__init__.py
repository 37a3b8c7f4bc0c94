"""Warploom inside PyTorch: differentiable operators, whole models, and their workloads."""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ImportError("warploom.torch needs PyTorch: pip install 'warploom[torch]'.")

from warploom.operators.conv.torch_op import conv2d
from warploom.operators.dot.torch_op import dot
from warploom.operators.matmul.torch_op import linear, matmul
from warploom.torch.compiling import compile
from warploom.torch.layers import accelerate, restore
from warploom.torch.recording import record
from warploom.torch.user_kernels import kernel_op

__all__ = [
    "accelerate",
    "compile",
    "conv2d",
    "dot",
    "kernel_op",
    "linear",
    "matmul",
    "record",
    "restore",
]
