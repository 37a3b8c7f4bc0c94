"""A warp's matrix instructions: mma.sync, and the moves between its fragments and shared memory."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from warploom import ir
from warploom.errors import Error
from warploom.ir.dtypes import bf16, f16, f32
from warploom.ir.instr import AssemblyOperand
from warploom.isa import encoding, fragments
from warploom.isa.declare import (
    Instruction,
    Selection,
    copy_semantics,
    require_views,
    semantics,
    spelled,
)

_LINE_BYTES = 16  # ldmatrix and stmatrix move matrices of 8 such lines


@Instruction
def mma(d: Any, a: Any, b: Any) -> Selection:
    """A warp computes `d += a @ b` on three fragments, with mma.sync.

    `d` is float32, its rows a multiple of 16 and its columns of 8. The depth is a multiple of 32
    bytes of f16, bf16 or, from sm_89, FP8.
    """
    require_views("mma", d=d, a=a, b=b)
    rows, columns, depth = fragments.product_shape("mma", d, a, b)
    step = fragments.DEPTH_BYTES // a.dtype.size_bytes
    if rows % 16 or columns % 8 or depth % step:
        raise Error(
            f"mma cannot compute {rows}x{columns}x{depth}: rows come in 16s, columns in 8s, and "
            f"the depth of {a.dtype} in {step}s."
        )
    return _mma(rows, columns, depth, a.dtype, b.dtype), (d, a, b)


@functools.cache
def _mma(rows: int, columns: int, depth: int, a_type: ir.DType, b_type: ir.DType) -> ir.Instr:
    step = fragments.DEPTH_BYTES // a_type.size_bytes
    tiles = {
        "d": fragments.accumulator_layout(8, rows=16),
        "a": fragments.a_layout(a_type, rows=16),
        "b": fragments.b_layout(b_type),
    }
    ports = tuple(
        ir.Port(
            name, dtype, ("fragment",), shape, True, name == "d", fragments.repeated(tiles[name])
        )
        for name, dtype, shape in (
            ("d", f32, (rows, columns)),
            ("a", a_type, (rows, depth)),
            ("b", b_type, (depth, columns)),
        )
    )
    text = f"mma.sync.aligned.m16n8k{step}.row.col.f32.{a_type}.{b_type}.f32 $d, $a, $b, $d;"

    def encode(site: ir.Site) -> list[ir.Assembly]:
        @functools.cache
        def held(name: str, *start: int) -> ir.Registers:
            part = encoding.box(site.views[name], start, tiles[name].shape)
            return encoding.registers(part, site.facts, tiles[name], writes=name == "d")

        steps = itertools.product(range(0, depth, step), range(0, rows, 16), range(0, columns, 8))
        return [
            ir.Assembly(text, {"d": held("d", i, j), "a": held("a", i, k), "b": held("b", k, j)})
            for k, i, j in steps
        ]

    return ir.Instr(
        "isa.mma", ports, encode, semantics(fragments.add_product, ports), unit="warp",
        needs=ir.Needs("sm_89", (8, 4)) if a_type.is_fp8 else ir.Needs(),
    )  # fmt: skip


@Instruction
def ldmatrix(dst: Any, src: Any) -> Selection:
    """A warp loads a shared tile into a fragment that `mma` or `wgmma` will read.

    For `wgmma`, `dst` is the warp's own 16 rows. A tile of 16-bit elements may be stored either
    way round, and one of FP8 must be contiguous along the depth.
    """
    require_views("ldmatrix", dst=dst, src=src)
    if len(dst.shape) != 2 or dst.dtype.size_bytes > 2 or any(n % 8 for n in dst.extents):
        raise Error("ldmatrix loads a matrix of 8-bit or 16-bit elements, in multiples of 8x8.")
    return _ldmatrix(dst.dtype, dst.extents), (dst, src)


@functools.cache
def _ldmatrix(dtype: ir.DType, shape: tuple[int, ...]) -> ir.Instr:
    ports = (
        ir.Port("dst", dtype, ("fragment",), shape, False, True),
        ir.Port("src", dtype, ("shared",), shape, True, False, fragments.swizzled, _LINE_BYTES),
    )

    def encode(site: ir.Site) -> list[ir.Assembly]:
        dst, src = site.views["dst"], site.views["src"]
        first, result = encoding.first_register(dst, site.facts, "register"), []
        for suffix, address, pairs in _matrices(dst, src, site.facts, 4 // dtype.size_bytes):
            words = tuple(first + int(pair) * dtype.size_bytes // 4 for pair in pairs)
            held = ir.Registers(dst.buffer, words, False, True)
            listed = "$dst" if len(words) > 1 else "{$dst}"
            text = f"ldmatrix.sync.aligned.m8n8{suffix}.shared.b16 {listed}, [$src];"
            result.append(ir.Assembly(text, {"dst": held, "src": address}))
        return result

    return ir.Instr("isa.ldmatrix", ports, encode, copy_semantics(ports), unit="warp")


@Instruction
def stmatrix(dst: Any, src: Any) -> Selection:
    """A warp stores its own rows of a fragment to a shared f16 or bf16 tile, rounding float32.

    The rows are a multiple of 16 and the columns of 8. `dst` may be stored either way round.
    """
    require_views("stmatrix", dst=dst, src=src)
    if len(src.shape) != 2 or src.extents[0] % 16 or src.extents[1] % 8:
        raise Error(f"stmatrix stores rows in 16s and columns in 8s, not {src.extents}.")
    if dst.dtype not in (f16, bf16):
        raise Error(f"stmatrix stores f16 or bf16, not {dst.dtype}.")
    held = dst.dtype if src.dtype == dst.dtype else f32
    return _stmatrix(dst.dtype, held, src.extents), (dst, src)


@functools.cache
def _stmatrix(dtype: ir.DType, held: ir.DType, shape: tuple[int, ...]) -> ir.Instr:
    ports = (
        ir.Port("dst", dtype, ("shared",), shape, False, True, fragments.swizzled, _LINE_BYTES),
        ir.Port("src", held, ("fragment",), shape),
    )

    def encode(site: ir.Site) -> list[ir.Assembly]:
        dst, src = site.views["dst"], site.views["src"]
        first, result = encoding.first_register(src, site.facts, "register"), []
        for suffix, address, pairs in _matrices(src, dst, site.facts, packed=2):
            operands: dict[str, AssemblyOperand] = {"dst": address}
            names = ", ".join(f"p{n}" for n in range(len(pairs)))
            lines = [f"{{ .reg .b32 {names};"]
            for n, pair in enumerate(pairs):
                if held == dtype:
                    operands[f"pair{n}"] = ir.Registers(src.buffer, (first + pair // 2,))
                    lines.append(f"mov.b32 p{n}, $pair{n};")
                    continue
                operands[f"low{n}"] = ir.Registers(src.buffer, (first + pair,))
                operands[f"high{n}"] = ir.Registers(src.buffer, (first + (pair + 1),))
                lines.append(f"cvt.rn.{dtype}x2.f32 p{n}, $high{n}, $low{n};")
            lines.append(f"stmatrix.sync.aligned.m8n8{suffix}.shared.b16 [$dst], {{{names}}}; }}")
            result.append(ir.Assembly("\n".join(lines), operands))
        return result

    return ir.Instr(
        "isa.stmatrix", ports, encode, copy_semantics(ports), unit="warp",
        needs=ir.Needs("sm_90", (7, 8)),
    )  # fmt: skip


@Instruction
def movmatrix(dst: Any, src: Any) -> Selection:
    """A warp copies 8x8 elements of 16 bits, from the layout of mma's sums to that of its `b`."""
    require_views("movmatrix", dst=dst, src=src)
    if src.dtype.size_bytes != 2:
        raise Error(f"movmatrix moves 16-bit elements, not {src.dtype}.")
    return _movmatrix(src.dtype), (dst, src)


