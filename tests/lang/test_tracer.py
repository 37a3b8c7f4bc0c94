"""Tracing keeps Python's meaning, or refuses with the line and what to write."""

import math
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import warploom as wl
from warploom import isa

X = wl.tensor(wl.f32, 8, 8)


def run(function, *values):
    x = np.array(values, np.float32)
    wl.simulate(wl.kernel(function).trace(x), x)
    return x.tolist()


def test_a_swap_reads_both_elements_first():
    def swap(x):
        x[0], x[1] = x[1], x[0]

    assert run(swap, 1, 2) == [2, 1]


def test_a_value_read_before_a_loop_does_not_follow_its_stores():
    def subtract_first(x):
        first = x[0]
        for i in wl.loops(i=3):
            x[i] -= first

    assert run(subtract_first, 5, 7, 9) == [0, 2, 4]


def test_an_index_read_from_memory_keeps_its_old_value():
    def chase(x):
        picked = x[wl.cast(x[0], wl.i32)]
        x[0] = 2
        x[3] = picked

    assert run(chase, 1, 10, 20, 0) == [2, 10, 20, 10]


def test_a_store_through_an_overlay_is_seen():
    def overlay(x):
        held = wl.alloc(wl.f32, 1)
        bits = wl.alloc(wl.u32, 1, over=held)
        held[0] = x[0]
        before = held[0]
        bits[0] ^= 2**31
        x[0], x[1] = before, held[0]

    assert run(overlay, 3, 0) == [3, -3]


def test_select_guards_a_load_even_when_a_store_comes_between():
    def shift(x):
        for i in wl.loops(i=3):
            following = wl.select(i < 2, x[i + 1], -1)
            x[i] = 0
            x[i] += following

    assert run(shift, 1, 2, 3) == [2, 3, -1]


def test_a_read_is_not_moved_past_a_barrier():
    @wl.kernel
    def early(x: X):
        isa.launch(1, threads=32)
        value = x[0, 0]
        isa.sync_threads()
        x[1, 0] = value

    text = str(early.trace())
    assert text.index("x[0, 0]") < text.index("sync_threads")


def test_a_called_kernel_may_be_given_one_array_twice():
    @wl.kernel
    def exchange(a, b):
        first = a[0]
        b[0] = 7
        b[1] = first

    assert run(lambda x: exchange(x, x), 1, 2) == [7, 1]


def test_names_may_be_reused_and_python_loops_may_jump():
    def reuse(x):
        value = 1
        x[0] *= value
        for i in wl.loops(i=2):
            value = np.float32(2) * x[i]
            for n in range(5):
                value += n
            with wl.when(np.int64(0) < i):
                for n in range(5):
                    if n == 2:
                        break
                    x[i] += value

    assert run(reuse, 1, 2) == [1, 30]


def test_views_compose():
    def corner(x):
        x[2:][1:3][1] = x[::][0]

    assert run(corner, 9, 0, 0, 0, 0, 0) == [9, 0, 0, 0, 9, 0]


def test_arguments_become_parameters_or_are_compiled_in():
    @wl.kernel
    def fill(x, value, count, *, dtype, repeats=1):
        for _ in range(repeats):
            x[0, count] = wl.cast(value, dtype)

    proc = fill.trace(np.zeros((4, 6), np.float16).T, 1.5, 2, dtype=wl.bf16, repeats=3)
    assert [(p.name, p.dtype) for p in proc.params] == [
        ("x", wl.f16), ("value", wl.f32), ("count", wl.i32),
    ]  # fmt: skip
    assert "strides=[1, 6]" in str(proc)
    assert len(proc.body) == 3


def test_threads_trace_independently():
    @wl.kernel
    def many(x: X, *, value):
        for n in range(200):
            x[n % 8, 0] = value

    with ThreadPoolExecutor(4) as pool:
        procs = list(pool.map(lambda value: many.trace(value=value), range(4)))
    assert [{s.value.value for s in proc.body} for proc in procs] == [{0}, {1}, {2}, {3}]


def breaks(x):
    for i in wl.loops(i=8):
        x[i, 0] = 1
        break


def returns_early(x):
    with wl.when(x[0, 0] > 0):
        for _ in wl.loops(i=8):
            return


def returns_from_a_branch(x):
    with wl.when(x[0, 0] > 0):
        return
    x[0, 0] = 1


def carries_a_sum(x):
    total = 0
    for i in wl.loops(i=8):
        total += x[i, 0]
    x[0, 0] = total


def carries_a_running_sum(x):
    total = 0
    for i in wl.loops(i=8):
        total += x[i, 0]
        x[i, 1] = total


def carries_through_a_generator(x):
    def rows():
        yield from wl.loops(i=8)

    count = 0
    for i in rows():
        x[i, 0] = count
        count = count + 2


