"""Deadlocks, wrong counts and phases, early exits, and collectives that only some threads reach."""

import numpy as np
import pytest

import warploom as wl
from warploom import isa


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


@wl.kernel
def stream(x, out, *, slip):
    """Rows pass through one slot."""
    isa.launch(1, threads=64)
    slot, lane = wl.alloc(wl.f32, 32, space="shared"), isa.lane_index()
    full, empty = wl.alloc(isa.mbarrier, space="shared"), wl.alloc(isa.mbarrier, space="shared")
    with wl.when(isa.thread_index() == 0):
        isa.mbarrier_init(full, 1)
        if slip != "no init":
            isa.mbarrier_init(empty, {"count high": 33, "count low": 31}.get(slip, 32))
    isa.sync_threads()
    with isa.role("producer", warps=range(1)), wl.when(isa.elect()):
        for row in wl.loops(row=x.shape[0]):
            parity = {"start": row % 2, "stuck": 1, "raw": row + 1}.get(slip, 1 - row % 2)
            isa.mbarrier_wait(empty, parity)  # !start|count high|no init|raw
            expected = {"bytes high": 256, "bytes low": 64}.get(slip, 128)
            isa.mbarrier_arrive(full, expect_bytes=expected)  # !start|bytes|stuck
            isa.tma_load(slot, x[row], full)  # !bytes
    with isa.role("consumer", warps=range(1, 2)):
        for row in wl.loops(row=x.shape[0]):
            isa.mbarrier_wait(full, row % 2)  # !start|bytes high
            out[row, lane] = slot[lane]
            isa.mbarrier_arrive(empty)  # !start|count


@pytest.mark.parametrize(
    ("slip", "says"),
    [
        (
            "start",
            [
                "deadlock",
                "(role 'producer')",
                "waits for phase 0 of `empty` of block 0, which has 0 of 32 arrivals",
                "Could signal: isa.mbarrier_arrive in role 'consumer', which waits at",
                "(role 'consumer')",
                "waits for phase 0 of `full` of block 0, which has 0 of 1 arrivals",
                "Could signal: isa.mbarrier_arrive in role 'producer', which waits at",
            ],
        ),
        ("count high", ["deadlock", "32 of 33 arrivals"]),
        ("count low", ["wrong arrival count", "`empty`", "counts 31", "gets 32", "'consumer'"]),
        ("bytes high", ["deadlock", "128 of 256 expected bytes", "isa.tma_load in role"]),
        ("bytes low", ["wrong byte count", "`full`", "expects 64 bytes, and gets 128"]),
        ("stuck", ["wrong arrival count or phase", "`full`", "'producer'"]),
        ("raw", ["wrong phase", "not 2"]),
        ("no init", ["uninitialised mbarrier", "`empty`", "isa.sync_threads()"]),
    ],
)
def test_a_ring_with_a_wrong_count_or_phase(reports, slip, says):
    reports(stream, ones(3, 32), ones(3, 32), slip=slip, says=says)


def test_a_deadlock_says_that_the_signaller_has_ended(reports):
    @wl.kernel
    def short(*, slip):
        isa.launch(1, threads=64)
        with isa.role("giver", warps=range(1)):
            for _ in wl.loops(turn=1 if slip else 2):
                isa.barrier_sync(2, 64)  # !
        with isa.role("taker", warps=range(1, 2)):
            for _ in wl.loops(turn=2):
                isa.barrier_sync(2, 64)  # !

    reports(short, says=["deadlock", "32 of 64 threads", "role 'giver', which has ended"])


def test_a_deadlock_says_that_there_is_no_signaller(reports):
    @wl.kernel
    def lonely(*, slip):
        isa.launch(1, threads=1)
        ready = wl.alloc(isa.mbarrier, space="shared")
        isa.mbarrier_init(ready, 1)
        isa.mbarrier_wait(ready, 0 if slip else 1)  # !

    reports(lonely, says=["deadlock", "phase 0 of `ready`", "Nothing in the kernel signals it"])


def test_a_second_copy_that_is_not_counted(reports):
    @wl.kernel
    def load(x, *, slip):
        isa.launch(1, threads=1)
        tiles = wl.alloc(wl.f32, 2, 32, space="shared")
        loaded = wl.alloc(isa.mbarrier, space="shared")
        isa.mbarrier_init(loaded, 1)
        isa.mbarrier_arrive(loaded, expect_bytes=128 if slip else 256)  # !
        isa.tma_load(tiles[0], x[0], loaded)
        isa.tma_load(tiles[1], x[1], loaded)  # !
        isa.mbarrier_wait(loaded, 0)

    reports(load, ones(2, 32), says=["wrong byte count", "128 bytes expected", "all the phase's"])


