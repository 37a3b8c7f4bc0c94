"""Pseudo-instructions: calls whose code depends on layouts, so that lowering writes it.

Each takes whole fragments, never slices of them.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from warploom.ir.dtypes import DType
from warploom.ir.exprs import Space
from warploom.ir.instr import Assembly, Instr, Port, Site
from warploom.ir.stmts import Call, Source, Stmt, View

COPY, REDUCE = "tile_copy", "tile_reduce"

_Operand = tuple[DType, Space, tuple[int, ...]]


def copy(dst: View, src: View, source: Source | None) -> Call:
    """Between a fragment and a box of global or shared memory, converting the type."""
    return Call(_copy(_operand(dst), _operand(src)), (dst, src), source=source)


def reduce(
    name: str, src: View, out: View, axes: tuple[int, ...], cluster: bool, source: Source | None
) -> Call:
    """`name` is "sum", "max" or "min". With every axis reduced, `out` has the shape (1,)."""
    instr = _reduce(name, _operand(src), _operand(out), axes, cluster)
    return Call(instr, (src, out), source=source)


def effect(stmt: Stmt) -> str | None:
    """`COPY` or `REDUCE` for the call of a pseudo-instruction, and else None."""
    found = getattr(stmt.callee, "effect", None) if isinstance(stmt, Call) else None
    return found if found in (COPY, REDUCE) else None


def options(call: Stmt) -> Mapping[str, Any]:
    """A reduction's `axis` and `cluster`."""
    assert isinstance(call, Call) and isinstance(call.callee, Instr)
    return call.callee.options


def _operand(view: View) -> _Operand:
    return view.dtype, view.buffer.space, view.extents


def _port(name: str, operand: _Operand, writes: bool, keyword: bool = False) -> Port:
    dtype, space, shape = operand
    clips = space == "global"
    return Port(name, dtype, (space,), shape, not writes, writes, clips=clips, keyword=keyword)


@functools.cache
def _copy(dst: _Operand, src: _Operand) -> Instr:
    ports = _port("dst", dst, writes=True), _port("src", src, writes=False)
    return Instr("wl.copy", ports, _never_encoded, effect=COPY)


@functools.cache
def _reduce(name: str, src: _Operand, out: _Operand, axes: tuple[int, ...], cluster: bool) -> Instr:
    ports = _port("src", src, writes=False), _port("out", out, writes=True, keyword=True)
    options = {"axis": axes, "cluster": cluster}
    return Instr(f"wl.{name}", ports, _never_encoded, effect=REDUCE, options=options)


def _never_encoded(site: Site) -> Sequence[Assembly]:
    raise AssertionError("lowering expands pseudo-instructions before it encodes")
