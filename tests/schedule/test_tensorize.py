import numpy as np
import pytest
from contractions import (
    DEVICES,
    assert_exact,
    check,
    convolution,
    convolved,
    einsum,
    instructions,
    integers,
    matmul,
    run,
    unset,
    wide,
)
from steps import assert_same, guards, loops, refusal, small_matmul, start

import warploom as wl
from warploom import isa

on_each_device = pytest.mark.parametrize("device", DEVICES)


@isa.instruction(
    "{ .reg .f32 a, b; ld.global.f32 a, [$terms]; ld.global.f32 b, [$terms + 4];\n"
    "add.f32 $total, $total, a; add.f32 $total, $total, b; }"
)
def add_pair(total: isa.operand(wl.f32), terms: isa.operand(wl.f32, 2, space="global")):
    for k in wl.loops(k=2):
        total[()] += terms[k]


@wl.kernel
def window_sums(x, y, *, taps, stride, dilation):
    for h in wl.loops(h=y.shape[0]):
        y[h] = 0
        for kh, c in wl.loops(kh=taps, c=2):
            y[h] += x[h * stride + kh * dilation, c]


@pytest.mark.parametrize(("rows", "taps"), [(4, 3), (1, 3), (4, 1), (1, 1)])
@pytest.mark.parametrize(
    ("stride", "dilation", "index"),
    [(1, 1, "h + kh"), (2, 1, "h * 2 + kh"), (1, 2, "h + kh * 2"), (3, 2, "h * 3 + kh * 2")],
)
def test_blockize_keeps_overlapping_indices_as_they_are(rows, taps, stride, dilation, index):
    height = (rows - 1) * stride + (taps - 1) * dilation + 1
    plain = start(window_sums, (height, 2), (rows,), taps=taps, stride=stride, dilation=dilation)
    s = plain.cache_write("y", "local", at="h", name="total")

    inner, whole = s.blockize("c"), plain.blockize("h")
    tensorized = inner.tensorize("c", add_pair)

    assert f"c_block(total, x[{index}, :])" in str(inner.proc)
    assert f"add_pair(total, x[{index}, :])" in str(tensorized.proc)
    assert f"x[{index}, c]" in str(whole.proc)
    for schedule in (inner, s.blockize("kh"), whole, tensorized):
        assert not guards(schedule)
        assert_same(plain, schedule)


@pytest.mark.parametrize("loop", ["ho", "hi", "kh"])
def test_blockize_of_a_ragged_tile_with_a_halo(loop):
    plain = start(window_sums, (7, 2), (5,), taps=3, stride=1, dilation=1)
    assert_same(plain, plain.split("h", 3).blockize(loop))


def test_steps_see_through_a_block():
    s = small_matmul().split("k", 2).blockize("ki")

    assert_same(small_matmul(), s.reorder("ko", "j").bind("i", "block.x").blockize("j"))
    assert_same(small_matmul(), s.rfactor("ko").cache_read("a", "local", at="j"))
    assert "both write c[0, 0]" in refusal(s.bind, "ko", "thread.x")


@pytest.mark.parametrize("space", ["shared", "local", "fragment"])
def test_an_instruction_inside_blocks_keeps_its_operand_in_its_space(space):
    s = start(window_sums, (4, 2), (2,), taps=3, stride=1, dilation=1)
    s = s.cache_write("y", "local", at="h").tensorize("c", add_pair).blockize("kh").blockize("h")

    assert "`terms` must be in global memory" in refusal(s.cache_read, "x", space)


def test_blockize_wants_a_plain_nest_of_fixed_size():
    assert "is not fixed" in refusal(small_matmul(k="K").blockize, "k")
    assert "`j` is a thread.x loop" in refusal(small_matmul().bind("j", "thread.x").blockize, "i")


def operands(m, n, k, order="C", out=wl.f32):
    return integers(m, k), integers(k, n, order=order), unset(m, n, dtype=out)


def tiled(arrays, rows, columns, depth):
    s = wl.Schedule(matmul.trace(*arrays)).split("i", rows).split("j", columns).split("k", depth)
    s = s.reorder("io", "jo", "ko", "ii", "ji", "ki").bind("io", "block.y").bind("jo", "block.x")
    return s.set_space("acc", "fragment")


def staged(arrays, *tile):
    s = tiled(arrays, *tile).cache_read("a", "shared", at="ko", into=("a_row", "a_column"))
    return s.cache_read("b", "shared", at="ko", into=("b_row", "b_column")).pad("jo")


