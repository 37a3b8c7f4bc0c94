"""Steps that run iterations at once, and the check that they still may after any other step."""

import dataclasses
import itertools
from collections.abc import Sequence

from warploom import analysis, ir
from warploom.analysis import Access
from warploom.errors import ScheduleError
from warploom.ir import walk
from warploom.ir.instr import UNIT_THREADS
from warploom.schedule import tree
from warploom.schedule.tree import refuse

BLOCKS = ("block.x", "block.y", "block.z")
THREADS = ("thread.x", "thread.y", "thread.z")
# How many threads, at least, run each iteration.
WIDTHS = {"warpgroup": 128, "warp": 32, **dict.fromkeys(THREADS, 1)}
MAX_THREADS = 1024
MAX_LANES = 64


def bind(proc: ir.Proc, loop: str, to: str) -> ir.Proc:
    if to not in (*BLOCKS, *WIDTHS):
        known = ", ".join(f'"{kind}"' for kind in (*BLOCKS, *WIDTHS))
        raise ScheduleError(f"cannot bind `{loop}` to {to!r}. Choose one of {known}.")
    return _with_kind(proc, loop, to)


def vectorize(proc: ir.Proc, loop: str) -> ir.Proc:
    old, _ = tree.find_loop(proc, loop)
    if not isinstance(old.extent, ir.Const) or old.extent.value > MAX_LANES:
        refuse(
            f"vectorize `{loop}`: its extent is {ir.print_expr(old.extent)}, and must be fixed and "
            f"at most {MAX_LANES}",
            old,
            "Split off as many elements as make 16 bytes, and vectorize the inner loop.",
        )
    return _with_kind(proc, loop, "vector")


def _with_kind(proc: ir.Proc, loop: str, kind: str) -> ir.Proc:
    old, _ = tree.find_loop(proc, loop)
    if old.kind not in ("serial", kind):
        refuse(f"make `{loop}` a {kind} loop: it is a {old.kind} loop", old, "Split it in two.")
    return tree.replaced(proc, old, (dataclasses.replace(old, kind=kind),))  # type: ignore[arg-type]


def check(proc: ir.Proc, step: str = "bind") -> None:
    """Refuses a program whose bound and vector loops cannot run as their kinds say."""
    parallel = [
        (stmt, around)
        for stmt, around in tree.paths(proc.body)
        if isinstance(stmt, ir.For) and stmt.kind not in ("serial", "unroll")
    ]
    if not parallel:
        return
    every = analysis.accesses(proc.body)
    for loop, around in parallel:
        what = _what(loop, step)
        _check_place(proc, loop, around, what)
        # One thread runs the lanes of a vector, so they may reduce into one element.
        if found := analysis.carried(every, loop, commuting=loop.kind == "vector"):
            name = loop.var.name
            reduces = found.first.commutes_with(found.second)
            indexed = any(loop.var in walk.variables(index) for index in found.first.indices)
            refuse(
                f"{what}: its iterations {'update' if reduces else 'depend on'} the same element",
                found,
                f'Use rfactor("{name}") to give each its own partial result.'
                if reduces and not indexed
                else _advice(found, loop),
            )
    if (threads := span(proc.body)) > MAX_THREADS:
        widest = max((loop for loop, _ in parallel), key=lambda loop: span((loop,)))
        widest = next(s for s in tree.loops_of(walk.statements((widest,))) if s.kind in WIDTHS)
        refuse(
            f"{_what(widest, step)}: a block would have {threads} threads, and {MAX_THREADS} is "
            "the most",
            widest,
            "Split the loop, and bind its outer half to blocks.",
        )
    if blocks := [loop for loop, _ in parallel if loop.kind in BLOCKS]:
        _check_blocks(every, _what(blocks[-1], step))


def _what(loop: ir.For, step: str) -> str:
    name, kind = loop.var.name, loop.kind
    if step in ("bind", "vectorize"):
        return f"vectorize loop `{name}`" if kind == "vector" else f"bind loop `{name}` to {kind}"
    return f"apply {step} while `{name}` is a {kind} loop"


def _advice(found: analysis.Collision, loop: ir.For) -> str:
    buffer, name = found.first.buffer, loop.var.name
    if buffer.space == "global":
        return f"Keep `{name}` serial, or write the results to another array."
    return f"Keep `{name}` serial, or allocate `{buffer.name}` inside it if it is each one's own."


