"""What the instructions that compute addresses and loop counts do, for one thread.

Everything else, such as float arithmetic and what is loaded from memory, has no meaning here, and
its results are unknown. Registers hold unsigned 32-bit numbers, and predicates 0 or 1.
"""

import functools
import math
import operator
import re
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

from warploom.diagnosis.sass import SassInstruction

WORD = 1 << 32
MASK = WORD - 1
GAP = ".gap"  # "P0.gap" holds the difference of the two numbers whose comparison set P0

_PREDICATE = re.compile(r"!?U?P[0-6T]")
_REGISTER = re.compile(r"([-~]?U?R)(\d+)")
_CONSTANT = re.compile(r"([-~]?c\[\w+\])\[(\w+)\]")
_ORDERS = {name.upper(): getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}
_JOINS = {"AND": operator.and_, "OR": operator.or_, "XOR": operator.xor}


class Semantics(NamedTuple):
    """`function` takes the values of `inputs`, and returns at least one value for each output."""

    outputs: Sequence[str]
    inputs: Sequence[str]
    function: Callable[..., tuple[int, ...]]


def meaning_of(instruction: SassInstruction) -> Semantics | None:
    opcode = instruction.opcode
    rule = _RULES.get(opcode) or _RULES.get(opcode.removeprefix("U"))
    try:
        return rule(instruction) if rule else None
    except (ValueError, KeyError, StopIteration):
        return None  # a form that is not known here


def is_predicate(operand: str) -> bool:
    return bool(_PREDICATE.fullmatch(operand))


def following(operand: str, words: int = 1) -> str:
    """The register or constant that lies so many words after `operand`."""
    if register := _REGISTER.fullmatch(operand):
        return f"{register[1]}{int(register[2]) + words}"
    if constant := _CONSTANT.fullmatch(operand):
        offset = 0 if constant[2].endswith("RZ") else int(constant[2], 16)
        return f"{constant[1]}[{offset + 4 * words:#x}]"
    if operand.endswith("RZ"):
        return operand
    return hex(int(operand, 16) >> 32 * words & MASK)


def signed(word: int) -> int:
    return (word + (WORD >> 1) & MASK) - (WORD >> 1)


def _number(instruction: SassInstruction) -> Callable[[int], int]:
    return (lambda word: word & MASK) if instruction.has("U32") else signed


def _parts(instruction: SassInstruction) -> tuple[str, list[str], list[str], list[str]]:
    """The destination, the carries out, the numbers, and the carries in."""
    destination, *rest = instruction.operands
    numbers = [operand for operand in rest if not is_predicate(operand)]
    first = rest.index(numbers[0])
    return destination, rest[:first], numbers, rest[first + len(numbers) :]


def _plain(function: Callable[..., int], count: int) -> Callable[[SassInstruction], Semantics]:
    def rule(instruction: SassInstruction) -> Semantics:
        destination, *sources = instruction.operands
        if len(sources) < count:
            raise ValueError(instruction.name)
        return Semantics([destination], sources[:count], lambda *a: (function(*a) & MASK,))

    return rule


def _move(instruction: SassInstruction) -> Semantics:
    destination, source, *_ = (o for o in instruction.operands if not is_predicate(o))
    wide = instruction.has("64") or (instruction.opcode == "CS2R" and not instruction.has("32"))
    if wide:
        pairs = [destination, following(destination)], [source, following(source)]
        return Semantics(*pairs, lambda low, high: (low, high))
    bits = 8 if instruction.has("U8", "S8") else 16 if instruction.has("U16", "S16") else 32
    is_signed = instruction.has("S8", "S16")
    return Semantics([destination], [source], lambda word: (_extended(word, bits, is_signed),))


def _extended(word: int, bits: int, is_signed: bool) -> int:
    word &= (1 << bits) - 1
    return word - (1 << bits) & MASK if is_signed and bits and word >> bits - 1 else word


def _add(instruction: SassInstruction) -> Semantics:
    destination, carries, numbers, carried = _parts(instruction)
    if instruction.has("64"):
        halves = [half for number in numbers for half in (number, following(number))]
        if any(number[0] == "-" and number[1] != "0" for number in numbers):
            raise ValueError(instruction.name)

        def add_wide(*words: int) -> tuple[int, ...]:
            total = sum(words[::2]) + (sum(words[1::2]) << 32)
            return total & MASK, total >> 32 & MASK

        return Semantics([destination, following(destination)], halves, add_wide)

    def add(*terms: int) -> tuple[int, ...]:
        total = sum(terms)
        return total & MASK, int(total >= WORD), int(total >= 2 * WORD)

    return Semantics([destination, *carries], numbers + carried, add)


