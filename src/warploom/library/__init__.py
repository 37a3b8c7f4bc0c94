"""What all operators share. Nothing here names one: they are found in the registry."""

from warploom.library.config import Config
from warploom.library.gpus import GPUS, H100, Gpu
from warploom.library.operands import Distribution, Normal, Uniform
from warploom.library.plan import Plan, Recipe, Scalar, Step, Strided
from warploom.library.problem import ACTIVATIONS, FLOATS, HALVES, INDICES, Problem, spell
from warploom.library.registry import (
    Operator,
    from_record,
    operator_of,
    operators,
    register,
    to_record,
)

__all__ = [
    "ACTIVATIONS", "FLOATS", "GPUS", "H100", "HALVES", "INDICES", "Config", "Distribution", "Gpu",
    "Normal", "Operator", "Plan", "Problem", "Recipe", "Scalar", "Step", "Strided", "Uniform",
    "from_record", "operator_of", "operators", "register", "spell", "to_record",
]  # fmt: skip