def _check_place(proc: ir.Proc, loop: ir.For, around: tree.Path, what: str) -> None:
    kind, inside = loop.kind, list(walk.statements(loop.body))
    for outer in tree.loops_of(around):
        repeats = outer.kind == kind and kind in (*BLOCKS, *THREADS)
        if repeats or WIDTHS.get(outer.kind, 128) < WIDTHS.get(kind, 0):
            refuse(
                f"{what}: it is inside `{outer.var.name}`, a {outer.kind} loop",
                loop,
                "Nest warpgroups, warps and threads in that order, and use each axis once. Loops "
                "that all the threads share, such as a tile's copy, go outside the thread loops.",
            )
    if kind == "vector":
        if any(not isinstance(stmt, ir.Store | ir.If | ir.Let) for stmt in inside):
            refuse(f"{what}: it is not innermost", loop, "Move it inside with reorder.")
    elif kind in BLOCKS:
        known = {*proc.sizes, *proc.params}
        if tree.loads(loop.extent) or not walk.variables(loop.extent) <= known:
            refuse(f"{what}: its extent is not known at the launch", loop, "Bind an outer loop.")
    else:
        if not isinstance(loop.extent, ir.Const):
            refuse(
                f"{what}: its extent, {ir.print_expr(loop.extent)}, is not fixed",
                loop,
                "Split it, and bind the inner loop.",
            )
        for stmt in inside:
            if width(stmt) > WIDTHS[kind] and isinstance(stmt, ir.Call):
                refuse(
                    f"{what}: {width(stmt)} threads issue {stmt.callee.name} together",
                    stmt,
                    f'Bind it to "{"warp" if width(stmt) == 32 else "warpgroup"}".',
                )


def width(stmt: ir.Stmt) -> int:
    """How many threads issue a call together; 1 for any other statement."""
    if not isinstance(stmt, ir.Call):
        return 1
    if isinstance(stmt.callee, ir.Proc):
        return max(map(width, walk.statements(stmt.callee.body)), default=1)
    return UNIT_THREADS[stmt.callee.unit]


def span(block: ir.Block) -> int:
    """How many threads run `block`."""
    return max((_span(stmt) for stmt in block), default=1)


def _span(stmt: ir.Stmt) -> int:
    if isinstance(stmt, ir.For) and stmt.kind in THREADS:
        return strides(stmt)["all"]
    if isinstance(stmt, ir.For) and stmt.kind in WIDTHS:
        return count(stmt) * strides(stmt)[stmt.kind]
    if isinstance(stmt, ir.Call) and isinstance(stmt.callee, ir.Proc):
        return span(stmt.callee.body)
    return max([width(stmt), *map(span, walk.blocks(stmt))])


def count(loop: ir.For) -> int:
    assert isinstance(loop.extent, ir.Const)
    return max(loop.extent.value, 1)


def strides(loop: ir.For) -> dict[str, int]:
    """How many threads apart the iterations of a loop lie, by its kind.

    An outermost thread loop also settles the thread loops inside it: x is the fastest axis and z
    the slowest, however they nest, and "all" is the number of their threads.
    """
    if loop.kind not in THREADS:
        unit = WIDTHS[loop.kind]
        return {loop.kind: -(-span(loop.body) // unit) * unit}
    nested = tree.loops_of(walk.statements((loop,)))
    extents = [max((count(s) for s in nested if s.kind == axis), default=1) for axis in THREADS]
    steps = itertools.accumulate(extents, lambda a, b: a * b, initial=1)
    return dict(zip((*THREADS, "all"), steps, strict=True))


def _check_blocks(every: Sequence[Access], what: str) -> None:
    """Blocks cannot wait for each other, so no element may pass from one to another."""
    for a, b in itertools.combinations_with_replacement(every, 2):
        if a.buffer.name != b.buffer.name or not (a.writes or b.writes):
            continue
        if found := analysis.apart(a, b, a.scope, _block_index(a), _block_index(b)):
            refuse(
                f"{what}: two blocks would share an element, and blocks cannot wait for each other",
                found,
                "What stands outside a block loop runs in block 0. Move it inside with compute_at "
                "or reverse_compute_at, or bind a loop further out.",
            )


def _block_index(access: Access) -> list[ir.Expr | None]:
    """Along each axis, the block that makes the access; None if all of them do."""
    bound = {loop.kind: loop.var for loop in access.loops}
    everywhere = {loop.kind for loop in tree.loops_of(walk.statements(access.governs))}
    return [bound.get(axis, None if axis in everywhere else ir.Const(0)) for axis in BLOCKS]  # type: ignore[call-overload]
