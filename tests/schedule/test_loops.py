from types import SimpleNamespace

import pytest
from steps import (
    assert_same,
    doubled,
    guards,
    loops,
    recurrence,
    refusal,
    row_sums,
    small_matmul,
    start,
    temporaries,
)

import warploom as wl
from warploom.isa.targets import parse_target
from warploom.lower import launch, lower


@pytest.mark.parametrize(("factor", "ragged"), [(1, False), (3, False), (4, True), (9, True)])
def test_split_guards_only_a_ragged_end(factor, ragged):
    s = small_matmul(m=6)

    split = s.split("i", factor)

    assert_same(s, split)
    assert loops(split) == ["io", "ii", "j", "k"]
    assert bool(guards(split)) == ragged


@pytest.mark.parametrize("rows", [0, 1, 4, 5])
def test_split_of_a_symbolic_extent_serves_every_size(rows):
    s = small_matmul(m="M")
    assert_same(s, s.split("i", 4).split("ii", 3).bind("io", "block.x"), size=rows)


@pytest.mark.parametrize("factor", [0, -4, 2.5, True, "4", None, 2**30])
def test_split_by_what_is_no_factor_is_one_clear_error(factor):
    assert "the factor that splits `i` must be" in refusal(small_matmul().split, "i", factor)


@pytest.mark.parametrize("rows", [1, 6, "M"])
def test_fuse_counts_through_all_the_loops(rows):
    s = small_matmul(m=rows)

    fused = s.split("j", 3).fuse("i", "jo", "ji", into="t")

    assert_same(s, fused)
    assert loops(fused) == ["t", "k"]


def test_fuse_keeps_the_order_of_dependent_iterations():
    s = start(recurrence, (5, 6), down=-1, across=1)

    assert_same(s, s.fuse("i", "j"))
    assert "(i_j=1) writes" not in refusal(s.fuse, "j", "i")
    message = refusal(s.fuse("i", "j", into="t").bind, "t", "thread.x")
    assert "t=1 writes x[1, 2], and t=4 reads it" in message


def test_fuse_wants_direct_neighbours_and_fixed_inner_extents():
    assert "not the whole body" in refusal(small_matmul().fuse, "j", "k")
    assert "its extent, N, is not fixed" in refusal(small_matmul(n="N").fuse, "i", "j")
    assert "2**31" in refusal(start(doubled, (2**16, 2**15), (2**16, 2**15)).fuse, "i", "j")


def bind_shape(schedule, rows, columns):
    array = SimpleNamespace(dtype=wl.f32, shape=(rows, columns), strides=(columns, 1))
    return launch.bind(lower(schedule.proc, parse_target("sm_90a")).launch, [array, array])


@pytest.mark.parametrize(("columns", "factor"), [(1000, 256), (1000, 40), (3, 1)])
def test_a_launch_refuses_sizes_at_which_a_fused_index_would_overflow(columns, factor):
    s = start(doubled, ("M", columns), ("M", columns))
    fused = s.split("j", 3).fuse("i", "jo", "ji", into="t").split("t", factor).bind("to", "block.x")
    fits, too_many = 2**30 // columns, 2**31 // columns + 1

    assert bind_shape(fused, fits, columns).values["M"] == fits
    assert bind_shape(s.bind("i", "block.x"), too_many, columns).blocks[0] == too_many
    with pytest.raises(wl.Error, match="indices have 32 bits"):
        bind_shape(fused, too_many, columns)


def test_a_launch_refuses_a_ragged_end_past_32_bits():
    s = start(doubled, ("M", 1), ("M", 1)).split("i", 1000).bind("io", "block.x")
    with pytest.raises(wl.Error, match="indices have 32 bits"):
        bind_shape(s, 2**31 - 1, 1)


@pytest.mark.parametrize("down", [-1, 0, 1])
@pytest.mark.parametrize("across", [-1, 0, 1])
def test_reorder_is_refused_exactly_where_it_reverses_a_dependence(down, across):
    s = start(recurrence, (5, 6), down=down, across=across)
    if down * across < 0:
        assert "reverses two iterations" in refusal(s.reorder, "j", "i")
    else:
        assert_same(s, s.reorder("j", "i"))


