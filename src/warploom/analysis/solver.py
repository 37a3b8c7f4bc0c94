"""Asks isl whether constraints on loop indices have a solution.

Constraints are text in isl's notation. What is not affine, such as an index read from memory, is
left unconstrained where a question is about what *may* happen, and counts as false where it is
about what is *sure* to. Either way an answer errs towards refusing a step.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from warploom import ir
from warploom.analysis.accesses import Access, Time
from warploom.errors import ScheduleError
from warploom.ir import walk
from warploom.ir.dtypes import boolean

TRUE, FALSE = "0 = 0", "0 = 1"
_MAX_OPERATIONS = 3_000_000  # a few seconds; ordinary questions take some hundreds
_RELATIONS = {"lt": ("<", ">="), "le": ("<=", ">"), "eq": ("=", "!="), "ne": ("!=", "=")}


def all_of(parts: Iterable[str]) -> str:
    kept = [part for part in dict.fromkeys(parts) if part != TRUE]
    return FALSE if FALSE in kept else _joined(" and ", kept, TRUE)


def any_of(parts: Iterable[str]) -> str:
    kept = [part for part in dict.fromkeys(parts) if part != FALSE]
    return TRUE if TRUE in kept else _joined(" or ", kept, FALSE)


def _joined(word: str, parts: list[str], empty: str) -> str:
    return f"({word.join(parts)})" if len(parts) > 1 else parts[0] if parts else empty


class Query:
    """One question. Sizes and scalar parameters are unknowns that all its points share."""

    def __init__(self) -> None:
        self._shared: dict[ir.Expr, str] = {}
        self._indices: list[str] = []
        self._count = 0

    def point(
        self,
        loops: Sequence[ir.For],
        loaded: frozenset[ir.Var] = frozenset(),
        like: "Point | None" = None,
        depth: int = 0,
        hidden: bool = False,
    ) -> "Point":
        """An iteration of `loops`, whose first `depth` indices are those of the point `like`.

        The other indices of a `hidden` point are bound by its `exists`.
        """
        names, own = {}, []
        for place, loop in enumerate(loops):
            if like is not None and place < depth:
                names[loop.var] = like.names[like.loops[place].var]
            else:
                self._count += 1
                own.append(f"i{self._count}")
                names[loop.var] = own[-1]
        if not hidden:
            self._indices += own
        return Point(self, tuple(loops), names, own, loaded)

    def at(self, access: Access, **options: Any) -> "Point":
        return self.point(access.loops, access.loaded, **options)

    def unknown(self, expr: ir.Expr) -> str:
        return self._shared.setdefault(expr, f"n{len(self._shared)}")

    def solve(self, constraint: str, unless: Sequence[str] = ()) -> "Solution | None":
        """Values that satisfy `constraint` and none of `unless`, if there are any."""
        if constraint == FALSE or TRUE in unless:
            return None
        names = (*self._shared.values(), *self._indices)
        texts = tuple(part for part in (constraint, *unless) if part != FALSE)
        found = _difference(names, texts)
        return None if found is None else Solution(names, found, self._shared)


class Point:
    """Turns expressions at one iteration into constraints."""

    def __init__(
        self,
        query: Query,
        loops: tuple[ir.For, ...],
        names: dict[ir.Var, str],
        own: list[str],
        loaded: frozenset[ir.Var],
    ) -> None:
        self.query, self.loops, self.names = query, loops, names
        self._own, self._loaded = own, loaded

    def value(self, expr: ir.Expr | int) -> str | None:
        """None if the expression is not affine."""
        if isinstance(expr, int):
            return str(expr)
        if expr.dtype.kind != "int":
            return None
        match expr:
            case ir.Const(value):
                return f"({value})" if value < 0 else str(value)
            case ir.Var() if expr in self.names:
                return self.names[expr]
            case ir.Op("cast", (inner,)) if inner.dtype.size_bytes <= expr.dtype.size_bytes:
                return self.value(inner)
            case ir.Op("add" | "sub" | "min" | "max" as kind, (a, b)):
                form = {"add": "({} + {})", "sub": "({} - {})"}.get(kind, kind + "({}, {})")
                return self._formatted(form, a, b)
            case ir.Op("neg", (a,)):
                return self._formatted("(0 - {})", a)
            case ir.Op("mul", (a, ir.Const(factor)) | (ir.Const(factor), a)):
                return self._formatted(f"({factor} * ({{}}))", a)
            case ir.Op("shl", (a, ir.Const(bits))):
                return self.value(a * (1 << bits))
            case ir.Op("shr", (a, ir.Const(bits))):
                return self.value(a // (1 << bits))
            case ir.Op("floordiv", (a, ir.Const(divisor))) if divisor > 0:
                return self._formatted(f"floor(({{}}) / {divisor})", a)
            case ir.Op("mod", (a, ir.Const(divisor))) if divisor > 0:
                return self._formatted(f"(({{}}) mod {divisor})", a)
        return self.query.unknown(expr) if self._is_invariant(expr) else None

    def holds(self, condition: ir.Expr, sure: bool = False, truth: bool = True) -> str:
        """Where `condition` may have the value `truth`, or is `sure` to."""
        match condition:
            case ir.Const(value):
                return TRUE if bool(value) == truth else FALSE
            case ir.Op("not", (inner,)):
                return self.holds(inner, sure, not truth)
            case ir.Op("and" | "or" as kind, parts, dtype) if dtype is boolean:
                join = all_of if (kind == "and") == truth else any_of
                return join(self.holds(part, sure, truth) for part in parts)
            case ir.Op(kind, (a, b)) if kind in _RELATIONS:
                if text := self._formatted(f"{{}} {_RELATIONS[kind][not truth]} {{}}", a, b):
                    return text
        if self._is_invariant(condition):
            return f"{self.query.unknown(condition)} {'>' if truth else '<='} 0"
        return FALSE if sure else TRUE

    def runs(self, guards: Iterable[ir.Expr] = (), sure: bool = False) -> str:
        """Where each index is within its loop's extent, and the guards hold."""
        parts = []
        for loop in self.loops:
            parts += [f"0 <= {self.names[loop.var]}"]
            parts += [self.holds(ir.op("lt", loop.var, loop.extent), sure)]
        return all_of([*parts, *(self.holds(guard, sure) for guard in guards)])

    def same(
        self,
        mine: Sequence[ir.Expr | int],
        other: "Point",
        theirs: Sequence[ir.Expr | int],
        sure: bool = False,
    ) -> str:
        """Where the expressions here may equal those at the other point, or are `sure` to."""
        pairs = [(self.value(a), other.value(b)) for a, b in zip(mine, theirs, strict=True)]
        unknown = FALSE if sure else TRUE
        return all_of(
            unknown if a is None or b is None else TRUE if a == b else f"{a} = {b}"
            for a, b in pairs
        )

    def exists(self, constraint: str) -> str:
        if not self._own or constraint == FALSE:
            return constraint
        return f"(exists ({', '.join(self._own)} : {constraint}))"

    def _formatted(self, form: str, *args: ir.Expr) -> str | None:
        texts = [self.value(arg) for arg in args]
        return None if None in texts else form.format(*texts)

    def _is_invariant(self, expr: ir.Expr) -> bool:
        return not any(
            isinstance(node, ir.Load)
            or (isinstance(node, ir.Var) and (node in self.names or node in self._loaded))
            for node in walk.subexprs(expr)
        )