def _multiply(instruction: SassInstruction) -> Semantics:
    destination, carries, (a, b, c), carried = _parts(instruction)
    if not instruction.has("WIDE", "HI"):
        return Semantics(
            [destination], [a, b, c, *carried], lambda a, b, *rest: (a * b + sum(rest) & MASK,)
        )
    number = _number(instruction)
    if c[0] == "-" and c[1] != "0":
        c, carried = f"~{c[1:]}", [*carried, "PT"]

    def wide(a: int, b: int, low: int, high: int, *rest: int) -> tuple[int, ...]:
        total = number(a) * number(b) % WORD**2 + low + (high << 32) + sum(rest)
        return total & MASK, total >> 32 & MASK, total >> 64

    halves = [destination, following(destination)]
    halves = halves if instruction.has("WIDE") else ["RZ", destination]
    return Semantics([*halves, *carries], [a, b, c, following(c), *carried], wide)


def _scaled_add(instruction: SassInstruction) -> Semantics:
    destination, carries, (a, b, *above, amount), carried = _parts(instruction)
    shift, high, extends = int(amount, 16), instruction.has("HI"), instruction.has("SX32")

    def scaled_add(a: int, b: int, c: int, *rest: int) -> tuple[int, ...]:
        whole = signed(a) if extends else c << 32 | a & MASK
        total = (whole << shift >> 32 * high & MASK) + b + sum(rest)
        return total & MASK, total >> 32

    return Semantics([destination, *carries], [a, b, *(above or ["RZ"]), *carried], scaled_add)


def _shift(instruction: SassInstruction) -> Semantics:
    destination, *sources = instruction.operands
    bits = 64 if instruction.has("U64", "S64") else 32
    left, wraps, high = (instruction.has(word) for word in ("L", "W", "HI"))
    is_signed = instruction.has("S32", "S64")

    def shift(low: int, amount: int, above: int) -> tuple[int, ...]:
        whole = (signed(above) if is_signed else above) << 32 | low
        amount = amount % bits if wraps else min(amount, bits)
        return ((whole << amount if left else whole >> amount) >> 32 * high & MASK,)

    return Semantics([destination], sources, shift)


@functools.cache
def _truth_table(table: int) -> Callable[[int, int, int], int]:
    rows = [tuple(0 if row & bit else MASK for bit in (4, 2, 1)) for row in range(8)]
    flips = [flip for row, flip in enumerate(rows) if table >> row & 1]

    def logic(a: int, b: int, c: int) -> int:
        result = 0
        for x, y, z in flips:
            result |= (a ^ x) & (b ^ y) & (c ^ z)
        return result

    return logic


def _logic(instruction: SassInstruction) -> Semantics:
    *outputs, a, b, c, table, also = instruction.operands
    logic = _truth_table(int(table, 16))

    def apply(a: int, b: int, c: int, also: int) -> tuple[int, ...]:
        result = logic(a, b, c)
        return result, int(bool(result or also))

    return Semantics(outputs[::-1], [a, b, c, also], apply)


def _predicate_logic(instruction: SassInstruction) -> Semantics:
    *outputs, a, b, c, first, second = instruction.operands
    tables = int(first, 16), int(second, 16)
    return Semantics(
        outputs, [a, b, c], lambda a, b, c: tuple(t >> 4 * a + 2 * b + c & 1 for t in tables)
    )


def _compare(instruction: SassInstruction) -> Semantics:
    first, second, a, b, other, *low = instruction.operands
    order = _ORDERS[instruction.modifiers[0]]
    join = next(_JOINS[word] for word in instruction.modifiers if word in _JOINS)
    number = _number(instruction)

    def compare(a: int, b: int, other: int, low_gap: int | None = None) -> tuple[int, ...]:
        gap = number(a) - number(b)
        gap = gap if low_gap is None else gap * WORD + low_gap
        holds = int(order(gap, 0))
        return join(holds, other), join(1 - holds, other), gap

    # The second half of a 64-bit comparison names the predicate that the first half set.
    inputs = [a, b, other, *(name + GAP for name in low)]
    return Semantics([first, second, first + GAP], inputs, compare)


def _extreme(instruction: SassInstruction) -> Semantics:
    destination, *sources = instruction.operands
    number, floor = _number(instruction), instruction.has("RELU")

    def extreme(*words: int) -> tuple[int, ...]:
        *summed, other, least = words
        result = (min if least else max)(number(sum(summed)), number(other))
        return ((max(result, 0) if floor else result) & MASK,)

    return Semantics([destination], sources, extreme)


def _permute(a: int, selector: int, b: int) -> int:
    source, result = (b << 32 | a).to_bytes(8, "little"), 0
    for place in range(4):
        nibble = selector >> 4 * place
        byte = source[nibble & 7]
        result |= (0xFF * (byte >> 7) if nibble & 8 else byte) << 8 * place
    return result


