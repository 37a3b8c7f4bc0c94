"""The gradients of `wt.grouped_matmul` and `wt.moe`, against plain PyTorch's in float64."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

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


def plain_layer(x, gate_up, down, weights, activate=swiglu):
    experts = torch.tensor(EXPERTS, device=x.device)
    hidden = activate(torch.einsum("th,tjih->tji", x, gate_up[experts]))
    return torch.einsum("tji,tjhi,tj->th", hidden, down[experts], weights * (experts >= 0))


def our_product(a, b, bias):
    offsets = torch.tensor(OFFSETS, device=a.device)
    return wt.grouped_matmul(a, b, offsets, bias=bias, activation="swiglu")


def our_layer(x, gate_up, down, weights, **options):
    return wt.moe(x, gate_up, down, torch.tensor(EXPERTS, device=x.device), weights, **options)


CASES = {
    "product": (our_product, plain_product, [(13, 16), (3, 16, 32), (3, 32)]),
    "layer": (our_layer, plain_layer, [(5, 16), (3, 48, 16), (3, 16, 24), (5, 2)]),
}


def gradients(function, inputs, order=1):
    result = function(*inputs)
    loss = (result * torch.linspace(-1, 1, result.numel()).view_as(result).to(result)).sum()
    inputs = [x for x in inputs if x.requires_grad]
    found = torch.autograd.grad(loss, inputs, create_graph=order > 1)
    if order > 1:
        found = torch.autograd.grad(sum(each.square().sum() for each in found), inputs)
    return result, *found


def assert_like_plain(ours, plain, inputs, tolerance, order=1):
    wide = [x.detach().double().requires_grad_(x.requires_grad) for x in inputs]
    found = gradients(ours, inputs, order)
    for each, expected in zip(found, gradients(plain, wide, order), strict=True):
        assert (each - expected).norm() <= tolerance * expected.norm()
        assert not each[expected == 0].any()


@pytest.mark.parametrize("name", CASES)
def test_every_input_gets_its_gradient_and_an_idle_expert_zeros(name, device):
    ours, plain, shapes = CASES[name]
    assert_like_plain(ours, plain, leaves(device, torch.bfloat16, *shapes), 0.02)


@pytest.mark.parametrize(
    ("activation", "activate", "frozen"),
    [
        ("relu", F.relu, [0]),
        ("silu", F.silu, [1, 3]),
        ("gelu", F.gelu, [0, 1, 2]),
        ("gelu_tanh", partial(F.gelu, approximate="tanh"), [2]),
    ],
    ids=["relu", "silu", "gelu", "gelu_tanh"],
)
def test_each_activation_has_gradients_for_any_of_the_inputs(activation, activate, frozen, device):
    inputs = leaves(device, torch.float32, (5, 16), (3, 24, 16), (3, 16, 24), (5, 2))
    for position in frozen:
        inputs[position].requires_grad_(False)
    ours, plain = partial(our_layer, activation=activation), partial(plain_layer, activate=activate)
    assert_like_plain(ours, plain, inputs, 1e-5)


@pytest.mark.usefixtures("reference_for_kernels")
def test_the_backward_pass_is_one_call_of_ours_and_counts_its_products():
    inputs, called = leaves("cpu", torch.bfloat16, *CASES["layer"][2]), []
    result = our_layer(*inputs)
    grad = torch.ones_like(result)

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            called.append(op)
            return op(*args, **kwargs or {})

    with FlopCounterMode(display=False) as counter, Watcher():
        torch.autograd.grad(result, inputs, grad)

    assert called == [torch.ops.warploom.moe_gradient.default]
    assert counter.get_total_flops() == 2 * 10 * 16 * (3 * 48 + 2 * 24)


@pytest.mark.usefixtures("reference_for_kernels")
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_the_backward_pass_can_be_vectorized():
    inputs = leaves("cpu", torch.float32, *CASES["layer"][2])
    ours, plain = (
        partial(torch.autograd.grad, layer(*inputs), inputs, retain_graph=True)
        for layer in (our_layer, plain_layer)
    )
    slopes = torch.randn(2, *inputs[0].shape)
    expected = plain(slopes, is_grads_batched=True)

    for found in ours(slopes, is_grads_batched=True), torch.vmap(ours)(slopes):
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("tokens", "count", "inner"), [(0, 2, 8), (3, 0, 8), (3, 2, 0)])
def test_an_empty_layer_has_gradients_of_zero(tokens, count, inner, device):
    shapes = (tokens, 8), (count, 2 * inner, 8), (count, 8, inner), (tokens, 1)
    inputs = x, gate_up, down, weights = leaves(device, torch.bfloat16, *shapes)
    result = wt.moe(x, gate_up, down, torch.full((tokens, 1), count - 1, device=device), weights)

    found = torch.autograd.grad(result.sum(), inputs)

    assert all(map(torch.equal, found, map(torch.zeros_like, inputs)))


@pytest.mark.usefixtures("reference_for_kernels")
def test_the_fake_gradients_have_the_real_ones_layouts():
    shapes = (16, 5), (3, 16, 48), (3, 16, 24), (2, 5)
    x, gate_up, down, weights = (torch.randn(shape) for shape in shapes)
    given = x.T, gate_up.mT, down, torch.tensor(EXPERTS), weights.T, x.T, "swiglu", *[True] * 3
    torch.library.opcheck(torch.ops.warploom.moe_gradient, given, test_utils="test_faketensor")


@pytest.mark.usefixtures("reference_for_kernels")
def test_a_compiled_layer_launches_its_backward_pass_again_and_again(problems):
    compiled = wt.compile(our_layer)
    for _ in range(2):
        x, gate_up, *rest = leaves("cpu", torch.bfloat16, (5, 16), (3, 16, 48), (3, 16, 24), (5, 2))
        inputs = [x, gate_up.detach().mT.requires_grad_(), *rest]
        assert_like_plain(compiled, plain_layer, inputs, 0.02)
    assert [problem.op for problem in problems] == ["moe", "moe_gradient"] * 2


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
