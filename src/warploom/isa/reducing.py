"""A warp's reduction of partial results in shared memory, which a schedule can tensorize with."""

import functools
from typing import Any

from warploom import ir, lang
from warploom.errors import Error
from warploom.ir.dtypes import f32, i32, u32
from warploom.isa.declare import Instruction, Selection, require_views, semantics, spelled

_COMBINE = {"add": lambda a, b: a + b, "max": lang.maximum, "min": lang.minimum}
_TYPES = {f32: "f32", i32: "s32", u32: "u32"}
MAX_PARTS = 1024


@Instruction
def warp_reduce(dst: Any, src: Any, operation: str = "add") -> Selection:
    """A warp combines a shared vector into one element of shared or global memory, by shuffles.

    `operation` is "add", "max" or "min", and what `dst` held takes part. The order is fixed.
    """
    require_views("warp_reduce", dst=dst, src=src)
    if operation not in _COMBINE:
        raise Error(f"warp_reduce does one of {', '.join(_COMBINE)}, not {operation!r}.")
    if src.dtype not in _TYPES or dst.buffer.space not in ("shared", "global"):
        raise Error("warp_reduce combines f32, i32 or u32 into shared or global memory.")
    if len(src.dims) != 1 or src.extents[0] % 32 or src.extents[0] > MAX_PARTS:
        raise Error(f"warp_reduce takes a vector of 32 to {MAX_PARTS} elements, in 32s.")
    return _warp_reduce(operation, src.dtype, src.extents[0], dst.buffer.space), (dst, src)


@functools.cache
def _warp_reduce(operation: str, dtype: ir.DType, count: int, space: ir.Space) -> ir.Instr:
    ports = (
        ir.Port("dst", dtype, (space,), writes=True),
        ir.Port("src", dtype, ("shared",), (count,)),
    )

    def combine(dst: lang.Array, src: lang.Array) -> None:
        for i in lang.loops(i=count):
            dst[()] = _COMBINE[operation](dst[()], src[i])

    keeps_nan = ".NaN" * (dtype.is_float and operation != "add")
    step = f"{operation}{keeps_nan}.{_TYPES[dtype]} total, total, other;"
    lines = [
        "{ .reg .pred leads; .reg .b32 lane, place, total, other;",
        "mov.u32 lane, %laneid; mad.lo.u32 place, lane, 4, $src; ld.shared.b32 total, [place];",
        *(f"ld.shared.b32 other, [place + {4 * at}]; {step}" for at in range(32, count, 32)),
        *(f"shfl.sync.bfly.b32 other, total, {1 << bit}, 31, -1; {step}" for bit in range(5)),
        f"setp.eq.u32 leads, lane, 0; @leads ld.{space}.b32 other, [$dst]; {step}",
        f"@leads st.{space}.b32 [$dst], total; }}",
    ]
    return ir.Instr(
        "isa.warp_reduce", ports, spelled("\n".join(lines), ports), semantics(combine, ports),
        options={"operation": operation}, unit="warp",
    )  # fmt: skip
