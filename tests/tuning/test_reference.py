"""The reference agrees with an independent one, and its check fails on each kind of fault."""

import numpy as np
import pytest

from warploom.errors import Error
from warploom.ir.dtypes import e4m3, e5m2, f16, f32
from warploom.library.reference import reference
from warploom.operators.conv.problem import Conv2d
from warploom.operators.dot.problem import Dot
from warploom.operators.matmul.problem import Matmul
from warploom.tuning.operands import host_operands, rotating_operands

torch = pytest.importorskip("torch")
F = torch.nn.functional


def wide(operands):
    return {name: torch.from_numpy(x.astype(np.float64)) for name, x in operands.items()}


def honest(problem, operands):
    """What a sound kernel writes: float32 sums, rounded once."""
    a, b = (operands[name].astype(np.float32) for name in "ab")
    return (a @ b).astype(problem.out.numpy)


@pytest.mark.parametrize(
    ("activation", "function"),
    [
        ("relu", F.relu),
        ("gelu", F.gelu),
        ("gelu_tanh", lambda x: F.gelu(x, approximate="tanh")),
        ("silu", F.silu),
    ],
)
def test_addends_come_before_the_activation(activation, function):
    problem = Matmul(5, 9, 17, 2, out=f32, bias=True, residual=True, activation=activation)
    operands = host_operands(problem)
    x = wide(operands)

    found = reference(problem, operands, alpha=0.5, beta=-2)["d"].values

    expected = function(0.5 * x["a"] @ x["b"] - 2 * x["c"] + x["bias"])
    np.testing.assert_allclose(found, expected, atol=1e-12)


def test_swiglu_gates_the_second_half_by_the_first():
    problem = Matmul(3, 16, 8, out=f32, activation="swiglu")
    operands = host_operands(problem)
    x = wide(operands)
    product = x["a"] @ x["b"]

    found = reference(problem, operands)["d"].values

    np.testing.assert_allclose(found, F.silu(product[..., :8]) * product[..., 8:], atol=1e-12)


def test_block_scales_cover_ragged_blocks():
    problem = Matmul(3, 130, 200, a=e4m3, b=e5m2, out=f32, scale_a="block", scale_b="block")
    operands = host_operands(problem)
    x = wide(operands)
    a = x["a"] * x["scale_a"].repeat_interleave(128, 2)[..., :200]
    b = x["b"] * x["scale_b"].repeat_interleave(128, 1).repeat_interleave(128, 2)[:, :200, :130]

    np.testing.assert_allclose(reference(problem, operands)["d"].values, a @ b, atol=1e-12)


@pytest.mark.parametrize("channels_last", [True, False])
def test_convolution_has_pytorchs_geometry(channels_last):
    geometry = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2), "groups": 2}
    problem = Conv2d(2, (9, 8), 4, 6, (3, 2), out=f32, channels_last=channels_last, **geometry)
    operands = host_operands(problem)
    x, w = (wide(operands)[name].permute(0, 3, 1, 2) for name in "xw")

    found = reference(problem, operands)["d"].values

    np.testing.assert_allclose(found, F.conv2d(x, w, **geometry).permute(0, 2, 3, 1), atol=1e-12)


def test_dot_applies_both_scales():
    problem = Dot(5, 33, scale_a="row", scale_b="tensor")
    operands = host_operands(problem)
    x = wide(operands)

    expected = torch.linalg.vecdot(x["a"], x["b"]) * x["scale_a"] * x["scale_b"]
    np.testing.assert_allclose(reference(problem, operands)["d"].values, expected, atol=1e-12)


@pytest.mark.parametrize(
    "problem", [Matmul(40, 48, 4096), Matmul(40, 48, 999, a=f32, b=f32, out=f32)]
)
def test_a_sound_result_passes_and_a_lost_term_fails(problem):
    operands = host_operands(problem)
    expected = reference(problem, operands)
    short = operands | {"a": operands["a"][..., :-1], "b": operands["b"][:, :-1]}

    assert expected["d"].compare(honest(problem, operands)).ok
    assert not expected["d"].compare(honest(problem, short)).ok


def test_tf32_is_not_float32():
    problem = Matmul(32, 32, 4096, a=f32, b=f32, out=f32)
    operands = host_operands(problem)
    rounded = {name: operands[name].astype(np.float16) for name in "ab"}  # TF32's 11 bits

    assert not reference(problem, operands)["d"].compare(honest(problem, rounded)).ok


def test_one_wrong_element_is_named():
    problem = Matmul(200, 304, 64, a=f16, b=f16, out=f16)
    operands = host_operands(problem)
    out = honest(problem, operands)
    out[0, 123, 45] += 0.01

    fault = reference(problem, operands)["d"].compare(out).fault

    assert "1 of 60800" in fault
    assert "[0, 123, 45]" in fault


@pytest.mark.parametrize("out", [f32, f16, e4m3])
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_right_answer_left_by_an_earlier_call_does_not_count(library, out):
    problem = Matmul(8, 16, 16, out=out)
    operands = (
        host_operands(problem) if library == "numpy" else rotating_operands(problem, "cpu")[0]
    )
    expected, d = reference(problem, operands), operands["d"]

    def write(rows):
        d[:, :rows] = expected["d"].values[:, :rows]

    assert expected.check(lambda: write(8), operands).ok
    assert "never written" in expected.check(lambda: write(4), operands).fault


@pytest.mark.parametrize("kept", [True, False])
def test_a_forward_pass_must_also_keep_the_activations_argument(kept):
    problem = Matmul(8, 16, 32, activation="silu", training="forward")
    operands = host_operands(problem)
    z = operands["a"].astype(float) @ operands["b"].astype(float)
    operands["z"][...] = z

    def run():
        operands["d"][...] = z / (1 + np.exp(-z))
        if kept:
            operands["z"][...] = z

    fault = reference(problem, operands).check(run, operands).fault
    assert fault is None if kept else "in `z`, 128 of 128 elements are wrong" in fault


def test_an_epilogue_needs_its_function():
    problem = Matmul(4, 8, 8, out=f32, epilogue="x * x")
    operands = host_operands(problem)
    x = wide(operands)

    with pytest.raises(Error, match="without that function"):
        reference(problem, operands)
    found = reference(problem, operands, epilogue=lambda x: x * x)["d"].values
    np.testing.assert_allclose(found, (x["a"] @ x["b"]) ** 2)
