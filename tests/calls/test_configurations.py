"""Hard cases that need a particular kernel. The simulator takes a sample, and a GPU the rest."""

import pytest
import torch
from exact import Guarded, assert_exact, gpu_of, integers, product

import warploom as wl
from warploom import calls
from warploom.ir.dtypes import f32
from warploom.library import H100, Config
from warploom.operators.matmul.problem import Matmul

LAYOUTS = [(False, True), (False, False), (True, True), (True, False)]


def wgmma(**parameters):
    return Config.of("wgmma", **parameters)


def on_both(cases, simulated):
    """Every case on a GPU, and those for which `simulated` holds in the simulator too."""
    return [
        *(pytest.param("cpu", *case) for case in cases if simulated(*case)),
        *(pytest.param("cuda", *case, marks=pytest.mark.gpu) for case in cases),
    ]


def matrices(device, rows, columns, transposed):
    """A batch of one, whose rows are padded to TMA's alignment."""
    outer, inner = (columns, rows) if transposed else (rows, columns)
    stored = integers(device, 1, outer, inner + -inner % 8)[..., :inner]
    return stored.mT if transposed else stored


def check(device, problem, config):
    a = matrices(device, problem.m, problem.k, problem.trans_a)
    b = matrices(device, problem.k, problem.n, problem.trans_b)
    guarded = Guarded(device, 1, problem.m, problem.n)
    calls.run(problem, config, {"a": a, "b": b, "d": guarded.out}, gpu_of(device))
    guarded.check(product(a, b))


@pytest.mark.parametrize("tile_k", [16, 32, 64])
def test_a_depth_of_24_is_summed_whole_with_any_step(device, tile_k):
    check(device, Matmul(64, 64, 24), wgmma(tile_m=64, tile_n=64, tile_k=tile_k))


def test_a_step_of_24_is_refused():
    with pytest.raises(wl.Error, match=r"tile_k|a step is"):
        calls.precompile(Matmul(64, 64, 24), wgmma(tile_m=64, tile_n=64, tile_k=24), H100)


@pytest.mark.parametrize("stages", [1, 2, 4])
def test_a_pipeline_of_any_length_ends(device, stages):
    config = wgmma(tile_m=64, tile_n=32, tile_k=64, stages=stages)
    for tiles in 1, 2, 3, 5, 9:
        check(device, Matmul(64, 160, 64 * tiles), config)


def fits(rows, width):
    """Two consumers share a tile of over 64 rows, and each thread has 192 registers for sums."""
    return rows * width <= 2 * 128 * 192


# The layouts take turns, so that each width and each height meets several of them.
TILES = [
    (rows, width, *LAYOUTS[(width // 8 + turn) % 4])
    for width in range(8, 257, 8)
    for turn, rows in enumerate([64, 128, 256, 128])
    if fits(rows, width)
]


@pytest.mark.parametrize(
    "device, rows, width, trans_a, trans_b",
    on_both(TILES, lambda rows, width, *_: width in (8, 88) or (rows, width) == (64, 248)),
)
def test_every_tile_width_is_exact(device, rows, width, trans_a, trans_b):
    problem = Matmul(rows + 8, width + 8, 136, trans_a=trans_a, trans_b=trans_b)
    check(device, problem, wgmma(tile_m=rows, tile_n=width, stages=2))


@pytest.mark.parametrize("width", range(200, 257, 8))
def test_a_tile_that_does_not_fit_in_registers_is_refused(width):
    assert not fits(256, width)
    with pytest.raises(wl.Error, match="registers"):
        calls.precompile(Matmul(512, 512, 128), wgmma(tile_m=256, tile_n=width, stages=2), H100)


@pytest.mark.parametrize("cluster", [(1, 1), (2, 1), (1, 2), (2, 2)], ids=str)
def test_tiles_in_groups_of_eight_are_each_written(device, cluster):
    config = wgmma(tile_m=128, tile_n=128, group=8, cluster_m=cluster[0], cluster_n=cluster[1])
    check(device, Matmul(384, 1152, 64), config)


def test_one_tile_more_than_the_card_has_sms_is_written(device):
    check(device, Matmul(7 * 64, 19 * 16, 64), wgmma(tile_m=64, tile_n=16, group=8))


@pytest.mark.parametrize("splits", [3, 7, 16])
def test_split_sums_have_the_same_bits_on_every_run(device, splits):
    problem = Matmul(64, 32, 2048, out=f32)
    a, b = (torch.randn(1, rows, 2048, device=device).bfloat16() for rows in (64, 32))
    results = torch.full((100 if device == "cuda" else 1, 1, 64, 32), torch.nan, device=device)
    config = wgmma(tile_m=64, tile_n=32, split_k=splits)
    for out in results:
        calls.run(problem, config, {"a": a, "b": b.mT, "d": out}, gpu_of(device))
    assert (results == results[0]).all()
    torch.testing.assert_close(results[0].double(), product(a, b.mT), rtol=1e-5, atol=1e-3)


def test_more_splits_than_steps_is_right_or_refused(device):
    problem = Matmul(64, 32, 128, out=f32)
    a, b = integers(device, 1, 64, 128), integers(device, 1, 32, 128)
    out = torch.full((1, 64, 32), torch.nan, device=device)
    try:
        config = wgmma(tile_m=64, tile_n=32, split_k=16)
        calls.run(problem, config, {"a": a, "b": b.mT, "d": out}, gpu_of(device))
    except wl.Error as error:
        assert "split" in str(error) and out.isnan().all()
    else:
        assert_exact(out, product(a, b.mT))


def test_operands_of_another_problem_are_refused():
    a = integers("cpu", 1, 64, 64)
    with pytest.raises(wl.Error, match="the problem's operands have the shapes"):
        calls.run(Matmul(64, 64, 32), wgmma(), {"a": a, "b": a.mT, "d": a.clone()}, H100)
