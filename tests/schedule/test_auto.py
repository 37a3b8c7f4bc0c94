import re
from types import SimpleNamespace

import numpy as np
import pytest
from contractions import (
    DEVICES,
    assert_exact,
    convolution,
    convolved,
    einsum,
    instructions,
    integers,
    matmul,
    product,
    run,
    unset,
    wide,
)

import warploom as wl
from warploom import isa

on_each_device = pytest.mark.parametrize("device", DEVICES)


def auto(device, kernel, *args, target="sm_90a", **options):
    scheduled = wl.Schedule(kernel.trace(*args, **options)).auto(target)
    run(device, scheduled.proc, *args, target=target)
    return scheduled


@on_each_device
@pytest.mark.parametrize("orders", ["CCC", "CFC", "FCC", "FFF"])
def test_every_layout_of_a_product_goes_by_tma(device, orders):
    a, b = integers(136, 72, order=orders[0]), integers(72, 200, order=orders[1])
    d = unset(136, 200, order=orders[2])

    s = auto(device, matmul, a, b, d)

    assert_exact(d, wide(a) @ wide(b))
    assert {"wgmma", "tma_load", "stmatrix", "tma_store"} <= instructions(s)
    assert not s.notes


@on_each_device
@pytest.mark.parametrize("m, n, k", [(65, 33, 17), (1, 8, 8), (7, 1, 40), (64, 64, 24)])
def test_sizes_that_tma_cannot_follow_still_use_tensor_cores(device, m, n, k):
    a, b, d = integers(m, k), integers(k, n), unset(m, n, dtype=wl.f32)

    s = auto(device, matmul, a, b, d)

    assert_exact(d, wide(a) @ wide(b))
    assert "wgmma" in instructions(s)
    assert any("threads load `a_shared`" in note for note in s.notes) == (k == 17)


@on_each_device
def test_one_kernel_serves_symbolic_sizes(device):
    types = (wl.tensor(wl.f16, *sizes) for sizes in ("MK", "KN", "MN"))
    s = wl.Schedule(matmul.trace(*types)).auto()

    for m, n, k in (130, 264, 72), (1, 8, 0), (300, 8, 8):
        a, b, d = (
            integers(m, k, dtype=wl.f16),
            integers(k, n, dtype=wl.f16),
            unset(m, n, dtype=wl.f16),
        )
        run(device, s.proc, a, b, d)
        assert_exact(d, wide(a) @ wide(b))
    assert "tma_store" in instructions(s)


@pytest.mark.parametrize("m", [1, 2])
def test_a_symbolic_row_that_tma_would_overrun_is_refused(m):
    a, b = wl.tensor(wl.bf16, "M", 8), wl.tensor(wl.bf16, 8, "N", strides=(1, 8))
    s = wl.Schedule(matmul.trace(a, b, wl.tensor(wl.bf16, "M", "N"))).auto()

    with pytest.raises(wl.TargetError, match="`d`"):
        wl.simulate(s.proc, integers(m, 8), integers(8, 5, order="F"), unset(m, 5))


def test_more_pixels_than_an_index_can_count_are_refused():
    x, d = (wl.tensor(wl.bf16, "N", 64, 64, 8) for _ in "xd")
    s = wl.Schedule(convolution.trace(x, wl.tensor(wl.bf16, 8, 3, 3, 8), d, padding=1)).auto()
    image = SimpleNamespace(dtype=wl.bf16, shape=(2**19, 64, 64, 8), strides=(32768, 512, 8, 1))
    filters = SimpleNamespace(dtype=wl.bf16, shape=(8, 3, 3, 8), strides=(72, 24, 8, 1))

    with pytest.raises(wl.Error, match="32 bits"):
        wl.compile(s.proc).bind(0, [image, filters, image])


