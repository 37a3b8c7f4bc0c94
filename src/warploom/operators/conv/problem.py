"""A convolution, as a value."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

import numpy as np

from warploom.errors import Error
from warploom.ir.dtypes import DType, bf16
from warploom.library import ACTIVATIONS, Distribution, Problem, Strided
from warploom.library.operands import dense
from warploom.library.problem import (
    Pair,
    check_choice,
    check_sizes,
    shrunk,
    spell_option,
)
from warploom.operators.matmul.factors import (
    REDUCED_SIZES,
    check_types,
    draw_terms,
    epilogue_words,
    usual_output,
)


@dataclass(frozen=True)
class Conv2d(Problem):
    """A forward convolution. Pairs are (height, width); channel counts are totals over groups."""

    op = "conv2d"
    sizes = ("batch", "in_channels", "out_channels")
    outputs: ClassVar[tuple[str, ...]] = ("d",)
    weights: ClassVar[str | None] = "w"

    batch: int
    size: Pair
    in_channels: int
    out_channels: int
    filter: Pair
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1
    dtype: DType = bf16
    out: DType = bf16
    channels_last: bool = True
    bias: bool = False
    activation: str | None = None
    residual: bool = False  # an array of the output's shape is added before the activation
    epilogue: str | None = None
    extra_padding: Pair = (0, 0)  # below and to the right; padding="same" may need it

    def __post_init__(self) -> None:
        check_sizes(0, batch=self.batch)
        check_sizes(
            1, in_channels=self.in_channels, out_channels=self.out_channels, groups=self.groups
        )
        for axis, name in enumerate(("height", "width")):
            check_sizes(1, **{name: self.size[axis]}, filter=self.filter[axis])
            check_sizes(1, stride=self.stride[axis], dilation=self.dilation[axis])
            check_sizes(0, padding=self.padding[axis] + min(self.extra_padding[axis], 0))
            check_sizes(1, **{f"padded_{name}": self._padded_size(axis)})
        check_types(self.dtype, self.dtype, self.out)
        check_choice("activation", self.activation, (None, *ACTIVATIONS))
        if self.in_channels % self.groups or self.out_channels % self.groups:
            raise Error(
                f"groups={self.groups} must divide both the {self.in_channels} input channels "
                f"and the {self.out_channels} output channels."
            )
        if min(self.out_size) < 1:
            raise Error(
                f"a {self.filter} filter with dilation {self.dilation} does not fit in an input "
                f"of {self.size} with padding {self.padding}."
            )
        check_sizes(0, output_pixels=self.batch * self.out_size[0] * self.out_size[1])

    @property
    def out_size(self) -> tuple[int, int]:
        def along(axis: int) -> int:
            window = self.dilation[axis] * (self.filter[axis] - 1) + 1
            return (self._padded_size(axis) - window) // self.stride[axis] + 1

        return along(0), along(1)

    def _padded_size(self, axis: int) -> int:
        return self.size[axis] + 2 * self.padding[axis] + self.extra_padding[axis]

    @property
    def gemm_sizes(self) -> tuple[int, int, int]:
        """The m, n and k of one group's implicit GEMM."""
        pixels = self.batch * self.out_size[0] * self.out_size[1]
        depth = self.filter[0] * self.filter[1] * self.in_channels // self.groups
        return pixels, self.out_channels // self.groups, depth

    @property
    def flops(self) -> int:
        m, n, k = self.gemm_sizes
        return 2 * self.groups * m * n * k

    @property
    def bytes_moved(self) -> int:
        pixels, _, depth = self.gemm_sizes
        image = self.batch * self.size[0] * self.size[1] * self.in_channels
        inputs = (image + self.out_channels * depth) * self.dtype.size_bytes
        return inputs + pixels * self.out_channels * self.out.size_bytes * (1 + self.residual)

    def operands(self) -> dict[str, Strided]:
        order = (0, 1, 2, 3) if self.channels_last else (0, 3, 1, 2)
        filters = (self.out_channels, *self.filter, self.in_channels // self.groups)
        result, addend = (self.batch, *self.out_size, self.out_channels), usual_output(self.out)
        operands = [
            dense("x", self.dtype, (self.batch, *self.size, self.in_channels), order),
            dense("w", self.dtype, filters, order),
            dense("d", self.out, result, order),
        ]
        if self.bias:
            operands.append(Strided.packed("bias", addend, self.out_channels))
        if self.residual:
            operands.append(dense("c", addend, result, order))
        return {operand.base: operand for operand in operands}

    def draw(self, random: np.random.Generator) -> dict[str, Distribution | np.ndarray]:
        return draw_terms(self.gemm_sizes[2], self.dtype, "xw")

    def words(self) -> Sequence[object]:
        changed = self.changed_fields()
        geometry = "stride", "padding", "extra_padding", "dilation", "groups"
        return [
            f"{self.batch}x{self.size[0]}x{self.size[1]}x{self.in_channels}",
            f"to {self.out_channels}",
            f"filter={self.filter[0]}x{self.filter[1]}",
            *(spell_option(name, changed[name]) for name in geometry if name in changed),
            self.dtype,
            self.out != self.dtype and f"out={self.out}",
            not self.channels_last and "nchw",
            *epilogue_words(self),
        ]

    def spell_sizes(self) -> str:
        return (
            f"batch={self.batch} size={self.size[0]}x{self.size[1]} in={self.in_channels} "
            f"out={self.out_channels} filter={self.filter[0]}x{self.filter[1]}"
        )

    @classmethod
    def columns(cls) -> dict[str, Any]:
        columns = super().columns() | {"out_dtype": DType, "layout": Literal["nhwc", "nchw"]}
        del columns["out"], columns["channels_last"]
        return columns

    @classmethod
    def from_cells(cls, cells: dict[str, Any]) -> Self:
        out = cells.pop("out_dtype", usual_output(cells.get("dtype", bf16)))
        return cls(channels_last=cells.pop("layout", "nhwc") == "nhwc", out=out, **cells)

    def cells(self) -> dict[str, Any]:
        cells = {name: cell for name, cell in super().cells().items() if name in self.columns()}
        if self.out != usual_output(self.dtype):
            cells["out_dtype"] = self.out
        layout = "nhwc" if self.channels_last else "nchw"
        return cells | {"stride": self.stride, "padding": self.padding, "layout": layout}

    @classmethod
    def coordinates(cls, fields: Mapping[str, Any]) -> tuple[int, ...]:
        pixels = fields["batch"] * fields["size"][0] * fields["size"][1]
        return pixels, fields["out_channels"], fields["in_channels"]

    def is_like(self, other: Self) -> bool:
        def kind(p: Conv2d) -> object:
            return p.dtype.size_bytes, p.filter, p.stride, p.dilation, p.groups, p.channels_last

        return kind(self) == kind(other)

    def reductions(self) -> Iterator[Self]:
        groups, taps = min(self.groups, 2), self.filter[0] * self.filter[1]
        for depth, width in REDUCED_SIZES:
            channels = max(64, depth // taps // 64 * 64)
            height, breadth = (
                min(size, dilation * (extent - 1) + 1 + stride * width // 24)
                for size, extent, stride, dilation in zip(
                    self.size, self.filter, self.stride, self.dilation, strict=True
                )
            )
            yield replace(
                self,
                batch=min(self.batch, 2),
                size=(height, breadth),
                groups=groups,
                in_channels=groups * shrunk(self.in_channels // self.groups, channels),
                out_channels=groups * shrunk(self.out_channels // self.groups, width),
            )
        # Some kernels need the image as it is, or pixels enough for a deep split.
        for batch in 1, 4, 16:
            yield replace(self, batch=min(self.batch, batch))
