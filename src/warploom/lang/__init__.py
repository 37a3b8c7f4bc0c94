"""The tracer: Python functions in, `Proc`s out."""

from warploom.lang.constructs import alloc, elements, launch, let, loops, otherwise, role, when
from warploom.lang.functions import (
    bitcast,
    cast,
    ceil_div,
    erf,
    exp,
    fma,
    log,
    maximum,
    minimum,
    select,
    sqrt,
    tanh,
)
from warploom.lang.tracer import KernelFunction, Tensor, kernel, tensor
from warploom.lang.values import Array, Value

__all__ = [
    "Array", "KernelFunction", "Tensor", "Value", "alloc", "bitcast", "cast", "ceil_div",
    "elements", "erf", "exp", "fma", "kernel", "launch", "let", "log", "loops", "maximum",
    "minimum", "otherwise", "role", "select", "sqrt", "tanh", "tensor", "when",
]  # fmt: skip
