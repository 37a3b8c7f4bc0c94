"""Steps that move a computation to where its values are used or made, or inline it."""

import dataclasses
from collections.abc import Mapping, Sequence

from warploom import analysis, ir
from warploom.analysis import Access
from warploom.ir import walk
from warploom.ir.dtypes import i32
from warploom.ir.simplify import linear
from warploom.schedule import tree
from warploom.schedule.tree import refuse

Range = tuple[ir.Expr, ir.Expr]  # a loop's first value, and its extent


class _Move:
    """A nest, and a loop inside one of its siblings, the `host`."""

    def __init__(self, proc: ir.Proc, name: str, at: str, forwards: bool) -> None:
        self.proc, self.every = proc, analysis.accesses(proc.body)
        self.buffer = tree.find_buffer(proc, name)
        self.loop, around = tree.find_loop(proc, at)
        self.context = [*tree.loops_of(around), self.loop]
        self.what = f"compute `{name}` at `{at}`"
        chain = (*around, self.loop)
        for level in reversed(range(len(chain))):
            self.host, self.path = chain[level], chain[:level]
            self.block = tree.block_of(proc, self.host, self.path)
            place = tree.position(self.block, self.host)
            side = self.block[:place] if forwards else self.block[place + 1 :]
            if writers := [stmt for stmt in side if self.buffer in walk.written((stmt,))]:
                break
        if len(writers) != 1:
            if writers:
                advice = "Move it before it is decomposed."
            elif self.buffer in walk.written((self.host,)):
                advice = "Name a loop of another nest than its own."
            else:
                advice = f"Try {'reverse_compute_at' if forwards else 'compute_at'}."
            refuse(
                f"{self.what}: one nest {'before' if forwards else 'after'} that loop must write "
                f"it, and {len(writers)} do",
                writers[-1] if writers else self.loop,
                advice,
            )
        self.nest = writers[0]
        self.depth = len(tree.loops_of(self.path))
        own = tree.position(self.block, self.nest)
        # The statements that the nest moves past, or will be interleaved with.
        self.crossed = self.block[own + 1 : place + 1] if forwards else self.block[place:own]
        self.band = tree.perfect_nest(self.nest) if isinstance(self.nest, ir.For) else []
        self.own = [a for a in tree.within(self.every, (self.nest,)) if a.scope <= self.depth]

    def ranges(self, indices: Sequence[ir.Expr], touched: list[Access]) -> dict[ir.Var, Range]:
        """What the band's loops must cover, for `indices` to cover what the loop has `touched`."""
        box = analysis.box_of(touched, len(self.context), tree.bound_variables(self.loop.body))
        bound, result = tree.bound_variables((self.nest,)), dict[ir.Var, Range]()
        for index, start, extent in zip(indices, box.origin, box.shape, strict=True):
            terms = linear(index)[0] if index.dtype == i32 else {}
            for loop in self.band:
                offset = (
                    ir.Facts().simplify(index - loop.var) if terms.get(loop.var) == 1 else index
                )
                if offset is not index and not (
                    walk.variables(offset) & bound or tree.loads(offset)
                ):
                    result.setdefault(loop.var, (start - offset, extent))
        return result

    def restricted(self, ranges: Mapping[ir.Var, Range], body: ir.Block | None = None) -> ir.Block:
        """The nest, or its band around another `body`, over those ranges only."""
        if not self.band:
            return (self.nest,) if body is None else body
        values = {var: start + var for var, (start, _) in ranges.items()}
        loops, tests = [], []
        for loop in self.band:
            extent = walk.substitute_expr(loop.extent, values)
            if loop.var in ranges:
                if loop.kind != "serial" or tree.loads(extent):
                    refuse(
                        f"{self.what}: the loop `{loop.var.name}` cannot be cut to a part",
                        loop,
                        "Move a nest of fixed or symbolic extents, before its loops are bound.",
                    )
                tests += [ir.op("le", 0, values[loop.var]), ir.op("lt", values[loop.var], extent)]
                extent = ranges[loop.var][1]
            loops.append(dataclasses.replace(loop, extent=extent))
        loaded = frozenset(s.var for s in walk.statements(self.proc.body) if isinstance(s, ir.Let))
        tests = [t for t in tests if not analysis.always(t, [*self.context, *loops], (), loaded)]
        body = walk.substitute(self.band[-1].body if body is None else body, values)
        body = tree.guarded(tree.conjunction(tests), body)
        for loop in reversed(loops):
            body = (dataclasses.replace(loop, body=body),)
        return body

    def placed(self, moved: ir.Block, place: int) -> ir.Proc:
        body = (*self.loop.body[:place], *moved, *self.loop.body[place:])
        proc = tree.replaced(self.proc, self.loop, (dataclasses.replace(self.loop, body=body),))
        return tree.replaced(proc, self.nest, ())


