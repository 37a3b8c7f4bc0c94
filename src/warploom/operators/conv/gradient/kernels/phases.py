"""An input gradient as convolutions of stride 1 over the output's gradient.

With a stride of s, the input's rows fall into s *phases* by their remainder, and so do its columns.
Each phase meets only some of the filter's taps. With a 3-tap filter, a stride of 2 and a padding
of 1, even rows meet tap 1, and odd rows meet taps 2 and 0.
"""

import itertools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from warploom.errors import Error
from warploom.library import Strided
from warploom.library.repack import Copy, zeroing
from warploom.operators.conv.gradient.kernels.composing import Composition, convolution, sliced
from warploom.operators.conv.gradient.problem import InputGradient
from warploom.operators.matmul.kernels.canonical import CanonicalForm

_MOST_FILLS = 3  # phases with no tap that are filled one by one, rather than by filling all


class _Phase(NamedTuple):
    """Along one axis: its rows of the input, its taps from the last, and the first row of `dy`."""

    rows: range
    taps: range
    origin: int


def by_phase(problem: InputGradient, operands: Mapping[str, Strided]) -> Composition:
    """One convolution for each phase that has a tap."""
    whole, bias = Composition(), operands.get("bias")
    dy, dx = _channels_last(whole.copies, problem, operands)
    w = _transposed(whole.copies, operands["w"], problem.groups)
    dilation = [d // math.gcd(d, s) for d, s in zip(problem.dilation, problem.stride, strict=True)]
    untouched = []
    for down, across in itertools.product(phases_along(problem, 0), phases_along(problem, 1)):
        d = sliced(sliced(dx, 1, down.rows), 2, across.rows)
        taps = sliced(sliced(w, 1, down.taps), 2, across.taps)
        origin, steps = (down.origin, across.origin), (dilation[0], dilation[1])
        part = (
            convolution(dy, taps, d, origin, dilation=steps, bias=bias)
            if 0 not in taps.shape
            else None
        )
        if part:
            whole.convolutions.append(part)
        else:
            untouched.append(d)
    for d in untouched if len(untouched) <= _MOST_FILLS else [dx]:
        fill = replace(bias, shape=d.shape, strides=(0, 0, 0, *bias.strides)) if bias else None
        whole.copies.before[0].append(Copy(fill, d) if fill else zeroing(d))
    return whole


def merged(problem: InputGradient, operands: Mapping[str, Strided]) -> Composition:
    """One convolution whose output channels are all the phases', which a copy then interleaves.

    The filter is padded with zeros to a multiple of the stride. That suits few channels, and
    filters that are as large as their stride.
    """
    if problem.dilation != (1, 1) or problem.stride == (1, 1):
        raise Error("phases are merged only with a stride, and no dilation.")
    whole, groups, (down, across) = Composition(), problem.groups, problem.stride
    copies, dx, channels = whole.copies, operands["dx"], problem.in_channels // groups
    lead = [-pad % step for pad, step in zip(problem.padding, problem.stride, strict=True)]
    taps = [-(-(n + z) // s) for n, z, s in zip(problem.filter, lead, problem.stride, strict=True)]
    w = copies.copied(
        operands["w"],
        (problem.out_channels, taps[0] * down, taps[1] * across, channels),
        (0, *lead, 0),
    )
    # From [group, k, tap, phase, tap, phase, channel], with the taps reversed.
    w = w.cut(2, taps[1]).cut(1, taps[0]).cut(0, groups).permuted(0, 3, 5, 6, 2, 4, 1)
    w = sliced(sliced(w, 4, range(taps[0])[::-1]), 5, range(taps[1])[::-1])
    w = copies.merged(copies.copied(w), 4, 1, 1, 1)

    rows, columns = -(-dx.shape[1] // down), -(-dx.shape[2] // across)
    stacked = copies.scratch(
        "phases", dx.dtype, dx.shape[0], rows, columns, groups, down, across, channels
    )
    bias = operands.get("bias")
    if bias:
        bias = copies.merged(
            copies.copied(bias.cut(0, groups).with_axis(1, down).with_axis(2, across)), 4
        )
    origin = [
        (p + z) // s - (t - 1)
        for p, z, s, t in zip(problem.padding, lead, problem.stride, taps, strict=True)
    ]
    part = convolution(operands["dy"], w, copies.merged(stacked, 1, 1, 1, 4), origin, bias=bias)
    if part is None:
        raise Error("no output lies over the input.")
    whole.convolutions.append(part)
    interleaved = stacked.permuted(0, 1, 4, 2, 5, 3, 6)
    for along_y, along_x in itertools.product(
        _blocks(dx.shape[1], down), _blocks(dx.shape[2], across)
    ):
        source, target = interleaved, dx.cut(3, groups)
        for axis, (blocks, width, step) in (2, (*along_x, across)), (1, (*along_y, down)):
            source = sliced(sliced(source, 2 * axis - 1, blocks), 2 * axis, range(width))
            target = sliced(
                target, axis, range(blocks.start * step, blocks.start * step + len(blocks) * width)
            ).cut(axis, len(blocks))
        copies.after.append(Copy(source, target))
    return whole


def _blocks(size: int, stride: int) -> list[tuple[range, int]]:
    """The whole runs of `stride` rows, then the short last one: their numbers and their length."""
    whole, rest = divmod(size, stride)
    runs = (range(whole), stride), (range(whole, whole + 1), rest)
    return [(numbers, length) for numbers, length in runs if numbers and length]


def phases_along(problem: InputGradient, axis: int) -> list[_Phase]:
    size, stride, dilation = problem.size[axis], problem.stride[axis], problem.dilation[axis]
    found, period = [], stride // math.gcd(stride, dilation)
    for first in range(min(stride, size)):
        shift = first + problem.padding[axis]
        candidates = range(problem.filter[axis])[::-1][:period]
        last = next((tap for tap in candidates if (shift - tap * dilation) % stride == 0), -1)
        origin = (shift - last * dilation) // stride
        found.append(_Phase(range(first, size, stride), range(last, -1, -period), origin))
    return found


def _channels_last(
    copies: CanonicalForm, problem: InputGradient, operands: Mapping[str, Strided]
) -> tuple[Strided, Strided]:
    """Several phases would each copy images that are stored otherwise, so that is done once."""
    dy, dx = operands["dy"], operands["dx"]
    if problem.stride == (1, 1):
        return dy, dx
    if dy.strides[3] != 1:
        dy = copies.copied(dy)
    if dx.strides[3] != 1:
        dx = copies.scratch("dx by pixel", dx.dtype, *dx.shape)
        copies.after.append(Copy(dx, operands["dx"]))
    return dy, dx


def _transposed(copies: CanonicalForm, w: Strided, groups: int) -> Strided:
    """The filters with each group's input and output channels exchanged."""
    return copies.merged(w.cut(0, groups).permuted(0, 4, 2, 3, 1), 2, 1, 1, 1)
