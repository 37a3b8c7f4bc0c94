"""A GEMM and a convolution as one thing: a batch of products, element by element.

These say what each operator means on any strides. The kernels of `tiles` take their operands
and finish their results through them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from warploom import lang
from warploom.ir.dtypes import f32
from warploom.lang import Array, Value
from warploom.library.epilogue import Epilogue
from warploom.library.indexing import divide, divisors, within
from warploom.library.launching import Argument
from warploom.library.plan import Scalar, Strided
from warploom.operators.conv.problem import Conv2d
from warploom.operators.matmul.kernels import joined
from warploom.operators.matmul.operands import SCALE_BLOCK
from warploom.operators.matmul.problem import Matmul

Traced = Mapping[str, Any]  # a kernel's arguments, by name


@dataclass(frozen=True, slots=True)
class MatmulProduct:
    """Both factors are indexed [batch, row or column, k], so `b` is passed transposed."""

    block_scaled: bool

    def inputs(self, operands: Mapping[str, Strided]) -> dict[str, Argument]:
        arguments: dict[str, Argument] = {"a": operands["a"], "b": operands["b"].permuted(0, 2, 1)}
        if self.block_scaled:
            arguments |= {"blocks_a": operands["scale_a"], "blocks_b": operands["scale_b"]}
        return arguments

    def outputs(self, operands: Mapping[str, Strided]) -> dict[str, Argument]:
        names = ("d", "c", "z", *(() if self.block_scaled else ("scale_a", "scale_b")))
        arguments: dict[str, Argument] = {name: operands.get(name) for name in names}
        for name, bias in joined.parts(operands, joined.BIASES).items():
            shape = (operands["d"].shape[0], *bias.shape)
            arguments[name] = replace(bias, shape=shape, strides=(0, *bias.strides))
        beta = Scalar("beta") if "c" in operands else None
        return {**arguments, "alpha": Scalar("alpha"), "beta": beta}

    def element(
        self, given: Traced, factor: str, inside: Value, batch: Value, i: Value, k: Value
    ) -> Value:
        """Of factor "a" or "b", as float32; zero unless it is `inside`."""
        value = lang.cast(given[factor][batch, i, k], f32)
        if self.block_scaled:
            value *= self.block_scale(given, factor, batch, i, k // SCALE_BLOCK)
        return lang.select(inside, value, 0)

    def block_scale(
        self, given: Traced, factor: str, batch: Value, i: Value, block: Value
    ) -> Value:
        if factor == "a":
            return given["blocks_a"][batch, i, block]
        return given["blocks_b"][batch, block, i // SCALE_BLOCK]

    def place(self, given: Traced, batch: Value, i: Value, j: Value) -> tuple[Value, ...]:
        """An output's indices in `d`."""
        return batch, i, j

    def finish(
        self, given: Traced, epilogue: Epilogue, place: Sequence[Value], sums: Sequence[Value]
    ) -> Value:
        """One output, from its sum, or from its gate's and its value's. This stores Z's."""
        batch, i, j = place

        def linear(total: Value, column: Value) -> Value:
            if "scale_a" in given:
                total *= given["scale_a"][batch, i, 0]
            if "scale_b" in given:
                total *= given["scale_b"][batch, 0, column]
            total *= given.get("alpha", 1.0)
            if "c" in given and not epilogue.backward:
                total = lang.fma(given.get("beta", 1.0), given["c"][batch, i, column], total)
            biases = [bias[batch] for bias in joined.parts(given, joined.BIASES).values()]
            return total + joined.element(biases, column) if biases else total

        if epilogue.gated:
            return epilogue.swiglu(linear(sums[0], j), linear(sums[1], j + given["d"].shape[2]))
        x = linear(sums[0], j)
        if epilogue.backward:
            return epilogue.gradient(x, given["c"][batch, i, j])
        if epilogue.keeps:
            x = given["z"][batch, i, j] = lang.let(x, "kept")
        return epilogue(x)


@dataclass(frozen=True, slots=True)
class ConvProduct:
    """A batch is a group, a row is an output pixel, and k runs over (r, s, channel)."""

    def inputs(self, operands: Mapping[str, Strided]) -> dict[str, Argument]:
        _, _, across, channels = operands["w"].shape
        sizes = divisors(taps_across=across, channels=channels)
        return {"x": operands["x"], "w": operands["w"], **sizes}

    def outputs(self, operands: Mapping[str, Strided]) -> dict[str, Argument]:
        _, height, width, _ = operands["d"].shape
        arrays = {name: operands.get(name) for name in ("d", "c", "bias")}
        return {**arrays, **divisors(out_height=height, out_width=width)}

    def locate(
        self, given: Traced, factor: str, group: Value, i: Value, k: Value
    ) -> tuple[Array, tuple[Value, ...]]:
        """The array and the indices of a factor's element. Those of padding are out of bounds."""
        r, s, channel = self._tap(given, k)
        if factor == "b":
            return given["w"], (group * given["n"] + i, r, s, channel)
        image, p, q = self._pixel(given, i)
        y = lang.let(p * given["stride_y"] + r * given["dilation_y"] - given["padding_y"])
        x = lang.let(q * given["stride_x"] + s * given["dilation_x"] - given["padding_x"])
        return given["x"], (image, y, x, group * given["channels"] + channel)

    def element(
        self, given: Traced, factor: str, inside: Value, group: Value, i: Value, k: Value
    ) -> Value:
        array, at = self.locate(given, factor, group, i, k)
        if factor == "a":
            inside &= within(array, [0, *at[1:3]])
        return lang.select(inside, lang.cast(array[at], f32), 0)

    def place(self, given: Traced, group: Value, i: Value, j: Value) -> tuple[Value, ...]:
        return *self._pixel(given, i), group * given["n"] + j

    def finish(
        self, given: Traced, epilogue: Epilogue, place: Sequence[Any], sums: Sequence[Value]
    ) -> Value:
        (total,) = sums
        if "c" in given:
            total += given["c"][*place]
        return epilogue(total + given["bias"][place[-1]] if "bias" in given else total)

    @staticmethod
    def _pixel(given: Traced, i: Value) -> tuple[Value, Value, Value]:
        row, q = divide(i, given, "out_width")
        return *divide(row, given, "out_height"), q

    @staticmethod
    def _tap(given: Traced, k: Value) -> tuple[Value, Value, Value]:
        tap, channel = divide(k, given, "channels")
        return *divide(tap, given, "taps_across"), channel


Product = MatmulProduct | ConvProduct


def product_of(problem: Matmul | Conv2d) -> Product:
    if isinstance(problem, Conv2d):
        return ConvProduct()
    return MatmulProduct(problem.scale_a == "block")


def product_sizes(problem: Matmul | Conv2d) -> tuple[int, int, int, int]:
    """The batches, m, n and k."""
    if isinstance(problem, Conv2d):
        return problem.groups, *problem.gemm_sizes
    return problem.batch, problem.m, problem.n, problem.k


def size_arguments(problem: Matmul | Conv2d) -> dict[str, Argument]:
    """The sizes, and a convolution's geometry, as a product's kernels take them."""
    names = ("batches", "m", "n", "k")
    arguments: dict[str, Argument] = dict(zip(names, product_sizes(problem), strict=True))
    if isinstance(problem, Conv2d):
        for name in ("stride", "dilation", "padding"):
            arguments[f"{name}_y"], arguments[f"{name}_x"] = getattr(problem, name)
    return arguments
