import math

import ml_dtypes
import numpy as np
import pytest
from plans import Memory, everywhere

from warploom import isa, lang
from warploom.ir.dtypes import bf16, f16, f32
from warploom.kernels import Recipe, Step, Strided
from warploom.kernels.epilogue import Epilogue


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
        y[i] = epilogue.gradient(1.0, x[i]) if epilogue.backward else epilogue(x[i])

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
