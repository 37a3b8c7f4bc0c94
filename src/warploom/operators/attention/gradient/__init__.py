"""The gradient of attention, which autograd reaches through `warploom.torch.attention`."""

from warploom.library import Operator, register
from warploom.operators.attention.gradient.problem import AttentionGradient

register(
    Operator(AttentionGradient, examples=(AttentionGradient(1, 2, 1, 70, 70, 64, causal=True),))
)
