"""Where each sequence's queries and keys lie, and which keys a query sees.

Lengths and offsets come from the device, and may hold anything. Each is clamped as it is read, so
that what follows from it stays inside the arrays.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from warploom import lang
from warploom.ir.dtypes import i32
from warploom.lang import Array, Value
from warploom.library import Strided
from warploom.operators.attention.problem import MAX_TOKENS, Attention


class Span(NamedTuple):
    """`length` tokens from `start`, along an array's token axis."""

    start: Any
    length: Any


class Sequences(NamedTuple):
    """A kernel parameter. The host makes it with `of`; what a call lacks is None.

    `queries` and `keys` are as the problem counts them.
    """

    count: Any
    queries: Any
    keys: Any
    cu_seqlens_q: Any
    cu_seqlens_k: Any
    cache_seqlens: Any

    @staticmethod
    def of(problem: Attention, operands: Mapping[str, Strided]) -> "Sequences":
        indices = map(operands.get, ("cu_seqlens_q", "cu_seqlens_k", "cache_seqlens"))
        return Sequences(problem.batch, problem.queries, problem.keys, *indices)

    def query_span(self, sequence: Value) -> Span:
        """Packed rows before the first offset are sequence -1, and after the last `count`."""
        if self.cu_seqlens_q is None:
            return Span(0, self.queries)
        start, end = (self._query_offset(sequence + n) for n in (0, 1))
        return Span(start, lang.let(lang.maximum(end - start, 0), "queries"))

    def key_span(self, sequence: Value) -> Span:
        """Sequences -1 and `count` have no keys."""
        exists = True if self.cu_seqlens_q is None else (sequence >= 0) & (sequence < self.count)
        start: Any = 0
        end = self.keys
        if self.cu_seqlens_k is not None:
            start, end = (_read(self.cu_seqlens_k, sequence + n, self.keys) for n in (0, 1))
        elif self.cache_seqlens is not None:
            end = _read(self.cache_seqlens, sequence, self.keys)
        return Span(start, lang.let(lang.select(exists, lang.maximum(end - start, 0), 0), "keys"))

    def find_tile(self, number: Value, tile_rows: int) -> tuple[Value, Value]:
        """The sequence that has tile `number` of the packed queries, and which of its tiles it is.

        Sequence s owns the numbers from `offset // tile_rows + s + 1`. That needs no prefix sum,
        and leaves at most one of a sequence's numbers without rows. `packed_tiles` counts them.
        """

        def first_number(sequence: Value) -> Value:
            return self._query_offset(sequence) // tile_rows + sequence + 1

        low, high = lang.alloc(i32, name="low"), lang.alloc(i32, name="high")
        low[()], high[()] = -1, self.count
        for _ in lang.while_(lambda: low[()] < high[()]):
            middle = lang.let((low[()] + high[()] + 1) // 2)
            is_reached = lang.let(first_number(middle) <= number)
            low[()] = lang.select(is_reached, middle, low[()])
            high[()] = lang.select(is_reached, high[()], middle - 1)
        sequence = lang.let(low[()])
        return sequence, lang.let(number - first_number(sequence), "tile")

    def _query_offset(self, sequence: Value) -> Value:
        offset = _read(self.cu_seqlens_q, sequence, self.queries)
        offset = lang.select(sequence > self.count, self.queries, offset)
        return lang.let(lang.select(sequence < 0, 0, offset), "offset")


class Window(NamedTuple):
    """A kernel parameter: a query sees the keys from `left` before its own place to `right` after.

    A query's own place is its index plus the keys less the queries. None is no limit.
    """

    left: Any
    right: Any

    @staticmethod
    def of(problem: Attention) -> "Window":
        return Window(*(side and min(side, MAX_TOKENS) for side in problem.window))

    def first_key(self, place: Any) -> Any:
        """Of a query at `place`, which may be a tile of places. It may be negative."""
        return 0 if self.left is None else place - self.left

    def end_key(self, place: Any, keys: Any) -> Any:
        """The one after the last that it sees."""
        return keys if self.right is None else lang.minimum(place + self.right + 1, keys)


def packed_tiles(problem: Attention, tile_rows: int) -> int:
    """How many numbers `Sequences.find_tile` deals out."""
    return problem.queries // tile_rows + problem.batch + 2


def clamp(value: Any, low: Any, high: Any) -> Value:
    return lang.cast(lang.minimum(lang.maximum(value, low), high), i32)


def _read(indices: Array, place: Value, most: Value) -> Value:
    return lang.let(clamp(indices[clamp(place, 0, indices.shape[0] - 1)], 0, most), "index")
