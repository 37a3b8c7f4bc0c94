"""`pad`: whole tiles at the edges, where the added work provably changes no result."""

import dataclasses
from collections.abc import Sequence

from warploom import analysis, ir
from warploom.analysis import Access, all_of, any_of
from warploom.analysis.solver import FALSE, TRUE
from warploom.errors import ScheduleError
from warploom.ir import walk
from warploom.ir.exprs import with_args
from warploom.schedule import tree

_COPIES_FOLLOWED = 3  # global to shared to fragment, and one to spare


def pad(proc: ir.Proc, loop: str) -> ir.Proc:
    top, _ = tree.find_loop(proc, loop)
    proc = tree.replaced(proc, top, walk.rewrite((top,), _sunk))
    padder = _Padder(proc, loop)
    for stmt in list(walk.statements(tree.find_loop(proc, loop)[0].body)):
        match stmt:
            case ir.If(condition, (ir.Store() as store,), ()) if not tree.loads(condition):
                padder.unguard(stmt, store)
    padder.confirm()
    return _without_selects(padder.proc, loop)


def _sunk(stmt: ir.Stmt) -> ir.Block:
    if isinstance(stmt, ir.If) and not stmt.otherwise and not tree.loads(stmt.condition):
        return tree.guarded(stmt.condition, stmt.body)
    return (stmt,)


class _Padder:
    """Removes guards, if the added iterations change nothing that the program used to read."""

    def __init__(self, proc: ir.Proc, loop: str) -> None:
        self.proc, self.loop = proc, loop
        self.original = analysis.accesses(proc.body)
        self.done: list[tuple[ir.Store, ir.Expr]] = []
        self.refusal: str | None = None  # of a reduction into global memory, which may stay

    def unguard(self, branch: ir.If, store: ir.Store) -> None:
        if store.buffer.space == "global" and not store.reduce:
            return
        tests = tree.conjuncts(branch.condition)
        best, fault = self.attempt(branch, store, [])
        if fault and store.reduce and store.buffer.space != "global":
            raise ScheduleError(fault)
        if fault:
            self.refusal = self.refusal or (fault if store.reduce else None)
            best, kept = None, tests
            for test in tests if len(tests) > 1 else ():
                fewer = [other for other in kept if other != test]
                result, fault = self.attempt(branch, store, fewer)
                if not fault:
                    best, kept = result, fewer
        if best:
            self.proc = best[0]
            self.done.append((best[1], branch.condition))

    def attempt(
        self, branch: ir.If, store: ir.Store, kept: list[ir.Expr]
    ) -> tuple[tuple[ir.Proc, ir.Store] | None, str | None]:
        (write,) = (a for a in tree.within(self.original, (store,)) if a.writes)
        guards = [*write.guards[:-1], *kept]

        def clipped(expr: ir.Expr, chosen: list[ir.Expr]) -> ir.Expr:
            match expr:
                case ir.Op("select", (test, yes, no)):
                    arms = clipped(yes, [*chosen, test]), clipped(no, [*chosen, ir.op("not", test)])
                    return ir.op("select", clipped(test, chosen), *arms)
                case ir.Op(_, args) if args:
                    return with_args(expr, tuple(clipped(arg, chosen) for arg in args))
                case ir.Load(buffer, indices) if buffer.space == "global":
                    load = ir.Load(buffer, tuple(clipped(index, chosen) for index in indices))
                    tests = ir.in_bounds(buffer, load.indices)
                    unsure = [
                        t
                        for t in tests
                        if not analysis.always(t, write.loops, chosen, write.loaded)
                    ]
                    return tree.zero_unless(tree.conjunction(unsure), load)
            return expr

        new = dataclasses.replace(store, value=clipped(store.value, guards))
        condition = tree.conjunction(kept)
        wrapped = ir.If(condition, (new,), source=branch.source) if kept else new
        proc = tree.replaced(self.proc, branch, (wrapped,))
        return (proc, new), self.fault(analysis.accesses(proc.body), new, branch.condition)

    def confirm(self) -> None:
        """A later statement's padding may have spoiled the zeros that an earlier one relies on."""
        if self.refusal and not self.done:
            raise ScheduleError(self.refusal)
        every = analysis.accesses(self.proc.body)
        for store, guard in self.done[:-1]:
            if fault := self.fault(every, store, guard):
                raise ScheduleError(fault)

    def fault(self, every: list[Access], store: ir.Store, guard: ir.Expr) -> str | None:
        """Why `store` may not run where `guard` is false, as a whole message."""
        own = [_where_not(access, guard) for access in tree.within(every, (store,))]
        write, name = own[-1], store.buffer.name
        reason = next(filter(None, (_unsafe(access, every) for access in own)), None)
        if not reason and any(_may_fault(node, write) for node in walk.subexprs(store.value)):
            reason = "an added iteration might divide an integer by zero.\n  Leave the guard."
        if not reason and (change := self.change(write, every)):
            reason = (
                f"{change}, which the result depends on.\n  An added iteration may add only a "
                "product of zeros: cache_read both operands, so that both are zero past the edge."
            )
        if not reason:
            return None
        line = f"{store.source.quoted()}\n\n" if store.source else ""
        return (
            f"cannot pad `{self.loop}`: the store to `{name}` needs its guard, "
            f"{ir.print_expr(guard)}.\n\n{line}  {reason}"
        )

    def change(self, write: Access, every: list[Access]) -> str | None:
        query = analysis.Query()
        point = query.at(write)
        assert isinstance(write.stmt, ir.Store)
        changes = _nonzero(write.stmt.value, point, every) if write.reduce == "add" else TRUE
        readers = [TRUE] if write.buffer.space == "global" else []
        for read in self.original:
            if read.reads and read.buffer.name == write.buffer.name:
                other = query.at(read, like=point, depth=write.scope, hidden=True)
                same = other.same(read.indices, point, write.indices)
                readers.append(other.exists(all_of([other.runs(read.guards), same])))
        found = query.solve(all_of([point.runs(write.guards), changes, any_of(readers)]))
        if found is None:
            return None
        return f"{found.iteration(point)} would change {found.element(point, write)}"


