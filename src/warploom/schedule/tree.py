"""Finding loops and buffers by name, and the edits that several steps share."""

import dataclasses
import difflib
import functools
import numbers
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NoReturn

from warploom import analysis, ir
from warploom.errors import ScheduleError
from warploom.ir import walk
from warploom.ir.dtypes import boolean
from warploom.lang.builder import RESERVED

Path = tuple[ir.Stmt, ...]  # the statements around one, outermost first
Reindex = Callable[[tuple[ir.Expr, ...]], tuple[ir.Expr, ...]]
TRUE = ir.Const(True, boolean)


def refuse(what: str, evidence: analysis.Collision | ir.Stmt | None, advice: str) -> NoReturn:
    """Raises `cannot {what}.`, then the source line or the colliding iterations, then advice."""
    if isinstance(evidence, analysis.Collision):
        raise ScheduleError(f"cannot {what}.\n\n{evidence}\n  {advice}")
    line = f"{evidence.source.quoted()}\n\n" if evidence and evidence.source else ""
    raise ScheduleError(f"cannot {what}.\n\n{line}  {advice}")


def paths(block: ir.Block, around: Path = ()) -> Iterator[tuple[ir.Stmt, Path]]:
    for stmt in block:
        yield stmt, around
        for inner in walk.blocks(stmt):
            yield from paths(inner, (*around, stmt))


def loops_of(path: Iterable[ir.Stmt]) -> list[ir.For]:
    return [stmt for stmt in path if isinstance(stmt, ir.For)]


def find_loop(proc: ir.Proc, name: str) -> tuple[ir.For, Path]:
    for stmt, around in paths(proc.body):
        if isinstance(stmt, ir.For) and stmt.var.name == name:
            return stmt, around
    _unknown("loop", name, [loop.var.name for loop in loops_of(walk.statements(proc.body))])


def find_buffer(proc: ir.Proc, name: str) -> ir.Buffer:
    buffers = [param for param in proc.params if isinstance(param, ir.Buffer)]
    buffers += [s.buffer for s in walk.statements(proc.body) if isinstance(s, ir.Alloc)]
    for buffer in buffers:
        if buffer.name == name:
            return buffer
    _unknown("buffer", name, [buffer.name for buffer in buffers])


def find_alloc(proc: ir.Proc, name: str, step: str) -> tuple[ir.Alloc, Path]:
    find_buffer(proc, name)
    for stmt, around in paths(proc.body):
        if isinstance(stmt, ir.Alloc) and stmt.buffer.name == name:
            return stmt, around
    refuse(
        f"apply {step} to `{name}`: it is a parameter, which the caller lays out and reads",
        None,
        "Name a temporary, such as one that cache_read or cache_write made.",
    )


def _unknown(kind: str, name: object, known: list[str]) -> NoReturn:
    close = difflib.get_close_matches(name, known, 1) if isinstance(name, str) else []
    raise ScheduleError(
        f"there is no {kind} named {name!r}{f' (did you mean {close[0]!r}?)' if close else ''}. "
        f"The {kind}s are: {', '.join(known) or 'none'}."
    )


def block_of(proc: ir.Proc, stmt: ir.Stmt, around: Path) -> ir.Block:
    """The block in which `stmt` stands."""
    candidates = walk.blocks(around[-1]) if around else (proc.body,)
    return next(block for block in candidates if any(other is stmt for other in block))


def position(block: ir.Block, stmt: ir.Stmt) -> int:
    return next(place for place, other in enumerate(block) if other is stmt)


def replaced(proc: ir.Proc, old: ir.Stmt, new: ir.Block) -> ir.Proc:
    """Puts `new` in place of the very statement `old`. Other statements keep their identity."""

    def visit(block: ir.Block) -> ir.Block:
        for place, stmt in enumerate(block):
            if stmt is old:
                return (*block[:place], *new, *block[place + 1 :])
            for inner in walk.blocks(stmt):
                if (changed := visit(inner)) is not inner:
                    swap = functools.partial(_swapped, inner, changed)
                    return (*block[:place], walk.map_blocks(stmt, swap), *block[place + 1 :])
        return block

    return dataclasses.replace(proc, body=visit(proc.body))


def with_block(proc: ir.Proc, around: Path, old: ir.Block, new: ir.Block) -> ir.Proc:
    """Puts `new` in place of the block `old` of the last statement of `around`."""
    if not around:
        return dataclasses.replace(proc, body=new)
    parent = walk.map_blocks(around[-1], functools.partial(_swapped, old, new))
    return replaced(proc, around[-1], (parent,))