@on_each_device
@pytest.mark.parametrize(
    "spec, sizes, by_tma",
    [
        ("gik,gkj->gij", {"g": 3, "i": 70, "j": 24, "k": 40}, True),
        ("gihk,gjhk->ghij", {"g": 2, "h": 2, "i": 50, "j": 56, "k": 16}, True),
        ("gsk,jk->gsj", {"g": 2, "s": 60, "j": 16, "k": 32}, True),
        ("ilk,ljk->ji", {"i": 56, "j": 20, "k": 24, "l": 3}, True),
        ("gkh,jkl->hjgl", {"g": 5, "h": 6, "j": 3, "l": 7, "k": 9}, False),
        ("ikl,lkj->ij", {"i": 20, "j": 16, "k": 3, "l": 5}, False),
    ],
)
def test_any_order_of_batch_and_summed_axes(device, spec, sizes, by_tma):
    left, right, out = ([sizes[x] for x in part] for part in spec.replace("->", ",").split(","))
    a, b, d = integers(*left), integers(*right, seed=1), unset(*out)

    s = auto(device, einsum, a, b, d, spec=spec)

    assert_exact(d, np.einsum(spec, wide(a), wide(b)))
    assert "wgmma" in instructions(s)
    assert any("threads load" in note for note in s.notes) != by_tma


@on_each_device
@pytest.mark.parametrize(
    "image, taps, options",
    [
        ((3, 7, 7, 64), (3, 3), {"padding": 1}),
        ((1, 9, 8, 24), (3, 2), {"padding": 2, "dilation": 2}),
        ((2, 11, 9, 16), (3, 3), {"padding": 1, "stride": 2}),
        ((2, 8, 8, 32), (1, 1), {"stride": 2}),
        ((5, 3, 3, 16), (3, 3), {}),
    ],
)
def test_a_channels_last_convolution_loads_by_im2col(device, image, taps, options):
    x, w = integers(*image, dtype=wl.f16), integers(40, *taps, image[3], dtype=wl.f16)
    expected = convolved(x, w, **options)
    d = unset(*expected.shape, dtype=wl.f16)

    s = auto(device, convolution, x, w, d, **options)

    assert_exact(d, expected)
    assert "wgmma" in instructions(s)
    assert not s.notes
    assert "tma_load_im2col" in instructions(s) or expected.shape[1:3] == (1, 1)


@on_each_device
def test_a_channels_first_convolution_is_gathered(device):
    x, w = (integers(*shape).transpose(0, 2, 3, 1) for shape in ((2, 3, 6, 7), (10, 3, 3, 3)))
    d = unset(2, 10, 6, 7).transpose(0, 2, 3, 1)

    s = auto(device, convolution, x, w, d, padding=1)

    assert_exact(d, convolved(x, w, padding=1))
    assert "wgmma" in instructions(s)


@on_each_device
def test_an_image_of_symbolic_size_loads_by_tma(device):
    x, w, d = integers(2, 3, 7, 16), integers(16, 3, 3, 16), unset(2, 3, 7, 16)
    image = wl.tensor(wl.bf16, "N", "H", "W", 16)
    s = wl.Schedule(convolution.trace(image, w, image, padding=1)).auto()

    run(device, s.proc, x, w, d)

    assert_exact(d, convolved(x, w, padding=1))
    assert not s.notes


