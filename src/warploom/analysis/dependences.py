"""Dependence tests. Each returns a pair of iterations that touch one element, as evidence."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from warploom import ir
from warploom.analysis.accesses import Access, accesses
from warploom.analysis.solver import FALSE, TRUE, Point, Query, Solution, all_of, any_of, earlier

Relation = Callable[[Point, Point], str]


@dataclass(frozen=True, slots=True)
class Collision:
    """Two iterations that touch one element. It prints as the middle of an error message."""

    first: Access
    second: Access
    points: tuple[Point, Point]
    solution: Solution

    def __str__(self) -> str:
        a, b = self.first, self.second
        here, there = (
            f"({text})" if "," in text else text or "the top level"
            for text in map(self.solution.iteration, self.points)
        )
        element = self.solution.element(self.points[0], a)
        if a.writes and b.writes:
            fact = f"{here} and {there} both write {element}"
        else:
            verbs = ["writes" if access.writes else "reads" for access in (a, b)]
            fact = f"{here} {verbs[0]} {element}, and {there} {verbs[1]} it"
        pairs = zip(self.points, (a, b), strict=True)
        if any(point.value(index) is None for point, x in pairs for index in x.indices):
            fact += ", for all that can be known of an index that is not affine"
        sizes = ", ".join(f"{var.name}={n}" for var, n in self.solution.sizes().items())
        lines = dict.fromkeys(x.stmt.source.quoted() for x in (a, b) if x.stmt.source)
        return "\n".join([*lines, "", f"  {fact}{f' when {sizes}' if sizes else ''}."])


def conflicting(
    firsts: Sequence[Access], seconds: Sequence[Access], depth: int, commuting: bool = False
) -> Iterator[tuple[Access, Access]]:
    """The pairs that write and touch a buffer which outlives an iteration of `depth` + 1 loops.

    With `commuting`, two updates by the same reduction are no conflict.
    """
    for a, b in itertools.product(firsts, seconds):
        shared = a.buffer.name == b.buffer.name and a.scope <= depth
        if shared and (a.writes or b.writes) and not (commuting and a.commutes_with(b)):
            yield a, b


def collision(a: Access, b: Access, depth: int, relation: Relation) -> Collision | None:
    """Iterations of `a` and `b` in that relation, which share their first `depth` indices."""
    query = Query()
    first = query.at(a)
    second = query.at(b, like=first, depth=depth)
    related = relation(first, second)
    if related == FALSE:
        return None
    same = first.same(a.indices, second, b.indices)
    found = query.solve(all_of([related, same, first.runs(a.guards), second.runs(b.guards)]))
    return Collision(a, b, (first, second), found) if found else None


def precedes(a: Access, b: Access, depth: int) -> Collision | None:
    """An element that `a` touches before `b` does, within one iteration of `depth` loops."""
    return collision(a, b, depth, lambda first, second: earlier(first, a.time, second, b.time))


def apart(
    a: Access,
    b: Access,
    depth: int,
    mine: Sequence[ir.Expr | None],
    theirs: Sequence[ir.Expr | None],
    relation: Relation = lambda first, second: TRUE,
) -> Collision | None:
    """An element that `a` and `b` touch from different places, such as two threads.

    A place is a list of coordinates, in which None stands for several at once.
    """

    def differ(first: Point, second: Point) -> str:
        ways = []
        for here, there in zip(mine, theirs, strict=True):
            if here is None or there is None:
                return relation(first, second)
            ways += [earlier(first, (here,), second, (there,))]
            ways += [earlier(second, (there,), first, (here,))]
        return all_of([any_of(ways), relation(first, second)])

    return collision(a, b, depth, differ)


def carried(
    program: ir.Proc | Sequence[Access], loop: ir.For, commuting: bool = False
) -> Collision | None:
    """Two iterations of `loop` that depend on each other, within one of the loops around it."""
    every = accesses(program.body) if isinstance(program, ir.Proc) else program
    inside = [access for access in every if access.depth(loop) is not None]
    if not inside or loop.extent == ir.Const(1):
        return None
    depth = inside[0].depth(loop) or 0

    def later(first: Point, second: Point) -> str:
        return earlier(first, (loop.var,), second, (loop.var,))

    pairs = conflicting(inside, inside, depth, commuting)
    return next(filter(None, (collision(a, b, depth, later) for a, b in pairs)), None)


def counterexample(
    condition: ir.Expr,
    loops: Sequence[ir.For],
    guards: Sequence[ir.Expr] = (),
    loaded: frozenset[ir.Var] = frozenset(),
) -> str | None:
    """An iteration in which the guards may hold and `condition` may not."""
    query = Query()
    point = query.point(loops, loaded)
    fails = point.holds(condition, truth=False)
    found = None if fails == FALSE else query.solve(all_of([fails, point.runs(guards)]))
    return (found.iteration(point) or "the top level") if found else None


def always(
    condition: ir.Expr,
    loops: Sequence[ir.For],
    guards: Sequence[ir.Expr] = (),
    loaded: frozenset[ir.Var] = frozenset(),
) -> bool:
    """Whether `condition` holds, for all sizes, in every iteration that passes the guards.

    `loaded` are the variables that are neither indices nor the same throughout the program.
    """
    facts = ir.Facts()
    for loop in loops:
        facts.add_loop(loop.var, loop.extent)
    if facts.simplify(condition) == ir.as_expr(True):
        return True
    query = Query()
    point = query.point(loops, loaded)
    return not query.solve(all_of([point.holds(condition, truth=False), point.runs(guards)]))


def _shared_branches(a: Access, b: Access, depth: int) -> int:
    """How many `If`s are around both, and tested once for an iteration of `depth` loops."""
    pairs = zip(a.branches, a.guards, b.branches, b.guards, strict=False)
    alike = (
        mine == theirs and x == y and len(mine) <= 2 * depth + 1 for mine, x, theirs, y in pairs
    )
    return len(list(itertools.takewhile(bool, alike)))


def unwritten(
    use: Access, writes: Sequence[Access], depth: int, ordered: bool = True
) -> str | None:
    """An element of `use` that none of `writes` is sure to have set.

    Only writes in the same iteration of the first `depth` loops count, and if `ordered` only
    earlier ones.
    """
    found, point = _without_write(use, writes, depth, ordered)
    return found.element(point, use) if found else None


def unmatched(use: Access, writes: Sequence[Access], depth: int) -> str | None:
    """An iteration of `use` whose element none of `writes` is sure to touch, at any time."""
    found, point = _without_write(use, writes, depth, ordered=False)
    return (found.iteration(point) or "the top level") if found else None


def _without_write(
    use: Access, writes: Sequence[Access], depth: int, ordered: bool
) -> tuple[Solution | None, Point]:
    query = Query()
    point = query.at(use)
    ways = []
    for write in writes:
        other = query.at(write, like=point, depth=depth, hidden=True)
        guards = write.guards[_shared_branches(use, write, depth) :]
        parts = [other.runs(guards, True), other.same(write.indices, point, use.indices, True)]
        if ordered:
            parts.append(earlier(other, write.time, point, use.time))
        ways.append(other.exists(all_of(parts)))
    return query.solve(point.runs(use.guards), ways), point
