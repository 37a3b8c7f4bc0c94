"""Uninitialised, out-of-bounds and misaligned accesses, and early ones in a dependent launch."""

import numpy as np
import pytest

import warploom as wl
from warploom import isa


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


@pytest.mark.parametrize("space", ["shared", "local"])
def test_an_uninitialised_read(reports, space):
    @wl.kernel
    def short(out, *, slip):
        isa.launch(1, threads=1)
        row = wl.alloc(wl.f32, 4, space=space)
        for n in wl.loops(n=3 if slip else 4):
            row[n] = n  # !
        for n in wl.loops(n=4):
            out[n] = row[n]  # !

    reports(short, ones(4), says=["uninitialised read of `row[3]`", "thread 0"])


def test_a_buffer_is_fresh_in_each_iteration(reports):
    @wl.kernel
    def stale(out, *, slip):
        for i in wl.loops(i=2):
            total = wl.alloc(wl.f32)
            with wl.when((i == 0) | (not slip)):
                total[()] = 0
            out[i] = total[()]  # !

    reports(stale, ones(2), says=["uninitialised read of `total`"])


def test_a_discarded_line_is_uninitialised(reports):
    @wl.kernel
    def dropped(x, out, *, slip):
        isa.launch(1, threads=1)
        isa.discard(x[0])  # !
        out[0] = x[0 if slip else 1, 5]  # !

    reports(dropped, ones(2, 32), ones(1), says=["uninitialised read of `x[0, 5]`", "discarded"])


def test_with_checks_off_fresh_memory_is_nan():
    @wl.kernel
    def fresh(out):
        isa.launch(1, threads=1)
        out[0], out[1] = wl.alloc(wl.f32, 1)[0], wl.alloc(wl.bf16, 1, space="shared")[0]

    out = ones(2)
    wl.simulate(fresh.trace(out), out, checks=False)
    assert np.isnan(out).all()


@pytest.mark.parametrize("space", ["global", "shared", "local"])
@pytest.mark.parametrize(("shift", "column", "thread"), [(1, 32, 31), (-1, -1, 0)])
def test_an_index_past_its_dimension_though_inside_the_buffer(
    reports, space, shift, column, thread
):
    @wl.kernel
    def shifted(x, *, slip):
        isa.launch(1, threads=32)
        array = x if space == "global" else wl.alloc(wl.f32, 3, 32, space=space)
        array[1, isa.lane_index() + shift * slip] = 0  # !

    says = ["out of bounds", f"[1, {column}]`", "(3, 32)", f"thread {thread} "]
    reports(shifted, ones(3, 32), says=says)


def test_a_guard_protects_only_its_own_side_of_a_select(reports):
    @wl.kernel
    def padded(x, out, *, slip):
        isa.launch(1, threads=32)
        lane = isa.lane_index()
        out[lane] = wl.select(lane < x.shape[0] + slip, x[lane], 0)  # !

    reports(padded, ones(20), ones(32), says=["out of bounds: `x[20]`", "thread 20 "])


def test_a_stage_past_the_end_of_a_ring(reports):
    @wl.kernel
    def load(x, *, slip):
        isa.launch(1, threads=1)
        tiles = wl.alloc(wl.f32, 2, 32, space="shared")
        loaded = wl.alloc(isa.mbarrier, space="shared")
        isa.mbarrier_init(loaded, 1)
        for row in wl.loops(row=3):
            isa.mbarrier_arrive(loaded, expect_bytes=128)
            isa.tma_load(tiles[row if slip else row % 2], x[row], loaded)  # !
            isa.mbarrier_wait(loaded, row % 2)

    reports(load, ones(3, 32), says=["out of bounds: `tiles[2, 0]`"])


