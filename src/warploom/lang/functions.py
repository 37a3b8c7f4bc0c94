"""Functions of traced numbers, and of each element of a tile. Floats are computed in float32."""

from typing import Any

from warploom import ir
from warploom.ir import exprs
from warploom.ir.dtypes import as_dtype
from warploom.ir.walk import variables
from warploom.lang.builder import current, is_tracing
from warploom.lang.values import Value, apply, lift, unwrap


def cast(value: Any, dtype: Any) -> Any:
    """Converts by value. FP8 saturates at its largest finite value, and keeps NaN."""
    return lift(lambda x: ir.cast(x, as_dtype(dtype)), value)


def bitcast(value: Any, dtype: Any) -> Any:
    """The same bits, as another type of the same width."""
    return lift(lambda x: exprs.bitcast(ir.as_expr(x), as_dtype(dtype)), value)


def select(condition: Any, yes: Any, no: Any) -> Value:
    """Only the chosen side is evaluated, so the other may index out of bounds."""
    chosen = Value(ir.op("select", *map(unwrap, (condition, yes, no))), [condition, yes, no])
    if is_tracing() and isinstance(chosen.expr, ir.Op) and chosen.expr.kind == "select":
        # If a store comes before its use, the choice is kept, and not the load that it guards.
        builder = current()
        read = [var for side in chosen.expr.args[1:] for var in variables(side) & builder.snapshots]
        if read:
            name = min(var.name for var in read).split()[0]
            return Value(builder.snapshot(chosen.expr, name), [condition, yes, no])
    return chosen


def where(condition: Any, yes: Any, no: Any) -> Any:
    """For each element of tiles, `yes` or `no`. Unlike `select`'s, both sides are evaluated."""
    return apply("select", condition, yes, no)


def minimum(a: Any, b: Any) -> Any:
    """NaN if either is NaN."""
    return apply("min", a, b)


def maximum(a: Any, b: Any) -> Any:
    """NaN if either is NaN."""
    return apply("max", a, b)


def ceil_div(a: Any, b: Any) -> Any:
    """`a / b` rounded up, for a positive `b`. Python integers give a Python integer."""
    return (a + (b - 1)) // b


def fma(a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, rounded once."""
    return apply("fma", a, b, c)


def exp(x: Any) -> Any:
    return apply("exp", x)


def exp2(x: Any) -> Any:
    return apply("exp2", x)


def log(x: Any) -> Any:
    return apply("log", x)


def log2(x: Any) -> Any:
    return apply("log2", x)


def sqrt(x: Any) -> Any:
    return apply("sqrt", x)


def rsqrt(x: Any) -> Any:
    """`1 / sqrt(x)`."""
    return apply("rsqrt", x)


def sin(x: Any) -> Any:
    return apply("sin", x)


def cos(x: Any) -> Any:
    return apply("cos", x)


def tanh(x: Any) -> Any:
    return apply("tanh", x)


def erf(x: Any) -> Any:
    return apply("erf", x)


def floor(x: Any) -> Any:
    """The largest whole number that is at most `x`, as a float."""
    return apply("floor", x)


def round(x: Any) -> Any:
    """The nearest whole number, as a float. A tie goes to the even one."""
    return apply("round", x)
