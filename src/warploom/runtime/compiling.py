"""From a `Proc` to a `Kernel`, through two kinds of cache entry.

A *binary* is keyed on the CUDA text, the target and the toolchain, so it is right by construction
and outlives changes to Warploom that leave the text alone. A *program* lets the library skip
tracing too: it holds the CUDA text and the launch, keyed on a recipe and on all of our source.
"""

import dataclasses
import json
import threading
from collections.abc import Callable
from typing import Any

from warploom.codegen import emit
from warploom.errors import Error, a_type
from warploom.ir import DType, Proc
from warploom.ir.dtypes import DTYPES
from warploom.isa.targets import Target, parse_target
from warploom.lower import lower
from warploom.lower.launch import Launch, MapRecipe, Parameter
from warploom.runtime import cache, toolchain
from warploom.runtime.kernel import Kernel

_MOST_KERNELS = 256  # kept in memory; the rest are a file away
_RECORDS = {record.__name__: record for record in (Launch, MapRecipe, Parameter)}

_lock = threading.Lock()
_kernels: dict[tuple[str, str], Kernel] = {}
_compiles = 0


def compile(proc: Proc, target: str = "sm_90a") -> Kernel:
    """Compile `proc` for `target`, such as "sm_80" or "features=+ptx80 chip=sm_90 O=3".

    This needs no GPU and no CUDA toolkit. Spills and the assembler's warnings are reported in
    `Kernel.resources`, and not refused.
    """
    if not isinstance(proc, Proc):
        raise Error(
            f"wl.compile takes a Proc, not {a_type(proc)}. Pass kernel.trace(...), or "
            "a schedule's .proc."
        )
    parsed = parse_target(target)
    lowered = lower(proc, parsed)
    cuda = emit(lowered)
    binary = _binary(lowered.launch.entry, cuda, parsed)
    return Kernel(parsed, lowered.launch, cuda, binary, lambda: lowered)


def load(key: str, target: str, build: Callable[[], Proc], may_spill: bool = False) -> Kernel:
    """A library kernel. `key` must name all that changes what `build` traces, bar our own source.

    `build` runs only if the disk cache lacks the kernel. One that spills, or in which the
    assembler gave up speed, is refused unless it `may_spill`.
    """
    if kernel := _kernels.get((key, target)):
        return kernel
    parsed = parse_target(target)

    def program() -> bytes:
        lowered = lower(build(), parsed)
        return json.dumps([lowered.launch, emit(lowered)], default=_to_json).encode()

    stored = cache.fetch(("program", cache.SOURCE_HASH, key, target), program)
    launch, cuda = json.loads(stored, object_hook=_from_json)
    binary = _binary(launch.entry, cuda, parsed)
    kernel = Kernel(parsed, launch, cuda, binary, lambda: lower(build(), parsed))
    if not may_spill:
        _refuse_if_slowed(kernel)
    with _lock:
        if len(_kernels) >= _MOST_KERNELS:
            del _kernels[next(iter(_kernels))]
        return _kernels.setdefault((key, target), kernel)


def compile_count() -> int:
    """How many times this process has run the compiler for a kernel."""
    return _compiles


def _binary(entry: str, cuda: str, target: Target) -> toolchain.Binary:
    def build() -> bytes:
        global _compiles
        with _lock:
            _compiles += 1
        name, version, level = f"{entry}.cu", target.ptx, target.opt_level
        return toolchain.compile_cuda(
            cuda, target.chip, name=name, ptx_version=version, opt_level=level
        ).to_bytes()

    options = repr((target.chip, target.ptx, target.opt_level))
    key = "binary", cache.TOOLCHAIN_HASH, *toolchain.versions(), options, cuda
    return toolchain.Binary.from_bytes(cache.fetch(key, build))


def _refuse_if_slowed(kernel: Kernel) -> None:
    resources = kernel.resources
    if resources.spill_bytes:
        raise Error(
            f"`{kernel.launch.entry}` spills {resources.spill_bytes} bytes of registers to memory. "
            "Choose a smaller tile."
        )
    if resources.warnings:
        raise Error(
            f"the assembler gave up speed in `{kernel.launch.entry}`: {resources.warnings[0]} "
            "Choose another configuration."
        )


def _to_json(value: Any) -> dict[str, Any]:
    if isinstance(value, DType):
        return {"dtype": value.name}
    fields = [getattr(value, field.name) for field in dataclasses.fields(value)]
    return {type(value).__name__: fields}


def _from_json(record: dict[str, Any]) -> Any:
    ((kind, content),) = record.items()
    return DTYPES[content] if kind == "dtype" else _RECORDS[kind](*_frozen(content))


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
