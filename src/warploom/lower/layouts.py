"""Gives every allocated buffer a layout.

Instructions dictate layouts, and two that disagree are an error. A fragment that no instruction
touches takes its layout from those that it is computed with. All else is row-major.
"""

import contextlib
import dataclasses

from warploom import ir
from warploom.errors import Error
from warploom.ir import pseudo, walk
from warploom.isa.fragments import has_quads, swizzled
from warploom.lower.tiles.inference import infer_layouts


def assign_layouts(proc: ir.Proc) -> ir.Proc:
    stmts = list(walk.statements(proc.body))
    allocs = [stmt for stmt in stmts if isinstance(stmt, ir.Alloc)]
    layouts = {a.buffer.name: a.buffer.layout for a in allocs if a.buffer.layout} | _dictated(stmts)
    layouts = infer_layouts(proc, layouts)
    layouts = _swizzled_for_copies(stmts, layouts) | layouts

    buffers: dict[str, ir.Buffer] = {}
    for alloc in allocs:
        buffer = alloc.buffer
        try:
            layout = layouts.get(buffer.name) or _default(buffer)
            shape = tuple(map(ir.Const, layout.shape))  # which inference may have padded
            buffers[buffer.name] = dataclasses.replace(buffer, shape=shape, layout=layout)
            if buffer.over and buffer.space == "local":
                _check_overlay(buffers[buffer.name], buffers[buffer.over])
        except Error as error:
            raise Error(ir.located(str(error), alloc.source)) from None
    return dataclasses.replace(proc, body=walk.replace_buffers(proc.body, buffers))


def size_bytes(buffer: ir.Buffer) -> int:
    """What a block needs for a shared buffer, and a thread for a local one or a fragment."""
    assert buffer.layout is not None
    elements = buffer.layout.span("register" if buffer.space == "fragment" else "memory")
    return elements * buffer.dtype.size_bytes


def _dictated(stmts: list[ir.Stmt]) -> dict[str, ir.Layout]:
    first: dict[str, tuple[ir.Layout, ir.Call]] = {}
    for call in stmts:
        if not isinstance(call, ir.Call) or not isinstance(call.callee, ir.Instr):
            continue
        for port, view in zip(call.callee.ports, call.args, strict=True):
            if not (port.dictate and isinstance(view, ir.View)) or view.buffer.layout:
                continue
            if view.buffer.space == "global":
                continue
            try:
                layout = port.dictate(view)
            except Error as error:
                raise Error(ir.located(f"{call.callee.name}: {error}", call.source)) from None
            wanted, earlier = first.setdefault(view.buffer.name, (layout, call))
            if layout != wanted:
                uses = [(earlier, wanted), (call, layout)]
                raise Error(
                    f"two instructions need different layouts of `{view.buffer.name}`. "
                    "Give each a buffer of its own.\n\n"
                    + "\n\n".join(ir.located(f"{c.callee.name}: {w}", c.source) for c, w in uses)
                )
    return {name: layout for name, (layout, _) in first.items()}


def _swizzled_for_copies(stmts: list[ir.Stmt], known: dict[str, ir.Layout]) -> dict[str, ir.Layout]:
    """A copy to or from the tensor cores' fragments touches 8 rows of a shared tile at once."""
    found = {}
    for copy in (stmt for stmt in stmts if pseudo.effect(stmt) == pseudo.COPY):
        views = {view.buffer.space: view for view in walk.views(copy)}
        if "shared" in views and has_quads(known[views["fragment"].buffer.name]):
            with contextlib.suppress(Error):  # its rows are not whole 16 bytes
                found[views["shared"].buffer.name] = swizzled(views["shared"])
    return found


def _default(buffer: ir.Buffer) -> ir.Layout:
    if buffer.space == "fragment":
        raise Error(
            f"no instruction says how threads hold the fragment `{buffer.name}`. "
            "Give wl.alloc a layout."
        )
    return ir.Layout.row_major(buffer.extents)


def _check_overlay(buffer: ir.Buffer, under: ir.Buffer) -> None:
    if size_bytes(buffer) > size_bytes(under) + -size_bytes(under) % 4:
        raise Error(
            f"`{buffer.name}` is {size_bytes(buffer)} bytes, and a thread holds only "
            f"{size_bytes(under)} of `{under.name}`."
        )
    kinds = (buffer.dtype, under.dtype)
    if kinds[0] != kinds[1] and any(t.size_bytes > 4 or t.kind == "bool" for t in kinds):
        raise Error(f"registers of {under.dtype} cannot be reused as {buffer.dtype}.")
