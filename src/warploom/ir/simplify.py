"""What is known of integer expressions, and the simplifier that uses it.

Signed integers are taken not to overflow. Unsigned ones wrap, so they are left as they are.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from warploom.ir.dtypes import DType, boolean
from warploom.ir.exprs import (
    COLLECTIVES,
    Const,
    Expr,
    Load,
    Op,
    Var,
    const,
    memoized,
    op,
    with_args,
)
from warploom.ir.stmts import Elements, For, Let, Proc
from warploom.ir.walk import inputs, statements, substitute_expr, variables

Bounds = tuple[float, float]  # both ends included; infinite where nothing is known
Terms = dict[Expr, int]
_UNKNOWN: Bounds = (-math.inf, math.inf)
_Answer = TypeVar("_Answer")


@memoized
def linear(expr: Expr) -> tuple[Mapping[Expr, int], int]:
    """`expr` as a sum of terms with integer coefficients, and a constant."""
    terms: Terms = {}
    constant = _gather(expr, 1, terms)
    return {term: scale for term, scale in terms.items() if scale}, constant


def _gather(node: Expr, scale: int, terms: Terms) -> int:
    """Adds the terms of `scale * node` to `terms`, and returns its constant."""
    match node:
        case Const(value):
            return scale * value
        case Op("add", (a, b)):
            return _gather(a, scale, terms) + _gather(b, scale, terms)
        case Op("sub", (a, b)):
            return _gather(a, scale, terms) + _gather(b, -scale, terms)
        case Op("neg", (a,)):
            return _gather(a, -scale, terms)
        case Op("mul", (a, Const(factor)) | (Const(factor), a)):
            return _gather(a, scale * factor, terms)
    terms[node] = terms.get(node, 0) + scale
    return 0


def from_linear(terms: Mapping[Expr, int], constant: int, dtype: DType) -> Expr:
    return _from_linear(tuple(terms.items()), constant, dtype)


@memoized
def _from_linear(terms: tuple[tuple[Expr, int], ...], constant: int, dtype: DType) -> Expr:
    total: Expr = Const(0, dtype)
    for term, scale in terms:
        if scale > 0:
            total = total + term * scale
    if total == Const(0, dtype):
        total, constant = const(constant, dtype), 0
    for term, scale in terms:
        if scale < 0:
            total = total - term * -scale
    return total + constant if constant >= 0 else total - -constant


def _shared(method: Callable[["Facts", Expr], _Answer]) -> Callable[["Facts", Expr], _Answer]:
    """Reuses an answer wherever the block's size and the ranges of the variables are the same."""

    @memoized
    def answer(expr: Expr, ranges: frozenset[tuple[Var, Bounds]], *sizes: int) -> _Answer:
        return method(Facts(dict(ranges), {}, *sizes), expr)

    def ask(facts: "Facts", expr: Expr) -> _Answer:
        known = facts.ranges
        ranges = frozenset([(var, known[var]) for var in variables(expr) if var in known])
        return answer(expr, ranges, facts.threads, facts.cluster)

    return ask