@on_each_device
@pytest.mark.parametrize("order", "CF")
def test_wmma_straight_from_global_memory(device, order):
    arrays = operands(32, 32, 32, order)
    s = (
        tiled(arrays, 16, 16, 16)
        .cache_read("a", "fragment", "ko")
        .cache_read("b", "fragment", "ko")
    )
    s = s.tensorize("a_fragment_0", isa.wmma_load_a).tensorize("b_fragment_0", isa.wmma_load_b)
    s = s.tensorize("ii_init", isa.wmma_fill).tensorize("ii", isa.wmma_mma)

    with pytest.raises(wl.Error, match="is unspecified"):
        wl.simulate(s.proc, *arrays)
    check(device, s.tensorize("ii_tail", isa.wmma_store), *arrays)


@on_each_device
def test_cp_async_ldmatrix_and_mma_on_ragged_sizes(device):
    arrays = operands(40, 24, 40)
    s = staged(arrays, 32, 16, 32)
    for x in "ab":
        s = s.cache_read(f"{x}_shared", "fragment", at="ko", name=f"{x}_tile")
        s = s.tensorize(f"{x}_tile_0", isa.ldmatrix)
        s = s.split(f"{x}_column", 8, into=(f"{x}_part", f"{x}_lanes"))
        s = s.fuse(f"{x}_row", f"{x}_part", into=f"{x}_copy").split(f"{x}_copy", 32)
        s = s.bind(f"{x}_copyi", "thread.x").tensorize(f"{x}_lanes", isa.cp_async)
    s = s.tensorize("ii", isa.mma)

    assert instructions(s) == {"cp_async", "ldmatrix", "mma"}
    check(device, s, *arrays)


@on_each_device
def test_tma_and_wgmma_on_ragged_sizes(device):
    arrays = operands(72, 24, 40, out=wl.bf16)
    s = staged(arrays, 64, 16, 32).tensorize("a_row", isa.tma_load).tensorize("b_row", isa.tma_load)
    s = s.tensorize("ii", isa.wgmma).cache_write("d", "shared", at="jo", into=("row", "column"))

    assert "d_shared[0, 8] may not be set" in refusal(s.tensorize, "row", isa.tma_store)
    s = s.pad("jo").tensorize("row", isa.tma_store)

    assert instructions(s) == {"tma_load", "wgmma", "tma_store"}
    check(device, s, *arrays)


@on_each_device
@pytest.mark.parametrize(
    ("batch", "taps", "geometry"),
    [
        (3, 3, {"padding": 1}),
        (1, 2, {"stride": 2, "dilation": 2, "padding": 1}),
        (2, 1, {}),
    ],
)
def test_im2col_finds_its_geometry_in_the_nest(device, batch, taps, geometry):
    x, w = integers(batch, 5, 4, 16), integers(8, taps, taps, 16)
    wanted = convolved(x, w, **geometry)
    d = unset(*wanted.shape, dtype=wl.f32)
    s = wl.Schedule(convolution.trace(x, w, d, **geometry)).fuse("n", "p", "q", into="m")
    s = s.split("m", 32).reorder("mo", "r", "s", "mi", "k", "c").bind("mo", "block.x")
    s = s.cache_read("x", "shared", at="s", by=("mi", "c"), into=("pixel", "channel"))
    for loop in ("mi_init", "mi", "mi_tail"):
        s = s.bind(loop, "thread.x")

    s = s.tensorize("pixel", isa.tma_load_im2col)
    run(device, s.proc, x, w, d)

    assert instructions(s) == {"tma_load_im2col"}
    assert_exact(d, wanted)


@pytest.mark.parametrize(
    ("size", "shift", "words"),
    [
        (20, 0, None),
        (18, 0, "may not end on a multiple of 16 bytes"),
        ("N", 0, "may not end on a multiple of 16 bytes"),
        (20, 4, "may start at a negative index"),
    ],
)
def test_a_tma_store_is_refused_where_it_would_not_clip_as_the_nest_does(size, shift, words):
    @wl.kernel
    def counted(y):
        for tile, i in wl.loops(tile=3, i=8):
            at = tile * 8 + i - shift
            with wl.when((at >= 0) & (at < y.shape[0])):
                y[at] = at

    plain = start(counted, (size,))
    s = plain.cache_write("y", "shared", at="tile", into=("j",)).pad("tile")
    if words is None:
        assert_same(plain, s.tensorize("j", isa.tma_store))
    else:
        assert words in refusal(s.tensorize, "j", isa.tma_store)


def test_a_fragment_that_is_the_wrong_way_round_needs_transpose():
    a, b, d = operands(16, 16, 16)
    weight = b.T.copy()
    s = wl.Schedule(einsum.trace(a, weight, d, spec="ik,jk->ij")).reorder("k", "i", "j")
    s = s.set_space("acc", "fragment").cache_read("a", "fragment").cache_read("b", "fragment")

    assert 'transpose("b_fragment")' in refusal(s.tensorize, "k", isa.mma)
    wl.simulate(s.transpose("b_fragment").tensorize("k", isa.mma).proc, a, weight, d)

    assert_exact(d, wide(a) @ wide(b))


