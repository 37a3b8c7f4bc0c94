"""The kernel families of a linear layer with a 4-bit weight."""

from warploom.operators.quantized.kernels import mma, wgmma

FAMILIES = {"wgmma": wgmma, "mma": mma}