def _extend(instruction: SassInstruction) -> Semantics:
    is_signed = not instruction.has("U32")
    return _plain(lambda word, bits: _extended(word, min(bits, 32), is_signed), 2)(instruction)


def _leading_one(instruction: SassInstruction) -> Semantics | None:
    if not instruction.has("U32"):
        return None
    from_top = instruction.has("SH")
    return _plain(lambda w: 32 - w.bit_length() if w and from_top else w.bit_length() - 1, 1)(
        instruction
    )


def _pack_predicates(instruction: SassInstruction) -> Semantics:
    destination, _, rest, mask = instruction.operands
    bits = [bit for bit in range(7) if int(mask, 16) >> bit & 1]
    if instruction.modifiers:
        raise ValueError(instruction.name)

    def pack(rest: int, *flags: int) -> tuple[int, ...]:
        packed = sum(flag << bit for flag, bit in zip(flags, bits, strict=True))
        return (rest & ~int(mask, 16) | packed,)

    return Semantics([destination], [rest, *(f"P{bit}" for bit in bits)], pack)


def _unpack_predicates(instruction: SassInstruction) -> Semantics:
    _, source, mask = instruction.operands
    name, _, byte = source.partition(".B")
    bits = [bit for bit in range(7) if int(mask, 16) >> bit & 1]
    skipped = 8 * int(byte or 0)
    return Semantics(
        [f"P{bit}" for bit in bits], [name], lambda w: tuple(w >> skipped + b & 1 for b in bits)
    )


def _half_constant(instruction: SassInstruction) -> Semantics | None:
    destination, a, b, *halves = instruction.operands
    if (a, b) != ("-RZ", "RZ") or len(halves) != 2 or instruction.has("BF16_V2"):
        return None
    word = int.from_bytes(struct.pack(">ee", *map(float, halves)))
    return Semantics([destination], [], lambda: (word,))


# Integer division goes through a float reciprocal, whose error the code after it mends.


def _float_bits(value: float) -> int:
    return int.from_bytes(struct.pack(">f", value))


def _float(word: int) -> float:
    return struct.unpack(">f", (word & MASK).to_bytes(4))[0]


def _to_float(instruction: SassInstruction) -> Semantics | None:
    destination, source = instruction.operands
    if not instruction.has("RP"):
        return None
    number = _number(instruction)

    def rounded_up(low: int, high: int | None = None) -> tuple[int, ...]:
        whole = number(low) if high is None else high << 32 | low
        bits = _float_bits(whole)
        return (bits + (_float(bits) < whole),)

    wide = instruction.has("U64", "S64")
    return Semantics([destination], [source, following(source)] if wide else [source], rounded_up)


def _reciprocal(instruction: SassInstruction) -> Semantics | None:
    if not instruction.has("RCP"):
        return None
    return _plain(lambda w: _float_bits(1 / _float(w)) if abs(_float(w)) > 1e-38 else 0, 1)(
        instruction
    )


def _to_integer(instruction: SassInstruction) -> Semantics | None:
    destination, source = instruction.operands
    if not instruction.has("TRUNC") or instruction.has("F64") or not instruction.has("U32", "U64"):
        return None
    words = 2 if instruction.has("U64") else 1

    def truncated(word: int) -> tuple[int, ...]:
        value = _float(word)
        whole = 0 if math.isnan(value) else int(min(max(value, 0), WORD**words - 1))
        return whole & MASK, whole >> 32

    return Semantics([destination, following(destination)][:words], [source], truncated)


_RULES: dict[str, Callable[[SassInstruction], Semantics | None]] = {
    **dict.fromkeys(("MOV", "LDC", "S2R", "S2UR", "CS2R", "R2UR"), _move),
    **dict.fromkeys(("IMNMX", "VIMNMX", "VIADDMNMX"), _extreme),
    "IADD3": _add,
    "VIADD": _add,
    "IMAD": _multiply,
    "LEA": _scaled_add,
    "SHF": _shift,
    "LOP3": _logic,
    "PLOP3": _predicate_logic,
    "ISETP": _compare,
    "SEL": _plain(lambda a, b, first: a if first else b, 3),
    "IABS": _plain(lambda word: abs(signed(word)), 1),
    "PRMT": _plain(_permute, 3),
    "SGXT": _extend,
    "BMSK": _plain(lambda start, bits: (1 << min(bits, 32)) - 1 << min(start, 32), 2),
    "POPC": _plain(int.bit_count, 1),
    "BREV": _plain(lambda word: int(f"{word & MASK:032b}"[::-1], 2), 1),
    "FLO": _leading_one,
    "P2R": _pack_predicates,
    "R2P": _unpack_predicates,
    "HFMA2": _half_constant,
    "I2F": _to_float,
    "MUFU": _reciprocal,
    "F2I": _to_integer,
}
