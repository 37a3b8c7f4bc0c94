"""wmma, ldmatrix, mma.sync and cp.async, in the simulator and on the card."""

import itertools

import numpy as np
import pytest
from conformance import counting, integers, move, product

import warploom as wl
from warploom import isa

WAYS = list(itertools.product([False, True], repeat=2))


def shared_like(matrix, transposed, layout=lambda shape: None):
    shape = matrix.shape[::-1] if transposed else matrix.shape
    tile = wl.alloc(matrix.dtype, *shape, space="shared", layout=layout(shape))
    return tile.T if transposed else tile


def padded(shape):
    return isa.Layout.row_major(shape, row_padding=8)


@pytest.mark.parametrize(("a_way", "b_way"), WAYS)
@pytest.mark.parametrize("space", ["global", "shared"])
def test_wmma(conforms, space, a_way, b_way):
    dtype = wl.f16 if (a_way == b_way) == (space == "global") else wl.bf16

    @wl.kernel
    def tiles(a, b, out):
        isa.launch(1, threads=32)
        result = out = out.T if a_way else out
        if space == "shared":
            a_tile, b_tile = shared_like(a, a_way, padded), shared_like(b, b_way)
            move(a_tile, a, 32)
            move(b_tile, b, 32)
            isa.sync_warp()
            a, b, result = a_tile, b_tile, shared_like(out, a_way, padded)
        acc = wl.alloc(wl.f32, 2, 16, 16, space="fragment")
        left = wl.alloc(dtype, 32, 16, space="fragment")
        right = wl.alloc(dtype, 16, 16, space="fragment")
        for n in wl.loops("unroll", n=2):
            isa.wmma_fill(acc[n], 5)
        for k in wl.loops(k=3):
            depth = np.s_[k * 16 : k * 16 + 16]
            isa.wmma_load_b(right, b[depth])
            for n in wl.loops("unroll", n=2):
                rows = np.s_[n * 16 : n * 16 + 16]
                isa.wmma_load_a(left[rows], a[rows, depth])
                isa.wmma_mma(acc[n], left[rows], right)
        for n in wl.loops("unroll", n=2):
            isa.wmma_store(result[n * 16 : n * 16 + 16], acc[n])
        if space == "shared":
            isa.sync_warp()
            move(out, result, 32)

    a, b = integers(dtype, 32, 48), integers(dtype, 48, 16)
    wanted = product(a, b) + 5
    a, b = (np.asfortranarray(x) if way else x for x, way in ((a, a_way), (b, b_way)))
    conforms(tiles, a, b, gives=[wanted.T if a_way else wanted], target="sm_80")


def warp_product(a_way, b_way, through_ldmatrix=True):
    @wl.kernel
    def by_mma(a, b, out):
        isa.launch(1, threads=32)
        held = []
        for matrix, way in (a, a_way), (b, b_way):
            fragment = wl.alloc(matrix.dtype, *matrix.shape, space="fragment")
            held.append(fragment)
            if through_ldmatrix:
                tile = shared_like(matrix, way)
                move(tile, matrix, 32)
                isa.sync_warp()
                isa.ldmatrix(fragment, tile)
            else:
                for i, j in isa.elements(fragment):
                    fragment[i, j] = matrix[i, j]
        acc = wl.alloc(wl.f32, *out.shape, space="fragment")
        for i, j in isa.elements(acc):
            acc[i, j] = 1
        isa.mma(acc, *held)
        for i, j in isa.elements(acc):
            out[i, j] = acc[i, j]

    return by_mma


@pytest.mark.parametrize("dtype", [wl.f16, wl.bf16, wl.e4m3], ids=str)
def test_mma_numbers_its_registers_as_the_layouts_do(conforms, dtype):
    a, b = integers(dtype, 16, 32), integers(dtype, 32, 8)
    target = "sm_89" if dtype.is_fp8 else "sm_80"
    conforms(warp_product(False, False, False), a, b, gives=[product(a, b) + 1], target=target)


@pytest.mark.parametrize(("a_way", "b_way"), WAYS)
@pytest.mark.parametrize(("rows", "columns", "depth"), [(16, 24, 16), (32, 32, 64)])
def test_ldmatrix_reads_tiles_stored_either_way(conforms, rows, columns, depth, a_way, b_way):
    a, b = integers(wl.bf16, rows, depth), integers(wl.bf16, depth, columns)
    kernel = conforms(warp_product(a_way, b_way), a, b, gives=[product(a, b) + 1], target="sm_80")
    assert (".trans" in kernel.ptx) == (a_way or not b_way)


@pytest.mark.parametrize(("a_type", "b_type"), [(wl.e4m3, wl.e5m2), (wl.e5m2, wl.e4m3)], ids=str)
def test_ldmatrix_reads_fp8(conforms, a_type, b_type):
    a, b = integers(a_type, 32, 64), integers(b_type, 64, 24)
    conforms(warp_product(False, True), a, b, gives=[product(a, b) + 1], target="sm_89")


