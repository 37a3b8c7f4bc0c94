"""Where a thread is, what it trades with its warp, and the one-instruction approximations."""

from typing import Any

from warploom.errors import Error
from warploom.lang import Value, let
from warploom.lang.builder import assigned_names
from warploom.lang.values import apply


def thread_index() -> Value:
    """Within the block. Blocks have one dimension."""
    return apply("thread_index")


def warp_index() -> Value:
    """Within the block. The compiler knows that all lanes of a warp agree on it."""
    return apply("warp_index")


def lane_index() -> Value:
    return apply("lane_index")


def block_index(axis: str = "x") -> Value:
    return apply(f"block_index_{_checked(axis)}")


def grid_size(axis: str = "x") -> Value:
    """The blocks that were launched, after a persistent grid was cut."""
    return apply(f"grid_size_{_checked(axis)}")


def cluster_rank() -> Value:
    """This block's place in its cluster."""
    return apply("cluster_rank")


def elect() -> Value:
    """True in one lane of the warp, the same one each time. The whole warp must reach it."""
    return apply("elect")


def shuffle(value: Any, lane: Any) -> Value:
    """The 32-bit `value` of another lane. The whole warp must reach it."""
    return let(apply("shuffle", value, lane), (*assigned_names(), "shuffled")[0])


def shuffle_xor(value: Any, mask: Any) -> Value:
    """The 32-bit `value` of the lane `lane_index() ^ mask`. The whole warp must reach it."""
    return let(apply("shuffle_xor", value, mask), (*assigned_names(), "shuffled")[0])


def ballot(condition: Any) -> Value:
    """A u32 whose bit n is set if lane n's condition holds. The whole warp must reach it."""
    return let(apply("ballot", condition), (*assigned_names(), "votes")[0])


def fast_exp2(x: Any) -> Value:
    """`2 ** x` to 2 units in the last place; subnormal results become 0."""
    return apply("fast_exp2", x)


def fast_log2(x: Any) -> Value:
    """`log2(x)` to 2 ** -22: absolutely from 0.5 to 2, else relatively. Subnormals count as 0."""
    return apply("fast_log2", x)


def fast_sqrt(x: Any) -> Value:
    """`sqrt(x)` with a relative error of at most 2 ** -23; subnormals count as 0."""
    return apply("fast_sqrt", x)


def fast_rsqrt(x: Any) -> Value:
    """`1 / sqrt(x)` to 2 units in the last place; subnormals count as 0."""
    return apply("fast_rsqrt", x)


def fast_sin(x: Any) -> Value:
    """`sin(x)` to within 2 ** -20 from -2 pi to 2 pi. The error grows with `x` beyond that."""
    return apply("fast_sin", x)


def fast_cos(x: Any) -> Value:
    """`cos(x)`, as close as `fast_sin`."""
    return apply("fast_cos", x)


def fast_reciprocal(x: Any) -> Value:
    """`1 / x` to 1 unit in the last place; subnormals become 0."""
    return apply("fast_reciprocal", x)


def fast_tanh(x: Any) -> Value:
    """`tanh(x)` with a relative error of at most 2 ** -11."""
    return apply("fast_tanh", x)


def _checked(axis: str) -> str:
    if axis not in ("x", "y", "z"):
        raise Error(f"a grid's axis is 'x', 'y' or 'z', not {axis!r}.")
    return axis
