"""The wording of races and uninitialised reads, with the likeliest remedy for each."""

from __future__ import annotations

from typing import NoReturn

import numpy as np

from warploom.sim.accesses import (
    Named,
    TimedAccess,
    pick,
    share_a_scope,
    updates,
)
from warploom.sim.clocks import NEVER
from warploom.sim.lanes import WARP
from warploom.sim.reports import fault

_WAITS = {
    "wgmma_group": "wgmma_commit and a wgmma_wait that covers its group",
    "bulk_group": "bulk_commit and a bulk_wait that covers its group, in the thread that issued it",
    "cp_async_group": "cp_async_commit and a cp_async_wait that covers its group",
}


Side = tuple[TimedAccess, int]


def suspect_unwritten(access: TimedAccess, place: int, cells: np.ndarray, array: Named) -> None:
    machine = access.block.machine
    report = fault(
        f"uninitialised read of {array.element(cells[place])}: no write is ordered before it.",
        access.described(pick(access.threads, place)),
        *machine.info.writers(array.buffer),
        advice="Write it first. If other threads or a copy are to write it, this is a race: wait "
        "for them at a barrier.",
    )
    machine.suspend(access, report)


def report_proxy(what: str, space: str, first: Side, second: Side) -> NoReturn:
    option = "" if space == "shared" else "'global'"
    raise fault(
        f"missing proxy fence: threads wrote {what}, and {second[0].site.what} reaches it through "
        "the async proxy, which may not see that write.",
        first[0].described(first[1], "write"),
        second[0].described(second[1], "later"),
        advice=f"Call isa.fence_proxy_async({option}) after the write, and before the barrier that "
        "follows it.",
    )


def report_race(
    what: str, first: Side, second: Side, kind: str, writing: bool, weak: bool = False
) -> NoReturn:
    machine = second[0].block.machine
    if first[0] is machine.suspect:  # the read was meant to follow this write
        first, second, kind, writing, machine.held_report = second, first, "write", False, None
    later = "write" if writing else "read"
    later = "atomic update" if writing and updates(second[0]) else later
    raise fault(
        f"race on {what}: nothing orders {_one(kind)} and "
        f"{f'another {later}' if kind == later else _one(later)}.",
        first[0].described(first[1], kind),
        second[0].described(second[1], later),
        advice=_remedy(first, second, weak),
    )


def _one(kind: str) -> str:
    return f"an {kind}" if kind[0] in "aeiou" else f"a {kind}"


def _remedy(first: Side, second: Side, weak: bool) -> str:
    (earlier, one), (later, _) = first, second
    name = earlier.site.what
    if earlier is later:
        return "Let one thread write each element."
    if earlier.site.scope and later.site.scope:
        if not share_a_scope(earlier, later):
            return "Give both atomic operations a scope that holds both threads."
        if name == "isa.flag_wait":
            return "The flag may change before the wait has seen it. Wait with at_least=True."
    if earlier.barrier:
        barrier = earlier.block.cluster.barrier_names[earlier.barrier]
        return (
            f"{name} completes on {barrier}. Wait for that phase first, or for a thread that has."
        )
    if earlier.times(one) == NEVER:
        return f"{name} may still be running. It ends with {_WAITS[earlier.site.completion]}."
    advice = _missing_barrier(first, second, weak)
    if wait := _WAITS.get(earlier.site.completion):
        return f"{advice} {name} ends only with {wait}."
    return advice


def _missing_barrier(first: Side, second: Side, weak: bool) -> str:
    (earlier, one), (later, other) = first, second
    if weak:
        return (
            "They are in order, but the write is not published: arrive and wait with "
            "scope='cluster', or use a cluster_sync that is not relaxed."
        )
    if earlier.block.cluster is not later.block.cluster:
        return (
            "Blocks of different clusters are ordered only by a release and an acquire: "
            "isa.flag_set and isa.flag_wait, or atomic operations that are not relaxed."
        )
    if earlier.block is not later.block:
        return "Put isa.cluster_sync between them, or an mbarrier that the first block arrives on."
    if earlier.site.role != later.site.role and earlier.site.role and later.site.role:
        return (
            f"Role {earlier.site.role!r} must arrive on an mbarrier after its access has ended, "
            f"and role {later.site.role!r} wait for that phase before its own."
        )
    if max(earlier.unit, later.unit) <= WARP and one // WARP == other // WARP:
        return "Put isa.sync_warp between them."
    return "Put isa.sync_threads, a named barrier or an mbarrier between them."
