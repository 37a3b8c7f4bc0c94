"""Every read and write of a sequential program, with when and where it happens."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from warploom import ir
from warploom.ir import walk
from warploom.ir.dtypes import f32
from warploom.ir.inlining import instantiated

Time = tuple[int | ir.Expr, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Access:
    """One place in the program that touches an element, in each iteration where `guards` hold.

    `time` alternates positions in a block with loop indices, so that times compare as tuples do.
    The buffer is allocated afresh in each iteration of the first `scope` loops. A call is seen
    through its semantics: `stmt` is then a statement of that, and `owner` the call.
    """

    buffer: ir.Buffer
    indices: tuple[ir.Expr, ...]
    writes: bool
    stmt: ir.Stmt
    owner: ir.Stmt
    loops: tuple[ir.For, ...]
    guards: tuple[ir.Expr, ...]
    time: Time
    scope: int
    loaded: frozenset[ir.Var]  # the `Let`s in scope, whose values are unknown
    governs: ir.Block  # what depends on a read that a `Let`, a condition or an extent makes
    branches: tuple[Time, ...]  # when each of the first guards, those of `If`s, was tested

    @property
    def reduce(self) -> str | None:
        return self.stmt.reduce if self.writes and isinstance(self.stmt, ir.Store) else None

    @property
    def reads(self) -> bool:
        return not self.writes or self.reduce is not None

    @property
    def hidden(self) -> set[ir.Var]:
        """The variables that a call's semantics bind, which the caller cannot name."""
        return {v for v in (*self.loaded, *(loop.var for loop in self.loops)) if "'" in v.name}

    def commutes_with(self, other: "Access") -> bool:
        """Reductions may change order. Not narrow float sums, which round or saturate each time."""
        wide = self.buffer.dtype == f32 or self.buffer.dtype.is_integer
        return self.reduce == other.reduce is not None and (wide or self.reduce != "add")

    def facts(self) -> ir.Facts:
        """The ranges of the indices of its loops."""
        facts = ir.Facts()
        for loop in self.loops:
            facts.add_loop(loop.var, loop.extent)
        return facts

    def depth(self, loop: ir.For) -> int | None:
        """How many loops are around `loop`, if that is around this access."""
        return next((n for n, around in enumerate(self.loops) if around.var == loop.var), None)


@dataclass(frozen=True, slots=True)
class _Place:
    loops: tuple[ir.For, ...] = ()
    guards: tuple[ir.Expr, ...] = ()
    time: Time = ()
    loaded: frozenset[ir.Var] = frozenset()
    branches: tuple[Time, ...] = ()
    call: ir.Call | None = None


def accesses(block: ir.Block) -> list[Access]:
    """In program order. `Let`s that read no memory must have been substituted."""
    found: list[Access] = []
    scopes: dict[str, int] = {}

    def visit(stmts: ir.Block, place: _Place, positions: Iterator[int]) -> None:
        for number, stmt in enumerate(stmts):
            if isinstance(stmt, ir.Elements):
                stmt = _nest(stmt.vars, stmt.view.shape, stmt.body, stmt.source)
            time = (*place.time, next(positions))
            touched = [read for expr in walk.own_exprs(stmt) for read in _loads(expr, ())]
            if isinstance(stmt, ir.Store):
                touched.append((ir.Load(stmt.buffer, stmt.indices), None))
            governs = (
                stmts[number + 1 :] if isinstance(stmt, ir.Let) else sum(walk.blocks(stmt), ())
            )
            for load, chosen in touched:
                writes = chosen is None
                found.append(
                    Access(
                        load.buffer, load.indices, writes, stmt, place.call or stmt, place.loops,
                        place.guards + (chosen or ()), (*time, int(writes) - 2),
                        scopes.get(load.buffer.name, 0), place.loaded, governs, place.branches,
                    )
                )  # fmt: skip
            match stmt:
                case ir.Alloc(buffer):
                    scopes[buffer.name] = len(place.loops)
                case ir.Let(var):
                    place = dataclasses.replace(place, loaded=place.loaded | {var})
                case ir.For(var, _, body):
                    inner = dataclasses.replace(
                        place, loops=(*place.loops, stmt), time=(*time, var)
                    )
                    visit(body, inner, itertools.count())
                case ir.If(condition, body, otherwise):
                    for test, branch in ((condition, body), (ir.op("not", condition), otherwise)):
                        guards, branches = (*place.guards, test), (*place.branches, time)
                        inner = dataclasses.replace(place, guards=guards, branches=branches)
                        visit(branch, inner, positions)
                case ir.Call():
                    inner = dataclasses.replace(place, call=place.call or stmt)
                    visit(inlined(stmt, f"'{len(place.loops)}"), inner, positions)

    visit(block, _Place(), itertools.count())
    return found


def _loads(
    expr: ir.Expr, chosen: tuple[ir.Expr, ...]
) -> Iterator[tuple[ir.Load, tuple[ir.Expr, ...] | None]]:
    """Each load, and the conditions of the selects around it."""
    match expr:
        case ir.Op("select", (condition, yes, no)):
            yield from _loads(condition, chosen)
            yield from _loads(yes, (*chosen, condition))
            yield from _loads(no, (*chosen, ir.op("not", condition)))
        case ir.Op(_, parts) | ir.Load(_, parts):
            for part in parts:
                yield from _loads(part, chosen)
            if isinstance(expr, ir.Load):
                yield expr, chosen


def inlined(call: ir.Call, suffix: str = "") -> ir.Block:
    """What `call` does to data, as loops over the caller's buffers. Its names get `suffix`."""
    return _inlined(call, call.source, suffix)


@functools.lru_cache(maxsize=1024)
def _inlined(call: ir.Call, source: ir.Source | None, suffix: str) -> ir.Block:
    def rename(name: str) -> str:
        return name + suffix

    callee = call.callee
    if isinstance(callee, ir.Proc):
        named = dict(zip((param.name for param in callee.params), call.args, strict=True))
        return instantiated(callee, named, rename)
    named = callee.named(call.args)
    if callee.semantics is None:
        return tuple(_touches(callee, named, source, suffix))
    clipped = {port.name for port in callee.ports if port.clips}
    return instantiated(callee.semantics(), named, rename, clipped, source)


def _touches(
    instr: ir.Instr, args: dict[str, ir.View | ir.Expr], source: ir.Source | None, suffix: str
) -> Iterator[ir.Stmt]:
    """An instruction with no semantics reads and writes the whole of each operand."""
    for port in instr.ports:
        view = args[port.name]
        if isinstance(view, ir.View) and view.dtype.kind != "barrier":
            indices = [ir.Var(f"i{dim}{suffix}") for dim in range(len(view.shape))]
            load = ir.Load(view.buffer, view.indices(indices))
            if port.writes:
                store = ir.Store(view.buffer, load.indices, load, source=source)
                yield _nest(indices, view.shape, (store,), source) if indices else store
            elif port.reads:
                let = ir.Let(ir.Var(f"{port.name}{suffix}", load.dtype), load, source=source)
                yield _nest(indices, view.shape, (let,), source) if indices else let


def _nest(
    indices: Sequence[ir.Var], shape: Sequence[ir.Expr], body: ir.Block, source: ir.Source | None
) -> ir.Stmt:
    for var, extent in zip(reversed(indices), reversed(shape), strict=True):
        body = (ir.For(var, extent, body, source=source),)
    return body[0]
