"""Finds the softmax again from the log-sum-exp, on a tile that is keys by queries."""

import math
from typing import Any, NamedTuple

from warploom import isa, lang
from warploom.lang import Array
from warploom.operators.attention.gradient.kernels.work import KeyTile, QueryTile
from warploom.operators.attention.kernels.sequences import Window
from warploom.operators.attention.kernels.softmax import LOG2_E, Scoring

# The statistics of a query. DELTA is `sum(o * do) - dlse`. SHIFT, added to a score, gives the
# logarithm of its weight: in base 2, or under an additive mask in base e. REST is the part of the
# log-sum-exp that such a mask has crowded out, in base 2.
DELTA, SHIFT, REST = range(3)
_COLUMNS = 16  # taken so many at a time, to keep few registers for masks and statistics


def statistic_count(is_additive: bool) -> int:
    return 3 if is_additive else 2


class Weights(NamedTuple):
    scoring: Scoring
    window: Window

    def find(
        self,
        weights: Array,
        scores: Array,
        statistics: Array,
        tile: KeyTile,
        step: QueryTile,
        key: Any,
    ) -> None:
        """Fills `weights`, and leaves in `scores` the slope of each weight by its scaled product.

        `scores` holds the products of the keys from `key` and the step's queries.
        """
        scoring, (keys, queries) = self.scoring, scores.shape
        scoring.cap(scores)
        place = step.row + tile.keys - tile.queries
        has_edge = key + keys > self.window.end_key(place, tile.keys)
        if self.window.left is not None:
            has_edge |= key < self.window.first_key(place + queries - 1)
        with lang.when(has_edge):
            self._hide_edges(scores, lang.let(key - place), lang.let(tile.keys - key))
        for first in range(0, queries, _COLUMNS):
            columns = slice(first, first + _COLUMNS)
            part = scores[:, columns]
            mask = self._mask(tile, step, slice(key, key + keys), step.row + first)
            found = self._exponentials(part, statistics[:, columns], mask)
            weights[:, columns] = found
            if scoring.softcap is None:
                part[...] = found
            else:  # a hidden score is minus infinity, which must not meet its weight of 0
                part[...] = found * lang.maximum(lang.fma(-part, part, 1.0), 0.0)

    def _hide_edges(self, scores: Array, first_query: Any, real_keys: Any) -> None:
        """The first key is the own place of column `first_query`."""
        (left, right), (row, column) = self.window, lang.indices(scores)
        is_seen = row < real_keys
        if right is not None:
            is_seen = is_seen & (column - row >= first_query - right)
        if left is not None:
            is_seen = is_seen & (column - row <= first_query + left)
        scores[...] = lang.where(is_seen, scores, -math.inf)

    def _mask(self, tile: KeyTile, step: QueryTile, keys: slice, row: Any) -> Array | None:
        if (mask := self.scoring.mask) is None:
            return None
        if mask.ndim == 3:
            return mask[tile.batch, step.head, keys][:, None]
        return mask[tile.batch, step.head, row : row + _COLUMNS, keys].T

    def _exponentials(self, scores: Array, statistics: Array, mask: Array | None) -> Array:
        multiplier = self.scoring.multiplier
        if self.scoring.is_additive:
            shifted = lang.fma(scores, multiplier, mask) + statistics[SHIFT]
            return isa.fast_exp2(lang.fma(shifted, LOG2_E, statistics[REST]))
        exponents = lang.fma(scores, multiplier * LOG2_E, statistics[SHIFT])
        return isa.fast_exp2(exponents if mask is None else lang.where(mask, exponents, -math.inf))