@pytest.mark.parametrize("waiter", [0, 1])
def test_a_barrier_may_not_run_a_phase_ahead_of_a_waiter(reports, waiter):
    @wl.kernel
    def tick(*, slip):
        isa.launch(1, threads=64)
        ticks = wl.alloc(isa.mbarrier, space="shared")
        with wl.when(isa.thread_index() == 0):
            isa.mbarrier_init(ticks, 32)
        isa.sync_threads()
        with isa.role("ticker", warps=range(1 - waiter, 2 - waiter)):
            for _ in wl.loops(turn=2):
                isa.mbarrier_arrive(ticks)  # !
                if not slip:
                    isa.barrier_sync(1, 64)
        with isa.role("waiter", warps=range(waiter, waiter + 1)):
            for turn in wl.loops(turn=2):
                isa.mbarrier_wait(ticks, turn)  # !
                if not slip:
                    isa.barrier_sync(1, 64)

    reports(tick, says=["wrong phase", "`ticks`", "'ticker'", "'waiter'"])


def test_a_warp_vouches_for_its_warpgroups_waits_only_after_a_wgmma_wait(reports):
    @wl.kernel
    def lap(*, slip):
        isa.launch(1, threads=160)
        ring = isa.Ring(1, releases=1)
        with wl.when(isa.thread_index() == 0):
            ring.init()
        isa.sync_threads()
        with isa.role("producer", warps=range(4, 5)), wl.when(isa.elect()):
            for turn in wl.loops(turn=2):
                isa.mbarrier_wait(ring.empty[0], 1 - turn)
                isa.mbarrier_arrive(ring.full[0])  # !
        with isa.role("consumer", warps=range(4)):
            for turn in wl.loops(turn=2):
                isa.mbarrier_wait(ring.full[0], turn)  # !
                if not slip:
                    isa.wgmma_wait()
                with wl.when(isa.thread_index() == 0):
                    ring.release(0)

    reports(lap, says=["wrong phase", "`full[0]`", "Every waiter must signal"])


@pytest.mark.parametrize("initialiser", [0, 32])
def test_an_mbarrier_is_used_only_after_its_init_is_published(reports, initialiser):
    @wl.kernel
    def early(*, slip):
        isa.launch(1, threads=64)
        ready = wl.alloc(isa.mbarrier, space="shared")
        with wl.when(isa.thread_index() == initialiser):
            isa.mbarrier_init(ready, 64)  # !
        if not slip:
            isa.sync_threads()
        isa.mbarrier_arrive(ready)  # !

    reports(early, says=["uninitialised mbarrier", "`ready`", "isa.sync_threads()"])


@pytest.mark.parametrize(
    ("slip", "says"),
    [
        ("fence", ["uninitialised mbarrier", "isa.fence_mbarrier_init()"]),
        ("rank", ["out of bounds", "no block 2 in a cluster of 2"]),
        ("exit", ["early exit", "isa.cluster_sync()"]),
    ],
)
@pytest.mark.parametrize("sender", [0, 1])
def test_an_arrival_at_another_block(reports, slip, says, sender):
    @wl.kernel
    def signal(*, slip):
        isa.launch(2, threads=32, cluster=2)
        ready = wl.alloc(isa.mbarrier, space="shared")
        with wl.when(isa.elect()):
            isa.mbarrier_init(ready, 32)
            if slip != "fence":
                isa.fence_mbarrier_init()
        isa.sync_threads()
        isa.cluster_sync(relaxed=True)
        with wl.when(isa.cluster_rank() == sender):
            isa.mbarrier_arrive(ready.at(isa.cluster_rank() ^ 1 | 2 * (slip == "rank")))  # !
        with wl.otherwise():
            if slip != "exit":
                isa.mbarrier_wait(ready, 0)

    says = [text.replace("block 2", f"block {3 - sender}") for text in says]
    reports(signal, slip=slip, says=says)


@pytest.mark.parametrize("reader", [0, 1])
def test_a_block_may_not_exit_while_another_reads_its_memory(reports, reader):
    @wl.kernel
    def peek(*, slip):
        isa.launch(2, threads=32, cluster=2)
        tile, held = wl.alloc(wl.f32, 32, 1, space="shared"), wl.alloc(wl.f32, 1)
        tile[isa.lane_index(), 0] = 1
        isa.cluster_sync()
        with wl.when(isa.cluster_rank() == reader):
            isa.copy(held, tile[isa.lane_index()].at(1 - reader))  # !
        if not slip:
            isa.cluster_sync(relaxed=True)

    reports(peek, says=[f"early exit: block {1 - reader}", f"of block {reader}", "cluster_sync"])


