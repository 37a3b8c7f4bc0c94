"""The kernel families of attention."""

from warploom.operators.attention.kernels import prefill

FAMILIES = {prefill.FAMILY: prefill}
