"""The tracer: Python functions in, `Proc`s out."""

from warploom.lang.constructs import (
    alloc,
    elements,
    full,
    launch,
    let,
    loops,
    otherwise,
    role,
    when,
)
from warploom.lang.functions import (
    bitcast,
    cast,
    ceil_div,
    cos,
    erf,
    exp,
    exp2,
    floor,
    fma,
    log,
    log2,
    maximum,
    minimum,
    round,
    rsqrt,
    select,
    sin,
    sqrt,
    tanh,
    where,
)
from warploom.lang.reductions import indices, max, min, sum
from warploom.lang.tracer import KernelFunction, Tensor, kernel, tensor
from warploom.lang.values import Array, Value
from warploom.lang.while_loop import while_

__all__ = [
    "Array", "KernelFunction", "Tensor", "Value", "alloc", "bitcast", "cast", "ceil_div", "cos",
    "elements", "erf", "exp", "exp2", "floor", "fma", "full", "indices", "kernel", "launch", "let",
    "log", "log2", "loops", "max", "maximum", "min", "minimum", "otherwise", "role", "round",
    "rsqrt", "select", "sin", "sqrt", "sum", "tanh", "tensor", "when", "where", "while_",
]  # fmt: skip
