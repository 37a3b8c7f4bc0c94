"""A user's own kernel, from a .cu, .ptx or .cubin file."""

import ctypes
import functools
import math
import numbers
import re
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from warploom.diagnosis import chips, sass, sources
from warploom.diagnosis.cubin import KernelInfo, read_entries
from warploom.diagnosis.subject import (
    Argument,
    ArrayInfo,
    Launcher,
    Subject,
    Triple,
    as_memory,
    is_number,
)
from warploom.errors import Error
from warploom.runtime import driver, toolchain
from warploom.runtime.functions import load_function

SUFFIXES = (".cu", ".ptx", ".cubin")
_MOST_FILE_BYTES = 64 << 20
_MOST_THREADS = 1024
_GRID_LIMITS, _BLOCK_LIMITS = (2**31 - 1, 65535, 65535), (1024, 1024, 64)
_MOST_NAMES = 12  # in a message


@dataclass(frozen=True, slots=True)
class Module:
    name: str
    chip: str
    cubin: bytes
    entries: Mapping[str, KernelInfo]
    listing: str
    warnings: Mapping[str, tuple[str, ...]]


def split_name(text: str) -> tuple[Path, str | None]:
    """Reads "dot.cu" or "dot.cu:kernel"."""
    found = re.fullmatch(r"(.*\.(?:cu|ptx|cubin|py)):(.+)", text)
    whole = found is None or Path(text).exists()
    return (Path(text), None) if whole or found is None else (Path(found[1]), found[2])


def read_module(
    path: Path, chip: str, options: Sequence[str] = (), name: str | None = None
) -> Module:
    """`chip` is what source is compiled for, and `options` are NVRTC's.

    A `name` with template arguments is instantiated.
    """
    if path.suffix not in SUFFIXES:
        raise Error(f"cannot explain {path}: a kernel's file ends in {', '.join(SUFFIXES)}.")
    if options and path.suffix != ".cu":
        raise Error(f"compiler options apply to a .cu file, and {path} is already compiled.")
    instance = name if name and "<" in name else None
    if instance and path.suffix != ".cu":
        raise Error(f"{path} is already compiled, so name its kernel with no template arguments.")
    try:
        if not path.is_file():
            raise Error(f"cannot explain {path}: there is no such file.")
        if path.stat().st_size > _MOST_FILE_BYTES:
            raise Error(f"{path} is larger than {_MOST_FILE_BYTES >> 20} MiB, which is the limit.")
        data = path.read_bytes()
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}.") from None
    # A file that includes a user's header may have changed though its own text has not.
    build = _build.__wrapped__ if b'#include "' in data or options else _build
    return build(path, data, chip, tuple(options), instance)


@functools.lru_cache(maxsize=8)
def _build(
    path: Path, data: bytes, chip: str, options: tuple[str, ...], instance: str | None
) -> Module:
    warnings = {}
    if not data.strip():
        raise Error(f"{path} holds no kernel: it is empty.")
    if path.suffix != ".cubin":
        if path.suffix == ".cu":
            binary = sources.compile_source(path, _text(path, data), chip, options, instance)
        elif ".version" not in _text(path, data):
            raise Error(f"{path} is not PTX, which starts with a `.version` line.")
        else:
            binary = toolchain.assemble(_text(path, data), chip, name=path.name)
        data, warnings = binary.cubin, {k: r.warnings for k, r in binary.resources.items()}
    entries = read_entries(data, str(path)) if data else {}
    if not entries:
        raise Error(
            f"{path} holds no kernel. A kernel is a `__global__` function, or `.entry` in PTX; "
            f"to instantiate a template, name it as '{path.name}:scale<float, 4>'."
        )
    listing = toolchain.disassemble(data, lines=True)
    chip = sass.chip_of(listing)
    chips.chip_for(chips.capability_of(chip))
    return Module(path.name, chip, data, entries, listing, warnings)


def _text(path: Path, data: bytes) -> str:
    wide = data.startswith((b"\xff\xfe", b"\xfe\xff"))
    text = data.decode("utf-16" if wide else "utf-8-sig", errors="replace").rstrip("\0")
    if "\0" in text:
        raise Error(f"{path} is not text. A compiled kernel's file must end in .cubin.")
    return text


def subject_of(
    module: Module,
    name: str | None,
    arguments: Sequence[Any] = (),
    grid: Any = None,
    block: Any = None,
    shared_bytes: int = 0,
) -> Subject:
    entry = _entry(module, name)
    blocks, threads = _triple("grid", grid, _GRID_LIMITS), _triple("block", block, _BLOCK_LIMITS)
    if threads and math.prod(threads) > (entry.threads or _MOST_THREADS):
        raise Error(
            f"a block of `{_plain_name(entry.name)}` has at most {entry.threads or _MOST_THREADS} "
            f"threads, not {math.prod(threads)}."
        )
    if not isinstance(shared_bytes, numbers.Integral) or shared_bytes < 0:
        raise Error(f"dynamic shared memory is a number of bytes, not {shared_bytes!r}.")
    if blocks and not threads:
        raise Error("a grid needs its block. Give the threads of a block too.")
    if arguments and not blocks:
        raise Error("arguments belong to a launch. Give its grid and block too.")
    if blocks and math.prod(blocks) % entry.cluster:
        raise Error(f"the grid must be whole clusters, of {entry.cluster} blocks each.")
    given = _arguments(entry, arguments) if arguments or not entry.parameters else None
    load = None
    if blocks and threads and given is not None:
        load = functools.partial(_load, module, entry, blocks, threads, int(shared_bytes), given)
    return Subject(
        f"{module.name}:{name if name and '<' in name else _plain_name(entry.name)}",
        module.chip,
        entry,
        sass.read_instructions(module.listing, entry),
        blocks,
        threads,
        int(shared_bytes),
        given,
        load,
        module.warnings.get(entry.name, ()),
    )


