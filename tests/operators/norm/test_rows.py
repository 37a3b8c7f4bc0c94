"""The row operators' kernels and their public functions."""

import math
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from plans import check, everywhere, flipped, spread

import warploom as wl
from warploom import calls, dispatch
from warploom.library import GPUS, H100, Config, families
from warploom.library.reference import reference
from warploom.operators.norm.problem import MAX_WIDTH, LayerNorm, RmsNorm, Softmax

KINDS = [RmsNorm, LayerNorm, Softmax]
FUNCTIONS = {RmsNorm: wl.rms_norm, LayerNorm: wl.layer_norm, Softmax: wl.softmax}
each_kind = pytest.mark.parametrize("kind", KINDS)
each_pass = pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])


def best(problem):
    return families.candidates(problem, H100)[0]


def normal(*shape, dtype=np.float32, mean=0.0):
    return np.random.default_rng(shape).normal(mean, 1, shape).astype(dtype)


def assert_right(kind, x, y):
    rows = math.prod(x.shape[:-1])
    bare = {name: False for name in ("weight", "bias") if hasattr(kind, name)}
    problem = kind(rows, x.shape[-1], wl.f32 if x.itemsize == 4 else wl.bf16, **bare)
    expected = reference(problem, {"x": x.reshape(rows, -1)})["y"]
    assert y.shape == x.shape and expected.compare(y.reshape(rows, -1)).fault is None


@everywhere
@each_kind
@each_pass
@pytest.mark.parametrize(("rows", "width"), [(3, 1), (37, 128), (5, 1003), (2, 5120)])
def test_rows_of_any_width(place, kind, backward, rows, width):
    problem = kind(rows, width, backward=backward)
    check(problem, best(problem), place)


@everywhere
@pytest.mark.parametrize(
    "problem",
    [
        Softmax(1, MAX_WIDTH),
        LayerNorm(1, MAX_WIDTH - 8, wl.f32),
        RmsNorm(2, 40000, residual=True),
    ],
    ids=str,
)
def test_long_rows_lie_in_a_cluster(place, problem):
    check(problem, best(problem), place)


@pytest.mark.gpu
@each_kind
@each_pass
@pytest.mark.parametrize("dtype", [wl.f16, wl.f32], ids=str)
@pytest.mark.parametrize(("rows", "width"), [(3000, 776), (40, 50257), (40, MAX_WIDTH)])
def test_many_rows_on_a_gpu(kind, backward, dtype, rows, width):
    problem = kind(rows, width, dtype, backward)
    dispatch.serve(problem, H100, lambda config: check(problem, config, "gpu"))  # some may spill


@everywhere
@pytest.mark.parametrize(("cluster", "tile_m"), [(1, 2), (2, 2), (1, 4)])
def test_a_gradients_blocks_take_several_turns(place, cluster, tile_m):
    """With four rows, a thread holds so much that the column sums are in shared memory."""
    tiling = {"tile_m": tile_m, "tile_n": 512 // cluster, "threads": 64, "blocks_per_sm": 1}
    problem = LayerNorm(19, 500, backward=True, residual=True)
    check(problem, Config.of("rows", cluster=cluster, **tiling), place, replace(H100, sms=2))


@everywhere
@each_pass
def test_operands_may_have_any_strides(place, backward):
    problem = LayerNorm(6, 64, backward=backward, residual=True)
    check(problem, best(problem), place, x=spread, weight=flipped, residual=flipped)


@each_kind
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_a_mean_of_1000_with_a_spread_of_1(kind, dtype):
    x = normal(3, 1003, dtype=dtype, mean=1000.0)
    assert_right(kind, x, FUNCTIONS[kind](x))


def test_minus_infinity_gets_no_weight_and_nan_stays_in_its_row():
    x = normal(4, 3000)
    x[0, :2900], x[1], x[2, 7] = -np.inf, -np.inf, np.nan
    y = wl.softmax(x)
    assert not y[0, :2900].any() and np.isnan(y[1:3]).all()
    assert_right(Softmax, x[::3], y[::3])


@each_kind
@pytest.mark.parametrize("shape", [(40,), (2, 3, 4, 40), (0, 40), (3, 0)])
def test_any_rank_and_empty_arrays(kind, shape):
    x = normal(*shape)
    y = FUNCTIONS[kind](x)
    assert y.shape == shape
    if x.size:
        assert_right(kind, x, y)


def test_the_heads_of_a_fused_projection_take_one_launch():
    q = normal(7, 3, 4, 32)[:, 0]
    assert calls.request_of(wl.rms_norm, q).repeats == 1
    assert_right(RmsNorm, q, wl.rms_norm(q))
    scattered = normal(3, 4, 5, 16)[:2, :3, :4]
    assert_right(RmsNorm, scattered, wl.rms_norm(scattered))


@pytest.mark.parametrize("function", [wl.rms_norm, wl.layer_norm])
def test_a_residual_gives_the_norm_of_the_rounded_sum(function):
    x, residual = normal(2, 5, 72, dtype=ml_dtypes.bfloat16)
    weight = normal(72)
    y, total = function(x, weight, residual=residual)
    assert np.array_equal(total, x + residual) and np.array_equal(y, function(total, weight))


X = np.zeros((2, 8), np.float32)
REFUSALS = {
    "no dimensions": lambda: wl.softmax(np.zeros((), np.float32)),
    "up to 262,144 elements, not 262,145": lambda: wl.softmax(np.zeros(MAX_WIDTH + 1, np.float16)),
    r"`weight` has shape \(2,\).* \(8,\)": lambda: wl.rms_norm(X, X[:, 0]),
    r"`residual` has shape \(8,\)": lambda: wl.layer_norm(X, residual=X[0]),
    "`residual` is float16": lambda: wl.rms_norm(X, residual=X.astype(np.float16)),
    "`eps` must be .* not -1": lambda: wl.rms_norm(X, eps=-1),
    "`eps` must be .* not None": lambda: wl.layer_norm(X, eps=None),
    "float8_e4m3fn is not supported": lambda: wl.softmax(X.astype(ml_dtypes.float8_e4m3fn)),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_wrong_call_is_refused_with_its_cause(message):
    with pytest.raises(wl.Error, match=message):
        REFUSALS[message]()


@pytest.mark.parametrize("problem", [LayerNorm(40, 50257), RmsNorm(3000, 776)], ids=str)
def test_some_candidate_builds_even_if_it_spills(problem):
    configs = families.candidates(problem, H100)
    plans = [families.plan(problem, config, problem.operands(), H100) for config in configs]
    assert any(plan.steps[0].recipe.may_spill for plan in plans)


def test_the_widest_unaligned_gradient_builds():
    problem = LayerNorm(8, MAX_WIDTH - 1, backward=True, residual=True)
    calls.precompile(problem, best(problem), H100)
    assert best(problem).as_dict()["cluster"] == 16


def test_a_card_without_clusters_takes_what_one_block_holds():
    assert families.candidates(LayerNorm(64, 32768), GPUS["A100"])
    assert not families.candidates(LayerNorm(64, MAX_WIDTH), GPUS["A100"])