def assigns_in_a_branch(x):
    sign = 1
    with wl.when(x[0, 0] < 0):
        sign = -1
    x[0, 1] = sign


def continues(x):
    for i in wl.loops(i=8):
        with wl.when(i == 3):
            continue
        x[i, 0] = 1


def uses_a_dead_index(x):
    for i in wl.loops(i=8):
        x[i, 0] = 0
    x[i, 1] = 0


def uses_a_dead_buffer(x):
    with wl.when(x[0, 0] > 0):
        held = wl.alloc(wl.f32)
    held[()] = 1


def zips_loops(x):
    for i, j in zip(wl.loops(i=8), wl.loops(j=8), strict=True):
        x[i, j] = 0


def lone_otherwise(x):
    with wl.otherwise():
        x[0, 0] = 0


def nested_role(x):
    isa.launch(1, threads=64)
    with wl.when(isa.warp_index() == 0), isa.role("inner", range(1)):
        pass


def forgets_with(x):
    wl.when(x[0, 0] > 0)
    x[0, 0] = 0


def branches_on_when(x):
    if wl.when(x[0, 0] > 0):
        x[0, 0] = 0


def squares(x, count=20, step=lambda value: value):
    value = x[0, 0]
    for _ in range(count):
        value = step(value * value + 1)
    x[0, 1] = value


def test_long_computations_compile_up_to_the_limits_and_past_them_with_let():
    def deepest(x):
        x[0, 0] = sum(x[n % 8, 1] for n in range(149))

    for body in deepest, lambda x: squares(x, 500, wl.let):
        proc = wl.kernel(body).trace(X)
        assert str(proc).count("+") in (148, 149, 500)
        assert wl.compile(proc).cubin


def put(x, index, value=0):
    x[index] = value


def within(scope):
    with scope:
        pass


FAULTS = [
    (lambda x: 1 if x[0, 0] > 0 else 2, "with wl.when"),
    (lambda x: max(x[0, 0], 0), "wl.maximum"),
    (lambda x: range(wl.cast(x[0, 0], wl.i32)), "wl.loops"),
    (lambda x: math.exp(x[0, 0]), "wl.exp"),
    (lambda x: np.exp(x[0, 0]), "wl.exp"),
    (lambda x: x[0, 0] ** 0.5, "wl.sqrt"),
    (lambda x: x[0, 0] + x, "is an array, where a number is needed"),
    (lambda x: x * 2, "is an array, where a number is needed"),
    (lambda x: within(wl.when(x == 0)), "is an array, where a number is needed"),
    (lambda x: 1 if wl.alloc(wl.i32) else 2, "is an array, where a number is needed"),
    (lambda x: list(x), "cannot be iterated"),
    (lambda x: x[0, 0, 0], "2 dimensions here, and 3 indices"),
    (lambda x: x[-1, 0], "negative indices"),
    (lambda x: x[np.int64(-1), 0], "negative indices"),
    (lambda x: x[8, 0], "past the end"),
    (lambda x: x[0.5, 0], "must be an integer"),
    (lambda x: x[::2], "cannot have a step"),
    (lambda x: x[3:3], "is empty"),
    (lambda x: x.permute(0, 0), "no order"),
    (lambda x: x.at(1), "not shared"),
    (lambda x: put(x, 0), "one element at a time"),
    (lambda x: wl.cast(math.nan, wl.i32) + "1", "this is a str"),
    (lambda x: wl.cast(1, np.float64), "float64 is not supported"),
    (lambda x: wl.bitcast(x[0, 0], wl.f16), "widths differ"),
    (lambda x: list(wl.loops(8)), "name each loop"),
    (lambda x: list(wl.loops("unroll", i=wl.cast(x[0, 0], wl.i32))), "fixed extent"),
    (lambda x: wl.alloc(wl.f32, 0), "positive sizes"),
    (lambda x: wl.alloc(wl.f32, 4, space="global"), "not 'global'"),
    (lambda x: wl.alloc(wl.f32, 4, name="a;b"), "cannot be a name"),
    (lambda x: wl.alloc(isa.mbarrier), "lives in shared memory"),
    (lambda x: wl.alloc(wl.f32, 4, over=x), "cannot lie over a global"),
    (lambda x: wl.alloc(wl.f32, 4, over=wl.alloc(wl.f32, 8)[4:]), "a whole buffer"),
    (lambda x: wl.alloc(wl.f32, 4, layout="row"), "isa.Layout"),
    (lambda x: wl.alloc(wl.f32, 4, layout=isa.Layout.row_major([8])), "has a layout of"),
    (lambda x: wl.alloc(wl.f32, 4, layout=isa.Layout([[(4, 0)]])), "two elements in one place"),
    (lambda x: within(wl.when(x[0, 0])), "takes a comparison"),
    (lambda x: within(isa.role("r", range(1))), "call isa.launch first"),
    (lambda x: within(isa.role("r", [0])), "are a range"),
    (lambda x: put(x, (0, isa.lane_index())), "call isa.launch first"),
    (lambda x: [isa.launch(1, threads=32) for _ in range(2)], "called once"),
    (lambda x: list(isa.elements(x)), "takes a fragment"),
    (lambda x: wl.printf("%s", 1), "has another"),
    (lambda x: wl.printf("%d %d", 1), "2 conversions for 1 values"),
    (lambda x: wl.printf("%d", x[0, 0]), "cannot print a f32"),
    (lambda x: wl.printf(f"{x[0, 0]}"), "f-string"),
    (lambda x: 2 ** x[0, 0], "fixed power"),
    (lambda x: list(wl.loops(i=2**31)), "fewer than"),
    (lambda x: wl.alloc(wl.f32, (4, 8)), "one by one"),
    (lambda x: sum(x[0, 0] for _ in range(150)), "150 deep"),
    (squares, "wl.let"),
    (breaks, "left by `break`"),
    (returns_early, "left by `break`"),
    (returns_from_a_branch, "left by `break`, `continue` or `return`"),
    (carries_a_sum, "keep the value in a buffer"),
    (carries_a_running_sum, "`total` is carried"),
    (carries_through_a_generator, "`count` is carried"),
    (assigns_in_a_branch, "`sign` is changed in a traced branch"),
    (continues, "left by `break`, `continue`"),
    (uses_a_dead_index, "`i` is used outside"),
    (uses_a_dead_buffer, "outside the block that allocated it"),
    (zips_loops, "traced loop"),
    (lone_otherwise, "straight after"),
    (nested_role, "top level"),
    (forgets_with, "with wl.when"),
    (branches_on_when, "with wl.when"),
]


