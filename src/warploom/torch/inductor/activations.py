"""Recognising an activation or its slope, which reaches Inductor decomposed into arithmetic.

Each version of PyTorch, and many a model, spells GELU and SiLU in its own way. So the nodes are
read as one formula, and that is compared with each activation's after both are multiplied out.
"""

import heapq
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch
from torch.fx import Node

from warploom.torch.inductor.editing import aten, keeps_values, same_shape, value

_MOST_NODES, _MOST_OPERATIONS, _MOST_DEGREE = 48, 96, 12
_X, _GRADIENT = sympy.symbols("x gradient")
_relu, _erf, _tanh, _exp = map(sympy.Function, ("relu_", "erf_", "tanh_", "exp_"))


def _number(value: float) -> Any:
    """Constants are compared to six digits, which float32 and every spelling of them agree on."""
    return sympy.Rational(f"{value:.6g}")


def _sigmoid(x: Any) -> Any:
    return 1 / (1 + _exp(-x))


def _gelu(x: Any, approximate: str = "none") -> Any:
    if approximate == "none":
        return x * (1 + _erf(x * _number(math.sqrt(0.5)))) / 2
    return x * (1 + _tanh(_tanh_argument(x))) / 2


def _tanh_argument(x: Any) -> Any:
    return _number(math.sqrt(2 / math.pi)) * (x + _number(0.044715) * x**3)


def _slopes(x: Any) -> Iterator[tuple[str, Any]]:
    bell = _exp(-(x**2) / 2) * _number(1 / math.sqrt(2 * math.pi))
    yield "gelu", _gelu(x) / x + x * bell
    inner, step = _tanh_argument(x), _tanh(_tanh_argument(x))
    yield "gelu_tanh", (1 + step + x * (1 - step**2) * inner.diff(x)) / 2
    yield "silu", _sigmoid(x) * (1 + x * (1 - _sigmoid(x)))


_MEANINGS: dict[Any, Callable[..., Any]] = {
    aten.add.Tensor: operator.add,
    aten.sub.Tensor: operator.sub,
    aten.mul.Tensor: operator.mul,
    aten.mul.Scalar: operator.mul,
    aten.reciprocal.default: lambda x: 1 / x,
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
    "relu": _relu(_X),
    "gelu": sympy.expand(_gelu(_X)),
    "gelu_tanh": sympy.expand(_gelu(_X, "tanh")),
    "silu": sympy.expand(_X * _sigmoid(_X)),
}
_GRADIENTS = {name: sympy.expand(_GRADIENT * slope) for name, slope in _slopes(_X)}

Formulas = dict[Node, Any]


def activation_of(start: Node, saved: bool = False) -> tuple[str, Node] | None:
    """The activation that is the only use of `start`, and the node that holds its result.

    With `saved`, the graph may return `start` too.
    """
    known = {start: _X}
    for node in _sole_results(start, known, lambda node: _formula(node, known), saved):
        if name := _name_among(_ACTIVATIONS, known[node]):
            return name, node
    return None


def slope_of(start: Node) -> tuple[str, Node, Node] | None:
    """If `start` is only multiplied by an activation's slope: that, its argument and the result."""
    known, arguments = {start: _GRADIENT}, set()

    def read(node: Node) -> Any:
        for operand in _tensors(node):
            if operand not in known:
                argument, known[operand] = _from_one_tensor(operand, {}, _MOST_NODES)
                arguments.add(argument)
        return _formula(node, known) if len(arguments) < 2 else None

    for node in _sole_results(start, known, read, saved=False):
        if name := _name_among(_GRADIENTS, known[node]):
            return name, arguments.pop(), node
    return None


def activated_from(node: Node) -> tuple[str | None, Node]:
    """The earliest tensor of which the node is a function, and which activation that is, if any."""
    argument, formula = _from_one_tensor(node, {}, _MOST_NODES)
    return _name_among(_ACTIVATIONS, formula), argument


def _sole_results(
    start: Node, known: Formulas, read: Callable[[Node], Any], saved: bool
) -> Iterator[Node]:
    """Each later node through which all that depends on `start` passes, while all is arithmetic.

    `read` gives a node's formula, which goes into `known`.
    """
    waiting: list[Node] = []
    node = start
    for _ in range(_MOST_NODES):
        for user in node.users:
            if user not in waiting and not (saved and user.op == "output" and known[node] == _X):
                heapq.heappush(waiting, user)
        if not waiting or not _is_arithmetic(node := heapq.heappop(waiting)):
            return
        if (formula := read(node)) is None:
            return
        known[node] = formula
        if not waiting:
            yield node


def _from_one_tensor(node: Node, seen: dict[Node, Any], depth: int) -> tuple[Node, Any]:
    """The earliest tensor of which the node is a function, and that function."""
    if node not in seen:
        seen[node] = node, _X
        if depth and _is_arithmetic(node):
            parts = {each: _from_one_tensor(each, seen, depth - 1) for each in _tensors(node)}
            sources = {source for source, _ in parts.values()}
            formula = _formula(node, {each: part for each, (_, part) in parts.items()})
            if len(sources) == 1 and formula is not None:
                seen[node] = sources.pop(), formula
    return seen[node]


def _name_among(expected: dict[str, Any], formula: Any) -> str | None:
    """A slope's factors are products of constants, which some spellings work out beforehand."""
    terms = sympy.expand(formula).as_coefficients_dict()
    for name, each in expected.items():
        wanted = each.as_coefficients_dict()
        if terms.keys() == wanted.keys() and all(
            math.isclose(terms[key], wanted[key], rel_tol=2e-6) for key in wanted
        ):
            return name
    return None


def _is_arithmetic(node: Node) -> bool:
    return keeps_values(node) or (
        node.target in _MEANINGS and node.kwargs.keys() <= {"approximate"}
    )


def _tensors(node: Node) -> list[Node]:
    """Its operands, but for the symbolic sizes that a reshape takes."""
    return [each for each in node.all_input_nodes if isinstance(value(each), torch.Tensor)]


def _formula(node: Node, known: Formulas) -> Any:
    if keeps_values(node):
        return known.get(node.args[0])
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
    if formula is None or sympy.count_ops(formula) > _MOST_OPERATIONS:
        return None
    return formula if _degree(formula) <= _MOST_DEGREE else None


def _degree(formula: Any) -> Any:
    """What multiplying out costs grows with this. A function counts as one more variable."""
    if formula.is_Pow:
        return abs(formula.exp) * _degree(formula.base)
    if formula.is_Add or formula.is_Mul:
        return (max if formula.is_Add else sum)(map(_degree, formula.args))
    return int(not formula.is_number)
