"""One thread's wide loads and stores."""

import functools
import math
from typing import Any

from warploom import ir
from warploom.errors import Error
from warploom.ir.dtypes import u64
from warploom.isa.barriers import barrier_port, in_cluster
from warploom.isa.declare import Instruction, Selection, copy_meaning, require_views, spelled

_VECTORS = {4: ".b32", 8: ".v2.b32", 16: ".v4.b32"}


@Instruction
def copy(dst: Any, src: Any, policy: Any = None) -> Selection:
    """Moves 4, 8 or 16 contiguous, aligned bytes between a local buffer and memory.

    The memory is global, shared, or another block's shared. `policy` is for global memory.
    """
    require_views("copy", dst=dst, src=src)
    loads = dst.buffer.space == "local"
    memory = src if loads else dst
    if memory.buffer.space not in ("global", "shared"):
        raise Error("copy moves data between a local buffer and global or shared memory.")
    if policy is not None and memory.buffer.space != "global":
        raise Error("a cache policy applies only to global memory.")
    instr = _copy(
        dst.dtype,
        dst.extents,
        memory.buffer.space,
        loads,
        memory.rank is not None,
        policy is not None,
    )
    return instr, (dst, src) if policy is None else (dst, src, policy)


@functools.cache
def _copy(
    dtype: ir.DType,
    shape: tuple[int, ...],
    space: ir.Space,
    loads: bool,
    remote: bool,
    hinted: bool,
) -> ir.Instr:
    size, far, near = _vector_bytes(dtype, shape), *(("src", "dst") if loads else ("dst", "src"))
    memory = ir.Port(
        far, dtype, (space,), shape, loads, not loads, alignment_bytes=size, remote=remote
    )
    local = ir.Port(near, dtype, ("local",), shape, not loads, loads)
    ports = (local, memory) if loads else (memory, local)
    place = f"[{far}]" if remote else f"[${far}]"
    opcode = f"{space}{'::cluster' * remote}{'.L2::cache_hint' * hinted}{_VECTORS[size]}"
    text = f"ld.{opcode} $dst, {place}" if loads else f"st.{opcode} {place}, $src"
    text += ", $policy;" if hinted else ";"
    every = (*ports, *[ir.Port("policy", u64, keyword=True)] * hinted)
    return ir.Instr(
        "isa.copy",
        every,
        spelled(f"{{ {in_cluster(far)}\n{text} }}" if remote else text, every),
        copy_meaning(ports),
        needs=ir.Needs("sm_90", (7, 8)) if remote else ir.Needs("sm_80", (7, 4 * hinted)),
    )


@Instruction
def store_async(dst: Any, src: Any, barrier: Any) -> Selection:
    """Starts to store 4, 8 or 16 local bytes in a block of the cluster, `dst.at(rank)`.

    The bytes complete on that block's `barrier.at(rank)`. `src` is free again at once.
    """
    require_views("store_async", dst=dst, src=src, barrier=barrier)
    if dst.rank is None or dst.rank != barrier.rank:
        raise Error("store_async takes `dst.at(rank)` and `barrier.at(rank)`, of the same block.")
    return _store_async(dst.dtype, dst.extents), (dst, src, barrier)


@functools.cache
def _store_async(dtype: ir.DType, shape: tuple[int, ...]) -> ir.Instr:
    size = _vector_bytes(dtype, shape)
    ports = (
        ir.Port("dst", dtype, ("shared",), shape, False, True, alignment_bytes=size, remote=True),
        ir.Port("src", dtype, ("local",), shape),
        barrier_port(remote=True),
    )
    opcode = f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes{_VECTORS[size]}"
    text = f"{{ {in_cluster('dst')}\n{in_cluster('barrier')}\n{opcode} [dst], $src, [barrier]; }}"
    return ir.Instr(
        "isa.store_async", ports, spelled(text, ports), copy_meaning(ports),
        completion="mbarrier", needs=ir.Needs("sm_90", (8, 1)),
    )  # fmt: skip


def _vector_bytes(dtype: ir.DType, shape: tuple[int, ...]) -> int:
    size = math.prod(shape) * dtype.size_bytes
    if size not in _VECTORS or dtype.size_bytes > 4:
        raise Error(
            f"one access moves 4, 8 or 16 bytes of elements of at most 32 bits, and this slice is "
            f"{size} bytes of {dtype}."
        )
    return size
