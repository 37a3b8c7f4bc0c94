"""Any configuration that `estimate` accepts is right, on operands of any strides."""

import random
from dataclasses import replace

import pytest
from plans import check, everywhere, flipped, spread

from warploom.errors import Error
from warploom.ir.dtypes import bf16, e4m3, e5m2, f16, f32
from warploom.library import ACTIVATIONS, H100, Config, Strided, families
from warploom.operators.conv.problem import Conv2d
from warploom.operators.dot.problem import Dot
from warploom.operators.matmul.problem import Matmul

TYPES = [(bf16, bf16), (bf16, bf16), (f16, f16), (f32, f32), (e4m3, e4m3), (e5m2, e4m3)]
SCALES = ["none", "none", "tensor", "row"]


def size(rng, most):
    """Often a whole number of vectors, and otherwise ragged."""
    n = rng.randint(1, rng.choice([20, most, most]))
    return n + -n % rng.choice([1, 8, 16, 16])


def chance(rng, share):
    return rng.random() < share


def ending(rng, inputs, activations):
    activation = rng.choice([None, rng.choice(activations)])
    return {
        "out": rng.choice([bf16, bf16, f16, f32, f32, e4m3 if inputs.is_fp8 else inputs]),
        "bias": chance(rng, 0.4),
        "activation": activation,
        "residual": activation != "swiglu" and chance(rng, 0.4),
    }


def matmul(rng, **fixed):
    a, b = rng.choice(TYPES)
    scales = ["block"] * 2 if a.is_fp8 and chance(rng, 0.3) else rng.choices(SCALES, k=2)
    n, rest = size(rng, 300), ending(rng, a, [*ACTIVATIONS, "swiglu", "swiglu", "swiglu"])
    drawn = {
        "m": size(rng, 300), "n": n + n % 2 * (rest["activation"] == "swiglu"), "k": size(rng, 700),
        "batch": rng.choice([1, 1, 2, 3]), "a": a, "b": b, "trans_a": chance(rng, 0.3),
        "trans_b": chance(rng, 0.6), "scale_a": scales[0], "scale_b": scales[1],
        "fast_accumulate": a.is_fp8 and chance(rng, 0.3), **rest,
    }  # fmt: skip
    return Matmul(**drawn | fixed)


def conv2d(rng):
    def pair(*choices):
        return tuple(rng.choices(choices, k=2))

    groups, dtype = rng.choice([1, 1, 1, 2, 3]), rng.choice([bf16, f16, e4m3])
    return Conv2d(
        rng.randint(1, 3), pair(*range(1, 14)), groups * size(rng, 80), groups * size(rng, 80),
        pair(1, 1, 2, 3), pair(1, 1, 2, 3), pair(0, 1, 2), pair(1, 1, 2), groups, dtype,
        channels_last=chance(rng, 0.8), extra_padding=pair(0, 0, 1),
        **ending(rng, dtype, ACTIVATIONS),
    )  # fmt: skip


def wgmma(rng):
    problem = conv2d(rng) if chance(rng, 0.25) else matmul(rng)
    split = rng.choice([2, 3, 4, 5, 6, 7, 8, 12])
    order = rng.choice([
        {}, {"pingpong": True}, {"stream_k": True}, {"split_k": split},
        {"split_k": split, "cluster_k": rng.randint(1, 3)},
    ])  # fmt: skip
    choices = {
        "tile_m": [64, 64, 128, 128, 192, 256],
        "tile_n": [*range(8, 257, 8), *[16, 32, 64, 128] * 4],
        "tile_k": [0, 0, 0, 16, 32, 64, 128, 256, 512],
        "stages": [1, 2, 3, 4, 5],
        "consumers": [0, 0, 0, 1, 2, 3],
        "cluster_m": [1, 1, 1, 2, 2, 3, 4, 5],
        "cluster_n": [1, 1, 1, 2, 2, 3, 4, 7],
        "group": [1, 2, 3, 8],
        "per_sm": [1, 1, 1, 2],
        "prefetch": [0, 1, 3],
        "lead": [0, 2],
        "realign": ["", "", "", "a", "b", "ab"],
        **dict.fromkeys(("policy_a", "policy_b", "policy_d"), ("", "", "evict_first")),
    }
    shares = {"swap": 0.35, "direct": 0.15, "whole_rows": 0.3, "scheduled": 0.3}
    flags = {name: chance(rng, share) for name, share in shares.items()}
    values = {name: rng.choice(each) for name, each in choices.items()}
    return problem, Config.of("wgmma", **values, **flags, **order)


