"""The norm and the product in float64."""

from warploom.library.reference import Expected, Operands
from warploom.operators.decoding.normed.problem import NormedLinear
from warploom.operators.matmul.reference import finished

_ERROR = 2**-6  # each term's factor is rounded to bf16, and those errors add as a random walk


def reference(
    problem: NormedLinear, inputs: Operands, alpha: float, eps: float
) -> dict[str, Expected]:
    x, b = inputs["a"], inputs["b"]
    a = alpha * x * inputs["gain"] * ((x * x).mean(-1)[..., None] + eps) ** -0.5
    return finished(problem.product, a @ b, ((a * a) @ (b * b)) ** 0.5, _ERROR, inputs)
