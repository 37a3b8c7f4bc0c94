"""Stores to rows that are the pixels of a strided image, which no single TMA box can describe."""

from typing import Any, NamedTuple

from warploom import isa, lang
from warploom.lang import Array
from warploom.tile.epilogue import EpilogueOperands
from warploom.tile.indexing import Divisor
from warploom.tile.spec import Chunk, GemmSpec
from warploom.tile.stores import Stores
from warploom.tile.vectors import VECTOR_BYTES


class PixelScatter(NamedTuple):
    """A kernel parameter. `image` is [image, y, x, group, channel], with rows of whole vectors."""

    image: Any
    height: Divisor
    width: Divisor


class ScatteredStores(Stores):
    """Row `m` of the output is pixel number `m` of the image. D itself gives only its shape."""

    def __init__(self, spec: GemmSpec, operands: EpilogueOperands, scatter: PixelScatter) -> None:
        super().__init__(spec, operands)
        self.scatter, (_, self.pixels, self.channels) = scatter, operands.d.shape

    def copy_out(self, slot: Array, array: Array, chunk: Chunk) -> None:
        spec, length = self.spec, VECTOR_BYTES // slot.dtype.size_bytes
        staged, corner = slot.T if spec.tiling.swap else slot, self.corner(chunk)
        rows, vectors = staged.shape[0], staged.shape[1] // length
        line, vector = divmod(self.consumer.thread, vectors)
        lines = [first + line for first in range(0, rows, 128 // vectors)]
        held = lang.alloc(slot.dtype, len(lines), length)
        for n, row in enumerate(lines):
            isa.copy(held[n], staged[lang.minimum(row, rows - 1), vector * length :][:length])
        column = (corner[spec.b_side] // length + vector) * length
        for n, row in enumerate(lines):
            pixel = corner[spec.a_side] + row
            with lang.when((row < rows) & (pixel < self.pixels) & (column < self.channels)):
                isa.copy(self._channels_of(pixel)[column : column + length], held[n])

    def put(self, array: Array, chunk: Chunk, i: Any, j: Any, value: Any) -> None:
        top, left = self.corner(chunk)
        pixel, column = (left + j, top + i) if self.spec.tiling.swap else (top + i, left + j)
        with lang.when((pixel < self.pixels) & (column < self.channels)):
            self._channels_of(pixel)[column] = value

    def _channels_of(self, pixel: Any) -> Array:
        row, x = self.scatter.width.divmod(pixel)
        image, y = self.scatter.height.divmod(row)
        return self.scatter.image[image, y, x, self.tile.out_batch]
