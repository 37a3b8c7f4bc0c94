"""The hardware, for kernels that are written by hand: threads, barriers, TMA and tensor cores."""

from warploom.ir import Layout
from warploom.ir.dtypes import mbarrier
from warploom.isa.atomics import atomic
from warploom.isa.barriers import (
    barrier_arrive,
    barrier_sync,
    cluster_arrive,
    cluster_sync,
    cluster_wait,
    fence_mbarrier_init,
    fence_proxy_async,
    flag_set,
    flag_wait,
    let_next_kernel_start,
    mbarrier_arrive,
    mbarrier_init,
    mbarrier_wait,
    schedule_barrier,
    sync_threads,
    sync_warp,
    wait_for_previous_kernel,
)
from warploom.isa.bits import bf16x2, f16x2, lop3, popcount, prmt
from warploom.isa.declare import instruction, operand
from warploom.isa.memory import copy, cp_async, cp_async_commit, cp_async_wait, store_async
from warploom.isa.policies import apply_priority, cache_policy, create_policy, discard, prefetch
from warploom.isa.reducing import warp_reduce
from warploom.isa.ring import Ring, grouped_tile
from warploom.isa.threads import (
    ballot,
    block_index,
    cluster_rank,
    elect,
    fast_cos,
    fast_exp2,
    fast_log2,
    fast_reciprocal,
    fast_rsqrt,
    fast_sin,
    fast_sqrt,
    fast_tanh,
    grid_size,
    lane_index,
    shuffle,
    shuffle_xor,
    thread_index,
    warp_index,
)
from warploom.isa.tma import (
    bulk_commit,
    bulk_wait,
    prefetch_tensor_maps,
    tma_load,
    tma_load_im2col,
    tma_prefetch,
    tma_store,
)
from warploom.isa.warp import ldmatrix, mma, movmatrix, stmatrix
from warploom.isa.warpgroup import wgmma, wgmma_commit, wgmma_fence, wgmma_wait
from warploom.isa.wmma import wmma_fill, wmma_load_a, wmma_load_b, wmma_mma, wmma_store
from warploom.lang import elements, launch, role

__all__ = [
    "Layout", "Ring", "apply_priority", "atomic", "ballot", "barrier_arrive", "barrier_sync",
    "bf16x2", "block_index", "bulk_commit", "bulk_wait", "cache_policy", "cluster_arrive",
    "cluster_rank", "cluster_sync", "cluster_wait", "copy", "cp_async", "cp_async_commit",
    "cp_async_wait", "create_policy", "discard", "elect", "elements", "f16x2", "fast_cos",
    "fast_exp2", "fast_log2", "fast_reciprocal", "fast_rsqrt", "fast_sin", "fast_sqrt", "fast_tanh",
    "fence_mbarrier_init", "fence_proxy_async", "flag_set", "flag_wait", "grid_size",
    "grouped_tile", "instruction", "lane_index", "launch", "ldmatrix", "let_next_kernel_start",
    "lop3", "mbarrier", "mbarrier_arrive", "mbarrier_init", "mbarrier_wait", "mma", "movmatrix",
    "operand", "popcount", "prefetch", "prefetch_tensor_maps", "prmt", "role", "schedule_barrier",
    "shuffle", "shuffle_xor", "stmatrix", "store_async", "sync_threads", "sync_warp",
    "thread_index", "tma_load", "tma_load_im2col", "tma_prefetch", "tma_store",
    "wait_for_previous_kernel", "warp_index", "warp_reduce", "wgmma", "wgmma_commit", "wgmma_fence",
    "wgmma_wait", "wmma_fill", "wmma_load_a", "wmma_load_b", "wmma_mma", "wmma_store",
]  # fmt: skip
