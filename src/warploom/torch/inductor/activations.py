"""Recognising an activation, which reaches Inductor decomposed into arithmetic.

Each version of PyTorch, and many a model, spells GELU and SiLU in its own way. So the nodes are
read as one formula, and that is compared with each activation's after both are multiplied out.
"""

import heapq
import math
import operator
from collections.abc import Callable
from typing import Any

import sympy
from torch.fx import Node

from warploom.torch.inductor.editing import aten, keeps_values, same_shape, value

_MOST_NODES = 24
_X = sympy.Symbol("x")
_relu, _erf, _tanh, _exp = map(sympy.Function, ("relu_", "erf_", "tanh_", "exp_"))


def _number(value: float) -> Any:
    """Constants are compared to six digits, which float32 and every spelling of them agree on."""
    return sympy.Rational(f"{value:.6g}")


def _sigmoid(x: Any) -> Any:
    return 1 / (1 + _exp(-x))


def _gelu(x: Any, approximate: str = "none") -> Any:
    if approximate == "none":
        return x * (1 + _erf(x * _number(math.sqrt(0.5)))) / 2
    return x * (1 + _tanh(_number(math.sqrt(2 / math.pi)) * (x + _number(0.044715) * x**3))) / 2


_MEANINGS: dict[Any, Callable[..., Any]] = {
    aten.add.Tensor: operator.add,
    aten.mul.Tensor: operator.mul,
    aten.div.Tensor: operator.truediv,
    aten.neg.default: operator.neg,
    aten.pow.Tensor_Scalar: lambda x, power: x**power if power in (2, 3) else None,
    aten.clamp_min.default: lambda x, least: _relu(x) if least == 0 else None,
    aten.relu.default: _relu,
    aten.erf.default: _erf,
    aten.tanh.default: _tanh,
    aten.exp.default: _exp,
    aten.sigmoid.default: _sigmoid,
    aten.silu.default: lambda x: x * _sigmoid(x),
    aten.gelu.default: _gelu,
}
_ACTIVATIONS = {
    sympy.expand(formula): name
    for name, formula in [
        ("relu", _relu(_X)),
        ("gelu", _gelu(_X)),
        ("gelu_tanh", _gelu(_X, "tanh")),
        ("silu", _X * _sigmoid(_X)),
    ]
}


def activation_of(start: Node) -> tuple[str, Node] | None:
    """The activation that is the only use of `start`, and the node that holds its result."""
    formulas: dict[Node, Any] = {start: _X}
    waiting = sorted(start.users)
    while waiting and len(formulas) < _MOST_NODES:
        node = heapq.heappop(waiting)
        if (formula := _formula(node, formulas)) is None:
            return None
        formulas[node] = formula
        if not waiting and (name := _ACTIVATIONS.get(sympy.expand(formula))):
            return name, node  # nothing is waiting, so no value on the way is used elsewhere
        for user in node.users:
            if user not in waiting:
                heapq.heappush(waiting, user)
    return None


def _formula(node: Node, known: dict[Node, Any]) -> Any:
    if keeps_values(node):
        return known.get(node.args[0])
    if node.target not in _MEANINGS or node.kwargs.keys() - {"approximate"}:
        return None
    operands = []
    for argument in node.args:
        if isinstance(argument, Node) and argument in known:
            operands.append(known[argument])
        elif isinstance(argument, int | float) and math.isfinite(argument):
            operands.append(_number(argument))
        else:
            return None
    # A product of two reshaped views of one tensor could be an outer product.
    shapes = [value(each).shape for each in (node, *node.all_input_nodes)]
    if not all(same_shape(shape, shapes[0]) for shape in shapes):
        return None
    formula = _MEANINGS[node.target](*operands, **node.kwargs)
    return None if formula is None or sympy.count_ops(formula) > _MOST_NODES else formula
