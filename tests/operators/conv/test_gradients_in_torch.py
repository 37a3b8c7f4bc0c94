"""Transposed convolutions, and the gradients of convolutions, against PyTorch's."""

import copy

import numpy as np
import pytest

import warploom as wl

torch = pytest.importorskip("torch")
wt = pytest.importorskip("warploom.torch")
F = torch.nn.functional

from exact import BF16, F32, assert_exact, device, integers, problems, seeded  # noqa: E402, F401

TRANSPOSED = [
    {},
    {"stride": 2, "padding": 1, "output_padding": 1},
    {"stride": (3, 1), "padding": (0, 2), "groups": 2},
    {"stride": 2, "dilation": 3, "output_padding": 2, "padding": 3},
]


def last(x):
    return x.contiguous(memory_format=torch.channels_last)


def derivatives(function, inputs, slope, order=1):
    inputs = [x.detach().requires_grad_() for x in inputs]
    result = function(*inputs)
    found = torch.autograd.grad(result, inputs, slope.to(result.dtype), create_graph=order > 1)
    if order > 1:
        found = torch.autograd.grad(found[0].sum() + found[1].sum(), inputs[:2])
    return result, *found


def assert_like_pytorch(ours, theirs, inputs, order=1):
    slope = integers(inputs[0].device, *theirs(*inputs).shape, dtype=F32, low=-1, high=1)
    expected = derivatives(theirs, [x.double() for x in inputs], slope, order)
    for found, wanted in zip(derivatives(ours, inputs, slope, order), expected, strict=True):
        assert_exact(found, wanted)


@pytest.mark.parametrize("options", TRANSPOSED, ids=str)
def test_a_transposed_convolution_and_its_gradients(device, options):  # noqa: F811
    x, weight = last(integers(device, 2, 16, 5, 6)), integers(device, 16, 8, 3, 2)
    bias = integers(device, 8 * options.get("groups", 1))
    assert_like_pytorch(
        lambda *xs: wl.conv_transpose2d(*xs, **options),
        lambda *xs: F.conv_transpose2d(*xs, **options),
        [x, weight, bias],
    )


@pytest.mark.parametrize(("shape", "order"), [((2, 4, 8, 7), 2), ((4, 8, 7), 1), ((0, 4, 8, 7), 1)])
def test_a_convolutions_gradients_are_ours(device, problems, shape, order):  # noqa: F811
    inputs = [integers(device, *each, dtype=F32) for each in (shape, (6, 4, 3, 3), (6,))]
    options = {"stride": 2, "padding": 1}
    assert_like_pytorch(
        lambda *xs: wt.conv2d(*xs, **options), lambda *xs: F.conv2d(*xs, **options), inputs, order
    )
    assert {"conv2d_dgrad", "conv2d_wgrad"} <= {problem.op for problem in problems}


def test_record_counts_pytorchs_gradients():
    model = torch.nn.Conv2d(8, 16, 3, 2, 1, device="meta")
    with wt.record() as recording:
        model(torch.empty(2, 8, 10, 10, device="meta", requires_grad=True)).sum().backward()
    assert not recording.skipped
    assert [(p.op, p.size) for p in recording.counts] == [
        (op, (10, 10)) for op in ("conv2d", "conv2d_dgrad", "conv2d_wgrad")
    ]


def test_a_compiled_step_runs_its_gradients_on_our_kernels(device, problems):  # noqa: F811
    def step(x, weight, bias, up):
        return F.conv_transpose2d(F.conv2d(x, weight, bias, 2, 1), up, stride=2)

    shapes = (2, 8, 6, 6), (8, 8, 3, 3), (8,), (8, 8, 2, 2)
    inputs = [integers(device, *shape, low=0, high=1) for shape in shapes]
    slope = integers(device, 2, 8, 6, 6, low=-1, high=1)
    expected = derivatives(step, inputs, slope)
    torch.testing.assert_close(derivatives(wt.compile(step), inputs, slope), expected)
    ops = [problem.op for problem in problems]
    assert (ops.count("conv2d_dgrad"), ops.count("conv2d_wgrad")) == (2, 1)


X, W = np.zeros((1, 4, 5, 5), np.float16), np.zeros((4, 6, 3, 3), np.float16)
REFUSALS = {
    r"takes \[N, C, H, W\]": lambda: wl.conv_transpose2d(X, W[:3]),
    "less than the stride": lambda: wl.conv_transpose2d(X, W, stride=2, output_padding=2),
    "a result of -1x-1": lambda: wl.conv_transpose2d(X, W, padding=4),
    "each of the 12 output channels": lambda: wl.conv_transpose2d(X, W, W[0, :, 0, 0], groups=2),
    "groups=3 must divide": lambda: wl.conv_transpose2d(X, W, groups=3),
    "stride=0": lambda: wl.conv_transpose2d(X, W, stride=0),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_wrong_transposed_convolution_is_refused(message):
    with pytest.raises(wl.Error, match=message):
        REFUSALS[message]()


@pytest.mark.parametrize(("filters", "folded"), [(16, True), (12, False)])
def test_a_batch_norm_takes_its_moments_from_the_convolution(
    device,  # noqa: F811
    problems,  # noqa: F811
    monkeypatch,
    filters,
    folded,
):
    monkeypatch.setattr("warploom.torch.inductor.conv_moments.LEAST_OUTPUTS", 1)
    layers = torch.nn.Conv2d(16, filters, 3, 1, 1), torch.nn.BatchNorm2d(filters)
    theirs = torch.nn.Sequential(*layers).to(device, BF16)
    ours, x = copy.deepcopy(theirs), integers(device, 2, 16, 6, 6)
    slope = integers(device, 2, filters, 6, 6)

    def step(model, call):
        for _ in range(2):  # the second launches directly
            (y := call(x)).backward(slope)
        return y, model[1].weight.grad, model[1].running_mean, model[1].running_var

    found, expected = step(ours, wt.compile(ours)), step(theirs, theirs)

    torch.testing.assert_close(found, expected, rtol=0.03, atol=0.2)
    assert ("conv2d_moments" in {problem.op for problem in problems}) == folded


@pytest.mark.parametrize(("stride", "refusal"), [(9, None), (1, "it is not a Hopper GPU")])
def test_moments_are_not_asked_of_a_convolution_that_wgmma_may_refuse(
    problems,  # noqa: F811
    monkeypatch,
    stride,
    refusal,
):
    monkeypatch.setattr("warploom.torch.inductor.conv_moments.LEAST_OUTPUTS", 1)
    monkeypatch.setattr("warploom.torch.inductor.conv_moments.why_not", lambda x, **_: refusal)

    def moments(x, weight):
        return torch.var_mean(wl.conv2d(x, weight, None, stride).float(), (0, 2, 3), correction=0)

    wt.compile(moments)(integers("cpu", 1, 16, 11, 11), integers("cpu", 8, 16, 2, 2))

    assert [problem.op for problem in problems] == ["conv2d"]
