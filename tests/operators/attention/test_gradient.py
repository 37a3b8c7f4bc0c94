"""The backward kernel, in each of its configurations and on the hard cases."""

import functools
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from attention_cases import configured
from gradient_cases import check_gradient, random_gradient
from plans import everywhere, filled, flipped, spread

import warploom as wl
from warploom import sim
from warploom.calls.programs import load
from warploom.library import H100, families
from warploom.operators.attention.gradient.api import attention_gradient
from warploom.operators.attention.gradient.problem import AttentionGradient

PACKED = {"packed_queries": True, "packed_keys": True}
SMALL = {"tile_queries": 64, "tile_keys": 128, "splits": 1}


def check(problem, place, **options):
    return check_gradient(problem, configured("backward", problem, **SMALL), place, **options)


@everywhere
@pytest.mark.parametrize(
    "settings",
    [
        {"key_stages": 1, "exchange_stages": 1, "section_waves": 0},
        {"tile_queries": 128, "key_stages": 2, "splits": 3, "section_waves": 1},
        {"tile_keys": 64, "staged": False},
    ],
    ids=str,
)
def test_a_block_runs_on_from_tile_to_tile(place, settings):
    problem = AttentionGradient(1, 6, 3, 270, 300, 32, causal=True)
    check_gradient(problem, configured("backward", problem, **SMALL | settings), place)


@everywhere
@pytest.mark.parametrize("widths", [(8, 256), (40, 40), (72, 96), (192, 128), (256, 256)], ids=str)
def test_every_width_is_right(place, widths):
    problem = AttentionGradient(1, 1, 1, 63, 129, widths[0], value_width=widths[1])
    check_gradient(problem, families.candidates(problem, H100)[0], place)


@everywhere
@pytest.mark.parametrize("change", [spread, flipped])
def test_any_strides_are_right(place, change):
    problem = AttentionGradient(1, 2, 1, 70, 40, 24, mask="additive", sinks=True, lse=True)
    check(problem, place, **dict.fromkeys(problem.operands(), change))


@everywhere
@pytest.mark.parametrize(
    "queries, keys, options",
    [
        (200, 50, {"causal": True}),
        (1, 300, {"left": 10}),
        (70, 0, {"sinks": True, "lse": True}),
        (0, 70, {"sinks": True}),
    ],
    ids=["early queries", "early keys", "no keys", "no queries"],
)
def test_what_meets_nothing_gets_zeros(place, queries, keys, options):
    arrays = check(AttentionGradient(1, 1, 1, queries, keys, 32, **options), place)
    unseen = arrays["dq"][:, :, : queries - keys] if queries > keys else arrays["dk"][:, :, :289]
    assert unseen.size
    assert not unseen.any()


@everywhere
def test_scores_may_be_large(place):
    def near_ten_thousand(arrays):
        arrays["q"][..., 0], arrays["k"][..., 0] = 240, 236
        arrays["q"][:, :, ::2, 0] = -240

    check(AttentionGradient(1, 1, 1, 40, 140, 32), place, edit=near_ten_thousand)


@everywhere
@pytest.mark.parametrize("lowest", [ml_dtypes.finfo(ml_dtypes.bfloat16).min, -np.inf])
def test_a_row_under_the_lowest_mask_gets_what_float64_gives(place, lowest):
    def hide(arrays):
        arrays["mask"][..., 100:] = arrays["mask"][..., 3:40, :] = lowest

    problem = AttentionGradient(1, 1, 1, 70, 140, 32, mask="additive", left=90)
    arrays = check(problem, place, edit=hide)
    assert arrays["dq"][:, :, 3:40].any() == np.isfinite(np.float32(lowest))


@everywhere
def test_nan_outside_a_packed_sequence_stays_out_of_it(place):
    def with_padding(arrays):
        arrays["cu_seqlens_q"][...] = arrays["cu_seqlens_k"][...] = [3, 4, 4, 133]
        for name in "q", "k", "v", "do":
            arrays[name][...] = np.random.default_rng(0).normal(size=arrays[name].shape)
            arrays[name][:, :, :3] = arrays[name][:, :, 133:] = np.nan

    check(AttentionGradient(3, 2, 1, 150, 150, 32, causal=True, **PACKED), place, edit=with_padding)


