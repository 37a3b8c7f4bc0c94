"""`rotate_and_cache` in PyTorch. The Inductor pass calls it, in graphs with no gradient."""

import torch

from warploom.calls.torch_ops import TorchOp
from warploom.operators.rotary.api import rotate_and_cache

ROTATE_AND_CACHE = TorchOp(
    "rotate_and_cache(Tensor q, Tensor k, Tensor v, Tensor cos, Tensor sin, Tensor start, "
    "Tensor? q_gain, Tensor? k_gain, float eps, Tensor(a!) keys, Tensor(b!) values) -> Tensor",
    rotate_and_cache,
    lambda q, *_: torch.empty_permuted(q.shape, (0, 2, 1, 3), dtype=q.dtype, device=q.device),
)
