"""The kernel families of the gradients, which are built on those of convolution."""