@dataclass
class Facts:
    """The range of each variable, and the value of each `Let` that reads no memory."""

    ranges: dict[Var, Bounds] = field(default_factory=dict)
    definitions: dict[Var, Expr] = field(default_factory=dict)
    threads: int = 1024
    cluster: int = 16

    @staticmethod
    def of(proc: Proc) -> "Facts":
        """Names are bound once, so these facts hold wherever a name is in scope."""
        facts = Facts(dict.fromkeys(proc.sizes, (0, math.inf)))
        if proc.grid:
            facts.threads, facts.cluster = proc.grid.threads, proc.grid.cluster
        for stmt in statements(proc.body):
            match stmt:
                case Let() if stmt.var.dtype.kind == "int":
                    facts.ranges[stmt.var] = facts.bounds(stmt.value)
                    if not any(map(_depends_on_time, inputs(stmt.value))):
                        facts.definitions[stmt.var] = stmt.value
                case For():
                    facts.add_loop(stmt.var, stmt.extent)
                case Elements():
                    for var, extent in zip(stmt.vars, stmt.view.shape, strict=True):
                        facts.add_loop(var, extent)
        return facts

    def add_loop(self, var: Var, extent: Expr) -> None:
        self.ranges[var] = (0, max(0, self.bounds(extent)[1] - 1))

    def expand(self, expr: Expr) -> Expr:
        """`expr` with every defined variable written out."""
        while (expanded := substitute_expr(expr, self.definitions)) is not expr:
            expr = expanded
        return expr

    def bounds(self, expr: Expr) -> Bounds:
        if isinstance(expr, Op) and expr.dtype.kind == "int":
            return self._op_bounds(expr.kind, expr.args, expr.dtype)
        if isinstance(expr, Var) and expr in self.ranges:
            return self.ranges[expr]
        if isinstance(expr, Const) and not expr.dtype.is_float:
            return expr.value, expr.value
        if expr.dtype.kind in ("uint", "bool"):
            return 0, 1 if expr.dtype is boolean else 256**expr.dtype.size_bytes - 1
        return _UNKNOWN

    def _op_bounds(self, kind: str, args: tuple[Expr, ...], dtype: DType) -> Bounds:
        if not args:
            counts = {"thread_index": self.threads, "warp_index": -(-self.threads // 32)}
            counts |= {"lane_index": min(32, self.threads), "cluster_rank": self.cluster}
            return int(kind.startswith("grid_size")), counts.get(kind, math.inf) - 1
        (a, b), (c, d) = self.bounds(args[-2 if len(args) > 1 else 0]), self.bounds(args[-1])
        match kind:
            case "popcount":
                return 0, 32
            case "add":
                return a + c, b + d
            case "sub":
                return a - d, b - c
            case "neg":
                return -b, -a
            case "mul":
                corners = [x * y if x and y else 0 for x in (a, b) for y in (c, d)]
                return min(corners), max(corners)
            case "floordiv" if c == d > 0:
                return a if math.isinf(a) else a // c, b if math.isinf(b) else b // c
            case "floordiv" if a >= 0 and c >= 0:
                return 0, b
            case "mod" if c >= 0:
                return 0, min(d - 1, b) if a >= 0 else d - 1
            case "min":
                return min(a, c), min(b, d)
            case "max":
                return max(a, c), max(b, d)
            case "select":
                return min(a, c), max(b, d)
            case "and" if a >= 0 or c >= 0:
                return 0, min(b if a >= 0 else math.inf, d if c >= 0 else math.inf)
            case "cast":
                half = 1 << min(8 * dtype.size_bytes - 1, 31)
                if args[0].dtype.size_bytes < dtype.size_bytes or -half <= a <= b < half:
                    return a, b
        return _UNKNOWN

    def congruence(self, expr: Expr) -> tuple[int, int]:
        """`(modulus, residue)`: `expr` is `residue` plus a multiple of `modulus`, perhaps 0."""
        if expr.dtype.kind != "int":
            return 1, 0
        terms, residue = linear(expr)
        modulus = 0
        for term, scale in terms.items():
            match term:
                case Var() if term in self.definitions:
                    step, start = self.congruence(self.definitions[term])
                case Op("cast", (inner,), dtype) if dtype.size_bytes >= 4:
                    step, start = self.congruence(inner)
                case Op("mul", (a, b)):
                    step, start = math.gcd(*self.congruence(a)) * math.gcd(*self.congruence(b)), 0
                case Op("min" | "max" | "select", (*_, a, b)):
                    step, start = math.gcd(*self.congruence(a), *self.congruence(b)), 0
                case _:
                    step, start = 1, 0
            modulus, residue = math.gcd(modulus, step * scale), residue + start * scale
        return modulus, residue % modulus if modulus else residue

    def is_multiple(self, expr: Expr, factor: int) -> bool:
        """Whether `factor` is sure to divide `expr`."""
        return math.gcd(*self.congruence(expr)) % factor == 0

    @_shared
    def simplify(self, expr: Expr) -> Expr:
        """An expression with the same value wherever these facts hold."""
        return self._simplify_tree(expr)

    def _simplify_tree(self, expr: Expr) -> Expr:
        if isinstance(expr, Load):
            return Load(expr.buffer, tuple(map(self._simplify_tree, expr.indices)))
        if isinstance(expr, Op) and expr.args:
            expr = with_args(expr, tuple(map(self._simplify_tree, expr.args)))
        if isinstance(expr, Op) and expr.args and expr.args[0].dtype.kind == "int":
            return self._simplify_op(expr)
        if expr.dtype.kind == "int" and (known := self.bounds(expr))[0] == known[1]:
            return const(known[0], expr.dtype)
        return expr

    @_shared
    def _simplify_op(self, expr: Expr) -> Expr:
        match expr:
            case Op("add" | "sub" | "mul" | "neg"):
                return self._sum(*linear(expr), expr.dtype)
            case Op("floordiv" | "mod" as kind, (a, Const(divisor))) if divisor > 0:
                return self._divided(a, divisor)[kind == "mod"]
            case Op("min" | "max" | "lt" | "le" | "eq" | "ne" as kind, (a, b)):
                low, high = self.bounds(from_linear(*linear(a - b), a.dtype))
                if kind in ("min", "max"):
                    if high <= 0 or low >= 0:
                        return a if (high <= 0) == (kind == "min") else b
                elif low > 0 or high < 0 or low == high:
                    return op(kind, int(max(-1, min(1, low if low > 0 else high))), 0)
                elif (kind, low) == ("lt", 0) or (kind, high) == ("le", 0):
                    return Const(kind == "le", boolean)
        return expr

    def _sum(self, terms: Mapping[Expr, int], constant: int, dtype: DType) -> Expr:
        for term, scale in terms.items():
            match term:
                case Op("mod", (inner, Const(divisor))) if divisor > 0:
                    quotient = self._divided(inner, divisor)[0]
                    if terms.get(quotient) == scale * divisor:  # x // c * c + x % c is x
                        rest = {t: s for t, s in terms.items() if t not in (term, quotient)}
                        whole = from_linear(rest, constant, dtype) + inner * scale
                        return self._sum(*linear(whole), dtype)
        return from_linear(terms, constant, dtype)

    def _divided(self, expr: Expr, divisor: int) -> tuple[Expr, Expr]:
        """The quotient and the remainder."""
        dtype = expr.dtype

        def tidy(value: Expr) -> Expr:
            return from_linear(*linear(value), dtype)

        def parts(whole: Expr, factor: int) -> tuple[Expr, Expr]:
            terms, constant = linear(whole)
            multiples = {t: s // factor for t, s in terms.items() if s % factor == 0}
            others = {t: s for t, s in terms.items() if s % factor}
            return (
                from_linear(multiples, constant // factor, dtype),
                from_linear(others, constant % factor, dtype),
            )

        exact, rest = parts(expr, divisor)
        low, high = self.bounds(rest)
        if math.isfinite(high - low) and low // divisor == high // divisor:
            count = int(low // divisor)
            return tidy(exact + count), tidy(rest - count * divisor)
        factors = {math.gcd(scale, divisor) for scale in linear(rest)[0].values()} - {1}
        for factor in sorted(factors, reverse=True):
            coarse, fine = parts(rest, factor)
            low, high = self.bounds(fine)
            if low >= 0 and high < factor:  # the fine part never carries
                quotient, remainder = self._divided(coarse, divisor // factor)
                return tidy(exact + quotient), tidy(remainder * factor + fine)
        match rest:
            case Op("floordiv", (inner, Const(first))) if first > 0:
                return tidy(exact + inner // (first * divisor)), rest % divisor
            case Op("mod", (inner, Const(first))) if first > 0 and first % divisor == 0:
                return tidy(exact + rest // divisor), self._divided(inner, divisor)[1]
        return tidy(exact + rest // divisor), rest % divisor


def _depends_on_time(expr: Expr) -> bool:
    return isinstance(expr, Load) or (isinstance(expr, Op) and expr.kind in COLLECTIVES)
