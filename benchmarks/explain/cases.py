"""Kernels whose bottleneck is known, each with a twin in which that alone is mended."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import warploom as wl

HERE = Path(__file__).parent
SMS = 132
MI = 1 << 20


@dataclass(frozen=True)
class Run:
    """One launch. `work` is how many times the case's work it does."""

    kernel: str
    grid: int | tuple[int, ...]
    block: int | tuple[int, ...]
    arguments: tuple[Any, ...]
    shared_bytes: int = 0
    work: int = 1

    def explain(self, file: str, **options: Any) -> Any:
        launch = {"grid": self.grid, "block": self.block, "shared_bytes": self.shared_bytes}
        return wl.explain(f"{HERE / file}:{self.kernel}", *self.arguments, **launch, **options)


@dataclass(frozen=True)
class Case:
    cause: str
    slow: Run
    mended: Run


def twins(cause: str, kernel: str, grid: Any, block: Any, *arguments: Any) -> Case:
    """A case whose two kernels are launched alike."""
    slow, mended = (Run(name, grid, block, arguments) for name in (kernel, f"{kernel}_mended"))
    return Case(cause, slow, mended)


def floats(*shape: int) -> Any:
    return wl.tensor(wl.f32, *shape)


_ROWS = floats(8192, 4096)
_SCALED = floats(32 * MI), floats(32 * MI), 1.5
_ITERATED = floats((SMS + 1) * 4096), floats((SMS + 1) * 4096), 2000

KNOWN = [
    Case(
        "bandwidth",
        Run("add_float", 32768, 256, (floats(32 * MI),) * 3),
        Run("add_float_mended", 16384, 256, (wl.tensor(wl.bf16, 32 * MI),) * 3),
    ),
    Case(
        "bandwidth",
        Run("row_sums", 1024, 256, (_ROWS, _ROWS, floats(8192), 1024)),
        Run("row_sums_mended", 1024, 256, (_ROWS, floats(8192), floats(8192), 1024)),
    ),
    twins("conversion", "smooth", 8192, 256, floats(8 * MI), floats(8 * MI), 16),
    twins("conversion", "quantise", 16384, 256, floats(16 * MI), floats(4 * MI), 3.0),
    Case(
        "narrow loads",
        Run("mask_bytes", 65536, 1024, (wl.tensor(wl.u8, 64 * MI),) * 3),
        Run("mask_bytes_mended", 4096, 1024, (wl.tensor(wl.u8, 64 * MI),) * 3),
    ),
    twins(
        "narrow loads", "fp8_norms", 4096, 256, wl.tensor(wl.e4m3, 32768, 4096), floats(32768), 4096
    ),
    twins("bank conflicts", "polynomials", 4096, 256, floats(32, 31), *[floats(4 * MI)] * 2),
    twins("spills", "moments", 2112, 256, floats(16, 2112, 1024), floats(2112, 256), 16),
    Case(
        "occupancy",
        Run("scale", 8192, 128, _SCALED, shared_bytes=160 << 10),
        Run("scale", 8192, 128, _SCALED),
    ),
    Case(
        "ragged wave",
        Run("iterate", SMS + 1, 1024, _ITERATED),
        Run("iterate", 8 * (SMS + 1), 128, _ITERATED),
    ),
    Case(
        "launch cost",
        Run("relu", 4, 256, (floats(4096),) * 2),
        Run("relu", 256, 256, (floats(64, 4096),) * 2, work=64),
    ),
    twins(
        "tensor pipe", "multiply", 8 * SMS, 128,
        wl.tensor(wl.f16, 8 * SMS, 1024), floats(8 * SMS, 512), 4096,
    ),
]  # fmt: skip

_LOGITS = floats(4096, 8192), floats(4096, 8192), 2048
_BODIES = floats(36 * 1024, 4), floats(36 * 1024), 2048

HELD_OUT = [
    twins("bank conflicts", "transpose", (128, 128), (32, 8), *[floats(4096, 4096)] * 2, 4096),
    twins("narrow loads", "gated", 8 * SMS, 256, *[wl.tensor(wl.bf16, 32 * MI)] * 3, 32 * MI),
    twins("spills", "filter", 2048, 256, *[floats(64, 2048 * 256)] * 2, 64),
    Case(
        "occupancy",
        Run("softmax", 4096, 32, _LOGITS, shared_bytes=32 << 10),
        Run("softmax", 4096, 256, _LOGITS, shared_bytes=32 << 10),
    ),
    Case("ragged wave", Run("potentials", 36, 1024, _BODIES), Run("potentials", 576, 64, _BODIES)),
    twins(
        "conversion", "nibbles", 2048, 256, wl.tensor(wl.u8, 16384, 8192), floats(2048, 256), 512
    ),
]

SETS = {"known.cu": KNOWN, "held_out.cu": HELD_OUT}
