"""The float64 reference of an expert layer with 4-bit weights."""

from collections.abc import Mapping
from dataclasses import dataclass

from warploom.library.reference import Array, Expected
from warploom.operators.moe.reference import layer_reference
from warploom.operators.quantized.experts.problem import STACKS, QuantizedMoe
from warploom.operators.quantized.packing import Packed
from warploom.operators.quantized.problem import QuantizedLinear
from warploom.operators.quantized.reference import unpacked

# Rounding the gate's, the value's and the second layer's weights each loses about as much as
# rounding the hidden values does, which is most of the unquantised layer's limit.
_ROUNDINGS = 3


@dataclass(frozen=True)
class Stack:
    """Unpacks one expert at a time, since float64 copies of all would fill a card."""

    layer: QuantizedLinear
    packed: Packed

    def __getitem__(self, expert: int) -> Array:
        one = Packed(*(x if x is None else x[expert : expert + 1] for x in self.packed))
        return unpacked(self.layer.encoding, one, self.layer.n, self.layer.k)[0]


def stacks(problem: QuantizedMoe, inputs: Mapping[str, Array]) -> dict[str, Stack]:
    """The two weights, under the names that a `Moe` has for them."""
    return {
        prefix.removesuffix("_"): Stack(
            layer, Packed(*(inputs.get(prefix + f) for f in Packed._fields))
        )
        for prefix, layer in zip(STACKS, problem.layers, strict=True)
    }


def reference(problem: QuantizedMoe, inputs: Mapping[str, Array]) -> dict[str, Expected]:
    expected = layer_reference(problem.unquantized, {**inputs, **stacks(problem, inputs)})["d"]
    return {"d": Expected(expected.values, _ROUNDINGS * expected.limits)}
