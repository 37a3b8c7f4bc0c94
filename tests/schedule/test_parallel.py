"""Bound loops: which are refused, and the launch, barriers and shares that the others get."""

import numpy as np
import pytest
from contractions import DEVICES
from steps import assert_same, doubled, recurrence, refusal, small_matmul, start

import warploom as wl
from warploom import ir
from warploom.ir import walk
from warploom.isa.targets import parse_target
from warploom.lower import lower

KINDS = ["block.x", "block.y", "block.z", "warpgroup", "warp", "thread.x", "thread.y", "thread.z"]
on_each_device = pytest.mark.parametrize("device", DEVICES)


def lowered(schedule):
    return lower(schedule.proc, parse_target("sm_90a"))


def calls(schedule):
    stmts = walk.statements(lowered(schedule).proc.body)
    return [s.callee.name.removeprefix("isa.") for s in stmts if isinstance(s, ir.Call)]


def storage(schedule):
    allocs = [s for s in walk.statements(lowered(schedule).proc.body) if isinstance(s, ir.Alloc)]
    return {alloc.buffer.name: (alloc.buffer.space, alloc.buffer.extents) for alloc in allocs}


@wl.kernel
def mirrored(x, y):
    for i in wl.loops(i=x.shape[0]):
        row = wl.alloc(wl.f32, x.shape[1], name="row")
        for j in wl.loops(j=x.shape[1]):
            row[j] = x[i, j]
        for k in wl.loops(k=x.shape[1]):
            y[i, k] = row[x.shape[1] - 1 - k]


@pytest.mark.parametrize("kind", KINDS)
def test_independent_iterations_bind_to_anything_and_a_sum_to_nothing(kind):
    s = small_matmul()

    assert_same(s, s.bind("i", kind))
    message = refusal(s.bind, "k", kind)
    assert "c[i, j] += a[i, k] * b[k, j]" in message
    assert "(i=0, j=0, k=0) and (i=0, j=0, k=1) both write c[0, 0]." in message
    assert 'Use rfactor("k")' in message


@pytest.mark.parametrize("down", [-1, 0, 1])
@pytest.mark.parametrize("across", [-1, 0, 1])
def test_bind_is_refused_exactly_where_the_loop_carries_a_dependence(down, across):
    s = start(recurrence, (5, 6), down=down, across=across)
    for loop, carries in [("i", down != 0), ("j", down == 0 and across != 0)]:
        if carries:
            assert "depend on the same element" in refusal(s.bind, loop, "thread.x")
        else:
            assert_same(s, s.bind(loop, "thread.x"))


def test_an_index_read_from_memory_may_reach_any_element():
    @wl.kernel
    def scattered(picks, y):
        for i in wl.loops(i=4):
            y[picks[i]] += i

    s = wl.Schedule(scattered.trace(wl.tensor(wl.i32, 4), wl.tensor(wl.i32, 4)))

    message = refusal(s.bind, "i", "thread.x")

    assert "not affine" in message and "Keep `i` serial" in message


def test_threads_may_wait_for_each_other_and_blocks_may_not():
    s = start(recurrence, (5, 6), down=-1, across=1)

    assert_same(s, s.bind("j", "thread.x"))
    assert "blocks cannot wait for each other" in refusal(s.bind, "j", "block.x")


def test_a_later_step_checks_the_bound_loops_again():
    s = start(recurrence, (5, 6), down=-1, across=-1).bind("j", "thread.x")
    assert "while `j` is a thread.x loop" in refusal(s.reorder, "j", "i")


def test_bind_refuses_what_no_launch_could_run():
    s = small_matmul(64, 32)

    assert "2048 threads" in refusal(s.bind("i", "thread.y").bind, "j", "thread.x")
    assert "inside `i`, a thread.x loop" in refusal(s.bind("i", "thread.x").bind, "j", "thread.x")
    assert "inside `i`, a thread.x loop" in refusal(s.bind("i", "thread.x").bind, "j", "warp")
    assert "is not fixed" in refusal(small_matmul(m="M").bind, "i", "thread.x")
    assert "Choose one of" in refusal(s.bind, "i", "threadIdx.x")


