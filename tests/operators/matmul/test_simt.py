"""The plain and fma families, which share a kernel."""

from dataclasses import replace

import numpy as np
import pytest
from plans import Memory, check, everywhere, filled, flipped, spread

import warploom as wl
from warploom.ir.dtypes import bf16, e4m3, e5m2, f16, f32, i32
from warploom.library import H100, Config, Plan, Strided, families
from warploom.library.reference import reference
from warploom.operators.conv.problem import Conv2d
from warploom.operators.matmul.kernels import simt
from warploom.operators.matmul.problem import Matmul
from warploom.tile.formulas import trace_epilogue

SMALL = {"rows": 16, "columns": 16, "depth": 32, "slices": 4}
PLAIN, FMA = Config.of("plain", **SMALL), Config.of("fma", stages=3, **SMALL)
FLOATS = {"a": f32, "b": f32, "out": f32}


def split(config, count):
    return Config.of(config.family, **config.as_dict(), split_k=count)


@everywhere
@pytest.mark.parametrize(
    "problem",
    [
        Matmul(17, 19, 33, batch=2, bias=True, residual=True, activation="gelu"),
        Matmul(9, 20, 40, a=f16, b=f16, out=f32, trans_a=True, trans_b=False, activation="silu"),
        Matmul(9, 38, 20, bias=True, activation="swiglu"),
        Matmul(16, 16, 48, a=e4m3, b=e5m2, out=e4m3, scale_a="row", scale_b="row"),
        Matmul(3, 130, 130, a=e4m3, b=e4m3, scale_a="block", scale_b="block"),
        Matmul(5, 7, 0, bias=True, activation="relu"),
        Conv2d(2, (5, 6), 3, 5, (3, 2), (2, 1), (1, 2), (1, 2), bias=True, residual=True),
        Conv2d(1, (5, 5), 6, 9, (2, 2), groups=3, channels_last=False, extra_padding=(1, 1)),
    ],
    ids=str,
)
def test_the_plain_family_serves_every_kind_of_problem(problem, place):
    check(problem, PLAIN, place)


@everywhere
@pytest.mark.parametrize("config", [PLAIN, FMA], ids=str)
def test_any_strides_are_followed(config, place):
    problem = Matmul(10, 12, 20, batch=2, bias=True, residual=True, unaligned="abd", **FLOATS)

    def broadcast(c):
        return replace(c, strides=(0, 0, 1))

    check(problem, config, place, a=spread, b=flipped, c=broadcast, d=spread, bias=flipped)


@everywhere
def test_a_users_function_follows_the_activation(place):
    text = trace_epilogue(lambda x: wl.select(x > 0.5, x * x, 3 - x))
    problem = Matmul(8, 8, 16, activation="relu", epilogue=text)
    check(problem, PLAIN, place, epilogue=lambda x: np.where(x > 0.5, x * x, 3 - x))


@everywhere
@pytest.mark.parametrize("trans_a", [False, True])
@pytest.mark.parametrize("trans_b", [False, True])
@pytest.mark.parametrize("unaligned", ["", "abd"])
def test_float32_panels_come_in_any_layout(trans_a, trans_b, unaligned, place):
    layout = {"trans_a": trans_a, "trans_b": trans_b, "unaligned": unaligned}
    check(Matmul(18, 13, 131, **layout, **FLOATS), FMA, place)


@everywhere
@pytest.mark.parametrize("n", [24, 22])
def test_gates_and_values_pair_up_in_a_row_major_b(n, place):
    problem = Matmul(5, n, 40, trans_b=False, activation="swiglu", unaligned="", **FLOATS)
    check(problem, FMA, place)


@everywhere
@pytest.mark.parametrize("count", [2, 3, 7])
def test_splits_add_up_even_when_some_are_empty(count, place):
    problem = Matmul(7, 12, 100, batch=2, bias=True, activation="swiglu", **FLOATS)
    check(problem, split(FMA, count), place)
    check(Conv2d(1, (4, 4), 8, 4, (3, 3), bias=True), split(PLAIN, count), place)


def test_a_large_register_tile_is_right():
    config = Config.of("fma", rows=32, columns=64, depth=8, thread_rows=8, thread_columns=8)
    check(Matmul(33, 60, 20, trans_b=False, **FLOATS), config, "sim")


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["fma", "plain"])
def test_every_tiling_is_right_and_gives_the_same_bits_again(family):
    problem = Matmul(150, 140, 700, trans_b=False, **FLOATS)
    for config in families.candidates(problem, H100, split_k=3):
        if config.family == family:
            first, again = (check(problem, config, "gpu") for _ in range(2))
            np.testing.assert_array_equal(first, again)


@pytest.mark.gpu
def test_over_65535_batches_are_all_computed():
    check(Matmul(2, 3, 4, batch=65537, a=bf16, b=bf16), PLAIN, "gpu")


@everywhere
@pytest.mark.parametrize("raised", [None, 0, 299])
def test_a_guarded_product_runs_only_if_a_flag_is_set(raised, place):
    problem = Matmul(20, 9, 12, bias=True, **FLOATS)
    operands, flags = problem.operands(), Strided.packed("flags", i32, 300)
    memory = filled(problem, operands, Plan((), {"flags": 1200}))
    memory[flags][...] = np.arange(300) == raised

    memory.run([simt.guarded(problem, operands, flags, H100)], place, alpha=1.0)

    arrays = {name: memory[array] for name, array in operands.items()}
    if raised is None:
        assert np.isnan(arrays["d"]).all()
    else:
        assert reference(problem, arrays)["d"].compare(arrays["d"]).fault is None


@everywhere
def test_c_may_be_the_output(place):
    problem = Matmul(9, 10, 70, residual=True, **FLOATS)
    operands = problem.operands()
    operands["c"] = operands["d"]
    plan = families.plan(problem, split(FMA, 2), operands, H100)
    memory = Memory(operands.values(), plan.scratch_bytes)
    memory[operands["a"]][...], memory[operands["b"]][...], memory[operands["c"]][...] = 1, 2, 5

    memory.run(plan.steps, place, alpha=1.0, beta=3.0)

    assert (memory[operands["d"]] == 2 * 70 + 15).all()


@everywhere
@pytest.mark.parametrize(("count", "n"), [(7, 8), (30, 10), (131, 16)])
def test_many_splits_of_few_outputs_are_added_by_several_threads(count, n, place):
    config = Config.of("fma", rows=16, columns=32, depth=8, split_k=count)
    check(Matmul(3, n, 8 * count, bias=True, activation="swiglu", **FLOATS), config, place)
