"""Random programs get a report exactly when a plain model of ordering finds a race."""

import random
from typing import NamedTuple

import numpy as np
import pytest

import warploom as wl
from warploom import isa

THREADS, CELLS = 64, 6
READ, WRITE, SYNC_WARP, SYNC_THREADS, SYNC_CLUSTER = range(5)
OWN, OTHER, GLOBAL = range(3)


class Step(NamedTuple):
    """`count` threads from `first` touch cells from `cell`, `stride` apart."""

    kind: int
    block: int
    first: int
    count: int
    space: int
    cell: int
    stride: int


@wl.kernel
def interpret(steps: wl.tensor(wl.i32, "N", 7), memory: wl.tensor(wl.i32, CELLS), *, remote_writes):
    isa.launch(2, threads=THREADS, cluster=2)
    thread, rank = isa.thread_index(), isa.cluster_rank()
    tile, held = wl.alloc(wl.i32, CELLS, 1, space="shared"), wl.alloc(wl.i32, 1)
    with wl.when(thread < CELLS):
        tile[thread, 0] = 0
    isa.cluster_sync()
    for n in wl.loops(n=steps.shape[0]):
        step = Step(*(wl.let(steps[n, field]) for field in range(7)))
        here, cell = step.block == rank, step.cell + (thread - step.first) * step.stride
        with wl.when(here & (thread >= step.first) & (thread < step.first + step.count)):
            held[0] = thread
            for space, array in ((OWN, tile[:, 0]), (GLOBAL, memory)):
                with wl.when((step.space == space) & (step.kind == READ)):
                    held[0] = array[cell]
                with wl.when((step.space == space) & (step.kind == WRITE)):
                    array[cell] = thread
            with wl.when((step.space == OTHER) & (step.kind == READ)):
                isa.copy(held, tile[cell].at(1 - rank))
            if remote_writes:
                with wl.when((step.space == OTHER) & (step.kind == WRITE)):
                    isa.copy(tile[cell].at(1 - rank), held)
        with wl.when(here & (step.kind == SYNC_WARP) & (isa.warp_index() == step.first // 32)):
            isa.sync_warp()
        with wl.when(here & (step.kind == SYNC_THREADS)):
            isa.sync_threads()
        with wl.when(step.kind == SYNC_CLUSTER):
            isa.cluster_sync()
    isa.cluster_sync()


def has_race(steps):
    """Each thread keeps the set of accesses that are ordered before it."""
    known = {(block, thread): frozenset() for block in range(2) for thread in range(THREADS)}
    accesses = []
    for kind, block, first, count, space, cell, stride in steps:
        if kind in (READ, WRITE):
            for n in range(count):
                place = {OWN: block, OTHER: 1 - block, GLOBAL: 2}[space], cell + n * stride
                for number, (where, other) in enumerate(accesses):
                    conflicts = where == place and WRITE in (kind, other)
                    if conflicts and number not in known[block, first + n]:
                        return True
                known[block, first + n] |= {len(accesses)}
                accesses.append((place, kind))
            continue
        team = [
            (b, t)
            for b, t in known
            if kind == SYNC_CLUSTER or (b == block and (kind == SYNC_THREADS or t ^ first < 32))
        ]
        known |= dict.fromkeys(team, frozenset().union(*map(known.get, team)))
    return False


def draw(rng, remote_writes):
    kind = rng.choices(range(5), (6, 5, 2, 2, 1))[0]
    space = rng.choice([OWN, OWN, GLOBAL, *[OTHER] * (kind == READ or remote_writes)])
    threads = rng.choice([0, 1, 31, 32]), rng.choice([1, 1, 2, 3])
    return Step(kind, rng.randrange(2), *threads, space, rng.randrange(2), rng.choice([0, 1, 1, 2]))


@pytest.mark.parametrize("remote_writes", [False, True])
def test_a_report_comes_exactly_when_there_is_a_race(remote_writes):
    # A kernel that never writes to another block lets the simulator forget reads sooner.
    proc, rng, races = interpret.trace(remote_writes=remote_writes), random.Random(0), 0
    for _ in range(300):
        steps = []
        while len(steps) < 10:
            step = draw(rng, remote_writes)
            steps += [step] * (not has_race([*steps, step]))
        steps.insert(rng.randrange(5, 11), draw(rng, remote_writes))
        try:
            wl.simulate(proc, np.array(steps, np.int32), np.zeros(CELLS, np.int32))
            report = ""
        except wl.SimulationError as error:
            report = str(error)
        assert report.startswith("race on") if has_race(steps) else not report, (steps, report)
        races += bool(report)
    assert 50 < races < 250