def test_a_tma_store_to_rows_that_are_not_whole_16_bytes():
    @wl.kernel
    def store(out: wl.tensor(wl.f32, 2, "N", strides=(8, 1))):
        isa.launch(1, threads=16)
        tile, thread = wl.alloc(wl.f32, 2, 8, space="shared"), isa.thread_index()
        tile[thread // 8, thread % 8] = 2
        isa.fence_proxy_async()
        isa.sync_threads()
        with wl.when(thread == 0):
            isa.tma_store(out[0:2, 0:8], tile)
            isa.bulk_commit()
            isa.bulk_wait(0)

    out = ones(2, 8)
    wl.simulate(store.trace(), out[:, :4])
    np.testing.assert_array_equal(out, [[2] * 4 + [1] * 4] * 2)
    with pytest.raises(wl.SimulationError, match="may overwrite the 12 bytes after each row"):
        wl.simulate(store.trace(), out[:, :5])


def test_a_tma_store_that_starts_before_its_array(reports):
    @wl.kernel
    def store(out, *, slip):
        isa.launch(1, threads=1)
        tile = wl.alloc(wl.f32, 8, space="shared")
        for n in wl.loops(n=8):
            tile[n] = n
        isa.fence_proxy_async()
        start = wl.let(isa.thread_index() - 4 * slip)
        isa.tma_store(out[start : start + 8], tile)  # !
        isa.bulk_commit()
        isa.bulk_wait(0)

    reports(store, ones(8), says=["a TMA store cannot start at a negative index"])


@pytest.mark.parametrize("slip", ["vector", "box"])
def test_an_access_that_starts_off_its_boundary(reports, slip):
    @wl.kernel
    def shifted(x, starts, *, slip):
        isa.launch(1, threads=1)
        tile, loaded = wl.alloc(wl.f32, 8, space="shared"), wl.alloc(isa.mbarrier, space="shared")
        vector, box = (wl.let(starts[int(slip == name)]) for name in ("vector", "box"))
        isa.copy(wl.alloc(wl.f32, 4), x[vector : vector + 4])  # !vector
        isa.mbarrier_init(loaded, 1)
        isa.mbarrier_arrive(loaded, expect_bytes=32)
        isa.tma_load(tile, x[box : box + 8], loaded)  # !box
        isa.mbarrier_wait(loaded, 0)

    says = ["misaligned access: `x[3]` lies 12 bytes past a multiple of 16"]
    reports(shifted, ones(16), np.array([4, 3], np.int32), slip=slip, says=says)


def test_a_shared_vector_must_be_seen_to_start_on_its_boundary():
    @wl.kernel
    def vector(start: wl.i32):
        isa.launch(1, threads=1)
        isa.copy(wl.alloc(wl.f32, 4), wl.alloc(wl.f32, 16, space="shared")[start : start + 4])

    with pytest.raises(wl.Error, match="multiple of 16"):
        wl.simulate(vector.trace(), 3)


@pytest.mark.parametrize("threads", [1, 32])
def test_an_integer_that_overflows_wraps_whether_or_not_threads_agree_on_it(threads):
    @wl.kernel
    def square(out, n):
        isa.launch(1, threads=threads)
        out[isa.lane_index()] = (n + isa.lane_index()) * n // 7

    out = ones(threads, dtype=np.int32)
    wl.simulate(square.trace(out, wl.i32), out, 100_000)
    assert out[0] == 100_000**2 % 2**32 // 7


def test_an_array_that_starts_off_its_boundary():
    @wl.kernel
    def vector(x):
        isa.launch(1, threads=1)
        isa.copy(wl.alloc(wl.f32, 4), x)

    x = ones(8)
    proc = vector.trace(x[:4])
    wl.simulate(proc, x[4:])
    with pytest.raises(wl.SimulationError, match="misaligned access: `x` starts 4 bytes past"):
        wl.simulate(proc, x[1:5])


def test_a_division_by_zero(reports):
    @wl.kernel
    def divide(out, *, slip):
        isa.launch(1, threads=32)
        out[isa.lane_index()] = 7 // (isa.lane_index() - (5 if slip else 32))  # !

    reports(divide, ones(32, dtype=np.int32), says=["division by zero", "thread 5 "])


@wl.kernel
def dependent(x, out, *, slip):
    isa.launch(1, threads=64, dependent=True)
    tile, loaded = wl.alloc(wl.f32, 32, space="shared"), wl.alloc(isa.mbarrier, space="shared")
    with wl.when(isa.thread_index() == 0):
        isa.prefetch_tensor_maps()
        isa.tma_prefetch(tile, x)
        isa.mbarrier_init(loaded, 1)
    isa.sync_threads()
    with isa.role("producer", warps=range(1)), wl.when(isa.elect()):
        if slip != "load":
            isa.wait_for_previous_kernel()
        isa.mbarrier_arrive(loaded, expect_bytes=128)
        isa.tma_load(tile, x, loaded)  # !load
    with isa.role("consumer", warps=range(1, 2)):
        if slip == "store":
            out[isa.lane_index()] = 0  # !store
        isa.mbarrier_wait(loaded, 0)  # which follows the producer's wait
        out[isa.lane_index()] = tile[isa.lane_index()]


@pytest.mark.parametrize(
    ("slip", "says"), [("load", ["`x`", "'producer'"]), ("store", ["`out`", "'consumer'"])]
)
def test_global_memory_touched_before_the_wait(reports, slip, says):
    says = ["dependent launch", "isa.wait_for_previous_kernel()", *says]
    reports(dependent, ones(32), ones(32), slip=slip, says=says)


def test_a_constant_array_may_be_read_before_the_wait():
    proc = dependent.trace(wl.tensor(wl.f32, 32, constant=True), ones(32), slip="load")

    # The load passes, and then nothing has waited before the store.
    with pytest.raises(wl.SimulationError, match="dependent launch: `out`"):
        wl.simulate(proc, ones(32), ones(32))
