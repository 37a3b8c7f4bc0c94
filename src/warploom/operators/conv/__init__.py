"""Convolution, as an implicit product on matmul's kernels: `wl.conv2d`."""

from warploom.library import Operator, register
from warploom.operators.conv.problem import Conv2d

register(
    Operator(
        Conv2d,
        examples=(Conv2d(2, (6, 7), 16, 24, (3, 3), padding=(1, 1), bias=True),),
        warning="warploom.operators.matmul.kernels:warning",
        aliases=("conv",),
    )
)

# After conv2d, which a CSV row means.
from warploom.operators.conv import gradient, moments  # noqa: E402, F401
