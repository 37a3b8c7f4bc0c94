"""The small kernels after the backward kernel. Each adds up parts in a fixed order."""

from dataclasses import dataclass
from typing import ClassVar

from warploom import isa, lang
from warploom.ir.dtypes import f32
from warploom.isa.copying import copy
from warploom.lang import Array
from warploom.tile.indexing import Box
from warploom.tile.pipeline import wait_and_launch_dependents

THREADS = 256
TEAM_ROWS = 16


@dataclass(frozen=True, slots=True)
class SumSinks:
    """A block adds one head's `parts`, which are [batch, heads, tiles]."""

    name: ClassVar[str] = "attention_gradient_sinks"

    def __call__(self, parts: Array, dsinks: Array) -> None:
        isa.launch(dsinks.shape[0], threads=THREADS, dependent=True)
        wait_and_launch_dependents(True)
        head, (batch, _, tiles) = isa.block_index(), parts.shape
        totals = lang.full((8, 32), 0.0, f32)
        for i, j in lang.loops(i=lang.ceil_div(batch, 8), j=lang.ceil_div(tiles, 32)):
            totals += parts[8 * i : 8 * i + 8, head, 32 * j : 32 * j + 32]
        total = lang.sum(totals)
        with lang.when(isa.thread_index() == 0):
            dsinks[head] = total


@dataclass(frozen=True, slots=True)
class SumTeams:
    """Adds the dK and dV of the teams that share a head of keys. `blocks` is their grid."""

    name: ClassVar[str] = "attention_gradient_teams"

    widths: tuple[int, int]

    def __call__(self, parts: tuple[Array, ...], totals: tuple[Array, ...], blocks: Box) -> None:
        batches, heads, keys, _ = totals[0].shape
        isa.launch(batches * heads * lang.ceil_div(keys, TEAM_ROWS), threads=128, dependent=True)
        wait_and_launch_dependents(True)
        _, (batch, head, tile) = blocks.point(isa.block_index())
        rows, splits = slice(tile * TEAM_ROWS, (tile + 1) * TEAM_ROWS), parts[0].shape[1] // heads
        for part, total, width in zip(parts, totals, self.widths, strict=True):
            found = lang.full((TEAM_ROWS, width), 0.0, f32)
            for team in lang.loops(team=splits):
                found += part[batch, head * splits + team, rows, 0:width]
            copy(total[batch, head, rows, 0:width], found)
