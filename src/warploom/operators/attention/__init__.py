"""Attention: `wl.attention`."""

from warploom.library import Operator, register
from warploom.operators.attention.problem import Attention

register(Operator(Attention, examples=(Attention(1, 2, 1, 70, 90, 64, causal=True, lse=True),)))
