"""The loads and stores of a tile's copy: one element, or a vector, between registers and memory.

The condition around each becomes its predicate. As branches, those conditions would have the
compiler work out each address anew.
"""

import functools

from warploom import ir, lang
from warploom.isa import encoding
from warploom.isa.declare import every_index, semantics
from warploom.lang.constructs import call

_SUFFIXES = {1: ".u8", 2: ".u16", 4: ".b32", 8: ".v2.b32", 16: ".v4.b32"}


def move(held: ir.View, memory: ir.View, loads: bool) -> None:
    """Two contiguous views of one length. A boolean in memory is a byte in registers."""
    (length,) = held.extents
    instr = _move(held.dtype, memory.dtype, length, memory.buffer.space, loads)
    call(instr, (held, memory) if loads else (memory, held))


@functools.cache
def _move(held: ir.DType, stored: ir.DType, length: int, space: ir.Space, loads: bool) -> ir.Instr:
    size = length * held.size_bytes
    near, far = ("dst", "src") if loads else ("src", "dst")
    registers = ir.Port(near, held, ("local",), (length,), not loads, loads)
    memory = ir.Port(
        far, stored, (space,), (length,), loads, not loads, alignment_bytes=size, tested=True
    )
    ports = (registers, memory) if loads else (memory, registers)

    def copy(dst: lang.Array, src: lang.Array) -> None:
        for index in every_index(dst):
            dst[index] = src[index]

    def encode(site: ir.Site) -> list[ir.Assembly]:
        view = site.views[near]
        first = encoding.first_register(view, site.facts, "memory")
        words = tuple(first + n for n in range(1 if held.size_bytes == 8 else max(1, size // 4)))
        operands = {
            "held": ir.Registers(view.buffer, words, reads=True, writes=loads),
            "place": encoding.address(site.views[far]),
            "shift": view.origin[0] * held.size_bytes % 4 * 8,
        }
        opcode = space + (".b64" if held.size_bytes == 8 else _SUFFIXES[size])
        return [ir.Assembly("\n".join(_lines(opcode, size, loads)), operands)]

    name = "isa.load" if loads else "isa.store"
    return ir.Instr(name, ports, encode, semantics(copy, ports), predicated=True)


def _lines(opcode: str, size: int, loads: bool) -> list[str]:
    """Less than a register passes through `part`. Only the access itself is predicated."""
    if size >= 4:
        return [f"ld.{opcode} $held, [$place];" if loads else f"st.{opcode} [$place], $held;"]
    if loads:
        insert = f"bfi.b32 $held, part, $held, $shift, {8 * size};"
        return [".reg .b32 part; mov.b32 part, 0;", f"ld.{opcode} part, [$place];", insert]
    return [".reg .b32 part;", "shr.u32 part, $held, $shift;", f"st.{opcode} [$place], part;"]
