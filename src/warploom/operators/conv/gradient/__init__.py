"""A convolution's two gradients. That of its input is also `wl.conv_transpose2d`."""

from warploom.library import Operator, register
from warploom.operators.conv.gradient.problem import InputGradient, WeightGradient

for kind, name in (InputGradient, "input_gradient"), (WeightGradient, "weight_gradient"):
    strided = kind(2, (9, 8), 32, 40, (3, 3), stride=(2, 2), padding=(1, 1))
    register(Operator(kind, (strided,), families=f".kernels.{name}:FAMILIES"))