def test_a_failed_tensorize_shows_both_bodies_and_can_be_mended():
    arrays = operands(64, 16, 24)
    s = tiled(arrays, 64, 16, 16).cache_read("a", "shared", "ko").cache_read("b", "shared", "ko")
    before = loops(s)

    what, line, nest, meaning, difference = refusal(s.tensorize, "ii", isa.wgmma).split("\n\n")

    assert what == "cannot tensorize `ii` with wgmma: their bodies differ."
    assert "contractions.py" in line and "acc[()] += product(a[i, k], b[k, j])" in line
    assert "The nest:" in nest and "with wl.when(ko * 16 + ki < 24):" in nest
    assert "The instruction:" in meaning and "acc[i_, j_] += " in meaning
    assert "the nest stores where ko * 16 + ki < 24, and the instruction always" in difference
    assert loops(s) == before
    check("simulator", s.pad("jo").tensorize("ii", isa.wgmma), *arrays)


@pytest.mark.parametrize(
    ("update", "difference"),
    [
        (lambda total, x, k: total + x[k], None),
        (lambda total, x, k: x[(k + 2) % 2] + total, None),
        (lambda total, x, k: total + x[k] * 2, "`x[k] * 2.0` where the instruction has `x[k"),
        (lambda total, x, k: total + x[1 - k], "`x[1 - k]` where the instruction has `x[k"),
        (
            lambda total, x, k: wl.maximum(total, x[k]),
            "`wl.maximum` where the instruction has `+=`",
        ),
        (lambda total, x, k: x[k], "`=` where the instruction has `+=`"),
        (lambda total, x, k: total + x[2 * k], "must be of shape (2,)"),
    ],
)
def test_bodies_are_compared_by_value(update, difference):
    @wl.kernel
    def folded(x, y):
        total = wl.alloc(wl.f32)
        total[()] = 1
        for k in wl.loops(k=2):
            total[()] = update(total[()], x, k)
        y[0] = total[()]

    s = start(folded, (4,), (1,))
    if difference is None:
        assert_same(s, s.tensorize("k", add_pair))
    else:
        assert difference in refusal(s.tensorize, "k", add_pair).split("First difference")[1]


@pytest.mark.parametrize(
    ("loop", "instruction", "options", "words"),
    [
        ("ii", isa.wgmma, {}, "rows come in 64s"),
        ("ii", isa.mma, {}, "must be in fragment memory"),
        ("ii", isa.wmma_mma, {}, "must be of shape (16, 16)"),
        ("ii", "wgmma", {}, "takes an instruction"),
        ("a_row", isa.sync_threads, {}, "the nest uses `a_shared`, `a`"),
        ("a_row", isa.tma_load_im2col, {}, "no tile of output pixels"),
        ("ii", isa.tma_load_im2col, {}, "no tile of output pixels"),
        ("a_row", isa.tma_load, {"multicast": 3}, "writes other blocks' memory"),
        ("a_row", isa.tma_load, {"swizzle": 128}, "no option `swizzle`"),
        ("jo", isa.wgmma, {}, "is a block.x loop"),
    ],
)
def test_tensorize_says_why_an_instruction_does_not_fit(loop, instruction, options, words):
    s = staged(operands(40, 24, 40), 32, 16, 32)
    assert words in refusal(s.tensorize, loop, instruction, **options)


def test_an_option_that_changes_the_meaning_is_a_difference():
    s = staged(operands(64, 16, 32), 64, 16, 16)
    assert "their bodies differ" in refusal(s.tensorize, "ii", isa.wgmma, accumulate=False)


def test_a_copy_that_may_be_misaligned_is_refused():
    s = start(window_sums, (3, 5), (3,), taps=1, stride=1, dilation=1).cache_read(
        "x", "shared", "h"
    )
    assert "multiple of 8 bytes" in refusal(s.tensorize, "x_shared_0", isa.cp_async)


def test_an_instruction_of_a_warp_is_not_bound_to_threads():
    a, b, d = integers(2, 16, 16), integers(16, 8), np.zeros((2, 16, 8), np.float32)

    @wl.kernel
    def batched(a, b, d):
        for n in wl.loops(n=2):
            for i, j, k in wl.loops(i=16, j=8, k=16):
                d[n, i, j] += wl.cast(a[n, i, k], wl.f32) * wl.cast(b[k, j], wl.f32)

    s = wl.Schedule(batched.trace(a, b, d)).cache_write("d", "fragment", at="n")
    s = s.cache_read("a", "fragment", at="n").cache_read("b", "fragment", at="n")
    s = s.tensorize("i", isa.mma)

    assert "32 threads issue isa.mma together" in refusal(s.bind, "n", "thread.x")
    check("simulator", s.bind("n", "warp"), a, b, d)
