"""The fusions of a decoding step, which only `warploom.torch.compile` calls.

At a few rows, a norm or a rotation moves next to nothing and yet costs a launch. It also breaks the
chain of dependent launches along which the products prefetch their weights.
"""

from warploom.operators.decoding import normed, rotary

__all__ = ["normed", "rotary"]
