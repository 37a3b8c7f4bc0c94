"""How many bytes a block brings from L2 into its SM's L1, where its warps then share them."""

from collections.abc import Sequence

from warploom.diagnosis.accesses import SECTOR_BYTES
from warploom.diagnosis.warp import COLUMNS, Trace

_SECTORS = COLUMNS.index("sectors")


def footprint_bytes(warps: Sequence[Trace], instructions: Sequence[int], block_warps: int) -> float:
    """What these loads of one array touch in a whole block, from the traces of some of its warps.

    A trace keeps only the range of each load and a count of sectors. Ranges that are filled are
    joined. Those with gaps are added up, unless they are the very same.
    """
    touched: dict[tuple[int, int], float] = {}  # sectors, by their range
    ranges = 0
    for trace in warps:
        for index in trace.spans.keys() & instructions:
            low, high = trace.spans[index]
            span = low // SECTOR_BYTES, -(-high // SECTOR_BYTES)
            touched[span] = max(touched.get(span, 0), trace.counts[index, _SECTORS])
            ranges += 1
    if not touched:
        return 0
    sectors, reached = 0.0, 0
    for (low, high), count in sorted(touched.items()):
        if count < high - low:
            sectors += count
        else:
            sectors += max(high - max(low, reached), 0)
            reached = max(reached, high)
    if len(touched) * len(warps) > ranges:  # the warps differ, so those not seen will too
        sectors *= block_warps / len(warps)
    lows, highs = zip(*touched, strict=True)
    return SECTOR_BYTES * min(sectors, max(highs) - min(lows))
