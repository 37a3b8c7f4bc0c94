"""Atomic operations and the loops that use them, in the simulator and on the card."""

import math

import numpy as np
import pytest
from conformance import counting, integers, move

import warploom as wl
from warploom import isa

OPERATIONS = {
    "add": (wl.atomic_add, np.add),
    "max": (wl.atomic_max, np.maximum),
    "min": (wl.atomic_min, np.minimum),
    "exchange": (wl.atomic_exchange, lambda held, value: value),
    "cas": (lambda x, v: wl.atomic_cas(x, 2, v), lambda held, v: np.where(held == 2, v, held)),
    "load": (lambda x, v: wl.atomic_load(x), lambda held, value: held),
}


def each_on_its_own_element(functions, space):
    @wl.kernel
    def update(start, values, old, new):
        count = start.shape[0]
        isa.launch(1, threads=count)
        i = isa.thread_index()
        memory = new if space == "global" else wl.alloc(new.dtype, *new.shape, space="shared")
        for n, function in enumerate(functions):
            if start.dtype.size_bytes > 2:
                wl.atomic_store(memory[n, i, ...], start[i])
            else:
                memory[n, i] = start[i]
            old[n, i] = function(memory[n, i, ...], values[i])
            new[n, i] = memory[n, i]

    return update


@pytest.mark.parametrize("space", ["global", "shared"])
@pytest.mark.parametrize("dtype", [wl.i32, wl.u32, wl.i64, wl.u64, wl.f32], ids=str)
def test_each_operation_returns_the_old_value_and_leaves_the_new(conforms, dtype, space):
    start, values = (integers(wl.i32, 64, seed=seed).astype(dtype.numpy) for seed in (0, 1))
    ours, models = zip(*OPERATIONS.values(), strict=True)
    new = np.stack([model(start, values) for model in models])
    old = np.broadcast_to(start, new.shape)
    conforms(each_on_its_own_element(ours, space), start, values, gives=[old, new], target="sm_80")


@pytest.mark.parametrize("dtype", [wl.f16, wl.bf16], ids=str)
def test_narrow_sums_round_once(conforms, dtype):
    start, values = np.random.default_rng(0).standard_normal((2, 64)).astype(dtype.numpy)
    kernel = each_on_its_own_element([wl.atomic_add], "global")
    conforms(kernel, start, values, gives=[start[None], (start + values)[None]])


def test_float_extremes_order_infinities_and_keep_a_nan_value(conforms):
    numbers = [-math.inf, -2.5, -1e-40, 0.0, 1e-40, 3.0, math.inf]
    start, values = (np.float32(x).ravel() for x in np.meshgrid(numbers, [*numbers, math.nan]))
    new = np.stack([np.maximum(start, values), np.minimum(start, values)])
    kernel = each_on_its_own_element([wl.atomic_max, wl.atomic_min], "global")
    conforms(kernel, start, values, gives=[np.stack([start, start]), new])


@pytest.mark.parametrize(("space", "kept"), [("global", 0), ("shared", 1)])
def test_only_a_global_float_sum_flushes_subnormals(conforms, space, kept):
    tiny = np.full(32, 1e-40, np.float32)
    kernel = each_on_its_own_element([wl.atomic_add], space)
    conforms(kernel, tiny, tiny.copy(), gives=[tiny[None], 2 * kept * tiny[None]])


def test_a_histogram_through_shared_memory(conforms):
    @wl.kernel
    def histogram(keys, counts):
        isa.launch(keys.shape[0], threads=128)
        bins, thread = wl.alloc(wl.i32, 8, space="shared"), isa.thread_index()
        with wl.when(thread < 8):
            bins[thread] = 0
        isa.sync_threads()
        wl.atomic_add(bins[keys[isa.block_index(), thread], ...], 1, order="relaxed")
        isa.sync_threads()
        with wl.when(thread < 8):
            wl.atomic_add(counts[thread, ...], bins[thread], order="relaxed")

    keys = np.random.default_rng(0).integers(0, 8, (6, 128), np.int32)
    conforms(histogram, keys, gives=[112 + np.bincount(keys.ravel()).astype(np.int32)])


def test_blocks_of_a_cluster_count_in_one_blocks_memory(conforms):
    @wl.kernel
    def count(out):
        isa.launch(2, threads=32, cluster=2)
        total = wl.alloc(wl.i32, 1, space="shared")
        total[0] = 0
        isa.cluster_sync()
        wl.atomic_add(total.at(1)[0, ...], isa.lane_index(), order="relaxed")
        isa.cluster_sync()
        out[isa.cluster_rank()] = total[0]

    conforms(count, gives=[np.int32([0, 2 * sum(range(32))])])


def test_the_last_block_to_finish_combines(conforms):
    @wl.kernel
    def total(x, parts, done, out):
        isa.launch(x.shape[0], threads=64)
        thread, ticket = isa.thread_index(), wl.alloc(wl.i32, space="shared")
        parts[isa.block_index(), thread] = 2 * x[isa.block_index(), thread]
        isa.sync_threads()
        with wl.when(thread == 0):
            ticket[()] = wl.atomic_add(done[0, ...], 1)
        isa.sync_threads()
        with wl.when(ticket[()] == x.shape[0] - 1):
            out[thread] = 0
            for block in wl.loops(block=x.shape[0]):
                out[thread] += parts[block, thread]
            with wl.when(thread == 0):
                done[0] = 0

    x = counting(wl.i32, 20, 64)
    conforms(total, x, 0 * x, np.zeros(1, np.int32), gives=[2 * x.sum(0, np.int32)])


