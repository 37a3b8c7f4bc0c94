"""The float64 reference of the row operators. A limit is a few float32 roundings of the terms."""

from collections.abc import Mapping

from warploom.ir.dtypes import DType
from warploom.library.reference import Array, Expected, convert, namespace
from warploom.operators.norm.problem import LayerNorm, Rows, Softmax

_ERROR = 2**-19


def reference(problem: Rows, inputs: Mapping[str, Array], eps: float = 0.0) -> dict[str, Expected]:
    x, xp, found = inputs["x"], namespace(inputs["x"]), {}
    if isinstance(problem, Softmax) and problem.backward:
        terms = x * inputs["dy"]
        sizes = abs(terms) + abs(x) * abs(terms).sum(-1)[:, None]
        return {"dx": Expected(terms - x * terms.sum(-1)[:, None], _ERROR * sizes)}
    if isinstance(problem, Softmax):
        exponents = (x - xp.amax(x, -1)[:, None]).clip(-1000, None)
        y = xp.exp(exponents) / xp.exp(exponents).sum(-1)[:, None]
        return {"y": Expected(y, _ERROR * y * (1 - exponents / 8) + 2**-126)}

    if "residual" in inputs and not problem.backward:
        x = _stored(x + inputs["residual"], problem.dtype)
        found["sum"] = Expected(x, 0)
    centres = isinstance(problem, LayerNorm)
    x = x - _mean(x) if centres else x
    inverse = (_mean(x * x) + eps) ** -0.5
    normal, weight = x * inverse, inputs.get("weight", 1)
    size = abs(normal) + centres  # the mean's own error is relative to the spread
    if not problem.backward:
        bias = inputs.get("bias", 0)
        y = Expected(normal * weight + bias, _ERROR * (size * abs(weight) + abs(bias)))
        return {"y": y, **found}

    dy, added = inputs["dy"], inputs.get("residual", 0)
    scaled = dy * weight
    dx = (scaled - centres * _mean(scaled) - normal * _mean(scaled * normal)) * inverse
    sizes = (abs(scaled) + size * _mean(abs(scaled) * size)) * inverse + abs(added)
    found["dx"] = Expected(dx + added, _ERROR * sizes)
    found["dweight"] = Expected((dy * normal).sum(0), _ERROR * (abs(dy) * size).sum(0))
    found["dbias"] = Expected(dy.sum(0), _ERROR * abs(dy).sum(0))
    return {name: found[name] for name in problem.operands() if name in found}


def _mean(x: Array) -> Array:
    return x.mean(-1)[:, None]


def _stored(x: Array, dtype: DType) -> Array:
    """The values as a float32 sum leaves them in an array of that type."""
    xp = namespace(x)
    narrow = getattr(xp, dtype.long_name, dtype.numpy)
    return convert(convert(convert(x, xp.float32), narrow), xp.float64)
