"""Steps that change where and how a temporary is stored, and so can change no value."""

import dataclasses

from warploom import ir
from warploom.errors import ScheduleError
from warploom.ir import walk
from warploom.schedule import tree


def checked_space(space: object) -> ir.Space:
    if space not in ("shared", "local", "fragment"):
        raise ScheduleError(f"a space is 'shared', 'local' or 'fragment', not {space!r}.")
    return space


def set_space(proc: ir.Proc, buffer: str, space: str) -> ir.Proc:
    old = tree.find_alloc(proc, buffer, "set_space")[0].buffer
    layout = old.layout if space == old.space else None
    return _with(proc, dataclasses.replace(old, space=checked_space(space), layout=layout))


def set_layout(
    proc: ir.Proc, buffer: str, layout: ir.Layout | str, row_padding: int = 0
) -> ir.Proc:
    alloc, _ = tree.find_alloc(proc, buffer, "set_layout")
    old = alloc.buffer
    row_padding = tree.whole_number(row_padding, "row_padding", 0)
    if row_padding and layout != "row_major":
        raise ScheduleError("row_padding goes with the layout 'row_major'.")
    if isinstance(layout, ir.Layout):
        chosen = layout
    elif layout == "row_major":
        chosen = ir.Layout.row_major(old.extents, row_padding=row_padding)
    elif layout == "swizzled":
        chosen = ir.Layout.swizzled(
            (1, 1, *old.extents)[-max(len(old.shape), 2) :], old.dtype.size_bytes
        )
    else:
        raise ScheduleError(
            f"a layout is 'row_major', 'swizzled' or an isa.Layout, not {layout!r}."
        )
    if old.space == "fragment" and chosen.span("thread") not in (32, 128):
        tree.refuse(
            f"lay out `{buffer}`: a fragment is spread over a warp or a warpgroup",
            alloc,
            "Leave its layout to the instructions that use it.",
        )
    if chosen.swizzle_bytes and (old.space != "shared" or len(old.shape) < 2):
        tree.refuse(
            f"swizzle `{buffer}`: only a shared tile of two or more dimensions can be",
            alloc,
            "Use 'row_major'.",
        )
    return _with(proc, dataclasses.replace(old, layout=chosen))


def transpose(proc: ir.Proc, buffer: str, *order: int) -> ir.Proc:
    alloc, _ = tree.find_alloc(proc, buffer, "transpose")
    old, count = alloc.buffer, len(alloc.buffer.shape)
    dims = [tree.whole_number(dim, "a dimension", 0) for dim in order] or list(range(count))[::-1]
    if sorted(dims) != list(range(count)):
        raise ScheduleError(f"{order} is no order of the {count} dimensions of `{buffer}`.")
    if old.layout:
        tree.refuse(f"transpose `{buffer}`: it has a layout", alloc, "Transpose it first.")
    new = dataclasses.replace(old, shape=tuple(old.shape[dim] for dim in dims))
    body = tree.reindexed(proc.body, buffer, new, lambda at: tuple(at[dim] for dim in dims), dims)
    return dataclasses.replace(proc, body=body)


def _with(proc: ir.Proc, buffer: ir.Buffer) -> ir.Proc:
    return dataclasses.replace(proc, body=walk.replace_buffers(proc.body, {buffer.name: buffer}))
