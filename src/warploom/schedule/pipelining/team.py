"""The warps that compute a tile, and how its fragments and their loops divide among them.

The sequential program has block-wide fragments. Each unit, a warpgroup or a warp, keeps the part
that its instructions touch, and each thread runs the iterations for the elements that it holds.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from warploom import ir
from warploom.ir import walk
from warploom.ir.exprs import fixed
from warploom.ir.instr import UNIT_THREADS
from warploom.ir.simplify import from_linear, linear
from warploom.lang.builder import current
from warploom.schedule import tree
from warploom.schedule.pipelining import nests
from warploom.schedule.pipelining.hoisting import with_loads_first
from warploom.schedule.pipelining.nests import ZERO, Nest, refuse
from warploom.schedule.pipelining.parts import UNITS, Parts, require_independent


@dataclass(frozen=True, slots=True)
class Share:
    """The box of a fragment that each unit holds. The origin depends on the unit."""

    origin: tuple[ir.Expr, ...]
    shape: tuple[int, ...]

    @property
    def dims(self) -> list[int]:
        """Those that are left once a unit has only its own part."""
        return [dim for dim, extent in enumerate(self.shape) if extent > 1]

    def of(self, fragment: ir.Buffer) -> ir.Buffer:
        return walk.replace(fragment, shape=tuple(ir.Const(self.shape[dim]) for dim in self.dims))


class ComputeWarps:
    """`count` units of `kind`, the first warps of the block. `unit` is a thread's own."""

    def __init__(self, parts: Parts) -> None:
        self.parts = parts
        calls = nests.calls_in(parts.body)
        for call in calls:
            callee = call.callee
            synchronous = isinstance(callee, ir.Instr) and callee.completion == "immediate"
            if not nests.is_call(call, "wgmma") and not (synchronous and callee.unit != "thread"):  # type: ignore[union-attr]
                refuse(
                    f"`{callee.name}` is neither one of the named loads nor an instruction of "
                    "whole warps. Tensorize the product, and name each loaded buffer.",
                    call.source,
                )
        kinds = {call.callee.unit for call in calls if isinstance(call.callee, ir.Instr)}
        if len(kinds) != 1:
            refuse(
                "the loop must compute with the instructions of warpgroups, or with those of "
                "warps. First tensorize its product onto isa.wgmma or isa.mma.",
                parts.loop.source,
            )
        self.kind = kinds.pop()
        loops = (s for s in walk.statements(parts.body) if isinstance(s, ir.For))
        first = next((loop for loop in loops if loop.kind == self.kind), None)
        self.count = 1 if first is None else math.prod(self._bound(first)[1])
        self.threads = self.count * UNIT_THREADS[self.kind]
        self.unit = ir.Var(current().name(self.kind))
        self.facts = ir.Facts({**parts.facts.ranges, self.unit: (0, self.count - 1)})

    def spread(self) -> ir.Block:
        """The tile's body as each thread runs it, still without any waits."""
        private: set[ir.Buffer] = set()
        self._unit_loops: set[ir.Var] = set()  # those that each unit runs in full
        body = self._on_units(self.parts.body, private, self.count == 1)
        allocated = [s.buffer for s in walk.statements(body) if isinstance(s, ir.Alloc)]
        fragments = [buffer for buffer in allocated if buffer.space == "fragment"]
        shares = {f: self._share(f, body) for f in fragments if f not in private}
        by_shape = {f.shape: share for f, share in shares.items() if share}
        self._shares: dict[ir.Buffer, Share] = {}
        for f in fragments:
            whole = Share((ZERO,) * len(f.shape), f.extents)
            share = whole if f in private or self.count == 1 else shares[f] or by_shape.get(f.shape)
            if share is None or (f.layout is not None and share != whole):
                refuse(f"no instruction says which {self.kind} holds which part of `{f.name}`.")
            self._shares[f] = share
        self._seen: dict[ir.Buffer, set[tuple[int, tuple[Share, tuple[ir.Expr, ...]]]]] = {}
        self._around = [*self.parts.tile_loops, ir.For(self.unit, ir.Const(self.count), ())]
        body = self._block(body)
        self._check_outputs(body)
        return body

    def _bound(self, loop: ir.For) -> tuple[list[ir.For], tuple[int, ...]]:
        """`loop`, the loops of its kind straight inside it, and their extents."""
        chain = []
        for inner in Nest.of(loop).loops:
            if inner.kind != self.kind:
                break
            chain.append(inner)
        return chain, fixed(tuple(each.extent for each in chain), f"the number of {self.kind}s")

    def _on_units(self, block: ir.Block, private: set[ir.Buffer], inside: bool) -> ir.Block:
        """Replaces the loops over units with the unit's own iteration."""
        result: list[ir.Stmt] = []
        for stmt in block:
            if isinstance(stmt, ir.For) and stmt.kind == self.kind:
                chain, extents = self._bound(stmt)
                if math.prod(extents) != (1 if inside else self.count):
                    refuse(
                        f"`{stmt.var.name}` must run on all {self.count} {self.kind}s.", stmt.source
                    )
                places = map(self.facts.simplify, nests.digits(self.unit, extents))
                self._unit_loops |= tree.bound_variables((stmt,))
                own = {each.var: place for each, place in zip(chain, places, strict=True)}
                result += self._on_units(walk.substitute(chain[-1].body, own), private, True)
                continue
            match stmt:
                case ir.For(kind=kind) if kind in UNITS or kind.startswith("thread"):
                    refuse(f"the instructions run on {self.kind}s, not on {kind}s.", stmt.source)
                case ir.Alloc(buffer) if buffer.space == "shared":
                    refuse(f"name `{buffer.name}` among the pipeline's buffers.", stmt.source)
                case ir.Alloc(buffer) if inside:
                    private.add(buffer)
                case ir.Call(callee) if not inside:
                    refuse(
                        f"`{callee.name}` stands outside the loop over {self.kind}s.", stmt.source
                    )
            result.append(walk.map_blocks(stmt, lambda b: self._on_units(b, private, inside)))
        return tuple(result)

    def _share(self, fragment: ir.Buffer, body: ir.Block) -> Share | None:
        views = [
            v for call in nests.calls_in(body) for v in walk.views(call) if v.buffer == fragment
        ]
        if not views:
            return None
        origin = tuple(map(self._of_unit, views[0].origin))
        shape = [1] * len(origin)
        for view in views:
            lengths = dict(zip(view.dims, view.extents, strict=True))
            for dim, start in enumerate(view.origin):
                low, high = self.facts.bounds(self.facts.simplify(start - origin[dim]))
                reach = high + lengths.get(dim, 1) if low >= 0 else math.inf
                shape[dim] = int(min(max(shape[dim], reach), 2 * fragment.extents[dim]))
        corners = {
            fixed(tuple(walk.substitute_expr(at, {self.unit: ir.Const(n)}) for at in origin), "")
            for n in range(self.count)
        }
        apart = all(at % n == 0 for corner in corners for at, n in zip(corner, shape, strict=True))
        whole = math.prod(shape) * self.count == math.prod(fragment.extents)
        if len(corners) < self.count or not apart or not whole:
            refuse(
                f"each {self.kind} must keep to its own box of `{fragment.name}`. Split its loop "
                f"with the {self.kind}s outermost, or allocate it inside their loop."
            )
        return Share(origin, tuple(shape))

    def _of_unit(self, index: ir.Expr) -> ir.Expr:
        terms = linear(self.facts.simplify(index))[0]
        own = {term: n for term, n in terms.items() if walk.variables(term) == {self.unit}}
        return from_linear(own, 0, index.dtype)

    def _block(self, block: ir.Block) -> ir.Block:
        result: list[ir.Stmt] = []
        for stmt in block:
            if isinstance(stmt, ir.For) and (elements := self._elements(stmt)) is not None:
                result += with_loads_first(elements, self._around, self.parts.proc)
            else:
                result.append(self._statement(stmt))
        return tuple(result)

    def _statement(self, stmt: ir.Stmt) -> ir.Stmt:
        if isinstance(stmt, ir.Alloc) and stmt.buffer in self._shares:
            return walk.replace(stmt, buffer=self._shares[stmt.buffer].of(stmt.buffer))
        if isinstance(stmt, ir.Call):
            args = [self._held(a) if isinstance(a, ir.View) else a for a in stmt.args]
            if any(buffer.space != "fragment" for buffer in walk.written((stmt,))):
                refuse(f"`{stmt.callee.name}` writes memory. Store with plain loops.", stmt.source)
            return walk.replace(stmt, args=tuple(args))
        read = {e.buffer for expr in walk.own_exprs(stmt) for e in tree.loads(expr)}
        if isinstance(stmt, ir.Store) or read & walk.written(self.parts.body):
            refuse(
                "beside the instructions, the threads run only nests that visit each element of "
                'a fragment once. Keep sums in a "fragment", and index them by plain loops.',
                stmt.source,
            )
        outer = self._around
        self._around = [*outer, stmt] if isinstance(stmt, ir.For) else outer
        stmt, self._around = walk.map_blocks(stmt, self._block), outer
        if isinstance(stmt, ir.For) and stmt.var in _register_variables(stmt.body):
            return walk.replace(stmt, kind="unroll")
        return stmt

    def _held(self, view: ir.View) -> ir.View:
        if view.buffer not in self._shares:
            return view
        share = self._shares[view.buffer]
        origin = [self.facts.simplify(view.origin[dim] - share.origin[dim]) for dim in share.dims]
        dims = tuple(map(share.dims.index, view.dims))
        return ir.View(share.of(view.buffer), tuple(origin), view.shape, dims)

    def _elements(self, loop: ir.For) -> ir.Elements | None:
        """The nest as a loop over a thread's own elements, if it visits each of them once."""
        nest = Nest.of(loop)
        touched = [e for e in nests.elements_touched(nest.body) if e.buffer in self._shares]
        if not touched or nests.calls_in(nest.body):
            return None
        fragment, share = touched[0].buffer, self._shares[touched[0].buffer]
        indices = [tuple(map(self.facts.simplify, e.indices)) for e in touched]
        if len(set(indices)) > 1 or any(self._shares[e.buffer] != share for e in touched):
            return None
        hints = ("row", "column") if len(share.dims) == 2 else "e" * len(share.dims)
        own = {
            dim: ir.Var(current().name(hint)) for dim, hint in zip(share.dims, hints, strict=True)
        }
        self.facts.ranges.update({var: (0, share.shape[dim] - 1) for dim, var in own.items()})
        values = self._solved(nest.loops, indices[0], own, fragment)
        if values is None:
            return None
        depth = 1 + max((n for n, each in enumerate(nest.loops) if each.var in values), default=0)
        if any(each.var not in values for each in nest.loops[:depth]):
            return None

        body = nest.loops[depth - 1].body
        inner = {s.buffer for s in walk.statements(body) if isinstance(s, ir.Alloc)}
        if any(b.space != "fragment" for b in walk.written(body) - inner):
            for each in nest.loops[:depth]:
                require_independent(self.parts.proc, each.var.name)
        body = walk.map_exprs(walk.substitute(body, values), self.facts.simplify)
        body = _at_element(body, share, tuple(own.values()))
        canonical = {var: ir.Var(f"#{dim}") for dim, var in own.items()}
        for element in nests.elements_touched(body):
            if element.buffer.space != "fragment" and element.buffer not in inner:
                place = tuple(walk.substitute_expr(i, canonical) for i in element.indices)
                self._seen.setdefault(element.buffer, set()).add((id(loop), (share, place)))
        view = ir.View.whole(share.of(fragment))
        return ir.Elements(tuple(own.values()), view, body, source=loop.source)

    def _solved(
        self,
        loops: Sequence[ir.For],
        indices: Sequence[ir.Expr],
        own: Mapping[int, ir.Var],
        fragment: ir.Buffer,
    ) -> dict[ir.Var, ir.Expr] | None:
        """The iteration of the loops that touches the element `own` of the unit's share."""
        extents = {loop.var: loop.extent for loop in loops}
        values = {var: ZERO for var, extent in extents.items() if extent == ir.Const(1)}
        share, solved = self._shares[fragment], dict[ir.Var, ir.Expr](values)
        for dim, index in enumerate(indices):
            parts = nests.steps_of(walk.substitute_expr(index, values), extents)
            if parts is None or set(parts[1]) & set(solved):
                return None
            start, steps = parts
            if self.facts.simplify(start - share.origin[dim]) == ZERO:
                place: ir.Expr = own.get(dim, ZERO)
                wanted = share.shape[dim]
            else:
                place, wanted = share.origin[dim] + own.get(dim, ZERO), fragment.extents[dim]
                if start != ZERO or loops[0].var in self._unit_loops:
                    return None
            weight = 1
            for var in sorted(steps, key=steps.__getitem__):
                extent = extents[var]
                if steps[var] != weight or not isinstance(extent, ir.Const):
                    return None
                solved[var] = self.facts.simplify(place // weight % extent)
                weight *= extent.value
            if weight != wanted:
                return None
        return solved

    def _check_outputs(self, body: ir.Block) -> None:
        """No barrier separates the nests, so an element that one writes stays with its thread."""
        viewed = {view.buffer for call in nests.calls_in(body) for view in walk.views(call)}
        for buffer in walk.written(body) & set(self._seen):
            owners, places = map(set, zip(*self._seen[buffer], strict=True))
            if buffer in viewed or (len(owners) > 1 and len(places) > 1):
                refuse(
                    f"different threads would write and use the same elements of `{buffer.name}`. "
                    "Index it the same way in each nest over the fragment."
                )
            used = {var for _, place in places for index in place for var in walk.variables(index)}
            for loop in _outside_elements(body):
                if buffer in walk.written(loop.body) and (len(places) > 1 or loop.var in used):
                    require_independent(self.parts.proc, loop.var.name, buffer)


def _outside_elements(block: ir.Block) -> list[ir.For]:
    found = tree.paths(block)
    return tree.loops_of(
        s for s, around in found if not any(isinstance(x, ir.Elements) for x in around)
    )


def _at_element(block: ir.Block, share: Share, own: tuple[ir.Var, ...]) -> ir.Block:
    def load(expr: ir.Expr) -> ir.Expr:
        if isinstance(expr, ir.Load) and expr.buffer.space == "fragment":
            return ir.Load(share.of(expr.buffer), own)
        return expr

    def rule(stmt: ir.Stmt) -> ir.Block:
        if isinstance(stmt, ir.Store) and stmt.buffer.space == "fragment":
            stmt = walk.replace(stmt, buffer=share.of(stmt.buffer), indices=own)
        return (walk.map_own_exprs(stmt, lambda expr: walk.rewrite_expr(expr, load)),)

    return walk.rewrite(block, rule)


def _register_variables(block: ir.Block) -> set[ir.Var]:
    """Those that pick registers, and so must be known to the compiler."""
    views = [view for call in nests.calls_in(block) for view in walk.views(call)]
    starts = [at for view in views if view.buffer.space == "fragment" for at in view.origin]
    return {var for start in starts for var in walk.variables(start)}
