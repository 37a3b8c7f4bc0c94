"""Shares a tile's product among warpgroups or warps, as their tensor-core instructions.

Each takes the name of the tile's loop over K, which stands inside those over its rows and columns.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from warploom import isa
from warploom.ir import walk
from warploom.isa.fragments import DEPTH_BYTES
from warploom.schedule import tree

if TYPE_CHECKING:
    from warploom.schedule.schedule import Schedule


def onto_wgmma(s: Schedule, k: str, rows: int) -> Schedule:
    """Each warpgroup takes so many rows."""
    i, _ = _rows_and_columns(s, k)
    group = tree.Names(s.proc).fresh("group")
    return s.split(i, rows, into=(group, i)).tensorize(i, isa.wgmma).bind(group, "warpgroup")


def onto_mma(s: Schedule, k: str, caches: Sequence[str], rows: int, columns: int) -> Schedule:
    """Each warp takes so many rows and columns, and reads the shared `caches` by ldmatrix."""
    i, j = _rows_and_columns(s, k)
    names = tree.Names(s.proc)
    down, across, warp, part = map(names.fresh, ("warp_row", "warp_column", "warp", "part"))
    depth = DEPTH_BYTES // tree.find_buffer(s.proc, caches[0]).dtype.size_bytes
    s = s.split(k, depth, into=(part, k)).reorder(part, i, j, k)
    (sums,) = walk.written((tree.find_loop(s.proc, k)[0],))
    s = s if sums.space == "fragment" else s.set_space(sums.name, "fragment")
    s = s.split(i, rows, into=(down, i)).split(j, columns, into=(across, j))
    s = s.reorder(down, across, part, i, j, k).fuse(down, across, into=warp)
    for cache in caches:
        held = names.fresh(cache.replace("_shared", "_held"))
        s = s.cache_read(cache, "fragment", at=part, name=held)
        loops = tree.loops_of(walk.statements(s.proc.body))
        copy = next(x for x in loops if [b.name for b in walk.written((x,))] == [held])
        s = s.tensorize(copy.var.name, isa.ldmatrix)
    return s.tensorize(i, isa.mma).unroll(part).bind(warp, "warp")


def _rows_and_columns(s: Schedule, k: str) -> list[str]:
    return [loop.var.name for loop in tree.loops_of(tree.find_loop(s.proc, k)[1])[-2:]]
