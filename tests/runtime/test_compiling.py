"""From a traced program to a kernel, and what the caches may and may not reuse."""

import dataclasses

import fake_driver
import pytest

import warploom as wl
from warploom import isa, runtime
from warploom.runtime import cache, compiling


@pytest.fixture(autouse=True)
def _cold(tmp_path, monkeypatch):
    monkeypatch.setenv("WARPLOOM_CACHE", str(tmp_path))
    monkeypatch.setattr(compiling, "_kernels", {})


@wl.kernel
def scale(x, alpha, y, *, shift):
    isa.launch(wl.ceil_div(x.shape[0], 128), threads=128)
    i = isa.block_index() * 128 + isa.thread_index()
    with wl.when(i < x.shape[0]):
        y[i] = alpha * x[i] + shift


def traced(shift=1.0):
    return scale.trace(wl.tensor(wl.f32, "N"), wl.f32, wl.tensor(wl.f32, "N"), shift=shift)


def untraceable():
    raise AssertionError("a cached kernel was traced again")


def compiles(action):
    before = runtime.compile_count()
    action()
    return runtime.compile_count() - before


def test_a_kernel_shows_each_stage_and_serves_every_size(fake):
    kernel = wl.compile(traced())
    for size in 1, 1000:
        kernel(fake_driver.array(wl.f32, (size,)), 2.0, fake_driver.array(wl.f32, (size,)))

    assert "__global__" in kernel.cuda and ".entry" in kernel.ptx and "FFMA" in kernel.sass
    assert [launch.grid for launch in fake.launches] == [(1, 1, 1), (8, 1, 1)]
    assert len(fake.modules) == 1


def test_whatever_changes_the_code_compiles_again_and_nothing_else_does(monkeypatch):
    assert compiles(lambda: wl.compile(traced())) == 1
    assert compiles(lambda: wl.compile(traced())) == 0
    assert compiles(lambda: wl.compile(traced(shift=2.0))) == 1
    for target in "sm_80", "chip=sm_90a O=1", "chip=sm_90a features=+ptx80":
        assert compiles(lambda target=target: wl.compile(traced(), target)) == 1
    monkeypatch.setattr(runtime.toolchain, "versions", lambda: ("99.0", "99.0"))
    assert compiles(lambda: wl.compile(traced())) == 1


def test_a_library_kernel_comes_from_disk_untraced_until_our_source_changes(monkeypatch):
    first = runtime.load("scale", "sm_90a", traced)
    compiling._kernels.clear()

    again = runtime.load("scale", "sm_90a", untraceable)

    assert (again.launch, again.cubin) == (first.launch, first.cubin)
    compiling._kernels.clear()
    monkeypatch.setattr(cache, "SOURCE_HASH", "a later release")
    assert runtime.load("scale", "sm_90a", lambda: traced(shift=2.0)).cubin != first.cubin


@pytest.mark.parametrize(
    ("fault", "message"),
    [({"spill_bytes": 8}, "spills 8 bytes"), ({"warnings": ("(C7510) serialized",)}, "C7510")],
)
def test_a_slowed_library_kernel_is_refused_and_a_users_is_not(monkeypatch, fault, message):
    parse = runtime.toolchain.parse_resources
    monkeypatch.setattr(
        runtime.toolchain,
        "parse_resources",
        lambda log: {name: dataclasses.replace(r, **fault) for name, r in parse(log).items()},
    )

    with pytest.raises(wl.Error, match=message):
        runtime.load("scale", "sm_90a", traced)
    assert fault.items() <= dataclasses.asdict(wl.compile(traced()).resources).items()


def test_a_kernel_for_an_older_chip_is_assembled_again_for_the_card(fake):
    wl.compile(traced(), "sm_80").on(0)

    ((_, cubin),) = fake.modules
    assert "sm_90" in runtime.toolchain.disassemble(cubin).lower()


def test_what_is_no_proc_is_refused():
    with pytest.raises(wl.Error, match="takes a Proc"):
        wl.compile(scale)


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["sm_90a", "sm_80", "features=+ptx80 chip=sm_90 O=3"])
def test_each_target_runs_on_hopper(target):
    import torch

    x = torch.arange(1000.0, device="cuda")
    y = torch.empty_like(x)

    wl.compile(traced(), target)(x, 2, y)

    assert torch.equal(y, 2 * x + 1)
