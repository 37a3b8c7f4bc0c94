"""The float64 reference of dot products."""

from collections.abc import Mapping

from warploom.ir.dtypes import f32
from warploom.library.reference import Array, Expected
from warploom.operators.dot.problem import Dot
from warploom.operators.matmul.reference import sum_error


def reference(problem: Dot, inputs: Mapping[str, Array]) -> dict[str, Expected]:
    a, b, scale = inputs["a"], inputs["b"], inputs.get("scale_a", 1) * inputs.get("scale_b", 1)
    sums = scale * (a * b).sum(-1)
    sizes = abs(scale) * ((a * a).sum(-1) * (b * b).sum(-1) / max(problem.k, 1)) ** 0.5
    return {"d": Expected(sums, sum_error(problem.k, f32) * (sizes + abs(sums)))}