def earlier(first: Point, mine: Time, second: Point, theirs: Time) -> str:
    """Where one time, whose entries are affine, comes before another."""
    ways: list[str] = []
    equal: list[str] = []
    for a, b in zip(mine, theirs, strict=False):
        if isinstance(a, int) and isinstance(b, int):
            if a == b:
                continue
            return any_of([*ways, all_of(equal) if a < b else FALSE])
        left, right = first.value(a), second.value(b)
        assert left is not None and right is not None, "a time is affine"
        if left != right:
            ways.append(all_of([*equal, f"{left} < {right}"]))
            equal.append(f"{left} = {right}")
    return any_of(ways)


class Solution:
    """The smallest solution, which is worked out only if a message wants it."""

    def __init__(self, names: tuple[str, ...], found: Any, shared: Mapping[ir.Expr, str]) -> None:
        self._names, self._found, self._shared = names, found, shared

    @functools.cached_property
    def _values(self) -> dict[str, int]:
        isl, context = _isl()
        context.reset_operations()
        positive = all_of(f"{name} >= 0" for name in self._names)
        natural = self._found & isl.Set(f"{{ [{', '.join(self._names)}] : {positive} }}", context)
        point = (self._found if natural.is_empty() else natural.lexmin()).sample_point()
        return {
            name: point.get_coordinate_val(isl.dim_type.set, place).to_python()
            for place, name in enumerate(self._names)
        }

    def sizes(self) -> dict[ir.Var, int]:
        return {v: self._values[name] for v, name in self._shared.items() if isinstance(v, ir.Var)}

    def indices(self, point: Point) -> dict[ir.Var, int]:
        return {var: self._values[name] for var, name in point.names.items()}

    def element(self, point: Point, access: Access) -> str:
        """The element that the access touches, such as `c[0, 3]`."""
        known = {**self.sizes(), **self.indices(point)}
        values = {var: ir.const(n, var.dtype) for var, n in known.items() if var.dtype.is_integer}
        indices = tuple(walk.substitute_expr(index, values) for index in access.indices)
        return ir.print_expr(ir.Load(access.buffer, indices))

    def iteration(self, point: Point) -> str:
        """Such as `i=0, k=1`. The loops inside an instruction's semantics are left out."""
        named = [(var.name, n) for var, n in self.indices(point).items() if "'" not in var.name]
        return ", ".join(f"{name}={n}" for name, n in named)


@functools.cache
def _isl() -> tuple[Any, Any]:
    import islpy  # takes longer to load than all the rest of Warploom

    context = islpy.Context()
    context.set_max_operations(_MAX_OPERATIONS)
    return islpy, context


@functools.lru_cache(maxsize=8192)
def _difference(names: tuple[str, ...], texts: tuple[str, ...]) -> Any:
    """The first set less the others, or None if that is empty."""
    isl, context = _isl()
    context.reset_operations()
    try:
        sets = (isl.Set(f"{{ [{', '.join(names)}] : {text} }}", context) for text in texts)
        found = functools.reduce(lambda a, b: a.subtract(b), sets)
        return None if found.is_empty() else found
    except isl.Error as error:
        if "maximal number of operations" not in str(error):
            raise
        raise ScheduleError(
            "the indices have too many nested divisions to analyse. Apply this step before "
            "fusing and splitting the loops again."
        ) from None
