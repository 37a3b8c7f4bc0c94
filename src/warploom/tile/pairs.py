"""Stores an accumulator to shared memory as FP8, which stmatrix cannot do."""

import functools
from collections.abc import Callable
from typing import Any

from warploom import isa, lang
from warploom.ir.dtypes import DType, f32
from warploom.lang import Array
from warploom.tile.mainloop import fragment


def store_pairs(tile: Array, outputs: Array) -> None:
    """A warpgroup rounds 64 rows of float32 into a row-major tile, two neighbours at a time."""
    rows, columns = outputs.shape
    held = fragment(f32, rows, columns, "held")
    for i, j in isa.elements(held):
        held[i, j] = outputs[i, j]
    # A thread's registers, by group of 8 columns, upper or lower row, and column of a pair.
    pairs = lang.alloc(f32, columns // 8, 2, 2, over=held, name="pairs")
    top, left = isa.warp_index() % 4 * 16 + isa.lane_index() // 4, isa.lane_index() % 4 * 2
    for group, half in lang.loops("unroll", group=columns // 8, half=2):
        column = 8 * group + left
        _store_rounded(tile.dtype)(tile[top + 8 * half, column : column + 2], pairs[group, half])


@functools.cache
def _store_rounded(dtype: DType) -> Callable[[Array, Array], None]:
    def store_rounded(dst: Any, src: Any) -> None:
        for i in lang.loops(i=2):
            dst[i] = src[i]

    store_rounded.__annotations__ = {
        "dst": isa.operand(dtype, 2, space="shared", alignment_bytes=2),
        "src": isa.operand(f32, 2),
    }
    ptx = (
        "{ .reg .b64 both; .reg .f32 low, high; .reg .b16 pair; mov.b64 both, $src; "
        f"mov.b64 {{low, high}}, both; cvt.rn.satfinite.{dtype}x2.f32 pair, high, low; "
        "st.shared.b16 [$dst], pair; }"
    )
    return isa.instruction(ptx, chip="sm_89", ptx_version=(8, 1))(store_rounded)