def _swapped(old: ir.Block, new: ir.Block, block: ir.Block) -> ir.Block:
    return new if block is old else block


def within(every: Sequence[analysis.Access], block: Sequence[ir.Stmt]) -> list[analysis.Access]:
    """Those accesses that the very statements of `block` make."""
    inside = {id(stmt) for stmt in walk.statements(tuple(block))}
    return [access for access in every if id(access.owner) in inside]


def unset_read(
    proc: ir.Proc, added: ir.Block, before: Sequence[analysis.Access], depth: int
) -> str | None:
    """An element of a temporary that the `added` statements read, and that may hold no value.

    Those that the accesses `before` the step read, in the same iteration of `depth` loops, hold
    one, unless those accesses set it themselves.
    """
    every = analysis.accesses(proc.body)
    for use in within(every, added):
        if use.reads and use.buffer.space != "global" and use.buffer == before[0].buffer:
            writes = [a for a in every if a.writes and a.buffer.name == use.buffer.name]
            if element := analysis.unwritten(use, writes, use.scope):
                sets = [access for access in before if not access.reads]
                reads = [
                    read
                    for read in before
                    if read.reads and not any(analysis.precedes(a, read, depth) for a in sets)
                ]
                return element if analysis.unwritten(use, reads, depth, ordered=False) else None
    return None


class Names:
    """Hands out names that a program does not use yet."""

    def __init__(self, proc: ir.Proc, freed: Collection[str] = ()) -> None:
        callees = (s.callee for s in walk.statements(proc.body) if isinstance(s, ir.Call))
        used = walk.names(proc) | {callee.name for callee in callees}
        self.taken = used.difference(freed) | RESERVED

    def fresh(self, hint: str) -> str:
        return walk.fresh_name(hint, self.taken)

    def claim(self, name: object, default: str = "") -> str:
        """The name that the user gave, or one like `default` if there was none."""
        if name is None:
            return self.fresh(default)
        if not isinstance(name, str) or not name.isidentifier() or name in RESERVED:
            raise ScheduleError(f"{name!r} cannot be a name: use letters, digits and underscores.")
        if name in self.taken:
            raise ScheduleError(f"the name `{name}` is taken. Choose another.")
        return self.fresh(name)

    def claim_all(self, given: object, defaults: Sequence[str]) -> list[ir.Var]:
        if given is None:
            return [ir.Var(self.fresh(default)) for default in defaults]
        if not isinstance(given, tuple | list) or len(given) != len(defaults):
            raise ScheduleError(
                f"this step makes {len(defaults)} loops, so `into` takes as many names, such as "
                f"{tuple(defaults)}, and not {given!r}."
            )
        return [ir.Var(self.claim(name, hint)) for name, hint in zip(given, defaults, strict=True)]


