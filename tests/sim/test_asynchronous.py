"""TMA, wgmma and cp.async hold their operands until their completion is observed."""

import numpy as np
import pytest

import warploom as wl
from warploom import isa

BF16 = wl.bf16.numpy


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def new_barrier(count=1):
    barrier = wl.alloc(isa.mbarrier, space="shared", name="loaded")
    with wl.when(isa.thread_index() == 0):
        isa.mbarrier_init(barrier, count)
    isa.sync_threads()
    return barrier


@pytest.mark.parametrize("producer", [0, 1])
def test_a_tile_read_before_its_barrier(reports, producer):
    @wl.kernel
    def load(x, out, *, slip):
        isa.launch(1, threads=64)
        tile, loaded = wl.alloc(wl.f32, 32, space="shared"), new_barrier()
        with isa.role("producer", warps=range(producer, producer + 1)), wl.when(isa.elect()):
            isa.mbarrier_arrive(loaded, expect_bytes=128)
            isa.tma_load(tile, x, loaded)  # !
        with isa.role("consumer", warps=range(1 - producer, 2 - producer)):
            if not slip:
                isa.mbarrier_wait(loaded, 0)
            out[isa.lane_index()] = tile[isa.lane_index()]  # !

    says = ["race on `tile[0]`", "'producer'", "'consumer'", "completes on `loaded`"]
    reports(load, ones(32), ones(32), says=says)


def test_a_barrier_of_threads_does_not_wait_for_a_load(reports):
    @wl.kernel
    def load(x, out, *, slip):
        isa.launch(1, threads=32)
        tile, loaded = wl.alloc(wl.f32, 32, space="shared"), new_barrier()
        with wl.when(isa.elect()):
            isa.mbarrier_arrive(loaded, expect_bytes=128)
            isa.tma_load(tile, x, loaded)  # !
            if not slip:
                isa.mbarrier_wait(loaded, 0)
        isa.sync_threads()
        out[isa.lane_index()] = tile[isa.lane_index()]  # !

    reports(load, ones(32), ones(32), says=["race on `tile[0]`", "completes on `loaded`"])


@wl.kernel
def shared_a(a, b, d, *, slip, careless=0):
    """Two consumers multiply the same tiles of A, each by its own B."""
    isa.launch(1, threads=288)
    a_tiles = wl.alloc(wl.bf16, 2, 64, 16, space="shared")
    b_tiles = wl.alloc(wl.bf16, 2, 16, 16, space="shared")
    ring = isa.Ring(2, releases=1 if slip == "release" else 2)
    with wl.when(isa.thread_index() == 0):
        ring.init()
    isa.sync_threads()
    with isa.role("producer", warps=range(8, 9)), wl.when(isa.elect()):
        slot = ring.cursor()
        for k in wl.loops(k=4):
            full = slot.acquire((64 + 16) * 16 * 2)
            isa.tma_load(a_tiles[slot.stage], a[:, k * 16 : k * 16 + 16], full)  # !
            isa.tma_load(b_tiles[slot.stage], b[:, k * 16 : k * 16 + 16], full)
            slot.advance()
    for half, name in enumerate(["left", "right"]):
        with isa.role(name, warps=range(4 * half, 4 * half + 4)):
            acc, slot = wl.alloc(wl.f32, 64, 8, space="fragment"), ring.cursor()
            for k in wl.loops(k=4):
                slot.wait()
                isa.wgmma_fence()
                mine = b_tiles[slot.stage, 8 * half : 8 * half + 8].T
                isa.wgmma(acc, a_tiles[slot.stage], mine, accumulate=k > 0)  # !
                isa.wgmma_commit()
                isa.wgmma_wait(int(slip == "wait" and half == careless))
                if slip != "release" or half != careless:
                    with wl.when(isa.thread_index() % 128 == 0):
                        ring.release(slot.stage)
                slot.advance()
            for i, j in isa.elements(acc):
                d[i, 8 * half + j] = acc[i, j]


@pytest.mark.parametrize("slip", ["release", "wait"])
@pytest.mark.parametrize("careless", [0, 1])
def test_early_refill_is_reported_on_every_run(reports, slip, careless):
    arrays = ones(64, 64, dtype=BF16), ones(16, 64, dtype=BF16), ones(64, 16)
    role = f"role {['left', 'right'][careless]!r}"
    says = ["race on `a_tiles[0, 0, 0]`", "role 'producer'", role]
    says += ["wgmma_wait" if slip == "wait" else "arrive on an mbarrier"]
    given = {"careless": careless}

    seen = {reports(shared_a, *arrays, slip=slip, says=says, given=given) for _ in range(3)}

    assert len(seen) == 1


