"""Sets of a block's threads that run in step.

A value of the program is one number if all the set's threads agree on it, and else an array with
an entry for each. Integers and conditions are Python's; floats are NumPy's, in their own type.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

WARP, WARPGROUP = 32, 128
_MOST_REMEMBERED = 8192


def entry(values: np.ndarray, index: Any) -> Any:
    """One element, as the program holds a number."""
    value = values[index]
    return value.item() if values.dtype.kind in "iub" else value


def collapsed(values: Any) -> Any:
    """One number in place of an array whose entries are all the same."""
    if values.__class__ is np.ndarray and values.tobytes() == values[:1].tobytes() * len(values):
        return entry(values, 0)
    return values


def _bits_of(mask: np.ndarray) -> int:
    return int.from_bytes(np.packbits(mask, bitorder="little").tobytes(), "little")


def spans(numbers: Sequence[int] | np.ndarray, noun: str) -> str:
    """Such as "warp 3" or "threads 0-31, 64"."""
    ordered = np.unique(numbers)
    runs = np.split(ordered, np.flatnonzero(np.diff(ordered) > 1) + 1)
    words = [f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs]
    listed = ", ".join(words if len(words) <= 6 else [*words[:4], "...", words[-1]])
    return f"{noun}{'s' * (len(ordered) > 1)} {listed}"


class Lanes:
    """Some of a block's `total` threads. It serves every block, and remembers what it works out."""

    def __init__(self, bits: int, total: int, family: dict[int, Lanes]) -> None:
        self.bits, self.total, self._family = bits, total, family
        packed = np.frombuffer(bits.to_bytes(-(-total // 8), "little"), np.uint8)
        self.mask = np.unpackbits(packed, count=total, bitorder="little").view(bool)
        self.threads = np.flatnonzero(self.mask)
        self.count, self.first = len(self.threads), int(self.threads[0])
        dense = self.threads[-1] - self.first + 1 == self.count
        self.rows: Any = slice(self.first, self.first + self.count) if dense else self.threads
        self.each: Any = collapsed(self.threads)
        index = self.threads.astype(np.int32)
        self.thread_index = collapsed(index)
        self.warp_index, self.lane_index = collapsed(index // WARP), collapsed(index % WARP)
        self.memo: dict[Hashable, Any] = {}

    @staticmethod
    def every(total: int) -> Lanes:
        return Lanes((1 << total) - 1, total, {})

    def __str__(self) -> str:
        if self.count > 1 and self.is_whole(WARP):
            return spans(self.threads // WARP, "warp")
        return spans(self.threads, "thread")

    def keep(self, key: Hashable, value: Any) -> Any:
        if len(self.memo) > _MOST_REMEMBERED:
            self.memo.clear()
        self.memo[key] = value
        return value

    def of(self, bits: int) -> Lanes:
        """Another set of the same block's threads, which must not be empty."""
        if bits == self.bits:
            return self
        if bits not in self._family:
            if len(self._family) > _MOST_REMEMBERED:
                self._family.clear()
            self._family[bits] = Lanes(bits, self.total, self._family)
        return self._family[bits]

    def between(self, start: int, stop: int) -> Lanes | None:
        bits = self.bits & (1 << stop) - (1 << start)
        return self.of(bits) if bits else None

    def where(self, condition: Any) -> Lanes | None:
        """The threads for which `condition` holds, or None if there are none."""
        if condition.__class__ is not np.ndarray:
            return self if condition else None
        key = condition.tobytes()
        if key in self.memo:
            return self.memo[key]
        mask = np.zeros(self.total, bool)
        mask[self.threads] = condition
        return self.keep(key, self.of(_bits_of(mask)) if condition.any() else None)

    def places(self, part: Lanes) -> np.ndarray:
        """Where the threads of `part` stand among these."""
        found = self.memo.get(part)
        if found is None:
            found = self.keep(part, np.searchsorted(self.threads, part.threads))
        return found

    def pick(self, part: Lanes, *values: Any) -> Sequence[Any]:
        """The same values, for `part` of these threads."""
        if part is self:
            return values
        places = self.places(part)
        if part.count == 1:
            return [entry(v, places[0]) if v.__class__ is np.ndarray else v for v in values]
        return [v[places] if v.__class__ is np.ndarray else v for v in values]

    def split(self, *keys: Any) -> list[tuple[Lanes, Sequence[Any]]]:
        """The parts that agree on the integer `keys`, each with its values of them."""
        keys = tuple(map(collapsed, keys))
        varying = next((n for n, key in enumerate(keys) if key.__class__ is np.ndarray), None)
        if varying is None:
            return [(self, keys)]
        parts = []
        for value in sorted(set(keys[varying].tolist())):
            part = self.where(keys[varying] == value)
            assert part is not None
            parts += part.split(*self.pick(part, *keys))
        return parts

    def units(self, size: int) -> list[Lanes]:
        """These threads, warp by warp or warpgroup by warpgroup."""
        found = self.memo.get(("units", size))
        if found is None:
            parts = (self.between(start, start + size) for start in range(0, self.total, size))
            found = self.keep(("units", size), [part for part in parts if part])
        return found

    def rounded(self, size: int) -> Lanes:
        """All the threads of the warps or warpgroups that these belong to."""
        found = self.memo.get(("rounded", size))
        if found is None:
            bits = sum((1 << size) - 1 << part.first // size * size for part in self.units(size))
            found = self.keep(("rounded", size), self.of(bits & (1 << self.total) - 1))
        return found

    def is_whole(self, size: int) -> bool:
        return self.rounded(size).bits == self.bits

    @functools.cached_property
    def elected(self) -> Any:
        return self.lane_index == 0
