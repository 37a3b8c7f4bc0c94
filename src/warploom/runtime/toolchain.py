"""CUDA C++ to PTX to cubin to SASS, with neither a GPU nor a CUDA toolkit.

NVIDIA's libraries are loaded on first use, and release the GIL, so threads compile in parallel.
"""

import functools
import importlib
import importlib.util
import json
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from warploom.errors import Error, TargetError


@dataclass(frozen=True, slots=True)
class Resources:
    """What the assembler says of one kernel.

    `warnings` holds its C75xx messages, each of which means that it gave up speed: wgmma was
    serialised, or setmaxnreg ignored.
    """

    registers: int
    spill_bytes: int = 0
    stack_bytes: int = 0
    static_shared_bytes: int = 0
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Binary:
    """An assembled module, with the PTX that it was made from and each kernel's resources."""

    cubin: bytes
    ptx: str
    log: str
    resources: Mapping[str, Resources]

    def to_bytes(self) -> bytes:
        return json.dumps([self.ptx, self.log]).encode() + b"\n" + self.cubin

    @staticmethod
    def from_bytes(data: bytes) -> "Binary":
        texts, _, cubin = data.partition(b"\n")
        ptx, log = json.loads(texts)
        return Binary(cubin, ptx, log, parse_resources(log))


def compile_cuda(
    source: str,
    chip: str,
    *,
    name: str = "kernel.cu",
    ptx_version: tuple[int, int] | None = None,
    opt_level: int | None = None,
    headers: bool = False,
    options: Sequence[str] = (),
) -> Binary:
    """Compile CUDA C++ for `chip`, such as "sm_90a".

    `headers` puts CUDA's own headers on the include path; `options` go to NVRTC as they are.
    """
    # With a driver present NVRTC would start it to use its cache, whose hits come with no log.
    flags = ["-std=c++17", "-lineinfo", "--no-cache", *options]
    if headers:
        flags += [f"-I{folder}" for folder in include_folders()]
    if ptx_version is None and opt_level is None:
        ptx, cubin, log = _run_nvrtc(source, name, [f"-arch={chip}", "-Xptxas=-v", *flags])
        return Binary(cubin, ptx, log, parse_resources(log))
    # NVRTC always prints its newest .version and takes no -O, so assemble in a second step.
    ptx, _, _ = _run_nvrtc(source, name, [f"-arch={chip.replace('sm_', 'compute_')}", *flags])
    if ptx_version is not None:
        line = ".version {}.{}".format(*ptx_version)
        ptx = re.sub(r"^\.version \S+", line, ptx, count=1, flags=re.MULTILINE)
    return assemble(ptx, chip, opt_level, name=f"{Path(name).stem}.ptx")


def assemble(
    ptx: str, chip: str, opt_level: int | None = None, *, name: str = "kernel.ptx"
) -> Binary:
    """Assemble PTX as it stands, its `.version` line included."""
    linker = _library("nvjitlink", "nvidia-nvjitlink")
    flags = [f"-arch={chip}", "-lineinfo", "-no-cache", "-Xptxas=-v"]
    if opt_level is not None:
        flags.append(f"-Xptxas=-O{opt_level}")  # the linker's own -O knows only 0 and 3
    try:
        handle = linker.create(len(flags), flags)
    except linker.nvJitLinkError as error:
        raise TargetError(f"the assembler does not accept {' '.join(flags)}: {error}") from None
    try:
        data = ptx.encode()
        linker.add_data(handle, linker.InputType.PTX, data, len(data), name)
        linker.complete(handle)
        cubin = bytearray(linker.get_linked_cubin_size(handle))
        linker.get_linked_cubin(handle, cubin)
        log = _linker_log(linker, handle)
    except linker.nvJitLinkError as error:
        reason = _excerpt(_linker_log(linker, handle)) or error
        raise TargetError(f"{name} does not assemble for {chip}:\n\n{reason}") from None
    finally:
        linker.destroy(handle)
    return Binary(bytes(cubin), ptx, log, parse_resources(log))