def test_a_refusal_shows_the_line_two_iterations_and_what_to_try():
    message = refusal(start(recurrence, (5, 6), down=-1, across=1).reorder, "j", "i")

    what, line, collision = message.split("\n\n")
    assert what.startswith("cannot move loop `j` outside `i`")
    assert line.split(":")[0].strip() == "steps.py"
    assert line.endswith("x[i + 1, j + 1] = x[i + 1 + down, j + 1 + across] + 1")
    assert collision.splitlines() == [
        "  (i=0, j=1) writes x[1, 2], and (i=1, j=0) reads it.",
        "  Keep `i` outside `j`, or write the results to another buffer.",
    ]


def test_a_refusal_names_the_sizes_at_which_iterations_collide():
    assert "when M=4." in refusal(start(recurrence, ("M", 6), down=-1, across=1).reorder, "j", "i")


def test_reorder_moves_what_stands_between_and_widens_its_buffers():
    @wl.kernel
    def scaled_sums(x, y):
        for i in wl.loops(i=4):
            first, total = wl.let(x[i, 0], "first"), wl.alloc(wl.f32, name="total")
            total[()] = 0
            for k in wl.loops(k=3):
                total[()] += x[i, k] * first
            y[i] = total[()]

    s = start(scaled_sums, (4, 3), (4,))

    turned = s.reorder("k", "i")

    assert_same(s, turned)
    assert loops(turned) == ["i_init", "k", "i", "i_tail"]
    assert temporaries(turned) == {"first": (4,), "total": (4,)}


def test_reorder_does_not_part_statements_that_share_a_buffer_across_iterations():
    @wl.kernel
    def one_total(x, y):
        total = wl.alloc(wl.f32)
        for i in wl.loops(i=4):
            total[()] = 0
            for k in wl.loops(k=3):
                total[()] += x[i, k]
            y[i] = total[()]

    message = refusal(start(one_total, (4, 3), (4,)).reorder, "k", "i")

    assert "both write total[()]" in message
    assert "Allocate `total` inside `i`" in message


def test_a_sum_may_be_reordered_in_float32_and_not_in_a_narrower_type():
    def sums(dtype):
        proc = row_sums.trace(wl.tensor(dtype, 2, 6), wl.tensor(dtype, 2))
        return wl.Schedule(proc).split("k", 3)

    assert_same(sums(wl.f32), sums(wl.f32).reorder("ki", "ko"))
    assert "both write y[0]" in refusal(sums(wl.f16).reorder, "ki", "ko")


def test_reorder_does_not_cross_a_condition_or_an_extent_that_the_nest_changes():
    @wl.kernel
    def cleared(x):
        for i in wl.loops(i=3):
            with wl.when(x[i, 0] > 0):
                for j in wl.loops(j=3):
                    x[i, j] = 0

    @wl.kernel
    def triangle(x):
        for i in wl.loops(i=3):
            for j in wl.loops(j=i + 1):
                x[i, j] = 0

    @wl.kernel
    def counted(n):
        for i in wl.loops(i=n[0]):
            n[i] = 0

    assert "cannot move inside" in refusal(start(cleared, (3, 3)).reorder, "j", "i")
    assert "its extent depends on `i`" in refusal(start(triangle, (3, 3)).reorder, "j", "i")
    s = wl.Schedule(counted.trace(wl.tensor(wl.i32, 8)))
    assert "read from a buffer that changes" in refusal(s.split, "i", 2)


def test_unroll_takes_a_fixed_extent():
    s = small_matmul(m="M")

    assert_same(s, s.unroll("k"))
    assert "must be fixed" in refusal(s.unroll, "i")
    assert "at most 4096" in refusal(small_matmul(k=4097).unroll, "k")
    assert "already" in refusal(s.unroll("k").split, "k", 2)


def test_squeeze_removes_only_loops_that_run_once():
    s = small_matmul(m=1)

    assert_same(s, s.squeeze("i"))
    assert loops(s.squeeze("i")) == ["j", "k"]
    assert "runs once" in refusal(s.squeeze, "j")
