"""Targets: their spellings, what each lacks, and the hardware's limits."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import warploom as wl
from warploom import isa
from warploom.isa.targets import Target, parse_target

EXAMPLES = Path(__file__).parents[2] / "examples"


def example(file, name):
    return runpy.run_path(str(EXAMPLES / file))[name].trace()


def traced(body, threads=128, **launch):
    @wl.kernel
    def probe(x: wl.tensor(wl.f32, 64, 32)):
        isa.launch(2, threads=threads, **launch)
        body(x)

    return probe.trace()


@pytest.mark.parametrize(
    ("text", "target"),
    [
        ("sm_80", Target("sm_80")),
        (" sm_90a ", Target("sm_90a")),
        ("chip=sm_89", Target("sm_89")),
        ("features=+ptx80 chip=sm_90 O=3", Target("sm_90", (8, 0), 3)),
        ("module=main_kernel O=0 chip=sm_90a", Target("sm_90a", None, 0)),
    ],
)
def test_spellings(text, target):
    assert parse_target(text) == target == parse_target(str(target))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "names no chip"),
        ("sm_75", "'sm_75' is not supported"),
        ("features=+ptx80", "names no chip"),
        ("chip=sm_90 chip=sm_80", "each given once"),
        ("chip=sm_90 O=4", "0, 1, 2 or 3"),
        ("chip=sm_90 features=+ptx99", "PTX version"),
        ("chip=sm_90 fast=1", "cannot read 'fast=1'"),
        (90, "is text"),
    ],
)
def test_bad_spellings_are_refused(text, cause):
    with pytest.raises(wl.TargetError, match=cause):
        parse_target(text)


@pytest.mark.parametrize(
    ("chip", "cards"), [("sm_80", {80, 89, 90, 100}), ("sm_90", {90, 100}), ("sm_90a", {90})]
)
def test_which_cards_run_a_target(chip, cards):
    assert {n for n in (75, 80, 89, 90, 100) if Target(chip).runs_on(divmod(n, 10))} == cards


@pytest.mark.parametrize(
    ("file", "name", "target", "lack"),
    [
        ("tma_load.py", "tma_load", "features=+ptx78 chip=sm_90", "isa.tma_load needs PTX 8.0"),
        ("tma_load.py", "tma_load", "sm_89", "isa.tma_load needs sm_90"),
        (
            "tma_load.py",
            "tma_load",
            "features=+ptx70 chip=sm_80",
            "tma_load needs sm_90 and PTX 8.0",
        ),
        ("hopper_gemm.py", "gemm", "sm_90", "isa.wgmma needs sm_90a"),
    ],
)
def test_a_missing_instruction_is_named_with_its_line(file, name, target, lack):
    with pytest.raises(wl.TargetError, match=lack) as raised:
        wl.compile(example(file, name), target)
    instruction = lack.split()[0]
    assert re.search(rf"{file}:\d+ .*{instruction}\(", str(raised.value))


@pytest.mark.parametrize("version", ["8.0", "8.3", "9.0"])
def test_the_named_version_is_the_one_assembled(version):
    target = f"features=+ptx{version.replace('.', '')} chip=sm_90"
    kernel = wl.compile(example("tma_load.py", "tma_load"), target)
    assert f".version {version}\n" in kernel.ptx
    assert "UTMALDG" in kernel.sass


def test_a_chip_newer_than_the_version_is_refused():
    with pytest.raises(wl.TargetError, match=r"sm_90a needs PTX 8\.0"):
        wl.compile(traced(lambda x: None), "features=+ptx78 chip=sm_90a")


def test_the_optimisation_level_reaches_the_assembler():
    proc = example("tma_load.py", "tma_load")
    slow, fast = (wl.compile(proc, f"chip=sm_90 O={level}").sass for level in (0, 3))
    assert len(slow.splitlines()) > 1.5 * len(fast.splitlines())


def shared(dtype, *shape):
    return wl.alloc(dtype, *shape, space="shared")


def barrier():
    return shared(isa.mbarrier)


def products(issue, dtype, space, rows):
    def body(x):
        acc = wl.alloc(wl.f32, rows, 8, space="fragment")
        issue(acc, wl.alloc(dtype, rows, 32, space=space), wl.alloc(dtype, 8, 32, space=space).T)

    return body


def narrowed(dtype):
    def body(x):
        x[0, 0] = wl.cast(wl.cast(x[0, 1], dtype), wl.f32)

    return body


USES = {
    "policy": lambda x: isa.copy(wl.alloc(wl.f32, 4), x[0, :4], isa.cache_policy("evict_last")),
    "remote copy": lambda x: isa.copy(shared(wl.f32, 4).at(1), wl.alloc(wl.f32, 4)),
    "cp_async": lambda x: isa.cp_async(shared(wl.f32, 4), x[0, :4]),
    "store_async": lambda x: isa.store_async(
        shared(wl.f32, 4).at(1), wl.alloc(wl.f32, 4), barrier().at(1)
    ),
    "prefetch": lambda x: isa.prefetch(x[0]),
    "discard": lambda x: isa.discard(x[0]),
    "arrive": lambda x: isa.mbarrier_arrive(barrier()),
    "remote arrive": lambda x: isa.mbarrier_arrive(barrier().at(1), scope="cluster"),
    "wait": lambda x: isa.mbarrier_wait(barrier(), 0),
    "cluster_sync": lambda x: isa.cluster_sync(),
    "dependent": lambda x: isa.wait_for_previous_kernel(),
    "mma": products(isa.mma, wl.bf16, "fragment", 16),
    "mma fp8": products(isa.mma, wl.e4m3, "fragment", 16),
    "wgmma": products(isa.wgmma, wl.e5m2, "shared", 64),
    "to bf16": narrowed(wl.bf16),
    "to fp8": narrowed(wl.e4m3),
}


@pytest.mark.parametrize("use", USES)
def test_the_oldest_target_that_is_accepted_assembles(use):
    proc = traced(USES[use])
    for chip in "sm_80", "sm_89", "sm_90", "sm_90a":
        for version in 70, 71, 74, 78, 80, 81, 84:
            try:
                kernel = wl.compile(proc, f"features=+ptx{version} chip={chip}")
            except wl.TargetError as error:
                assert re.match(r"[^\n]* needs (sm_|PTX)", str(error))
            else:
                assert kernel.cubin.startswith(b"\x7fELF")
                return
    pytest.fail("no target has it")


@pytest.mark.parametrize(
    ("chip", "limit"),
    [
        ("sm_80", 166912),
        ("sm_89", 101376),
        ("sm_90", 232448),
        ("sm_100", 232448),
        ("sm_120", 101376),
    ],
)
def test_shared_memory_is_limited_by_chip(chip, limit):
    wl.compile(traced(lambda x: shared(wl.u8, limit)), chip)
    with pytest.raises(wl.TargetError, match=f"shared memory; {chip} has {limit}"):
        wl.compile(traced(lambda x: shared(wl.u8, limit + 1)), chip)


def roles(*registers):
    def body(x):
        for n, count in enumerate(registers):
            with isa.role(f"group {n}", range(4 * n, 4 * n + 4), count):
                pass

    return body


@pytest.mark.parametrize(
    ("body", "launch", "cause"),
    [
        (roles(), {"threads": 1025}, "1025 threads"),
        (roles(), {"cluster": 17}, "17 blocks in a cluster"),
        (roles(240, 240, 40), {"threads": 384}, r"240 \+ 240 \+ 40 registers"),
        (roles(100), {}, "multiple of 8"),
        (products(isa.wgmma, wl.f16, "shared", 4096), {}, "shared memory|registers"),
        (products(isa.mma, wl.f16, "fragment", 1024), {}, "takes 256 registers"),
    ],
)
def test_threads_and_registers_past_the_limits_are_refused(body, launch, cause):
    with pytest.raises(wl.TargetError, match=cause):
        wl.compile(traced(body, **launch))


@wl.kernel
def first_box(x):
    isa.launch(1, threads=32)
    box = x[(0,) * (len(x.shape) - 1)][:4]
    isa.tma_load(shared(wl.f32, 4), box, barrier())


def test_tensor_maps_past_the_limits_are_refused():
    with pytest.raises(wl.TargetError, match="at most 5 dimensions"):
        wl.compile(first_box.trace(wl.tensor(wl.f32, 2, 2, 2, 2, 2, 4)))
    with pytest.raises(wl.TargetError, match="stride is fixed at 1"):
        wl.compile(first_box.trace(wl.tensor(wl.f32, 4, 4, strides=(8, 2))))
    with pytest.raises(wl.TargetError, match=r"16 bytes|multiple of 4 elements"):
        wl.simulate(first_box.trace(wl.tensor(wl.f32, "M", "N")), np.zeros((4, 6), np.float32))
