"""One folder an operator. Importing a folder registers it, and loads none of its kernels."""

from warploom.operators import matmul  # isort: skip  # first, as the default of a CSV row
from warploom.operators import conv, dot, quantized

__all__ = ["conv", "dot", "matmul", "quantized"]
