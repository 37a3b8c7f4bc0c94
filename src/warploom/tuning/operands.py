"""Random operands for any problem, on the host or on a PyTorch device.

Operands have the logical shapes that the kernel families take, and the strides and alignment that
the problem states. The data is normal, and scaled so that the product, the bias and C are of like
size: then no term of the result can go missing unnoticed.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from warploom.ir.dtypes import DType, bf16, f32
from warploom.problems import Conv2d, Dot, Matmul, Problem
from warploom.problems.values import TMA_ALIGNMENT_BYTES

Array = Any  # a NumPy array or a PyTorch tensor
Operands = dict[str, Array]

SCALE_BLOCK = 128
MOST_SETS = 4096
_SET_ALIGNMENT_BYTES = 256


@dataclass(frozen=True, slots=True)
class _Storage:
    """Where an operand's elements lie in a buffer of its own. Everything counts elements."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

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
    match problem:
        case Matmul():
            return _matmul_storage(problem)
        case Conv2d():
            return _conv_storage(problem)
        case Dot():
            return _dot_storage(problem)


def _matmul_storage(problem: Matmul) -> dict[str, _Storage]:
    batch, m, n, k = problem.batch, problem.m, problem.n, problem.k
    rows, columns, ragged = (0, 1, 2), (0, 2, 1), problem.unaligned or ""
    a_order, b_order = (columns if flag else rows for flag in (problem.trans_a, problem.trans_b))
    storage = {
        "a": _aligned_as_stated(problem.a, (batch, m, k), a_order, "a" in ragged),
        "b": _aligned_as_stated(problem.b, (batch, k, n), b_order, "b" in ragged),
        "d": _aligned_as_stated(problem.out, (batch, m, problem.out_columns), rows, "d" in ragged),
    }
    addend = _addend_dtype(problem)
    if problem.bias:
        storage["bias"] = _dense(addend, (n,))
    if problem.residual:
        storage["c"] = replace(storage["d"], dtype=addend)
    if problem.scale_a == "block":
        k_blocks, n_blocks = -(-k // SCALE_BLOCK), -(-n // SCALE_BLOCK)
        storage["scale_a"] = _dense(f32, (batch, m, k_blocks))
        storage["scale_b"] = _dense(f32, (batch, k_blocks, n_blocks), b_order)
        return storage
    return storage | _scales(problem, (batch, m, 1), (batch, 1, n))


def _conv_storage(problem: Conv2d) -> dict[str, _Storage]:
    order = (0, 1, 2, 3) if problem.channels_last else (0, 3, 1, 2)
    image = (problem.batch, *problem.size, problem.in_channels)
    filters = (problem.out_channels, *problem.filter, problem.in_channels // problem.groups)
    result = (problem.batch, *problem.out_size, problem.out_channels)
    storage = {
        "x": _dense(problem.dtype, image, order),
        "w": _dense(problem.dtype, filters, order),
        "d": _dense(problem.out, result, order),
    }
    if problem.bias:
        storage["bias"] = _dense(_addend_dtype(problem), (problem.out_channels,))
    if problem.residual:
        storage["c"] = _dense(_addend_dtype(problem), result, order)
    return storage


def _dot_storage(problem: Dot) -> dict[str, _Storage]:
    shape, ragged = (problem.m, problem.k), problem.unaligned or ""
    storage = {
        "a": _aligned_as_stated(problem.a, shape, (0, 1), "a" in ragged),
        "b": _aligned_as_stated(problem.b, shape, (0, 1), "b" in ragged),
        "d": _dense(problem.out, (problem.m,)),
    }
    return storage | _scales(problem, (problem.m,), (problem.m,))


def _addend_dtype(problem: Matmul | Conv2d) -> DType:
    return bf16 if problem.out.is_fp8 else problem.out


def _scales(
    problem: Matmul | Dot, shape_a: tuple[int, ...], shape_b: tuple[int, ...]
) -> dict[str, _Storage]:
    modes = {"scale_a": (problem.scale_a, shape_a), "scale_b": (problem.scale_b, shape_b)}
    return {
        name: _dense(f32, shape) if mode == "row" else _Storage(f32, shape, (0,) * len(shape))
        for name, (mode, shape) in modes.items()
        if mode != "none"
    }


def _dense(
    dtype: DType, shape: tuple[int, ...], order: tuple[int, ...] | None = None, pitch: int = 1
) -> _Storage:
    """`order` lists the axes from outermost to innermost; rows are padded to `pitch` elements."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis] = step
        step = _round_up(step * max(shape[axis], 1), pitch)
    return _Storage(dtype, shape, tuple(strides))


def _aligned_as_stated(
    dtype: DType, shape: tuple[int, ...], order: tuple[int, ...], unaligned: bool
) -> _Storage:
    """Packed storage, padded or shifted where packing would not give the stated alignment."""
    pitch = TMA_ALIGNMENT_BYTES // dtype.size_bytes
    if not unaligned:
        return _dense(dtype, shape, order, pitch)
    return replace(_dense(dtype, shape, order), offset=int(shape[order[-1]] % pitch == 0))


def _round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit
