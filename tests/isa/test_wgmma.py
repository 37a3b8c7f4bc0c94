"""wgmma's descriptors and register orders, in the simulator and on the card."""

import itertools

import numpy as np
import pytest
from conformance import integers, move, product

import warploom as wl
from warploom import isa

MAJORS = list(itertools.product([False, True], repeat=2))


def staged(matrix, transposed, span=None):
    """A shared copy of `matrix`, stored by rows or, if `transposed`, by columns."""
    shape = matrix.shape[::-1] if transposed else matrix.shape
    layout = span and isa.Layout.swizzled(shape, matrix.dtype.size_bytes, span)
    tile = wl.alloc(matrix.dtype, *shape, space="shared", layout=layout)
    move(tile, matrix.T if transposed else matrix, 128)
    return tile.T if transposed else tile


def publish():
    isa.fence_proxy_async()
    isa.sync_threads()


def multiply(out, a, b):
    acc = wl.alloc(wl.f32, *out.shape, space="fragment")
    isa.wgmma_fence()
    isa.wgmma(acc, a, b, accumulate=False)
    isa.wgmma_commit()
    isa.wgmma_wait()
    for i, j in isa.elements(acc):
        out[i, j] = acc[i, j]


def in_layouts(majors, span=None):
    @wl.kernel
    def products(a, b, out):
        isa.launch(1, threads=128)
        a_tiles = {way: staged(a, way, span) for way in sorted({way for way, _ in majors})}
        b_tiles = {way: staged(b, way, span) for way in sorted({way for _, way in majors})}
        publish()
        for n, (a_way, b_way) in enumerate(majors):
            multiply(out[n], a_tiles[a_way], b_tiles[b_way])

    return products


@pytest.mark.parametrize("columns", range(8, 257, 8))
def test_every_width_with_b_stored_either_way(conforms, columns):
    dtype = wl.f16 if columns % 24 else wl.bf16
    a, b = integers(dtype, 64, 32), integers(dtype, 32, columns, seed=1)
    majors = [(columns % 16 == 0, False), (columns % 16 == 0, True)]
    conforms(in_layouts(majors), a, b, gives=[np.stack([product(a, b)] * 2)])


@pytest.mark.parametrize("span", [16, 32, 64, 128])
def test_every_swizzle_in_all_four_operand_layouts(conforms, span):
    a, b = integers(wl.bf16, 64, 128), integers(wl.bf16, 128, 128, seed=1)
    conforms(in_layouts(MAJORS, span), a, b, gives=[np.stack([product(a, b)] * 4)])


@pytest.mark.parametrize(("rows", "columns"), [(128, 40), (192, 24), (256, 16)])
def test_several_blocks_of_rows(conforms, rows, columns):
    a, b = integers(wl.f16, rows, 32), integers(wl.f16, 32, columns, seed=1)
    conforms(in_layouts(MAJORS), a, b, gives=[np.stack([product(a, b)] * 4)])


@pytest.mark.parametrize(
    ("a_type", "b_type", "span", "columns"),
    [
        (wl.e4m3, wl.e4m3, 128, 256),
        (wl.e4m3, wl.e5m2, 64, 72),
        (wl.e5m2, wl.e4m3, 32, 8),
        (wl.e5m2, wl.e5m2, 16, 48),
    ],
    ids=str,
)
def test_fp8(conforms, a_type, b_type, span, columns):
    a, b = integers(a_type, 64, 128), integers(b_type, 128, columns, seed=1)
    conforms(in_layouts([(False, True)], span), a, b, gives=[product(a, b)[None]])


@pytest.mark.parametrize(("a_way", "b_way"), MAJORS)
def test_parts_of_larger_tiles(conforms, a_way, b_way):
    parts = [np.s_[8:32], np.s_[32:64], np.s_[64:128], np.s_[0:72]]

    @wl.kernel
    def products(a, b, out):
        isa.launch(1, threads=128)
        a_tile, b_tile = staged(a, a_way), staged(b, b_way)
        publish()
        for half in wl.loops(half=2):
            depth = np.s_[half * 32 : half * 32 + 32]
            for n, part in enumerate(parts):
                multiply(out[n, half, :, part], a_tile[64:, depth], b_tile[depth, part])

    a, b = integers(wl.bf16, 128, 64), integers(wl.bf16, 64, 128, seed=1)
    wanted = np.full((len(parts), 2, 64, 128), 112, np.float32)
    for (n, part), half in itertools.product(enumerate(parts), range(2)):
        depth = np.s_[half * 32 : half * 32 + 32]
        wanted[n, half, :, part] = product(a[64:, depth], b[depth, part])
    conforms(products, a, b, gives=[wanted])


@pytest.mark.parametrize(
    ("dtype", "b_way", "loader"),
    [
        (wl.f16, False, "elements"),
        (wl.e4m3, True, "elements"),
        (wl.bf16, True, "ldmatrix"),
        (wl.bf16, False, "ldmatrix.trans"),
        (wl.e5m2, True, "ldmatrix"),
    ],
    ids=str,
)
def test_a_in_registers(conforms, dtype, b_way, loader):
    @wl.kernel
    def held(a, b, out):
        isa.launch(1, threads=128)
        a_tile, b_tile = staged(a, loader.endswith("trans")), staged(b, b_way)
        publish()
        fragment = wl.alloc(dtype, 64, 64, space="fragment")
        if loader == "elements":
            for i, k in isa.elements(fragment):
                fragment[i, k] = a[i, k]
        else:
            rows = np.s_[isa.warp_index() * 16 : isa.warp_index() * 16 + 16]
            isa.ldmatrix(fragment[rows], a_tile[rows])
        multiply(out, fragment, b_tile)

    a, b = integers(dtype, 64, 64), integers(dtype, 64, 24, seed=1)
    conforms(held, a, b, gives=[product(a, b)])


