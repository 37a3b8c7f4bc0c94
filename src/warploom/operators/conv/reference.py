"""The float64 reference of convolution."""

from collections.abc import Mapping
from typing import Any

from warploom.library.reference import Array, Expected, namespace
from warploom.operators.conv.problem import Conv2d
from warploom.operators.matmul.reference import finished, sum_error


def reference(problem: Conv2d, inputs: Mapping[str, Array], **options: Any) -> dict[str, Expected]:
    sums, squares = _convolve(problem, inputs["x"], inputs["w"])
    depth = problem.gemm_sizes[2]
    sizes = (squares / depth) ** 0.5
    return finished(problem, sums, sizes, sum_error(depth, problem.dtype), inputs, **options)


def _convolve(problem: Conv2d, x: Array, w: Array) -> tuple[Array, Array]:
    """One matrix product for each row of the filter, so that no convolution library is trusted."""
    xp, groups, (p, q) = namespace(x), problem.groups, problem.out_size
    (height, width), (top, left) = problem.size, problem.padding
    bottom, right = top + problem.extra_padding[0], left + problem.extra_padding[1]
    padded_shape = (problem.batch, top + height + bottom, left + width + right, problem.in_channels)
    padded = xp.zeros(padded_shape, dtype=x.dtype, device=x.device)
    padded[:, top : top + height, left : left + width] = x
    (pixels, filters, _), channels = problem.gemm_sizes, problem.in_channels // groups

    def tap(r: int, s: int) -> Array:
        window = padded[:, r * problem.dilation[0] :, s * problem.dilation[1] :]
        sampled = window[:, :: problem.stride[0], :: problem.stride[1]][:, :p, :q]
        return sampled.reshape(pixels, groups, channels).swapaxes(0, 1)

    sums: Array = 0
    squares: Array = 0
    for r in range(problem.filter[0]):
        patches = xp.concatenate([tap(r, s) for s in range(problem.filter[1])], axis=2)
        sums += patches @ w[:, r].reshape(groups, filters, -1).swapaxes(1, 2)
        squares += (patches * patches).sum(-1)[..., None]
    squares = squares * (w * w).reshape(groups, 1, filters, -1).sum(-1)
    shape = (problem.batch, p, q, problem.out_channels)
    return sums.swapaxes(0, 1).reshape(shape), squares.swapaxes(0, 1).reshape(shape)