def compute_at(proc: ir.Proc, producer: str, at: str) -> ir.Proc:
    move = _Move(proc, producer, at, forwards=True)
    uses = [access for access in move.every if access.buffer.name == producer]
    reads, mine = tree.within(uses, move.loop.body), tree.within(uses, (move.nest,))
    writes = [access for access in mine if access.writes]
    if not reads:
        refuse(f"{move.what}: that loop does not read it", move.loop, "Name a loop that does.")
    _require_repeatable(move, mine)
    for other in tree.within(move.every, move.crossed):
        for a, b in analysis.conflicting(
            move.own, [other] * (other.writes or other not in reads), move.depth
        ):
            if found := analysis.precedes(a, b, move.depth):
                refuse(
                    f"{move.what}: it would come after an access that it must precede",
                    found,
                    "Name a loop that holds every use, and changes nothing that the nest touches.",
                )
    ranges = move.ranges(writes[0].indices, reads)
    for index in writes[0].indices:
        if walk.variables(index) & tree.bound_variables((move.nest,)) - set(ranges) or tree.loads(
            index
        ):
            refuse(
                f"{move.what}: its index {ir.print_expr(index)} is not one of its outer loops",
                writes[0].stmt,
                "Move the nest before splitting or fusing its loops.",
            )
    moved = move.restricted(ranges)
    result = move.placed(
        moved, next(n for n, s in enumerate(move.loop.body) if tree.within(reads, (s,)))
    )

    private = producer not in {param.name for param in proc.params} and len(uses) == len(
        reads
    ) + len(mine)
    if not private or any(analysis.unwritten(read, writes, move.depth) for read in reads):
        now = [
            a
            for a in tree.within(analysis.accesses(result.body), moved)
            if a.writes and a.buffer.name == producer
        ]
        for write in writes:
            if element := analysis.unwritten(write, now, move.depth, ordered=False):
                refuse(
                    f"{move.what}: {element} would never be computed, and is used elsewhere",
                    write.stmt,
                    f"Make `{producer}` a temporary that only `{at}` reads.",
                )
    return _shrunk(tree.simplified(result, at), producer, at)


def _require_repeatable(move: _Move, mine: list[Access]) -> None:
    """Each element is computed from scratch and by itself, so any may be left out or repeated."""
    writes = [access for access in mine if access.writes]
    for access in move.own:
        if access.writes and access.buffer != move.buffer:
            refuse(
                f"{move.what}: its nest also writes `{access.buffer.name}`",
                access.stmt,
                "Compute each buffer in a nest of its own.",
            )
    for access in mine:
        if access.indices != writes[0].indices or (
            access.reads and analysis.unwritten(access, writes, move.depth)
        ):
            found = next(filter(None, (analysis.carried(mine, loop) for loop in move.band)), None)
            refuse(
                f"{move.what}: an element is computed from others of `{move.buffer.name}`, or from "
                "its own old value",
                found or access.stmt,
                "Move the consumer instead, with reverse_compute_at.",
            )


