"""What a cubin's ELF sections say of its kernels. nvdisasm gives the instructions' text."""

import io
import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from warploom.errors import Error

_MACHINE_CUDA = 190

# Attributes of the .nv.info sections, which nvdisasm prints as EIATTR_<name>.
_MAX_THREADS, _PARAM_CBANK, _REQNTID, _FRAME_SIZE = 0x05, 0x0A, 0x10, 0x11
_KPARAM_INFO, _REGCOUNT, _CTA_PER_CLUSTER, _KPARAM_INFO_V2 = 0x17, 0x2F, 0x3D, 0x45


class Slot(NamedTuple):
    """Where a parameter lies in constant bank 0."""

    offset: int
    size_bytes: int


@dataclass(frozen=True, slots=True)
class KernelInfo:
    """One kernel. `threads` is what its launch bounds allow, if it has any."""

    name: str
    code: bytes
    registers: int
    stack_bytes: int
    shared_section_bytes: int
    parameters: tuple[Slot, ...]
    threads: int | None
    cluster: int


def read_entries(cubin: bytes, name: str) -> dict[str, KernelInfo]:
    """The kernels of the cubin that messages call `name`."""
    if cubin[:5] != b"\x7fELF\x02" or int.from_bytes(cubin[18:20], "little") != _MACHINE_CUDA:
        raise Error(
            f"{name} is not a cubin. Make one with `nvcc -cubin`, or take one from a program "
            "with `cuobjdump -xelf all`."
        )
    try:
        return {entry.name: entry for entry in _entries(ELFFile(io.BytesIO(cubin)))}
    except (ELFError, struct.error, OverflowError, KeyError, ValueError):
        raise Error(f"{name} is cut short or damaged: its sections cannot be read.") from None


def _entries(elf: ELFFile) -> Iterator[KernelInfo]:
    sections = {section.name: section for section in elf.iter_sections()}
    of_symbol = {
        (attribute, *struct.unpack_from("<I", value)): struct.unpack_from("<I", value, 4)[0]
        for attribute, value in _attributes(sections.get(".nv.info"))
        if attribute in (_REGCOUNT, _FRAME_SIZE)
    }
    for number, symbol in enumerate(sections[".symtab"].iter_symbols()):
        name = symbol.name
        # Only kernels have parameters, and so a constant bank of their own.
        if f".nv.constant0.{name}" not in sections or f".text.{name}" not in sections:
            continue
        attributes = list(_attributes(sections[f".nv.info.{name}"]))
        last, shared = dict(attributes), sections.get(f".nv.shared.{name}")
        bounds = last.get(_REQNTID) or last.get(_MAX_THREADS)
        yield KernelInfo(
            name,
            sections[f".text.{name}"].data(),
            registers=of_symbol[_REGCOUNT, number],
            stack_bytes=of_symbol.get((_FRAME_SIZE, number), 0),
            shared_section_bytes=shared["sh_size"] if shared else 0,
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


def _attributes(section: Any) -> Iterator[tuple[int, bytes]]:
    """Each is four bytes, of which the last two give a length if the first is 4."""
    at, data = 0, section.data() if section else b""
    while at < len(data):
        form, attribute, length = struct.unpack_from("<BBH", data, at)
        length *= form == 4
        yield attribute, data[at + 4 : at + 4 + length]
        at += 4 + length


def _product(words: bytes) -> int:
    return math.prod(word for (word,) in struct.iter_unpack("<I", words))
