"""What stays in L2: cache policies as values, and instructions that fetch, release and drop."""

import functools
import math
from typing import Any

from warploom import ir, lang
from warploom.errors import Error
from warploom.ir.dtypes import u64
from warploom.isa.declare import Instruction, Selection, require_views, semantics, spelled

PRIORITIES = ("evict_first", "evict_last", "evict_normal")
LINE_BYTES = 128
_HINTS = ir.Needs("sm_80", (7, 4))


def cache_policy(priority: str, fraction: float = 1.0) -> lang.Value:
    """A policy that gives `fraction` of the lines it touches this priority of eviction."""
    policy = lang.alloc(u64)
    create_policy(policy, priority=priority, fraction=fraction)
    return policy[()]


@Instruction
def create_policy(policy: Any, priority: str, fraction: float = 1.0) -> Selection:
    """Sets a local u64 to a policy. `cache_policy` is the short way."""
    if priority not in PRIORITIES:
        raise Error(f"a priority is one of {', '.join(PRIORITIES)}, not {priority!r}.")
    if not isinstance(fraction, int | float) or not 0 < fraction <= 1:
        raise Error(f"a policy's fraction is a fixed number above 0 and up to 1, not {fraction!r}.")
    return _create(priority, float(fraction)), (policy,)


@functools.cache
def _create(priority: str, fraction: float) -> ir.Instr:
    def opaque(policy: lang.Array) -> None:
        policy[()] = 0  # a hint changes no result

    ports = (ir.Port("policy", u64, ("local",), reads=False, writes=True),)
    text = f"createpolicy.fractional.L2::{priority}.b64 $policy, {fraction:.8f};"
    return ir.Instr(
        "isa.create_policy", ports, spelled(text, ports), semantics(opaque, ports),
        options={"priority": priority, "fraction": fraction}, needs=_HINTS,
    )  # fmt: skip


@Instruction
def prefetch(src: Any, priority: str | None = None) -> Selection:
    """Starts to fetch into L2 the line of global memory in which `src` begins.

    `priority` may be "evict_last" or "evict_normal".
    """
    require_views("prefetch", src=src)
    if priority not in (None, "evict_last", "evict_normal"):
        raise Error(f"a prefetch's priority is 'evict_last' or 'evict_normal', not {priority!r}.")
    if math.prod(src.extents) * src.dtype.size_bytes > LINE_BYTES:
        raise Error(f"prefetch fetches one line: pass at most {LINE_BYTES} bytes.")
    return _prefetch(src.dtype, src.extents, priority), (src,)


@functools.cache
def _prefetch(dtype: ir.DType, shape: tuple[int, ...], priority: str | None) -> ir.Instr:
    ports = (ir.Port("src", dtype, ("global",), shape, reads=False),)
    text = f"prefetch.global.L2{f'::{priority}' if priority else ''} [$src];"
    return ir.Instr(
        "isa.prefetch", ports, spelled(text, ports), effect="prefetch",
        options={"priority": priority} if priority else {},
        needs=_HINTS if priority else ir.Needs(),
    )  # fmt: skip


@Instruction
def apply_priority(line: Any) -> Selection:
    """Releases 128 aligned bytes of global memory that "evict_last" kept in L2."""
    require_views("apply_priority", line=line)
    return _on_line("apply_priority", line.dtype, line.extents), (line,)


@Instruction
def discard(line: Any) -> Selection:
    """Drops 128 aligned bytes from L2 without writing them back. They are then uninitialised."""
    require_views("discard", line=line)
    return _on_line("discard", line.dtype, line.extents), (line,)


@functools.cache
def _on_line(name: str, dtype: ir.DType, shape: tuple[int, ...]) -> ir.Instr:
    if (size := math.prod(shape) * dtype.size_bytes) != LINE_BYTES:
        raise Error(f"{name} takes one line of {LINE_BYTES} bytes, and this slice is {size}.")
    drops = name == "discard"
    ports = (ir.Port("line", dtype, ("global",), shape, False, drops, alignment_bytes=size),)
    opcode = "discard.global.L2" if drops else "applypriority.global.L2::evict_normal"
    encode = spelled(f"{opcode} [$line], {size};", ports)
    return ir.Instr(f"isa.{name}", ports, encode, effect=opcode.partition(".")[0], needs=_HINTS)
