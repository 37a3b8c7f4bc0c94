"""TMA's boxes, swizzles and image walks, in the simulator and on the card."""

import itertools
import math

import numpy as np
import pytest
from conformance import counting, move

import warploom as wl
from warploom import isa


def new_barrier():
    barrier = wl.alloc(isa.mbarrier, space="shared")
    with wl.when(isa.thread_index() == 0):
        isa.mbarrier_init(barrier, 1)
        isa.fence_mbarrier_init()
    return barrier


def fetch(tile, start_loads):
    """One thread calls `start_loads(barrier)`, and all wait for the whole tile."""
    barrier = new_barrier()
    isa.sync_threads()
    with wl.when(isa.thread_index() == 0):
        isa.mbarrier_arrive(barrier, expect_bytes=math.prod(tile.shape) * tile.dtype.size_bytes)
        start_loads(barrier)
    isa.mbarrier_wait(barrier, 0)


def shared(dtype, shape, span):
    layout = span and isa.Layout.swizzled(shape, dtype.size_bytes, span)
    return wl.alloc(dtype, *shape, space="shared", layout=layout)


def window(x, corner, shape):
    """`x` from `corner`, with zeros outside it."""
    margin = max(*shape, *map(abs, corner))
    padded = np.zeros([n + 2 * margin for n in x.shape], x.dtype)
    padded[tuple(slice(margin, margin + n) for n in x.shape)] = x
    return padded[
        tuple(slice(margin + at, margin + at + n) for at, n in zip(corner, shape, strict=True))
    ]


TILES = [
    (wl.f32, (64, 8), None),
    (wl.bf16, (16, 24), 16),
    (wl.bf16, (24, 48), 32),
    (wl.f16, (16, 96), 64),
    (wl.bf16, (20, 128), 128),
    (wl.e4m3, (8, 128), 128),
    (wl.f32, (16, 32), 128),
    (wl.f16, (320, 16), 32),
]


@pytest.mark.parametrize(("dtype", "shape", "span"), TILES, ids=str)
def test_a_load_reads_zeros_past_every_edge(conforms, dtype, shape, span):
    vector = 16 // dtype.size_bytes

    @wl.kernel
    def load(x, top, left, out):
        isa.launch(2, threads=128)
        tile = shared(dtype, shape, span)
        row, column = top + isa.block_index() * 5, (left + isa.block_index() * 2) * vector
        box = x[row : row + shape[0], column : column + shape[1]]
        fetch(tile, lambda barrier: isa.tma_load(tile, box, barrier))
        move(out[isa.block_index()], tile, 128)

    x = counting(dtype, shape[0], shape[1] + vector)[:, : shape[1] - 3]
    wanted = np.stack([window(x, (-2, -vector), shape), window(x, (3, vector), shape)])
    conforms(load, x, -2, -1, gives=[wanted], target="sm_90")


@pytest.mark.parametrize(("dtype", "shape", "span"), TILES, ids=str)
def test_a_store_drops_what_passes_the_edge(conforms, dtype, shape, span):
    vector = 16 // dtype.size_bytes

    @wl.kernel
    def store(x, out):
        isa.launch(1, threads=128)
        tile = shared(dtype, shape, span)
        move(tile, x, 128)
        isa.fence_proxy_async()
        isa.sync_threads()
        with wl.when(isa.thread_index() == 0):
            isa.tma_store(out[2 : 2 + shape[0], vector : vector + shape[1]], tile)
            isa.bulk_commit()
            isa.bulk_wait()

    x = counting(dtype, *shape)
    wanted = np.full(shape, 112, dtype.numpy)
    wanted[2:, vector:] = x[:-2, :-vector]
    conforms(store, x, gives=[wanted], target="sm_90")