@pytest.mark.parametrize(
    ("dtype", "width"), [(wl.f16, 8), (wl.f16, 2), (wl.f32, 2), (wl.e4m3, 16)], ids=str
)
def test_cp_async_fills_with_zeros_past_every_edge(conforms, dtype, width):
    length = 2 * width + width // 2  # a row ends inside a vector

    @wl.kernel
    def window(x, out):
        isa.launch(1, threads=64)
        tile = wl.alloc(dtype, 8, 8 * width, space="shared")
        row, piece = isa.thread_index() // 8, isa.thread_index() % 8 * width
        source = x[row - 1, piece - width : piece]
        isa.cp_async(tile[row, piece : piece + width], source)
        isa.cp_async_commit()
        isa.cp_async_wait()
        isa.sync_threads()
        move(out, tile, 64)

    x = counting(dtype, 5, 4 * width)[:, :length]
    wanted = np.zeros((8, 8 * width), dtype.numpy)
    wanted[1:6, width : width + length] = x
    conforms(window, x, gives=[wanted], target="sm_80")


@pytest.mark.parametrize("inside", [False, True])
def test_cp_async_groups_guards_and_policies(conforms, inside):
    @wl.kernel
    def two_groups(x, out):
        isa.launch(1, threads=32)
        layout = isa.Layout.swizzled((2, 4, 64), 2)
        tiles = wl.alloc(wl.bf16, 2, 4, 64, space="shared", layout=layout)
        row, piece = isa.lane_index() // 8, isa.lane_index() % 8 * 8
        part = np.s_[piece : piece + 8]
        isa.cp_async(tiles[0, row, part], x[row, part], valid=row != 2, inside=inside)
        isa.cp_async_commit()
        policy = isa.cache_policy("evict_first")
        isa.cp_async(tiles[1, row, part], x[row, part], policy=policy, inside=inside)
        isa.cp_async_commit()
        for group in range(2):
            isa.cp_async_wait(1 - group)
            isa.sync_warp()
            move(out[group], tiles[group], 32)

    x = counting(wl.bf16, 4, 64)
    wanted = np.stack([x, x])
    wanted[0, 2] = 0
    conforms(two_groups, x, gives=[wanted], target="sm_80")


def test_a_cp_async_that_breaks_its_promise_to_stay_inside_is_reported():
    @wl.kernel
    def past_the_end(x):
        isa.launch(1, threads=1)
        isa.cp_async(wl.alloc(wl.f32, 4, space="shared"), x[4:8], inside=True)
        isa.cp_async_commit()
        isa.cp_async_wait()

    with pytest.raises(wl.SimulationError, match="out of bounds"):
        wl.simulate(past_the_end.trace(wl.tensor(wl.f32, "n")), np.zeros(6, np.float32))


@pytest.mark.parametrize("dtype", [wl.f32, wl.i32, wl.u32], ids=str)
def test_a_warp_reduces_a_shared_vector(conforms, dtype):
    @wl.kernel
    def reduce(x, out):
        isa.launch(1, threads=96)
        parts = wl.alloc(dtype, 96, space="shared")
        parts[isa.thread_index()] = x[isa.thread_index()]
        isa.sync_threads()
        for warp, operation in enumerate(("add", "max", "min")):
            with wl.when(isa.warp_index() == warp):
                isa.warp_reduce(out[warp, ...], parts, operation)

    x = np.random.default_rng(0).integers(-200, 200, 96).astype(dtype.numpy)
    every = np.append(x, dtype.numpy.type(112))
    wanted = np.array([every.sum(dtype=x.dtype), every.max(), every.min()], x.dtype)
    conforms(reduce, x, gives=[wanted], target="sm_80")


def test_one_products_sums_become_the_next_ones_second_factor(conforms):
    @wl.kernel
    def chained(a, b, out):
        isa.launch(1, threads=32)
        left = wl.alloc(wl.bf16, 16, 16, space="fragment")
        right, moved = (wl.alloc(wl.bf16, 16, 8, space="fragment") for _ in range(2))
        sums = wl.alloc(wl.f32, 16, 8, space="fragment")
        left[...], right[...], sums[...] = a, b, 0.0
        isa.mma(sums, left, right)
        rounded = wl.cast(sums, wl.bf16)
        for row in 0, 8:
            isa.movmatrix(moved[row : row + 8], rounded[row : row + 8])
        isa.mma(sums, left, moved)
        out[...] = sums

    a, b = integers(wl.bf16, 16, 16), integers(wl.bf16, 16, 8)
    once = product(a, b)
    conforms(chained, a, b, gives=[once + product(a, once)], target="sm_80")
