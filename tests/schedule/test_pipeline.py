import inspect
import runpy
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from contractions import (
    DEVICES,
    assert_exact,
    check,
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
from warploom.schedule.pipelining import specialised

ROOT = Path(__file__).parents[2]
EXAMPLE = runpy.run_path(str(ROOT / "examples" / "scheduled_gemm.py"))
CACHES, ROLES = ("a_shared", "b_shared"), ("producer", "consumer")
on_each_device = pytest.mark.parametrize("device", DEVICES)


def operands(m, n, k, orders="CFC", out=wl.bf16):
    a, b = integers(m, k, order=orders[0]), integers(k, n, order=orders[1])
    return a, b, unset(m, n, dtype=out, order=orders[2])


def cached(*args, kernel=matmul, rows=128, columns=64):
    s = wl.Schedule(kernel.trace(*args)).split("i", rows).split("j", columns).split("k", 64)
    s = s.reorder("io", "jo", "ko", "ii", "ji", "ki").bind("io", "block.y").bind("jo", "block.x")
    s = s.cache_read("a", "shared", at="ko").cache_read("b", "shared", at="ko")
    return s.pad("jo").set_space("acc", "fragment")


def tensorized(*args, groups=2, rows=128, **options):
    s = cached(*args, rows=rows, **options).split("ii", rows // groups, into=("group", "row"))
    return s.tensorize("row", isa.wgmma).bind("group", "warpgroup")


@on_each_device
@pytest.mark.parametrize("orders", ["CFC", "CCC", "FCF"])
def test_the_example_serves_every_layout(device, orders):
    arrays = operands(264, 264, 136, orders)

    s = EXAMPLE["schedule"](wl.Schedule(matmul.trace(*arrays)))

    check(device, s, *arrays)
    assert not s.notes


def test_the_example_is_short_and_compiles_as_hopper_likes_it():
    types = [wl.tensor(wl.bf16, *shape) for shape in (("M", 4096), (4096, 4096), ("M", 4096))]
    s = EXAMPLE["schedule"](wl.Schedule(matmul.trace(*types)))

    kernel = wl.compile(s.proc, target="sm_90a")

    assert len(inspect.getsourcelines(EXAMPLE["schedule"])[0]) <= 40
    assert (kernel.resources.spill_bytes, kernel.resources.warnings) == (0, ())
    assert kernel.sass.count("HGMMA.64x256x16") == 4
    assert "wgmma_wait(pending=1)" in str(s) and "accumulate=0 < ko" in str(s)


@pytest.mark.parametrize("out", [wl.bf16, wl.e4m3])
def test_sums_that_are_only_rounded_and_stored_leave_wgmma_asynchronous(out):
    s = tensorized(*operands(128, 64, 1024, out=out)).persistent("io", "jo")

    kernel = wl.compile(s.pipeline("ko", CACHES, 4, ROLES).proc, target="sm_90a")

    assert kernel.resources.warnings == ()


def test_a_bias_at_a_ragged_edge_is_read_once_a_column():
    @wl.kernel
    def leaky(a, b, bias, d):
        for i, j in wl.loops(i=a.shape[0], j=b.shape[1]):
            acc = wl.alloc(wl.f32)
            acc[()] = 0
            for k in wl.loops(k=64):
                acc[()] += product(a[i, k], b[k, j])
            biased = acc[()] + bias[j]
            d[i, j] = wl.select(biased > 0, biased, biased * 0.5)

    a, b, d = operands(70, 72, 64)
    s = piped(tensorized(a, b, bias := integers(72), d, kernel=leaky), stores=["d"])

    wl.simulate(s.proc, a, b, bias, d)

    biased = wide(a) @ wide(b) + wide(bias)
    assert_exact(d, np.where(biased > 0, biased, biased / 2))
    assert wl.compile(s.proc).sass.count(" LDG.") == 64 // 4  # the columns that a thread holds


def test_the_printed_program_traces_back(tmp_path):
    s = EXAMPLE["schedule"](wl.Schedule(matmul.trace(*operands(300, 264, 128))))
    (tmp_path / "printed.py").write_text(f"import warploom as wl\nfrom warploom import isa\n{s}")

    traced = runpy.run_path(str(tmp_path / "printed.py"))["matmul"].trace()

    assert str(traced) == str(s.proc)


@on_each_device
@pytest.mark.parametrize("roles", [ROLES, None])
@pytest.mark.parametrize("depth", [1, 2, 4])
def test_a_loop_shorter_than_the_ring_ends(device, depth, roles):
    types = [wl.tensor(wl.bf16, *shape) for shape in ((520, "K"), ("K", 16), (520, 16))]
    s = tensorized(*types, columns=16, rows=64, groups=1).persistent("io", "jo")
    s = s.pipeline("ko", CACHES, depth, roles, stores=["d"])

    for tiles in 0, 1, 2, 3, 5, 9:
        check(device, s, *operands(520, 16, 64 * tiles, "CCC"))


@on_each_device
@pytest.mark.parametrize("down, across, group", [(2, 1, 8), (1, 2, None), (2, 2, 2), (4, 1, 1)])
def test_clusters_that_overhang_the_matrix_write_each_tile_once(device, down, across, group):
    @wl.kernel
    def adding(a, b, d):
        for i, j in wl.loops(i=a.shape[0], j=b.shape[1]):
            acc = wl.alloc(wl.f32)
            acc[()] = d[i, j]
            for k in wl.loops(k=a.shape[1]):
                acc[()] += product(a[i, k], b[k, j])
            d[i, j] = acc[()]

    a, b, d = integers(320, 64), integers(64, 160, order="F"), integers(320, 160, dtype=wl.f32)
    expected = d + wide(a) @ wide(b)
    s = tensorized(a, b, d, kernel=adding, rows=64, groups=1, columns=32)
    s = s.multicast("b_shared", "io", down) if down > 1 else s
    s = s.multicast("a_shared", "jo", across) if across > 1 else s
    s = s.persistent("io", "jo", group=group) if group else s

    run(device, s.pipeline("ko", CACHES, 2, ROLES, stores=["d"]).proc, a, b, d)

    assert_exact(d, expected)


@on_each_device
@pytest.mark.parametrize("rows, groups, columns", [(256, 2, 64), (192, 3, 24), (64, 1, 200)])
def test_other_tiles(device, rows, groups, columns):
    arrays = operands(270, 208, 80)
    s = tensorized(*arrays, rows=rows, groups=groups, columns=columns).persistent("jo", "io")

    check(device, s.pipeline("ko", CACHES, 3, ROLES, stores=["d"]), *arrays)


@on_each_device
def test_warpgroups_can_divide_the_columns(device):
    arrays = operands(70, 136, 64)
    s = cached(*arrays, rows=64, columns=128).split("ji", 64, into=("group", "column"))
    s = s.reorder("group", "ii").tensorize("ii", isa.wgmma).bind("group", "warpgroup")

    check(device, s.pipeline("ko", CACHES, 2, ROLES, stores=["d"]), *arrays)


@on_each_device
def test_a_row_that_ends_inside_16_bytes_keeps_its_neighbours(device):
    a, b, whole = *operands(70, 70, 64)[:2], unset(70, 80)

    s = tensorized(a, b, whole[:, :70]).pipeline("ko", CACHES, 2, ROLES, stores=["d"])

    check(device, s, a, b, whole[:, :70])
    assert np.isnan(wide(whole[:, 70:])).all()
    assert "tma_store" not in instructions(s)


def test_loads_may_be_tensorized_first():
    arrays = operands(130, 72, 136)
    s = (
        tensorized(*arrays)
        .tensorize("a_shared_0", isa.tma_load)
        .tensorize("b_shared_0", isa.tma_load)
    )

    check("simulator", s.multicast("b_shared", "io").pipeline("ko", CACHES, 2, ROLES), *arrays)


@on_each_device
def test_cache_policies_reach_the_instructions_and_change_nothing(device):
    arrays = operands(130, 72, 136)
    s = tensorized(*arrays).pipeline("ko", CACHES, 2, ROLES, stores=["d"])

    s = s.cache_policy("a", "evict_first").cache_policy("d", "evict_last", fraction=0.5)

    check(device, s, *arrays)
    ptx = wl.compile(s.proc, target="sm_90a").ptx
    assert "L2::evict_first" in ptx and "L2::evict_last" in ptx
    assert ptx.count("L2::cache_hint") == 2


@pytest.fixture(scope="module")
def ready():
    return tensorized(*operands(256, 128, 256))


def piped(s, loop="ko", buffers=CACHES, depth=2, roles=ROLES, **options):
    return s.pipeline(loop, buffers, depth, roles, **options)


@pytest.mark.parametrize(
    "step, cause",
    [
        (lambda s: piped(s, depth=0), "from 1 to 32"),
        (lambda s: piped(s, depth=2.5), "from 1 to 32"),
        (lambda s: piped(s, depth=12), "bytes of shared memory"),
        (lambda s: piped(s, loop="jo"), "runs in order"),
        (lambda s: piped(s, buffers=["a_shared"]), "name `b_shared`"),
        (lambda s: piped(s, buffers=["acc"]), "not a shared buffer"),
        (lambda s: piped(s, buffers=3), "names of buffers"),
        (lambda s: piped(s, roles="ab"), "two names"),
        (lambda s: piped(s, roles={"load": 48, "add": 232}), "too many"),
        (lambda s: piped(s, roles={"load": 41, "add": 200}), "steps of 8"),
        (lambda s: piped(s, stores=["a"]), "can be staged only"),
        (lambda s: piped(s.multicast("b_shared", "io"), roles=None), "needs TMA"),
        (lambda s: piped(piped(s)), "explicit"),
        (lambda s: s.multicast("a_shared", "io"), "different tiles"),
        (lambda s: s.multicast("a", "jo"), "it is global"),
        (lambda s: s.multicast("a_shared", "jo", 1), "2 blocks or more"),
        (lambda s: s.multicast("a_shared", "jo", 4).multicast("b_shared", "io", 4), "at most 8"),
        (lambda s: s.persistent("ko"), "does not run on blocks"),
        (lambda s: s.persistent("io", group=4), "takes two loops"),
        (lambda s: s.persistent("io").persistent("jo"), "persistent once"),
        (lambda s: s.cache_policy("a", "evict_first"), "after `pipeline`"),
        (lambda s: piped(s).cache_policy("a", "keep"), "a priority is one of"),
        (lambda s: piped(s).cache_policy("a_shared", "evict_last"), "only global"),
        (lambda s: s.subtotal("acc", at="jo"), "order of its updates"),
        (lambda s: s.squeeze("ko"), "runs once"),
    ],
)
def test_refusals_name_their_cause(ready, step, cause):
    with pytest.raises(wl.ScheduleError, match=cause):
        step(ready)


def test_a_product_must_be_tensorized_first():
    with pytest.raises(wl.ScheduleError, match="First tensorize"):
        piped(cached(*operands(128, 64, 64)))


def test_marks_say_that_they_wait_for_the_pipeline(ready):
    marked = ready.persistent("io", "jo")

    assert "pipeline" in marked.notes[0]
    assert not piped(marked).notes and not ready.notes
    assert piped(marked).proc.grid.persistent and not piped(ready).proc.grid.persistent


def test_an_array_that_the_kernel_writes_is_not_loaded_ahead():
    @wl.kernel
    def in_place(a, b):
        for i, j in wl.loops(i=128, j=64):
            acc = wl.alloc(wl.f32)
            acc[()] = 0
            for k in wl.loops(k=64):
                acc[()] += product(a[i, k], b[k, j])
            a[i, 64 + j] = acc[()]

    s = tensorized(integers(128, 128), integers(64, 64), kernel=in_place)

    with pytest.raises(wl.ScheduleError, match="which this kernel writes"):
        piped(s)


def test_a_tail_whose_elements_depend_on_each_other_is_refused():
    @wl.kernel
    def row_sums(a, b, d):
        for i, j in wl.loops(i=128, j=64):
            acc = wl.alloc(wl.f32)
            acc[()] = 0
            for k in wl.loops(k=64):
                acc[()] += product(a[i, k], b[k, j])
            d[i] += acc[()]

    s = tensorized(*operands(128, 64, 64)[:2], unset(128, dtype=wl.f32), kernel=row_sums)

    with pytest.raises(wl.ScheduleError, match=r"both write d\[0\]"):
        piped(s)


def test_each_tiles_load_is_matched_with_tma_once(monkeypatch):
    s, spy = tensorized(*operands(128, 64, 128)), mock.Mock(wraps=specialised.find_tma)
    monkeypatch.setattr(specialised, "find_tma", spy)

    s.pipeline("ko", CACHES, 2, ROLES)

    assert tuple(call.args[1].name for call in spy.call_args_list) == CACHES
