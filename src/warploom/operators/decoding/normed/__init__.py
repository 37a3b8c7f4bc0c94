"""RMSNorm and the linear layers after it, as one launch."""

from warploom.library import Operator, register
from warploom.operators.decoding.normed.problem import NormedLinear

_EXAMPLES = (NormedLinear(1, 40, 264, bias=True), NormedLinear(11, 48, 128, activation="swiglu"))

register(Operator(NormedLinear, _EXAMPLES))
