import math

import ml_dtypes
import numpy as np
import pytest
from plans import Memory, everywhere

from warploom import isa, lang
from warploom.ir.dtypes import bf16, e4m3, e5m2, f16, f32
from warploom.library import H100, Config, Recipe, Step, Strided, families
from warploom.operators.conv.problem import Conv2d
from warploom.operators.dot.problem import Dot
from warploom.operators.matmul.problem import Matmul
from warploom.tile.epilogue import Epilogue
from warploom.tile.formulas import trace_epilogue


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


EXACT = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    "silu": lambda x: x * sigmoid(x),
}


def build(epilogue):
    @lang.kernel
    def finish(x, y):
        isa.launch(x.shape[0] // 1024, threads=1024)
        i = isa.block_index() * 1024 + isa.thread_index()
        y[i] = epilogue(1.0, c=x[i]) if epilogue.backward else epilogue(x[i])

    return finish.trace(lang.tensor(f32, "n"), lang.tensor(f32, "n"))


def unrounded(epilogue, values, place):
    x, y = (Strided.packed(name, f32, len(values)) for name in "xy")
    memory = Memory([x, y])
    memory[x][...] = values
    memory.run([Step(Recipe(build, (epilogue,)), (x, y))], place)
    return memory[y].astype(np.float64)


@everywhere
@pytest.mark.parametrize("out", [bf16, f16, f32], ids=str)
@pytest.mark.parametrize("name", EXACT)
def test_an_activation_errs_by_less_than_its_outputs_rounding(name, out, place):
    far = np.geomspace(1e-30, 3e38, 256)
    x = np.concatenate([np.linspace(-12, 12, 1536), far, -far]).astype(np.float32).astype(float)
    exact, roundoff = EXACT[name](x), float(ml_dtypes.finfo(out.numpy).eps) / 2

    error = abs(unrounded(Epilogue(out, name), x, place) - exact)

    # Far to the left the result is nearly 0, and PyTorch's own float32 GELU is good to this floor.
    relative = 16 * roundoff if out == f32 else roundoff / 3
    assert (error <= relative * abs(exact) + 2**-22 * np.minimum(abs(x), 8)).all()


@everywhere
@pytest.mark.parametrize("out", [bf16, f16, f32], ids=str)
@pytest.mark.parametrize("name", ["gelu", "gelu_tanh", "silu"])
def test_a_slope_errs_by_less_than_its_outputs_rounding(name, out, place):
    far = np.geomspace(1e-30, 1e18, 256)
    x = np.concatenate([np.linspace(-12, 12, 1535), far, -far, [np.nan]]).astype(np.float32)
    nudge = 1e-5 * np.maximum(abs(x.astype(float)), 1)
    with np.errstate(invalid="ignore"):
        exact = (EXACT[name](x + nudge) - EXACT[name](x - nudge)) / (2 * nudge)
    roundoff = float(ml_dtypes.finfo(out.numpy).eps) / 2

    found = unrounded(Epilogue(out, name, training="backward"), x, place)

    # A slope passes through 0, so its error is measured against the usual one, of 1.
    np.testing.assert_allclose(found, exact, rtol=0, atol=max(roundoff / 8, 2**-18))


@everywhere
@pytest.mark.parametrize("out", [bf16, f32], ids=str)
@pytest.mark.parametrize("name", EXACT)
def test_an_activation_keeps_nan_zero_and_infinity(name, out, place):
    x = np.resize([np.nan, 0, np.inf], 1024)
    np.testing.assert_array_equal(unrounded(Epilogue(out, name), x, place), x)


@everywhere
@pytest.mark.parametrize(
    ("problem", "config"),
    [
        (Matmul(4, 16, 16, out=e4m3), Config.of("wgmma", tile_m=64, tile_n=16)),
        (Matmul(4, 16, 16, out=e5m2), Config.of("thin", warps=2, unroll=1)),
        (Matmul(4, 16, 16, out=e4m3), Config.of("mma")),
        (Matmul(4, 16, 32, out=e5m2), Config.of("plain", split_k=2)),
        (Conv2d(4, (1, 1), 2, 2, (1, 1), groups=2, out=e4m3), Config.of("depthwise", channels=1)),
        (Dot(4, 16, out=e5m2), Config.of("dot")),
    ],
    ids=lambda value: getattr(value, "family", ""),
)
def test_an_fp8_output_saturates_only_finite_sums(problem, config, place):
    operands = problem.operands()
    plan = families.plan(problem, config, operands, H100)
    memory = Memory(operands.values(), plan.scratch_bytes)
    left, right, d = (memory[array] for array in operands.values())
    right[...] = 1
    rows = np.squeeze(left)
    rows[...] = np.array([np.inf, -np.inf, 1e9, -1e9])[:, None]

    memory.run(plan.steps, place, alpha=1.0)

    found, most = d.astype(np.float32).reshape(4, -1), float(ml_dtypes.finfo(d.dtype).max)
    assert np.isnan(found[:2]).all()
    assert (found[2] == most).all() and (found[3] == -most).all()


def test_a_formula_is_costed_by_its_distinct_operations():
    def instructions(function):
        return Epilogue(bf16, formula=trace_epilogue(function)).instructions

    assert instructions(lambda x: x * 3.0 + 1.0) == 2
    assert instructions(lambda x: lang.exp(x) * lang.exp(x)) == instructions(lang.exp) + 1
    assert instructions(lang.erf) > instructions(isa.fast_exp2) > instructions(abs)