def _where_not(access: Access, guard: ir.Expr) -> Access:
    return dataclasses.replace(access, guards=(*access.guards, ir.op("not", guard)))


def _may_fault(node: ir.Expr, write: Access) -> bool:
    match node:
        case ir.Op("floordiv" | "mod", (_, divisor)) if not isinstance(divisor, ir.Const):
            return not analysis.always(ir.op("ne", divisor, 0), write.loops, (), write.loaded)
        # Added iterations are safe if they shift by the same count as the others.
        case ir.Op("shl" | "shr", (_, bits)):
            changing = {loop.var for loop in write.loops} | write.loaded
            return bool(tree.loads(bits) or walk.variables(bits) & changing)
    return False


def _unsafe(access: Access, every: Sequence[Access]) -> str | None:
    """How the access may be out of bounds, or read what nothing has written."""
    buffer = access.buffer
    if buffer.space == "global" and not access.writes:
        return None  # it stands under a select
    inside = tree.conjunction(ir.in_bounds(buffer, access.indices))
    if where := analysis.counterexample(inside, access.loops, access.guards, access.loaded):
        return (
            f"{where} would pass the edge of `{buffer.name}`.\n  Use cache_read or cache_write to "
            "give it a cache of whole tiles."
        )
    writes = [other for other in every if other.writes and other.buffer.name == buffer.name]
    needs_value = access.reads and buffer.space != "global"
    if needs_value and (element := analysis.unwritten(access, writes, access.scope)):
        return (
            f"An added iteration would read {element}, which nothing has set.\n  Pad a loop that "
            "also holds the statement that sets it."
        )
    return None


