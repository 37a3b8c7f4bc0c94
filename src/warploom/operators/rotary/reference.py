"""The rotation, for arrays of any library and type."""

from warploom.library.reference import Array, Expected, Operands, namespace
from warploom.operators.rotary.problem import Rotary


def reference(problem: Rotary, inputs: Operands, eps: float) -> dict[str, Expected]:
    found = {"values": Expected(inputs["v"], 0)}
    for name, result in ("q", "rotated"), ("k", "keys"):
        own, partner = terms(inputs, name, eps)
        found[result] = Expected(own + partner, 2**-18 * (abs(own) + abs(partner)))
    return found


def terms(inputs: Operands, name: str, eps: float) -> tuple[Array, Array]:
    """The two products whose sum is the rotation of `inputs[name]`."""
    x, half = inputs[name], inputs[name].shape[-1] // 2
    if f"{name}_gain" in inputs:
        x = x * ((x * x).mean(-1)[..., None] + eps) ** -0.5 * inputs[f"{name}_gain"]
    partners = namespace(x).concatenate([-x[..., half:], x[..., :half]], -1)
    return x * inputs["cos"], partners * inputs["sin"]
