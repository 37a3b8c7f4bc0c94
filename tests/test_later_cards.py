"""Blackwell: kernels are assembled for it here, and the same programs run on Hopper."""

import re

import fake_driver
import numpy as np
import pytest
from contractions import DEVICES, assert_exact, instructions, integers, matmul, run, unset, wide
from plans import check, everywhere

import warploom as wl
from warploom import dispatch, isa
from warploom.calls.programs import load
from warploom.isa.targets import chip_for_card
from warploom.library import GPUS, families
from warploom.operators.conv.problem import Conv2d
from warploom.operators.dot.problem import Dot
from warploom.operators.matmul.problem import Matmul

on_each_card = pytest.mark.parametrize("card", ["B200", "RTX5090"])
on_each_chip = pytest.mark.parametrize("chip", ["sm_100", "sm_120"])


@pytest.mark.parametrize(
    ("capability", "chip"),
    [((8, 6), "sm_86"), ((9, 0), "sm_90a"), ((10, 3), "sm_100"), ((12, 1), "sm_120")],
)
def test_a_card_gets_the_newest_chip_that_it_runs(capability, chip):
    assert chip_for_card(capability) == chip


def test_a_card_older_than_every_chip_is_refused():
    with pytest.raises(wl.TargetError, match="sm_75 is not supported"):
        chip_for_card((7, 5))


@on_each_chip
def test_a_users_kernel_has_tma_and_clusters_and_no_wgmma(chip):
    @wl.kernel
    def fetch(x, out, *, multiply):
        isa.launch(2, threads=128, cluster=2, dependent=True)
        tile = wl.alloc(wl.bf16, 64, 64, space="shared")
        full = wl.alloc(isa.mbarrier, space="shared")
        isa.wait_for_previous_kernel()
        with wl.when(isa.thread_index() == 0):
            isa.mbarrier_init(full, 1)
            wl.copy(tile, x, full)
        isa.cluster_sync()
        isa.mbarrier_wait(full, 0)
        wl.copy(out[isa.block_index()], wl.sum(tile, axis=1))
        if multiply:
            isa.wgmma(wl.alloc(wl.f32, 64, 64, space="fragment"), tile, tile)

    x, out = integers(64, 64), unset(2, 64, dtype=wl.f32)
    proc = fetch.trace(x, out, multiply=False)

    wl.simulate(proc, x, out, target=chip)

    assert_exact(out, np.stack([wide(x).sum(1)] * 2))
    assert f".target {chip}" in wl.compile(proc, chip).ptx
    with pytest.raises(wl.TargetError, match=f"isa.wgmma needs sm_90a, and the target is {chip}"):
        wl.compile(fetch.trace(x, out, multiply=True), chip)


@on_each_chip
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [wl.bf16, wl.e4m3], ids=str)
def test_auto_uses_their_tensor_cores(device, chip, dtype):
    a, b = integers(136, 208, dtype=dtype), integers(208, 72, dtype=dtype, order="F")
    d = unset(136, 72, dtype=wl.f32)
    s = wl.Schedule(matmul.trace(a, b, d)).auto(chip)

    run(device, s.proc, a, b, d, target="sm_90")

    assert_exact(d, wide(a) @ wide(b))
    assert {"mma", "cp_async"} <= instructions(s)
    assert re.search(r"\b[HQ]MMA", wl.compile(s.proc, chip).sass)


@on_each_card
@everywhere
@pytest.mark.parametrize(
    "problem",
    [
        Matmul(200, 136, 72, bias=True, activation="gelu"),
        Matmul(4, 64, 256),
        Matmul(72, 48, 128, a=wl.e4m3, b=wl.e4m3, scale_a="row", scale_b="tensor"),
        Matmul(40, 24, 32, a=wl.f32, b=wl.f32, out=wl.f32),
        Conv2d(2, (9, 9), 32, 40, (3, 3)),
        Conv2d(2, (9, 9), 16, 16, (3, 3), groups=16),
        Dot(3, 5000),
    ],
    ids=str,
)
def test_the_librarys_choice_is_right_and_assembles(problem, card, place):
    gpu = GPUS[card]
    best = families.candidates(problem, gpu)[0]

    check(problem, best, place, gpu)

    for step in families.plan(problem, best, problem.operands(), gpu).steps:
        assert f".target {gpu.target}" in load(step.recipe, gpu).ptx


@on_each_card
def test_a_large_product_gets_tensor_cores_and_fits(card):
    problem, gpu = Matmul(4096, 4096, 4096), GPUS[card]
    best = families.candidates(problem, gpu)[0]
    (step,) = families.plan(problem, best, problem.operands(), gpu).steps
    assert "HMMA" in load(step.recipe, gpu).sass


def test_a_relative_of_a_known_card_takes_its_target_and_rates():
    capability = {"COMPUTE_CAPABILITY_MAJOR": 10, "COMPUTE_CAPABILITY_MINOR": 3}
    b300 = fake_driver.H100 | capability | {"name": "NVIDIA B300", "MULTIPROCESSOR_COUNT": 148}
    with fake_driver.installed([b300]):
        gpu = dispatch.gpu_at.__wrapped__(0)
    assert (gpu.target, gpu.bytes_per_us) == ("sm_100", GPUS["B200"].bytes_per_us)
