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
from warploom.operators.attention.kernels.decode.line import Line
from warploom.operators.attention.kernels.decode.mainloop import KeyLoop, Scores
from warploom.operators.attention.kernels.decode.partials import (
    Partial,
    Results,
    merged,
    shared_among_threads,
)
from warploom.operators.attention.kernels.decode.rows import QueryRows
from warploom.operators.attention.kernels.decode.settings import (
    VECTOR,
    Settings,
    Shape,
    setup_tiles,
)
from warploom.operators.attention.kernels.sequences import Sequences, clamp
from warploom.tile.pipeline import wait_and_launch_dependents

_RUNS, _SEQUENCE, _LAP = CUT_FIELDS = range(3)
_MERGE_THREADS = 128
_MERGE_LANES, _MERGE_LOADS = 4, 4  # lanes that share a vector, and the parts each has in flight


class Workspace(NamedTuple):
    """A kernel parameter.

    At most one cut sequence starts in each run, and at most one enters it. `cuts[run]` has how many
    runs the first touches, or 0, and then its number and lap. The partial results are [runs, 2,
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
        sequences: Sequences,
        tiles: Value,
        workspace: Workspace,
    ) -> None:
        s, threads, (runs, _, sections, *_) = self.s, self.s.warps * 32, workspace.sums.shape
        isa.launch(runs * sections, threads=threads, dependent=True)
        run, section = map(lang.let, divmod(isa.block_index(), sections))
        reader = CacheReader(cache, self.shape, bypass_l1=False)
        loop = KeyLoop(q, scores, self.shape, s)
        line = Line(sequences, scores, self.shape, tiles, s)
        wait_and_launch_dependents(True)

        quota = lang.let(lang.maximum(lang.ceil_div(line.length(), runs), 2 * setup_tiles(s)))
        start, stop = lang.let(run * quota), lang.let((run + 1) * quota)
        current, current_start = line.find(start)
        reached = lang.alloc(i32)
        reached[()] = start
        keeps_record = (section == 0) & (isa.thread_index() == 0)
        with lang.when(keeps_record):
            workspace.cuts[run, _RUNS] = 0
        for _ in lang.while_(lambda: (reached[()] < stop) & (current[()] < line.end_sequence)):
            sequence = lang.let(current[()])
            stretch = line.stretch(sequence)
            lap = (reached[()] - current_start[()]) // stretch.lap_length if line.is_packed else 0
            lap_start = lang.let(current_start[()] + lap * stretch.lap_length)
            lap_end = lang.let(lap_start + stretch.lap_length)
            first = lang.let(lang.maximum(stretch.end - (lap_end - start), stretch.first))
            end = lang.let(lang.minimum(stretch.end - (lap_end - stop), stretch.end))

            rows = QueryRows(
                self.shape, section, tiles, _batch(sequences, sequence), stretch.queries, lap
            )
            cached = clamp(sequence, 0, sequences.count - 1)
            walk = Walk(cached, stretch.keys, first + isa.warp_index(), end, s.warps)
            loader = TileLoader(reader, loop.stages, rows.kv_head, walk)
            loop.load_queries(rows)
            loader.fill()
            loop.run(rows, loader)

            starts_here, ends_here = lap_start >= start, lap_end <= stop
            for vector in shared_among_threads(self.shape.vectors, threads):
                found = loop.result(vector)
                with lang.when(starts_here & ends_here):
                    results.store(rows, vector, found)
                with lang.otherwise():
                    place = run, lang.cast(starts_here, i32), section, vector
                    statistics, sums = found.in_registers()
                    isa.copy(workspace.statistics[place], statistics)
                    isa.copy(workspace.sums[place], sums)
            with lang.when(keeps_record & starts_here & ~ends_here):
                workspace.cuts[run, _RUNS] = (lap_end - 1) // quota - run + 1
                workspace.cuts[run, _SEQUENCE], workspace.cuts[run, _LAP] = sequence, lap
            with lang.when(lap + 1 == stretch.laps):
                current[()], current_start[()] = sequence + 1, lap_end
            reached[()] = lap_end
            isa.sync_threads()


def _batch(sequences: Sequences, sequence: Value) -> Any:
    """A sequence's index along the first axis of `q`."""
    return sequence if sequences.cu_seqlens_q is None else 0


@dataclass(frozen=True)
class Merge:
    """Finishes the sequences that were cut."""

    name: ClassVar[str] = "attention_decode_merge"
    shape: Shape

    def __call__(
        self, results: Results, sequences: Sequences, tiles: Value, workspace: Workspace
    ) -> None:
        runs, _, sections, *_ = workspace.sums.shape
        pieces = lang.ceil_div(self.shape.vectors * _MERGE_LANES, _MERGE_THREADS)
        isa.launch(runs * sections * pieces, threads=_MERGE_THREADS, dependent=True)
        run, section = map(lang.let, divmod(isa.block_index() // pieces, sections))
        thread = isa.block_index() % pieces * _MERGE_THREADS + isa.thread_index()
        vector, lane = divmod(thread, _MERGE_LANES)
        wait_and_launch_dependents(True)

        count, exists = lang.let(workspace.cuts[run, _RUNS]), vector < self.shape.vectors
        with lang.when(count > 0):
            sequence, lap = (lang.let(workspace.cuts[run, field]) for field in (_SEQUENCE, _LAP))
            queries = sequences.query_span(sequence)
            rows = QueryRows(self.shape, section, tiles, _batch(sequences, sequence), queries, lap)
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
                results.store(rows, vector, whole)