def disassemble(cubin: bytes, *, lines: bool = False) -> str:
    """The SASS of a cubin. `lines` adds each instruction's source file and line as comments."""
    program = find_nvdisasm()
    if program is None:
        raise Error(
            "cannot print SASS: nvdisasm was not found. Run: pip install nvidia-cuda-nvdisasm"
        )
    with tempfile.TemporaryDirectory(prefix="warploom-") as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        command = [str(program), "--print-code", *["--print-line-info"] * lines, str(path)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        reason = done.stderr.replace(str(path), "the file").strip()
        raise Error(f"nvdisasm cannot read this cubin: {reason}")
    return done.stdout


def parse_resources(log: str) -> dict[str, Resources]:
    """Each kernel's resources, from the log of `ptxas -v`."""
    _, *pieces = re.split(r"Compiling entry function '([^']+)'", log)
    sections = dict(zip(pieces[::2], pieces[1::2], strict=True))
    messages = [line.partition(":")[2].strip() for line in log.splitlines() if "(C75" in line]

    def number(pattern: str, text: str) -> int:
        found = re.search(pattern, text)
        return int(found[1]) if found else 0

    def concerns(message: str, kernel: str) -> bool:
        named = [other for other in sections if f"'{other}'" in message]
        return kernel in named or not named

    return {
        kernel: Resources(
            registers=number(r"Used (\d+) registers", text),
            spill_bytes=number(r"(\d+) bytes spill stores", text),
            stack_bytes=number(r"(\d+) bytes stack frame", text),
            static_shared_bytes=number(r"Used .* (\d+) bytes smem", text),
            warnings=tuple(dict.fromkeys(m for m in messages if concerns(m, kernel))),
        )
        for kernel, text in sections.items()
    }


@functools.cache
def versions() -> tuple[str, str]:
    """NVRTC's and nvJitLink's. The wheels' names give them, since the libraries load slowly."""
    nvrtc, linker = map(_wheel_version, ("nvidia_cuda_nvrtc", "nvidia_nvjitlink"))
    if nvrtc is None:  # a toolkit's, then, whose libraries share one version
        _, major, minor = _library("nvrtc", "nvidia-cuda-nvrtc").nvrtcVersion()
        nvrtc = f"{major}.{minor}"
    return nvrtc, linker or nvrtc


def find_nvdisasm() -> Path | None:
    """The disassembler: the wheel's, or else the one on PATH."""
    wheels = os.pathsep.join(str(folder / "cu13" / "bin") for folder in _wheel_folders())
    found = shutil.which("nvdisasm", path=wheels) or shutil.which("nvdisasm")
    return Path(found) if found else None


def include_folders() -> list[str]:
    """Where CUDA's headers are: in the header wheels, or else in a toolkit."""
    from cuda.pathfinder import find_nvidia_header_directory

    found = [find_nvidia_header_directory(part) for part in ("cudart", "cccl")]
    if not any(folder and Path(folder, "crt").is_dir() for folder in found):
        found.append(find_nvidia_header_directory("nvcc"))
    return list(dict.fromkeys(folder for folder in found if folder))


def _wheel_folders() -> list[Path]:
    spec = importlib.util.find_spec("nvidia")
    return [Path(folder) for folder in spec.submodule_search_locations or ()] if spec else []


def _wheel_version(wheel: str) -> str | None:
    for folder in _wheel_folders():
        for name in os.listdir(folder.parent):
            if found := re.fullmatch(rf"{wheel}-(.+)\.dist-info", name):
                return found[1]
    return None


@functools.cache
def _library(module: str, wheel: str) -> Any:
    try:
        library = importlib.import_module(f"cuda.bindings.{module}")
        # The shared object is opened by the first call.
        (library.nvrtcVersion if module == "nvrtc" else library.version)()
    except (ImportError, RuntimeError, OSError) as error:
        reason = str(error).partition("\n")[0]
        raise Error(
            f"cannot compile: {module} did not load ({reason}). "
            f"Run: pip install cuda-bindings {wheel}"
        ) from None
    return library


def _run_nvrtc(source: str, name: str, flags: list[str]) -> tuple[str, bytes, str]:
    """The PTX, the cubin (empty for a virtual architecture) and the log."""
    nvrtc = _library("nvrtc", "nvidia-cuda-nvrtc")
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), os.fsencode(name), 0, [], [])

    def fetch(what: str) -> bytes:
        _, size = getattr(nvrtc, f"nvrtcGet{what}Size")(program)
        # NVRTC writes into the object, and Python shares those of under two bytes.
        buffer = bytes(size + 2)
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return buffer[:size]

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), list(map(os.fsencode, flags)))
        log = _text(fetch("ProgramLog"))
        if int(status):
            raise Error(f"{name} does not compile:\n\n{_excerpt(log) or status.name}")
        return _text(fetch("PTX")), fetch("CUBIN"), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _linker_log(linker: Any, handle: int) -> str:
    parts = []
    for which in ("error", "info"):
        buffer = bytearray(getattr(linker, f"get_{which}_log_size")(handle) + 1)
        getattr(linker, f"get_{which}_log")(handle, buffer)
        parts.append(_text(bytes(buffer)))
    return "\n".join(part for part in parts if part)


def _text(data: bytes) -> str:
    return data.replace(b"\0", b"").decode(errors="replace")


def _excerpt(log: str, most: int = 30) -> str:
    lines = [line[:300] for line in log.strip().splitlines()]
    # Warnings may fill the excerpt before the first error.
    first = next((n for n, line in enumerate(lines) if re.search(r"\b(error|fatal)\b", line)), 0)
    lines = lines[first:] if first > most // 2 else lines
    if len(lines) > most:
        lines[most:] = [f"... and {len(lines) - most} more lines"]
    return "\n".join(f"  {line}" for line in lines)
