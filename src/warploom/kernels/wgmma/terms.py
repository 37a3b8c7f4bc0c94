"""From sums to outputs: alpha, the scales, C and the bias, and then the epilogue."""

from collections.abc import Mapping
from typing import Any

from warploom import isa, lang
from warploom.ir.dtypes import f32
from warploom.kernels.wgmma.spec import ROWS, Chunk, Spec
from warploom.kernels.wgmma.team import Consumer
from warploom.kernels.wgmma.work import Item
from warploom.lang import Array


class _Vector:
    """A value for each row or column of a consumer's sums, from `array`: [batch, half, index].

    It is loaded before the main loop, which hides the wait, and shared after it.
    """

    def __init__(self, spec: Spec, side: int, array: Array, name: str) -> None:
        t = spec.tiling
        self.side, self.array, self.name = side, array, name
        self.size = (t.row_blocks * ROWS, t.tile_n)[side]
        self.per_half = self.size // spec.halves[side]
        self.table = lang.alloc(f32, t.consumers, self.size, space="shared", name=f"{name}_table")

    def fetch(self, consumer: Consumer, batch: Any, origin: tuple[Any, Any]) -> None:
        self.held = lang.alloc(self.array.dtype, -(-self.size // 128), name=f"{self.name}_held")
        for n in lang.loops("unroll", n=self.held.shape[0]):
            entry = lang.minimum(n * 128 + consumer.thread, self.size - 1)
            index = lang.minimum(origin[self.side] + entry % self.per_half, self.array.shape[2] - 1)
            self.held[n] = self.array[batch, entry // self.per_half, index]

    def share(self, consumer: Consumer) -> None:
        for n in lang.loops("unroll", n=self.held.shape[0]):
            with lang.when(n * 128 + consumer.thread < self.size):
                self.table[consumer.index, n * 128 + consumer.thread] = self.held[n]


class Terms:
    """`given` holds alpha, and those of beta, bias, scale_a and scale_b that the sink has."""

    def __init__(self, spec: Spec, given: Mapping[str, Any]) -> None:
        sink, m_side = spec.sink, int(spec.tiling.swap)
        self.spec, self.alpha, self.beta = spec, given["alpha"], given.get("beta")
        modes = {"scale_a": sink.scale_a, "scale_b": sink.scale_b}
        self.scalars = [given[name] for name, mode in modes.items() if mode == "tensor"]
        names = [name for name, mode in modes.items() if mode == "row"] + ["bias"] * bool(sink.bias)
        self.vectors = {
            name: _Vector(spec, m_side if name == "scale_a" else 1 - m_side, given[name], name)
            for name in names
        }

    def fetch(self, consumer: Consumer, item: Item, origin: tuple[Any, Any]) -> None:
        self.factors = [lang.let(array[item.batch, 0, 0], "scale") for array in self.scalars]
        for vector in self.vectors.values():
            vector.fetch(consumer, item.batch, origin)

    def share(self, consumer: Consumer) -> None:
        """A barrier must follow, and one must have come since the last tile's `apply`."""
        for vector in self.vectors.values():
            vector.share(consumer)

    def apply(self, consumer: Consumer, sums: Array, chunk: Chunk, c: Any) -> Array:
        """Turns a chunk of the sums into outputs, in place. `c(i, j)` is C's element, if any.

        An epilogue that keeps its argument is left for `activate`.
        """
        epilogue, factor = self.spec.sink.epilogue, self.alpha
        adds_c = c and not epilogue.backward
        for scale in self.factors:
            factor = factor * scale

        def affine(row: Any, column: Any) -> lang.Value:
            at = {
                name: vector.table[consumer.index, (row, column)[vector.side]]
                for name, vector in self.vectors.items()
            }
            x = sums[row, column] * (factor * at["scale_a"] if "scale_a" in at else factor)
            x = x * at["scale_b"] if "scale_b" in at else x
            x = x + at["bias"] if "bias" in at else x
            return x + self.beta * c(row - chunk.row, column - chunk.column) if adds_c else x

        outputs = sums[chunk.row : chunk.row + ROWS, chunk.column : chunk.column + chunk.width]
        for i, j in isa.elements(outputs):
            inputs = [affine(row + i, column + j) for row, column in self.spec.parts_of(chunk)]
            if epilogue.gated:
                outputs[i, j] = epilogue.swiglu(*inputs)
            elif epilogue.backward:
                outputs[i, j] = epilogue.gradient(inputs[0], c(i, j))
            else:
                outputs[i, j] = inputs[0] if epilogue.keeps else epilogue(*inputs)
        return outputs

    def activate(self, outputs: Array) -> None:
        for i, j in isa.elements(outputs):
            outputs[i, j] = self.spec.sink.epilogue(outputs[i, j])
