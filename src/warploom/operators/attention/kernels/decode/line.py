"""The tiles of all sequences, laid end to end. Each warp measures that line for itself."""

from typing import Any, NamedTuple

from warploom import isa, lang
from warploom.ir.dtypes import i32
from warploom.lang import Array, Value
from warploom.operators.attention.kernels.decode.mainloop import Scores
from warploom.operators.attention.kernels.decode.settings import (
    Settings,
    Shape,
    setup_tiles,
)
from warploom.operators.attention.kernels.sequences import Sequences, Span


class Stretch(NamedTuple):
    """One sequence's part of the line: so many `laps` over its tiles from `first` to `end`."""

    queries: Span
    keys: Value
    first: Any
    end: Value
    laps: Any
    lap_length: Value  # its tiles, after what it costs to start on them


class Line:
    """Packed rows that lie outside the offsets are sequences -1 and `count`, with no keys."""

    def __init__(
        self, sequences: Sequences, scores: Scores, shape: Shape, tiles: Value, s: Settings
    ) -> None:
        self.sequences, self.scores, self.s = sequences, scores, s
        self.group, self.rows_in_a_lap = shape.group, tiles * shape.rows
        self.is_packed = sequences.cu_seqlens_q is not None
        self.first_sequence, self.end_sequence = -self.is_packed, sequences.count + self.is_packed

    def stretch(self, sequence: Value) -> Stretch:
        queries, keys = (
            self.sequences.query_span(sequence),
            self.sequences.key_span(sequence).length,
        )
        laps: Any = 1
        if self.is_packed:
            keys = lang.let(lang.select(queries.length > 0, keys, 0))
            laps = lang.ceil_div(queries.length * self.group, self.rows_in_a_lap)
            laps = lang.let(lang.maximum(laps, 1))
        first, end = self.scores.tiles(keys, queries.length)
        return Stretch(queries, keys, first, end, laps, lang.let(setup_tiles(self.s) + end - first))

    def length(self) -> Value:
        total = lang.alloc(i32)
        total[()] = 0
        for turn in lang.loops(turn=self._turns):
            total[()] += self._lane_length(turn)
        return _warp_sum(total[()])

    def find(self, place: Value) -> tuple[Array, Array]:
        """Registers that hold the first sequence to end after `place`, and where it starts."""
        sequence, offset = lang.alloc(i32), lang.alloc(i32)
        sequence[()], offset[()] = self.first_sequence, 0
        for turn in lang.loops(turn=self._turns):
            with lang.when(sequence[()] == self.first_sequence + turn * 32):  # all so far ended
                length = lang.let(self._lane_length(turn))
                has_ended = lang.let(offset[()] + _running_sum(length) <= place)
                sequence[()] += isa.popcount(isa.ballot(has_ended))
                offset[()] += _warp_sum(lang.select(has_ended, length, 0))
        return sequence, offset

    @property
    def _turns(self) -> Value:
        """Each lane takes one sequence in a turn."""
        return lang.ceil_div(self.end_sequence - self.first_sequence, 32)

    def _lane_length(self, turn: Value) -> Value:
        sequence = self.first_sequence + turn * 32 + isa.lane_index()
        stretch = self.stretch(sequence)
        return lang.select(sequence < self.end_sequence, stretch.laps * stretch.lap_length, 0)


def _warp_sum(value: Value) -> Value:
    for bit in range(5):
        value = lang.let(value + isa.shuffle_xor(value, 1 << bit))
    return value


def _running_sum(value: Value) -> Value:
    """The sum over this lane and those before it."""
    lane = isa.lane_index()
    for bit in range(5):
        earlier = isa.shuffle(value, lane - (1 << bit))
        value = lang.let(value + lang.select(lane >= 1 << bit, earlier, 0))
    return value
