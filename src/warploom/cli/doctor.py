"""`warploom doctor`: what is installed, what is missing, and how to mend it."""

import importlib.util
import platform
import runpy
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Literal

import typer

from warploom import dispatch, runtime
from warploom.cli.terminal import out
from warploom.errors import Error
from warploom.runtime import cache, driver, toolchain

_PROBE = 'extern "C" __global__ void probe(float* x) { x[threadIdx.x] += 1; }'
_HEADER_PROBE = "#include <cuda_fp8.h>\n__global__ void probe(__nv_fp8_e4m3* x) { x[0] = x[1]; }"
_HEADER_WHEELS = "nvidia-cuda-runtime nvidia-cuda-cccl nvidia-cuda-crt"
_HOPPER = (9, 0)

Status = Literal["ok", "absent", "broken"]
_STYLES = {"ok": "green", "absent": "yellow", "broken": "red"}


@dataclass(frozen=True, slots=True)
class _Finding:
    """`absent` is something optional that is not here; `broken` stops Warploom from working."""

    status: Status
    topic: str
    text: str


def doctor() -> None:
    """Say what is installed, what is missing and how to mend it. Exits 1 if a part is broken."""
    broken = False
    for finding in _examine():
        out.print(f"{finding.status:<8}", style=_STYLES[finding.status], end="")
        out.print(f"{finding.topic:<14}{' '.join(finding.text.split())}")
        broken |= finding.status == "broken"
    if broken:
        raise typer.Exit(1)


def _examine() -> Iterator[_Finding]:
    python = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    yield _Finding("ok", "Warploom", f"{_version('warploom')}, {python}")
    yield _attempt("compiler", _compiler)
    yield _attempt("assembler", _assembler)
    yield _attempt("disassembler", _disassembler)
    yield _attempt("CUDA headers", _headers)
    yield _package("islpy", "islpy", "broken", "wl.Schedule", "islpy")
    yield from _gpus()
    yield _torch()
    yield _package("dask", "distributed", "absent", "tuning on a cluster", "'warploom[cluster]'")
    yield _cache()
    yield _attempt("tuning", _tuning)


def _attempt(topic: str, probe: Callable[[], str]) -> _Finding:
    try:
        return _Finding("ok", topic, probe())
    except Error as error:
        return _Finding("broken", topic, str(error))


def _compiler() -> str:
    toolchain.compile_cuda(_PROBE, "sm_90a")
    return f"NVRTC {toolchain.versions()[0]} compiles for sm_90a"


def _assembler() -> str:
    toolchain.compile_cuda(_PROBE, "sm_90a", ptx_version=(8, 0))
    return f"nvJitLink {toolchain.versions()[1]} assembles a named PTX version"


def _disassembler() -> str:
    toolchain.disassemble(toolchain.compile_cuda(_PROBE, "sm_90a").cubin)
    return str(toolchain.find_nvdisasm())


def _headers() -> str:
    try:
        toolchain.compile_cuda(_HEADER_PROBE, "sm_90a", headers=True)
    except Error:
        raise Error(
            "a file that includes cuda_fp8.h does not compile, so `warploom explain` cannot read "
            f"such files. Run: pip install {_HEADER_WHEELS}"
        ) from None
    return toolchain.include_folders()[0]


def _gpus() -> Iterator[_Finding]:
    fault = driver.fault()
    if fault:
        without = "Compiling, simulating and predicted tuning need no GPU."
        yield _Finding("absent", "GPU", f"{fault} {without}")
        return
    yield _Finding("ok", "driver", f"supports CUDA {driver.version()}")
    for device in range(runtime.device_count()):
        card = runtime.card(device)
        text = f"{card}: {card.sms} SMs, {card.l2_bytes >> 20} MiB of L2"
        if card.capability != _HOPPER:
            text += ". Not a Hopper card, so the wgmma kernels cannot run on it"
        try:
            with runtime.on_device(device):
                driver.call("cuCtxSynchronize")
        except Error as error:
            yield _Finding("broken", "GPU", f"{text}. {error} See nvidia-smi for who holds it.")
        else:
            yield _Finding("ok", "GPU", text)


def _torch() -> _Finding:
    needed_for = "warploom.torch, `warploom bench` and measured tuning"
    finding = _package("PyTorch", "torch", "absent", needed_for, "'warploom[torch]'")
    if finding.status == "ok" and (cuda := _torch_cuda()) and not cuda.startswith("13."):
        text = (
            f"{finding.text} is built for CUDA {cuda}, and needs NVIDIA packages that conflict "
            "with Warploom's. Install a PyTorch that is built for CUDA 13."
        )
        return _Finding("broken", "PyTorch", text)
    if finding.text.endswith("+cpu") and runtime.device_count():
        text = f"{finding.text} cannot use the GPU. Install a CUDA build for {needed_for}."
        return _Finding("absent", "PyTorch", text)
    return finding


def _torch_cuda() -> str | None:
    """The CUDA release that PyTorch was built for. Importing it would take seconds, or fail."""
    spec = importlib.util.find_spec("torch")
    assert spec is not None and spec.origin is not None
    return runpy.run_path(str(Path(spec.origin).with_name("version.py"))).get("cuda")


def _package(topic: str, module: str, lack: Status, needed_for: str, install: str) -> _Finding:
    if importlib.util.find_spec(module) is None:
        return _Finding(lack, topic, f"needed for {needed_for}. Run: pip install {install}")
    return _Finding("ok", topic, _version(module))


def _cache() -> _Finding:
    folder = cache.folder()
    sizes = [facts.st_size for facts in cache.entries().values()]
    text = f"{folder}: {len(sizes)} entries, {sum(sizes) / 2**20:.1f} MiB"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        advice = "so new kernels compile in each process. Set WARPLOOM_CACHE to a writable folder."
        return _Finding("absent", "kernel cache", f"{text}. {error.strerror}, {advice}")
    return _Finding("ok", "kernel cache", text)


def _tuning() -> str:
    dispatch.current()  # reads every table, and refuses a damaged one
    folders = ", ".join(map(str, dispatch.tuning_folders()))
    return folders or "WARPLOOM_TUNING is not set, so the shipped tables and the cost model choose"


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "(version unknown)"
