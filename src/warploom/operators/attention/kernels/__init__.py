"""The kernel families of attention."""

from warploom.operators.attention.kernels import decode, prefill

FAMILIES = {prefill.FAMILY: prefill, decode.FAMILY: decode}
