"""A user's epilogue function as text, which is how a problem holds it, and back.

The text is the printed expression in `x`. It may come from a file, so it is parsed against a
short list of operations and never evaluated as Python.
"""

import ast
import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

from warploom import ir, isa, lang
from warploom.errors import Error
from warploom.ir.dtypes import DTYPES, f32
from warploom.ir.walk import subexprs
from warploom.lang import Value
from warploom.lang.values import unwrap

MAX_OPERATIONS = 400
_MAX_CHARACTERS = 50 * MAX_OPERATIONS
_X = Value(ir.Var("x", f32))

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul,
    ast.Div: operator.truediv, ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod,
    ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor,
    ast.LShift: operator.lshift, ast.RShift: operator.rshift,
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.USub: operator.neg, ast.Invert: operator.inv,
}  # fmt: skip
_LANGUAGE = (
    lang.bitcast, lang.cast, lang.erf, lang.exp, lang.fma, lang.log, lang.maximum, lang.minimum,
    lang.select, lang.sqrt, lang.tanh,
)  # fmt: skip
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": abs,
    **{f"wl.{function.__name__}": function for function in _LANGUAGE},
    **{f"isa.{f.__name__}": f for f in (isa.fast_exp2, isa.fast_reciprocal, isa.fast_tanh)},
}


def trace_formula(function: Callable[[Value], Any]) -> str:
    """The text of `function`, which takes one float32 element and returns its replacement."""
    if not callable(function):
        raise Error(f"`epilogue` is a function of one number, not a {type(function).__name__}.")
    try:
        result = function(_X)
        if result is None:
            raise Error("it returns nothing.")
        expr = ir.cast(unwrap(result), f32)
    except Exception as error:
        advice = "" if isinstance(error, Error) else (
            " It is called once, on a traced number: use arithmetic, comparisons, wl.select, "
            "wl.minimum, wl.maximum, wl.exp, wl.log, wl.sqrt, wl.tanh and wl.erf."
        )  # fmt: skip
        raise Error(f"cannot trace `epilogue`: {str(error).rstrip('.')}.{advice}") from error
    operations = (node for node in subexprs(expr) if isinstance(node, ir.Op))
    if next(itertools.islice(operations, MAX_OPERATIONS, None), None) is not None:
        raise Error(
            f"`epilogue` takes more than {MAX_OPERATIONS} operations, counting a value again "
            "each time that it is used. Simplify it, or apply it after the call."
        )
    try:
        text = ir.print_expr(expr)
    except RecursionError:
        raise Error("`epilogue` is nested too deeply. Simplify it.") from None
    parse_formula(text)  # refuses what is no function of x alone, such as a thread's index
    return text


@functools.lru_cache(256)
def parse_formula(text: str) -> Callable[[Value], Value]:
    """The function on traced values that `text` spells."""
    if len(text) > _MAX_CHARACTERS:
        raise Error(f"an epilogue's text has at most {_MAX_CHARACTERS} characters.")
    try:
        tree = ast.parse(text, mode="eval").body

        def function(x: Value) -> Value:
            return lang.cast(_evaluate(tree, x), f32)

        function(_X)
    except (Error, SyntaxError, ValueError, TypeError, ArithmeticError, RecursionError) as error:
        raise Error(f"cannot use the epilogue {text[:200]!r}: {error}") from None
    return function


def _evaluate(node: ast.expr, x: Value) -> Any:
    match node:
        case ast.Name("x"):
            return x
        case ast.Constant(int() | float() as number):
            return number
        case ast.Call(ast.Name("float"), [ast.Constant("inf" | "-inf" | "nan" as word)], []):
            return float(str(word))
        case ast.Attribute(ast.Name("wl"), name) if name in DTYPES:
            return DTYPES[name]
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_evaluate(operand, x))
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            return _combine(sign, _evaluate(left, x), _evaluate(right, x))
        case ast.Compare(left, [test], [right]) if type(test) in _OPERATORS:
            return _combine(test, _evaluate(left, x), _evaluate(right, x))
        case ast.Call(callee, args, []) if ast.unparse(callee) in _FUNCTIONS:
            return _FUNCTIONS[ast.unparse(callee)](*(_evaluate(arg, x) for arg in args))
    raise Error(f"`{ast.unparse(node)[:60]}` is not arithmetic on the element `x`.")


def _combine(sign: ast.AST, left: Any, right: Any) -> Any:
    # Two literals combine as the kernel would combine them, not as Python's unbounded integers.
    if not isinstance(left, Value) and not isinstance(right, Value):
        left = Value(ir.as_expr(left))
    return _OPERATORS[type(sign)](left, right)