def reverse_compute_at(proc: ir.Proc, consumer: str, at: str) -> ir.Proc:
    move = _Move(proc, consumer, at, forwards=False)
    made = [a for a in tree.within(move.every, move.loop.body) if a.writes]
    ranges: dict[ir.Var, Range] = {}
    inputs = []
    for read in move.own:
        if touched := [write for write in made if write.buffer.name == read.buffer.name]:
            for var, wanted in move.ranges(read.indices, touched).items():
                # With a halo, an iteration waits for the furthest element that it reads.
                lag = ir.Facts().bounds(ir.Facts().simplify(wanted[0] - ranges.get(var, wanted)[0]))
                if var not in ranges or lag[1] < 0:
                    ranges[var] = wanted
            inputs.append(read.buffer.name)
    if not inputs:
        refuse(f"{move.what}: it reads nothing that the loop writes", move.nest, "Name another.")
    _require_independent(move, list(ranges))
    _require_once(move, ranges)
    needed = tree.mentioned((move.nest,))
    hoisted = [s for s in move.crossed if not walk.blocks(s) and needed & set(walk.bound_names(s))]
    for stmt in hoisted:
        if isinstance(stmt, ir.Let):
            refuse(f"{move.what}: it uses `{stmt.var.name}`, set later", stmt, "Set that earlier.")
        move.proc = tree.replaced(move.proc, stmt, ())
    move.proc = tree.replaced(move.proc, move.host, (*hoisted, move.host))

    moved = move.restricted(ranges)
    result = move.placed(moved, len(move.loop.body))
    every = analysis.accesses(result.body)
    ours = tree.within(every, moved)
    found_loop, around = tree.find_loop(result, at)
    host = (*around, found_loop)[len(move.path)]
    others = [a for a in tree.within(every, (host, *move.crossed[1:])) if a not in ours]
    for a, b in analysis.conflicting(ours, others, move.depth):
        if found := analysis.precedes(a, b, move.depth):
            refuse(
                f"{move.what}: it would come before an access that it must follow",
                found,
                "Name a loop further out, in which all that it reads is finished.",
            )
    result = tree.simplified(result, at)
    for name in dict.fromkeys(inputs):
        result = _shrunk(result, name, at)
    return result


def _require_independent(move: _Move, indices: list[ir.Var]) -> None:
    def differ(first: analysis.Point, second: analysis.Point) -> str:
        ways = [analysis.earlier(first, (var,), second, (var,)) for var in indices]
        return analysis.any_of(ways)

    inside = [access for access in move.own if len(access.loops) >= move.depth + len(move.band)]
    for a, b in analysis.conflicting(inside, inside, move.depth, commuting=True):
        if found := analysis.collision(a, b, move.depth, differ):
            refuse(f"{move.what}: its iterations depend on each other", found, "Leave it whole.")


def _require_once(move: _Move, ranges: Mapping[ir.Var, Range]) -> None:
    """Every iteration of the nest's band runs exactly once in its new place."""
    indices = tuple(loop.var for loop in move.band)
    name = f"iteration_of_{'_'.join(var.name for var in indices)}"
    probe = (
        ir.Store(
            ir.Buffer(name, i32, indices), indices, ir.Const(0), source=move.own[-1].stmt.source
        ),
    )
    programs = (
        tree.replaced(move.proc, move.nest, move.restricted({}, probe)),
        move.placed(move.restricted(ranges, probe), len(move.loop.body)),
    )
    old, new = (
        next(a for a in analysis.accesses(p.body) if a.buffer.name == name) for p in programs
    )
    if found := analysis.precedes(new, new, move.depth):
        refuse(
            f"{move.what}: some of its iterations would run more than once",
            found,
            "Name a loop outside the reduction, whose iterations write different elements.",
        )
    if missed := analysis.unmatched(old, [new], move.depth):
        refuse(
            f"{move.what}: {missed} would never run",
            move.nest,
            "Name a loop whose iterations together write all that the nest reads.",
        )


def _shrunk(proc: ir.Proc, name: str, at: str) -> ir.Proc:
    """Allocates a temporary in the loop, as large as one iteration needs, if it lives no longer."""
    loop, around = tree.find_loop(proc, at)
    allocs = [s for s in walk.statements(proc.body) if isinstance(s, ir.Alloc)]
    alloc = next((stmt for stmt in allocs if stmt.buffer.name == name), None)
    uses = [access for access in analysis.accesses(proc.body) if access.buffer.name == name]
    writes, depth = [use for use in uses if use.writes], len(tree.loops_of(around)) + 1
    if (
        alloc is None
        or alloc.buffer.layout
        or len(tree.within(uses, loop.body)) < len(uses)
        or any(isinstance(use.owner, ir.Call) for use in uses)
        or any(analysis.unwritten(use, writes, depth) for use in uses if use.reads)
    ):
        return proc
    inner, simplify = tree.bound_variables(loop.body), tree.simplifier(proc)
    box = analysis.box_of(uses, depth, inner)
    small = dataclasses.replace(alloc.buffer, shape=tuple(box.shape[dim] for dim in box.moving))

    def cell(indices: tuple[ir.Expr, ...]) -> tuple[ir.Expr, ...]:
        return tuple(simplify(indices[dim] - box.origin[dim]) for dim in box.moving)

    body = tree.reindexed(loop.body, name, small, cell, box.moving)
    body = (dataclasses.replace(alloc, buffer=small), *body)
    proc = tree.replaced(proc, loop, (dataclasses.replace(loop, body=body),))
    return tree.replaced(proc, alloc, ())


