"""The steps that take a contraction to wgmma and TMA, or on older chips to mma and cp.async."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from warploom import ir
from warploom.errors import ScheduleError
from warploom.ir import walk
from warploom.isa.targets import Target
from warploom.schedule import tree
from warploom.schedule.auto import contraction
from warploom.schedule.auto.contraction import Contraction, Loops, contiguous_variables, extent
from warploom.schedule.auto.warps import onto_mma, onto_wgmma
from warploom.schedule.pipelining import nests, parts, specialised

if TYPE_CHECKING:
    from warploom.schedule.schedule import Schedule

_QUOTED, _SOURCE_LINE = re.compile(r"`(\w+)`"), re.compile(r"  (\S+:\d+)   ")
_SMS = 132
_LARGE = 8192  # what a symbolic size is taken to be
_SHORTEST_AXIS = 48  # a shorter loop wastes too much of a tile, and is fused with its like
_STAGING_BYTES = 4096  # for each warp and each output
_MAX_STAGES = {"wgmma": 6, "mma": 4}
# Rows, columns, and the warpgroups or warps along each.
_TILES = {
    "wgmma": [(128, n, 2, 1) for n in (256, 128, 64, 32, 16)]
    + [(256, 128, 2, 1), (256, 64, 2, 1)]
    + [(64, n, 1, 1) for n in (256, 128, 64, 32, 16)],
    "mma": [(128, 128, 2, 2), (128, 64, 2, 2), (64, 128, 2, 2), (64, 64, 2, 2), (64, 32, 2, 2)],
}


@dataclass(frozen=True, slots=True)
class _Names:
    """Of the loops and caches that the steps make, clear of the program's own."""

    row: str
    column: str
    step: str
    i: str
    j: str
    k: str
    a: str
    b: str


def schedule(s: Schedule, target: Target) -> tuple[Schedule, list[str]]:
    """Raises `ScheduleError`, with the reason, if the tensor cores cannot run the program."""
    own = walk.names(s.proc)
    for loop, size in contraction.group_sizes(s.proc).items():
        fresh = tree.Names(s.proc).fresh
        s = s.split(loop, size, into=(fresh(f"{loop}_group"), loop))
    best = _tiled(s, target, own, as_boxes=False)
    if best[0].notes:
        # Try plain boxes as caches. A box is clipped at its array's edge, not at the loops'
        # extents, and so may suit TMA where a gather does not.
        with contextlib.suppress(ScheduleError):
            best = min(best, _tiled(s, target, own, as_boxes=True), key=lambda x: len(x[0].notes))
    return best


