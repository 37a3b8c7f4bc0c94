"""The forward kernel for many queries, in each of its configurations."""

import numpy as np
import pytest
from attention_cases import check_ragged, configured, random_problem
from plans import everywhere, flipped, spread

from warploom.library import H100, families
from warploom.operators.attention.problem import Attention

SMALL = {"consumers": 2, "tile_keys": 64, "takes_turns": True, "holds_queries": False}


@everywhere
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"consumers": 1, "takes_turns": False, "stages": 1, "query_stages": 1},
        {"consumers": 3, "tile_keys": 48, "query_stages": 2, "tma_stores": True},
        {"holds_queries": True, "query_stages": 1, "takes_turns": False, "pinned": False},
        {"holds_queries": True, "query_stages": 2, "section_mib": 0},
    ],
    ids=str,
)
def test_a_block_runs_on_from_tile_to_tile(place, settings):
    batch = 1 if place == "sim" else 100  # several tiles for each block
    problem = Attention(batch, 6, 3, 270, 300, 32, causal=True, lse=True)
    check_ragged(problem, configured("prefill", problem, **SMALL | settings), place)


@everywhere
@pytest.mark.parametrize("name", ["q", "k", "v", "o", "mask"])
def test_any_strides_are_right(place, name):
    problem = Attention(1, 2, 1, 70, 40, 40, mask="additive")
    config = configured("prefill", problem, **SMALL)
    for change in spread, flipped:
        check_ragged(problem, config, place, **{name: change})


@everywhere
def test_a_peak_may_come_at_any_step(place):
    def rising_and_falling(arrays):
        arrays["q"][...] = abs(arrays["q"])
        arrays["k"][0, 0] += np.linspace(3, -3, 400)[:, None].astype(arrays["k"].dtype)
        arrays["k"][0, 1] += np.linspace(-3, 3, 400)[:, None].astype(arrays["k"].dtype)

    problem = Attention(1, 2, 2, 20, 400, 64, lse=True)
    config = configured("prefill", problem, **SMALL)
    check_ragged(problem, config, place, edit=rising_and_falling)


def check_random(seed, place, most_tokens):
    random = np.random.default_rng(seed)
    problem = random_problem(random, most_tokens)
    configs = [c for c in families.candidates(problem, H100) if c.family == "prefill"]
    config = configs[random.integers(min(len(configs), 12))]
    configs = [config, *families.variants(problem, config, H100)]
    check_ragged(problem, configs[random.integers(len(configs))], place, seed)


@pytest.mark.parametrize("seed", range(12))
def test_random_options_in_the_simulator(seed):
    check_random(seed, "sim", 150)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(40))
def test_random_options_on_the_card(seed):
    check_random(seed, "gpu", 1000)
