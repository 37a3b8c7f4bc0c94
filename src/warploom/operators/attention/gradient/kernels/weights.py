"""Finds the softmax again from the log-sum-exp, on a tile that is keys by queries."""

import math
from typing import Any, NamedTuple

from warploom import isa, lang
from warploom.ir.dtypes import DType
from warploom.lang import Array
from warploom.operators.attention.gradient.kernels.spec import ROWS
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
    dtype: DType

    def find(
        self,
        scores: Array,
        statistics: Array,
        tile: KeyTile,
        step: QueryTile,
        has_edge: Any,
        top: Any,
    ) -> Array:
        """Returns the weights, and leaves in `scores` the slope of each by its scaled product.

        `scores` holds the products of the tile's keys from `top` and the step's queries. With no
        softcap a weight is its own slope, and takes no further register.
        """
        scoring, (keys, queries) = self.scoring, scores.shape
        scoring.cap(scores)
        with lang.when(has_edge):
            key, place = tile.key + top, step.row + tile.keys - tile.queries
            self._hide_edges(scores, lang.let(key - place), lang.let(tile.keys - key))
        weights = scores
        if scoring.softcap is not None:
            weights = lang.alloc(self.dtype, keys, queries, space="fragment", name="weights")
        for first in range(0, queries, _COLUMNS):
            columns = slice(first, first + _COLUMNS)
            part = scores[:, columns]
            mask = self._mask(tile, step, top, first)
            found = self._exponentials(part, statistics[:, columns], mask)
            weights[:, columns] = found
            if scoring.softcap is not None:
                # A hidden score is minus infinity, which must not meet its weight of 0.
                part[...] = found * lang.maximum(lang.fma(-part, part, 1.0), 0.0)
        return weights

    def _hide_edges(self, scores: Array, first_query: Any, real_keys: Any) -> None:
        """The first key is the own place of column `first_query`."""
        (left, right), (row, column) = self.window, lang.indices(scores)
        # Less this thread's first column, each of its columns is a constant and takes no register.
        own = isa.thread_index() % 4 * 2
        column, first_query = column - own, first_query - own
        is_seen = row < real_keys
        if right is not None:
            is_seen = is_seen & (column >= row + (first_query - right))
        if left is not None:
            is_seen = is_seen & (column <= row + (first_query + left))
        scores[...] = lang.where(is_seen, scores, -math.inf)

    def _mask(self, tile: KeyTile, step: QueryTile, top: Any, column: int) -> Array | None:
        """Past the mask's edge its last element stands in, which is cheaper than a test."""
        if (whole := self.scoring.mask) is None:
            return None
        mask = whole[lang.let(tile.batch), lang.let(step.head)]
        key, row = lang.let(tile.key + top), lang.let(step.row + column)
        part = lang.alloc(mask.dtype, ROWS, _COLUMNS, space="fragment", name="mask")
        for i, j in isa.elements(part):
            rows = mask if mask.ndim == 1 else mask[lang.minimum(row + j, mask.shape[0] - 1)]
            part[i, j] = rows[lang.minimum(key + i, mask.shape[-1] - 1)]
        return part

    def _exponentials(self, scores: Array, statistics: Array, mask: Array | None) -> Any:
        multiplier = self.scoring.multiplier
        if self.scoring.is_additive:
            shifted = lang.fma(scores, multiplier, mask) + statistics[SHIFT]
            return isa.fast_exp2(lang.fma(shifted, LOG2_E, statistics[REST]))
        exponents = lang.fma(scores, multiplier * LOG2_E, statistics[SHIFT])
        return isa.fast_exp2(exponents if mask is None else lang.where(mask, exponents, -math.inf))
