from dataclasses import replace

import pytest
from plans import check, everywhere, flipped, spread

import warploom as wl
from warploom.calls.programs import load
from warploom.ir.dtypes import bf16, e4m3, e5m2, f16, f32
from warploom.library import GPUS, H100, Config, families
from warploom.operators.dot.problem import Dot


def dot(**parameters):
    return Config.of("dot", **parameters)


@everywhere
@pytest.mark.parametrize(
    ("problem", "config"),
    [
        (Dot(9, 1024, f16, f16), dot()),
        (Dot(70, 128, bf16, bf16, bf16), dot(lanes=4, unroll=4, threads=128)),
        (Dot(3, 1200, e4m3, e5m2, scale_a="row", scale_b="tensor"), dot(lanes=128, unroll=1)),
        (Dot(3, 1023, e4m3, e4m3, unaligned=""), dot(lanes=2, unroll=8, threads=64)),
        (Dot(5, 333, f16, f16), dot(unroll=2)),
        (Dot(17, 131, e4m3, e4m3), dot(lanes=4, unroll=2, threads=64, split_k=2)),
        (Dot(5, 33, f16, f16), dot(unroll=2)),
        (Dot(5, 256, f32, f32, unaligned="b"), dot()),
        (Dot(2, 5003, f32, f32, scale_b="row", unaligned=""), dot(lanes=64, split_k=3)),
        (Dot(2, 40, f16, f16), dot(threads=64, split_k=7)),
        (Dot(4, 0, f16, f16), dot()),
        (Dot(9, 1200, f16, f16), dot(mma=True)),
        (Dot(70, 333, e4m3, e5m2), dot(mma=True, lanes=4, unroll=2, threads=64)),
        (Dot(1, 1, e5m2, e5m2, f16), dot(lanes=1, unroll=1, threads=64)),
    ],
    ids=str,
)
def test_rows_of_any_length_and_alignment_are_summed_whole(problem, config, place):
    check(problem, config, place)


@everywhere
def test_operands_may_be_strided_reversed_or_broadcast(place):
    problem = Dot(6, 200, f16, f16, unaligned="ab")
    check(problem, dot(), place, a=spread, b=flipped, d=spread)
    check(Dot(6, 200, f16, f16), dot(), place, b=lambda b: replace(b, strides=(0, 1)))


@pytest.mark.gpu
@pytest.mark.parametrize("problem", [Dot(1000, 520, e4m3, e4m3), Dot(3, 300001, f16, f16)], ids=str)
def test_the_best_candidates_are_right(problem):
    for config in families.candidates(problem, H100)[:5]:
        check(problem, config, "gpu")


def test_few_long_rows_are_split_to_fill_the_card():
    best = families.candidates(Dot(8, 1 << 22, f16, f16), H100)[0].as_dict()
    assert 8 * best["split_k"] >= H100.sms - 8
    assert families.candidates(Dot(32768, 4096), H100)[0].as_dict()["split_k"] == 1


def test_fp8_is_loaded_wide_and_converted_in_pairs():
    problem = Dot(64, 4096, e4m3, e4m3)
    (step,) = families.plan(problem, dot(), problem.operands(), H100).steps
    ptx = load(step.recipe, H100).ptx
    assert "ld.global.v4.b32" in ptx and ptx.count("cvt.rn.f16x2.e4m3x2") >= 64


def test_an_older_card_gets_no_dependent_launch():
    problem, gpu = Dot(64, 4096), GPUS["A100"]
    (step,) = families.plan(problem, dot(), problem.operands(), gpu).steps
    assert not load(step.recipe, gpu).launch.dependent
    with pytest.raises(wl.TargetError, match="FP8 needs sm_89"):
        families.candidates(Dot(64, 4096, e4m3, e4m3), gpu)
