"""What a cubin's ELF sections say of its kernels. nvdisasm gives the instructions' text."""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from warploom.errors import Error

_MACHINE_CUDA = 190
_ENTRY = 0x10  # in a symbol's `other` field

# Attributes of the .nv.info sections, which nvdisasm prints as EIATTR_<name>.
_MAX_THREADS, _PARAM_CBANK, _REQNTID, _FRAME_SIZE = 0x05, 0x0A, 0x10, 0x11
_KPARAM_INFO, _REGCOUNT, _CTA_PER_CLUSTER, _KPARAM_INFO_V2 = 0x17, 0x2F, 0x3D, 0x45


class Slot(NamedTuple):
    """Where a parameter lies in constant bank 0."""

    offset: int
    size_bytes: int


@dataclass(frozen=True, slots=True)
class Entry:
    """One kernel. `threads` is what its launch bounds allow, if it has any."""

    name: str
    code: bytes
    registers: int
    stack_bytes: int
    shared_section_bytes: int
    parameters: tuple[Slot, ...]
    threads: int | None
    cluster: int


class _Section(NamedTuple):
    data: bytes
    size_bytes: int


def read_entries(cubin: bytes, name: str) -> dict[str, Entry]:
    """The kernels of the cubin that messages call `name`."""
    if cubin[:5] != b"\x7fELF\x02" or int.from_bytes(cubin[18:20], "little") != _MACHINE_CUDA:
        raise Error(
            f"{name} is not a cubin. Make one with `nvcc -cubin`, or take one from a program "
            "with `cuobjdump -xelf all`."
        )
    try:
        sections = _sections(cubin)
        return {entry.name: entry for entry in _entries(sections)}
    except (struct.error, IndexError, KeyError, ValueError):
        raise Error(f"{name} is cut short or damaged: its sections cannot be read.") from None


def _sections(cubin: bytes) -> dict[str, _Section]:
    (table,) = struct.unpack_from("<Q", cubin, 0x28)
    step, count, names_index = struct.unpack_from("<3H", cubin, 0x3A)
    headers = [struct.unpack_from("<I20xQQ", cubin, table + step * n) for n in range(count)]
    names = cubin[headers[names_index][1] :]
    return {_text(names, at): _Section(cubin[o : o + size], size) for at, o, size in headers}


def _entries(sections: dict[str, _Section]) -> Iterator[Entry]:
    absent = _Section(b"", 0)
    of_symbol = {
        (attribute, *struct.unpack_from("<I", value)): struct.unpack_from("<I", value, 4)[0]
        for attribute, value in _attributes(sections.get(".nv.info", absent).data)
        if attribute in (_REGCOUNT, _FRAME_SIZE)
    }
    for symbol, (at, other) in enumerate(struct.iter_unpack("<IxB18x", sections[".symtab"].data)):
        name = _text(sections[".strtab"].data, at)
        if not other & _ENTRY or f".text.{name}" not in sections:
            continue
        attributes = list(_attributes(sections[f".nv.info.{name}"].data))
        last = dict(attributes)
        bounds = last.get(_REQNTID) or last.get(_MAX_THREADS)
        yield Entry(
            name,
            sections[f".text.{name}"].data,
            registers=of_symbol[_REGCOUNT, symbol],
            stack_bytes=of_symbol.get((_FRAME_SIZE, symbol), 0),
            shared_section_bytes=sections.get(f".nv.shared.{name}", absent).size_bytes,
            parameters=_parameters(attributes),
            threads=_product(bounds) if bounds else None,
            cluster=_product(last.get(_CTA_PER_CLUSTER, b"")),
        )


def _parameters(attributes: list[tuple[int, bytes]]) -> tuple[Slot, ...]:
    slots = {}
    for attribute, value in attributes:
        if attribute in (_KPARAM_INFO, _KPARAM_INFO_V2):
            (base,) = struct.unpack_from("<H", dict(attributes)[_PARAM_CBANK], 4)
            number, offset, flags = struct.unpack("<4xHHI", value)
            size = flags >> 18 if attribute == _KPARAM_INFO else flags & 0xFFFF
            slots[number] = Slot(base + offset, size)
    return tuple(slots[number] for number in sorted(slots))


def _attributes(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Each is four bytes, of which the last two give a length if the first is 4."""
    at = 0
    while at < len(data):
        form, attribute, length = struct.unpack_from("<BBH", data, at)
        length *= form == 4
        yield attribute, data[at + 4 : at + 4 + length]
        at += 4 + length


def _product(words: bytes) -> int:
    return math.prod(word for (word,) in struct.iter_unpack("<I", words))


def _text(table: bytes, at: int) -> str:
    return table[at : table.index(0, at)].decode(errors="replace")
