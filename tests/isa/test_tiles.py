"""Tile expressions, reductions and wl.copy, in the simulator and on a card."""

import math

import numpy as np
import pytest
from conformance import counting, integers, product

import warploom as wl
from warploom import isa
from warploom.isa.fragments import accumulator_layout

CANARY = 112


@pytest.mark.parametrize("dtype", [wl.bf16, wl.f32, wl.e4m3, wl.i8])
@pytest.mark.parametrize("width, threads", [(1024, 128), (768, 128), (1003, 64), (5, 32), (96, 1)])
def test_a_row_is_scaled_by_its_sum(conforms, dtype, width, threads):
    @wl.kernel
    def rows(x, y):
        isa.launch(x.shape[0], threads=threads)
        row = x[isa.block_index()]
        wl.copy(y[isa.block_index()], row * wl.sum(row) + wl.max(row) - wl.min(row))

    x = integers(dtype, 3, width)
    wide = x.astype(np.float32)
    conforms(rows, x, gives=[wide * wide.sum(1, keepdims=True) + np.ptp(wide, 1, keepdims=True)])


@pytest.mark.parametrize("width", [64, 37])
def test_booleans_and_wide_integers_are_copied(conforms, width):
    @wl.kernel
    def chosen(flags, x, y, odd):
        isa.launch(1, threads=32)
        y[...] = wl.where(flags, x, -1)
        odd[...] = x % 2 == 1

    x = np.arange(2**40, 2**40 + 4 * width).reshape(4, width)
    conforms(chosen, x % 3 == 0, x, gives=[np.where(x % 3 == 0, x, -1), x % 2 == 1])


def test_vectors_are_as_wide_as_they_can_be(conforms):
    @wl.kernel
    def double(x, y):
        isa.launch(1, threads=128)
        y[...] = x * 2

    x = counting(wl.f16, 16, 256)
    sass = conforms(double, x, gives=[x * 2]).sass
    assert (sass.count("LDG.E.128"), sass.count("STG.E.128")) == (4, 4)


@pytest.mark.parametrize("offset, stride", [(0, 72), (1, 72), (0, 65), (8, 64)])
def test_any_alignment_is_right(offset, stride):
    @wl.kernel
    def move(x, y):
        isa.launch(1, threads=64)
        wl.copy(y, x)

    kind = wl.tensor(wl.f16, 8, 64, strides=("S", 1))
    source, target = counting(wl.f16, 600), np.full(600, CANARY, np.float16)
    x, y = (
        np.lib.stride_tricks.as_strided(a[offset:], (8, 64), (2 * stride, 2))
        for a in (source, target)
    )
    wanted = target.copy()
    np.lib.stride_tricks.as_strided(wanted[offset:], (8, 64), (2 * stride, 2))[...] = x
    wl.simulate(move.trace(kind, kind), x, y)
    np.testing.assert_array_equal(target, wanted)


@pytest.mark.parametrize("rows, columns", [(0, 64), (5, 64), (16, 40), (7, 13), (16, 64)])
def test_a_copy_keeps_a_views_bounds(conforms, rows, columns):
    @wl.kernel
    def clipped(x, m, n, loaded, stored):
        isa.launch(1, threads=64)
        wl.copy(loaded, x[:m, :n][0:16, 0:64])
        wl.copy(stored[:m, :n][0:16, 0:64], x)

    x = counting(wl.bf16, 16, 64)
    inside = (np.arange(16) < rows)[:, None] & (np.arange(64) < columns)
    wanted = [np.where(inside, x, fill).astype(x.dtype) for fill in (0, CANARY)]
    conforms(clipped, x, rows, columns, gives=wanted)


def test_a_tile_may_pass_both_edges_of_its_array(conforms):
    @wl.kernel
    def halo(x, start, y):
        isa.launch(1, threads=32)
        y[...] = x[start : start + 256]

    x = counting(wl.f32, 100)
    for start in -8, -3, 60:
        conforms(halo, x, start, gives=[np.pad(x, 300)[300 + start : 556 + start]])


