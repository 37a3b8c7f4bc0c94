"""Calls that could be wrong in silence. Each gives the right answer, or a `wl.Error`."""

import math
import types

import numpy as np
import pytest
import torch
from exact import F32, assert_exact, integers, product
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.fx.experimental.proxy_tensor import make_fx

import warploom as wl

OPERATORS = {
    "matmul": (wl.matmul, torch.matmul, (4, 8), (8, 6)),
    "linear": (wl.linear, torch.nn.functional.linear, (4, 8), (6, 8)),
    "dot": (wl.dot, torch.linalg.vecdot, (4, 8), (4, 8)),
    "conv2d": (wl.conv2d, torch.nn.functional.conv2d, (1, 2, 4, 4), (3, 2, 3, 3)),
}
each_operator = pytest.mark.parametrize(
    ("ours", "theirs", "first", "second"), OPERATORS.values(), ids=OPERATORS
)


def floats(device, *shapes):
    return [integers(device, *shape, dtype=F32) for shape in shapes]


def test_an_addend_is_added_unless_beta_is_zero(device):
    a, b, c = floats(device, (4, 8), (8, 6), (4, 6))
    assert_exact(wl.matmul(a, b, c=c), product(a, b) + c)
    assert_exact(wl.linear(a, b.T, c=c), product(a, b) + c)
    assert_exact(wl.matmul(a, b, c=c * math.nan, beta=0), product(a, b))


@pytest.mark.parametrize("dtype", [F32, torch.bfloat16])
def test_with_alpha_zero_the_factors_and_scales_are_not_read(device, dtype):
    a, b = (torch.full(s, math.nan, dtype=dtype, device=device) for s in [(40, 64), (64, 24)])
    c, bias = floats(device, (40, 24), (24,))
    scale = torch.full((40, 1), math.inf, device=device)
    for alpha in 1.0, 0.0, 0.0:  # the warm path of one must not serve the other
        result = wl.matmul(a, b, alpha=alpha, c=c, beta=2, bias=bias, scale_a=scale)
    assert_exact(result, (2 * c + bias).double())
    assert not wl.linear(a, b.T, alpha=0, scale_b=math.inf).any()


@each_operator
def test_a_tangent_is_carried_or_refused(ours, theirs, first, second):
    x, y, tangent = floats("cpu", first, second, first)
    ours(x, y)
    with forward_ad.dual_level():
        assert torch.equal(ours(x, y), theirs(x, y))
        try:
            result = ours(forward_ad.make_dual(x, tangent), y)
        except wl.Error as error:
            assert "forward-mode" in str(error)
        else:
            assert torch.equal(forward_ad.unpack_dual(result).tangent, theirs(tangent, y))


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, y):
        return self.function(x, y)


TRACERS = {
    "make_fx": lambda f, *xs: make_fx(f)(*xs),
    "make_fx before dispatch": lambda f, *xs: make_fx(f, pre_dispatch=True)(*xs),
    "make_fx on symbols": lambda f, *xs: make_fx(f, tracing_mode="symbolic")(*xs),
    "jit": lambda f, *xs: torch.jit.trace(f, xs, check_trace=False),
    "export": lambda f, *xs: torch.export.export(Calls(f), xs).module(),
    "dynamo": lambda f, *xs: torch.compile(f, backend="aot_eager", fullgraph=True),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("trace", TRACERS.values(), ids=TRACERS)
@each_operator
def test_a_traced_call_computes_with_later_inputs(trace, ours, theirs, first, second):
    torch.compiler.reset()
    examples, later = floats("cpu", first, second), floats("cpu", first, second)
    ours(*examples)
    graph = trace(lambda x, y: ours(x, y), *examples)
    assert torch.equal(graph(*later), theirs(*later))


def test_what_a_tracer_cannot_follow_is_refused():
    a, b, out = floats("cpu", (4, 8), (8, 6), (4, 6))
    wl.matmul(a, b, out=out)
    with pytest.raises(wl.Error, match="`out`"):
        make_fx(lambda a, b, out: wl.matmul(a, b, out=out))(a, b, out)
    with pytest.raises(wl.Error, match="`b` must be a PyTorch tensor"):
        make_fx(lambda a: wl.matmul(a, np.ones((8, 6), np.float32)))(a)
    with pytest.raises(wl.Error, match="`a` is"):
        torch.fx.symbolic_trace(lambda a, b: wl.matmul(a, b))


def test_fake_tensors_give_a_fake_result():
    with FakeTensorMode():
        assert wl.matmul(torch.empty(4, 8), torch.empty(8, 6)).shape == (4, 6)


def test_a_gradient_of_zeros_with_no_memory_is_read_as_zeros(device):
    a, b = (x.requires_grad_() for x in floats(device, (4, 8), (8, 6)))
    wl.matmul(a, b).sum().backward()
    a.grad = b.grad = None
    wl.matmul(a, b).sgn().sum().backward()
    assert not a.grad.any() and not b.grad.any()

    wl.matmul(a.detach(), b.detach())
    assert not wl.matmul(torch._efficientzerotensor((4, 8), device=device), b.detach()).any()


@pytest.mark.parametrize("offset", [0, 32])
@pytest.mark.parametrize("name", ["a", "b", "out"])
def test_a_freed_storage_is_refused_after_a_warm_call(device, name, offset):
    shapes = {"a": (4, 8), "b": (8, 8), "out": (4, 8)}
    given = {
        key: torch.ones(offset + math.prod(shape), device=device)[offset:].view(shape)
        for key, shape in shapes.items()
    }
    wl.matmul(**given)
    given[name].untyped_storage().resize_(0)
    with pytest.raises(wl.Error, match=f"`{name}` .* freed"):
        wl.matmul(**given)


def test_a_slice_of_a_collectives_result_is_refused():
    a, b = floats("cpu", (8, 8), (8, 6))
    wl.matmul(a[4:], b)
    with pytest.raises(wl.Error, match="no memory of its own"):
        wl.matmul(AsyncCollectiveTensor(a)[4:], b)


def test_an_array_that_cannot_say_it_is_writable_is_not_written():
    a, out = np.ones((4, 4), np.float32), np.zeros((4, 4), np.float32)
    before_flags = types.SimpleNamespace(
        __dlpack__=lambda stream=None: out.__dlpack__(), __dlpack_device__=out.__dlpack_device__
    )
    with pytest.raises(wl.Error, match="`out` is read-only"):
        wl.matmul(a, a, out=before_flags)
    assert not wl.matmul(a, before_flags).any()


def test_a_jax_array_is_read_and_never_written(device):
    jax = pytest.importorskip("jax")
    with jax.default_device(jax.devices(device)[0]):
        a, out = jax.numpy.ones((16, 16)), jax.numpy.zeros((16, 16))
        assert (wl.matmul(a, a) == 16).all()
        with pytest.raises(wl.Error, match="`out` is read-only"):
            wl.matmul(a, a, out=out)
        with pytest.raises(wl.Error, match="JAX is tracing"):
            jax.jit(wl.matmul)(a, a)
    assert not out.any()


@pytest.mark.parametrize("dtype", [np.float64, np.int32, np.complex64])
def test_the_types_that_a_refusal_offers_are_all_accepted(dtype):
    with pytest.raises(wl.Error) as refusal:
        wl.dot(np.ones(4, dtype), np.ones(4, dtype))
    offered = str(refusal.value).partition("one of: ")[2].rstrip(".").split(", ")
    assert "bfloat16" in offered
    for name in offered:
        ones = torch.ones(4).to(getattr(torch, name))
        assert wl.dot(ones, ones) == 4
