"""The kernel family of dot products."""

from warploom.operators.dot.kernels import dot

FAMILIES = {"dot": dot}