def _plain_name(symbol: str) -> str:
    """A C++ function's own name, without namespaces, template arguments or parameters."""
    found = re.match(r"_ZN?L?(?=\d)", symbol)
    name, at = symbol, found.end() if found else len(symbol)
    while length := re.match(r"\d+", symbol[at:]):
        at += length.end()
        name, at = symbol[at : at + int(length[0])], at + int(length[0])
        if not symbol.startswith("_ZN"):
            break
    return name


def _entry(module: Module, name: str | None) -> KernelInfo:
    if name is not None and name in module.entries:
        return module.entries[name]
    name = name and name.partition("<")[0].rpartition("::")[2].strip()
    found = [symbol for symbol in module.entries if name in (None, _plain_name(symbol))]
    if len(found) == 1:
        return module.entries[found[0]]
    symbols = found or list(module.entries)
    plain = [_plain_name(symbol) for symbol in symbols]
    names = sorted(p if plain.count(p) == 1 else s for p, s in zip(plain, symbols, strict=True))
    listed = ", ".join(names[:_MOST_NAMES]) + ", ..." * (len(names) > _MOST_NAMES)
    fault = f"holds {len(found)} kernels" if found else "holds no kernel"
    fault += f" called `{name}`" if name else ""
    raise Error(f"{module.name} {fault}. Name one, as in {module.name}:{names[0]}, of: {listed}.")


def _triple(what: str, value: Any, limits: Triple) -> Triple | None:
    if value is None:
        return None
    sizes = list(value) if isinstance(value, tuple | list) else [value]
    if not 1 <= len(sizes) <= 3 or not all(isinstance(n, numbers.Integral) for n in sizes):
        raise Error(f"the {what} is one, two or three integers, not {value!r}.")
    x, y, z = map(int, (*sizes, 1, 1)[:3])
    if not all(1 <= size <= limit for size, limit in zip((x, y, z), limits, strict=True)):
        raise Error(f"the {what}'s sizes run from 1 to {limits}, and these are {(x, y, z)}.")
    return x, y, z


def _arguments(entry: KernelInfo, values: Sequence[Any]) -> tuple[Argument, ...]:
    sizes = [slot.size_bytes for slot in entry.parameters]
    if len(values) != len(sizes):
        raise Error(
            f"`{_plain_name(entry.name)}` takes {len(sizes)} arguments, of {sizes} bytes, "
            f"not {len(values)}."
        )
    return tuple(
        _argument(f"argument {number}", value, size)
        for number, (value, size) in enumerate(zip(values, sizes, strict=True), 1)
    )


def _argument(name: str, value: Any, size_bytes: int) -> Argument:
    """A Python number takes its parameter's width, and a NumPy scalar keeps its own."""
    data: bytes | ArrayInfo
    if isinstance(value, bytes | np.generic):
        data = value if isinstance(value, bytes) else value.tobytes()
    elif isinstance(value, numbers.Integral) and size_bytes <= 8:
        if not -(1 << 8 * size_bytes - 1) <= int(value) < 1 << 8 * size_bytes:
            raise Error(f"{name} is {value}, which does not fit its {size_bytes} bytes.")
        data = int(value).to_bytes(size_bytes, "little", signed=value < 0)
    elif is_number(value):
        if size_bytes not in (4, 8):
            raise Error(
                f"{name} takes {size_bytes} bytes. Pass a NumPy scalar or bytes of that size."
            )
        with np.errstate(over="ignore"):
            data = np.array(value, f"<f{size_bytes}").tobytes()
    else:
        data = as_memory(value, name)
    if (size := 8 if isinstance(data, ArrayInfo) else len(data)) != size_bytes:
        kind = "a pointer" if isinstance(data, ArrayInfo) else "a value"
        raise Error(f"{name} takes {size_bytes} bytes, and this is {kind} of {size}.")
    return data


def _load(
    module: Module,
    entry: KernelInfo,
    grid: Triple,
    block: Triple,
    shared_bytes: int,
    arguments: Sequence[Argument],
    device: int,
) -> Launcher:
    function = load_function(
        device, module.cubin, entry.name, math.prod(block), entry.cluster, shared_bytes
    )

    def launch(stream: int, addresses: Sequence[int]) -> None:
        pointers = (struct.pack("P", address) for address in addresses)
        values = [next(pointers) if isinstance(a, ArrayInfo) else a or b"" for a in arguments]
        cells = [ctypes.create_string_buffer(value) for value in values]
        table = (ctypes.c_void_p * len(cells))(*map(ctypes.addressof, cells))
        where = ctypes.addressof(table) if cells else 0
        driver.call(
            "cuLaunchKernel", function.handle, *grid, *block, shared_bytes, stream, where, 0
        )

    return launch