@pytest.mark.parametrize("unit", [16, 32, 64, 256])
def test_threads_that_agree_on_a_tile_share_it(conforms, unit):
    @wl.kernel
    def totals(x, y):
        isa.launch(1, threads=256)
        for turn in wl.loops(turn=2):
            row = wl.let(isa.thread_index() // unit * 2 + turn)
            held = wl.let(x[row])
            y[row] = held - wl.sum(held)

    x = integers(wl.f32, 512 // unit, 8 * unit)
    kernel = conforms(totals, x, gives=[x - x.sum(1, keepdims=True)])
    assert kernel.cuda.count("float held[8];") == 1


def test_roles_reduce_at_their_own_barriers(conforms):
    @wl.kernel
    def halves(x, y):
        isa.launch(1, threads=384)
        with isa.role("first", warps=range(4)):
            isa.barrier_sync(1, 128)
            y[0] = x[0] + wl.max(x[0])
        with isa.role("second", warps=range(4, 12)):
            y[1] = x[1] + wl.max(x[1])

    x = counting(wl.f32, 2, 2048)
    conforms(halves, x, gives=[x + x.max(1, keepdims=True)])


def test_an_aligned_parameter_has_no_narrow_path_and_refuses_other_arrays():
    @wl.kernel
    def doubled(x, y):
        isa.launch(x.shape[0], threads=32)
        y[isa.block_index(), :256] = 2 * x[isa.block_index(), :256]

    rows = wl.tensor(wl.f32, "rows", "width", strides=["pitch", 1], aligned=True)
    proc = doubled.trace(rows, rows)
    assert "ld.global.b32" not in wl.compile(proc, "sm_90a").ptx
    x, y = np.ones((2, 3, 204), np.float32)
    wl.simulate(proc, x, y)
    assert (y == 2).all()
    for wrong in np.s_[:, :202], np.s_[:, 1:201]:
        with pytest.raises(wl.Error, match="16"):
            wl.simulate(proc, x[wrong], y[wrong])


@pytest.mark.parametrize("blocks", [1, 2, 8])
def test_a_cluster_reduces_its_tiles(conforms, blocks):
    @wl.kernel
    def long_rows(x, y):
        isa.launch(blocks, threads=128, cluster=blocks)
        first = isa.cluster_rank() * 512
        for turn in wl.loops(turn=3):
            part = wl.let(x[turn, :, first : first + 512])
            y[turn, :, first : first + 512] = part - wl.sum(part, 1, keepdims=True, cluster=True)

    x = integers(wl.f32, 3, 2, 512 * blocks)
    conforms(long_rows, x, gives=[x - x.sum(2, keepdims=True)])


@pytest.mark.parametrize("out", [wl.f32, wl.bf16])
@pytest.mark.parametrize("columns, through_shared", [(64, False), (24, False), (64, True)])
def test_an_accumulator_is_a_tile(conforms, out, columns, through_shared):
    @wl.kernel
    def masked(a, b, bias, d):
        isa.launch(1, threads=256)
        top = isa.warp_index() // 4 * 64
        A = wl.alloc(a.dtype, 128, 32, space="shared")
        B = wl.alloc(b.dtype, columns, 32, space="shared")
        D = wl.alloc(out, 128, columns, space="shared")
        S = wl.alloc(wl.f32, 64, columns, space="fragment")
        wl.copy(A, a)
        wl.copy(B, b)
        isa.fence_proxy_async()
        isa.sync_threads()
        isa.wgmma_fence()
        isa.wgmma(S, A[top : top + 64], B.T, accumulate=False)
        isa.wgmma_commit()
        isa.wgmma_wait(0)
        i, j = wl.indices(S)
        S[...] = wl.where(j <= top + i, S + bias, -8)
        result = S - wl.max(S, axis=1)[:, None] + wl.min(S, axis=0)
        wl.copy((D if through_shared else d)[top : top + 64], result)
        if through_shared:
            isa.sync_threads()
            wl.copy(d, D)

    a, b = integers(wl.f16, 128, 32, most=1), integers(wl.f16, columns, 32, seed=1, most=1)
    bias = integers(wl.f32, columns)
    s = np.where(np.tri(128, columns, dtype=bool), product(a, b.T) + bias, -8).reshape(2, 64, -1)
    wanted = s - s.max(2, keepdims=True) + s.min(1, keepdims=True)
    kernel = conforms(masked, a, b, bias, gives=[wanted.reshape(128, -1).astype(out.numpy)])
    assert ("STSM" in kernel.sass) == (through_shared and out == wl.bf16)
    assert not kernel.resources.warnings


def test_operands_of_mma_come_by_ldmatrix(conforms):
    @wl.kernel
    def small(a, b, d):
        isa.launch(1, threads=32)
        shared = [wl.alloc(wl.f16, *x.shape, space="shared") for x in (a, b)]
        held = [wl.alloc(wl.f16, *x.shape, space="fragment") for x in (a, b)]
        for x, tile in zip((a, b), shared, strict=True):
            wl.copy(tile, x)
        isa.sync_warp()
        for tile, fragment in zip(shared, held, strict=True):
            wl.copy(fragment, tile)
        sums = wl.full(d.shape, 0.0)
        isa.mma(sums, *held)
        wl.copy(d, sums)

    a, b = integers(wl.f16, 32, 32), integers(wl.f16, 32, 16)
    assert "LDSM" in conforms(small, a, b, gives=[product(a, b)]).sass


@pytest.mark.parametrize("rows", [3, 4, 16])
def test_the_first_rows_of_an_accumulator_are_a_tile(conforms, rows):
    @wl.kernel
    def top(x, y):
        isa.launch(1, threads=128)
        held = wl.alloc(wl.f32, 64, 16, space="fragment", layout=accumulator_layout(16))
        wl.copy(held, x)
        wl.copy(y, held[:rows] - wl.sum(held[:rows], axis=0))

    x = integers(wl.f32, 64, 16)
    conforms(top, x, gives=[x[:rows] - x[:rows].sum(0)])


def test_tma_counts_its_own_bytes(conforms):
    @wl.kernel
    def staged(x, y):
        isa.launch(1, threads=128)
        tile = wl.alloc(x.dtype, 16, 64, space="shared")
        full = wl.alloc(isa.mbarrier, space="shared")
        with wl.when(isa.thread_index() == 0):
            isa.mbarrier_init(full, 1)
            wl.copy(tile, x, full)
        isa.sync_threads()
        isa.mbarrier_wait(full, 0)
        wl.copy(y, tile)

    x = counting(wl.bf16, 16, 64)
    assert "UTMALDG" in conforms(staged, x, gives=[x]).sass


def test_halves_of_a_tile_meet(conforms):
    @wl.kernel
    def rotate(x, y):
        isa.launch(1, threads=128)
        held = wl.let(x)
        held[:, :64], held[:, 64:] = held[:, :64] - held[:, 64:], held[:, 64:] + held[:, :64]
        y[...] = held

    x = integers(wl.f32, 16, 128)
    low, high = x[:, :64], x[:, 64:]
    conforms(rotate, x, gives=[np.hstack([low - high, low + high])])


def test_rows_of_two_widths_share_a_scale(conforms):
    @wl.kernel
    def scaled(x, z, y):
        isa.launch(1, threads=128)
        y[...] = z * wl.sum(x, axis=1)[:, None]

    x, z = integers(wl.f32, 4, 512), integers(wl.f32, 4, 75)
    conforms(scaled, x, z, gives=[z * x.sum(1, keepdims=True)])


def test_a_result_keeps_the_value_that_it_had_at_its_line(conforms):
    @wl.kernel
    def ordered(x, y):
        isa.launch(1, threads=32)
        held = wl.let(x)
        before = held + 1
        held *= 3
        y[...] = before * held

    x = integers(wl.f32, 64)
    conforms(ordered, x, gives=[(x + 1) * x * 3])


def test_a_long_chain_of_results_that_are_read_twice_stays_small(conforms):
    @wl.kernel
    def doubled(y):
        isa.launch(1, threads=32)
        value = wl.indices(y)
        for _ in range(24):
            value = value + value
        y[...] = value

    conforms(doubled, gives=[np.arange(64, dtype=np.int32) << 24])


def test_memory_is_updated_in_place_by_tiles_that_many_threads_hold():
    @wl.kernel
    def bump(x):
        isa.launch(1, threads=128)
        x[...] += 1

    x = np.arange(8, dtype=np.float32)
    wl.simulate(bump.trace(x), x)
    np.testing.assert_array_equal(x, np.arange(8) + 1)


def test_a_procedure_takes_part_of_a_fragment(conforms):
    @wl.kernel
    def centre(tile):
        tile -= wl.sum(tile, axis=1)[:, None]

    @wl.kernel
    def outer(x, y):
        isa.launch(1, threads=64)
        held = wl.let(x)
        centre(held[:, 32:])
        y[...] = held

    x = integers(wl.f32, 8, 64)
    wanted = np.hstack([x[:, :32], x[:, 32:] - x[:, 32:].sum(1, keepdims=True)])
    conforms(outer, x, gives=[wanted])


def random_layout(generator, shape, threads):
    """Digits of 2 and 3 in any order, on registers and threads. Threads left over hold copies."""
    dims = [[[3, 0, "register"]] * (n % 3 == 0) for n in shape]
    dims = [[list(d) for d in dim] for dim in dims]
    for dim, n in zip(dims, shape, strict=True):
        dim += [[2, 0, "register"] for _ in range((n & -n).bit_length() - 1)]
        generator.shuffle(dim)
    every = [digit for dim in dims for digit in dim]
    every = [every[n] for n in generator.permutation(len(every))]
    strides = [1 << int(bit) for bit in generator.permutation(int(math.log2(threads)))]
    register = 1
    for digit in every:
        if digit[0] == 2 and strides and generator.random() < 0.7:
            digit[1:] = strides.pop(), "thread"
        else:
            digit[1], register = register, register * digit[0]
    return isa.Layout(dims, [(2, stride, "thread") for stride in strides])


def random_expression(generator, depth, rank):
    """A function of a module, wl or NumPy, and of tiles. It keeps small integers exact."""
    if depth == 0:
        leaf, axis = generator.integers(4), generator.integers(rank)
        return lambda m, x, y, places: (x, y, x, places[axis] % 3)[leaf]
    a, b = (random_expression(generator, depth - 1, rank) for _ in range(2))
    axis = int(generator.integers(rank))
    operations = [
        lambda m, u, v, x: u + v,
        lambda m, u, v, x: u * 2 - v,
        lambda m, u, v, x: m.maximum(u, v),
        lambda m, u, v, x: m.where(u < v, x, abs(v)),
        lambda m, u, v, x: v + m.sum(m.minimum(u + x, 2), axis=axis, keepdims=True),
        lambda m, u, v, x: v - m.max(u + x, axis=axis, keepdims=True),
        lambda m, u, v, x: v + m.min(u - x),
    ]
    operation = operations[generator.integers(len(operations))]
    return lambda m, x, *rest: operation(m, a(m, x, *rest), b(m, x, *rest), x)


@pytest.mark.parametrize("seed", range(24))
def test_random_expressions_on_random_layouts_agree_with_numpy(conforms, seed):
    generator = np.random.default_rng(seed)
    shapes = [(8, 32), (12, 16), (4, 6, 8), (64, 4), (2, 96), (16, 2, 16)]
    shape, threads = shapes[seed % len(shapes)], int(generator.choice([32, 64, 128]))
    layout = random_layout(generator, shape, threads) if seed % 4 else None
    if layout is None:
        shape = tuple(n + int(generator.integers(3)) for n in shape)
    dtype = [wl.f32, wl.bf16, wl.f16, wl.i32][generator.integers(4)]
    expression = random_expression(generator, 3, len(shape))

    @wl.kernel
    def compute(x, y, out):
        isa.launch(1, threads=threads)
        held = wl.alloc(dtype, *shape, space="fragment", layout=layout)
        wl.copy(held, x)
        out[...] = held + expression(wl, held, y, wl.indices(held))

    x, y = integers(dtype, *shape), integers(dtype, shape[-1], seed=1)
    wide = x.astype(np.float32)
    wanted = wide + expression(np, wide, y.astype(np.float32), np.indices(shape, sparse=True))
    conforms(compute, x, y, gives=[wanted.astype(np.float32) + 0])


@pytest.mark.parametrize("space", ["shared", "global"])
@pytest.mark.parametrize("rows, columns", [(40, 32), (8, 32), (64, 12)])
def test_a_corner_of_the_sums_is_stored_and_nothing_beside_it(conforms, space, rows, columns):
    @wl.kernel
    def corner(x, y):
        isa.launch(1, threads=128)
        sums = wl.alloc(wl.f32, 64, 32, space="fragment", layout=accumulator_layout(32))
        sums[...] = x
        whole = wl.alloc(wl.f16, 64, 32, space="shared") if space == "shared" else y
        whole[...] = CANARY
        isa.sync_threads()
        whole[:rows, :columns] = sums[:rows, :columns]
        isa.sync_threads()
        y[...] = whole

    x, wanted = integers(wl.f16, 64, 32), np.full((64, 32), CANARY, np.float16)
    wanted[:rows, :columns] = x[:rows, :columns]
    conforms(corner, x, gives=[wanted])


@wl.kernel
def moved(src, dst):
    dst[...] = src


@wl.kernel
def moved_by_a_callee(src, dst):
    moved(src, dst)


@wl.kernel
def moved_after_a_write(src, dst):
    before = src * 1
    dst[...] = 0
    dst[...] = before + 0


@pytest.mark.parametrize("space", ["local", "fragment"])
@pytest.mark.parametrize("procedure", [moved, moved_by_a_callee, moved_after_a_write])
def test_a_procedures_tiles_may_overlap(conforms, procedure, space):
    @wl.kernel
    def shift(x, y):
        isa.launch(1, threads=1)
        held = wl.alloc(wl.f32, 8, space=space)
        held[...] = x
        procedure(held[0:7], held[1:8])
        y[...] = held

    x = np.arange(1, 9, dtype=np.float32)
    conforms(shift, x, gives=[np.r_[x[0], x[:7]]])


def test_a_tile_may_overlap_the_buffer_that_it_lies_over(conforms):
    @wl.kernel
    def shift(x, y):
        isa.launch(1, threads=1)
        held = wl.alloc(wl.f32, 8)
        held[...] = x
        wl.alloc(wl.f32, 8, over=held)[1:8] = held[0:7]
        y[...] = held

    x = np.arange(1, 9, dtype=np.float32)
    conforms(shift, x, gives=[np.r_[x[0], x[:7]]])


def test_an_operator_that_changes_nothing_still_makes_a_new_tile(conforms):
    @wl.kernel
    def copies(x, y):
        isa.launch(1, threads=32)
        tile = wl.let(x)
        plus, power = +tile, tile**1
        tile *= 0
        y[...] = plus + power

    x = counting(wl.f32, 64)
    conforms(copies, x, gives=[2 * x])


def carried_in_a_list(x, y):
    totals = [wl.full(64, 0.0)]
    for _ in wl.loops(turn=2):
        totals[0] = totals[0] + x
        y[...] = totals[0]


def advanced(x, y):
    for turn in wl.loops(turn=2):
        y[32 * turn : 32 * turn + 32] = x[0:32]
        x = x[32:]


def chosen_in_a_branch(x, y):
    half = x[0:32]
    with wl.when(isa.block_index() == 1):
        half = x[32:64]
    y[0:32] = half


def summed_in_integers(x, y):
    total = wl.full(64, 0)
    total += x


def stored_by(condition):
    def body(x, y):
        layout = isa.Layout([[(64, 1, "thread")]])
        held = wl.alloc(wl.f32, 64, space="fragment", layout=layout)
        held[...] = x
        with wl.when(condition()):
            y[...] = held

    return body


def carried(x, y):
    total = wl.full(64, 0.0)
    for _ in wl.loops(turn=2):
        total = total + x
    y[...] = total


def branched(x, y):
    if x > 0:
        y[...] = x


def symbolic(x, y):
    y[...] = x[: isa.block_index()]


def mismatched(x, y):
    y[...] = wl.full((64, 8), 0.0) + x


def crossed(x, y):
    square = x[:, None] - x
    y[...] = wl.sum(square + square.T, axis=0)


@pytest.mark.parametrize(
    "body, message",
    [
        (carried, r"`total` is carried.*total\[\.\.\.\] ="),
        (carried_in_a_list, r"`totals\[0\]` is carried"),
        (advanced, "`x` is carried"),
        (chosen_in_a_branch, "`half` is changed in a traced branch"),
        (summed_in_integers, "`total` holds i32"),
        (stored_by(isa.elect), "only some reach its copy to `y`"),
        (stored_by(lambda: (isa.warp_index() == 1) & (isa.block_index() < 1)), "only some reach"),
        (lambda x, y: wl.copy(wl.alloc(wl.f32, 32, space="shared")[0:64], x), "passes the edge"),
        (lambda x, y: wl.let(x)[32:96] + 1, "passes the edge"),
        (lambda x, y: wl.let(x > 0) and x < 1, "cannot branch on a tile"),
        (lambda x, y: x[x > 0], "indexed by a tile"),
        (lambda x, y: x[:, None][0], r"wl\.let"),
        (lambda x, y: x[0, None], "adds an axis to a slice"),
        (lambda x, y: x @ y, r"isa\.wgmma"),
        (lambda x, y: wl.max(x, y), r"wl\.maximum"),
        (branched, "cannot branch on a tile"),
        (symbolic, "a tile has a fixed shape"),
        (mismatched, r"\(64, 8\) and \(64,\) do not broadcast"),
        (crossed, "meet through shared memory"),
        (lambda x, y: wl.max(x[0]), r"wl\.maximum"),
        (lambda x, y: wl.sum(x, axis=1), "has no axis 1"),
        (lambda x, y: wl.when(x > 0), "where a number is needed"),
        (lambda x, y: wl.copy(y, x, x), "only from global memory to shared"),
    ],
)
def test_a_misuse_is_refused_at_its_line(body, message):
    @wl.kernel
    def wrong(x, y):
        isa.launch(1, threads=64)
        body(x, y)

    x = np.zeros(64, np.float32)
    with pytest.raises(wl.Error, match=f"(?s){message}.*test_tiles.py"):
        wl.simulate(wrong.trace(x, x), x, x.copy())
