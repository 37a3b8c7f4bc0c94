"""TMA must not refill a tile while loads from it are unfinished."""

import numpy as np
import pytest
from conformance import counting

import warploom as wl
from warploom import isa

FENCE = "fence.proxy.async"


@wl.kernel
def streamed(x, out, *, fenced=False):
    """Each lane reads a column of its own row, so all 32 lanes wait for one bank."""
    isa.launch(1, threads=1024)
    tile, ring = wl.alloc(wl.i32, 32, 32, space="shared"), isa.Ring(1, releases=31)
    with wl.when(isa.thread_index() == 0):
        ring.init()
    isa.sync_threads()
    with isa.role("producer", range(31, 32)), wl.when(isa.elect()):
        slot = ring.cursor()
        for step in wl.loops(step=x.shape[0]):
            wl.copy(tile, x[step], slot)
            slot.advance()
    with isa.role("consumer", range(31)):
        slot, row = ring.cursor(), wl.alloc(wl.i32, 32)
        for step in wl.loops(step=x.shape[0]):
            slot.wait()
            for column in range(32):
                row[column] = tile[isa.lane_index(), (column + isa.warp_index()) % 32]
            if fenced:
                isa.fence_proxy_async()
            isa.sync_warp()
            with wl.when(isa.elect()):
                ring.release(0)
            slot.advance()
            out[step, isa.thread_index()] = sum(row[column] for column in range(32))


def test_a_refill_waits_for_loads_that_bank_conflicts_hold_up(conforms):
    x = counting(wl.i32, 6, 32, 32)
    kernel = conforms(streamed, x, gives=[np.tile(x.sum(2, np.int32), 31)])
    assert kernel.ptx.count(FENCE) == 1


def test_a_kernels_own_fence_is_enough():
    types = wl.tensor(wl.i32, "S", 32, 32), wl.tensor(wl.i32, "S", 992)
    assert wl.compile(streamed.trace(*types, fenced=True)).ptx.count(FENCE) == 1


@wl.kernel
def multiplied(x, out, *, steps, use):
    isa.launch(1, threads=128)
    tile, full = wl.alloc(wl.bf16, 64, 64, space="shared"), wl.alloc(isa.mbarrier, space="shared")
    sums = wl.alloc(wl.f32, 64, 64, space="fragment")
    for step in wl.loops(step=steps) if steps else [0]:
        with wl.when(isa.thread_index() == 0):
            wl.copy(tile, x, full)
        isa.mbarrier_wait(full, step % 2)
        a = tile if use == "from shared" else wl.let(tile)
        bias = wl.let(tile[0, 0]) if use == "with a bias" else 0
        isa.wgmma_fence()
        isa.wgmma(sums, a, tile, accumulate=False)
        isa.wgmma_commit()
        isa.wgmma_wait(0)
        isa.sync_threads()
        out[...] = sums + bias


@pytest.mark.parametrize(
    ("steps", "use", "is_fenced"),
    [
        (9, "from shared", False),
        (9, "from registers", False),
        (9, "with a bias", True),
        (None, "with a bias", False),
    ],
)
def test_no_fence_is_added_where_no_load_can_be_overtaken(steps, use, is_fenced):
    types = wl.tensor(wl.bf16, 64, 64), wl.tensor(wl.f32, 64, 64)
    kernel = wl.compile(multiplied.trace(*types, steps=steps, use=use))
    assert (FENCE in kernel.ptx) == is_fenced
