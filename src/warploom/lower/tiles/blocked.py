"""The layout of a tile that no instruction constrains.

Each thread holds 16-byte vectors along the axis that is contiguous in memory, and its neighbours
the next ones, so that a warp's accesses coalesce. An axis that the threads do not divide is padded.
"""

import math
from collections.abc import Iterator, Sequence

from warploom import ir
from warploom.lower.tiles.digits import packed

VECTOR_BYTES = 16


def blocked_layout(
    shape: Sequence[int], periods: Sequence[int], contiguous: int, vector: int, threads: int
) -> ir.Layout:
    """`vector` is the longest run of elements worth holding along the axis `contiguous`.

    On each axis the layout repeats every `periods` elements, so that slices which start at
    multiples of that lie in the same threads.
    """
    order = [contiguous, *(axis for axis in reversed(range(len(shape))) if axis != contiguous)]
    vectors = dict.fromkeys(order, 1)
    period = periods[contiguous]
    may_pad = period == shape[contiguous] and period > vector
    vectors[contiguous] = vector if may_pad else math.gcd(period, vector)

    def repeats(axis: int, spread: int) -> int:
        return -(-shape[axis] // (vectors[axis] * spread))

    def fits(axis: int, spread: int) -> bool:
        return periods[axis] == shape[axis] or periods[axis] % (vectors[axis] * spread) == 0

    def cost(spreads: tuple[int, ...]) -> tuple[float, ...]:
        registers = math.prod(map(repeats, order, spreads))
        padded_size = registers * math.prod(spreads)
        # A line that lies in one warp is coalesced, and is reduced with shuffles alone.
        return registers, padded_size, abs(math.log2(spreads[0] / 32))

    choices = (s for s in _spreads(len(order), threads) if all(map(fits, order, s)))
    dims: list[list[ir.Digit]] = [[] for _ in shape]
    thread_stride, register_stride = 1, vectors[contiguous]
    for axis, spread in zip(order, min(choices, key=cost), strict=True):
        dims[axis] = [
            ir.Digit(repeats(axis, spread), register_stride, "register"),
            ir.Digit(spread, thread_stride, "thread"),
            ir.Digit(vectors[axis], 1, "register"),
        ]
        thread_stride *= spread
        register_stride *= repeats(axis, spread)
    return packed(dims, [ir.Digit(threads // thread_stride, thread_stride, "thread")])


def _spreads(axes: int, threads: int, taken: int = 1) -> Iterator[tuple[int, ...]]:
    """The ways to give each axis some threads, such that no line straddles two warps unevenly."""
    if not axes:
        yield ()
        return
    for total in range(taken, threads + 1, taken):
        if threads % total == 0 and (32 % total == 0 or total % 32 == 0):
            for rest in _spreads(axes - 1, threads, total):
                yield total // taken, *rest
