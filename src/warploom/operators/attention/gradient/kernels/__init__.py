"""The kernel families of attention's gradient."""

from warploom.operators.attention.gradient.kernels import family

FAMILIES = {family.FAMILY: family}