@everywhere
@pytest.mark.parametrize(
    "offsets", [[0, 290, 10, 300], [300, 200, 100, 0], [-5, 2**31 - 1, -(2**31), 140]], ids=str
)
def test_bad_offsets_neither_hang_nor_leave_the_arrays(place, offsets):
    problem = AttentionGradient(3, 1, 1, 300, 300, 32, **PACKED)
    operands = problem.operands()
    plan = families.plan(problem, configured("backward", problem, **SMALL), operands, H100)
    memory = filled(problem, operands, plan)
    memory[operands["cu_seqlens_q"]][...] = offsets
    memory[operands["cu_seqlens_k"]][...] = offsets[1:] + offsets[:1]

    memory.run(plan.steps, place, **problem.numbers())

    for name in "dq", "dk", "dv":
        assert np.isfinite(memory[operands[name]].astype(np.float32)).all()
        memory.assert_only_written(operands[name])


def test_bad_offsets_on_the_host_are_refused():
    x, lse = np.zeros((9, 1, 8), np.float16), np.zeros((9, 1), np.float32)
    offsets = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), np.array([0, 7, 3]))
    with pytest.raises(wl.Error, match="must never fall"):
        attention_gradient(q=x, k=x, v=x, o=x, do=x, lse=lse, **offsets)


def test_the_bits_depend_on_neither_the_order_of_blocks_nor_their_number(monkeypatch):
    problem, found = AttentionGradient(1, 2, 2, 130, 400, 32), []
    for options in {"sms": 1}, {"sms": 8, "reverse": True}:
        monkeypatch.setattr(sim, "simulate", functools.partial(wl.simulate, **options))
        found.append(check(problem, "sim")["dq"].tobytes())
    assert found[0] == found[1]


@pytest.mark.gpu
@pytest.mark.parametrize("width", [64, 128, 256])
@pytest.mark.parametrize("causal", [False, True])
def test_every_run_gives_the_same_bits(width, causal):
    import torch

    q, k, v, do = torch.randn(4, 2, 8, 3000, width, device="cuda", dtype=torch.bfloat16)
    o, lse = wl.attention(q, k, v, causal=causal, return_lse=True)
    run = functools.partial(attention_gradient, q=q, k=k, v=v, o=o, lse=lse, do=do, causal=causal)
    first, side = run(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    for _ in range(20):
        with torch.cuda.stream(side):  # this takes SMs away, and so changes who does what
            run()
        assert all(map(torch.equal, run(), first))
    side.synchronize()


@pytest.mark.gpu
def test_the_last_sequence_past_32_bits_is_right():
    import torch

    few = torch.randn(4, 1, 16, 256, 64, device="cuda", dtype=torch.bfloat16)
    o, lse = wl.attention(*few[:3], return_lse=True)
    small = dict(zip(("q", "k", "v", "do", "o", "lse"), (*few, o, lse), strict=True))
    count = 2**31 // o.numel() + 1
    large = {name: x.expand(count, *x.shape[1:]) for name, x in small.items()}

    found = attention_gradient(**large)

    torch.testing.assert_close([x[-1:] for x in found], list(attention_gradient(**small)))


@pytest.mark.parametrize("options", [{"causal": True, "left": 100}, PACKED], ids=str)
def test_a_new_length_compiles_nothing_and_memory_grows_with_it(options):
    short = AttentionGradient(3, 4, 2, 1000, 1024, 64, sinks=True, **options)
    long = replace(short, batch=3, queries=64001, keys=64007)
    config = families.candidates(short, H100)[0]
    first, second = (families.plan(p, config, p.operands(), H100) for p in (short, long))
    assert [step.recipe for step in first.steps] == [step.recipe for step in second.steps]
    assert sum(second.scratch_bytes.values()) <= 65 * sum(first.scratch_bytes.values())


@pytest.mark.parametrize("width", [64, 128, 256])
def test_the_usual_kernels_keep_their_products_in_flight(width):
    problem = AttentionGradient(8, 16, 16, 2048, 2048, width, causal=True)
    plan = families.plan(problem, families.candidates(problem, H100)[0], problem.operands(), H100)
    resources = load(plan.steps[-1].recipe, H100).resources
    assert not resources.warnings
    assert resources.spill_bytes <= (64 if width == 256 else 0)


def check_random(seed, place, most_tokens):
    random = np.random.default_rng(seed)
    problem = random_gradient(random, most_tokens)
    configs = families.candidates(problem, H100)
    config = configs[random.integers(len(configs))]
    configs = [config, *families.variants(problem, config, H100)]
    check_gradient(problem, configs[random.integers(len(configs))], place, seed)


@pytest.mark.parametrize("seed", range(5))
def test_random_options_in_the_simulator(seed):
    check_random(seed, "sim", 150)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(40))
def test_random_options_on_the_card(seed):
    check_random(seed, "gpu", 1000)