def _tiled(
    s: Schedule, target: Target, own: set[str], as_boxes: bool
) -> tuple[Schedule, list[str]]:
    found = contraction.find(s.proc)
    family = "wgmma" if target.chip == "sm_90a" else "mma"
    if found.a.dtype.is_fp8 and target.capability < (8, 9):
        raise ScheduleError(f"those of {target.chip} have no FP8.")
    names = tree.Names(s.proc)
    hints = ("io", "jo", "ko", "ii", "ji", "ki")
    first, second = found.a.buffer.name, found.b.buffer.name
    caches = (f"{first}_shared", f"{second}{'_again' * (first == second)}_shared")
    named = _Names(*map(names.fresh, (*hints, *caches)))

    rows, columns = _axis(found.rows, found.a, found), _axis(found.columns, found.b, found)
    outer = [
        loop for loop in found.batch + found.rows + found.columns if loop not in rows + columns
    ]
    tile = _tile(family, found, extent(rows, _LARGE), extent(columns, _LARGE), extent(outer, 8))
    loops = _listed(loop.var.name for loop in (*rows, *columns, *found.depth))
    with _in_own_words(own, f"the loops {loops} cannot be cut into tiles and reordered"):
        s = _reordered(s, [loop.var.name for loop in (*outer, *rows, *columns, *found.depth)])
        s = _cut(s, rows, tile[0], (named.row, named.i))
        s = _cut(s, columns, tile[1], (named.column, named.j))
        s, depth = _cut_depth(s, found, named, 128 if family == "wgmma" else 64)
        s = s.reorder(named.column, named.i)

    sums, summed = found.sums.name, _listed(loop.var.name for loop in found.depth)
    with _in_own_words(own, f"a tile of `{sums}` cannot be summed over {summed} in registers"):
        if found.sums in s.proc.params:
            sums = names.fresh(f"{sums}_sums")
            s = s.cache_write(
                found.sums.name, "local", at=named.column, name=sums, by=(named.i, named.j)
            )
        around = [loop.var.name for loop in tree.loops_of(tree.find_loop(s.proc, named.k)[1])]
        s = s.reorder(*around[around.index(named.j) + 1 :], named.i, named.j, named.k)
    # Loads keep the order of memory, so a cache's last loop is the one that coalesces.
    sides = (found.a, named.a, rows), (found.b, named.b, columns)
    for (factor, cache, side), by in zip(
        sides, ((named.i, named.k), (named.k, named.j)), strict=True
    ):
        array = factor.buffer.name
        is_box = as_boxes and len(side) == 1 and not any(map(tree.loads, factor.indices))
        with _in_own_words(own, f"`{array}` cannot be loaded a tile at a time"):
            s = s.cache_read(array, "shared", named.step, name=cache, by=None if is_box else by)
    with _in_own_words(own, f"`{found.sums.name}` cannot be computed in whole tiles"):
        s = s.pad(named.column).set_space(sums, "fragment")
        if found.a.dtype.is_fp8:  # tensor cores drop low bits of FP8 sums, so those are kept short
            s = s.subtotal(sums, at=named.step)
    with _in_own_words(
        own, f"the loop over {summed} does more than multiply `{first}` by `{second}`"
    ):
        if family == "wgmma":
            s = onto_wgmma(s, named.k, tile[0] // tile[2])
        else:
            s = onto_mma(s, named.k, (named.a, named.b), tile[0] // tile[2], tile[1] // tile[3])
    spatial = _listed(loop.var.name for loop in (*rows, *columns))
    with _in_own_words(own, f"the iterations of {spatial} cannot run in separate blocks"):
        s = s.bind(named.row, "block.y").bind(named.column, "block.x")

    warps = tile[2] * tile[3] * (4 if family == "wgmma" else 1)
    changed = walk.written(s.proc.body)
    stores = [param.name for param in s.proc.params if param in changed][:2]
    stage_bytes = (tile[0] + tile[1]) * depth * found.a.dtype.size_bytes
    room = target.shared_bytes - 1024 - len(stores) * warps * _STAGING_BYTES
    stages = min(_MAX_STAGES[family], room // stage_bytes)
    with _in_own_words(own, f"`{first}` and `{second}` cannot be loaded ahead of their use"):
        roles = None
        if family == "wgmma":
            s, roles = _clustered(s, named, tile), ("producer", "consumer")
        s, staged = _pipelined(s, named, stages, roles, stores)
    return s, [
        f"`{name}` is stored an element at a time: only the last statement of a nest, a plain "
        "store that no `wl.when` on the sums guards, leaves in whole rows."
        for name in stores
        if name not in staged
    ]


def _pipelined(
    s: Schedule, named: _Names, stages: int, roles: tuple[str, str] | None, stores: Sequence[str]
) -> tuple[Schedule, Sequence[str]]:
    """Also returns the outputs that leave through shared memory: a nest can stage only its last."""
    caches = named.a, named.b
    for staged in dict.fromkeys((tuple(stores), *((name,) for name in reversed(stores)))):
        with contextlib.suppress(ScheduleError):
            return s.pipeline(named.step, caches, stages, roles, stores=staged), staged
    return s.pipeline(named.step, caches, stages, roles), ()


@contextlib.contextmanager
def _in_own_words(own: set[str], summary: str) -> Iterator[None]:
    """Rewords a step's refusal that names a loop or a cache which the author never wrote.

    What is kept of it is each clause that uses only the program's `own` names, and the source line.
    """
    try:
        yield
    except ScheduleError as error:
        headline, *details = str(error).splitlines()
        if set(_QUOTED.findall(headline)) <= own:
            raise
        cause = headline.partition(": ")[2].rstrip(".")
        is_clear = cause and set(_QUOTED.findall(cause)) <= own and "[" not in cause
        places = [found[1] for line in details if (found := _SOURCE_LINE.match(line))]
        where = f" ({places[0]})" if places else ""
        raise ScheduleError(f"{summary}{f': {cause}' if is_clear else ''}{where}.") from error


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _axis(loops: Loops, operand: ir.Load, found: Contraction) -> Loops:
    """The loops to fuse into one side of the tile. Any others count tiles, as a batch does."""
    near = contiguous_variables(operand)
    lead = max(
        loops,
        key=lambda loop: (
            loop.var in near,
            extent([loop], _LARGE) >= _SHORTEST_AXIS
            and loop.var in contiguous_variables(found.result),
            extent([loop], _LARGE),
        ),
    )
    slides = any(
        {loop.var for loop in loops} & used and {loop.var for loop in found.depth} & used
        for used in map(walk.variables, operand.indices)
    )
    is_image = slides and len(operand.indices) == 4
    if extent([lead], _LARGE) >= _SHORTEST_AXIS and not is_image:
        return (lead,)
    ordered = sorted(loops, key=lambda loop: _stride(loop.var, operand), reverse=True)
    symbolic = [n for n, loop in enumerate(ordered) if not isinstance(loop.extent, ir.Const)]
    return tuple(ordered[max(symbolic, default=0) :])  # only the outermost may be symbolic


def _stride(var: ir.Var, element: ir.Load) -> tuple[float, int]:
    """Orders loops by how far they step through an array."""
    dims = [dim for dim, index in enumerate(element.indices) if var in walk.variables(index)]
    if not dims:
        return math.inf, 0
    stride = element.buffer.element_strides[dims[0]]
    return (stride.value if isinstance(stride, ir.Const) else math.inf), -dims[0]


def _tile(family: str, found: Contraction, m: int, n: int, batch: int) -> tuple[int, ...]:
    def cost(tile: tuple[int, ...]) -> float:
        rows, columns = tile[:2]
        waves = -(-max(1, batch * -(-m // rows) * -(-n // columns)) // _SMS)
        return waves * (rows * columns + 32 * (rows + columns))  # its products, and its loads

    # Promoted FP8 sums take twice the registers.
    most = 128 * 128 if found.a.dtype.is_fp8 else 128 * 256
    return min((tile for tile in _TILES[family] if tile[0] * tile[1] <= most), key=cost)


def _reordered(s: Schedule, names: Sequence[str]) -> Schedule:
    depths = [len(tree.find_loop(s.proc, name)[1]) for name in names]
    return s if depths == sorted(depths) else s.reorder(*names)


def _cut(s: Schedule, loops: Loops, size: int, into: tuple[str, str]) -> Schedule:
    names = [loop.var.name for loop in loops]
    if len(names) == 1:
        return s.split(names[0], size, into=into)
    fused = tree.Names(s.proc).fresh("_".join(names))
    return s.fuse(*names, into=fused).split(fused, size, into=into)


def _cut_depth(
    s: Schedule, found: Contraction, named: _Names, most_bytes: int
) -> tuple[Schedule, int]:
    """Makes one loop over steps, and one over the depth of a step, which is also returned."""
    size = found.a.dtype.size_bytes

    def merit(loop: ir.For) -> tuple[bool, int, int]:
        contiguous = sum(loop.var in contiguous_variables(x) for x in (found.a, found.b))
        length = extent([loop], _LARGE)
        return length * size >= 16, contiguous, length

    *outer, lead = sorted(found.depth, key=merit)
    outer.sort(key=lambda loop: (isinstance(loop.extent, ir.Const), found.depth.index(loop)))
    inner: Loops = (lead,)
    if not merit(lead)[0]:  # none is worth a tile of its own, and none is symbolic
        inner, outer = (*outer, lead), []
    s = _reordered(s, [loop.var.name for loop in (*outer, *inner)])
    length = extent(inner, _LARGE) * size
    sizes = [n for n in (128, 64, 32) if n <= most_bytes]
    depth = min(sizes, key=lambda n: -(-length // n) * (n + 24)) // size
    if not outer or not all(isinstance(loop.extent, ir.Const) for loop in (*outer[1:], lead)):
        return _cut(s, inner, depth, (named.step, named.k)), depth
    blocks = tree.Names(s.proc).fresh(f"{lead.var.name}o")
    s = _cut(s, inner, depth, (blocks, named.k))
    return s.fuse(*(loop.var.name for loop in outer), blocks, into=named.step), depth


def _clustered(s: Schedule, named: _Names, tile: Sequence[int]) -> Schedule:
    """Pairs of blocks share the larger operand, if TMA loads it and few blocks would idle."""
    cache, across = (named.b, named.row) if tile[1] >= tile[0] else (named.a, named.column)
    count = extent([tree.find_loop(s.proc, across)[0]], _LARGE)
    if (count % 2 == 0 or count > 16) and min(tile[:2]) >= 128:
        taken = parts.take_apart(s.proc, named.step, (named.a, named.b))
        load = specialised.find_tma(taken, tree.find_buffer(s.proc, cache))
        if isinstance(load, ir.Call) and nests.is_call(load, "tma_load", "tma_load_im2col"):
            s = s.multicast(cache, across=across)
    return s.persistent(named.row, named.column, group=16 * 128 // tile[0])
