"""Fragments, as one thread sees them: which elements it holds, and in which registers."""

import dataclasses
import math
from collections.abc import Sequence

from warploom import ir
from warploom.errors import Error
from warploom.ir import walk
from warploom.isa.encoding import layout_of

_WARP, _LANE, _THREAD = (ir.op(f"{unit}_index") for unit in ("warp", "lane", "thread"))


def expand_elements(proc: ir.Proc) -> ir.Proc:
    """Each `Elements` becomes an unrolled loop for each register digit of its view."""
    facts, taken = ir.Facts.of(proc), walk.names(proc)

    def rule(stmt: ir.Stmt) -> ir.Block:
        return (
            _ElementLoop(stmt, facts, taken).block() if isinstance(stmt, ir.Elements) else (stmt,)
        )

    return dataclasses.replace(proc, body=walk.rewrite(proc.body, rule))


def check_ownership(proc: ir.Proc) -> None:
    """Refuses an access to an element of a fragment that another thread may hold."""
    facts = ir.Facts.of(proc)
    proved: set[ir.Load] = set()
    for stmt in walk.statements(proc.body):
        accesses = [n for e in walk.own_exprs(stmt) for n in walk.subexprs(e)]
        if isinstance(stmt, ir.Store):
            accesses.append(ir.Load(stmt.buffer, stmt.indices))
        for access in accesses:
            if not isinstance(access, ir.Load) or access.buffer.space != "fragment":
                continue
            require_transparent(access.buffer, stmt.source)
            if access not in proved and not _is_owned(access, facts):
                message = (
                    f"another thread may hold {ir.print_expr(access)}. A thread reaches its own "
                    f"elements by `for i, j in isa.elements({access.buffer.name}):`. Tiles that "
                    "threads hold in different ways meet through shared memory, with wl.copy."
                )
                raise Error(ir.located(message, stmt.source))
            proved.add(access)


def register_index(buffer: ir.Buffer, indices: Sequence[ir.Expr], facts: ir.Facts) -> ir.Expr:
    """The element's place among those that its thread holds."""
    known = [_resolved(index, facts) for index in indices]
    return facts.simplify(ir.as_expr(layout_of(buffer).position(known, "register")))


class _ElementLoop:
    def __init__(self, loop: ir.Elements, facts: ir.Facts, taken: set[str]) -> None:
        self.loop, self.facts, self.taken = loop, facts, taken
        self.counters: list[tuple[ir.Var, int]] = []
        self.guards: list[ir.Expr] = []

    def block(self) -> ir.Block:
        view, source = self.loop.view, self.loop.source
        require_transparent(view.buffer, source)
        visited = dict(zip(view.dims, zip(self.loop.vars, view.extents, strict=True), strict=True))
        lets: list[ir.Stmt] = []
        for dim, digits in enumerate(layout_of(view.buffer).dims):
            var, extent = visited.get(dim, (ir.Var("e"), 1))
            index = self.index(var.name, digits, view.origin[dim], extent)
            if dim in visited:
                lets.append(ir.Let(var, index, source=source))

        guard: ir.Expr = ir.as_expr(True)
        for condition in self.guards:
            guard = guard & self.facts.simplify(condition)
        body = self.loop.body
        if guard != ir.as_expr(True) or not self.counters:  # the `If` also scopes the names
            body = (ir.If(guard, (*lets, *body), source=source),)
        else:
            body = (*lets, *body)
        for counter, count in reversed(self.counters):
            body = (ir.For(counter, ir.Const(count), body, "unroll", source=source),)
        return body

    def index(self, name: str, digits: Sequence[ir.Digit], start: ir.Expr, extent: int) -> ir.Expr:
        """The index within the view of the element that this thread visits, on one dimension."""
        inner = digits_within(digits, extent, math.gcd(*self.facts.congruence(start)))
        if inner is not None:
            earlier = len(self.counters)
            index = self.composed(name, inner)
            held = _ownership(digits, _resolved(start, self.facts) + index, self.facts)
            if all(condition == ir.as_expr(True) for condition in held):
                return index
            del self.counters[earlier:]
        # Visit the whole dimension, and skip what is outside.
        index = self.composed(name, digits) - start
        self.guards += [ir.op("le", 0, index), ir.op("lt", index, extent)]
        return index

    def composed(self, name: str, digits: Sequence[ir.Digit]) -> ir.Expr:
        index: ir.Expr = ir.Const(0)
        for digit in digits:
            value = thread_digit(digit)
            if digit.axis == "register":
                value = ir.Var(walk.fresh_name(f"{name}_part", self.taken))
                self.counters.append((value, digit.extent))
                self.facts.add_loop(value, ir.Const(digit.extent))
            index = index * digit.extent + value
        return self.facts.simplify(index)


def digits_within(digits: Sequence[ir.Digit], extent: int, multiple: int) -> list[ir.Digit] | None:
    """The digits that vary in a slice that starts on a `multiple`, if it is a whole block."""
    inner: list[ir.Digit] = []
    weight = 1
    for place, digit in reversed(list(enumerate(digits))):
        part = min(digit.extent, extent // weight)
        if part <= 1:
            break
        free = place == 0 and digit.axis == "register"  # no digit above it to carry into
        if not free and (digit.extent % part or multiple % (weight * part)):
            return None
        inner.insert(0, digit._replace(extent=part))
        weight *= part
    return inner if weight == extent else None


def thread_digit(digit: ir.Digit) -> ir.Expr:
    """This thread's value of a digit."""
    if digit.stride % 32 == 0:
        return _WARP // max(1, digit.stride // 32) % digit.extent
    if 32 % (digit.stride * digit.extent) == 0:
        return _LANE // digit.stride % digit.extent
    return (_WARP * 32 + _LANE) // digit.stride % digit.extent


def _ownership(digits: Sequence[ir.Digit], index: ir.Expr, facts: ir.Facts) -> list[ir.Expr]:
    """The conditions under which this thread holds `index`, on one dimension."""
    conditions, weight = [], 1
    for place, digit in reversed(list(enumerate(digits))):
        if digit.axis == "thread":
            value = index // weight % digit.extent if place else index // weight
            conditions.append(facts.simplify(ir.op("eq", value, thread_digit(digit))))
        weight *= digit.extent
    return conditions


def _is_owned(access: ir.Load, facts: ir.Facts) -> bool:
    return all(
        condition == ir.as_expr(True)
        for digits, index in zip(layout_of(access.buffer).dims, access.indices, strict=True)
        for condition in _ownership(digits, _resolved(index, facts), facts)
    )


def _resolved(index: ir.Expr, facts: ir.Facts) -> ir.Expr:
    """`index` in terms of the warp, the lane and loop counters."""

    def rule(node: ir.Expr) -> ir.Expr:
        return _WARP * 32 + _LANE if node == _THREAD else node

    return facts.simplify(walk.rewrite_expr(facts.expand(index), rule))


def require_transparent(buffer: ir.Buffer, source: ir.Source | None) -> None:
    if opaque := layout_of(buffer).opaque:
        message = (
            f"the order of the elements of `{buffer.name}`, a {opaque} fragment, is unspecified. "
            "Store it to memory, and work on it there."
        )
        raise Error(ir.located(message, source))