@pytest.mark.parametrize("rows", [1, 2, 4])
def test_loads_may_start_inside_a_swizzle_pattern(conforms, rows):
    @wl.kernel
    def in_pieces(x, out):
        isa.launch(1, threads=128)
        tile = shared(wl.bf16, (16, 64), 128)

        def start(barrier):
            for n in wl.loops(n=16 // rows):
                part = np.s_[n * rows : n * rows + rows]
                isa.tma_load(tile[part], x[part], barrier)

        fetch(tile, start)
        move(out, tile, 128)

    x = counting(wl.bf16, 16, 64)
    conforms(in_pieces, x, gives=[x], target="sm_90")


@pytest.mark.parametrize(
    ("shape", "box", "order"),
    [
        ((600,), np.s_[64:576], (0,)),
        ((40, 16), np.s_[8:40, :], (1, 0)),
        ((3, 9, 16), np.s_[1, 1:9, :], (0, 1, 2)),
        ((5, 3, 16), np.s_[1:5, 1:3, :], (1, 0, 2)),
        ((2, 5, 6, 8), np.s_[1, 1:5, 2:6, :], (0, 1, 2, 3)),
        ((2, 3, 4, 3, 8), np.s_[:, 1:3, 1:3, 1:3, :], (0, 1, 2, 3, 4)),
    ],
    ids=str,
)
def test_arrays_of_one_to_five_dimensions_in_any_order(conforms, shape, box, order):
    @wl.kernel
    def load(x, out):
        isa.launch(1, threads=128)
        flipped = order == (1, 0)
        tile = wl.alloc(wl.f16, *(out.shape[::-1] if flipped else out.shape), space="shared")
        tile = tile.T if flipped else tile
        with wl.when(isa.thread_index() == 0):
            isa.prefetch_tensor_maps()
            isa.tma_prefetch(tile, x[box])
        policy = isa.cache_policy("evict_last", 0.5)
        fetch(tile, lambda barrier: isa.tma_load(tile, x[box], barrier, policy=policy))
        move(out, tile, 128)

    x = counting(wl.f16, *(shape[dim] for dim in order)).transpose(np.argsort(order))
    conforms(load, x, gives=[x[box]], target="sm_90")


@pytest.mark.parametrize(("cluster", "group"), [(2, 2), (4, 2), (4, 4)])
def test_multicast_reaches_the_blocks_of_its_mask(conforms, cluster, group):
    share = 32 // group

    @wl.kernel
    def shares(x, out):
        isa.launch(2 * cluster, threads=128, cluster=cluster)
        tile, barrier = shared(wl.bf16, (32, 64), 128), new_barrier()
        isa.cluster_sync()
        with wl.when(isa.thread_index() == 0):
            isa.mbarrier_arrive(barrier, expect_bytes=32 * 64 * 2)
            first = isa.cluster_rank() % group * share
            mask = (2**group - 1) << (isa.cluster_rank() // group * group)
            rows = np.s_[first : first + share]
            isa.tma_load(tile[rows], x[isa.block_index() // group, rows], barrier, multicast=mask)
        isa.mbarrier_wait(barrier, 0)
        move(out[isa.block_index()], tile, 128)
        isa.cluster_sync()

    x = counting(wl.bf16, 2 * cluster // group, 32, 64)
    conforms(shares, x, gives=[np.repeat(x, group, axis=0)], target="sm_90")


@pytest.mark.parametrize(
    ("dtype", "image", "taps", "stride", "padding", "dilation", "channels"),
    [
        (wl.bf16, (2, 5, 6, 64), (3, 3), (1, 1), (1, 1), 1, 64),
        (wl.f16, (3, 8, 7, 24), (3, 2), (2, 1), (1, 0), 1, 32),
        (wl.f16, (2, 9, 10, 8), (2, 3), (2, 3), (0, 2), 2, 8),
        (wl.e4m3, (5, 6, 6, 144), (1, 1), (2, 2), (0, 0), 1, 256),
        (wl.bf16, (7, 3, 2, 16), (3, 2), (1, 1), (0, 0), 1, 16),
        (wl.bf16, (1, 3, 4, 16), (1, 2), (1, 2), (2, 3), 1, 16),
    ],
    ids=str,
)
def test_im2col_gathers_each_tap(conforms, dtype, image, taps, stride, padding, dilation, channels):
    height, width = (
        (image[1 + n] + 2 * padding[n] - dilation * (taps[n] - 1) - 1) // stride[n] + 1
        for n in range(2)
    )
    pixels = 40
    tiles = wl.ceil_div(image[0] * height * width, pixels)

    @wl.kernel
    def gather(x, out):
        isa.launch(tiles, *taps, threads=128)
        block, r, s = (isa.block_index(axis) for axis in "xyz")
        tile = shared(dtype, (pixels, channels), 128)
        geometry = {
            "pixel": block * pixels,
            "channel": 0,
            "dy": r * dilation,
            "dx": s * dilation,
            "height": height,
            "width": width,
            "stride_y": stride[0],
            "stride_x": stride[1],
            "padding_y": padding[0],
            "padding_x": padding[1],
        }
        fetch(tile, lambda barrier: isa.tma_load_im2col(tile, x, barrier, **geometry))
        move(out[r, s, block * pixels : block * pixels + pixels], tile, 128)

    x = counting(dtype, *image)
    padded = np.pad(x, [(0, 0), *((n, n) for n in padding), (0, channels - image[3])])
    wanted = np.zeros((*taps, tiles * pixels, channels), dtype.numpy)
    for r, s in itertools.product(*map(range, taps)):
        seen = padded[:, r * dilation :: stride[0], s * dilation :: stride[1]][:, :height, :width]
        wanted[r, s, : image[0] * height * width] = seen.reshape(-1, channels)
    conforms(gather, x, gives=[wanted], target="sm_90")