def test_a_block_may_not_exit_while_a_load_is_landing(reports):
    @wl.kernel
    def load(x, *, slip):
        isa.launch(1, threads=1)
        tile, loaded = wl.alloc(wl.f32, 32, space="shared"), wl.alloc(isa.mbarrier, space="shared")
        isa.mbarrier_init(loaded, 1)
        isa.mbarrier_arrive(loaded, expect_bytes=128)
        isa.tma_load(tile, x, loaded)  # !
        if not slip:
            isa.mbarrier_wait(loaded, 0)

    reports(load, ones(32), says=["early exit", "Wait on `loaded`"])


@pytest.mark.parametrize(
    ("collective", "threads", "absent"),
    [
        (isa.sync_warp, 16, "threads 16-31"),
        (isa.sync_threads, 48, "threads 48-63"),
        (isa.sync_threads, 64, "warps 2-3"),
        (isa.cluster_sync, 1, "threads 1-31"),
        (isa.wgmma_fence, 96, "warp 3"),
        (lambda: wl.let(isa.shuffle(isa.lane_index(), 0)), 8, "threads 8-31"),
        (lambda: wl.let(isa.elect()), 8, "threads 8-31"),
    ],
)
def test_a_collective_that_only_some_threads_reach(collective, threads, absent):
    @wl.kernel
    def some(count):
        isa.launch(1, threads=128)
        with wl.when(isa.thread_index() < count):
            collective()

    proc = some.trace(wl.i32)
    wl.simulate(proc, 128)
    with pytest.raises(wl.SimulationError, match=f"partial collective.* by {absent}") as caught:
        wl.simulate(proc, threads)
    assert "test_barriers.py:" in str(caught.value)


def test_the_blocks_barrier_inside_a_role(reports):
    @wl.kernel
    def alone(*, slip):
        isa.launch(1, threads=64)
        with isa.role("consumer", warps=range(1)):
            isa.sync_threads() if slip else isa.sync_warp()  # !

    reports(alone, says=["partial collective", "warp 1", "'consumer'", "Move it out of any role"])


@pytest.mark.parametrize(
    ("slip", "says"),
    [
        ("counts", ["given 64 threads in one place and 96 in another"]),
        ("number", ["named barrier 1 counts 64 threads, and more", "number of its own"]),
    ],
)
def test_a_named_barrier_with_a_wrong_count(reports, slip, says):
    @wl.kernel
    def pairs(*, slip):
        isa.launch(1, threads=128)
        with isa.role("first", warps=range(1)):
            isa.barrier_sync(1, 64)  # !
        with isa.role("second", warps=range(1, 2)):
            isa.barrier_sync(1, 96 if slip == "counts" else 64)  # !counts
        with isa.role("others", warps=range(2, 4)):
            isa.barrier_sync(1 if slip == "number" else 2, 64)  # !number

    reports(pairs, slip=slip, says=["wrong arrival count", *says])


@pytest.mark.parametrize(
    ("slip", "says"), [("twice", ["arrive twice"]), ("never", ["deadlock", "cluster_arrive()"])]
)
def test_the_clusters_arrivals_and_waits_alternate(reports, slip, says):
    @wl.kernel
    def split(*, slip):
        isa.launch(2, threads=32, cluster=2)
        for _ in range({"twice": 2, "never": 0}.get(slip, 1)):
            isa.cluster_arrive()  # !twice
        isa.cluster_wait()  # !never

    reports(split, slip=slip, says=says)


def test_waiting_for_a_block_that_may_not_be_resident(reports):
    @wl.kernel
    def chain(flags, *, slip):
        isa.launch(8, threads=1)
        block = isa.block_index()
        other = block + 1 if slip else block - 1
        with wl.when((other >= 0) & (other < 8)):
            isa.flag_wait(flags[other, ...], 1)  # !
        isa.flag_set(flags[block, ...], 1)  # !

    says = ["deadlock", "`flags[1]` in global memory to be 1", "only for earlier tickets"]
    reports(chain, np.zeros(8, np.int32), says=says)


def test_warps_that_wait_for_each_other_without_roles_are_no_deadlock():
    @wl.kernel
    def relay(out):
        isa.launch(1, threads=64)
        box, lane = wl.alloc(wl.i32, 32, space="shared"), isa.lane_index()
        out[isa.thread_index()] += 1
        with wl.when(isa.thread_index() == 0):
            wl.printf("once\n")
        with wl.when(isa.thread_index() < 32):
            isa.barrier_sync(1, 64)
            out[lane] += box[lane]
        with wl.otherwise():
            box[lane] = 10
            isa.barrier_arrive(1, 64)

    out = np.zeros(64, np.int32)
    wl.simulate(relay.trace(out), out)
    np.testing.assert_array_equal(out, np.repeat([11, 1], 32))
