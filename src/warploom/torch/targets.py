"""The operators as they appear in a graph: the overloads of `torch.ops.warploom`."""

import torch

from warploom.calls.torch_ops import TorchOp
from warploom.operators.conv import torch_op as conv
from warploom.operators.dot import torch_op as dot
from warploom.operators.matmul import torch_op as matmul

MATMUL = matmul.MATMUL.op
LINEAR = matmul.LINEAR.op
JOINED_LINEAR = matmul.JOINED_LINEAR.op
MATMUL_FORWARD = matmul.MATMUL_FORWARD.op
MATMUL_BACKWARD = matmul.MATMUL_BACKWARD.op
CONV2D = conv.CONV2D.op
DOT = dot.DOT.op

# A copy that Inductor cannot look into, so that the dispatcher applies a lazy negation.
RESOLVE_NEG = TorchOp(
    "resolve_neg(Tensor x) -> Tensor", torch.clone, torch.empty_like, one_call=False
).op
