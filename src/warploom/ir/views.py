"""Views of views. The inner one keeps each edge of the outer one that it might cross."""

from collections.abc import Sequence

from warploom.ir.exprs import Const, Expr, as_expr, op
from warploom.ir.simplify import Facts
from warploom.ir.stmts import Bound, View


def subview(
    outer: View, starts: Sequence[Expr], shape: Sequence[Expr], dims: Sequence[int]
) -> View:
    """The box of `outer` from `starts`, which extends by `shape` along the buffer's `dims`."""
    inner = View(outer.buffer, outer.indices(starts), tuple(shape), tuple(dims), outer.rank)
    bounds = list(outer.bounds)
    for dim, extent in zip(outer.dims, outer.shape, strict=True):
        start = outer.origin[dim]
        if start == Const(0) and extent == outer.buffer.shape[dim]:
            continue
        bound = Bound(dim, start, Facts().simplify(start + extent))
        if _may_cross(inner, bound, Facts()):
            bounds.append(bound)
    return View(inner.buffer, inner.origin, inner.shape, inner.dims, inner.rank, tuple(bounds))


def crossings(view: View, bound: Bound, facts: Facts) -> tuple[Expr, Expr]:
    """Whether `view` starts before the bound's start, and whether it ends after its stop.

    Neither counts where that edge is the buffer's own.
    """
    start = view.origin[bound.dim]
    length = dict(zip(view.dims, view.shape, strict=True)).get(bound.dim, Const(1))
    never = as_expr(False)
    before = never if bound.start == Const(0) else op("lt", start, bound.start)
    ends_with_buffer = bound.stop == view.buffer.shape[bound.dim]
    after = never if ends_with_buffer else op("lt", bound.stop, start + length)
    return facts.simplify(before), facts.simplify(after)


def open_bounds(view: View, facts: Facts) -> tuple[Bound, ...]:
    """The view's bounds, less those that `facts` prove it to lie within."""
    return tuple(bound for bound in view.bounds if _may_cross(view, bound, facts))


def _may_cross(view: View, bound: Bound, facts: Facts) -> bool:
    return any(facts.bounds(test)[1] for test in crossings(view, bound, facts))
