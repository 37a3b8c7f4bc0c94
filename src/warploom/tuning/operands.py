"""Random operands for any problem, on the host or on a PyTorch device.

They have the shapes, strides and alignment of `problem.operands()`, and the values that the problem
says how to draw.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from warploom.ir.dtypes import DType
from warploom.library import Distribution, Normal, Problem, Uniform
from warploom.library.problem import TMA_ALIGNMENT_BYTES
from warploom.library.reference import Operands, poison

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
    """One set of NumPy operands. The outputs are poisoned."""
    random, operands = np.random.default_rng(seed), {}
    recipes = problem.draw(random)
    for name, storage in _storage(problem).items():
        match recipe := recipes.get(name, Normal()):
            case Normal(deviation, mean) if name not in problem.outputs:
                values = random.normal(mean, deviation, storage.length)
            case Uniform(low, high):
                values = random.uniform(low, high, storage.length)
            case _:
                values = np.zeros(storage.length)
        values = values if storage.dtype.is_float else np.floor(values)
        # A plain buffer keeps ml_dtypes' types, which `as_strided` loses.
        buffer, size = values.astype(storage.dtype.numpy), storage.dtype.size_bytes
        if name in problem.outputs:
            poison(buffer)
        strides = [step * size for step in storage.strides]
        operands[name] = np.ndarray(
            storage.shape, buffer.dtype, buffer.view(np.uint8), storage.offset * size, strides
        )
        if isinstance(recipe, np.ndarray):
            operands[name][...] = recipe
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
    recipes, columns = problem.draw(np.random.default_rng(seed)), {}
    for name, storage in _storage(problem).items():
        # One allocation and one fill serve every set.
        dtype, recipe = getattr(torch, storage.dtype.long_name), recipes.get(name, Normal())
        buffer = torch.empty(count * storage.length, dtype=dtype, device=device)
        shape, strides = (count, *storage.shape), (storage.length, *storage.strides)
        sets = buffer.as_strided(shape, strides, storage.offset)
        if isinstance(recipe, np.ndarray):
            sets.copy_(torch.from_numpy(recipe))
        elif name not in problem.outputs:
            _fill(buffer, recipe, generator)
        columns[name] = sets.unbind()
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _fill(buffer: Any, distribution: Distribution, generator: Any) -> None:
    is_fp8 = buffer.is_floating_point() and buffer.itemsize == 1  # which PyTorch cannot draw
    drawn = buffer.bfloat16() if is_fp8 else buffer
    match distribution:
        case Normal(deviation, mean):
            drawn.normal_(mean, deviation, generator=generator)
        case Uniform(low, high) if buffer.is_floating_point():
            drawn.uniform_(low, high, generator=generator)
        case Uniform(low, high):
            drawn.random_(int(low), int(high), generator=generator)
    buffer.copy_(drawn)


def _storage(problem: Problem) -> dict[str, _Storage]:
    """The layout that the families plan for. One that is stated to be unaligned starts late."""
    return {
        name: _Storage(x.dtype, x.shape, x.strides, int(x.alignment_bytes < TMA_ALIGNMENT_BYTES))
        for name, x in problem.operands().items()
    }


def _round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit
