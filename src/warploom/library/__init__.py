"""What all operators share: problems, configurations, plans and cards."""

from warploom.library.config import Config
from warploom.library.gpus import GPUS, H100, Gpu
from warploom.library.plan import Plan, Recipe, Scalar, Step, Strided
from warploom.library.problem import ACTIVATIONS, Problem, from_record, to_record

__all__ = [
    "ACTIVATIONS", "GPUS", "H100", "Config", "Gpu", "Plan", "Problem", "Recipe", "Scalar", "Step",
    "Strided", "from_record", "to_record",
]  # fmt: skip