@on_each_device
def test_a_tiled_product_gets_two_barriers_and_a_sum_in_each_thread(device):
    plain = small_matmul(11, 9, 10)
    s = plain.split("i", 8).split("j", 8).split("k", 4).reorder("io", "jo", "ii", "ji")
    s = s.cache_write("c", "local", at="jo", name="sums").reorder("ko", "ii", "ji")
    s = s.cache_read("a", "shared", at="ko").cache_read("b", "shared", at="ko")
    s = s.bind("io", "block.y").bind("jo", "block.x")
    for rows, columns in [
        ("ii_init", "ji_init"),
        ("ii", "ji"),
        *((f"{name}_0", f"{name}_1") for name in ("a_shared", "b_shared", "sums")),
    ]:
        s = s.bind(rows, "thread.y").bind(columns, "thread.x")
    s = s.pad("jo")

    assert_same(plain, s, device=device)
    assert calls(s) == ["sync_threads"] * 2
    assert (lowered(s).launch.blocks, lowered(s).launch.threads) == ((2, 2), 64)


@on_each_device
@pytest.mark.parametrize(
    ("kind", "barriers", "copies"),
    [
        ("block.x", {"sync_threads"}, ()),
        ("warp", {"sync_warp"}, (3,)),
        ("warpgroup", {"barrier_sync"}, (3,)),
        ("thread.y", {"sync_threads"}, (3,)),
    ],
)
def test_what_threads_pass_on_moves_to_shared_memory(device, kind, barriers, copies):
    plain = start(mirrored, (3, 8), (3, 8))

    s = plain.bind("i", kind).bind("j", "thread.x").bind("k", "thread.x")

    assert_same(plain, s, device=device)
    assert set(calls(s)) == barriers
    assert storage(s) == {"row": ("shared", (*copies, 8))}


def test_a_barrier_in_a_loop_whose_extent_differs_by_thread_needs_warps():
    @wl.kernel
    def repeated(counts, y):
        for i in wl.loops(i=2):
            for _ in wl.loops(turn=counts[i] + 2):
                for j in wl.loops(j=4):
                    y[i, j] += 1
                y[i, 0] += y[i, 3]

    plain = wl.Schedule(repeated.trace(wl.tensor(wl.i32, 2), wl.tensor(wl.i32, 2, 4)))
    s = plain.bind("j", "thread.x")

    assert_same(plain, s.bind("i", "warp"))
    with pytest.raises(wl.ScheduleError, match="bind the loops around it to warps"):
        lowered(s.bind("i", "thread.y"))


def test_what_stays_with_a_thread_stays_in_its_registers():
    plain = start(doubled, (4, 8), (4, 8))
    s = plain.cache_read("x", "local", into=("p", "q")).bind("q", "thread.x").bind("j", "thread.x")

    assert_same(plain, s)
    assert (calls(s), storage(s)) == ([], {"x_local": ("local", (4, 1))})


@on_each_device
@pytest.mark.parametrize("columns", [8, 12, 7, 9])
def test_vectorize_takes_rows_of_any_alignment(device, columns):
    plain = start(doubled, ("M", columns), ("M", columns))

    s = plain.split("j", 8).vectorize("ji").bind("i", "block.x")

    assert_same(plain, s, device=device)
    assert "copy" in calls(s)


@pytest.mark.parametrize("aligned", [False, True])
def test_vectorize_tests_no_array_that_is_declared_aligned(aligned):
    @wl.kernel
    def shifted(x, y):
        for i, j in wl.loops(i=y.shape[0], j=8):
            y[i, j] = wl.select(i > 0, x[i - 1, j], 3)

    kind = wl.tensor(wl.f16, 5, 8, aligned=aligned)
    s = wl.Schedule(shifted.trace(kind, kind)).vectorize("j").bind("i", "block.x")
    x, y = np.arange(40, dtype=np.float16).reshape(5, 8), np.zeros((5, 8), np.float16)

    wl.simulate(s.proc, x, y)

    np.testing.assert_array_equal(y, [[3] * 8, *x[:-1]])
    assert ("LDG.E.U16" not in wl.compile(s.proc).sass) == aligned


def test_vectorize_refuses_dependent_lanes_and_outer_loops():
    behind = start(recurrence, (5, 6), down=0, across=-1)

    assert "writes x[1, 1], and (i=0, j=1) reads it" in refusal(behind.vectorize, "j")
    assert "not innermost" in refusal(small_matmul().vectorize, "j")
    assert "at most 64" in refusal(small_matmul(n=65).vectorize, "j")
