"""Hopper's warpgroup matrix product, and the store of its accumulator to shared memory."""

import functools
from typing import Any

import numpy as np

from warploom import ir, lang
from warploom.errors import Error
from warploom.ir.dtypes import bf16, boolean, f16, f32, i32
from warploom.ir.instr import AssemblyOperand
from warploom.isa import encoding
from warploom.isa.declare import (
    Instruction,
    Selection,
    control,
    copy_meaning,
    meaning,
    require_views,
)

WGMMA = ir.Needs("sm_90a", (8, 0))
ROWS = 64
DEPTH_BYTES = 32  # of K, in one hardware instruction
_SWIZZLE_MODES = {0: 0, 128: 1, 64: 2, 32: 3}


def accumulator_layout(columns: int, rows: int = ROWS) -> ir.Layout:
    """How a warpgroup holds 64 rows of sums, and a warp its 16 of them."""
    return ir.Layout(
        [
            [(rows // 16, 32, "thread"), (2, 2, "register"), (8, 4, "thread")],
            [(columns // 8, 4, "register"), (4, 1, "thread"), (2, 1, "register")],
        ]
    )


def _operand_layout(dtype: ir.DType, depth: int) -> ir.Layout:
    """How a warpgroup holds 64 rows of A. With 16-bit elements it is the accumulator's layout."""
    packed = 4 // dtype.size_bytes
    return ir.Layout(
        [
            [(4, 32, "thread"), (2, packed, "register"), (8, 4, "thread")],
            [
                (depth // (4 * packed), 2 * packed, "register"),
                (4, 1, "thread"),
                (packed, 1, "register"),
            ],
        ]
    )


def _swizzled(view: ir.View) -> ir.Layout:
    return ir.Layout.swizzled(view.buffer.extents, view.dtype.size_bytes)


@Instruction
def wgmma(d: Any, a: Any, b: Any, accumulate: Any = True) -> Selection:
    """Starts `d += a @ b`, or `d = a @ b` where `accumulate` is false, in the next wgmma group.

    `d` is a float32 fragment of 64 rows, or a multiple, by 8 to 256 columns in steps of 8. `a` is
    shared or a fragment, `b` is shared, and their depth is a multiple of 32 bytes. Pass a tile
    that is stored the other way round as `tile.T`. FP8 tiles must be contiguous along K.
    """
    require_views("wgmma", d=d, a=a, b=b)
    if any(len(view.shape) != 2 for view in (d, a, b)):
        raise Error("wgmma takes three matrices.")
    (rows, columns), depth = d.extents, a.extents[1]
    if not ((a.dtype == b.dtype and a.dtype in (f16, bf16)) or (a.dtype.is_fp8 and b.dtype.is_fp8)):
        raise Error(f"wgmma multiplies f16, bf16 or FP8 tiles, not {a.dtype} by {b.dtype}.")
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

    def d_layout(view: ir.View) -> ir.Layout:
        return accumulator_layout(8).tiled(view.buffer.extents, "register")

    def a_layout(view: ir.View) -> ir.Layout:
        return _operand_layout(a_type, step).tiled(view.buffer.extents, "register")

    ports = (
        ir.Port("d", f32, ("fragment",), (rows, columns), writes=True, dictate=d_layout),
        ir.Port("a", a_type, ("fragment",), (rows, depth), dictate=a_layout)
        if held
        else ir.Port(
            "a", a_type, ("shared",), (rows, depth), dictate=_swizzled, alignment_bytes=16
        ),
        ir.Port("b", b_type, ("shared",), (depth, columns), dictate=_swizzled, alignment_bytes=16),
        *[ir.Port("accumulate", boolean, keyword=True)] * (not always),
    )

    def one(site: ir.Site, row: int, k: int) -> ir.Assembly:
        d = encoding.box(site.views["d"], (row, 0), (ROWS, columns))
        a = encoding.box(site.views["a"], (row, k), (ROWS, step))
        b = encoding.box(site.views["b"], (k, 0), (step, columns))
        operands: dict[str, AssemblyOperand] = {
            "d": encoding.registers(d, site.facts, accumulator_layout(columns), writes=True),
            "accumulate": ir.cast(1 if always or k else site.scalars["accumulate"], i32),
        }
        lines, flags = ["{ .reg .pred add; .reg .b64 a, b; setp.ne.b32 add, $accumulate, 0;"], ""
        if held:
            operands["a"] = encoding.registers(a, site.facts, _operand_layout(a_type, step))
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
        "isa.wgmma", ports, encode, meaning(_add_product if always else _product, ports),
        unit="warpgroup", completion="wgmma_group", proxy="async", needs=WGMMA,
    )  # fmt: skip


def _add_product(d: lang.Array, a: lang.Array, b: lang.Array) -> None:
    for i, j, k in lang.loops(i=d.shape[0], j=d.shape[1], k=a.shape[1]):
        d[i, j] += lang.cast(a[i, k], f32) * lang.cast(b[k, j], f32)


def _product(d: lang.Array, a: lang.Array, b: lang.Array, accumulate: lang.Value) -> None:
    with lang.when(~accumulate):
        for row, column in lang.loops(row=d.shape[0], column=d.shape[1]):
            d[row, column] = 0
    _add_product(d, a, b)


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
    starts_a_pattern = layout.swizzle_bytes == 0 or all(
        facts.congruence(tile.origin[dim])[part] % 8 == 0
        for dim in [tile.dims[transposed]]
        for part in (0, 1)
    )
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


@Instruction
def stmatrix(dst: Any, src: Any) -> Selection:
    """A warp rounds its own 16 rows of a float32 fragment to a shared f16 or bf16 tile.

    The columns are a multiple of 8. `dst` may be stored either way round.
    """
    require_views("stmatrix", dst=dst, src=src)
    if len(src.shape) != 2 or src.extents[0] != 16 or src.extents[1] % 8:
        raise Error(f"stmatrix stores 16 rows by a multiple of 8 columns, not {src.extents}.")
    if dst.dtype not in (f16, bf16):
        raise Error(f"stmatrix stores f16 or bf16, not {dst.dtype}.")
    return _stmatrix(dst.dtype, src.extents[1]), (dst, src)


@functools.cache
def _stmatrix(dtype: ir.DType, columns: int) -> ir.Instr:
    ports = (
        ir.Port("dst", dtype, ("shared",), (16, columns), False, True, _swizzled, 16),
        ir.Port("src", f32, ("fragment",), (16, columns)),
    )

    def one(site: ir.Site, start: int) -> ir.Assembly:
        width = min(16, columns - start)
        dst, src = (encoding.box(site.views[n], (0, start), (16, width)) for n in ("dst", "src"))
        transposed = matrix_rows_are_columns(dst, site.facts)
        lane = ir.op("lane_index")
        # Lane l names line l % 8 of the 8x8 matrix l // 8; the matrices go down, then across.
        row, column = lane // 8 % 2 * 8, lane // 16 % (width // 8) * 8
        within = (row, column + lane % 8) if transposed else (row + lane % 8, column)
        held = encoding.registers(src, site.facts, accumulator_layout(width, rows=16))
        operands: dict[str, AssemblyOperand] = {"dst": encoding.address(dst, within)}
        operands |= {f"v{n}": ir.Registers(held.buffer, (w,)) for n, w in enumerate(held.words)}
        pairs = [f"p{n}" for n in range(width // 4)]
        lines = [f"{{ .reg .b32 {', '.join(pairs)};"]
        lines += [
            f"cvt.rn.{dtype}x2.f32 {p}, $v{2 * n + 1}, $v{2 * n};" for n, p in enumerate(pairs)
        ]
        opcode = f"stmatrix.sync.aligned.m8n8.x{len(pairs)}{'.trans' * transposed}.shared.b16"
        return ir.Assembly(
            "\n".join([*lines, f"{opcode} [$dst], {{{', '.join(pairs)}}}; }}"]), operands
        )

    return ir.Instr(
        "isa.stmatrix", ports, lambda site: [one(site, n) for n in range(0, columns, 16)],
        copy_meaning(ports), unit="warp", needs=ir.Needs("sm_90", (7, 8)),
    )  # fmt: skip


def matrix_rows_are_columns(tile: ir.View, facts: ir.Facts) -> bool:
    """For stmatrix and ldmatrix, which move lines of 16 bytes: whether those run down the tile."""
    places = encoding.offsets(tile, facts) * tile.dtype.size_bytes
    transposed = bool(places[0, 1] != tile.dtype.size_bytes)
    lines = (places.T if transposed else places).reshape(-1, 16 // tile.dtype.size_bytes)
    if (lines[:, 0] % 16).any() or (np.diff(lines) != tile.dtype.size_bytes).any():
        raise Error(f"{ir.print_view(tile)} must be stored in aligned lines of 16 bytes.")
    encoding.require_aligned(tile, facts, 16)
    return transposed