def inline(proc: ir.Proc, buffer: str) -> ir.Proc:
    for stmt, around in tree.paths(proc.body):
        if isinstance(stmt, ir.Let) and stmt.var.name == buffer:
            return _without_let(proc, stmt, around)
    alloc, around = tree.find_alloc(proc, buffer, "inline")
    what, every = f"inline `{buffer}`", analysis.accesses(proc.body)
    uses = [access for access in every if access.buffer.name == buffer]
    writes, reads = [a for a in uses if a.writes], [a for a in uses if not a.writes]
    store = writes[0].owner if writes else alloc
    if len(writes) != 1 or not isinstance(store, ir.Store) or store.reduce:
        refuse(
            f"{what}: exactly one plain store must set it",
            writes[-1].stmt if writes else alloc,
            "Move a reduction with compute_at instead.",
        )
    write = writes[0]
    block = tree.block_of(proc, alloc, around)
    local = tree.bound_variables(block[tree.position(block, alloc) :])
    indices = [index for index in store.indices if isinstance(index, ir.Var) and index in local]
    plain = all(
        i in indices or not (walk.variables(i) & local or tree.loads(i)) for i in store.indices
    )
    inputs = [access for access in every if access.stmt is store and not access.writes]
    if (
        not plain
        or len(set(indices)) < len(indices)
        or walk.variables(store.value) & local - set(indices)
        or any(isinstance(read.owner, ir.Call) for read in reads)
        or any(a.buffer.name == buffer or a.scope > write.scope for a in inputs)
    ):
        refuse(
            f"{what}: its value must follow from its indices, each of them a loop's own",
            store,
            "Inline it before splitting, fusing and tensorizing, or use compute_at.",
        )
    for read in reads:
        if element := analysis.unwritten(read, writes, write.scope):
            refuse(f"{what}: {element} may be read before it is set", read.stmt, "Set it first.")
    last = max((n for n, stmt in enumerate(block) if tree.within(reads, (stmt,))), default=0)
    changes = [access for access in tree.within(every, block[: last + 1]) if access.writes]
    for a, b in analysis.conflicting(inputs, changes, write.scope):
        if found := analysis.precedes(a, b, write.scope):
            refuse(f"{what}: what it is made from changes before it is read", found, "Keep it.")

    def value(node: ir.Expr) -> ir.Expr:
        if isinstance(node, ir.Load) and node.buffer.name == buffer:
            pairs = zip(store.indices, node.indices, strict=True)
            given = {own: ir.cast(index, i32) for own, index in pairs if own in indices}
            return walk.substitute_expr(store.value, given)
        return node

    proc = tree.replaced(tree.replaced(proc, store, ()), alloc, ())
    body = walk.map_exprs(proc.body, lambda expr: walk.rewrite_expr(expr, value))
    return dataclasses.replace(proc, body=walk.rewrite(body, _unless_empty))


def _without_let(proc: ir.Proc, let: ir.Let, around: tree.Path) -> ir.Proc:
    block = tree.block_of(proc, let, around)
    changed = {buffer.name for buffer in walk.written(block[tree.position(block, let) :])}
    if any(load.buffer.name in changed for load in tree.loads(let.value)):
        refuse(f"inline `{let.var.name}`: what it is made from changes after it", let, "Keep it.")
    proc = tree.replaced(proc, let, ())
    return dataclasses.replace(proc, body=walk.substitute(proc.body, {let.var: let.value}))


def _unless_empty(stmt: ir.Stmt) -> ir.Block:
    nested = walk.blocks(stmt)
    return () if nested and not any(nested) else (stmt,)
