"""Races between plain accesses, in shared, cluster and global memory."""

import numpy as np
import pytest

import warploom as wl
from warploom import isa


def zeros(*shape, dtype=np.int32):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize("writer", [0, 1])
def test_a_read_and_a_write_race_whichever_role_runs_first(reports, writer):
    @wl.kernel
    def hand_over(out, *, slip):
        isa.launch(1, threads=64)
        box, lane = wl.alloc(wl.i32, 32, space="shared"), isa.lane_index()
        with wl.when(isa.warp_index() == 0):
            box[lane] = 0
        isa.sync_threads()
        with isa.role("giver", warps=range(writer, writer + 1)):
            box[lane] = lane  # !
            isa.barrier_arrive(1, 64)
        with isa.role("taker", warps=range(1 - writer, 2 - writer)):
            if not slip:
                isa.barrier_sync(1, 64)
            out[lane] = box[lane]  # !

    says = ["race on `box[0]` in the shared memory of block 0", "'giver'", "'taker'", "mbarrier"]
    reports(hand_over, zeros(32), says=says)


@pytest.mark.parametrize(
    ("threads", "barrier", "advice"),
    [(32, isa.sync_warp, "isa.sync_warp"), (64, isa.sync_threads, "isa.sync_threads")],
)
@pytest.mark.parametrize("slip", ["read", "overwrite"])
def test_threads_that_run_in_step_still_need_a_barrier(reports, threads, barrier, advice, slip):
    @wl.kernel
    def mirror(out, *, slip):
        isa.launch(1, threads=threads)
        tile, thread = wl.alloc(wl.i32, threads, space="shared"), isa.thread_index()
        tile[thread] = thread  # !read
        if slip != "read":
            barrier()
        out[thread] = tile[threads - 1 - thread]  # !
        if slip != "overwrite":
            barrier()
        tile[thread] = 0  # !overwrite

    says = [f"`tile[{threads - 1}]`", "by thread 0 ", f"by thread {threads - 1} ", advice]
    reports(mirror, zeros(threads), slip=slip, says=says)


def test_a_warps_barrier_does_not_order_other_warps(reports):
    @wl.kernel
    def mirror(out, *, slip):
        isa.launch(1, threads=64)
        tile, thread = wl.alloc(wl.i32, 64, space="shared"), isa.thread_index()
        tile[thread] = thread  # !
        isa.sync_warp()
        out[thread] = tile[thread ^ (32 if slip else 31)]  # !

    reports(mirror, zeros(64), says=["race on `tile[32]`", "isa.sync_threads"])


def test_every_reader_must_be_waited_for_not_only_the_last(reports):
    @wl.kernel
    def broadcast(out, *, slip):
        isa.launch(1, threads=96)
        word = wl.alloc(wl.i32, 1, space="shared")
        with wl.when(isa.thread_index() == 0):
            word[0] = 1
        isa.sync_threads()
        with isa.role("first", warps=range(1)):
            out[isa.thread_index()] = word[0]  # !
            isa.barrier_arrive(1, 64)
        with isa.role("second", warps=range(1, 2)):
            out[isa.thread_index()] = word[0]
            isa.barrier_arrive(2, 64)
        with isa.role("writer", warps=range(2, 3)):
            for number in [2] if slip else [1, 2]:
                isa.barrier_sync(number, 64)
            with wl.when(isa.elect()):
                word[0] = 2  # !

    reports(broadcast, zeros(64), says=["race on `word[0]`", "'first'", "'writer'"])


def test_an_arrival_covers_only_its_own_thread(reports):
    @wl.kernel
    def signal(out, *, slip):
        isa.launch(1, threads=64)
        box, lane = wl.alloc(wl.i32, 32, space="shared"), isa.lane_index()
        ready = wl.alloc(isa.mbarrier, space="shared")
        with wl.when(isa.thread_index() == 0):
            isa.mbarrier_init(ready, 1)
        isa.sync_threads()
        with isa.role("giver", warps=range(1)):
            box[lane] = lane  # !
            if not slip:
                isa.sync_warp()
            with wl.when(lane == 0):
                isa.mbarrier_arrive(ready)
        with isa.role("taker", warps=range(1, 2)):
            isa.mbarrier_wait(ready, 0)
            out[lane] = box[lane]  # !

    reports(signal, zeros(32), says=["race on `box[1]`", "thread 1 (role 'giver')"])


def test_lanes_may_store_one_value_to_one_element_but_not_several(reports):
    @wl.kernel
    def agree(out, *, slip):
        isa.launch(1, threads=32)
        out[3] = isa.lane_index() if slip else 7  # !

    reports(agree, zeros(4), says=["race on `out[3]` in global memory", "one thread write"])


@pytest.mark.parametrize("sms", [1, 4])
def test_blocks_race_even_if_one_ends_before_the_other_starts(reports, sms):
    @wl.kernel
    def total(out, *, slip):
        isa.launch(3, threads=1)
        out[0 if slip else isa.block_index()] += 1  # !

    says = ["race on `out[0]`", "of block 0", "of block 1", "isa.flag_set and isa.flag_wait"]
    reports(total, zeros(3), says=says, sms=sms)


