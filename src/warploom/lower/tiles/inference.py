"""Passes layouts from fragment to fragment, through the loops and reductions that join them.

There is no search. What one operand's layout implies for another is taken at once; when nothing
more follows, the largest fragment left gets a blocked layout, and the passing goes on. If two
implications disagree, the first stands and the ownership check names the line of the second.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from warploom import ir
from warploom.ir import pseudo, walk
from warploom.ir.simplify import linear
from warploom.lower.fragments import digits_within
from warploom.lower.tiles import digits
from warploom.lower.tiles.blocked import VECTOR_BYTES, blocked_layout
from warploom.lower.tiles.uniformity import sharing_threads


@dataclass(frozen=True, slots=True)
class _Access:
    """Dimension d of the buffer is indexed by `origin[d]` plus the loop's index `axes[d]`."""

    buffer: ir.Buffer
    axes: tuple[int | None, ...]
    origin: tuple[ir.Expr, ...]


@dataclass(frozen=True, slots=True)
class _Visit:
    """The fragments that one loop, or one reduction, goes through together."""

    shape: tuple[int, ...]
    accesses: tuple[_Access, ...]

    def is_covered_by(self, access: _Access) -> bool:
        return all(axis in access.axes for axis, n in enumerate(self.shape) if n > 1)


def infer_layouts(proc: ir.Proc, known: dict[str, ir.Layout]) -> dict[str, ir.Layout]:
    """`known`, and a layout for each other fragment in a tile's work. Some are padded."""
    stmts = list(walk.statements(proc.body))
    allocated = (stmt.buffer for stmt in stmts if isinstance(stmt, ir.Alloc))
    if all(buffer.name in known for buffer in allocated if buffer.space == "fragment"):
        return known
    return _Inference(proc, stmts, known).run()


