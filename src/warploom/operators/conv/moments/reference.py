"""The float64 reference of a convolution's moments."""

from collections.abc import Mapping

from warploom.library.reference import Array, Expected, roundoff
from warploom.operators.conv import reference as convolution
from warploom.operators.conv.moments.problem import ConvMoments


def reference(problem: ConvMoments, inputs: Mapping[str, Array]) -> dict[str, Expected]:
    d = convolution.reference(problem, inputs)["d"]
    values = d.values.reshape(-1, problem.out_channels)
    errors = d.limits.reshape(values.shape) + roundoff(problem.out) * abs(values)
    deviations = abs(values - values.mean(0))
    return {
        "d": d,
        "mean": Expected(values.mean(0), errors.mean(0)),
        "variance": Expected((deviations**2).mean(0), (errors * (2 * deviations + errors)).mean(0)),
    }
