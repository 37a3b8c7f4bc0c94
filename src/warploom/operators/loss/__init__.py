"""The loss of a language model's head: `wt.linear_cross_entropy`."""

from warploom.library import Operator, register
from warploom.operators.loss.problem import CrossEntropy

register(Operator(CrossEntropy, (CrossEntropy(9, 200), CrossEntropy(5, 520, backward=True))))