@functools.cache
def _movmatrix(dtype: ir.DType) -> ir.Instr:
    spread, paired = [(8, 4, "thread")], [(4, 1, "thread"), (2, 1, "register")]
    tiles = {"dst": ir.Layout([paired, spread]), "src": ir.Layout([spread, paired])}
    ports = (
        ir.Port("dst", dtype, ("fragment",), (8, 8), False, True),
        ir.Port("src", dtype, ("fragment",), (8, 8)),
    )
    encode = spelled("movmatrix.sync.aligned.m8n8.trans.b16 $dst, $src;", ports, tiles)
    return ir.Instr(
        "isa.movmatrix", ports, encode, copy_semantics(ports), unit="warp",
        needs=ir.Needs("sm_80", (7, 8)),
    )  # fmt: skip


def _matrices(
    held: ir.View, tile: ir.View, facts: ir.Facts, packed: int
) -> Iterator[tuple[str, ir.Expr, list[int]]]:
    """Cuts a move between a fragment and a shared tile into ldmatrix or stmatrix instructions.

    One matrix is 8 lines of 16 bytes, of which each lane has `packed` neighbouring elements, and
    lane `l` names line `l % 8` of matrix `l // 8`. Yields each instruction's `.x4.trans`, the
    lane's address, and for each matrix the place of its first element in the lane's registers.
    """
    starts, where = _holders(held, facts, packed)
    places = encoding.offsets(tile, facts)[where[..., 0], where[..., 1]]
    encoding.require_aligned(tile, facts, _LINE_BYTES)
    # In a line, 4 lanes follow one another; transposed, a lane's two elements are in two lines.
    lines, line_places = (x.reshape(len(starts), 8, 4 * packed, -1) for x in (where, places))
    transposed = packed == 2 and bool(line_places[0, 0, 1, 0] != line_places[0, 0, 0, 0] + 1)
    if transposed:
        lines, line_places = lines.swapaxes(1, 2), line_places.swapaxes(1, 2)
    if (line_places[:, :, 0] % (4 * packed)).any() or (np.diff(line_places, axis=2) != 1).any():
        along = " along the depth" * (packed == 4)
        raise Error(f"{ir.print_view(tile)} must be stored in aligned lines of 16 bytes{along}.")
    done = 0
    while done < len(starts):
        for count in (n for n in (4, 2, 1) if done + n <= len(starts)):
            named = lines[done : done + count, :, 0].reshape(-1, 2)
            if (within := _by_lane(named)) is not None:
                break
        else:
            raise Error(f"the lanes cannot name the lines of {ir.print_view(tile)} in order.")
        suffix = f".x{count}{'.trans' * transposed}"
        yield suffix, encoding.address(tile, within), starts[done : done + count]
        done += count


