"""Linear layers with 4-bit weights: `wl.quantize`, `wl.QuantizedWeight` and `wl.linear` on one."""

from warploom.library import Operator, register
from warploom.operators.quantized.problem import QuantizedLinear

_EXAMPLES = (
    QuantizedLinear(9, 72, 328, 64, zero_points=True, bias=True),
    QuantizedLinear(40, 96, 256, 32, format="mxfp4", activation="swiglu"),
)

register(Operator(QuantizedLinear, _EXAMPLES, aliases=("w4a16",)))
