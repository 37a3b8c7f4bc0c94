"""The kernel families of convolution."""

from warploom.operators.conv.kernels import depthwise
from warploom.operators.matmul.kernels import mma, simt, wgmma

FAMILIES = {"wgmma": wgmma, "depthwise": depthwise, "mma": mma, "plain": simt.PLAIN}
