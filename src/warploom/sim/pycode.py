"""Writes Python for expressions of the IR. Kernels and instructions' semantics both build on it.

The text holds only numbers and names made here: all else reaches the code through its namespace.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from warploom import ir
from warploom.ir.exprs import arithmetic_type
from warploom.sim import arithmetic, bits

_INFIX = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "floordiv": "//",
    "mod": "%",
    "and": "&",
    "or": "|",
    "xor": "^",
    "lt": "<",
    "le": "<=",
    "eq": "==",
    "ne": "!=",
}


def as_tuple(parts: list[str]) -> str:
    return f"({''.join(f'{part}, ' for part in parts)})"


def stored_value(store: ir.Store) -> ir.Expr:
    """The element's new value, with any reduction written out."""
    if not store.reduce:
        return store.value
    dtype = store.buffer.dtype
    old = ir.cast(ir.Load(store.buffer, store.indices), arithmetic_type(dtype))
    return ir.cast(ir.op(store.reduce, old, store.value), dtype)


class Writer:
    def __init__(self) -> None:
        self.variables: dict[str, str] = {}
        self._namespace: dict[str, Any] = {}
        self._lines: list[str] = []
        self._depth = self._count = 0

    def fresh(self, prefix: str = "v") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def refer(self, value: object) -> str:
        name = f"c{id(value):x}"
        self._namespace[name] = value
        return name

    def call(self, function: Callable[..., Any], *arguments: str) -> str:
        return f"{self.refer(function)}({', '.join(arguments)})"

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    @contextlib.contextmanager
    def nested(self, header: str) -> Iterator[None]:
        self.line(f"{header}:")
        self._depth += 1
        self.line("pass")
        yield
        self._depth -= 1

    def bind(self, name: str, value: str | None = None) -> str:
        self.variables[name] = self.fresh()
        if value is not None:
            self.line(f"{self.variables[name]} = {value}")
        return self.variables[name]

    def compiled(self, name: str) -> Callable[..., Any]:
        exec(compile("\n".join(self._lines), "<simulated kernel>", "exec"), self._namespace)
        return self._namespace[name]

    def tuple_of(self, exprs: tuple[ir.Expr, ...]) -> str:
        return as_tuple([self.expr(expr) for expr in exprs])

    def expr(self, expr: ir.Expr) -> str:
        match expr:
            case ir.Const(value, dtype):
                return (
                    self.refer(arithmetic.number(value, dtype)) if dtype.is_float else f"({value})"
                )
            case ir.Var(name):
                return self.variables[name]
            case ir.Op(kind, args, dtype) if args:
                return self.operation(kind, args[0].dtype, dtype, [self.expr(arg) for arg in args])
        raise AssertionError(f"cannot simulate {expr}")

    def operation(self, kind: str, given: ir.DType, dtype: ir.DType, args: list[str]) -> str:
        if kind in _INFIX:
            text = f"({args[0]} {_INFIX[kind]} {args[1]})"
        elif kind == "neg":
            text = f"(-{args[0]})"
        elif kind == "not":
            text = f"({args[0]} ^ True)" if dtype.kind == "bool" else f"(~{args[0]})"
        else:
            return self.call(_function(kind, given, dtype), *args)
        return f"({text} & {256**dtype.size_bytes - 1})" if dtype.kind == "uint" else text


def _function(kind: str, given: ir.DType, dtype: ir.DType) -> arithmetic.Function:
    match kind:
        case "cast":
            return arithmetic.converter(given, dtype)
        case "bitcast":
            return arithmetic.reinterpreter(given, dtype)
        case "select":
            return arithmetic.chooser(dtype)
        case "shl" | "shr":
            return arithmetic.shifter(dtype, kind == "shl")
    return arithmetic.FUNCTIONS.get(kind) or bits.FUNCTIONS[kind]