class _Inference:
    def __init__(self, proc: ir.Proc, stmts: list[ir.Stmt], known: dict[str, ir.Layout]) -> None:
        self.proc, self.layouts, self.facts = proc, dict(known), ir.Facts.of(proc)
        self.visits = [visit for stmt in stmts if (visit := self.visit_of(stmt))]
        self.copies = [walk.views(stmt) for stmt in stmts if pseudo.effect(stmt) == pseudo.COPY]
        self.sharing: dict[str, int] = {}

    def run(self) -> dict[str, ir.Layout]:
        used = dict.fromkeys(access.buffer for visit in self.visits for access in visit.accesses)
        while True:
            while self.spread(from_broadcast=False):
                pass
            left = [buffer for buffer in used if buffer.name not in self.layouts]
            if not left:
                return self.layouts
            if not self.spread(from_broadcast=True):
                largest = max(left, key=lambda b: (math.prod(b.extents), len(b.shape)))
                self.layouts[largest.name] = self.default(largest)

    def visit_of(self, stmt: ir.Stmt) -> _Visit | None:
        if isinstance(stmt, ir.Elements):
            own = ir.Load(stmt.view.buffer, stmt.view.indices(stmt.vars))
            accesses = (self.access(load, stmt.vars) for load in (own, *_elements(stmt.body)))
            return _Visit(stmt.view.extents, tuple(dict.fromkeys(accesses)))
        if not pseudo.effect(stmt):
            return None
        tile, *out = (view.buffer for view in walk.views(stmt) if view.buffer.space == "fragment")
        every = tuple(range(len(tile.shape)))
        whole = [_Access(tile, every, ir.View.whole(tile).origin)]
        for result in out:
            kept = tuple(axis for axis in every if axis not in pseudo.options(stmt)["axis"])
            whole.append(_Access(result, kept or (None,), ir.View.whole(result).origin))
        return _Visit(tile.extents, tuple(whole))

    def access(self, load: ir.Load, indices: Sequence[ir.Var]) -> _Access:
        axes, origin = [], []
        for index in map(self.facts.expand, load.indices):
            terms, _ = linear(index)
            axis = next((place for place, var in enumerate(indices) if terms.get(var) == 1), None)
            axes.append(axis)
            origin.append(index if axis is None else self.facts.simplify(index - indices[axis]))
        return _Access(load.buffer, tuple(axes), tuple(origin))

    def spread(self, from_broadcast: bool) -> bool:
        """One pass over the program. From a broadcast operand, it ends at the first new layout."""
        count = len(self.layouts)
        for visit in self.visits:
            for target in visit.accesses:
                if target.buffer.name in self.layouts:
                    continue
                for source in visit.accesses:
                    if source.buffer.name not in self.layouts:
                        continue
                    if layout := self.implied(visit, source, target, from_broadcast):
                        self.layouts[target.buffer.name] = layout
                        if from_broadcast:
                            return True
                        break
        return len(self.layouts) > count

    def implied(
        self, visit: _Visit, source: _Access, target: _Access, from_broadcast: bool
    ) -> ir.Layout | None:
        """The layout under which each thread holds what it needs of `target`."""
        layout = self.layouts[source.buffer.name]
        pairs = zip(source.axes, target.axes, strict=False)
        aligned = all(ours == theirs or None in (ours, theirs) for ours, theirs in pairs)
        if source.buffer.shape == target.buffer.shape and aligned:
            return layout
        is_number = all(axis is None for axis in source.axes)
        if layout.opaque or not (visit.is_covered_by(source) or (from_broadcast and not is_number)):
            return None
        replicas = list(layout.replicas)
        dims: list[digits.Digits] = []
        places = zip(target.buffer.extents, target.axes, target.origin, strict=True)
        for extent, axis, origin in places:
            found: digits.Digits | None = ()
            if axis is not None and axis in source.axes:
                dim = source.axes.index(axis)
                is_same = (source.buffer.extents[dim], source.origin[dim]) == (extent, origin)
                length = extent if is_same else visit.shape[axis]
                found = self.sliced(layout, source, dim, length)
            elif axis is not None and visit.shape[axis] > 1:
                found, replicas = _shared_out(visit.shape[axis], replicas), []
            if found is None or (digits.count(found) < extent and extent % digits.count(found)):
                return None
            repeats = -(-extent // digits.count(found))
            dims.append([ir.Digit(repeats, digits.OUTERMOST, "register"), *found])
        for dim, axis in enumerate(source.axes):
            if axis is not None and axis not in target.axes:
                dropped = self.sliced(layout, source, dim, visit.shape[axis])
                replicas += digits.on_threads(dropped or ())
        return digits.packed(dims, replicas)

    def sliced(
        self, layout: ir.Layout, access: _Access, dim: int, extent: int
    ) -> digits.Digits | None:
        if extent == access.buffer.extents[dim]:
            return layout.dims[dim]
        multiple = math.gcd(*self.facts.congruence(access.origin[dim]))
        whole, inner = layout.dims[dim], digits_within(layout.dims[dim], extent, multiple)
        in_fewer_threads = inner is None or digits.on_threads(inner) != digits.on_threads(whole)
        # The start of an axis is all of it, padded. The threads that lack it then stay idle.
        return whole if in_fewer_threads and access.origin[dim] == ir.Const(0) else inner

    def default(self, buffer: ir.Buffer) -> ir.Layout:
        self.sharing = self.sharing or sharing_threads(self.proc)
        joined = self.joined_with(buffer)
        alike = {other for other in joined if other.shape == buffer.shape}
        periods = list(buffer.extents)
        for visit in self.visits:
            for access in (access for access in visit.accesses if access.buffer in alike):
                for dim, (axis, origin) in enumerate(zip(access.axes, access.origin, strict=True)):
                    length = 1 if axis is None else visit.shape[axis]
                    periods[dim] = math.gcd(periods[dim], length, *self.facts.congruence(origin))
        memory = [
            view
            for views in self.copies
            for view in views
            if view.buffer.space != "fragment" and any(other.buffer in joined for other in views)
        ]
        contiguous = [
            view.dims.index(unit)
            for view in memory
            if view.buffer.space == "global" and view.shape == buffer.shape
            if (unit := view.buffer.contiguous_dim) is not None and unit in view.dims
        ]
        smallest = min((view.dtype.size_bytes for view in memory), default=VECTOR_BYTES)
        return blocked_layout(
            buffer.extents,
            periods,
            contiguous[0] if contiguous else len(periods) - 1,
            VECTOR_BYTES // smallest,
            math.gcd(*(self.sharing[other.name] for other in joined)),
        )

    def joined_with(self, buffer: ir.Buffer) -> set[ir.Buffer]:
        """The fragments whose layouts will follow from this one's."""
        groups = [{access.buffer for access in visit.accesses} for visit in self.visits]
        joined = {buffer}
        while grown := [group for group in groups if group & joined and not group <= joined]:
            joined = joined.union(*grown)
        return joined


def _shared_out(extent: int, holders: digits.Digits) -> digits.Digits:
    """A new axis, spread over the threads that held copies of an operand which lacks it."""
    each = -(-extent // digits.count(holders))
    vector = math.gcd(each, VECTOR_BYTES // 2)
    repeats = ir.Digit(each // vector, digits.OUTERMOST, "register")
    return repeats, *holders, ir.Digit(vector, digits.INNERMOST, "register")


def _elements(block: ir.Block) -> Iterator[ir.Load]:
    """The elements of fragments that `block` reads or writes."""
    for stmt in walk.statements(block):
        nodes = (node for expr in walk.own_exprs(stmt) for node in walk.subexprs(expr))
        for access in (stmt, *nodes):
            if isinstance(access, ir.Store | ir.Load) and access.buffer.space == "fragment":
                yield ir.Load(access.buffer, access.indices)
