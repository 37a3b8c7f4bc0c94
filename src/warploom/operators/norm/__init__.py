"""Operators on whole rows: `wl.rms_norm`, `wl.layer_norm` and `wl.softmax`, and their gradients."""

from warploom.library import Operator, register
from warploom.operators.norm.problem import LayerNorm, RmsNorm, Softmax

register(Operator(RmsNorm, (RmsNorm(9, 200, residual=True), RmsNorm(9, 200, backward=True))))
register(Operator(LayerNorm, (LayerNorm(5, 1003), LayerNorm(20, 72, backward=True))))
register(Operator(Softmax, (Softmax(3, 520), Softmax(3, 520, backward=True))))
