"""CUDA C++ to PTX to cubin to SASS, with neither a GPU nor a CUDA toolkit.

NVIDIA's libraries are loaded on first use, and release the GIL, so threads compile in parallel.
They are opened by path: by name, the loader would answer with any release that the process holds.
"""

import ctypes
import functools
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

_CUDA_MAJOR = 13
_WHEELS = {"nvrtc": "nvidia-cuda-nvrtc", "nvJitLink": "nvidia-nvjitlink"}
_PTX_INPUT = 2  # NVJITLINK_INPUT_PTX


@dataclass(frozen=True, slots=True)
class Resources:
    """What the assembler says of one kernel.

    `warnings` holds its C75xx messages, each of which means that it gave up speed: wgmma was
    serialised, or setmaxnreg ignored.
    """

    registers: int
    spill_bytes: int = 0
    stack_bytes: int = 0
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
    linker, handle = _library("nvJitLink"), ctypes.c_void_p()
    flags = [f"-arch={chip}", "-lineinfo", "-no-cache", "-Xptxas=-v"]
    if opt_level is not None:
        flags.append(f"-Xptxas=-O{opt_level}")  # the linker's own -O knows only 0 and 3
    try:
        if linker.nvJitLinkCreate(ctypes.byref(handle), len(flags), _c_strings(flags)):
            raise TargetError(f"the assembler does not accept {' '.join(flags)}.")
        data = ptx.encode()
        source = _PTX_INPUT, data, ctypes.c_size_t(len(data)), os.fsencode(name)
        status = linker.nvJitLinkAddData(handle, *source) or linker.nvJitLinkComplete(handle)
        logs = (_fetch(linker, f"nvJitLinkGet{which}Log", handle) for which in ("Error", "Info"))
        log = "\n".join(filter(None, map(_text, logs)))
        if status:
            reason = _excerpt(log) or f"nvJitLink's error {status}"
            raise TargetError(f"{name} does not assemble for {chip}:\n\n{reason}")
        cubin = _fetch(linker, "nvJitLinkGetLinkedCubin", handle)
    finally:
        if handle:
            linker.nvJitLinkDestroy(ctypes.byref(handle))
    return Binary(cubin, ptx, log, parse_resources(log))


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
            warnings=tuple(dict.fromkeys(m for m in messages if concerns(m, kernel))),
        )
        for kernel, text in sections.items()
    }


@functools.cache
def versions() -> tuple[str, str]:
    """NVRTC's and nvJitLink's. The wheels' names give them, since the libraries load slowly."""
    nvrtc, linker = (_wheel_version(name) or _reported_version(name) for name in _WHEELS)
    return nvrtc, linker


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


def _wheel_library(name: str) -> Path | None:
    paths = (folder / "cu13" / "lib" / f"lib{name}.so.{_CUDA_MAJOR}" for folder in _wheel_folders())
    return next((path for path in paths if path.exists()), None)


def _wheel_version(name: str) -> str | None:
    """The release of the wheel that `_library` would open."""
    if path := _wheel_library(name):
        for entry in os.listdir(path.parents[3]):
            if found := re.fullmatch(rf"{_WHEELS[name].replace('-', '_')}-(.+)\.dist-info", entry):
                return found[1]
    return None


def _reported_version(name: str) -> str:
    major, minor = ctypes.c_int(), ctypes.c_int()
    getattr(_library(name), f"{name}Version")(ctypes.byref(major), ctypes.byref(minor))
    return f"{major.value}.{minor.value}"


@functools.cache
def _library(name: str) -> Any:
    """The wheel's library, or else a toolkit's."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    advice = f"Run: pip install '{_WHEELS[name]}=={_CUDA_MAJOR}.*'"
    try:
        path = str(_wheel_library(name) or load_nvidia_dynamic_lib(name).abs_path)
        # NVRTC opens its builtins by name, and release 13.0 does not look beside itself.
        for builtins in Path(path).parent.glob(f"lib{name}-builtins.so.{_CUDA_MAJOR}.*"):
            ctypes.CDLL(str(builtins))
        library = ctypes.CDLL(path)
    except (RuntimeError, OSError) as error:
        reason = str(error).partition("\n")[0]
        raise Error(f"cannot compile: {name} did not load ({reason}). {advice}") from None
    if f".so.{_CUDA_MAJOR}" not in os.path.basename(path):
        raise Error(f"cannot compile with {path}, which is not of CUDA {_CUDA_MAJOR}. {advice}")
    return library


def _run_nvrtc(source: str, name: str, flags: list[str]) -> tuple[str, bytes, str]:
    """The PTX, the cubin (empty for a virtual architecture) and the log."""
    nvrtc, program = _library("nvrtc"), ctypes.c_void_p()
    no_headers = 0, None, None
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), os.fsencode(name), *no_headers)
    try:
        status = nvrtc.nvrtcCompileProgram(program, len(flags), _c_strings(flags))
        log = _text(_fetch(nvrtc, "nvrtcGetProgramLog", program))
        if status:
            reason = _excerpt(log) or f"NVRTC's error {status}"
            raise Error(f"{name} does not compile:\n\n{reason}")
        ptx, cubin = (_fetch(nvrtc, f"nvrtcGet{what}", program) for what in ("PTX", "CUBIN"))
        return _text(ptx), cubin, log
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def _c_strings(words: Sequence[str]) -> Any:
    return (ctypes.c_char_p * len(words))(*map(os.fsencode, words))


def _fetch(library: Any, getter: str, handle: ctypes.c_void_p) -> bytes:
    """Both libraries hand out a result in two calls: one for its size, one that copies it."""
    size = ctypes.c_size_t()
    library[f"{getter}Size"](handle, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value + 1)
    library[getter](handle, buffer)
    return buffer.raw[: size.value]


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
