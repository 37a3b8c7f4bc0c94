"""Steps that stage part of a buffer in a faster space: cache_read and cache_write."""

import math
from collections.abc import Sequence

from warploom import analysis, ir
from warploom.analysis import Access
from warploom.errors import ScheduleError
from warploom.ir import walk
from warploom.ir.simplify import linear
from warploom.schedule import tree
from warploom.schedule.layouts import checked_space
from warploom.schedule.tree import refuse

Indices = tuple[ir.Expr, ...]


def cache_read(
    proc: ir.Proc,
    buffer: str,
    space: str,
    at: str | None = None,
    name: str | None = None,
    into: Sequence[str] | None = None,
    by: Sequence[str] | None = None,
) -> ir.Proc:
    stage = _Stage(proc, buffer, space, at, name, by, writes=False)
    stage.require_unchanged()
    indices = stage.names.claim_all(into, stage.loop_names(""))
    fill = stage.load(indices, stage.guards(indices) if by is not None else [])
    if not tree.unset_read(result := stage.installed(fill, ()), fill, stage.uses, stage.depth):
        return result
    return stage.loading(stage.load(indices, stage.guards(indices, outer=True)), ())


def cache_write(
    proc: ir.Proc,
    buffer: str,
    space: str,
    at: str | None = None,
    name: str | None = None,
    into: Sequence[str] | None = None,
    by: Sequence[str] | None = None,
) -> ir.Proc:
    stage = _Stage(proc, buffer, space, at, name, by, writes=True)
    indices = stage.names.claim_all(into, stage.loop_names(""))
    store = stage.store(indices, stage.guards(indices, outer=True))
    result = stage.installed((), store)
    every = analysis.accesses(result.body)
    if by is not None:
        stage.require_distinct(tree.within(every, store))
    cached = [access for access in every if access.buffer.name == stage.cache.name]
    writes = [access for access in cached if access.writes]
    if not any(analysis.unwritten(a, writes, stage.depth) for a in cached if a.reads):
        return result
    indices = stage.names.claim_all(None, stage.loop_names("_in"))
    return stage.loading(stage.load(indices, stage.guards(indices, outer=True)), store)


