"""A warp's 16x16x16 product on opaque fragments: load, fill, multiply and store."""

import functools
from typing import Any

import numpy as np

from warploom import ir, lang
from warploom.errors import Error
from warploom.ir.dtypes import bf16, f16, f32, i32, i64
from warploom.ir.instr import AssemblyOperand
from warploom.isa import encoding, fragments
from warploom.isa.declare import Instruction, Selection, copy_semantics, require_views, semantics

TILE = (16, 16)
_ALIGNMENT_BYTES = 32
_MEMORY: tuple[ir.Space, ...] = ("shared", "global")


def _layout(name: str, dtype: ir.DType) -> ir.Layout:
    """Only its name and its count of registers are the hardware's; the order is a stand-in."""
    # PTX gives an f16 operand 16 elements a thread, twice what it needs.
    down, across = (8, 6) if dtype == f16 else (4, 2)
    rows = [(2, down, "register"), (8, 4, "thread")]
    columns = [(2, across, "register"), (4, 1, "thread"), (2, 1, "register")]
    return ir.Layout([rows, columns], opaque=f"wmma.{name}")


_SUMS = _layout("d", f32)


@Instruction
def wmma_load_a(dst: Any, src: Any) -> Selection:
    """A warp loads 16 rows by 16 of depth, of f16 or bf16, from shared or global memory.

    `src` starts on a multiple of 32 bytes, and its rows or columns lie a multiple of 16 apart.
    """
    return _select_load("a", dst, src)


@Instruction
def wmma_load_b(dst: Any, src: Any) -> Selection:
    """Like `wmma_load_a`, for 16 of depth by 16 columns."""
    return _select_load("b", dst, src)


def _select_load(side: str, dst: Any, src: Any) -> Selection:
    require_views(f"wmma_load_{side}", dst=dst, src=src)
    if dst.dtype not in (f16, bf16) or len(src.dims) != 2:
        raise Error(f"wmma_load_{side} loads a 16x16 tile of f16 or bf16.")
    return _load(side, dst.dtype, _order(src)), (dst, src)


@functools.cache
def _load(side: str, dtype: ir.DType, order: str) -> ir.Instr:
    tile = _layout(f"{side}.{order}", dtype)
    ports = (
        ir.Port("dst", dtype, ("fragment",), TILE, False, True, fragments.repeated(tile)),
        ir.Port("src", dtype, _MEMORY, TILE, alignment_bytes=_ALIGNMENT_BYTES),
    )

    def encode(site: ir.Site) -> list[ir.Assembly]:
        src = site.views["src"]
        operands = _in_memory(src, order, site.facts)
        operands["held"] = _registers(site.views["dst"], tile, site.facts, False, True)
        opcode = f"wmma.load.{side}.sync.aligned.{order}.m16n16k16.{src.buffer.space}.{dtype}"
        return [ir.Assembly(f"{opcode} $held, [$address], $stride;", operands)]

    return ir.Instr(f"isa.wmma_load_{side}", ports, encode, copy_semantics(ports), unit="warp")


@Instruction
def wmma_fill(dst: Any, value: Any = 0.0) -> Selection:
    """Sets each element of a warp's 16x16 float32 fragment of sums."""
    return _fill(), (dst, value)


@functools.cache
def _fill() -> ir.Instr:
    ports = (
        ir.Port("dst", f32, ("fragment",), TILE, False, True, fragments.repeated(_SUMS)),
        ir.Port("value", f32),
    )

    def fill(dst: lang.Array, value: lang.Value) -> None:
        for i, j in lang.loops(i=16, j=16):
            dst[i, j] = value

    def encode(site: ir.Site) -> list[ir.Assembly]:
        held = _registers(site.views["dst"], _SUMS, site.facts, False, True)
        each = [ir.Registers(held.buffer, (word,), False, True) for word in held.words]
        return [ir.Assembly("mov.f32 $dst, $value;", {"dst": one, **site.scalars}) for one in each]

    return ir.Instr("isa.wmma_fill", ports, encode, semantics(fill, ports), unit="warp")


@Instruction
def wmma_mma(d: Any, a: Any, b: Any) -> Selection:
    """`d += a @ b`, on fragments from `wmma_fill`, `wmma_load_a` and `wmma_load_b`."""
    require_views("wmma_mma", d=d, a=a, b=b)
    if a.dtype not in (f16, bf16):
        raise Error(f"wmma_mma multiplies f16 or bf16, not {a.dtype}.")
    return _mma(a.dtype), (d, a, b)