def spin(turn, ticket):
    for _ in wl.while_(lambda: wl.atomic_load(turn) < ticket):
        pass


@pytest.mark.parametrize(
    "wait",
    [spin, isa.flag_wait, lambda turn, ticket: isa.flag_wait(turn, ticket, at_least=True)],
    ids=["while_", "equal", "at least"],
)
def test_tiles_are_added_in_the_order_of_their_tickets(conforms, wait):
    @wl.kernel
    def ordered(x, counters, out):
        isa.launch(x.shape[0], threads=32)
        tile, lane = wl.alloc(wl.f32, 8, 16, space="shared"), isa.lane_index()
        drawn = wl.alloc(wl.i32)
        drawn[()] = 0
        with wl.when(lane == 0):
            drawn[()] = wl.atomic_add(counters[0, ...], 1, order="relaxed")
        ticket = isa.shuffle(drawn[()], 0)
        move(tile, x[ticket], 32)
        isa.fence_proxy_async()
        isa.sync_warp()
        with wl.when(lane == 0):
            wait(counters[1, ...], ticket)
            isa.tma_store(out[0:8, 0:16], tile, add=True)
            isa.bulk_commit()
            isa.bulk_wait(0)
            wl.atomic_add(counters[1, ...], 1, order="release")

    x = np.random.default_rng(0).standard_normal((12, 8, 16), np.float32) * 1000
    wanted = sum(x[:, :6, :12], np.full((6, 12), 112, np.float32))
    conforms(ordered, x, np.zeros(2, np.int32), gives=[wanted])


@pytest.mark.parametrize("dtype", [wl.f32, wl.f16, wl.bf16, wl.i32, wl.u32], ids=str)
def test_tma_adds_from_many_warps_at_once(conforms, dtype):
    @wl.kernel
    def add(x, out):
        isa.launch(3, threads=64)
        tile = wl.alloc(dtype, 8, 16, space="shared")
        move(tile, x, 64)
        isa.fence_proxy_async()
        isa.sync_threads()
        with wl.when(isa.elect()):
            isa.tma_store(out, tile, add=True)
            isa.bulk_commit()
            isa.bulk_wait(0, read=True)

    x = abs(integers(wl.f32, 8, 16))
    conforms(add, x.astype(dtype.numpy), gives=[(112 + 6 * x).astype(dtype.numpy)])


def test_a_lock_guards_a_plain_sum(conforms):
    @wl.kernel
    def locked(lock, out):
        isa.launch(6, threads=64)
        with wl.when(isa.lane_index() == 0):
            for _ in wl.while_(lambda: wl.atomic_cas(lock[0, ...], 0, 1, order="acquire") != 0):
                pass
            out[0] += isa.block_index()
            wl.atomic_store(lock[0, ...], 0)

    conforms(locked, np.zeros(1, np.int32), gives=[np.int32([112 + 2 * 15])], target="sm_80")


def test_each_thread_leaves_a_loop_when_its_own_condition_fails(conforms):
    @wl.kernel
    def collatz(x, out):
        isa.launch(1, threads=64)
        n, i = wl.alloc(wl.i32), isa.thread_index()
        n[()], out[i] = x[i], 0
        start = n[()]
        for _ in wl.while_(lambda: (n[()] > 1) & (n[()] >= start // 4)):
            n[()] = wl.select(n[()] % 2 == 0, n[()] // 2, 3 * n[()] + 1)
            out[i] += 1

    def steps(n, start):
        going = n > 1 and n >= start // 4
        return 1 + steps(3 * n + 1 if n % 2 else n // 2, start) if going else 0

    conforms(collatz, counting(wl.i32, 64), gives=[np.int32([steps(n, n) for n in range(1, 65)])])


@pytest.mark.parametrize(
    ("use", "cause"),
    [
        (lambda x: wl.atomic_add(x[0], 1), r"Write x\[i, ...\]"),
        (lambda x: wl.atomic_add(x[0:2], 1), "one element of global or shared memory"),
        (lambda x: wl.atomic_add(wl.alloc(wl.i32), 1), "one element of global or shared memory"),
        (lambda x: wl.atomic_max(wl.alloc(wl.f16, space="shared"), 1), "and this is f16"),
        (lambda x: wl.atomic_add(x[0, ...], 0.5), "`value` must be i32"),
        (lambda x: wl.atomic_load(x[0, ...], order="release"), "one of acquire, relaxed"),
        (lambda x: wl.atomic_add(x[0, ...], 1, scope="gpu"), "one of block, cluster, device"),
        (lambda x: next(wl.while_(x[0] < 3)), "it takes a function"),
        (lambda x: next(wl.while_(lambda: x[0])), "is a comparison"),
        (lambda x: next(wl.while_(lambda: True)), "never ends"),
    ],
)
def test_misuse_is_refused(use, cause):
    with pytest.raises(wl.Error, match=cause):
        wl.kernel(use).trace(wl.tensor(wl.i32, 4))


def test_a_sequential_program_has_no_while_loop():
    @wl.kernel
    def countdown(x):
        for _ in wl.while_(lambda: x[0] > 0):
            x[0] -= 1

    for use in wl.Schedule, wl.compile:
        with pytest.raises(wl.Error, match="is for explicit kernels"):
            use(countdown.trace(wl.tensor(wl.i32, 1)))
