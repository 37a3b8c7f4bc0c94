"""What one warp's access to memory costs, given each lane's address."""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

from warploom.diagnosis.chips import WARP_THREADS

BANKS, BANK_BYTES = 32, 4
LINE_BYTES, SECTOR_BYTES = 128, 32


class AccessCost(NamedTuple):
    """The load-store pipe takes a cycle for each pass. `least` is with the best addresses."""

    passes: float = 0
    least_passes: float = 0
    sectors: float = 0
    least_sectors: float = 0


def ideal_access(lanes: int, width_bytes: int) -> AccessCost:
    """That of so many lanes which touch neighbouring, aligned elements."""
    passes = math.ceil(lanes * width_bytes / LINE_BYTES)
    sectors = math.ceil(lanes * width_bytes / SECTOR_BYTES)
    return AccessCost(passes, passes, sectors, sectors)


def global_access(addresses: Sequence[int], width_bytes: int) -> AccessCost:
    """A pass serves one line of 128 bytes, and memory moves sectors of 32."""
    distinct = set(addresses)
    best = ideal_access(len(distinct), width_bytes)
    lines = {address // LINE_BYTES for address in distinct}
    sectors = {address // SECTOR_BYTES for address in distinct}
    return best._replace(passes=len(lines), sectors=len(sectors))


def shared_access(addresses: Sequence[int | None], width_bytes: int) -> AccessCost:
    """A pass serves one word of each bank. An idle lane's address is None.

    Wide accesses go a half or a quarter of the warp at a time, so lanes of different groups never
    conflict. Where the lanes repeat addresses enough, two groups share a pass.
    """
    words = max(width_bytes // BANK_BYTES, 1)
    group = WARP_THREADS // words
    if words > 1 and len(addresses) == WARP_THREADS and _pairs_up(addresses):
        group *= 2
    passes = least = 0
    for first in range(0, len(addresses), group):
        touched = {a // BANK_BYTES for a in addresses[first : first + group] if a is not None}
        banks = collections.Counter(word % BANKS for word in touched)
        passes += max(banks.values(), default=0)
        least += bool(banks)
    return AccessCost(passes, least)


def matrix_access(rows: Sequence[int]) -> AccessCost:
    """That of ldmatrix or stmatrix, where each eight lanes name the rows of a matrix."""
    matrices = [shared_access(rows[first : first + 8], 16) for first in range(0, len(rows), 8)]
    return AccessCost(sum(matrix.passes for matrix in matrices), len(matrices))


def _pairs_up(addresses: Sequence[int | None]) -> bool:
    """Whether each lane shares its address with its neighbour, or each with its next but one."""
    return any(
        all(
            address is None or addresses[lane ^ step] in (None, address)
            for lane, address in enumerate(addresses)
        )
        for step in (1, 2)
    )
