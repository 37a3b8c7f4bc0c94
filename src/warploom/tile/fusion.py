"""The epilogue on a consumer's accumulator, with its vectors passed through shared memory."""

from collections.abc import Callable, Sequence
from typing import Any

from warploom import isa, lang
from warploom.ir.dtypes import f32
from warploom.lang import Array, Value
from warploom.tile.cluster import Consumer
from warploom.tile.epilogue import EpilogueOperands, linear_combination
from warploom.tile.indexing import concatenated
from warploom.tile.spec import ROWS, Chunk, GemmSpec

ElementOf = Callable[[Any, Any], Value]


class _Broadcast:
    """A value for each row (side 0) or column of an accumulator, from [batch, half, index].

    Separate weights have one of the `arrays` each, with one half. The values are loaded before the
    main loop, which hides the wait, and go to shared memory after it.
    """

    def __init__(self, spec: GemmSpec, side: int, arrays: Sequence[Array], name: str) -> None:
        t = spec.tiling
        self.side, self.arrays, self.name = side, arrays, name
        self.size = t.tile_n if side else t.row_blocks * ROWS
        self.half_size = self.size // spec.halves[side]
        self.table = lang.alloc(f32, t.consumers, self.size, space="shared", name=f"{name}_table")

    def fetch(self, consumer: Consumer, batch: Any, origin: tuple[Any, Any]) -> None:
        count = lang.ceil_div(self.size, 128)
        self.held = lang.alloc(self.arrays[0].dtype, count, name=f"{self.name}_held")
        for n in lang.loops("unroll", n=count):
            entry = lang.minimum(n * 128 + consumer.thread, self.size - 1)
            index = origin[self.side] + entry % self.half_size
            self.held[n] = self._element(batch, entry // self.half_size, index)

    def share(self, consumer: Consumer) -> None:
        for n in lang.loops("unroll", n=self.held.shape[0]):
            with lang.when(n * 128 + consumer.thread < self.size):
                self.table[consumer.index, n * 128 + consumer.thread] = self.held[n]

    def at(self, consumer: Consumer, row: Any, column: Any) -> Value:
        return self.table[consumer.index, column if self.side else row]

    def _element(self, batch: Any, half: Any, index: Any) -> Value:
        """An index past the end gives the last."""
        first = self.arrays[0]
        if len(self.arrays) == 1:
            return first[batch, half, lang.minimum(index, first.shape[2] - 1)]
        gated = self.half_size < self.size
        length = first.shape[2] if gated else sum(array.shape[2] for array in self.arrays)
        column = lang.let(half * length + lang.minimum(index, length - 1))
        return concatenated([array[batch, 0] for array in self.arrays], column)


class FusedEpilogue:
    """The operands' biases and scales are [batch, half, index]."""

    def __init__(self, spec: GemmSpec, operands: EpilogueOperands) -> None:
        self.spec, self.operands = spec, operands
        self.tensor_scales: list[Array] = []
        self.vectors: dict[str, _Broadcast] = {}
        for name, mode, array, side in (
            ("scale_a", spec.output.scale_a, operands.scale_a, spec.a_side),
            ("scale_b", spec.output.scale_b, operands.scale_b, spec.b_side),
        ):
            if mode == "tensor":
                self.tensor_scales.append(array)
            elif mode == "row":
                self.vectors[name] = _Broadcast(spec, side, [array], name)
        if operands.biases:
            self.vectors["bias"] = _Broadcast(spec, spec.b_side, operands.biases, "bias")

    def fetch(self, consumer: Consumer, batch: Any, origin: tuple[Any, Any]) -> None:
        """Before the main loop."""
        self.held_scales = [lang.let(array[batch, 0, 0], "scale") for array in self.tensor_scales]
        for vector in self.vectors.values():
            vector.fetch(consumer, batch, origin)

    def share(self, consumer: Consumer) -> None:
        """After the main loop. A barrier must follow, and one must have come since `apply`."""
        for vector in self.vectors.values():
            vector.share(consumer)

    def apply(
        self, consumer: Consumer, accumulator: Array, chunk: Chunk, c: ElementOf | None
    ) -> Array:
        """Turns a chunk of the accumulator into outputs, in place. `c` counts from its corner.

        An epilogue that keeps its argument is left for `activate`.
        """
        epilogue, alpha = self.spec.output.epilogue, self.operands.alpha
        for scale in self.held_scales:
            alpha = scale if alpha is None else alpha * scale

        def argument(row: Any, column: Any, addend: Value | None) -> Value:
            terms = {name: each.at(consumer, row, column) for name, each in self.vectors.items()}
            total, beta = accumulator[row, column], self.operands.beta
            return linear_combination(total, alpha=alpha, beta=beta, c=addend, **terms)

        outputs = accumulator[chunk.row :][:ROWS, chunk.column : chunk.column + chunk.width]
        for i, j in isa.elements(outputs):
            c_element = c(i, j) if c else None
            addend = None if epilogue.backward else c_element
            parts = self.spec.parts_of(chunk)
            x, *rest = [argument(row + i, column + j, addend) for row, column in parts]
            value = rest[0] if epilogue.gated else None
            outputs[i, j] = x if epilogue.keeps else epilogue(x, value, c_element)
        return outputs

    def activate(self, outputs: Array) -> None:
        for i, j in isa.elements(outputs):
            outputs[i, j] = self.spec.output.epilogue(outputs[i, j])
