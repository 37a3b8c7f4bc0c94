"""Rotary embeddings of new queries and keys, and the write to a static cache, as one launch.

Only `warploom.torch.compile` calls this.
"""

from warploom.ir.dtypes import f16
from warploom.library import Operator, register
from warploom.operators.rotary.problem import Rotary

_EXAMPLES = (Rotary(2, 1, 4, 2, 64), Rotary(1, 3, 3, 1, 80, f16, normed=True))

register(Operator(Rotary, _EXAMPLES))
