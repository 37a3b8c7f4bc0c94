"""The values that families, tables and readers share: problems, configurations and cards."""

from warploom.problems.config import Config
from warploom.problems.gpus import GPUS, H100, Gpu
from warploom.problems.values import (
    ACTIVATIONS,
    Conv2d,
    Dot,
    Matmul,
    Problem,
    from_record,
    to_record,
)

__all__ = [
    "ACTIVATIONS",
    "GPUS",
    "H100",
    "Config",
    "Conv2d",
    "Dot",
    "Gpu",
    "Matmul",
    "Problem",
    "from_record",
    "to_record",
]
