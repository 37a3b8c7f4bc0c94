"""Stores to rows that no TMA box can describe: pixels of a strided image, or a group's tokens."""

from typing import Any, NamedTuple

from warploom import isa, lang
from warploom.lang import Array
from warploom.tile.epilogue import EpilogueOperands
from warploom.tile.indexing import Divisor
from warploom.tile.spec import ROWS, Chunk, GemmSpec
from warploom.tile.stores import Stores
from warploom.tile.vectors import VECTOR_BYTES


class RowStores(Stores):
    """Threads store each row of the product wherever `row` says, up to the number `rows`.

    If `wide`, those rows are whole aligned vectors.
    """

    def __init__(self, spec: GemmSpec, operands: EpilogueOperands, wide: bool = True) -> None:
        super().__init__(spec, operands)
        _, self.rows, self.columns = operands.d.shape
        self.length = VECTOR_BYTES // self.d.dtype.size_bytes
        self.threads_per_row = (ROWS if spec.tiling.swap else spec.chunk_width) // self.length
        self.wide = wide and spec.route == "staged" and self.threads_per_row > 0

    def row(self, index: Any, pass_start: int | None = None) -> Array:
        """In a wide store, `pass_start` is the first of the consumer's rows that leave with it."""
        raise NotImplementedError

    def copy_out(self, slot: Array, array: Array, chunk: Chunk) -> None:
        if not self.wide:
            super().copy_out(slot, array, chunk)
            return
        spec, length = self.spec, self.length
        staged, corner = slot.T if spec.tiling.swap else slot, self.corner(chunk)
        line, vector = divmod(self.consumer.thread, self.threads_per_row)
        starts = range(0, staged.shape[0], 128 // self.threads_per_row)
        held = lang.alloc(slot.dtype, len(starts), length)
        for n, start in enumerate(starts):
            staged_row = lang.minimum(start + line, staged.shape[0] - 1)
            isa.copy(held[n], staged[staged_row, vector * length : vector * length + length])
        column = (corner[spec.b_side] // length + vector) * length
        for n, start in enumerate(starts):
            index = corner[spec.a_side] + start + line
            inside = (start + line < staged.shape[0]) & (index < self.rows)
            with lang.when(inside & (column < self.columns)):
                row = self.row(index, chunk[spec.a_side] + start)
                isa.copy(row[column : column + length], held[n])

    def put(self, array: Array, chunk: Chunk, i: Any, j: Any, value: Any) -> None:
        top, left = self.corner(chunk)
        index, column = (left + j, top + i) if self.spec.tiling.swap else (top + i, left + j)
        with lang.when((index < self.rows) & (column < self.columns)):
            self.row(index)[column] = value


class PixelScatter(NamedTuple):
    """A kernel parameter. `image` is [image, y, x, group, channel], with rows of whole vectors."""

    image: Any
    height: Divisor
    width: Divisor


class ScatteredStores(RowStores):
    """Row `m` of the output is pixel number `m` of the image. D itself gives only its shape."""

    def __init__(self, spec: GemmSpec, operands: EpilogueOperands, scatter: PixelScatter) -> None:
        super().__init__(spec, operands)
        self.scatter = scatter

    def row(self, index: Any, pass_start: int | None = None) -> Array:
        line, x = self.scatter.width.divmod(index)
        image, y = self.scatter.height.divmod(line)
        return self.scatter.image[image, y, x, self.tile.out_batch]
