"""A whole operator in one folder: it picks rows of a table by index, and sums each of them."""

from toy_operator.problem import Pick
from warploom.library import Operator, register

register(Operator(Pick, examples=(Pick(5, 40, rows=9),)))
