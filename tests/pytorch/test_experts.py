"""The gradients of `wt.grouped_matmul` and `wt.moe`, against plain PyTorch's in float64."""

import pytest
import torch
import torch.nn.functional as F

import warploom as wl
import warploom.torch as wt

OFFSETS = [0, 5, 11]  # the first group is idle, and two rows have none
EXPERTS = [[0, 2], [2, 2], [-1, 0], [-1, -1], [2, 0]]  # the second is idle


def leaves(device, dtype, *shapes):
    return [(torch.randn(shape, device=device) / 2).to(dtype).requires_grad_() for shape in shapes]


def swiglu(x):
    return F.silu(x[..., : x.shape[-1] // 2]) * x[..., x.shape[-1] // 2 :]


def plain_product(a, b, bias):
    groups = torch.tensor([1] * 5 + [2] * 6)
    return F.pad(swiglu(torch.einsum("mk,mkn->mn", a[:11], b[groups]) + bias[groups]), (0, 0, 0, 2))


def plain_layer(x, gate_up, down, weights):
    experts = torch.tensor(EXPERTS, device=x.device)
    hidden = swiglu(torch.einsum("th,tjih->tji", x, gate_up[experts]))
    return torch.einsum("tji,tjhi,tj->th", hidden, down[experts], weights * (experts >= 0))


def our_product(a, b, bias):
    offsets = torch.tensor(OFFSETS, device=a.device)
    return wt.grouped_matmul(a, b, offsets, bias=bias, activation="swiglu")


def our_layer(x, gate_up, down, weights):
    return wt.moe(x, gate_up, down, torch.tensor(EXPERTS, device=x.device), weights)


CASES = {
    "product": (our_product, plain_product, [(13, 16), (3, 16, 32), (3, 32)]),
    "layer": (our_layer, plain_layer, [(5, 16), (3, 48, 16), (3, 16, 24), (5, 2)]),
}


def gradients(function, inputs, order=1):
    result = function(*inputs)
    loss = (result * torch.linspace(-1, 1, result.numel()).view_as(result).to(result)).sum()
    found = torch.autograd.grad(loss, inputs, create_graph=order > 1)
    if order > 1:
        found = torch.autograd.grad(sum(each.square().sum() for each in found), inputs)
    return result, *found


def assert_like_plain(ours, plain, inputs, tolerance, order=1):
    wide = [x.detach().double().requires_grad_() for x in inputs]
    found = gradients(ours, inputs, order)
    for each, expected in zip(found, gradients(plain, wide, order), strict=True):
        assert (each - expected).norm() <= tolerance * expected.norm()
        assert not each[expected == 0].any()


@pytest.mark.parametrize("name", CASES)
def test_every_input_gets_its_gradient_and_an_idle_expert_zeros(name, device):
    ours, plain, shapes = CASES[name]
    assert_like_plain(ours, plain, leaves(device, torch.bfloat16, *shapes), 0.02)


@pytest.mark.usefixtures("reference_for_kernels")
@pytest.mark.parametrize("name", CASES)
def test_gradients_have_gradients(name):
    ours, plain, shapes = CASES[name]
    assert_like_plain(ours, plain, leaves("cpu", torch.float32, *shapes), 1e-5, order=2)


@pytest.mark.usefixtures("reference_for_kernels")
@pytest.mark.parametrize("name", CASES)
def test_both_passes_compile_as_one_graph(name):
    ours, plain, shapes = CASES[name]
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    assert_like_plain(compiled, plain, leaves("cpu", torch.float32, *shapes), 1e-5)


@pytest.mark.usefixtures("reference_for_kernels")
def test_the_plain_operators_have_gradients_in_their_weights_layouts():
    x, gate_up, down, weights = leaves(
        "cpu", torch.float32, (5, 16), (3, 16, 48), (3, 16, 24), (5, 2)
    )
    stacks = gate_up.mT, down

    result = wl.moe(x, *stacks, torch.tensor(EXPERTS), weights)
    grouped = wl.grouped_matmul(x, gate_up, torch.tensor([1, 2, 5]))

    found = torch.autograd.grad(result.sum(), stacks) + torch.autograd.grad(grouped.sum(), gate_up)
    assert [each.stride() for each in found] == [each.stride() for each in (*stacks, gate_up)]


@pytest.mark.usefixtures("reference_for_kernels")
def test_autocast_narrows_the_layer_but_not_its_routing_weights(problems):
    with torch.autocast("cpu", torch.bfloat16):
        result = our_layer(*leaves("cpu", torch.float32, *CASES["layer"][2]))
    assert (result.dtype, problems[0].dtype) == (torch.bfloat16, wl.bf16)
