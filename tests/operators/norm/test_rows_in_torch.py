"""Gradients, autocast and compilation of the row operators."""

import pytest

import warploom as wl

torch = pytest.importorskip("torch")
wt = pytest.importorskip("warploom.torch")
F = torch.nn.functional

from exact import device, seeded  # noqa: E402, F401

WIDTH = 72
PAIRS = {
    "softmax": (lambda m, x, r, w, b: m.softmax(x), lambda x, r, w, b: x.softmax(-1)),
    "rms_norm": (
        lambda m, x, r, w, b: m.rms_norm(x, w),
        lambda x, r, w, b: F.rms_norm(x, [WIDTH], w, 1e-6),
    ),
    "bare layer_norm": (
        lambda m, x, r, w, b: m.layer_norm(x),
        lambda x, r, w, b: F.layer_norm(x, [WIDTH]),
    ),
    "layer_norm of a sum": (
        lambda m, x, r, w, b: torch.mul(*m.layer_norm(x, w, b, 0.1, residual=r)),
        lambda x, r, w, b: F.layer_norm(x + r, [WIDTH], w, b, 0.1) * (x + r),
    ),
    "only the sum": (
        lambda m, x, r, w, b: m.rms_norm(x, w, residual=r)[1],
        lambda x, r, w, b: x + r,
    ),
}


def operands(device, rows=5):  # noqa: F811
    shapes = (3, rows, WIDTH), (3, rows, WIDTH), (WIDTH,), (WIDTH,)
    return [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


def with_gradients(function, inputs):
    result = function(*inputs)
    slope = torch.linspace(-1, 2, result.numel(), device=result.device).view(result.shape)
    wanted = [x for x in inputs if x.requires_grad]
    return result, *torch.autograd.grad(result, wanted, slope, materialize_grads=True)


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize("module", [wl, wt], ids=["wl", "wt"])
def test_results_and_gradients_are_pytorchs(device, module, name):  # noqa: F811
    (ours, theirs), inputs = PAIRS[name], operands(device)
    found = with_gradients(lambda *xs: ours(module, *xs), inputs)
    torch.testing.assert_close(found, with_gradients(theirs, inputs), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("rows", [0, 5])
def test_a_frozen_weight_and_no_rows(device, rows):  # noqa: F811
    (ours, theirs), inputs = PAIRS["layer_norm of a sum"], operands(device, rows)
    inputs[2].requires_grad_(False)
    found = with_gradients(lambda *xs: ours(wt, *xs), inputs)
    torch.testing.assert_close(found, with_gradients(theirs, inputs), atol=2e-5, rtol=1e-4)


def test_a_compiled_step_is_one_graph_for_any_row_count(device):  # noqa: F811
    ours, theirs = PAIRS["layer_norm of a sum"]

    def step(*xs):
        return wt.softmax(ours(wt, *xs))

    compiled = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows in 5, 7:
        inputs = operands(device, rows)
        expected = with_gradients(lambda *xs: theirs(*xs).softmax(-1), inputs)
        torch.testing.assert_close(with_gradients(compiled, inputs), expected, atol=2e-5, rtol=1e-4)


def test_types_are_those_of_pytorchs_operators_under_autocast(device):  # noqa: F811
    x, residual, weight, _ = operands(device)
    x = x.bfloat16()
    with torch.autocast(device, torch.bfloat16):
        assert wt.softmax(x).dtype == F.softmax(x, -1).dtype
        assert wt.layer_norm(x, weight).dtype == F.layer_norm(x, [WIDTH], weight).dtype
        assert wt.rms_norm(x).dtype == F.rms_norm(x, [WIDTH]).dtype
        assert wt.rms_norm(x, residual=residual)[1].dtype == (x + residual).dtype


def test_a_second_derivative_is_refused():
    x, *_ = operands("cpu")
    with pytest.raises(wl.Error, match="no second derivative"):
        torch.autograd.grad(wt.rms_norm(x).sum(), x, create_graph=True)


def test_the_custom_operators_pass_opcheck():
    x, residual, weight, bias = operands("cpu", rows=2)
    tests = ("test_schema", "test_faketensor", "test_autograd_registration")
    torch.library.opcheck(torch.ops.warploom.softmax, (x.mT,), test_utils=tests)
    torch.library.opcheck(
        torch.ops.warploom.add_layer_norm, (x, residual, weight, bias), test_utils=tests
    )


def test_both_passes_are_recorded_on_meta():
    x = torch.empty(4, WIDTH, device="meta", requires_grad=True)
    with wt.record() as recording:
        wt.rms_norm(x).sum().backward()
    assert [(p.op, p.backward) for p in recording.counts] == [
        ("rms_norm", False),
        ("rms_norm", True),
    ]