class _Stage:
    """The statements of one loop body that use a buffer, and the cache that will serve them."""

    def __init__(
        self,
        proc: ir.Proc,
        buffer: str,
        space: str,
        at: str | None,
        name: str | None,
        by: Sequence[str] | None,
        writes: bool,
    ) -> None:
        self.proc, self.writes, self.by = proc, writes, by
        self.buffer = tree.find_buffer(proc, buffer)
        self.what = f"cache `{buffer}` at {f'`{at}`' if at else 'the top level'}"
        self.path: tree.Path = ()
        self.block = proc.body
        if at is not None:
            loop, around = tree.find_loop(proc, at)
            self.path, self.block = (*around, loop), loop.body
        self.outer = tree.loops_of(self.path)
        self.depth = len(self.outer)
        self._find_uses()
        self.inner = tree.bound_variables(self.region)
        self.loaded = frozenset(var for use in self.uses for var in use.loaded)
        self.source = self.uses[0].stmt.source
        self.names, self.simplify = tree.Names(proc), tree.simplifier(proc)
        if by is None:
            self.box = analysis.box_of(self.uses, self.depth, self.inner)
            shape = tuple(self.box.shape[dim] for dim in self.box.moving)
        else:
            self.gathered = self._gathering_loops(by)
            shape = tuple(loop.extent for loop in self.gathered)
        if not all(isinstance(extent, ir.Const) and extent.value > 0 for extent in shape):
            refuse(
                f"{self.what}: the cache would have the shape "
                f"({', '.join(map(ir.print_expr, shape))}), which must be fixed and not empty",
                self.uses[0].stmt,
                "Split the loop of that extent, and cache at its outer half.",
            )
        own = self.names.claim(name, f"{buffer}_{checked_space(space)}")
        self.cache = ir.Buffer(own, self.buffer.dtype, shape, checked_space(space))
        if math.prod(self.cache.extents) >= 2**31:
            refuse(f"{self.what}: it has 2**31 elements or more", None, "Cache further in.")

    def _find_uses(self) -> None:
        name, at = self.buffer.name, self.path[-1] if self.path else None
        self.every = [a for a in analysis.accesses(self.proc.body) if a.buffer.name == name]
        inside = tree.within(self.every, self.block)
        if self.writes:
            self.uses = inside if any(access.writes for access in inside) else []
        else:
            writers = {id(a.owner) for a in inside if a.writes and isinstance(a.owner, ir.Call)}
            self.uses = [a for a in inside if not a.writes and id(a.owner) not in writers]
        if not self.uses:
            refuse(
                f"{self.what}: nothing there {'writes' if self.writes else 'only reads'} it",
                at,
                f"Name a loop around it, or use cache_{'read' if self.writes else 'write'}.",
            )
        if self.by is not None and (picked := self._picked(self.by)) and not self.writes:
            self.uses = picked
        places = [n for n, stmt in enumerate(self.block) if tree.within(self.uses, (stmt,))]
        self.start, self.stop = places[0], places[-1] + 1
        self.region = self.block[self.start : self.stop]
        for stmt in walk.statements(self.region):
            if isinstance(stmt, ir.Alloc) and stmt.buffer.name == name:
                refuse(f"{self.what}: it is allocated further in", stmt, "Name a loop inside that.")

    def _picked(self, by: Sequence[str]) -> list[Access]:
        """The reads that loops `by` index, where others read the buffer too, as in `a @ a.T`."""
        named = isinstance(by, tuple | list) and all(isinstance(name, str) for name in by)
        if not named or len(set(by)) != len(by):
            raise ScheduleError(f"`by` is a tuple of different loops' names, not {by!r}.")
        others = {var for var in tree.bound_variables(self.block) if var.name not in by}
        picked = [u for u in self.uses if not any(walk.variables(i) & others for i in u.indices)]
        return [use for use in picked if use.indices == picked[0].indices]

    def _gathering_loops(self, by: Sequence[str]) -> list[ir.For]:
        loops = [tree.find_loop(self.proc, name)[0] for name in by]
        allowed = {loop.var for loop in loops}
        for use in self.uses:
            used = {var for index in use.indices for var in walk.variables(index)}
            if (
                use.indices != self.uses[0].indices
                or isinstance(use.owner, ir.Call)
                or any(
                    (use.depth(loop) or 0) < self.depth or use.depth(loop) is None for loop in loops
                )
                or used & self.inner - allowed
            ):
                refuse(
                    f"{self.what} by {tuple(by)}: those loops alone must pick "
                    f"{ir.print_expr(ir.Load(use.buffer, use.indices))}, alike in every access",
                    use.stmt,
                    "List each loop inside `at` that the indices use, or leave `by` out.",
                )
        changed = walk.written(self.proc.body)
        for load in (load for index in self.uses[0].indices for load in tree.loads(index)):
            if self.writes or load.buffer in changed or load.buffer.space != "global":
                refuse(
                    f"{self.what} by {tuple(by)}: an index is read from `{load.buffer.name}`, "
                    + ("so two cells may hold one element" if self.writes else "which is no input"),
                    self.uses[0].stmt,
                    "Only cache_read gathers through an array of indices, which must be an input.",
                )
        return loops

    def loop_names(self, suffix: str) -> list[str]:
        return [f"{self.cache.name}{suffix}_{dim}" for dim in range(len(self.cache.shape))]

    def element(self, cell: Sequence[ir.Var]) -> Indices:
        """The buffer's element that a cell of the cache holds."""
        if self.by is None:
            whole = ir.View(self.buffer, self.box.origin, self.cache.shape, self.box.moving)
            return tuple(map(self.simplify, whole.indices(cell)))
        values = {loop.var: index for loop, index in zip(self.gathered, cell, strict=True)}
        indices = (walk.substitute_expr(index, values) for index in self.uses[0].indices)
        loops = self._loops_around(cell)

        def clipped(node: ir.Expr) -> ir.Expr:
            """A cell that nothing uses must not read an array of indices past its end."""
            if not isinstance(node, ir.Load):
                return node
            tests = ir.in_bounds(node.buffer, node.indices)
            unsure = (test for test in tests if not analysis.always(test, loops, (), self.loaded))
            return tree.zero_unless(tree.conjunction(unsure), node)

        return tuple(walk.rewrite_expr(index, clipped) for index in indices)

    def _loops_around(self, cell: Sequence[ir.Var]) -> list[ir.For]:
        own = (ir.For(var, extent, ()) for var, extent in zip(cell, self.cache.shape, strict=True))
        return [*self.outer, *own]

    def cell(self, element: Indices) -> Indices:
        if self.by is not None:
            return tuple(loop.var for loop in self.gathered)
        return tuple(
            self.simplify(ir.cast(element[dim], self.box.origin[dim].dtype) - self.box.origin[dim])
            for dim in self.box.moving
        )

    def guards(self, cell: Sequence[ir.Expr], outer: bool = False) -> list[ir.Expr]:
        """The conditions on the cell under which every use stands; with `outer`, on any cell."""
        found = [
            [t for g in tree.conjuncts(*use.guards) if (t := self._of_cell(g, use, cell))]
            for use in self.uses
        ]
        common = [test for test in found[0] if all(test in others for others in found)]
        return [test for test in common if outer or walk.variables(test) & set(cell)]

    def _of_cell(self, guard: ir.Expr, use: Access, cell: Sequence[ir.Expr]) -> ir.Expr | None:
        inner = self.inner | use.hidden | {loop.var for loop in use.loops[self.depth :]}
        if tree.loads(guard):
            return None
        if not walk.variables(guard) & inner:
            return guard
        if self.by is not None:
            values = {loop.var: index for loop, index in zip(self.gathered, cell, strict=True)}
            if walk.variables(guard) & inner <= set(values):
                return walk.substitute_expr(guard, values)
        elif isinstance(guard, ir.Op) and guard.kind in ("lt", "le"):
            side, limit = guard.args
            if side.dtype.kind != "int":
                return None
            for index, own in zip(cell, self.cell(use.indices), strict=True):
                if terms := linear(own)[0]:
                    term, scale = next(iter(terms.items()))
                    side = self.simplify(
                        side + (index - own) * (linear(side)[0].get(term, 0) // scale)
                    )
            if not (walk.variables(side) | walk.variables(limit)) & inner:
                return ir.op(guard.kind, side, limit)
        return None

    def _condition(self, indices: Sequence[ir.Var], guards: list[ir.Expr]) -> ir.Expr:
        """That the cell's element exists and passes `guards`, less the tests that cannot fail."""
        loops, loaded = self._loops_around(indices), self.loaded
        bounds = ir.in_bounds(self.buffer, self.element(indices))
        kept = [test for test in bounds if not analysis.always(test, loops, (), loaded)]
        kept += [test for test in guards if not analysis.always(test, loops, kept, loaded)]
        return tree.conjunction(kept)

    def load(self, indices: Sequence[ir.Var], guards: list[ir.Expr]) -> ir.Block:
        value = ir.Load(self.buffer, self.element(indices))
        chosen = tree.zero_unless(self._condition(indices, guards), value)
        store = ir.Store(self.cache, tuple(indices), chosen, source=self.source)
        return tree.nest(indices, self.cache.shape, (store,), self.source)

    def store(self, indices: Sequence[ir.Var], guards: list[ir.Expr]) -> ir.Block:
        value = ir.Load(self.cache, tuple(indices))
        store = ir.Store(self.buffer, self.element(indices), value, source=self.source)
        body = tree.guarded(self._condition(indices, guards), (store,))
        return tree.nest(indices, self.cache.shape, body, self.source)

    def installed(self, before: ir.Block, after: ir.Block) -> ir.Proc:
        name = self.buffer.name
        if self.by is None or self.writes:
            dims = self.box.moving if self.by is None else ()
            work = tree.reindexed(self.region, name, self.cache, self.cell, dims, self.writes)
        else:
            read = ir.Load(self.buffer, self.uses[0].indices)
            cell = ir.Load(self.cache, self.cell(read.indices))
            work = walk.map_exprs(
                self.region,
                lambda expr: walk.rewrite_expr(expr, lambda e: cell if e == read else e),
            )
        staged = (ir.Alloc(self.cache, source=self.source), *before, *work, *after)
        block = (*self.block[: self.start], *staged, *self.block[self.stop :])
        return tree.with_block(self.proc, self.path, self.block, block)

    def loading(self, before: ir.Block, after: ir.Block) -> ir.Proc:
        result = self.installed(before, after)
        if element := tree.unset_read(result, before, self.uses, self.depth):
            refuse(
                f"{self.what}: the copy would read {element}, which may not be set",
                self.uses[0].stmt,
                "Set all of the buffer first, or cache at a loop further in.",
            )
        return result

    def require_unchanged(self) -> None:
        """The copy is made first, so nothing may write an element before it is read."""
        writes = [access for access in tree.within(self.every, self.region) if access.writes]
        for write, read in analysis.conflicting(writes, self.uses, self.depth):
            if found := analysis.precedes(write, read, self.depth):
                refuse(
                    f"{self.what}: the copy would be stale when it is read",
                    found,
                    "Use cache_write, which works on the copy, or cache at a loop further in.",
                )

    def require_distinct(self, store: list[Access]) -> None:
        write = next(access for access in store if access.writes)
        if found := analysis.precedes(write, write, self.depth):
            refuse(
                f"{self.what} by {tuple(self.by or ())}: two cells would hold one element",
                found,
                "List only loops that index it.",
            )
