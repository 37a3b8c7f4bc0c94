"""Attention over a part of the keys, and how such parts are merged, always in one order."""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from warploom import isa, lang
from warploom.ir.dtypes import f32
from warploom.lang import Array, Value
from warploom.operators.attention.kernels.decode.rows import QueryRows
from warploom.operators.attention.kernels.decode.settings import VECTOR, Shape

_LOG2_E = math.log2(math.e)


def weight_of(score: Any, peak: Any) -> Any:
    """`exp(score - peak)`, and 0 where both are minus infinity. They may be tiles."""
    return isa.fast_exp2((score - peak) * _LOG2_E)


def finite_peak(peak: Any) -> Any:
    """What to subtract from the scores of a row, which may have seen no key."""
    return lang.where(peak == -math.inf, 0.0, peak)


class Partial(NamedTuple):
    """`VECTOR` columns of one row. The weights in `total` and `sums` are relative to `peak`."""

    peak: Any
    total: Any
    sums: Sequence[Any]

    @staticmethod
    def load(statistics: Array, sums: Array, is_there: Any = True) -> "Partial":
        """From a pair of the peak and the total, and a vector. One that is not there is empty."""
        pair, vector = lang.alloc(f32, 2), lang.alloc(f32, VECTOR)
        pair[0], pair[1] = -math.inf, 0.0
        for column in range(VECTOR):
            vector[column] = 0.0
        with lang.when(is_there):
            isa.copy(pair, statistics)
            isa.copy(vector, sums)
        return Partial(pair[0], pair[1], [vector[column] for column in range(VECTOR)])

    def in_registers(self) -> tuple[Array, Array]:
        """The pair and the vector that `load` reads."""
        pair, vector = lang.alloc(f32, 2), lang.alloc(f32, VECTOR)
        pair[0], pair[1] = self.peak, self.total
        for column, value in enumerate(self.sums):
            vector[column] = value
        return pair, vector

    def shuffled(self, mask: int) -> "Partial":
        peak, total, *sums = (isa.shuffle_xor(x, mask) for x in (self.peak, self.total, *self.sums))
        return Partial(peak, total, sums)


def merged(parts: Sequence[Partial]) -> Partial:
    peak = lang.let(functools.reduce(lang.maximum, (part.peak for part in parts)))
    shift = lang.let(finite_peak(peak))
    weights = [lang.let(weight_of(part.peak, shift), "weight") for part in parts]

    def weighted(values: Sequence[Any]) -> Value:
        terms = map(operator.mul, values, weights)
        return lang.let(functools.reduce(operator.add, terms), "merged")

    columns = zip(*(part.sums for part in parts), strict=True)
    return Partial(peak, weighted([part.total for part in parts]), list(map(weighted, columns)))


def shared_among_threads(count: int, threads: int) -> Iterator[Value]:
    """Traces a block's loop over `count` things."""
    for turn in lang.loops(turn=lang.ceil_div(count, threads)):
        index = lang.let(turn * threads + isa.thread_index())
        with lang.when(index < count):
            yield index


def row_and_column(shape: Shape, vector: Value) -> tuple[Value, Value]:
    row, place = divmod(vector, shape.value_width // VECTOR)
    return row, place * VECTOR


class Results(NamedTuple):
    """A kernel parameter: the outputs, and the sinks, which enter only at the end."""

    o: Any
    lse: Any
    sinks: Any

    def store(self, rows: QueryRows, vector: Value, whole: Partial) -> None:
        row, column = row_and_column(rows.shape, vector)
        with lang.when(rows.exists(row)):
            place = rows.place(row)
            if self.sinks is not None:
                sink = Partial(lang.cast(self.sinks[place[1]], f32), 1.0, [0.0] * VECTOR)
                whole = merged([whole, sink])
            inverse = lang.let(lang.select(whole.total == 0, 0.0, isa.fast_reciprocal(whole.total)))
            for offset, value in enumerate(whole.sums):
                self.o[(*place, column + offset)] = value * inverse
            if self.lse is not None:
                with lang.when(column == 0):
                    self.lse[place] = whole.peak + lang.log(whole.total)
