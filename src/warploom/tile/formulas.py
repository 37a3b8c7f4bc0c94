"""A user's epilogue: a Python function of one number, kept as its printed expression.

The text is part of a problem, so it reaches tuning folders and workload files and comes back from
them. It is therefore parsed, and never evaluated by Python.
"""

import ast
import functools
import operator
from collections.abc import Callable
from typing import Any

from warploom import isa, lang
from warploom.errors import Error
from warploom.ir import Const, Expr, Op, Var, cast, print_expr
from warploom.ir.dtypes import DTYPES, f32
from warploom.ir.exprs import APPROXIMATIONS, COLLECTIVES, FLOAT_FUNCTIONS, POSITIONS
from warploom.lang import Value

MOST_OPERATIONS = 256

# Issue slots of the operations that are not one instruction. A negation or an absolute value is a
# modifier of the instruction that uses it.
_SLOTS = {"neg": 0, "abs": 0, "bitcast": 0, "div": 8, "floordiv": 20, "mod": 20}
_SLOTS |= dict.fromkeys(APPROXIMATIONS, 4)
_SLOTS |= dict.fromkeys(("exp", "exp2", "sqrt", "rsqrt"), 8)
_SLOTS |= dict.fromkeys(("log", "log2", "sin", "cos", "tanh", "erf"), 16)

_ARGUMENT = Var("x", f32)
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.USub: operator.neg,
    ast.Invert: operator.invert,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{
        f"wl.{name}": getattr(lang, name)
        for name in (*FLOAT_FUNCTIONS, "cast", "bitcast", "select", "minimum", "maximum")
    },
    **{f"isa.{name}": getattr(isa, name) for name in APPROXIMATIONS},
    "abs": abs,
    "float": float,
}


def trace_epilogue(function: Callable[[Any], Any]) -> str:
    """The text of `function(x)`, where `x` is one float32 element of the result."""
    if not callable(function):
        raise Error(f"`epilogue` must be a function of one number, not {function!r}.")
    try:
        result = function(Value(_ARGUMENT))
    except Error as error:
        raise Error(f"the epilogue cannot be traced: {error}") from error
    except Exception as error:
        raise Error(
            f"the epilogue cannot be traced: it raised {type(error).__name__}: {error}. It gets "
            "one traced number, and may use Python's operators, wl.exp, wl.log, wl.sqrt, wl.tanh, "
            "wl.erf, wl.select, wl.minimum and wl.maximum."
        ) from error
    if not isinstance(result, Value | int | float):
        raise Error(f"the epilogue must return one number, and it returned {result!r}.")
    expr = cast(result.expr if isinstance(result, Value) else result, f32)
    _check(expr)
    return print_expr(expr)


def apply_formula(text: str | None, x: Value) -> Value:
    """The epilogue of `x`, inside a kernel that is being traced. None leaves `x` as it is."""
    if text is None:
        return x
    try:
        return lang.cast(_evaluate(_parse(text), x), f32)
    except (SyntaxError, TypeError, ValueError, KeyError, ArithmeticError, RecursionError):
        raise Error(f"{text!r} is not an epilogue that Warploom printed.") from None


@functools.lru_cache(maxsize=64)
def formula_instructions(text: str) -> int:
    """About how many issue slots the epilogue takes. A repeated subexpression is computed once."""
    operations, pending = set(), [apply_formula(text, Value(_ARGUMENT)).expr]
    while pending:
        if isinstance(node := pending.pop(), Op) and node not in operations:
            operations.add(node)
            pending += node.args
    return sum(_SLOTS.get(operation.kind, 1) for operation in operations)


def _check(expr: Expr) -> None:
    """A value that is used twice counts twice, so this stops before it walks a huge tree."""
    pending, operations = [expr], 0
    while pending:
        node = pending.pop()
        if isinstance(node, Op) and node.kind not in (*POSITIONS, *COLLECTIVES):
            operations += 1
            pending += node.args
        elif not isinstance(node, Const) and node is not _ARGUMENT:
            raise Error("an epilogue may depend on nothing but its argument and fixed numbers.")
        if operations > MOST_OPERATIONS:
            raise Error(
                f"the epilogue has more than {MOST_OPERATIONS} operations, counting a value again "
                "for each use. Apply part of it outside the operator."
            )


@functools.lru_cache(maxsize=64)
def _parse(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def _evaluate(node: ast.expr, x: Value) -> Any:
    match node:
        case ast.Name("x"):
            return x
        case ast.Constant(int() | float() | "inf" | "-inf" | "nan" as value):
            return value
        case ast.Attribute(ast.Name("wl"), name):
            return DTYPES[name]
        case ast.UnaryOp(kind, operand):
            return _OPERATORS[type(kind)](_evaluate(operand, x))
        case ast.BinOp(left, kind, right) | ast.Compare(left, [kind], [right]):
            operands = _evaluate(left, x), _evaluate(right, x)
            # The printer folds two literals, and Python's own `1 << 10**12` would never end.
            if any(isinstance(operand, Value) for operand in operands):
                return _OPERATORS[type(kind)](*operands)
        case ast.Call(function, arguments, []):
            return _FUNCTIONS[ast.unparse(function)](*(_evaluate(a, x) for a in arguments))
    raise ValueError
