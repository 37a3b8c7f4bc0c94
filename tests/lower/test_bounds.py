"""A view of a view keeps the outer one's bounds."""

import numpy as np
import pytest

import warploom as wl
from warploom import isa


@wl.kernel
def store(d, n, *, box):
    isa.launch(1, threads=64)
    tile = wl.alloc(wl.f32, 64, 8, space="shared")
    for j in range(8):
        tile[isa.thread_index(), j] = 1
    isa.fence_proxy_async()
    isa.sync_threads()
    with wl.when(isa.thread_index() == 0):
        isa.tma_store(box(d, n), tile)
        isa.bulk_commit()
        isa.bulk_wait(0)


def rows_written(box, n):
    d = np.zeros((200, 8), np.float32)
    proc = store.trace(d, n, box=box)
    namespace = {"wl": wl, "isa": isa}
    exec(str(proc), namespace)
    assert namespace["store"].trace() == proc
    wl.simulate(proc, d, n)
    return np.flatnonzero(d[:, 0]).tolist()


@pytest.mark.parametrize(
    "box",
    [
        lambda d, n: d[:n][0:64, :],
        lambda d, n: d[:40][0:64, :],
        lambda d, n: d[8:n].T[:, 0:64].T,
        lambda d, n: d[:n][0:128][0:64],
    ],
)
def test_tma_refuses_a_box_that_may_pass_its_views_end(box):
    with pytest.raises(wl.Error, match=r"may pass the edge of the view(.|\n)*isa.tma_store\(box"):
        rows_written(box, 40)


def test_a_view_that_ends_with_its_array_is_clipped_there():
    assert rows_written(lambda d, n: d[n:][0:64], 160) == list(range(160, 200))


@pytest.mark.parametrize("outside", [-1, 37])
def test_the_simulator_reports_a_box_that_leaves_a_tile(outside):
    def box(d, n):
        return d[10:110][n : n + 64]

    assert rows_written(box, 36) == list(range(46, 110))
    with pytest.raises(wl.SimulationError, match=r"out of bounds: a slice of `d` .* 10:110"):
        rows_written(box, outside)


def test_a_procedure_keeps_the_bounds_of_its_argument():
    @wl.kernel
    def fetch(row, at):
        isa.copy(wl.alloc(wl.f32, 4), row[at : at + 4])

    @wl.kernel
    def caller(x, at):
        isa.launch(1, threads=1)
        fetch(x[4:12], at)

    x = np.zeros(32, np.float32)
    wl.simulate(caller.trace(x, 0), x, 4)
    with pytest.raises(wl.SimulationError, match="which is 4:12"):
        wl.simulate(caller.trace(x, 0), x, 8)