@pytest.mark.parametrize(("body", "cause"), FAULTS, ids=[cause for _, cause in FAULTS])
def test_a_fault_is_refused_with_its_line_and_advice(body, cause):
    @wl.kernel
    def faulty(x: X):
        body(x)

    with pytest.raises(wl.Error, match=cause) as raised:
        faulty.trace()
    assert "test_tracer.py:" in str(raised.value)


@wl.kernel
def two(x, y):
    x[0] = y[0]


@pytest.mark.parametrize(
    ("use", "cause"),
    [
        (lambda: two.trace(X), "cannot be traced without `y`"),
        (lambda: two.trace(X, X, X), "too many"),
        (lambda: two(np.zeros(1), np.zeros(1)), "wl.simulate"),
        (lambda: two.trace(np.zeros(1), np.zeros(1)), "float64 is not supported"),
        (lambda: two.trace(*[wl.tensor(wl.f32, 1, constant=True)] * 2), "declared constant"),
        (lambda: two.trace(*[wl.tensor(wl.f32, "M", strides=["M"])] * 2), "`M` names two"),
        (lambda: wl.kernel(lambda x: x[0, 0]).trace(X), "returns a value"),
        (lambda: wl.kernel(lambda x: isa.launch(threads=32)).trace(X), "three dimensions"),
        (lambda: wl.alloc(wl.f32), "while a function marked @wl.kernel"),
        (lambda: wl.tensor(wl.f32, -1), "not -1"),
        (lambda: wl.tensor(wl.f32, 2**31), "not 2147483648"),
        (lambda: wl.tensor(wl.f32, "M + 1"), "cannot be a name"),
        (lambda: wl.tensor(wl.f32, "lambda"), "cannot be a name"),
        (lambda: wl.tensor(wl.f32, 4, 4, strides=[1]), "as many strides"),
    ],
)
def test_misuse_outside_a_kernel_is_refused(use, cause):
    with pytest.raises(wl.Error, match=cause):
        use()


def test_buffers_assigned_together_keep_their_names():
    class Holder:
        def __init__(self):
            self.left, self.right = wl.alloc(wl.i32), wl.alloc(wl.i32)

    @wl.kernel
    def several(out):
        one, two, n = wl.alloc(wl.i32, 1), wl.alloc(wl.i32, 2), len(out.shape) + 1
        a, b, c, d = wl.alloc(wl.i32), wl.alloc(wl.i32), n, wl.alloc(wl.i32)
        element, holder = wl.alloc(wl.i32, 1)[0, ...], Holder()
        for cell in (one[0, ...], two[0, ...], a, b, d, element, holder.left, holder.right):
            cell[()] = c

    allocated = re.findall(r"(\w+) = wl.alloc", str(several.trace(wl.tensor(wl.i32, 1))))

    assert allocated == ["one", "two", "a", "b", "d", "buffer", "left", "right"]
