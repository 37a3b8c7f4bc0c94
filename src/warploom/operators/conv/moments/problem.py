"""A convolution with the moments of its result, as a value."""

from dataclasses import dataclass

from warploom.errors import Error
from warploom.ir.dtypes import f32
from warploom.library import HALVES, Strided
from warploom.library.problem import check_choice, check_sizes
from warploom.operators.conv.problem import Conv2d


@dataclass(frozen=True)
class ConvMoments(Conv2d):
    """`mean` and `variance` are over the pixels of `d` as it is stored, with no correction."""

    op = "conv2d_moments"
    outputs = ("d", "mean", "variance")
    weights = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("dtype", self.dtype, HALVES)
        check_sizes(1, batch=self.batch)
        if self.activation or self.residual or self.epilogue or self.out != self.dtype:
            raise Error(f"{self.op} has no activation, residual, epilogue or other output type.")
        if self.groups > 1 or not self.channels_last or self.out_channels % 8:
            raise Error(f"{self.op} takes channels-last images, one group, and filters in eights.")

    def operands(self) -> dict[str, Strided]:
        moments = {name: Strided.packed(name, f32, self.out_channels) for name in self.outputs[1:]}
        return super().operands() | moments
