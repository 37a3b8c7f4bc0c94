"""A module's 4-bit weight, and its form in a `state_dict`.

A model is often made, quantised or loaded on the CPU or on "meta", where no kernel can run at its
size. So these conversions are PyTorch's own calls, on whichever device the tensors are.
"""

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from warploom.errors import Error
from warploom.operators.quantized import torch_op
from warploom.operators.quantized.packing import (
    BLOCK_K,
    E2M1_VALUES,
    ROW_MULTIPLE,
    ROW_WORDS,
    SYMMETRIC_ZERO,
    Format,
    Packed,
    depth_of,
    stored_group_size,
)
from warploom.operators.quantized.reference import unpacked_codes
from warploom.operators.quantized.weight import QuantizedWeight, quantize

KERNEL_TYPES = (torch.bfloat16, torch.float16, torch.float32)


class Plain(NamedTuple):
    """One matrix in no packing: uint8 `codes` [N, K], and `scales` and `zeros` [N, groups].

    With `order`, column k here is the weight's column `order[k]`.
    """

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    order: Tensor | None = None

    def rows(self, start: int, stop: int) -> "Plain":
        zeros = None if self.zeros is None else self.zeros[start:stop]
        return Plain(self.codes[start:stop], self.scales[start:stop], zeros, self.order)

    def compressed(self, group_size: int) -> dict[str, Tensor]:
        """In compressed-tensors' `pack-quantized` or `mxfp4-pack-quantized` layout."""
        codes = self.codes
        found = {"weight_scale": self.scales.clone(memory_format=torch.contiguous_format)}
        if self.scales.dtype == torch.uint8:
            return found | {"weight_packed": codes[:, 0::2] | codes[:, 1::2] << 4}
        if self.order is not None:
            places = self.order.argsort()
            codes, found["weight_g_idx"] = codes[:, places], (places // group_size).int()
        if self.zeros is not None:
            found["weight_zero_point"] = _words(self.zeros.T).T.contiguous()
        return found | {
            "weight_packed": _words(codes),
            "weight_shape": torch.tensor(codes.shape, device="cpu"),
        }

    @staticmethod
    def joined(parts: list[Any]) -> "Plain":
        """The parts' rows, one below the other."""
        codes, scales, zeros, orders = zip(*parts, strict=True)
        all_zeros = None if zeros[0] is None else torch.cat(zeros)
        return Plain(torch.cat(codes), torch.cat(scales), all_zeros, orders[0])

    @staticmethod
    def decompressed(tensors: Mapping[str, Tensor]) -> "Plain":
        packed, scales = tensors["weight_packed"], tensors["weight_scale"]
        codes, zeros, order = _nibbles(packed), tensors.get("weight_zero_point"), None
        if zeros is not None:
            zeros = _nibbles(zeros.T).T[: len(codes)]
        if "weight_g_idx" in tensors:
            order = tensors["weight_g_idx"].argsort(stable=True).int()
            codes = codes[:, order]
        return Plain(codes, scales, zeros, order)


class PackedWeight(nn.Module):
    """The arrays of a `QuantizedWeight` as buffers, which move with a model, unsaved."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    order: Tensor | None
    typed: Tensor

    def __init__(self, weight: QuantizedWeight, dtype: torch.dtype) -> None:
        super().__init__()
        self.shape, self.format, self.group_size = weight.shape, weight.format, weight.group_size
        self._register(*weight._packed, weight._order)
        # An empty tensor, which follows the model's casts as the float weight would have.
        self.register_buffer("typed", self.codes.new_empty(0, dtype=dtype), persistent=False)

    @staticmethod
    def rounded(
        weight: Tensor, format: Format, group_size: int, zero_points: bool
    ) -> "PackedWeight":
        """As `wl.quantize` rounds it."""
        weight = weight.detach()
        if weight.is_cuda:
            return PackedWeight(
                quantize(weight, format, group_size, zero_points=zero_points), weight.dtype
            )
        matrices = weight if weight.ndim == 3 else weight[None]
        arrays = _packed(
            [_rounded(x, format, group_size, zero_points) for x in matrices], group_size
        )
        return PackedWeight(
            QuantizedWeight(weight.shape, format, group_size, Packed(*arrays[:3])), weight.dtype
        )

    @property
    def dtype(self) -> torch.dtype:
        return self.typed.dtype

    @property
    def arguments(self) -> tuple[Any, ...]:
        """As the custom operators take a weight."""
        return self.codes, self.scales, self.zeros, self.order, list(self.shape)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        if self.codes.is_cuda and dtype in KERNEL_TYPES and self.scales.dtype != torch.float64:
            return torch_op.DEQUANTIZE(*self.arguments, dtype)
        matrices = [_values(self.plain(e), self.group_size) for e in range(len(self.codes))]
        return torch.stack(matrices).to(dtype).view(self.shape)

    def plain(self, expert: int = 0) -> Plain:
        n, k = self.shape[-2:]
        repeats = math.ceil(self.group_size / stored_group_size(self.group_size, k))
        groups = math.ceil(k / self.group_size)
        scales, zeros = (
            x if x is None else x[expert, ::repeats][:groups, :n].T for x in self._tables
        )
        codes = unpacked_codes(self.codes[expert : expert + 1], n, k)[0].to(torch.uint8)
        return Plain(codes, scales, zeros, self.order)

    def stored_like(self, rows: int) -> dict[str, Tensor]:
        """Tensors with no memory, like those that so many rows are saved as."""
        k = self.shape[-1]
        codes = torch.empty(rows, k, dtype=torch.uint8, device="meta")
        groups = rows, math.ceil(k / self.group_size)
        scales, zeros = (
            x if x is None else codes.new_empty(groups, dtype=x.dtype) for x in self._tables
        )
        order = None if self.order is None else self.order.to("meta")
        return Plain(codes, scales, zeros, order).compressed(self.group_size)

    def load(self, matrices: list[Plain], assign: bool) -> None:
        """Unless `assign`, the buffers keep their memory, and so a captured graph stays right."""
        arrays = _packed(matrices, self.group_size)
        if assign:
            self._register(*arrays)
            self.typed = self.codes.new_empty(0, dtype=self.dtype)
            return
        for own, new in zip(self.arguments, arrays, strict=False):
            if own is not None:
                own.copy_(new)

    def extra_repr(self) -> str:
        return f"{self.format}, group_size={self.group_size}, zero_points={self.zeros is not None}"

    def __getstate__(self) -> dict[str, Any]:
        matrices = [
            self.plain(expert).compressed(self.group_size) for expert in range(len(self.codes))
        ]
        return super().__getstate__() | {"_buffers": {"typed": self.typed}, "compressed": matrices}

    def __setstate__(self, state: dict[str, Any]) -> None:
        matrices = [Plain.decompressed(tensors) for tensors in state.pop("compressed")]
        super().__setstate__(state)
        self.load(matrices, assign=True)

    @property
    def _tables(self) -> tuple[Any, Any]:
        return self.scales, self.zeros

    def _register(self, *arrays: Any) -> None:
        for name, array in zip(("codes", "scales", "zeros", "order"), arrays, strict=True):
            if array is not None and not isinstance(array, Tensor):
                raise Error("a layer's QuantizedWeight must be made from PyTorch tensors.")
            self.register_buffer(name, array, persistent=False)


def _rounded(weight: Tensor, format: Format, group_size: int, zero_points: bool) -> Plain:
    (n, k), wide = weight.shape, weight.float()
    groups = F.pad(wide, (0, -k % group_size)).view(n, -1, group_size)
    low, high = groups.amin(-1, True).clamp(max=0), groups.amax(-1, True).clamp(min=0)
    largest, zeros = torch.maximum(-low, high), None
    if format == "mxfp4":
        exponents = largest.view(torch.int32) >> 23 & 0xFF
        scales = torch.where(exponents == 0xFF, 0xFF, (exponents - 2).clamp(min=0)).to(torch.uint8)
        sizes, codes = groups.abs() / _powers(scales), 8 * (groups < 0)
        for lower, pair in enumerate(itertools.pairwise(E2M1_VALUES)):
            codes += sizes >= sum(pair) / 2 if lower % 2 else sizes > sum(pair) / 2
    else:
        scales = ((high - low) / 15 if zero_points else largest / 7.5).to(weight.dtype)

        def nearest(values: Tensor, zero: Any) -> Tensor:
            return ((values / scales).round().nan_to_num(0) + zero).clamp(0, 15).to(torch.uint8)

        zeros = nearest(-low, 0) if zero_points else None
        codes = nearest(groups, SYMMETRIC_ZERO if zeros is None else zeros)
    tables = (x if x is None else x[..., 0] for x in (scales, zeros))
    return Plain(codes.flatten(1)[:, :k].to(torch.uint8), *tables)


def _values(matrix: Plain, group_size: int) -> Tensor:
    codes = matrix.codes.int()
    group = torch.arange(codes.shape[1], device=codes.device) // group_size
    if matrix.scales.dtype == torch.uint8:
        sizes = torch.tensor(E2M1_VALUES, device=codes.device)
        return torch.cat([sizes, -sizes])[codes] * _powers(matrix.scales)[:, group]
    zeros = SYMMETRIC_ZERO if matrix.zeros is None else matrix.zeros[:, group]
    values = (codes - zeros).float() * matrix.scales[:, group]
    return values if matrix.order is None else values[:, matrix.order.argsort()]


def _powers(exponents: Tensor) -> Tensor:
    return exponents.view(torch.float8_e8m0fnu).float()


def _packed(matrices: list[Plain], group_size: int) -> tuple[Any, ...]:
    """The codes, scales, zero points and order of a `QuantizedWeight`."""
    (n, k), device = matrices[0].codes.shape, matrices[0].codes.device
    size, blocks = stored_group_size(group_size, k), math.ceil(k / BLOCK_K)
    word = torch.arange(ROW_WORDS, device=device)
    depths = torch.stack([depth_of(word, nibble) for nibble in range(8)], -1).flatten()

    def codes(matrix: Plain) -> Tensor:
        padded = F.pad(matrix.codes, (0, -k % BLOCK_K, 0, -n % ROW_MULTIPLE))
        return _words(padded.view(-1, blocks, BLOCK_K)[..., depths]).transpose(0, 1)

    def table(by_row: Tensor) -> Tensor:
        ours = by_row.repeat_interleave(math.ceil(group_size / size), 1)[:, : math.ceil(k / size)]
        return F.pad(ours, (0, blocks * BLOCK_K // size - ours.shape[1], 0, -n % ROW_MULTIPLE)).T

    def stacked(arrays: Any) -> Tensor:
        return torch.stack(list(arrays)).contiguous()

    zeros = [table(x.zeros) for x in matrices if x.zeros is not None]
    scales = stacked(table(x.scales) for x in matrices)
    return (
        stacked(map(codes, matrices)),
        scales,
        stacked(zeros) if zeros else None,
        matrices[0].order,
    )


def _words(nibbles: Tensor) -> Tensor:
    """Each 8 along the last axis as an int32, the first in the lowest bits."""
    padded = F.pad(nibbles, (0, -nibbles.shape[-1] % 8))
    pairs = padded[..., 0::2] | padded[..., 1::2] << 4
    return pairs.flatten().view(torch.int32).view(*pairs.shape[:-1], -1)


def _nibbles(packed: Tensor) -> Tensor:
    pairs = packed.contiguous().flatten().view(torch.uint8).view(len(packed), -1)
    return torch.stack([pairs & 0xF, pairs >> 4], -1).flatten(1)
