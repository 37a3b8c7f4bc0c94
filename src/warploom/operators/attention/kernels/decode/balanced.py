"""Decoding for sequences of very different lengths, in the manner of stream-K.

The tiles of all sequences are laid end to end, and cut into equal runs. A block has one run, for
one head of keys. A sequence that lies within a run is finished there. One that is cut leaves a
partial result for each run, which a second kernel merges. No block waits for another.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from warploom import isa, lang
from warploom.ir.dtypes import i32
from warploom.lang import Array, Value
from warploom.operators.attention.kernels.decode.cache import Cache, CacheReader, TileLoader, Walk
from warploom.operators.attention.kernels.decode.mainloop import MainLoop, Scores
from warploom.operators.attention.kernels.decode.partials import (
    Partial,
    Results,
    Rows,
    merged,
    shared_among_threads,
)
from warploom.operators.attention.kernels.decode.settings import (
    VECTOR,
    Settings,
    Shape,
    setup_tiles,
)
from warploom.tile.pipeline import wait_and_launch_dependents

_MERGE_THREADS = 128
_MERGE_LANES, _MERGE_LOADS = 4, 4  # lanes that share a vector, and the parts each has in flight


class Workspace(NamedTuple):
    """A kernel parameter.

    At most one cut sequence starts in each run, and at most one enters it. `cuts[run]` has the
    first one's number, and how many runs it touches, or 0. The partial results are [runs, 2,
    sections, vectors, ...], with those of the entering sequence at 0 and of the starting one at 1.
    """

    cuts: Any
    statistics: Any
    sums: Any


@dataclass(frozen=True)
class Balanced:
    name: ClassVar[str] = "attention_decode_balanced"
    shape: Shape
    s: Settings

    def __call__(
        self,
        q: Array,
        cache: Cache,
        scores: Scores,
        results: Results,
        workspace: Workspace,
    ) -> None:
        s, threads, (runs, _, sections, *_) = self.s, self.s.warps * 32, workspace.sums.shape
        isa.launch(runs * sections, threads=threads, dependent=True)
        run, section = map(lang.let, divmod(isa.block_index(), sections))
        rows = Rows(self.shape, section, q.shape[2])
        reader = CacheReader(cache, self.shape, bypass_l1=False)
        loop = MainLoop(q, scores, rows, s)
        line = _Line(reader, scores, q, s)
        wait_and_launch_dependents(True)

        quota = lang.let(lang.maximum(lang.ceil_div(line.length(), runs), 2 * setup_tiles(s)))
        start, stop = lang.let(run * quota), lang.let((run + 1) * quota)
        next_sequence, next_offset = line.find(start)
        keeps_record = (section == 0) & (isa.thread_index() == 0)
        with lang.when(keeps_record):
            workspace.cuts[run, 1] = 0
        for _ in lang.while_(lambda: (next_offset[()] < stop) & (next_sequence[()] < q.shape[0])):
            sequence, offset = lang.let(next_sequence[()]), lang.let(next_offset[()])
            keys = reader.length(sequence)
            first, end = scores.tiles(keys, rows.queries, s.tile_keys)
            after = lang.let(offset + line.cost(keys))
            own_first = lang.let(lang.maximum(end - (after - start), first))
            own_end = lang.let(lang.minimum(end - (after - stop), end))
            walk = Walk(sequence, keys, own_first + isa.warp_index(), own_end, s.warps)
            loader = TileLoader(reader, loop.stages, rows.kv_head, walk)
            loop.load_queries(sequence)
            loader.fill()
            loop.run(loader)

            starts_here = offset >= start
            for vector in shared_among_threads(self.shape.vectors, threads):
                found = loop.result(vector)
                with lang.when(starts_here & (after <= stop)):
                    results.store(rows, sequence, vector, found)
                with lang.otherwise():
                    place = run, lang.cast(starts_here, i32), section, vector
                    statistics, sums = found.in_registers()
                    isa.copy(workspace.statistics[place], statistics)
                    isa.copy(workspace.sums[place], sums)
            with lang.when(keeps_record & starts_here & (after > stop)):
                workspace.cuts[run, 0] = sequence
                workspace.cuts[run, 1] = (after - 1) // quota - run + 1
            next_sequence[()], next_offset[()] = sequence + 1, after
            isa.sync_threads()


class _Line:
    """The sequences laid end to end. Each warp measures it for itself, 32 sequences at a time."""

    def __init__(self, reader: CacheReader, scores: Scores, q: Array, s: Settings) -> None:
        self.reader, self.scores, self.s = reader, scores, s
        self.batch, self.queries = q.shape[0], q.shape[2]

    def cost(self, keys: Value) -> Value:
        first, end = self.scores.tiles(keys, self.queries, self.s.tile_keys)
        return setup_tiles(self.s) + end - first

    def _lane_cost(self, turn: Value) -> Value:
        sequence = turn * 32 + isa.lane_index()
        keys = self.reader.length(lang.minimum(sequence, self.batch - 1))
        return lang.select(sequence < self.batch, self.cost(keys), 0)

    def length(self) -> Value:
        total = lang.alloc(i32)
        total[()] = 0
        for turn in lang.loops(turn=lang.ceil_div(self.batch, 32)):
            total[()] += self._lane_cost(turn)
        return _warp_sum(total[()])

    def find(self, place: Value) -> tuple[Array, Array]:
        """Registers that hold the first sequence to end after `place`, and where it starts."""
        sequence, offset = lang.alloc(i32), lang.alloc(i32)
        sequence[()] = offset[()] = 0
        for turn in lang.loops(turn=lang.ceil_div(self.batch, 32)):
            with lang.when(sequence[()] == turn * 32):  # all before have ended
                cost = lang.let(self._lane_cost(turn))
                has_ended = lang.let(offset[()] + _running_sum(cost) <= place)
                sequence[()] += isa.popcount(isa.ballot(has_ended))
                offset[()] += _warp_sum(lang.select(has_ended, cost, 0))
        return sequence, offset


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


@dataclass(frozen=True)
class Merge:
    """Finishes the sequences that were cut."""

    name: ClassVar[str] = "attention_decode_merge"
    shape: Shape

    def __call__(self, results: Results, workspace: Workspace) -> None:
        runs, _, sections, *_ = workspace.sums.shape
        pieces = lang.ceil_div(self.shape.vectors * _MERGE_LANES, _MERGE_THREADS)
        isa.launch(runs * sections * pieces, threads=_MERGE_THREADS, dependent=True)
        run, section = map(lang.let, divmod(isa.block_index() // pieces, sections))
        thread = isa.block_index() % pieces * _MERGE_THREADS + isa.thread_index()
        vector, lane = divmod(thread, _MERGE_LANES)
        rows = Rows(self.shape, section, results.o.shape[2])
        wait_and_launch_dependents(True)

        count, exists = lang.let(workspace.cuts[run, 1]), vector < self.shape.vectors
        with lang.when(count > 0):
            sequence = lang.let(workspace.cuts[run, 0])
            statistics, sums = Partial(-math.inf, 0.0, [0.0] * VECTOR).in_registers()

            def so_far() -> Partial:
                return Partial(statistics[0], statistics[1], [sums[n] for n in range(VECTOR)])

            for turn in lang.loops(turn=lang.ceil_div(count, _MERGE_LANES * _MERGE_LOADS)):
                parts = [so_far()]
                for load in range(_MERGE_LOADS):
                    part = (turn * _MERGE_LOADS + load) * _MERGE_LANES + lane
                    place = run + part, lang.cast(part == 0, i32), section, vector
                    pair = workspace.statistics[place], workspace.sums[place]
                    parts.append(Partial.load(*pair, is_there=exists & (part < count)))
                statistics[...], sums[...] = merged(parts).in_registers()
            whole = so_far()
            for mask in (1, 2):
                whole = merged([whole, whole.shuffled(mask)])
            with lang.when(exists & (lane == 0)):
                results.store(rows, sequence, vector, whole)