def _nonzero(
    expr: ir.Expr,
    point: analysis.Point,
    every: Sequence[Access],
    copies: int = _COPIES_FOLLOWED,
) -> str:
    """Where `expr` may not be zero. A float product needs two zeros, since 0 x NaN is NaN."""

    def visit(node: ir.Expr) -> str:
        match node:
            case ir.Const(value):
                return TRUE if value else FALSE
            case ir.Op("select", (test, yes, no)):
                ways = [
                    (point.holds(test), visit(yes)),
                    (point.holds(test, truth=False), visit(no)),
                ]
                return any_of(map(all_of, ways))
            case ir.Op("mul", (ir.Const(factor), other) | (other, ir.Const(factor))) if (
                factor * 0 == 0
            ):
                return visit(other)
            case ir.Op("mul", args, dtype) if dtype.is_integer:
                return all_of(map(visit, args))
            case ir.Op("cast" | "add" | "sub" | "mul" | "neg" | "abs" | "min" | "max", args):
                return any_of(map(visit, args))
            case ir.Load(buffer, indices) if buffer.space != "global" and copies:
                writes = [a for a in every if a.writes and a.buffer.name == buffer.name]
                return any_of(stored(write, indices) for write in writes)
        return TRUE

    def stored(write: Access, indices: tuple[ir.Expr, ...]) -> str:
        other = point.query.at(write, like=point, depth=write.scope, hidden=True)
        assert isinstance(write.stmt, ir.Store)
        value = _nonzero(write.stmt.value, other, every, copies - 1)
        same = other.same(write.indices, point, indices)
        return other.exists(all_of([other.runs(write.guards), same, value]))

    return visit(expr)


def _without_selects(proc: ir.Proc, loop: str) -> ir.Proc:
    """Drops each `select(test, cache[...], 0)` whose cache holds zero wherever the test fails."""
    every = analysis.accesses(proc.body)
    stores = [a for a in tree.within(every, tree.find_loop(proc, loop)[0].body) if a.writes]
    for write in stores:

        def rule(node: ir.Expr, write: Access = write) -> ir.Expr:
            match node:
                case ir.Op("select", (test, value, ir.Const(0))):
                    return value if _is_zero_unless(test, value, write, every) else node
                case ir.Op("select", (test, ir.Const(0), value)):
                    return (
                        value if _is_zero_unless(ir.op("not", test), value, write, every) else node
                    )
            return node

        store = write.owner
        if isinstance(store, ir.Store):
            plain = dataclasses.replace(store, value=walk.rewrite_expr(store.value, rule))
            proc = tree.replaced(proc, store, (plain,))
    return proc


def _is_zero_unless(test: ir.Expr, value: ir.Expr, write: Access, every: list[Access]) -> bool:
    load = value.args[0] if isinstance(value, ir.Op) and value.kind == "cast" else value
    if not isinstance(load, ir.Load) or load.buffer.space == "global":
        return False
    read = next(
        (
            a
            for a in every
            if a.stmt is write.stmt and (a.buffer, a.indices) == (load.buffer, load.indices)
        ),
        None,
    )
    if read is None or load.buffer == write.buffer or any(map(tree.loads, load.indices)):
        return False
    skipped = _where_not(dataclasses.replace(read, guards=write.guards), test)
    # A condition that also guards the cache's fill is known to give zeros. It need not go to the
    # solver, which takes only affine ones.
    repeated = _fill_conditions(read, every)
    rest = tree.conjunction(each for each in tree.conjuncts(test) if each not in repeated)
    unsure = _where_not(dataclasses.replace(read, guards=write.guards), rest)
    query = analysis.Query()
    point = query.at(unsure)
    maybe = all_of([point.runs(unsure.guards), _nonzero(load, point, every)])
    return not query.solve(maybe) and not _unsafe(skipped, every)


def _fill_conditions(read: Access, every: Sequence[Access]) -> list[ir.Expr]:
    """If one statement fills the cache: the tests without which the element read was set to 0."""
    fills = [a for a in every if a.writes and a.buffer.name == read.buffer.name]
    match fills:
        case [
            Access(stmt=ir.Store(_, cell, ir.Op("select", (test, _, ir.Const(0))), None)) as fill
        ]:
            changing = {loop.var for loop in fill.loops[fill.scope :]} | fill.loaded
            values = {
                v: i for v, i in zip(cell, read.indices, strict=True) if isinstance(v, ir.Var)
            }
            return [
                walk.substitute_expr(each, values)
                for each in tree.conjuncts(test)
                if not tree.loads(each) and walk.variables(each) & changing <= set(values)
            ]
    return []
