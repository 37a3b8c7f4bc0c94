"""The kernel families of convolution."""

from warploom.operators.conv.kernels import depthwise, grouped, patches
from warploom.operators.matmul.kernels import mma, simt, wgmma

FAMILIES = {
    "wgmma": wgmma,
    "patches": patches,
    "depthwise": depthwise,
    "grouped": grouped,
    "mma": mma,
    "plain": simt.PLAIN,
}
