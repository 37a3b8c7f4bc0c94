"""Hopper's warpgroup matrix product."""

import functools
from typing import Any

import numpy as np

from warploom import ir, lang
from warploom.errors import Error
from warploom.ir.dtypes import boolean, f32, i32
from warploom.ir.instr import AssemblyOperand
from warploom.isa import encoding, fragments
from warploom.isa.declare import Instruction, Selection, control, require_views, semantics
from warploom.isa.fragments import DEPTH_BYTES, add_product

WGMMA = ir.Needs("sm_90a", (8, 0))
ROWS = 64
_SWIZZLE_MODES = {0: 0, 128: 1, 64: 2, 32: 3}


@Instruction
def wgmma(d: Any, a: Any, b: Any, accumulate: Any = True) -> Selection:
    """Starts `d += a @ b`, or `d = a @ b` where `accumulate` is false, in the next wgmma group.

    `d` is a float32 fragment of 64 rows, or a multiple, by 8 to 256 columns in steps of 8. `a` is
    shared or a fragment, `b` is shared, and their depth is a multiple of 32 bytes. Pass a tile
    that is stored the other way round as `tile.T`. FP8 tiles must be contiguous along K.
    """
    require_views("wgmma", d=d, a=a, b=b)
    rows, columns, depth = fragments.product_shape("wgmma", d, a, b)
    if rows % ROWS or columns % 8 or columns > 256 or depth * a.dtype.size_bytes % DEPTH_BYTES:
        raise Error(
            f"wgmma cannot compute {rows}x{columns}x{depth}: rows come in 64s, columns in 8s up to "
            f"256, and the depth of {a.dtype} in {DEPTH_BYTES // a.dtype.size_bytes}s."
        )
    always = accumulate is True
    instr = _wgmma(rows, columns, depth, a.dtype, b.dtype, a.buffer.space == "fragment", always)
    return instr, (d, a, b) if always else (d, a, b, accumulate)


@functools.cache
def _wgmma(
    rows: int,
    columns: int,
    depth: int,
    a_type: ir.DType,
    b_type: ir.DType,
    held: bool,
    always: bool,
) -> ir.Instr:
    step = DEPTH_BYTES // a_type.size_bytes
    sums, a_tile = fragments.accumulator_layout(columns), fragments.a_layout(a_type)
    in_shared: dict[str, Any] = {"dictate": fragments.swizzled, "alignment_bytes": 16}
    d_layout = fragments.repeated(fragments.accumulator_layout(8))
    ports = (
        ir.Port("d", f32, ("fragment",), (rows, columns), writes=True, dictate=d_layout),
        ir.Port("a", a_type, ("fragment",), (rows, depth), dictate=fragments.repeated(a_tile))
        if held
        else ir.Port("a", a_type, ("shared",), (rows, depth), **in_shared),
        ir.Port("b", b_type, ("shared",), (depth, columns), **in_shared),
        *[ir.Port("accumulate", boolean, keyword=True)] * (not always),
    )

    def one(site: ir.Site, row: int, k: int) -> ir.Assembly:
        d = encoding.box(site.views["d"], (row, 0), (ROWS, columns))
        a = encoding.box(site.views["a"], (row, k), (ROWS, step))
        b = encoding.box(site.views["b"], (k, 0), (step, columns))
        operands: dict[str, AssemblyOperand] = {
            "d": encoding.registers(d, site.facts, sums, writes=True),
            "accumulate": ir.cast(1 if always or k else site.scalars["accumulate"], i32),
        }
        lines, flags = ["{ .reg .pred add; .reg .b64 a, b; setp.ne.b32 add, $accumulate, 0;"], ""
        if held:
            operands["a"] = encoding.registers(a, site.facts, a_tile)
        for name, tile in [("a", a), ("b", b.transposed())][held:]:
            operands[name], high, transposed = _descriptor(tile, site.facts)
            lines.append(f"mov.b64 {name}, {{${name}, {high:#x}}};")
            flags += "" if a_type.is_fp8 else f", {int(transposed)}"
        shape = f"m64n{columns}k{step}.f32.{a_type}.{b_type}"
        lines.append(
            f"wgmma.mma_async.sync.aligned.{shape}\n$d, {'$' * held}a, b, add, 1, 1{flags}; }}"
        )
        return ir.Assembly("\n".join(lines), operands)

    def encode(site: ir.Site) -> list[ir.Assembly]:
        return [one(site, row, k) for k in range(0, depth, step) for row in range(0, rows, ROWS)]

    return ir.Instr(
        "isa.wgmma", ports, encode, semantics(add_product if always else _product, ports),
        unit="warpgroup", completion="wgmma_group", proxy="async", needs=WGMMA,
    )  # fmt: skip