def thin(rng):
    k = 16 * rng.randint(1, 90)
    problem = matmul(rng, m=rng.randint(1, 16), k=k, trans_a=False, trans_b=True)
    return problem, Config.of(
        "thin", columns=rng.randrange(8, 65, 8), warps=2 << rng.randrange(4),
        unroll=1 << rng.randrange(4), prefetch=rng.choice([0, 200, 4096]),
    )  # fmt: skip


def dot(rng):
    a, b = rng.choice(TYPES)
    out, scales = rng.choice([f32, bf16]), rng.choices(SCALES, k=2)
    return Dot(size(rng, 40), size(rng, 5000), a, b, out, *scales), Config.of(
        "dot", lanes=1 << rng.randrange(10), unroll=1 << rng.randrange(4),
        threads=64 << rng.randrange(4), split_k=rng.choice([1, 1, 2, 7, 40]), mma=chance(rng, 0.5),
    )  # fmt: skip


def accepted(rng, draw):
    """A problem, a configuration that serves it, and a card so small that blocks take turns."""
    gpu = replace(H100, sms=rng.choice([2, 3, 5, 8, 12]))
    while True:
        try:
            problem, config = draw(rng)
            families.estimate(problem, config, gpu)
        except Error:
            continue
        return problem, config, gpu


def repeated(array):
    return replace(array, strides=(0, *array.strides[1:]))


def by_columns(array):
    """With its last two axes stored in the other order."""
    *outer, rows, columns = array.shape
    order = (*range(len(outer)), len(outer) + 1, len(outer))
    return Strided.packed(array.base, array.dtype, *outer, columns, rows).permuted(*order)


def other_storage(rng, problem, config):
    """Changes to some operands. A caller's problem says when the factors are not as TMA wants."""
    changes = {}
    for name, array in problem.operands().items():
        ways = [spread, flipped, *[by_columns] * (len(array.shape) > 1 and any(array.strides))]
        ways = [] if config.family == "thin" and name in "ab" else ways
        if name != "d" and chance(rng, 0.15):
            changes[name] = repeated
        elif ways and chance(rng, 0.15):
            changes[name] = rng.choice(ways)
    return changes


@everywhere
@pytest.mark.parametrize(
    ("draw", "seed"), [(draw, seed) for draw in (wgmma, thin, dot) for seed in range(4)]
)
def test_an_accepted_configuration_is_right(draw, seed, place):
    rng = random.Random(seed)
    for _ in range(3):  # one that spills is refused when it is compiled, and never runs
        problem, config, gpu = accepted(rng, draw)
        try:
            check(problem, config, place, gpu, **other_storage(rng, problem, config))
        except Error as error:
            assert "spills" in str(error)
        else:
            return
    pytest.fail("every configuration spilled")


@everywhere
@pytest.mark.parametrize(
    ("settings", "changes"),
    [
        ({"tile_m": 256, "tile_n": 192}, {"c": lambda c: replace(c, dtype=f32)}),
        ({"tile_m": 256, "tile_n": 192}, {"c": lambda c: replace(c, strides=(0, 0, 1))}),
        ({"whole_rows": True}, {"d": by_columns}),
    ],
)
def test_a_configuration_serves_operands_that_the_problem_does_not_describe(
    settings, changes, place
):
    config = Config.of("wgmma", stages=2, **settings)
    check(Matmul(72, 200, 64, residual=True), config, place, **changes)
