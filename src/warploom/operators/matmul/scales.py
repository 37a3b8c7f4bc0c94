"""Which kind of scale an array is. Its shape says so, or the call is refused."""

import math
from dataclasses import replace

from warploom.errors import Error
from warploom.ir.dtypes import f32
from warploom.library import Strided
from warploom.library.request import Sizes, broadcast_shape, expanded, window
from warploom.runtime import Array
from warploom.tile.spec import SCALE_BLOCK

Scaled = tuple[str, Strided | None]  # the mode, and the operand in the shape that families take


def product_scales(
    scale_a: Array | None, scale_b: Array | None, batch: Sizes, sizes: Sizes, like_weight: bool
) -> tuple[Scaled, Scaled]:
    """The scales of an MxNxK product. With `like_weight`, `scale_b` is laid out as [N, K] is."""
    m, n, k = sizes
    k_blocks, n_blocks = -(-k // SCALE_BLOCK), -(-n // SCALE_BLOCK)
    of_a: dict[str, Sizes] = {"row": (m, 1), "block": (m, k_blocks)}
    of_b: dict[str, Sizes] = {"row": (1, n), "block": (k_blocks, n_blocks)}
    a, b = scale_window("scale_a", scale_a), scale_window("scale_b", scale_b)
    a_modes, b_modes = _fitting(a, batch, of_a), _fitting(b, batch, of_b)
    shown_b = {mode: shape[::-1] if like_weight else shape for mode, shape in of_b.items()}
    if like_weight and b and len(b.shape) == 2:
        turned = b.permuted(1, 0)
        # [1, N] has only one meaning, so it is taken as matmul would take it.
        if (modes := _fitting(turned, batch, of_b)) or b.shape != (1, n):
            b, b_modes = turned, modes
    for array, modes, shown, line in [
        (scale_a, a_modes, of_a, "row"),
        (scale_b, b_modes, shown_b, "column"),
    ]:
        if array is not None and not modes:
            raise Error(
                f"`{array.name}` has shape {array.shape}. For a {m}x{n}x{k} product it must hold "
                f"one element, or have the shape {shown['row']} (one for each {line} of the "
                f"result) or {shown['block']} (one for each block), after any batch dimensions. "
                "A vector's axis is never guessed."
            )

    # Where a shape fits two modes they give the same numbers, so the partner's mode decides.
    shared = "block" if ["block"] in (a_modes, b_modes) else None
    if shared and not ("block" in a_modes and "block" in b_modes):
        raise Error(
            f"block scales come in pairs: for a {m}x{n}x{k} product, `scale_a` has the shape "
            f"{of_a['block']} and `scale_b` {shown_b['block']}."
        )
    shared = shared or ("row" if "row" in (a_modes[0], b_modes[0]) else None)

    def scaled(scale: Strided | None, modes: list[str], shapes: dict[str, Sizes]) -> Scaled:
        mode = shared if shared and shared in modes else modes[0]
        shape = (*batch, *shapes.get(mode, shapes["row"]))
        return mode, scale and expanded(squeezed(scale), shape)

    return scaled(a, a_modes, of_a), scaled(b, b_modes, of_b)


def scale_window(role: str, scale: Array | None) -> Strided | None:
    if scale is None:
        return None
    if scale.dtype != f32:
        raise Error(f"`{scale.name}` is {scale.dtype.long_name}, and scales are float32.")
    return window(role, scale)


def squeezed(scale: Strided) -> Strided:
    return replace(scale, shape=(), strides=()) if math.prod(scale.shape) == 1 else scale


def _fitting(scale: Strided | None, batch: Sizes, shapes: dict[str, Sizes]) -> list[str]:
    """The modes that the scale's shape allows, cheapest first."""
    if scale is None:
        return ["none"]
    leading, matrix = scale.shape[:-2], scale.shape[-2:]
    single = math.prod(scale.shape) == 1
    if not single and broadcast_shape(leading, batch) != batch:
        return []
    modes = [mode for mode, shape in shapes.items() if matrix == shape]
    if single:
        return ["tensor", *modes]
    # One scale for each matrix of a batch is one for each row, repeated.
    return ["row", *modes] if matrix == (1, 1) and "row" not in modes else modes
