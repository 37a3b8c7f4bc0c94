"""Takes a scheduled program apart: the tile loops, the loads, and what computes with them."""

from collections.abc import Sequence
from dataclasses import dataclass

from warploom import analysis, ir
from warploom.ir import walk
from warploom.schedule import tree
from warploom.schedule.pipelining import nests
from warploom.schedule.pipelining.nests import Nest, refuse

UNITS = ("warpgroup", "warp")


@dataclass(frozen=True, slots=True)
class Parts:
    """`body` computes one tile. `path` is its loops down to the pipelined one, which is last.

    The tiles' allocations and `loads` have been taken out of `body`.
    """

    proc: ir.Proc
    facts: ir.Facts
    tile_loops: tuple[ir.For, ...]
    body: ir.Block
    path: tuple[ir.For, ...]
    loads: dict[ir.Buffer, ir.Stmt]

    @property
    def loop(self) -> ir.For:
        return self.path[-1]


def take_apart(proc: ir.Proc, loop_name: str, buffers: Sequence[str]) -> Parts:
    loop, around = tree.find_loop(proc, loop_name)
    if loop.kind != "serial":
        refuse(f"loop `{loop_name}` is {loop.kind}, and a pipeline runs in order.", loop.source)
    tile_loops, body = _tile_loops(proc, loop)
    path = [stmt for stmt in (*around, loop) if all(stmt is not outer for outer in tile_loops)]
    for stmt in path:
        if not isinstance(stmt, ir.For) or stmt.kind not in ("serial", "unroll"):
            refuse(
                f"every thread of a block must run `{loop_name}`, so only serial loops stand "
                f"between it and the blocks. Reorder it outside the warps, and pad away guards.",
                stmt.source,
            )
        if walk.variables(stmt.extent) - {*proc.sizes, *proc.params} or tree.loads(stmt.extent):
            refuse(f"the extent of `{stmt.var.name}` must depend on sizes alone.", stmt.source)

    loads, rest = _loads(loop, [tree.find_buffer(proc, name) for name in buffers])
    changed = walk.written(proc.body)
    loops = tree.loops_of(path)
    known = {*proc.sizes, *proc.params, *(each.var for each in (*tile_loops, *loops))}
    for tile, load in loads.items():
        if unknown := nests.variables_in((load,)) - known - tree.bound_variables((load,)):
            name = min(var.name for var in unknown)
            refuse(f"`{tile.name}` is loaded ahead of time, before `{name}` is known.", load.source)
        for source in nests.buffers_in((load,)) - {tile}:
            if source.dtype.kind != "barrier" and (source.space != "global" or source in changed):
                refuse(
                    f"`{tile.name}` is loaded ahead of time from `{source.name}`, which this "
                    "kernel writes. Pipeline only the caches of its inputs.",
                    load.source,
                )

    def emptied(stmt: ir.Stmt) -> ir.Block:
        is_loop = isinstance(stmt, ir.For) and stmt.var == loop.var
        return (walk.replace(loop, body=rest) if is_loop else stmt,)

    body = walk.rewrite(body, emptied)
    return Parts(proc, ir.Facts.of(proc), tile_loops, body, tuple(loops), loads)


def require_independent(proc: ir.Proc, name: str, buffer: ir.Buffer | None = None) -> None:
    """With `buffer`, only as far as that one goes."""
    uses = [use for use in analysis.accesses(proc.body) if buffer in (None, use.buffer)]
    if witness := analysis.carried(uses, tree.find_loop(proc, name)[0]):
        tree.refuse(
            f"pipeline: the iterations of `{name}` would run at once, and they touch one element",
            witness,
            "Give each iteration its own elements.",
        )


def _tile_loops(proc: ir.Proc, loop: ir.For) -> tuple[tuple[ir.For, ...], ir.Block]:
    """The loops down to the last that is bound to blocks, and their body."""
    outer = Nest.of(proc.body[0]).loops if len(proc.body) == 1 else ()
    bound = [place for place, each in enumerate(outer) if each.kind.startswith("block")]
    loops = outer[: bound[-1] + 1] if bound else ()
    body = loops[-1].body if loops else proc.body
    stray = any(isinstance(s, ir.For) and s.kind.startswith("block") for s in walk.statements(body))
    if stray or any(each is loop for each in loops):
        refuse(
            "the loops that are bound to blocks must be outermost, with nothing else beside them "
            f"and `{loop.var.name}` inside them.",
            loop.source,
        )
    for each in loops:
        if walk.variables(each.extent) - {*proc.sizes, *proc.params}:
            refuse(f"the extent of `{each.var.name}` must depend on sizes alone.", each.source)
        if not each.kind.startswith("block"):
            require_independent(proc, each.var.name)
    return loops, body


def _loads(loop: ir.For, tiles: Sequence[ir.Buffer]) -> tuple[dict[ir.Buffer, ir.Stmt], ir.Block]:
    """The one statement of the loop that writes each tile, and the loop's other statements."""
    if not tiles or len(set(tiles)) < len(tiles):
        refuse("name the shared buffers that the loop loads, each once.", loop.source)
    loads = {}
    for tile in tiles:
        if tile.space != "shared" or ir.Alloc(tile) not in loop.body:
            refuse(
                f"`{tile.name}` is not a shared buffer of each iteration of `{loop.var.name}`. "
                f'Make one with cache_read(..., "shared", at="{loop.var.name}").',
                loop.source,
            )
        first, *later = [s for s in loop.body if tile in nests.buffers_in((s,))] or [loop]
        others = {b for b in walk.written((first,)) if b.dtype.kind != "barrier"}
        if first is loop or others != {tile} or tile in walk.written(tuple(later)):
            refuse(
                f"one statement must load `{tile.name}`, and the others only read it.", first.source
            )
        loads[tile] = first
    gone = nests.buffers_in(tuple(loads.values()))  # with the barriers that tensorize put there
    rest = [
        stmt
        for stmt in loop.body
        if all(stmt is not load for load in loads.values())
        and not (isinstance(stmt, ir.Alloc) and stmt.buffer in gone)
    ]
    return loads, tuple(rest)
