"""The float64 reference of the cross entropy."""

from collections.abc import Mapping

from warploom.library.reference import Array, Expected, namespace
from warploom.operators.loss.problem import IGNORED, CrossEntropy

_ERROR = 2**-19


def reference(problem: CrossEntropy, inputs: Mapping[str, Array]) -> dict[str, Expected]:
    xp, target = namespace(inputs["x"]), inputs["target"][:, None]
    columns = xp.arange(problem.width, device=inputs["x"].device)
    x = xp.where(columns < problem.classes, inputs["x"], -xp.inf)
    exponents = (x - xp.amax(x, -1)[:, None]).clip(-1e30, None)
    total, counts = xp.exp(exponents).sum(-1)[:, None], target != IGNORED
    loss = (counts * (xp.log(total) - (exponents * (columns == target)).sum(-1)[:, None]))[:, 0]
    found = {"loss": Expected(loss, _ERROR * (1 + loss))}
    if problem.backward:
        weights, scale = xp.exp(exponents) / total, counts * inputs["scale"][:, None]
        limits = _ERROR * abs(scale) * (weights * (1 - exponents / 8) + (columns == target))
        found["dx"] = Expected(scale * xp.where(columns == target, weights - 1, weights), limits)
    return found