@pytest.mark.parametrize("slip", ["barrier", "wait"])
def test_a_flag_publishes_only_what_is_ordered_before_it(reports, slip):
    @wl.kernel
    def relay(flag, data, out, *, slip):
        isa.launch(2, threads=32)
        lane = isa.lane_index()
        with wl.when(isa.block_index() == 0):
            data[lane] = lane  # !
            if slip != "barrier":
                isa.sync_warp()
            with wl.when(lane == 0):
                isa.flag_set(flag[0, ...], 1)
        with wl.otherwise():
            if slip != "wait":
                isa.flag_wait(flag[0, ...], 1)
            out[lane] = data[lane]  # !

    reports(relay, zeros(1), zeros(32), zeros(32), slip=slip, says=["race on `data[", "flag_set"])


def test_two_arguments_that_overlap_race_with_each_other():
    @wl.kernel
    def shift(src, dst):
        isa.launch(1, threads=64)
        dst[isa.thread_index()] = src[isa.thread_index()]

    x = zeros(65)
    proc = shift.trace(x[:64], x[:64])
    wl.simulate(proc, x[:64], x[:64])
    with pytest.raises(wl.SimulationError, match=r"race on `dst\[0\]`"):
        wl.simulate(proc, x[:64], x[1:])


def test_buffers_of_different_types_that_share_storage_race(reports):
    @wl.kernel
    def reuse(out, *, slip):
        isa.launch(1, threads=32)
        words, lane = wl.alloc(wl.i32, 32, space="shared"), isa.lane_index()
        halves = wl.alloc(wl.u16, 64, space="shared", over=words)
        words[lane] = lane  # !
        if not slip:
            isa.sync_warp()
        out[lane] = halves[lane]  # !

    reports(reuse, zeros(32), says=["race on `halves[1]`", "isa.sync_warp"])


@pytest.mark.parametrize(
    ("slip", "says"),
    [
        ("start", ["may not have started", "isa.cluster_sync()"]),
        ("sync", ["race on `inbox[0, 0]` in the shared memory of block 1", "isa.cluster_sync"]),
        ("relaxed", ["race on `inbox[0, 0]`", "not published", "not relaxed"]),
    ],
)
def test_races_in_another_blocks_shared_memory(reports, slip, says):
    @wl.kernel
    def send(out, *, slip):
        isa.launch(2, threads=32, cluster=2)
        lane, held = isa.lane_index(), wl.alloc(wl.i32, 1)
        inbox = wl.alloc(wl.i32, 32, 1, space="shared")
        held[0] = lane
        if slip != "start":
            isa.cluster_sync()
        with wl.when(isa.cluster_rank() == 1):
            isa.copy(inbox[lane].at(0), held)
        with wl.when(isa.cluster_rank() == 0):
            isa.copy(inbox[lane].at(1), held)  # !
        isa.cluster_arrive(relaxed=slip == "relaxed")
        if slip != "sync":
            isa.cluster_wait()
        with wl.when(isa.cluster_rank() == 1):
            out[lane] = inbox[lane, 0]
        if slip == "sync":
            isa.cluster_wait()

    reports(send, zeros(32), slip=slip, says=says)


@pytest.mark.parametrize("slip", ["arrive", "wait"])
def test_an_mbarrier_publishes_to_another_block_only_at_cluster_scope(reports, slip):
    @wl.kernel
    def send(out, *, slip):
        isa.launch(2, threads=32, cluster=2)
        lane, other, held = isa.lane_index(), 1 - isa.cluster_rank(), wl.alloc(wl.i32, 1)
        inbox = wl.alloc(wl.i32, 32, 1, space="shared")
        ready = wl.alloc(isa.mbarrier, space="shared")
        with wl.when(lane == 0):
            isa.mbarrier_init(ready, 32)
        isa.cluster_sync()
        held[0] = lane
        isa.copy(inbox[lane].at(other), held)  # !
        isa.mbarrier_arrive(ready.at(other), scope="block" if slip == "arrive" else "cluster")
        isa.mbarrier_wait(ready, 0, scope="block" if slip == "wait" else "cluster")
        out[isa.cluster_rank(), lane] = inbox[lane, 0]  # !

    reports(send, zeros(2, 32), slip=slip, says=["race on `inbox[0, 0]`", "scope='cluster'"])


def test_with_checks_off_a_racy_kernel_gives_its_values():
    @wl.kernel
    def mirror(out):
        isa.launch(1, threads=32)
        tile, lane = wl.alloc(wl.i32, 32, space="shared"), isa.lane_index()
        tile[lane] = lane
        out[lane] = tile[31 - lane]

    out = zeros(32)
    wl.simulate(mirror.trace(out), out, checks=False)
    np.testing.assert_array_equal(out, np.arange(32)[::-1])