@on_each_device
def test_groups_are_found_in_a_division(device):
    @wl.kernel
    def grouped(x, w, d):
        for i, j, c in wl.loops(i=20, j=32, c=16):
            d[i, j] += product(x[i, j // 16 * 16 + c], w[j, c])

    x, w, d = integers(20, 32), integers(32, 16), np.zeros((20, 32), np.float32)

    s = auto(device, grouped, x, w, d)

    halves = [wide(x[:, at : at + 16]) @ wide(w[at : at + 16]).T for at in (0, 16)]
    assert_exact(d, np.hstack(halves))
    assert "wgmma" in instructions(s)


def test_skipped_products_stay_skipped_and_the_note_says_what_to_write():
    @wl.kernel
    def lower_triangle(a, b, d):
        for i, j, k in wl.loops(i=8, j=8, k=8):
            with wl.when(k <= i):
                d[i, j] += product(a[i, k], b[k, j])

    a, b, d = integers(8, 8), integers(8, 8), np.zeros((8, 8), np.float32)
    expected = np.tril(wide(a))[:7] @ wide(b)
    b[7] = np.inf

    s = auto("simulator", lower_triangle, a, b, d)

    assert_exact(d[:7], expected)
    assert "wl.select" in s.notes[0]


@on_each_device
def test_named_values_and_two_outputs(device):
    @wl.kernel
    def both(a, b, scale, raw, scaled):
        for i in wl.loops(i=70):
            factor = wl.let(scale[i])
            for j in wl.loops(j=24):
                acc = wl.alloc(wl.f32)
                acc[()] = 0
                for k in wl.loops(k=40):
                    left = wl.let(a[i, k])
                    acc[()] += product(left, b[k, j])
                raw[i, j] = acc[()]
                scaled[i, j] = acc[()] * factor

    a, b, scale = integers(70, 40), integers(40, 24), integers(70)
    raw, scaled = unset(70, 24), unset(70, 24)

    s = auto(device, both, a, b, scale, raw, scaled)

    assert_exact(raw, wide(a) @ wide(b))
    assert_exact(scaled, wide(a) @ wide(b) * wide(scale)[:, None])
    assert {"wgmma", "tma_store"} <= instructions(s)
    assert [note.split()[0] for note in s.notes] == ["`raw`"]


def test_a_named_value_whose_source_changes_is_not_inlined():
    @wl.kernel
    def swap(x):
        first = wl.let(x[0])
        x[0] = x[1]
        x[1] = first

    with pytest.raises(wl.ScheduleError, match="changes after it"):
        wl.Schedule(swap.trace(integers(2))).inline("first")


@wl.kernel
def in_place(a, b, bias, c):
    for i, j in wl.loops(i=a.shape[0], j=b.shape[1]):
        c[i, j] = bias[j]
        for k in wl.loops(k=a.shape[1]):
            c[i, j] += product(a[i, k], b[k, j])
        c[i, j] = wl.maximum(c[i, j], 0)


@wl.kernel
def with_tail(a, b, bias, c):
    for j, i in wl.loops(j=b.shape[1], i=a.shape[0]):
        acc = wl.alloc(wl.f32)
        acc[()] = 0
        for k in wl.loops(k=a.shape[1]):
            acc[()] += product(b[k, j], a[i, k])
        biased = wl.let(acc[()] + bias[j])
        c[i, j] = wl.select(biased > 0, biased, 0)


@wl.kernel
def in_stages(a, b, bias, c):
    (m, depth), n = a.shape, b.shape[1]
    copy, sums = wl.alloc(wl.bf16, m, depth), wl.alloc(wl.f32, m, n)
    for i, k in wl.loops(i=m, k=depth):
        copy[i, k] = a[i, k]
    for i, j in wl.loops(i=m, j=n):
        sums[i, j] = 0
    for i, k, j in wl.loops(i=m, k=depth, j=n):
        sums[i, j] += product(copy[i, k], b[k, j])
    for i, j in wl.loops(i=m, j=n):
        c[i, j] = wl.maximum(sums[i, j] + bias[j], 0)


@wl.kernel
def in_passes(a, b, bias, c):
    for i, j in wl.loops(i=a.shape[0], j=b.shape[1]):
        c[i, j] = bias[j]
    for k, i, j in wl.loops(k=a.shape[1], i=a.shape[0], j=b.shape[1]):
        c[i, j] += product(a[i, k], b[k, j])
    for i, j in wl.loops(i=a.shape[0], j=b.shape[1]):
        c[i, j] = wl.maximum(c[i, j], 0)


@on_each_device
@pytest.mark.parametrize("kernel", [in_place, with_tail, in_stages, in_passes])
def test_each_way_to_write_a_bias_and_an_activation(device, kernel):
    a, b, bias = integers(70, 40), integers(40, 24), integers(24, dtype=wl.f32)
    c = unset(70, 24, dtype=wl.f32)

    s = auto(device, kernel, a, b, bias, c)

    assert_exact(c, np.maximum(wide(a) @ wide(b) + bias, 0))
    assert {"wgmma", "tma_store"} <= instructions(s)


@on_each_device
def test_a_product_that_adds_to_its_output_and_reads_one_array_twice(device):
    @wl.kernel
    def gram(a, c):
        for i, k, j in wl.loops(i=a.shape[0], k=a.shape[1], j=a.shape[0]):
            c[i, j] += product(a[i, k], a[j, k])

    a, c = integers(72, 48), integers(72, 72, dtype=wl.f32)
    expected = c + wide(a) @ wide(a).T

    s = auto(device, gram, a, c)

    assert_exact(c, expected)
    assert "wgmma" in instructions(s)


@on_each_device
@pytest.mark.parametrize("order", "CF")
def test_fp8_sums_are_promoted_after_each_step(device, order):
    a, b = integers(70, 272, dtype=wl.e4m3), integers(272, 48, dtype=wl.e5m2, order=order)
    d = unset(70, 48, dtype=wl.f32)

    s = auto(device, matmul, a, b, d)

    assert_exact(d, wide(a) @ wide(b))
    assert "wgmma" in instructions(s)
    assert "subtotal" in [step.name for step in s.steps]


@on_each_device
@pytest.mark.parametrize("orders, k", [("CCC", 200), ("FFC", 72), ("CFF", 17)])
def test_older_chips_get_mma_and_cp_async(device, orders, k):
    a, b = integers(72, k, order=orders[0]), integers(k, 104, order=orders[1])
    d = unset(72, 104, order=orders[2])

    s = auto(device, matmul, a, b, d, target="sm_80")

    assert_exact(d, wide(a) @ wide(b))
    assert {"mma", "ldmatrix"} <= instructions(s)
    assert ("cp_async" in instructions(s)) == (k != 17)


@on_each_device
@pytest.mark.parametrize("m, n, k", [(1, 12, 20), (20, 1, 1), (12, 20, 1)])
def test_older_chips_ignore_the_stride_of_a_lone_row(device, m, n, k):
    a, b, d = integers(m, k), integers(k, n), unset(m, n)

    auto(device, matmul, a, b, d, target="sm_80")

    assert_exact(d, wide(a) @ wide(b))


@on_each_device
def test_older_chips_pad_a_convolution_with_cp_async(device):
    x, w, d = integers(2, 5, 6, 16), integers(24, 3, 3, 16), unset(2, 5, 6, 24)

    s = auto(device, convolution, x, w, d, padding=1, target="sm_80")

    assert_exact(d, convolved(x, w, padding=1))
    assert "cp_async" in instructions(s)
    assert not s.notes


def test_its_printed_steps_make_the_same_program():
    proc = convolution.trace(integers(2, 6, 6, 32), integers(16, 3, 3, 32), unset(2, 4, 4, 16))
    automatic = wl.Schedule(proc).auto()
    lines = [line[2:] for line in str(automatic).splitlines() if line.startswith("# s = ")]

    scope = {"s": wl.Schedule(proc), "isa": isa}
    exec("\n".join(lines), scope)

    assert str(scope["s"].proc) == str(automatic.proc)


@on_each_device
def test_float32_keeps_its_accuracy_on_plain_threads(device):
    a, b = integers(9, 12, dtype=wl.f32), integers(12, 40, dtype=wl.f32)
    d = unset(9, 40, dtype=wl.f32)

    s = auto(device, matmul, a, b, d)

    assert_exact(d, wide(a) @ wide(b))
    assert "f32 by f32" in s.notes[0]
    assert [step.name for step in s.steps] == ["fuse", "split", "bind", "bind"]


@on_each_device
def test_threads_run_along_the_contiguous_axis(device):
    @wl.kernel
    def scale(x, y):
        for j, i in wl.loops(j=x.shape[1], i=x.shape[0]):
            y[i, j] = x[i, j] * 2

    x, y = integers(3, 300), unset(3, 300)
    s = wl.Schedule(scale.trace(wl.tensor(wl.bf16, "M", "N"), wl.tensor(wl.bf16, "M", "N"))).auto()

    run(device, s.proc, x, y)

    assert_exact(y, wide(x) * 2)
    assert "y[i, block * 256 + thread]" in str(s)


@on_each_device
def test_a_block_shares_each_row_of_a_reduction(device):
    @wl.kernel
    def centre(x, y):
        for i in wl.loops(i=x.shape[0]):
            most = wl.alloc(wl.f32)
            most[()] = -np.inf
            for j in wl.loops(j=x.shape[1]):
                most[()] = wl.maximum(most[()], x[i, j])
            for j in wl.loops(j=x.shape[1]):
                y[i, j] = x[i, j] - most[()]

    x, y = integers(3, 150, dtype=wl.f32) * np.float32([[1], [2], [3]]), unset(3, 150, dtype=wl.f32)

    s = auto(device, centre, x, y)

    assert_exact(y, x - x.max(axis=1, keepdims=True))
    assert "rfactor" in [step.name for step in s.steps]


@wl.kernel
def row_statistics(x, y, sums):
    for i in wl.loops(i=x.shape[0]):
        most, squares = wl.alloc(wl.f32), wl.alloc(wl.f32)
        most[()], squares[()], sums[i] = -np.inf, 0, 0
        for j in wl.loops(j=x.shape[1]):
            value = wl.let(wl.cast(x[i, j], wl.f32))
            most[()] = wl.maximum(most[()], value)
            squares[()] += value * value
        for j in wl.loops(j=x.shape[1]):
            sums[i] += x[i, j]
        for j in wl.loops(j=x.shape[1]):
            y[i, j] = x[i, j] * most[()] + squares[()]


@on_each_device
@pytest.mark.parametrize("width, traced", [(512, 512), (2304, 2304), (1001, 1001), (333, "N")])
def test_rows_are_read_in_vectors_and_combined_by_shuffles(device, width, traced):
    x = integers(11, width) * np.arange(11).astype(wl.bf16.numpy)[:, None]
    y, sums = unset(11, width, dtype=wl.f32), unset(11, dtype=wl.f32)
    types = wl.tensor(wl.bf16, "M", traced), wl.tensor(wl.f32, "M", traced), wl.tensor(wl.f32, "M")
    s = wl.Schedule(row_statistics.trace(*types)).auto()

    run(device, s.proc, x, y, sums)

    x = wide(x)
    assert_exact(y, x * x.max(1, keepdims=True) + (x * x).sum(1, keepdims=True))
    assert_exact(sums, x.sum(1))
    sass = wl.compile(s.proc).sass
    assert sass.count("LDG.E.128") >= 3 and sass.count("SHFL.BFLY") == 15


def test_rows_may_start_anywhere():
    x, y, sums = integers(1 + 3 * 256)[1:].reshape(3, 256), *np.zeros((2, 3, 256), np.float32)
    sums = sums[:, 0].copy()

    auto("simulator", row_statistics, x, y, sums)

    assert_exact(sums, wide(x).sum(1))


@wl.kernel
def picked(a, b, index, d, *, row=lambda index, i: i, expert=lambda index, i: 0):
    for i, j in wl.loops(i=d.shape[0], j=d.shape[1]):
        acc = wl.alloc(wl.f32)
        acc[()] = 0
        for k in wl.loops(k=a.shape[1]):
            acc[()] += product(a[row(index, i), k], b[expert(index, i), j, k])
        d[i, j] = acc[()]


@on_each_device
@pytest.mark.parametrize("target, loads", [("sm_90a", "tma_load"), ("sm_80", "cp_async")])
@pytest.mark.parametrize("group", [128, 80])
def test_an_index_that_is_constant_over_a_tile_picks_an_operand(device, target, loads, group):
    a, b, d = integers(3 * group - 9, 72), integers(4, 40, 72), unset(3 * group - 9, 40)
    experts = np.int32([2, 0, 3])

    s = auto(device, picked, a, b, experts, d, expert=lambda e, i: e[i // group], target=target)

    assert_exact(d, np.einsum("ik,ijk->ij", wide(a), wide(b)[experts.repeat(group)[:-9]]))
    assert loads in instructions(s)
    assert not any("tensor cores" in note or "threads load" in note for note in s.notes)


@on_each_device
def test_each_batch_has_its_expert(device):
    @wl.kernel
    def experts(a, b, expert, d):
        for t in wl.loops(t=a.shape[0]):
            chosen = wl.let(expert[t])
            for i, j, k in wl.loops(i=a.shape[1], j=b.shape[1], k=a.shape[2]):
                d[t, i, j] += product(a[t, i, k], b[chosen, j, k])

    a, b, expert = integers(3, 70, 40), integers(4, 24, 40), np.int64([3, 3, 1])
    d = np.zeros((3, 70, 24), np.float32)

    s = auto(device, experts, a, b, expert, d)

    assert_exact(d, wide(a) @ wide(b)[expert].swapaxes(1, 2))
    assert {"wgmma", "tma_load"} <= instructions(s) and not s.notes


@on_each_device
@pytest.mark.parametrize("target, multiply", [("sm_90a", "wgmma"), ("sm_80", "mma")])
def test_rows_are_gathered_through_an_array_of_indices(device, target, multiply):
    a, b, d = integers(30, 40), integers(1, 24, 40), unset(70, 24)
    rows = np.random.default_rng(0).integers(0, 30, 70, np.int32)

    s = auto(device, picked, a, b, rows, d, row=lambda rows, i: rows[i], target=target)

    assert_exact(d, wide(a)[rows] @ wide(b)[0].T)
    assert multiply in instructions(s)


def with_a_side_effect(a, b, index, d):
    for i, j in wl.loops(i=64, j=64):
        for k in wl.loops(k=64):
            d[i, j] += product(a[i, k], b[0, j, k])
            a[i, k] = 0


def triangular(a, b, index, d):
    for i, j in wl.loops(i=64, j=64):
        for k in wl.loops(k=i + 1):
            d[i, j] += product(a[i, k], b[0, j, k])


def scattered(a, b, index, d):
    for i, j, k in wl.loops(i=64, j=64, k=64):
        d[index[i], j] += product(a[i, k], b[0, j, k])


def with_changing_indices(a, b, index, d):
    for t in wl.loops(t=1):
        index[t] = 0
        for i, j, k in wl.loops(i=64, j=64, k=64):
            d[i, j] += product(a[i, k], b[index[t], j, k])


def with_an_expert_a_row(a, b, index, d):
    picked.function(a, b, index, d, expert=lambda experts, i: experts[i])


@pytest.mark.parametrize(
    "function, says",
    [
        (with_a_side_effect, "`a` cannot be loaded a tile at a time: the copy would be stale"),
        (triangular, "the extent of `k` depends on `i`"),
        (scattered, "`d`"),
        (with_changing_indices, "`index`"),
        (with_an_expert_a_row, "index[i] picks another for each `i`"),
    ],
)
def test_it_gives_up_in_the_authors_own_words(function, says):
    arrays = integers(64, 64), integers(2, 64, 64), np.zeros(64, np.int32)
    note = (
        wl.Schedule(wl.kernel(function).trace(*arrays, unset(64, 64, dtype=wl.f32))).auto().notes[0]
    )
    assert says in note
    assert set(re.findall(r"`(\w+)`", note)) <= {"a", "b", "d", "index", "i", "j", "k", "t"}


def test_a_recurrence_stays_serial_and_says_so():
    @wl.kernel
    def running_sum(x):
        for i in wl.loops(i=x.shape[0] - 1):
            x[i + 1] += x[i]

    x = integers(40, dtype=wl.f32)
    expected = np.cumsum(x)

    s = auto("simulator", running_sum, x)

    assert_exact(x, expected)
    assert "one thread" in s.notes[-1]
    assert "# Note: this does not run on tensor cores" in str(s)


def test_sums_that_round_at_each_term_stay_off_tensor_cores():
    @wl.kernel
    def narrow(a, b, c):
        for i, j, k in wl.loops(i=8, j=8, k=300):
            c[i, j] += a[i, k] * b[k, j]

    a, b, c = (np.ones(shape, wl.bf16.numpy) for shape in ((8, 300), (300, 8), (8, 8)))

    s = auto("simulator", narrow, a, b, c)

    assert_exact(c, np.full((8, 8), 256))  # bf16 cannot count past 256
    assert "rounds to bf16" in s.notes[0]


def test_it_refuses_a_program_that_is_bound_already():
    s = wl.Schedule(matmul.trace(integers(8, 8), integers(8, 8), unset(8, 8))).bind("i", "block.x")

    with pytest.raises(wl.ScheduleError, match="plain loops"):
        s.auto()
