"""The kernel family of the row operators."""

from warploom.operators.norm.kernels import family

FAMILIES = {"rows": family}