def _holders(held: ir.View, facts: ir.Facts, packed: int) -> tuple[list[int], np.ndarray]:
    """The first register position of each matrix, and indices by matrix, lane and element."""
    layout = encoding.layout_of(held.buffer)
    lanes, slots = (encoding.offsets(held, facts, axis) for axis in ("thread", "register"))
    starts = np.unique(slots // packed * packed)
    if (
        layout.opaque
        or layout.replicas
        or lanes.max() != 31
        or lanes.size != len(starts) * 32 * packed
        or encoding.start_multiple(held, facts, "thread") % 32
        or encoding.start_multiple(held, facts, "register") % packed
    ):
        raise Error(
            f"{ir.print_view(held)} must be one warp's part of a fragment of mma or wgmma; its "
            f"buffer has {layout}."
        )
    where = np.zeros((len(starts), 32, packed, 2), np.int64)
    matrix = np.searchsorted(starts, slots, side="right") - 1
    where[matrix, lanes, slots % packed] = np.moveaxis(np.indices(held.extents), 0, -1)
    return starts.tolist(), where


def _by_lane(table: np.ndarray) -> list[ir.Expr] | None:
    """Row `lane % len(table)` as expressions, if it is linear in the lane's line and matrix."""
    digits = [(weight, n) for weight, n in ((1, 8), (8, 2), (16, 2)) if weight < len(table)]

    def row(lane: Any, column: int) -> Any:
        first = int(table[0, column])
        return first + sum(lane // w % n * (int(table[w, column]) - first) for w, n in digits)

    if any((row(np.arange(len(table)), n) != table[:, n]).any() for n in (0, 1)):
        return None
    return [row(ir.op("lane_index"), column) for column in (0, 1)]
