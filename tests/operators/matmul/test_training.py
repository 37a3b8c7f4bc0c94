"""The two passes of a training step, on each family and each way out of the wgmma kernel."""

import pytest
from plans import check, everywhere, spread

import warploom as wl
from warploom.library import Config
from warploom.operators.matmul.problem import Matmul

F32 = {"a": wl.f32, "b": wl.f32, "out": wl.f32}


def wgmma(**parameters):
    return Config.of("wgmma", **parameters)


CASES = {
    "wide": ((200, 272, 72), {"batch": 2}, wgmma(tile_n=256, cluster_m=2)),
    "ping-pong": ((700, 400, 72), {}, wgmma(tile_n=152, pingpong=True)),
    "swapped": ((72, 272, 72), {"activation": "gelu"}, wgmma(tile_n=40, swap=True)),
    "unaligned": ((131, 133, 40), {"activation": "silu"}, wgmma()),
    "direct": ((5, 72, 200), {}, wgmma(tile_m=64, tile_n=8, swap=True, direct=True)),
    "cluster split": ((200, 136, 200), {}, wgmma(split_k=2)),
    "slices": ((70, 88, 400), {}, wgmma(split_k=3, cluster_k=1)),
    "stream-K": ((100, 104, 400), {}, wgmma(stream_k=True)),
    "pieces": ((70, 88, 40), F32, wgmma(tile_m=64, tile_n=64)),
    "thin": ((5, 72, 256), {}, Config("thin")),
    "mma": ((70, 88, 72), {}, Config("mma")),
    "fma": ((33, 40, 24), F32 | {"activation": "gelu"}, Config("fma")),
    "plain": ((33, 41, 25), {}, Config("plain")),
}

passes = pytest.mark.parametrize("training", ["forward", "backward"])


@everywhere
@passes
@pytest.mark.parametrize("name", CASES)
def test_each_kernel_serves_both_passes(name, training, place):
    sizes, fields, config = CASES[name]
    fields = {"bias": True, "activation": "gelu_tanh", "training": training} | fields
    check(Matmul(*sizes, **fields), config, place)


@everywhere
@pytest.mark.parametrize("training, role", [("forward", "z"), ("backward", "c")])
def test_the_argument_need_not_lie_as_the_result_does(training, role, place):
    problem = Matmul(70, 88, 72, activation="silu", training=training)
    check(problem, wgmma(), place, **{role: spread})


@pytest.mark.parametrize(
    "fields, cause",
    [
        ({"training": "both"}, "not one of"),
        ({"activation": "relu"}, "needs one of gelu"),
        ({"residual": True}, "takes no residual"),
        ({"out": wl.e4m3}, "FP8 output"),
    ],
)
def test_what_training_cannot_have_is_refused(fields, cause):
    with pytest.raises(wl.Error, match=cause):
        Matmul(8, 8, 8, **{"activation": "gelu", "training": "forward"} | fields)
