"""The time that decoding takes, and which configurations cope with uneven lengths."""

import math

from warploom.errors import Error
from warploom.lang import ceil_div
from warploom.library import Gpu, roofline
from warploom.operators.attention.kernels.decode.settings import (
    Settings,
    Shape,
    runs_of,
    sections_of,
    shared_bytes,
)
from warploom.operators.attention.problem import Attention

_LATENCY_US = 0.9  # of a load, while memory is busy
_SM_BYTES_PER_US = 66e3
_L2_BYTES_PER_US = 5.5e6
_START_US, _BLOCK_US, _MERGE_US = 1.3, 1.2, 2.6
_WARPS_PER_SM = 12  # that registers leave room for
_TOLERATED_US = 5.0  # that a lone sequence may take, beyond the time of its bytes
_MOST_WAVES = 6


def estimate_us(problem: Attention, s: Settings, gpu: Gpu) -> float:
    """With every cache full."""
    blocks, slots = _blocks(problem, s, gpu), _slots(problem, s, gpu)
    keys = problem.batch * sections_of(problem) * _keys_read(problem)
    waves = ceil_div(blocks, slots)
    sharing = ceil_div(min(blocks, slots), gpu.sms)
    streaming = waves * _block_us(problem, s, keys / blocks, sharing)
    rereads = keys * _key_bytes(problem) / _L2_BYTES_PER_US
    unique = problem.batch * problem.kv_heads * _keys_read(problem) * _key_bytes(problem)
    moving = roofline.slowest(roofline.memory_us(unique, gpu, 1.0), rereads, sharpness=8)
    # A block starts and ends while others on its SM keep memory busy.
    starts = problem.batch / runs_of(problem, s, gpu) if s.blocks_per_sm else waves - 1
    busy = roofline.slowest(moving, streaming + starts * _BLOCK_US, sharpness=8)
    return _START_US + busy + (_MERGE_US if s.blocks_per_sm else 0.1 * math.log2(s.splits))


def require_even_work(problem: Attention, s: Settings, gpu: Gpu) -> None:
    """Refuses a cluster for each sequence, where lengths that only the device knows could idle it.

    The tuner times full caches, and so would not see that.
    """
    if s.blocks_per_sm or not problem.lengths or problem.batch < 2:
        return
    keys = _keys_read(problem)
    alone = _block_us(problem, s, keys / s.splits, 1)
    least = roofline.memory_us(problem.kv_heads * keys * _key_bytes(problem), gpu)
    if alone > 1.5 * least + _TOLERATED_US:
        raise Error(f"one long sequence would keep {s.splits} blocks a head busy, and no others.")
    if s.splits > 1 and _blocks(problem, s, gpu) > _MOST_WAVES * _slots(problem, s, gpu):
        raise Error("on short sequences, most of its time would go to starting blocks.")


def _block_us(problem: Attention, s: Settings, keys: float, sharing: int) -> float:
    """For one block to take in so many keys, while `sharing` blocks are on its SM."""
    shape = Shape.of(problem)
    steps = math.ceil(keys / s.tile_keys / s.warps)
    tile_bytes = s.tile_keys * _key_bytes(problem)
    instructions = 60 + tile_bytes / 8192 * (110 + 110 * shape.mma_rows / 8)
    # A warp issues an instruction in about three cycles, and an SM four in one.
    step_us = instructions * max(3, sharing * s.warps / 4) / roofline.CYCLES_PER_US
    loading_us = sharing * s.warps * tile_bytes / _SM_BYTES_PER_US
    return steps * max(step_us, loading_us, (step_us + _LATENCY_US) / s.stages)


def _keys_read(problem: Attention) -> int:
    left = problem.window[0]
    return problem.keys if left is None else min(problem.keys, left + problem.mean_lengths[0])


def _key_bytes(problem: Attention) -> int:
    return 2 * (problem.width + problem.v_width)


def _blocks(problem: Attention, s: Settings, gpu: Gpu) -> int:
    each = runs_of(problem, s, gpu) if s.blocks_per_sm else problem.batch * s.splits
    return max(1, each * sections_of(problem))


def _slots(problem: Attention, s: Settings, gpu: Gpu) -> int:
    """How many blocks the card holds at once. Large clusters leave some SMs out."""
    by_memory = gpu.shared_bytes // shared_bytes(Shape.of(problem), s)
    per_sm = max(1, min(by_memory, _WARPS_PER_SM // s.warps))
    return int(gpu.sms * per_sm * (1 if s.splits <= 2 else 0.9 if s.splits <= 8 else 0.85))
