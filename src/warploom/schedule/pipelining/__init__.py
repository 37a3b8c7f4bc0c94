"""`pipeline`, the step from a sequential program to an explicit one.

`parts` finds the tile loops and the loads, and `team` divides the rest among warps. `specialised`
and `multistage` then trace the new kernel, with the language and the ring that users have.
"""

from collections.abc import Mapping, Sequence

from warploom import ir, isa
from warploom.ir import walk
from warploom.isa.targets import parse_target
from warploom.lang.builder import Builder
from warploom.lang.snapshots import inline_snapshots
from warploom.schedule import tree
from warploom.schedule.pipelining import multistage, specialised
from warploom.schedule.pipelining.nests import refuse
from warploom.schedule.pipelining.parts import Parts, take_apart
from warploom.schedule.pipelining.tiles import Mark, Multicast, Persistent, check_marks

__all__ = ["Mark", "Multicast", "Persistent", "Roles", "check_marks", "pipeline"]

Roles = Sequence[str] | Mapping[str, int]
MAX_DEPTH = 32


def pipeline(
    proc: ir.Proc,
    loop: str,
    buffers: Sequence[str],
    depth: int,
    roles: Roles | None = None,
    stores: Sequence[str] = (),
    *,
    marks: Sequence[Mark],
    notes: list[str],
) -> ir.Proc:
    """The explicit program. `notes` gains one for each access that misses the fast path."""
    if type(depth) is not int or not 1 <= depth <= MAX_DEPTH:
        refuse(f"the depth is a number of stages from 1 to {MAX_DEPTH}, not {depth!r}.")
    buffers, stores = _names(buffers, "buffers"), _names(stores, "stores")
    check_marks(proc, marks)
    for mark in marks:
        if isinstance(mark, Multicast) and mark.buffer not in buffers:
            refuse(f"`{mark.buffer}` is multicast, so it must be one of the pipeline's buffers.")
    parts = take_apart(proc, loop, buffers)
    outputs = [tree.find_buffer(proc, name) for name in dict.fromkeys(stores)]
    loads = {tile: specialised.find_tma(parts, tile) for tile in parts.loads if roles is not None}

    builder = Builder()
    builder.taken |= walk.names(proc) - set(buffers)  # the rings take their tiles' names
    with builder.active():
        if roles is None:
            notes += multistage.build(parts, depth, outputs, marks)
        else:
            notes += specialised.build(parts, loads, depth, _budgets(roles), outputs, marks)
    body = walk.rewrite(inline_snapshots(builder.close_block(1), builder), _without_sure_guards)
    assert builder.grid is not None
    indices = _last_indices(parts, [how for how in loads.values() if isinstance(how, ir.Call)])
    grid = walk.replace(builder.grid, indices=indices, even_turns=True)
    result = ir.Proc(proc.name, proc.params, body, grid)
    _check_size(result, depth)
    return result


def _names(names: Sequence[str], what: str) -> tuple[str, ...]:
    names = (names,) if isinstance(names, str) else names
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        refuse(f"`{what}` takes the names of buffers, not {names!r}.")
    return tuple(names)


def _budgets(roles: Roles) -> dict[str, int | None]:
    named = isinstance(roles, Sequence | Mapping) and all(isinstance(name, str) for name in roles)
    if not named or isinstance(roles, str) or not len(roles) == len(set(roles)) == 2:
        refuse(
            'roles are two names, the loading one first, as in ("producer", "consumer"), or a '
            f"mapping of them to their registers; not {roles!r}."
        )
    return dict(roles) if isinstance(roles, Mapping) else dict.fromkeys(roles)


def _without_sure_guards(stmt: ir.Stmt) -> ir.Block:
    return stmt.body if isinstance(stmt, ir.If) and stmt.condition == tree.TRUE else (stmt,)


def _last_indices(parts: Parts, tma_calls: Sequence[ir.Call]) -> tuple[ir.Expr, ...]:
    """Where the last tile of each symbolic loop ends. Fused loops can take that past 32 bits."""
    extents = {loop.var: loop.extent for loop in (*parts.tile_loops, *parts.path)}
    ends = []
    for stmt in walk.statements((*parts.proc.body, *tma_calls)):  # im2col calls count pixels
        for node in (node for expr in walk.own_exprs(stmt) for node in walk.subexprs(expr)):
            match node:
                case ir.Op("mul", (ir.Var() as var, ir.Const(size))) if var in extents:
                    ends.append((extents[var] + 1) * size)  # as far as rounding up reaches
    return tuple(end for end in dict.fromkeys(ends) if not isinstance(end, ir.Const))


def _check_size(proc: ir.Proc, depth: int) -> None:
    buffers = [stmt.buffer for stmt in walk.statements(proc.body) if isinstance(stmt, ir.Alloc)]
    sizes = {
        buffer.name: buffer.layout.span("memory") * buffer.dtype.size_bytes
        for buffer in buffers
        if buffer.space == "shared" and buffer.layout and buffer.dtype != isa.mbarrier
    }
    limit = parse_target("sm_90a").shared_bytes
    if sum(sizes.values()) > limit:
        listed = ", ".join(f"{name} {size}" for name, size in sizes.items())
        refuse(
            f"{depth} stages take {sum(sizes.values())} bytes of shared memory ({listed}), and "
            f"a block has at most {limit}. Use fewer stages or smaller tiles."
        )
