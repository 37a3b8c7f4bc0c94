"""A GEMM and a convolution as one thing: a batch of products, element by element.

These kernel parameters say what each operator means on any strides.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from warploom import lang
from warploom.ir.dtypes import f32
from warploom.lang import Value
from warploom.library.plan import Scalar, Strided
from warploom.operators.conv.problem import Conv2d
from warploom.operators.matmul.kernels import joined
from warploom.operators.matmul.problem import Matmul
from warploom.tile.epilogue import Epilogue, EpilogueOperands
from warploom.tile.indexing import Divisor, within
from warploom.tile.mainloop import BlockScales
from warploom.tile.spec import SCALE_BLOCK, Accumulation

Factor = Literal["a", "b"]


class ProductSizes(NamedTuple):
    batches: Any
    m: Any
    n: Any
    k: Any

    @staticmethod
    def of(problem: Matmul | Conv2d) -> "ProductSizes":
        if isinstance(problem, Conv2d):
            return ProductSizes(problem.groups, *problem.gemm_sizes)
        return ProductSizes(problem.batch, problem.m, problem.n, problem.k)


class ImplicitGemm(NamedTuple):
    """A convolution's geometry. A batch is a group, a row is an output pixel, and k runs over
    (filter row, filter column, channel). Pairs are (y, x), and channels are those of one group."""

    filter_width: Divisor
    channels: Divisor
    out_height: Divisor
    out_width: Divisor
    stride: tuple[Any, Any]
    dilation: tuple[Any, Any]
    padding: tuple[Any, Any]
    out_channels: Any

    @staticmethod
    def of(conv: Conv2d, channels: int) -> "ImplicitGemm":
        divisors: Any = map(Divisor.of, (conv.filter[1], channels, *conv.out_size))
        geometry = conv.stride, conv.dilation, conv.padding
        return ImplicitGemm._make((*divisors, *geometry, conv.out_channels // conv.groups))

    def tap(self, k: Value) -> tuple[Value, Value, Value]:
        tap, channel = self.channels.divmod(k)
        return *self.filter_width.divmod(tap), channel

    def pixel(self, i: Value) -> tuple[Value, Value, Value]:
        row, q = self.out_width.divmod(i)
        return *self.out_height.divmod(row), q

    def input_pixel(self, i: Value, r: Value, s: Value) -> tuple[Value, Value, Value]:
        """What output pixel `i` reads at the tap (r, s). Padding is out of bounds."""
        image, p, q = self.pixel(i)
        y = p * self.stride[0] + r * self.dilation[0] - self.padding[0]
        x = q * self.stride[1] + s * self.dilation[1] - self.padding[1]
        return image, y, x


def output_place(conv: ImplicitGemm | None, batch: Value, i: Value, j: Value) -> tuple[Value, ...]:
    """The indices in `d` of an element of the product."""
    if conv is None:
        return batch, i, j
    return *conv.pixel(i), batch * conv.out_channels + j


class Factors(NamedTuple):
    """A GEMM's are both [batch, row or column, k]. With `conv`, they are the image and filters."""

    a: Any
    b: Any
    block_scales: BlockScales | None = None
    conv: ImplicitGemm | None = None

    def element(self, factor: Factor, inside: Value, batch: Value, i: Value, k: Value) -> Value:
        """As float32. It is zero unless it is `inside`."""
        array, at = self.a if factor == "a" else self.b, (batch, i, k)
        if self.conv:
            at = _locate(self.conv, factor, *at)
            if factor == "a":
                inside &= within(array, [0, *at[1:3]])
        value = lang.cast(array[at], f32)
        if scales := self.block_scales:
            block = k // SCALE_BLOCK
            value *= scales.a[batch, i, block] if factor == "a" else scales.of_b(batch, block, i)
        return lang.select(inside, value, 0)


def _locate(conv: ImplicitGemm, factor: Factor, group: Value, i: Value, k: Value) -> Any:
    r, s, channel = conv.tap(k)
    if factor == "b":
        return group * conv.out_channels + i, r, s, channel
    image, y, x = conv.input_pixel(i, r, s)
    return image, lang.let(y, "y"), lang.let(x, "x"), group * conv.channels.value + channel


def epilogue_of(problem: Matmul | Conv2d) -> Epilogue:
    training = problem.training if isinstance(problem, Matmul) else None
    return Epilogue(problem.out, problem.activation, problem.epilogue, training)


def accumulation_of(problem: Matmul | Conv2d) -> Accumulation:
    if isinstance(problem, Conv2d):
        return "promoted" if problem.dtype.is_fp8 else "running"
    if problem.a == f32:
        return "bf16x3"
    if problem.scale_a == "block":
        return "scaled"
    return "promoted" if problem.a.is_fp8 and not problem.fast_accumulate else "running"


def epilogue_operands(problem: Matmul | Conv2d, arrays: Mapping[str, Strided]) -> EpilogueOperands:
    """Block scales are left to the main loop. A convolution has no alpha and no beta."""
    d, c = arrays["d"], arrays.get("c")
    biases = tuple(joined.parts(arrays, joined.BIASES).values())
    if isinstance(problem, Conv2d):
        return EpilogueOperands(d, c=c, biases=biases)
    biases = tuple(_for_each_batch(bias, problem.batch) for bias in biases)
    operands = EpilogueOperands(d, arrays.get("z"), c, biases, alpha=Scalar("alpha"))
    if problem.scale_a != "block":
        operands = operands._replace(scale_a=arrays.get("scale_a"), scale_b=arrays.get("scale_b"))
    return operands._replace(beta=Scalar("beta")) if c else operands


def block_scales_of(problem: Matmul | Conv2d, arrays: Mapping[str, Strided]) -> BlockScales | None:
    scaled = accumulation_of(problem) == "scaled"
    return BlockScales(arrays["scale_a"], arrays["scale_b"]) if scaled else None


def _for_each_batch(bias: Strided, batches: int) -> Strided:
    if len(bias.shape) == 2:
        return bias
    return replace(bias, shape=(batches, *bias.shape), strides=(0, *bias.strides))
