"""What atomic operations order, what races with them, and loops that spin on them."""

import numpy as np
import pytest
from conformance import move

import warploom as wl
from warploom import isa


def zeros(*shape):
    return np.zeros(shape, np.int32)


@pytest.mark.parametrize("slip", ["relaxed", "acquire", "release", "no barrier"])
@pytest.mark.parametrize("reverse", [False, True])
def test_the_last_block_sees_only_what_was_released_and_acquired(reports, slip, reverse):
    @wl.kernel
    def combine(parts, done, out, *, slip):
        isa.launch(6, threads=64)
        thread, ticket = isa.thread_index(), wl.alloc(wl.i32, space="shared")
        parts[isa.block_index(), thread] = 1  # !
        if slip != "no barrier":
            isa.sync_threads()
        with wl.when(thread == 0):
            order = "acq_rel" if slip in (False, "no barrier") else slip
            ticket[()] = wl.atomic_add(done[0, ...], 1, order=order)
        isa.sync_threads()
        with wl.when(ticket[()] == 5):
            for block in wl.loops(block=6):
                out[thread] += parts[block, thread]  # !

    says = ["race on `parts["]
    reports(combine, zeros(6, 64), zeros(1), zeros(64), slip=slip, says=says, reverse=reverse)


@pytest.mark.parametrize("slip", ["read before", "read after", "write before", "write after"])
@pytest.mark.parametrize("space", ["global", "shared"])
def test_a_plain_access_beside_an_atomic_one_is_a_race(reports, slip, space):
    @wl.kernel
    def count(given, out, *, slip):
        isa.launch(1, threads=64)
        thread = isa.thread_index()
        total = given if space == "global" else wl.alloc(wl.i32, 1, space="shared")
        with wl.when(thread == 63):
            total[0] = 0  # !write before
        if slip != "write before":
            isa.sync_threads()
        with wl.when(slip != "write before"):
            out[thread] = total[0]  # !read before
        if "before" not in str(slip):
            isa.sync_threads()
        with wl.when(thread >= (62 if "write" in str(slip) else 63)):
            wl.atomic_add(total[0, ...], 1)  # !
        if "after" not in str(slip):
            isa.sync_threads()
        with wl.when(slip != "write after"):
            out[thread] = total[0]  # !read after
        if slip != "write after":
            isa.sync_threads()
        with wl.when(thread == 0):
            total[0] = 0  # !write after

    reports(count, zeros(1), zeros(64), slip=slip, says=["race on `", "an atomic update"])


@pytest.mark.parametrize("slip", ["block", "cluster"])
def test_a_scope_must_hold_both_threads(reports, slip):
    @wl.kernel
    def count(total, *, slip):
        isa.launch(4, threads=32, cluster=2)
        wl.atomic_add(total[0, ...], 1, order="relaxed", scope=slip or "device")  # !

    says = ["an atomic update and another atomic update", "a scope that holds both"]
    reports(count, zeros(1), slip=slip, says=says)


def test_an_atomic_sum_needs_a_first_value(reports):
    @wl.kernel
    def count(*, slip):
        isa.launch(1, threads=1)
        total = wl.alloc(wl.i32, space="shared")
        if not slip:
            wl.atomic_store(total, 0)
        wl.atomic_add(total, 1)  # !

    reports(count, says=["uninitialised read of `total`"])


def test_a_store_ends_what_earlier_releases_published(reports):
    @wl.kernel
    def relay(flag, data, *, slip):
        isa.launch(3, threads=1)
        with wl.when(isa.block_index() == 0):
            data[0] = 1  # !
            wl.atomic_add(flag[0, ...], 1, order="release")
        with wl.when(isa.block_index() == 1):
            for _ in wl.while_(lambda: wl.atomic_load(flag[0, ...], order="relaxed") == 0):
                pass
            (wl.atomic_store if slip else wl.atomic_exchange)(flag[0, ...], 2, order="relaxed")
        with wl.when(isa.block_index() == 2):
            isa.flag_wait(flag[0, ...], 2)
            data[1] = data[0]  # !

    reports(relay, zeros(1), zeros(2), says=["race on `data[0]`"])


def test_a_wait_for_one_value_may_miss_it(reports):
    @wl.kernel
    def wait(count, *, slip):
        isa.launch(2, threads=1)
        wl.atomic_add(count[0, ...], 1)  # !
        isa.flag_wait(count[0, ...], 1, at_least=not slip)  # !

    reports(wait, zeros(1), says=["race on `count[0]`", "at_least=True"])


@pytest.mark.parametrize("slip", ["unfinished", "unfenced"])
def test_a_tma_sum_is_ordered_with_plain_accesses(reports, slip):
    @wl.kernel
    def add(x, total, *, slip):
        isa.launch(1, threads=1)
        tile = wl.alloc(wl.i32, 4, 4, space="shared")
        move(tile, x, 1)
        isa.fence_proxy_async()
        total[0, 0] = 0  # !unfenced
        if slip != "unfenced":
            isa.fence_proxy_async("global")
        isa.tma_store(total, tile, add=True)  # !
        isa.bulk_commit()
        isa.bulk_wait(0, read=slip == "unfinished")
        x[0, 0] = total[0, 0]  # !unfinished

    says = ["missing proxy fence" if slip == "unfenced" else "may still be running"]
    reports(add, zeros(4, 4), zeros(4, 4), slip=slip, says=says)


def test_turns_by_block_index_deadlock_when_blocks_start_in_reverse(reports):
    @wl.kernel
    def turns(counters, *, slip):
        isa.launch(8, threads=1)
        mine = isa.block_index() if slip else wl.atomic_add(counters[0, ...], 1)
        for _ in wl.while_(lambda: wl.atomic_load(counters[1, ...]) < mine):  # !
            pass
        wl.atomic_add(counters[1, ...], 1)  # !

    reports(turns, zeros(2), says=["deadlock", "draw a ticket"], reverse=True)


@pytest.mark.parametrize("most_tries", [None, 10**9])
def test_a_warp_may_spin_on_another_of_its_block(most_tries):
    @wl.kernel
    def relay(flag, data):
        isa.launch(1, threads=64)
        tries = wl.alloc(wl.i32)
        tries[()] = 0
        with wl.when(isa.thread_index() == 0):
            for _ in wl.while_(lambda: wl.atomic_load(flag[0, ...]) == 0):
                if most_tries:
                    tries[()] += 1
            data[1] = data[0]
        with wl.when(isa.thread_index() == 32):
            data[0] = 7
            wl.atomic_store(flag[0, ...], 1)

    flag, data = zeros(1), zeros(2)
    wl.simulate(relay.trace(flag, data), flag, data)
    assert data[1] == 7


def test_a_spin_that_gives_up_is_no_deadlock():
    @wl.kernel
    def patient(flag, out):
        isa.launch(1, threads=1)
        tries = wl.alloc(wl.i32)
        tries[()] = 0
        for _ in wl.while_(lambda: (wl.atomic_load(flag[0, ...]) == 0) & (tries[()] < 200)):
            tries[()] += 1
        out[0] = tries[()]

    flag, out = zeros(1), zeros(1)
    wl.simulate(patient.trace(flag, out), flag, out)
    assert out[0] == 200


def test_a_loop_that_never_ends_meets_the_step_limit(reports):
    @wl.kernel
    def countdown(x, *, slip):
        isa.launch(1, threads=1)
        for _ in wl.while_(lambda: x[0] != 9):  # !
            x[0] += 2 if slip else 1

    reports(countdown, zeros(1), says=["step limit"], max_steps=2000)
