"""From sums to outputs: alpha, the scales, C and the bias, and then the epilogue."""

from collections.abc import Mapping, Sequence
from typing import Any

from warploom import isa, lang
from warploom.ir.dtypes import f32
from warploom.lang import Array
from warploom.operators.matmul.kernels import joined
from warploom.operators.matmul.kernels.wgmma.spec import ROWS, Chunk, Spec
from warploom.operators.matmul.kernels.wgmma.team import Consumer
from warploom.operators.matmul.kernels.wgmma.work import Item


class _Vector:
    """A value for each row or column of a consumer's sums, from [batch, half, index].

    Separate weights have one of the `arrays` each, with one half.
    It is loaded before the main loop, which hides the wait, and shared after it.
    """

    def __init__(self, spec: Spec, side: int, arrays: Sequence[Array], name: str) -> None:
        t = spec.tiling
        self.side, self.arrays, self.name = side, arrays, name
        self.size = (t.row_blocks * ROWS, t.tile_n)[side]
        self.per_half = self.size // spec.halves[side]
        self.table = lang.alloc(f32, t.consumers, self.size, space="shared", name=f"{name}_table")

    def fetch(self, consumer: Consumer, batch: Any, origin: tuple[Any, Any]) -> None:
        self.held = lang.alloc(self.arrays[0].dtype, -(-self.size // 128), name=f"{self.name}_held")
        for n in lang.loops("unroll", n=self.held.shape[0]):
            entry = lang.minimum(n * 128 + consumer.thread, self.size - 1)
            index = origin[self.side] + entry % self.per_half
            self.held[n] = self._element(batch, entry // self.per_half, index)

    def _element(self, batch: Any, half: Any, index: Any) -> lang.Value:
        """An index past the end gives the last."""
        first = self.arrays[0]
        if len(self.arrays) == 1:
            return first[batch, half, lang.minimum(index, first.shape[2] - 1)]
        gated = self.per_half < self.size
        length = first.shape[2] if gated else sum(array.shape[2] for array in self.arrays)
        column = lang.let(half * length + lang.minimum(index, length - 1))
        return joined.element([array[batch, 0] for array in self.arrays], column)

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
        arrays = {name: [given[name]] for name, mode in modes.items() if mode == "row"}
        if sink.bias:
            arrays["bias"] = list(joined.parts(given, joined.BIASES).values())
        self.vectors = {
            name: _Vector(spec, m_side if name == "scale_a" else 1 - m_side, parts, name)
            for name, parts in arrays.items()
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
