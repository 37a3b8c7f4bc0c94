"""The float64 references of the gradients: a matrix product for each tap of the filter."""

import itertools
import math
from collections.abc import Iterator, Mapping

from warploom.library.reference import Array, Expected, namespace
from warploom.operators.conv.gradient.problem import ConvGradient, InputGradient
from warploom.operators.matmul.reference import sum_error


def reference(problem: ConvGradient, inputs: Mapping[str, Array]) -> dict[str, Expected]:
    if isinstance(problem, InputGradient):
        name, compute, other = "dx", _input_gradient, inputs["w"]
        depth = math.prod(problem.filter) * problem.out_channels // problem.groups
    else:
        name, compute, other, depth = "dw", _weight_gradient, inputs["x"], problem.gemm_sizes[0]
    sums, bias = compute(problem, inputs["dy"], other), inputs.get("bias", 0)
    sizes = compute(problem, inputs["dy"] ** 2, other**2) ** 0.5 + abs(sums) + abs(bias)
    return {name: Expected(sums + bias, sum_error(depth, problem.dtype) * sizes)}


def _input_gradient(problem: ConvGradient, dy: Array, w: Array, /) -> Array:
    padded, image = _padded_zeros(problem, dy)
    for r, s, window in _windows(problem, padded):
        filters = w[:, r, s].reshape(problem.groups, -1, w.shape[3])
        window += (_by_group(problem, dy) @ filters).swapaxes(0, 1).reshape(window.shape)
    return image


def _weight_gradient(problem: ConvGradient, dy: Array, x: Array, /) -> Array:
    padded, image = _padded_zeros(problem, dy)
    image[...] = x
    slopes = _by_group(problem, dy).swapaxes(1, 2)
    taps = [slopes @ _by_group(problem, window) for _, _, window in _windows(problem, padded)]
    return namespace(dy).stack(taps, 2).reshape(problem.out_channels, *problem.filter, -1)


def _padded_zeros(problem: ConvGradient, like: Array) -> tuple[Array, Array]:
    """An image of zeros with its padding, and the view of it without."""
    (height, width), (top, left) = problem.size, problem.padding
    sizes = height + 2 * top + problem.extra_padding[0], width + 2 * left + problem.extra_padding[1]
    shape = (problem.batch, *sizes, problem.in_channels)
    padded = namespace(like).zeros(shape, dtype=like.dtype, device=like.device)
    return padded, padded[:, top : top + height, left : left + width]


def _windows(problem: ConvGradient, padded: Array) -> Iterator[tuple[int, int, Array]]:
    """Each tap, and the view of the pixels that it meets."""
    (down, across), (rows, columns) = problem.stride, problem.out_size
    for r, s in itertools.product(*map(range, problem.filter)):
        shifted = padded[:, r * problem.dilation[0] :: down, s * problem.dilation[1] :: across]
        yield r, s, shifted[:, :rows, :columns]


def _by_group(problem: ConvGradient, image: Array) -> Array:
    shape = problem.gemm_sizes[0], problem.groups, image.shape[3] // problem.groups
    return image.reshape(shape).swapaxes(0, 1)