def _product(d: lang.Array, a: lang.Array, b: lang.Array, accumulate: lang.Value) -> None:
    with lang.when(~accumulate):
        for row, column in lang.loops(row=d.shape[0], column=d.shape[1]):
            d[row, column] = 0
    add_product(d, a, b)


def _descriptor(tile: ir.View, facts: ir.Facts) -> tuple[ir.Expr, int, bool]:
    """The low and high words for a tile of (M or N) by K, and whether it is stored transposed.

    The hardware reads 8 lines at a time, each as wide as the swizzle. One stride leads to the
    next 8 lines, and another to the next strip of lines.
    """
    layout, size = encoding.layout_of(tile.buffer), tile.dtype.size_bytes
    places = encoding.offsets(tile, facts) * size
    transposed = bool(places[0, 1] != size)
    places = places.T if transposed else places
    width = layout.swizzle_bytes or 16
    line, byte = np.indices(places.shape)
    byte *= size
    next_lines = int(places[8, 0]) if len(places) > 8 else 0
    next_strip = int(places[0, width // size]) if places.shape[1] * size > width else 0
    expected = line // 8 * next_lines + line % 8 * width + byte // width * next_strip + byte % width
    first_line = tile.origin[tile.dims[transposed]]
    starts_a_pattern = layout.swizzle_bytes == 0 or facts.is_multiple(first_line, 8)
    if (places != expected).any() or (next_lines | next_strip) % 16 or not starts_a_pattern:
        raise Error(
            f"wgmma cannot read {ir.print_view(tile)}, whose buffer has {layout}. Leave the "
            "layout out, or use isa.Layout.swizzled, and start tiles on multiples of 8 rows."
        )
    if transposed and tile.dtype.is_fp8:
        raise Error(f"wgmma reads FP8 only along K, and {ir.print_view(tile)} is stored across it.")
    encoding.require_aligned(tile, facts, 16)
    leading, stride = next_strip, next_lines
    if transposed and not layout.swizzle_bytes:
        leading, stride = stride, leading
    start = (
        ir.Address(tile.buffer) % 2**18 // 16
        + encoding.offset_bytes(tile.buffer, tile.origin) // 16
    )
    low = start + (max(1, leading // 16) << 16)
    return low, stride // 16 | _SWIZZLE_MODES[layout.swizzle_bytes] << 30, transposed


@Instruction
def wgmma_fence() -> Selection:
    """Orders the warpgroup's earlier use of registers before the wgmmas that follow."""
    return _FENCE, ()


@Instruction
def wgmma_commit() -> Selection:
    """Closes the group of the wgmmas that were started since the last."""
    return _COMMIT, ()


_FENCE = control("wgmma_fence", "wgmma.fence.sync.aligned;", unit="warpgroup", needs=WGMMA)
_COMMIT = control("wgmma_commit", "wgmma.commit_group.sync.aligned;", unit="warpgroup", needs=WGMMA)


@Instruction
def wgmma_wait(pending: int = 0) -> Selection:
    """Waits until at most `pending` groups are unfinished. The others' operands are free again."""
    if not isinstance(pending, int) or not 0 <= pending <= 7:
        raise Error(f"wgmma_wait takes a fixed count of groups from 0 to 7, not {pending!r}.")
    return _wait(pending), ()


@functools.cache
def _wait(pending: int) -> ir.Instr:
    template = f"wgmma.wait_group.sync.aligned {pending};"
    options = {"pending": pending}
    return control("wgmma_wait", template, options=options, unit="warpgroup", needs=WGMMA)