@wl.kernel
def product(d, *, slip):
    """Threads write both tiles, and multiply them twice."""
    isa.launch(1, threads=128)
    a, b = wl.alloc(wl.bf16, 64, 16, space="shared"), wl.alloc(wl.bf16, 8, 16, space="shared")
    acc, thread = wl.alloc(wl.f32, 64, 8, space="fragment"), isa.thread_index()
    for n in wl.loops(n=8):
        a[n * 8 + thread // 16, thread % 16] = 1  # !(proxy|late fence|barrier)
    b[thread // 16, thread % 16] = 2
    if slip not in ("proxy", "late fence"):
        isa.fence_proxy_async()
    if slip != "barrier":
        isa.sync_threads()
    if slip != "first fence":
        isa.wgmma_fence()
    isa.wgmma(acc, a, b.T, accumulate=slip == "unset")  # !(?!second fence)
    if slip != "commit":
        isa.wgmma_commit()
    isa.wgmma_wait(int(slip == "wait"))
    if slip == "late fence":
        isa.fence_proxy_async()
    for i, j in isa.elements(acc):
        acc[i, j] += 1  # !(commit|wait|second fence)
    if slip != "second fence":
        isa.wgmma_fence()
    isa.wgmma(acc, a, b.T)  # !second fence
    isa.wgmma_commit()
    isa.wgmma_wait()
    for i, j in isa.elements(acc):
        d[i, j] = acc[i, j]


@pytest.mark.parametrize(
    ("slip", "says"),
    [
        ("proxy", ["missing proxy fence", "`a[0, 0]`", "isa.fence_proxy_async()"]),
        ("late fence", ["missing proxy fence", "`a[0, 0]`"]),
        ("barrier", ["race on `a[", "isa.sync_threads"]),
        ("first fence", ["missing wgmma fence", "first wgmma"]),
        ("second fence", ["missing wgmma fence", "`acc[0, 0]`", "isa.wgmma_fence() between"]),
        ("commit", ["race on `acc[0, 0]` in registers", "wgmma_commit"]),
        ("wait", ["race on `acc[0, 0]` in registers", "wgmma_wait"]),
        ("unset", ["uninitialised read of `acc[0, 0]`"]),
    ],
)
def test_wgmma_needs_its_fences_and_its_wait(reports, slip, says):
    reports(product, ones(64, 8), slip=slip, says=says)


@wl.kernel
def stored(out, *, slip):
    """Threads write a tile that TMA stores, twice over."""
    isa.launch(1, threads=32)
    tile, lane = wl.alloc(wl.f32, 32, space="shared"), isa.lane_index()
    for row in wl.loops(row=2):
        tile[lane] = row + 1  # !(?!exit)
        if slip != "proxy":
            with wl.when((lane == 0) | (slip != "one fence")):
                isa.fence_proxy_async()
        isa.sync_warp()
        with wl.when(lane == 0):
            isa.tma_store(out[row], tile)  # !
            if slip != "commit":
                isa.bulk_commit()
        with wl.when((lane == int(slip == "other thread")) & ((row == 0) | (slip != "exit"))):
            isa.bulk_wait(int(slip == "wait"), read=True)
        if slip != "barrier":
            isa.sync_warp()


@pytest.mark.parametrize(
    ("slip", "says"),
    [
        ("proxy", ["missing proxy fence", "`tile[0]`", "isa.fence_proxy_async()"]),
        ("one fence", ["missing proxy fence", "`tile[1]`", "thread 1 "]),
        ("commit", ["race on `tile[0]`", "bulk_commit"]),
        ("wait", ["race on `tile[0]`", "bulk_wait"]),
        ("other thread", ["race on `tile[0]`", "in the thread that issued it"]),
        ("barrier", ["race on `tile[1]`", "isa.sync_warp"]),
        ("exit", ["early exit", "isa.bulk_wait(0, read=True)"]),
    ],
)
def test_a_tma_stores_source_is_fenced_and_not_reused_early(reports, slip, says):
    reports(stored, ones(2, 32), slip=slip, says=says)


@pytest.mark.parametrize(
    ("kernel", "wanted"), [(product, np.full((64, 8), 65)), (stored, np.repeat([[1], [2]], 32, 1))]
)
def test_a_missing_proxy_fence_is_reported_though_the_numbers_match(kernel, wanted):
    out = np.zeros(wanted.shape, np.float32)
    proc = kernel.trace(out, slip="proxy")

    wl.simulate(proc, out, checks=False)

    np.testing.assert_array_equal(out, wanted)
    with pytest.raises(wl.SimulationError, match="missing proxy fence"):
        wl.simulate(proc, out)


def test_a_load_that_overwrites_threads_writes_needs_a_proxy_fence(reports):
    @wl.kernel
    def load(x, *, slip):
        isa.launch(1, threads=32)
        tile, loaded = wl.alloc(wl.f32, 32, space="shared"), new_barrier()
        tile[isa.lane_index()] = 0  # !
        if not slip:
            isa.fence_proxy_async()
        isa.sync_threads()
        with wl.when(isa.elect()):
            isa.mbarrier_arrive(loaded, expect_bytes=128)
            isa.tma_load(tile, x, loaded)  # !
        isa.mbarrier_wait(loaded, 0)

    reports(load, ones(32), says=["missing proxy fence", "`tile[0]`"])


def test_a_proxy_fence_covers_only_its_own_space(reports):
    @wl.kernel
    def reload(x, *, slip):
        isa.launch(1, threads=32)
        tile, loaded = wl.alloc(wl.f32, 32, space="shared"), new_barrier()
        x[isa.lane_index()] = 2  # !
        isa.fence_proxy_async("shared" if slip else "global")
        isa.sync_threads()
        with wl.when(isa.elect()):
            isa.mbarrier_arrive(loaded, expect_bytes=128)
            isa.tma_load(tile, x, loaded)  # !
        isa.mbarrier_wait(loaded, 0)

    reports(reload, ones(32), says=["`x[0]` in global memory", "fence_proxy_async('global')"])


def test_waiting_for_a_stores_reads_does_not_wait_for_its_writes(reports):
    @wl.kernel
    def read_back(x, out, *, slip):
        isa.launch(1, threads=1)
        tile = wl.alloc(wl.f32, 4, space="shared")
        for n in wl.loops(n=4):
            tile[n] = n
        isa.fence_proxy_async()
        isa.tma_store(x, tile)  # !
        isa.bulk_commit()
        isa.bulk_wait(0, read=slip)
        out[0] = x[2]  # !

    reports(read_back, ones(4), ones(1), says=["race on `x[2]`", "bulk_wait"])


def test_a_register_operand_is_held_until_the_wait(reports):
    @wl.kernel
    def overwrite(*, slip):
        isa.launch(1, threads=128)
        a, b = wl.alloc(wl.bf16, 64, 16, space="fragment"), wl.alloc(wl.bf16, 8, 16, space="shared")
        acc = wl.alloc(wl.f32, 64, 8, space="fragment")
        b[isa.thread_index() // 16, isa.thread_index() % 16] = 2
        isa.fence_proxy_async()
        isa.sync_threads()
        for _ in wl.loops(k=2):
            for i, j in isa.elements(a):
                a[i, j] = 1  # !
            isa.wgmma_fence()
            isa.wgmma(acc, a, b.T, accumulate=False)  # !
            isa.wgmma_commit()
            isa.wgmma_wait(int(slip))

    reports(overwrite, says=["race on `a[0, 0]` in registers", "wgmma_wait"])


@pytest.mark.parametrize(
    ("slip", "advice"),
    [("commit", "cp_async_commit"), ("wait", "cp_async_wait"), ("barrier", "isa.sync_warp")],
)
def test_cp_async_needs_its_commit_its_wait_and_a_barrier(reports, slip, advice):
    @wl.kernel
    def mirror(x, out, *, slip):
        isa.launch(1, threads=32)
        tile, lane = wl.alloc(wl.f32, 32, 4, space="shared"), isa.lane_index()
        isa.cp_async(tile[lane], x[lane])  # !
        if slip != "commit":
            isa.cp_async_commit()
        isa.cp_async_wait(int(slip == "wait"))
        if slip != "barrier":
            isa.sync_warp()
        out[lane] = tile[31 - lane, 1]  # !

    reports(mirror, ones(32, 4), ones(32), slip=slip, says=["race on `tile[31, 1]`", advice])


def test_a_multicast_waits_for_the_readers_of_every_block(reports):
    @wl.kernel
    def broadcast(x, out, *, slip):
        isa.launch(2, threads=32, cluster=2)
        tile, loaded = wl.alloc(wl.f32, 32, space="shared"), new_barrier()
        rank, lane = isa.cluster_rank(), isa.lane_index()
        for row in wl.loops("unroll", row=2):
            with wl.when(lane == 0):
                isa.mbarrier_arrive(loaded, expect_bytes=128)
            isa.cluster_sync()
            if slip:
                with wl.when((row == 1) & (rank == 1)):
                    out[rank, lane] = tile[lane]  # !
            with wl.when((rank == 0) & (lane == 0)):
                isa.tma_load(tile, x[row], loaded, multicast=3)  # !
            isa.mbarrier_wait(loaded, row)
            out[rank, lane] = tile[lane]
        isa.cluster_sync()

    says = ["race on `tile[0]` in the shared memory of block 1"]
    reports(broadcast, ones(2, 32), ones(2, 32), says=says)
