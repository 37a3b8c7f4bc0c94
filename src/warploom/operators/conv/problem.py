"""A convolution, as a value."""

from dataclasses import dataclass
from typing import ClassVar

from warploom.errors import Error
from warploom.ir.dtypes import DType, bf16
from warploom.library.problem import ACTIVATIONS, Problem, check_choice, check_sizes, check_types


@dataclass(frozen=True, slots=True)
class Conv2d(Problem):
    """A forward convolution. Pairs are (height, width); channel counts are totals over groups."""

    op: ClassVar[str] = "conv2d"

    batch: int
    size: tuple[int, int]
    in_channels: int
    out_channels: int
    filter: tuple[int, int]
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int] = (0, 0)
    dilation: tuple[int, int] = (1, 1)
    groups: int = 1
    dtype: DType = bf16
    out: DType = bf16
    channels_last: bool = True
    bias: bool = False
    activation: str | None = None
    residual: bool = False  # an array of the output's shape is added before the activation
    epilogue: str | None = None
    extra_padding: tuple[int, int] = (0, 0)  # below and to the right; padding="same" may need it

    def __post_init__(self) -> None:
        check_sizes(0, batch=self.batch)
        check_sizes(
            1, in_channels=self.in_channels, out_channels=self.out_channels, groups=self.groups
        )
        for axis, name in enumerate(("height", "width")):
            check_sizes(1, **{name: self.size[axis]}, filter=self.filter[axis])
            check_sizes(1, stride=self.stride[axis], dilation=self.dilation[axis])
            check_sizes(0, padding=min(self.padding[axis], self.extra_padding[axis]))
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
