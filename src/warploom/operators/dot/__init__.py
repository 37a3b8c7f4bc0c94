"""Batches of dot products: `wl.dot`."""

from warploom.library import Operator, register
from warploom.operators.dot.problem import Dot

register(Operator(Dot, examples=(Dot(9, 200, scale_a="row"),)))
