"""Random operands for any problem, on the host or on a PyTorch device.

Operands have the logical shapes that the kernel families take, and the strides and alignment that
the problem states. The data is normal, and scaled so that the product, the bias and C are of like
size: then no term of the result can go missing unnoticed.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from warploom.ir.dtypes import DType
from warploom.library import Problem
from warploom.library.problem import TMA_ALIGNMENT_BYTES
from warploom.operators.conv.problem import Conv2d
from warploom.operators.matmul.operands import packed_operands

Array = Any  # a NumPy array or a PyTorch tensor
Operands = dict[str, Array]

MOST_SETS = 4096
_SET_ALIGNMENT_BYTES = 256


@dataclass(frozen=True, slots=True)
class _Storage:
    """Where an operand's elements lie in a buffer of its own. Everything counts elements."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @property
    def length(self) -> int:
        """The buffer's length, rounded up so that buffers laid end to end are aligned alike."""
        reach = sum(max(n - 1, 0) * step for n, step in zip(self.shape, self.strides, strict=True))
        return _round_up(self.offset + reach + 1, _SET_ALIGNMENT_BYTES // self.dtype.size_bytes)


def host_operands(problem: Problem, seed: int = 0) -> Operands:
    """One set of NumPy operands. The output, "d", is full of NaN."""
    random = np.random.default_rng(seed)
    operands = {}
    for name, storage in _storage(problem).items():
        if name == "d":
            values = np.full(storage.length, np.nan)
        elif name.startswith("scale"):
            values = random.uniform(0.5, 1.5, storage.length)
        else:
            values = random.normal(0, _deviation(problem, name), storage.length)
        # A plain buffer keeps ml_dtypes' types, which `as_strided` loses.
        buffer, size = values.astype(storage.dtype.numpy), storage.dtype.size_bytes
        strides = [step * size for step in storage.strides]
        operands[name] = np.ndarray(
            storage.shape, buffer.dtype, buffer.view(np.uint8), storage.offset * size, strides
        )
    return operands


def rotating_operands(
    problem: Problem,
    device: Any = "cuda",
    *,
    cover_bytes: int | None = None,
    most_sets: int = MOST_SETS,
    seed: int = 0,
) -> list[Operands]:
    """Sets of PyTorch operands, at distinct addresses, that together cover `cover_bytes`.

    The default is twice the device's L2, so that a call finds nothing of its own there. There is
    at least one set and at most `most_sets`. The outputs are uninitialised.
    """
    import torch

    device = torch.device(device)
    if cover_bytes is None:
        on_gpu = device.type == "cuda"
        cover_bytes = 2 * torch.cuda.get_device_properties(device).L2_cache_size if on_gpu else 0
    count = max(1, min(most_sets, -(-cover_bytes // max(problem.bytes_moved, 1))))
    generator = torch.Generator(device).manual_seed(seed)
    columns = {}
    for name, storage in _storage(problem).items():
        dtype = torch_dtype(storage.dtype)
        # One allocation and one fill serve every set. PyTorch cannot draw FP8 directly.
        drawn = torch.bfloat16 if storage.dtype.is_fp8 and name != "d" else dtype
        buffer = torch.empty(count * storage.length, dtype=drawn, device=device)
        if name.startswith("scale"):
            buffer.uniform_(0.5, 1.5, generator=generator)
        elif name != "d":
            buffer.normal_(0, _deviation(problem, name), generator=generator)
        shape, strides = (count, *storage.shape), (storage.length, *storage.strides)
        columns[name] = buffer.to(dtype).as_strided(shape, strides, storage.offset).unbind()
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def torch_dtype(dtype: DType) -> Any:
    import torch

    return getattr(torch, dtype.long_name)


def depth_of(problem: Problem) -> int:
    """How many products each output sums."""
    return problem.gemm_sizes[2] if isinstance(problem, Conv2d) else problem.k


def input_dtype(problem: Problem) -> DType:
    return problem.dtype if isinstance(problem, Conv2d) else problem.a


def _deviation(problem: Problem, name: str) -> float:
    depth = max(depth_of(problem), 1)
    factor = depth**-0.25  # gives sums near 1, where the activations bend
    if input_dtype(problem).is_fp8:
        factor = max(factor, 0.25)  # any smaller, and much of e4m3 would be subnormal
    return factor**2 * math.sqrt(depth) if name in ("bias", "c") else factor


def _storage(problem: Problem) -> dict[str, _Storage]:
    """The layout that the families plan for. One that is stated to be unaligned starts late."""
    return {
        name: _Storage(x.dtype, x.shape, x.strides, int(x.alignment_bytes < TMA_ALIGNMENT_BYTES))
        for name, x in packed_operands(problem).items()
    }


def _round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit
