"""How the tensor cores spread matrices over registers, and what their products mean."""

from collections.abc import Callable

from warploom import ir, lang
from warploom.errors import Error
from warploom.ir.dtypes import bf16, f16, f32

DEPTH_BYTES = 32  # of K, in one hardware instruction
# How the tensor cores hold a row: four neighbouring lanes, with two elements each.
QUAD = (ir.Digit(4, 1, "thread"), ir.Digit(2, 1, "register"))


def has_quads(layout: ir.Layout) -> bool:
    return any(dim[-2:] == QUAD for dim in layout.dims)


def accumulator_layout(columns: int, rows: int = 64) -> ir.Layout:
    """How a warpgroup holds 64 rows of sums, and a warp its 16 of them."""
    return ir.Layout(
        [
            [(rows // 16, 32, "thread"), (2, 2, "register"), (8, 4, "thread")],
            [(columns // 8, 4, "register"), (4, 1, "thread"), (2, 1, "register")],
        ]
    )


def a_layout(dtype: ir.DType, rows: int = 64) -> ir.Layout:
    """One step's depth of A. With 16-bit elements it is the layout of 16 columns of sums."""
    packed = 4 // dtype.size_bytes
    return ir.Layout(
        [
            [(rows // 16, 32, "thread"), (2, packed, "register"), (8, 4, "thread")],
            [(2, 2 * packed, "register"), (4, 1, "thread"), (packed, 1, "register")],
        ]
    )


def b_layout(dtype: ir.DType) -> ir.Layout:
    """How a warp holds one step's depth of B, by 8 columns."""
    packed = 4 // dtype.size_bytes
    depth = [(2, packed, "register"), (4, 1, "thread"), (packed, 1, "register")]
    return ir.Layout([depth, [(8, 4, "thread")]])


def repeated(tile: ir.Layout) -> Callable[[ir.View], ir.Layout]:
    """Dictates that a view's buffer is copies of `tile`, laid along the view's dimensions."""

    def dictate(view: ir.View) -> ir.Layout:
        along = dict(zip(view.dims, tile.dims, strict=True))
        dims = [along.get(dim, ()) for dim in range(len(view.buffer.shape))]
        placed = ir.Layout(dims, tile.replicas, opaque=tile.opaque)
        return placed.tiled(view.buffer.extents, "register")

    return dictate


def swizzled(view: ir.View) -> ir.Layout:
    """Dictates the shared-memory layout that the tensor cores read without bank conflicts."""
    return ir.Layout.swizzled(view.buffer.extents, view.dtype.size_bytes)


def product_shape(instruction: str, d: ir.View, a: ir.View, b: ir.View) -> tuple[int, int, int]:
    """The rows, columns and depth of `d += a @ b`, for types that the tensor cores multiply."""
    if any(len(view.shape) != 2 for view in (d, a, b)):
        raise Error(f"{instruction} takes three matrices.")
    if not ((a.dtype == b.dtype and a.dtype in (f16, bf16)) or (a.dtype.is_fp8 and b.dtype.is_fp8)):
        raise Error(f"{instruction} multiplies f16, bf16 or FP8, not {a.dtype} by {b.dtype}.")
    rows, columns = d.extents
    return rows, columns, a.extents[1]


def add_product(d: lang.Array, a: lang.Array, b: lang.Array) -> None:
    for i, j, k in lang.loops(i=d.shape[0], j=d.shape[1], k=a.shape[1]):
        d[i, j] += lang.cast(a[i, k], f32) * lang.cast(b[k, j], f32)
