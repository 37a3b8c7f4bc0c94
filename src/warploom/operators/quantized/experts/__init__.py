"""`wl.moe` with 4-bit weights: the expert layer's routing, around this operator's products."""

from warploom.library import Operator, register
from warploom.operators.quantized.experts.problem import QuantizedMoe

_EXAMPLE = QuantizedMoe(12, 4, 2, 136, 48, 64, zero_points=True)

register(Operator(QuantizedMoe, (_EXAMPLE,), families=".families:FAMILIES"))