def test_sums_feed_the_next_product_as_in_attention(conforms):
    @wl.kernel
    def chained(q, k, v, out):
        isa.launch(1, threads=128)
        q_tile, k_tile, v_tile = staged(q, False), staged(k, True), staged(v, False)
        publish()
        scores = wl.alloc(wl.f32, 64, 32, space="fragment")
        weights = wl.alloc(wl.f16, 64, 32, space="fragment")
        isa.wgmma_fence()
        isa.wgmma(scores, q_tile, k_tile, accumulate=False)
        isa.wgmma_commit()
        isa.wgmma_wait()
        for i, j in isa.elements(scores):
            weights[i, j] = wl.maximum(scores[i, j], 0)
        multiply(out, weights, v_tile)

    q, k, v = integers(wl.f16, 64, 16), integers(wl.f16, 16, 32), integers(wl.f16, 32, 16)
    conforms(chained, q, k, v, gives=[product(np.maximum(product(q, k), 0), v)])


@pytest.mark.parametrize("keep", [0, 1])
def test_accumulate_is_chosen_at_run_time(conforms, keep):
    @wl.kernel
    def onto(a, b, keep, out):
        isa.launch(1, threads=128)
        a_tile, b_tile = staged(a, False), staged(b, True)
        publish()
        acc = wl.alloc(wl.f32, 64, 16, space="fragment")
        for i, j in isa.elements(acc):
            acc[i, j] = 1000
        isa.wgmma_fence()
        isa.wgmma(acc, a_tile, b_tile, accumulate=keep > 0)
        isa.wgmma(acc, a_tile, b_tile)
        isa.wgmma_commit()
        isa.wgmma_wait()
        for i, j in isa.elements(acc):
            out[i, j] = acc[i, j]

    a, b = integers(wl.f16, 64, 32), integers(wl.f16, 32, 16)
    conforms(onto, a, b, keep, gives=[2 * product(a, b) + 1000 * keep])


@pytest.mark.parametrize(
    ("starts", "loop", "fences"),
    [
        ([0, 0], None, 2),
        ([0, 16], None, 2),
        ([0, 32, 64, 96], None, 1),
        ([0, 32, 64, 96], lambda k: k * 32, 1),
        ([0, 32, 0, 32], lambda k: k % 2 * 32, 5),
    ],
    ids=["twice", "overlapping", "apart", "apart in a loop", "again in a loop"],
)
def test_a_repeated_product_is_fenced_so_that_no_assembler_drops_it(conforms, starts, loop, fences):
    @wl.kernel
    def again(a, b, out):
        isa.launch(1, threads=128)
        a_tile, b_tile = staged(a, False), staged(b, True)
        publish()
        acc = wl.alloc(wl.f32, 64, 16, space="fragment")
        for i, j in isa.elements(acc):
            acc[i, j] = 0
        isa.wgmma_fence()
        for k in map(loop, wl.loops("unroll", k=4)) if loop else starts:
            isa.wgmma(acc, a_tile[:, k : k + 32], b_tile[k : k + 32])
        isa.wgmma_commit()
        isa.wgmma_wait()
        for i, j in isa.elements(acc):
            out[i, j] = acc[i, j]

    a, b = integers(wl.f16, 64, 128), integers(wl.f16, 128, 16)
    wanted = sum(product(a[:, k : k + 32], b[k : k + 32]) for k in starts)
    kernel = conforms(again, a, b, gives=[wanted])
    assert kernel.ptx.count("wgmma.fence") == fences
    assert kernel.sass.count("HGMMA.64x16x16") == 2 * len(starts)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("dtype", "columns"), [(wl.f16, 8), (wl.bf16, 40), (wl.bf16, 128)], ids=str
)
def test_stmatrix_rounds_each_warps_rows(conforms, dtype, columns, transposed):
    @wl.kernel
    def rounded(x, out):
        isa.launch(1, threads=128)
        rows = [(4, 32, "thread"), (2, 2, "register"), (8, 4, "thread")]
        across = [(columns // 8, 4, "register"), (4, 1, "thread"), (2, 1, "register")]
        acc = wl.alloc(wl.f32, 64, columns, space="fragment", layout=isa.Layout([rows, across]))
        tile = wl.alloc(dtype, *((columns, 64) if transposed else (64, columns)), space="shared")
        tile = tile.T if transposed else tile
        for i, j in isa.elements(acc):
            acc[i, j] = x[i, j]
        own = np.s_[isa.warp_index() * 16 : isa.warp_index() * 16 + 16]
        isa.stmatrix(tile[own], acc[own])
        isa.sync_threads()
        move(out, tile, 128)

    x = integers(wl.f32, 64, columns, most=5000)
    conforms(rounded, x, gives=[x.astype(dtype.numpy)], target="sm_90")