@functools.cache
def _mma(dtype: ir.DType) -> ir.Instr:
    ports = (
        ir.Port("d", f32, ("fragment",), TILE, writes=True, dictate=fragments.repeated(_SUMS)),
        ir.Port("a", dtype, ("fragment",), TILE),
        ir.Port("b", dtype, ("fragment",), TILE),
    )

    def encode(site: ir.Site) -> list[ir.Assembly]:
        operands = {"d": _registers(site.views["d"], _SUMS, site.facts, True, True)}
        orders = []
        for side in "ab":
            view = site.views[side]
            name = encoding.layout_of(view.buffer).opaque or ""
            if not name.startswith(f"wmma.{side}."):
                raise Error(f"wmma_mma: `{view.buffer.name}` must come from wmma_load_{side}.")
            orders.append(name.rpartition(".")[2])
            operands[side] = _registers(view, _layout(f"{side}.{orders[-1]}", dtype), site.facts)
        types = "f32.f32" if dtype == f16 else "f32.bf16.bf16.f32"
        opcode = f"wmma.mma.sync.aligned.{'.'.join(orders)}.m16n16k16.{types}"
        return [ir.Assembly(f"{opcode}\n$d, $a, $b, $d;", operands)]

    loops = semantics(fragments.add_product, ports)
    return ir.Instr("isa.wmma_mma", ports, encode, loops, unit="warp")


@Instruction
def wmma_store(dst: Any, src: Any) -> Selection:
    """A warp stores its 16x16 float32 sums to shared or global memory, aligned as loads are."""
    return _store(), (dst, src)


@functools.cache
def _store() -> ir.Instr:
    ports = (
        ir.Port("dst", f32, _MEMORY, TILE, False, True, alignment_bytes=_ALIGNMENT_BYTES),
        ir.Port("src", f32, ("fragment",), TILE, dictate=fragments.repeated(_SUMS)),
    )

    def encode(site: ir.Site) -> list[ir.Assembly]:
        dst = site.views["dst"]
        order = _order(dst)
        operands = _in_memory(dst, order, site.facts)
        operands["held"] = _registers(site.views["src"], _SUMS, site.facts)
        opcode = f"wmma.store.d.sync.aligned.{order}.m16n16k16.{dst.buffer.space}.f32"
        return [ir.Assembly(f"{opcode} [$address], $held, $stride;", operands)]

    return ir.Instr("isa.wmma_store", ports, encode, copy_semantics(ports), unit="warp")


def _order(tile: ir.View) -> str:
    """PTX's word for how a tile is stored. A buffer with no layout yet will be row-major."""
    buffer, (down, across) = tile.buffer, tile.dims
    if buffer.space == "global":
        by_rows = buffer.element_strides[across] == ir.Const(1, i64)
    elif buffer.layout is not None:
        by_rows = buffer.layout.along(across, 1, "memory") == 1
    else:
        by_rows = across > down
    return "row" if by_rows else "col"


def _in_memory(view: ir.View, order: str, facts: ir.Facts) -> dict[str, AssemblyOperand]:
    """The tile's address, and the stride in elements between its contiguous lines."""
    tile, stride = view if order == "row" else view.transposed(), ir.as_expr(0)
    if tile.buffer.space == "global":
        stride, step = (tile.buffer.element_strides[dim] for dim in tile.dims)
        regular = step == ir.Const(1, i64)
    else:
        places = encoding.offsets(tile, facts)
        line, within = np.indices(TILE)
        regular = (places == line * places[1, 0] + within).all()
        regular &= not encoding.layout_of(tile.buffer).swizzle_bytes
        stride = ir.as_expr(int(places[1, 0]))
    encoding.require_aligned(view, facts, _ALIGNMENT_BYTES)
    if not regular or (isinstance(stride, ir.Const) and stride.value * tile.dtype.size_bytes % 16):
        raise Error(
            f"wmma cannot reach {ir.print_view(view)}: its rows or its columns must be contiguous, "
            "a multiple of 16 bytes apart, and not swizzled."
        )
    return {"address": encoding.address(view), "stride": ir.cast(stride, i32)}


def _registers(
    view: ir.View, tile: ir.Layout, facts: ir.Facts, reads: bool = True, writes: bool = False
) -> ir.Registers:
    layout = encoding.layout_of(view.buffer)
    axes: tuple[Any, ...] = ("thread", "register")
    if layout.opaque != tile.opaque or any(
        (encoding.offsets(view, facts, axis) != tile.positions(axis)).any() for axis in axes
    ):
        raise Error(
            f"{ir.print_view(view)} must be one whole fragment of kind {tile.opaque}; its buffer "
            f"has {layout}."
        )
    packed = 4 // view.dtype.size_bytes
    first = encoding.first_register(view, facts, "register")
    words = tuple(first + word for word in range(tile.span("register") // packed))
    return ir.Registers(view.buffer, words, reads, writes)