def whole_number(value: object, what: str, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ScheduleError(f"{what} must be a whole number, not {value!r}.")
    if not least <= int(value) < 2**30:
        raise ScheduleError(f"{what} must be from {least} to {2**30 - 1}, not {value}.")
    return int(value)


def nest(
    indices: Sequence[ir.Var], shape: Sequence[ir.Expr], body: ir.Block, source: ir.Source | None
) -> ir.Block:
    for var, extent in zip(reversed(indices), reversed(shape), strict=True):
        body = (ir.For(var, extent, body, source=source),)
    return body


def perfect_nest(loop: ir.For) -> list[ir.For]:
    """`loop`, and each loop that is the whole body of the one before."""
    band = [loop]
    while len(band[-1].body) == 1 and isinstance(inner := band[-1].body[0], ir.For):
        band.append(inner)
    return band


def conjuncts(*conditions: ir.Expr) -> list[ir.Expr]:
    parts = []
    for condition in conditions:
        if isinstance(condition, ir.Op) and condition.kind == "and":
            parts += conjuncts(*condition.args)
        elif condition != TRUE:
            parts.append(condition)
    return list(dict.fromkeys(parts))


def conjunction(parts: Iterable[ir.Expr]) -> ir.Expr:
    return functools.reduce(lambda a, b: a & b, conjuncts(*parts), ir.as_expr(True))


def common_guards(uses: Sequence[analysis.Access]) -> list[ir.Expr]:
    """The tests, of indices and sizes alone, under which all of these accesses stand."""
    each = [conjuncts(*use.guards) for use in uses] or [[]]
    common = [test for test in each[0] if not loads(test) and all(test in own for own in each)]
    return [test for test in common if not walk.variables(test) & uses[0].hidden]


def loads(expr: ir.Expr) -> list[ir.Load]:
    return [node for node in walk.subexprs(expr) if isinstance(node, ir.Load)]


def zero_unless(condition: ir.Expr, value: ir.Expr) -> ir.Expr:
    return ir.op("select", condition, value, ir.const(0, value.dtype))


def guarded(condition: ir.Expr, block: ir.Block) -> ir.Block:
    """`block`, run only where `condition` holds. The test sinks inside loops, so they stay nested.

    The condition must read nothing that the block writes.
    """
    if condition == TRUE:
        return block

    def guard(stmt: ir.Stmt) -> ir.Stmt:
        if isinstance(stmt, ir.Alloc):
            return stmt
        if isinstance(stmt, ir.Let):
            return dataclasses.replace(stmt, value=zero_unless(condition, stmt.value))
        if isinstance(stmt, ir.For | ir.If) and not any(map(loads, walk.own_exprs(stmt))):
            if isinstance(stmt, ir.If) and not stmt.otherwise and not _has_loops(stmt.body):
                return dataclasses.replace(stmt, condition=conjunction([condition, stmt.condition]))
            return walk.map_blocks(stmt, lambda inner: guarded(condition, inner))
        return ir.If(condition, (stmt,), source=stmt.source)

    return tuple(map(guard, block))


def _has_loops(block: ir.Block) -> bool:
    return bool(loops_of(walk.statements(block)))


def without_index_lets(proc: ir.Proc) -> ir.Proc:
    """Writes out each `Let` that reads no memory, so that analysis sees whole indices.

    Every statement of the result is a new object, and so is known by its identity.
    """
    values: dict[ir.Var, ir.Expr] = {}

    def visit(block: ir.Block) -> ir.Block:
        result = []
        for stmt in block:
            if values:
                stmt = walk.map_own_exprs(stmt, lambda expr: walk.substitute_expr(expr, values))
            if isinstance(stmt, ir.Alloc) and stmt.buffer.over:
                refuse(
                    f"analyse `{stmt.buffer.name}`, which lies over another buffer",
                    stmt,
                    "Give it storage of its own.",
                )
            if isinstance(stmt, ir.Let) and not stmt.var.dtype.is_float and not loads(stmt.value):
                values[stmt.var] = stmt.value
            else:
                nested = walk.blocks(stmt)
                result.append(walk.map_blocks(stmt, visit) if nested else dataclasses.replace(stmt))
        return tuple(result)

    return dataclasses.replace(proc, body=visit(proc.body))


def simplifier(proc: ir.Proc) -> Callable[[ir.Expr], ir.Expr]:
    """Simplifies, but keeps the index of a loop that runs once, as it would one that runs twice."""
    facts = ir.Facts.of(proc)
    facts.ranges = {v: (0, 1) if span == (0, 0) else span for v, span in facts.ranges.items()}
    return facts.simplify


def simplified(proc: ir.Proc, loop: str) -> ir.Proc:
    found, _ = find_loop(proc, loop)
    return replaced(proc, found, walk.map_exprs((found,), simplifier(proc)))


def renamed(block: ir.Block, suffix: str, names: Names, deep: bool = False) -> ir.Block:
    """Adds `suffix` to the name of each loop of `block`; if `deep`, to all that it binds."""
    result: list[ir.Stmt] = []
    rest = list(block)
    while rest:
        stmt = rest.pop(0)
        if isinstance(stmt, ir.For):
            var = ir.Var(names.fresh(stmt.var.name + suffix))
            stmt = dataclasses.replace(
                stmt, var=var, body=walk.substitute(stmt.body, {stmt.var: var})
            )
        elif deep and isinstance(stmt, ir.Let):
            var = ir.Var(names.fresh(stmt.var.name + suffix), stmt.var.dtype)
            rest = list(walk.substitute(tuple(rest), {stmt.var: var}))
            stmt = dataclasses.replace(stmt, var=var)
        elif deep and isinstance(stmt, ir.Alloc):
            own = dataclasses.replace(stmt.buffer, name=names.fresh(stmt.buffer.name + suffix))
            rest = list(walk.replace_buffers(tuple(rest), {stmt.buffer.name: own}))
            stmt = dataclasses.replace(stmt, buffer=own)
        if deep:
            stmt = walk.map_blocks(stmt, lambda inner: renamed(inner, suffix, names, deep))
        result.append(stmt)
    return tuple(result)


def bound_variables(block: Sequence[ir.Stmt]) -> set[ir.Var]:
    return {s.var for s in walk.statements(tuple(block)) if isinstance(s, ir.For | ir.Let)}


def mentioned(block: Sequence[ir.Stmt]) -> set[str]:
    """The names of the variables and buffers that `block` uses."""
    found: set[str] = set()
    for stmt in walk.statements(tuple(block)):
        found.update(view.buffer.name for view in walk.views(stmt))
        if isinstance(stmt, ir.Store):
            found.add(stmt.buffer.name)
        for node in (node for expr in walk.own_exprs(stmt) for node in walk.subexprs(expr)):
            if isinstance(node, ir.Var | ir.Load):
                found.add(node.name if isinstance(node, ir.Var) else node.buffer.name)
    return found


def reindexed(
    block: ir.Block,
    old: str,
    new: ir.Buffer,
    reindex: Reindex,
    dims: Sequence[int | None],
    writes: bool = True,
) -> ir.Block:
    """Sends the accesses of `old` to `new`; without `writes`, only those that just read.

    `dims` says which dimension of `old` each of `new` runs along, so that slices can follow.
    """

    def load(expr: ir.Expr) -> ir.Expr:
        if isinstance(expr, ir.Load) and expr.buffer.name == old:
            return ir.Load(new, reindex(expr.indices))
        return expr

    def view(arg: ir.View, user: ir.Stmt) -> ir.View:
        if any(dim not in dims for dim in arg.dims):
            refuse(
                f"reshape `{old}`: a call takes {ir.print_view(arg)}, which would not be a slice",
                user,
                "Apply this step before blockize and tensorize.",
            )
        return ir.View(new, reindex(arg.origin), arg.shape, tuple(map(dims.index, arg.dims)))

    def rule(stmt: ir.Stmt) -> ir.Block:
        stmt = walk.map_own_exprs(stmt, lambda expr: walk.rewrite_expr(expr, load))
        match stmt:
            case ir.Alloc(buffer) if buffer.name == old == new.name:
                stmt = dataclasses.replace(stmt, buffer=new)
            case ir.Store(buffer, indices) if buffer.name == old and writes:
                stmt = dataclasses.replace(stmt, buffer=new, indices=reindex(indices))
            case ir.Elements(_, sliced) if sliced.buffer.name == old:
                stmt = dataclasses.replace(stmt, view=view(sliced, stmt))
            case ir.Call(_, args) if writes or old not in {b.name for b in walk.written((stmt,))}:
                moved = [
                    view(a, stmt) if isinstance(a, ir.View) and a.buffer.name == old else a
                    for a in args
                ]
                stmt = dataclasses.replace(stmt, args=tuple(moved))
        return (stmt,)

    return walk.rewrite(block, rule)


def expanded(block: ir.Block, buffer: ir.Buffer, loop: ir.For) -> tuple[ir.Buffer, ir.Block]:
    """`buffer` with a leading dimension that gives each iteration of `loop` its own copy."""
    if not isinstance(loop.extent, ir.Const):
        refuse(
            f"give each iteration of `{loop.var.name}` its own `{buffer.name}`: the extent, "
            f"{ir.print_expr(loop.extent)}, is not fixed",
            loop,
            f"Split `{loop.var.name}` first, and work with the inner loop.",
        )
    shape = (ir.Const(max(loop.extent.value, 1)), *buffer.shape)
    wider = dataclasses.replace(buffer, shape=shape)
    if layout := buffer.layout:
        axis: ir.layout.Axis = "register" if buffer.space == "fragment" else "memory"
        period = max(1, layout.swizzle_bytes * 8 // buffer.dtype.size_bytes)
        stride = -(-layout.span(axis) // period) * period
        wider = dataclasses.replace(wider, layout=layout.tiled(wider.extents, axis, stride))
    dims = (None, *range(len(buffer.shape)))
    return wider, reindexed(block, buffer.name, wider, lambda at: (loop.var, *at), dims)


def refuse_while_loops(proc: ir.Proc) -> None:
    """Steps are proved, and loops bound, only where every loop's extent is known beforehand."""
    for stmt in walk.statements(proc.body):
        if isinstance(stmt, ir.While):
            message = (
                "wl.while_ is for explicit kernels, which call isa.launch and take no schedule. "
                "Here, loop to a bound with wl.loops, and skip iterations with wl.when."
            )
            raise ScheduleError(ir.located(message, stmt.source))
        if isinstance(stmt, ir.Call) and isinstance(stmt.callee, ir.Proc):
            refuse_while_loops(stmt.callee)
