"""The public operators, and the tuner's way to run a configuration of its own choosing."""

from warploom.calls.configured import precompile, run
from warploom.calls.performing import forget, request_of, watchers
from warploom.ops.joined import joined_linear
from warploom.ops.operators import conv2d, dot, linear, matmul, matmul_in_training

__all__ = [
    "conv2d",
    "dot",
    "forget",
    "joined_linear",
    "linear",
    "matmul",
    "matmul_in_training",
    "precompile",
    "request_of",
    "run",
    "watchers",
]
