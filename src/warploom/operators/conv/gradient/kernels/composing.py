"""Gradients as forward convolutions on views of their operands, between copies."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from warploom.library import Config, Gpu, Plan, Step, Strided
from warploom.library.problem import Pair
from warploom.library.repack import repack_us
from warploom.operators.conv.problem import Conv2d
from warploom.operators.matmul.kernels.canonical import CanonicalForm


class Convolution(NamedTuple):
    problem: Conv2d
    operands: dict[str, Strided]


@dataclass
class Composition:
    """`convolutions` run in turn. `copies` has the copies and the scratch memory around them."""

    convolutions: list[Convolution] = field(default_factory=list)
    copies: CanonicalForm = field(default_factory=CanonicalForm)

    def copies_us(self, gpu: Gpu) -> float:
        launches = [group for group in (*self.copies.before, self.copies.after) if group]
        return sum(repack_us(sum(2 * _bytes(c.dst) for c in group), gpu) for group in launches)

    def plan(self, plan_one: Callable[[Convolution], Plan], gpu: Gpu) -> Plan:
        steps: list[Step] = []
        sizes: dict[str, int] = {}
        for part in map(plan_one, self.convolutions):
            steps += part.steps
            for name, size in part.scratch_bytes.items():  # each is done with it in its turn
                sizes[name] = max(size, sizes.get(name, 0))
        whole = self.copies.around(steps, gpu)
        return Plan(whole.steps, {**whole.scratch_bytes, **sizes})


def convolution(
    x: Strided,
    w: Strided,
    d: Strided,
    origin: Sequence[int],
    stride: Pair = (1, 1),
    dilation: Pair = (1, 1),
    bias: Strided | None = None,
) -> Convolution | None:
    """`d[n, i, j]` from the windows of `x` at `origin + (i, j) * stride`, with zeros outside `x`.

    None if no window reaches `x`.
    """
    padding, extra = [], []
    for axis, start in enumerate(origin):
        reach = (d.shape[axis + 1] - 1) * stride[axis] + (w.shape[axis + 1] - 1) * dilation[axis]
        first, stop = max(start, 0), min(start + reach + 1, x.shape[axis + 1])
        if first >= stop:
            return None
        x = sliced(x, axis + 1, range(first, stop))
        padding.append(first - start)
        extra.append(start + reach + 1 - stop - padding[-1])
    problem = Conv2d(
        x.shape[0], (x.shape[1], x.shape[2]), x.shape[3], w.shape[0], (w.shape[1], w.shape[2]),
        stride, (padding[0], padding[1]), dilation, x.shape[3] // w.shape[3], x.dtype, d.dtype,
        bias=bias is not None, extra_padding=(extra[0], extra[1]),
    )  # fmt: skip
    return Convolution(problem, {"x": x, "w": w, "d": d} | ({"bias": bias} if bias else {}))


def sliced(array: Strided, axis: int, indices: range) -> Strided:
    shape, strides = list(array.shape), list(array.strides)
    shape[axis], strides[axis] = len(indices), strides[axis] * indices.step
    offset = array.offset + indices.start * array.strides[axis]
    return replace(array, shape=tuple(shape), strides=tuple(strides), offset=offset)


def with_option(config: Config, name: str, on: bool = True) -> Config:
    """The forward family's configuration, with an option of the gradient's own."""
    return Config.of(config.family, **config.as_dict(), **{name: True}) if on else config


def split_option(config: Config, name: str) -> tuple[bool, Config]:
    parameters = config.as_dict()
    return bool(parameters.pop(name, False)), Config.of(config.family, **parameters)


def _bytes(array: Strided) -> int:
    return math.prod(array.shape) * array.dtype.size_bytes
