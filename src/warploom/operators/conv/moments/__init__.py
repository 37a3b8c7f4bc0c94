"""A convolution that also gives each channel's mean and variance, for a batch norm in training.

Only `warploom.torch.compile` calls this.
"""

from warploom.library import Operator, register
from warploom.operators.conv.moments.problem import ConvMoments

register(Operator(ConvMoments, (ConvMoments(2, (9, 7), 16, 72, (3, 3), padding=(1, 1)),)))
