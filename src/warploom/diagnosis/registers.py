"""A warp's registers, as far as they can be known without running on real data."""

import functools
import itertools
import re
from collections.abc import Callable, Mapping, Sequence

from warploom.diagnosis.chips import WARP_THREADS
from warploom.diagnosis.semantics import MASK, WORD

Value = int | tuple[int, ...] | None
"""One number for all lanes, one for each, or unknown."""
Reader = Callable[["RegisterFile"], Value]

ALL_LANES = (1 << WARP_THREADS) - 1
_FIXED = {"RZ": 0, "URZ": 0, "SRZ": 0, "PT": 1, "UPT": 1}
_CONSTANT = re.compile(r"c\[(\w+)\]\[(.+)\]")
_PREFIXES: dict[str, Callable[[int], int]] = {
    "-": lambda word: WORD - word,  # not masked, so that a subtraction carries as it should
    "~": lambda word: word ^ MASK,
    "!": lambda flag: 1 - flag,
}


class RegisterFile:
    """`constant(bank, offset)` gives a word of constant memory. A name that is absent is unknown.

    Words of the stack are kept here too, under names such as "stack 16".
    """

    def __init__(
        self, special: Mapping[str, Value], constant: Callable[[int, int], int | None]
    ) -> None:
        self.values: dict[str, Value] = dict(special)
        self.constant = constant

    def write(self, name: str, value: Value, lanes: int) -> None:
        """Only the lanes whose bits are set change."""
        old = self.values.get(name)
        if value is None:
            self.values.pop(name, None)
        elif lanes == ALL_LANES or old is None or old == value or name[0] == "U":
            self.values[name] = value
        else:
            chosen = zip(flags(lanes), spread(value), spread(old), strict=True)
            self.values[name] = collapsed([new if on else kept for on, new, kept in chosen])


@functools.lru_cache(maxsize=8192)
def reader(operand: str) -> Reader:
    if operand in _FIXED:
        return lambda registers: _FIXED[operand]
    if re.fullmatch(r"-?0x[0-9a-f]+", operand):
        word = int(operand, 16) & MASK
        return lambda registers: word
    if change := _PREFIXES.get(operand[0]):
        inner = reader(operand[1:])
        return lambda registers: each(change, inner(registers))
    if constant := _CONSTANT.fullmatch(operand):
        bank, where = int(constant[1], 16), address_reader(constant[2])

        def read_constant(registers: RegisterFile) -> Value:
            offset = where(registers)
            return registers.constant(bank, offset) if isinstance(offset, int) else None

        return read_constant
    return lambda registers: registers.values.get(operand)


@functools.lru_cache(maxsize=8192)
def address_reader(terms: str, wide: bool = False) -> Reader:
    """Reads a sum such as "R4.64+UR6+-0x40". With `wide`, a register is the first of a pair."""
    parts: list[tuple[Reader, int]] = []
    offset = 0
    for term in terms.split("+"):
        name, _, suffix = term.partition(".")
        if "0x" in name:
            offset += int(name, 16)
        elif not name.endswith("RZ"):
            parts.append((reader(name), int(suffix[1:]) if suffix.startswith("X") else 1))
            if wide and suffix != "U32" and (found := re.fullmatch(r"(U?R)(\d+)", name)):
                parts.append((reader(f"{found[1]}{int(found[2]) + 1}"), WORD))
    mask = WORD**2 - 1 if wide else MASK

    def read(registers: RegisterFile) -> Value:
        same, varying = offset, []
        for part, scale in parts:
            value = part(registers)
            if value is None:
                return None
            if isinstance(value, int):
                same += value * scale
            else:
                varying.append([word * scale for word in value])
        if not varying:
            return same & mask
        return tuple(sum(words, same) & mask for words in zip(*varying, strict=True))

    return read


def each(function: Callable[..., int], *values: Value) -> Value:
    """`function` of the values, lane by lane."""
    if None in values:
        return None
    if all(isinstance(value, int) for value in values):
        return function(*values)
    return collapsed(list(map(function, *map(spread, values))))


def each_of_many(function: Callable[..., tuple[int, ...]], values: Sequence[Value]) -> list[Value]:
    """The same for a function with several results. The values must be known."""
    if tuple not in map(type, values):
        return list(function(*values))
    return [collapsed(lanes) for lanes in zip(*map(function, *map(spread, values)), strict=True)]


def spread(value: Value) -> tuple[int, ...]:
    assert value is not None
    return (value,) * WARP_THREADS if isinstance(value, int) else value


def collapsed(lanes: Sequence[int]) -> Value:
    return lanes[0] if lanes.count(lanes[0]) == len(lanes) else tuple(lanes)


def active(value: Value, lanes: int) -> list[int]:
    """The numbers of the lanes whose bits are set."""
    return list(itertools.compress(spread(value), flags(lanes)))


def lanes_where(predicate: int | tuple[int, ...]) -> int:
    if isinstance(predicate, int):
        return ALL_LANES if predicate else 0
    return sum(1 << lane for lane, flag in enumerate(predicate) if flag)


@functools.lru_cache(maxsize=1024)
def flags(lanes: int) -> tuple[int, ...]:
    return tuple(lanes >> lane & 1 for lane in range(WARP_THREADS))
