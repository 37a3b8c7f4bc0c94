"""A kernel's machine instructions, from nvdisasm's listing and the control bits in their code."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath

from warploom.diagnosis.cubin import KernelInfo
from warploom.errors import Error

_INSTRUCTION_BYTES = 16
_NO_SCOREBOARD = 7
_LINE = re.compile(r"\s*/\*([0-9a-f]+)\*/\s+(?:@(!?U?P\w)\s+)?([\w.]+)\s*(.*?)\s*;")
_PLACE = re.compile(r'\s*//## File "(.*?)", line (\d+)')
_TARGET = re.compile(r"`\((.+?)\)|BRANCH_TARGETS ([\w.$]+)")
_REMARK = re.compile(r"`\(.*?\)|\(\*.*?\*\)|\.reuse")


@dataclass(frozen=True, slots=True)
class SassInstruction:
    """`LDG.E.128` has the opcode "LDG" and the modifiers "E" and "128".

    The hardware does not track dependences; the compiler spells them out. A warp rests for `stall`
    cycles after this instruction. A result of no fixed latency holds the scoreboard `sets` until it
    arrives, and an instruction starts only when the scoreboards in `awaits` are free.
    """

    opcode: str
    modifiers: tuple[str, ...]
    operands: tuple[str, ...]
    guard: str | None = None
    target: int | None = None  # the number of the instruction that a branch leads to
    stall: int = 1
    sets: int | None = None
    awaits: tuple[int, ...] = ()
    place: str | None = None  # "dot.cu:12"

    @property
    def name(self) -> str:
        return ".".join((self.opcode, *self.modifiers))

    def has(self, *modifiers: str) -> bool:
        """Whether it has any of them."""
        return any(modifier in self.modifiers for modifier in modifiers)


def chip_of(listing: str) -> str:
    found = re.search(r"\.target\s+(sm_\w+)|EF_CUDA_SM(\d+)", listing)
    if found is None:
        raise Error("nvdisasm does not say which chip this cubin is for.")
    return found[1] or f"sm_{found[2]}"


def read_instructions(listing: str, entry: KernelInfo) -> tuple[SassInstruction, ...]:
    """The kernel's instructions, followed by those of the subroutines that it calls."""
    text = listing.partition(f"\n.text.{entry.name}:\n")[2].partition("\t.section")[0]
    labels: dict[str, int] = {}
    found: list[tuple[re.Match[str], str | None]] = []
    for item, place in _items(text):
        if isinstance(item, str):
            labels[item] = len(found)
        else:
            found.append((item, place))
    if not found:
        raise Error(f"nvdisasm shows no code for `{entry.name}`.")
    return tuple(_instruction(line, place, labels, entry.code) for line, place in found)


def _items(text: str) -> Iterator[tuple[str | re.Match[str], str | None]]:
    """Labels and instructions. Code inlined from a header keeps the place that came before it."""
    place = None
    for line in text.splitlines():
        if instruction := _LINE.match(line):
            yield instruction, place
        elif line.endswith(":"):
            yield line[:-1], place
        elif (marker := _PLACE.match(line)) and "/include/" not in marker[1]:
            place = f"{PurePath(marker[1]).name}:{marker[2]}"


def _instruction(
    line: re.Match[str], place: str | None, labels: dict[str, int], code: bytes
) -> SassInstruction:
    address, guard, name, rest = line.groups()
    opcode, *modifiers = name.split(".")
    named = _TARGET.search(rest)
    label = named and (named[1] or named[2])
    if opcode == "CALL" and label and label.startswith(".L"):
        opcode = "BRA"  # ptxas leaves some long loops by a call that never returns
    start = int(address, 16)
    control = int.from_bytes(code[start : start + _INSTRUCTION_BYTES], "little") >> 105
    sets = control >> 5 & 7
    return SassInstruction(
        opcode,
        tuple(modifiers),
        tuple(filter(None, map(str.strip, _REMARK.sub("", rest).split(",")))),
        guard,
        target=labels.get(label) if label else None,
        stall=max(control & 15, 1),
        sets=None if sets == _NO_SCOREBOARD else sets,
        awaits=tuple(board for board in range(6) if control >> 11 + board & 1),
        place=place,
    )
