"""The custom operators, whose kernels run in the simulator on the CPU."""

import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from exact import BF16, E4M3, F32, assert_exact, integers, product
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils.flop_counter import FlopCounterMode

import warploom as wl
import warploom.torch as wt
from warploom.torch.aten import named

OPS = torch.ops.warploom
SLOPE = 2.0
ACTIVATIONS = {
    None: lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "swiglu": lambda x: F.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1],
}


def leaves(device, *shapes):
    return [torch.randn(shape, device=device).requires_grad_() for shape in shapes]


def assert_same_gradients(ours, theirs, inputs):
    wide = [x.detach().cpu().double().requires_grad_() for x in inputs]
    result, expected = ours(*inputs), theirs(*wide)
    grad = torch.randn(expected.shape)
    found = [result, *torch.autograd.grad(result, inputs, grad.to(result.device))]
    wanted = [expected, *torch.autograd.grad(expected, wide, grad.double())]
    torch.testing.assert_close([x.cpu().double() for x in found], wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "name, shapes, options",
    [
        ("matmul", [(2, 3, 4), (4, 5), (5,), (3, 5)], {"alpha": 2.0, "beta": 0.5}),
        ("linear", [(3, 4), (6, 4), (6,)], {"activation": "swiglu"}),
        ("conv2d", [(1, 2, 4, 4), (3, 2, 3, 3), (3,)], {"activation": "relu"}),
        ("dot", [(3, 4), (4,)], {}),
    ],
    ids=["matmul", "linear", "conv2d", "dot"],
)
def test_opcheck_passes(device, name, shapes, options):
    torch.library.opcheck(getattr(OPS, name).default, leaves(device, *shapes), options)


@pytest.mark.parametrize("activation", [None, "swiglu"])
def test_joined_layers_are_one_product_wherever_their_weights_lie(device, activation, problems):
    x, weights, biases = (torch.randn(shape, device=device) for shape in [(3, 4), (16, 4), (16,)])
    expected = ACTIVATIONS[activation](F.linear(x, weights, biases))
    parts = [[part.clone() for part in each.chunk(2)] for each in (weights, biases)]

    torch.testing.assert_close(OPS.joined_linear(x, *parts, activation, False), expected)

    assert len(problems) == 1
    checks = ("test_schema", "test_faketensor")
    torch.library.opcheck(OPS.joined_linear, (x, *parts, activation, False), test_utils=checks)


@pytest.mark.parametrize(
    "a, b",
    [((3, 4), (4, 5)), ((2, 3, 4), (4, 5)), ((2, 1, 3, 4), (2, 4, 5)), ((4,), (2, 4, 5)),
     ((2, 3, 4), (4,)), ((4,), (4,)), ((4,), (4, 5))],
    ids=str,
)  # fmt: skip
def test_matmuls_gradients_follow_broadcasting(device, a, b):
    assert_same_gradients(wt.matmul, torch.matmul, leaves(device, a, b))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_linears_gradients_pass_through_its_epilogue(device, activation):
    beta = 0.0 if activation == "swiglu" else -0.5

    def ours(x, weight, bias):
        options = {"alpha": 2, "beta": beta, "c": bias, "activation": activation}
        return wt.linear(x, weight, bias, **options)

    def theirs(x, weight, bias):
        return ACTIVATIONS[activation](2 * F.linear(x, weight) + (1 + beta) * bias)

    assert_same_gradients(ours, theirs, leaves(device, (2, 3, 4), (6, 4), (6,)))


def test_a_bias_gets_its_gradient_from_a_product_of_ours(device, problems):
    bias = torch.zeros(8, device=device, requires_grad=True)
    y = wt.linear(integers(device, 3, 101, 16), integers(device, 8, 16), bias)

    y.sum().backward()

    assert bias.grad.tolist() == [303] * 8  # which bfloat16 cannot hold
    assert [(each.m, each.n, each.k) for each in problems[1:]] == [(1, 8, 303)]


@pytest.mark.parametrize("shape", [(1, 6), (1, 1, 6), (1, 1)])
def test_a_bias_with_leading_axes_gets_a_gradient_of_its_shape(device, shape):
    operands = leaves(device, (2, 3, 4), (6, 4), shape)
    assert_same_gradients(wt.linear, lambda x, weight, bias: x @ weight.T + bias, operands)


def test_autocast_around_the_backward_pass_does_not_round_a_biass_gradient(device):
    bias = torch.zeros(8, device=device, requires_grad=True)
    y = wt.linear(integers(device, 2, 16), integers(device, 8, 16), bias, out_dtype=F32)

    with torch.autocast(device):
        y.backward(torch.full_like(y, 4097))

    assert bias.grad.tolist() == [8194] * 8


def test_a_graph_traced_with_symbolic_rows_sums_a_biass_gradient_over_any():
    def gradient(x, weight, bias):
        return torch.autograd.grad(wt.linear(x, weight, bias).sum(), bias)[0]

    others = integers("cpu", 8, 16), torch.zeros(8, requires_grad=True)
    graph = make_fx(gradient, tracing_mode="symbolic")(integers("cpu", 5, 16), *others)

    assert graph(integers("cpu", 7, 16), *others).tolist() == [7] * 8


def test_dots_gradients_follow_broadcasting(device):
    assert_same_gradients(wt.dot, torch.linalg.vecdot, leaves(device, (2, 3, 4), (3, 4)))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("batch", [(), (2,)])
def test_conv2ds_gradients_match(device, batch):
    def ours(x, weight, bias, residual):
        return wt.conv2d(x, weight, bias, padding="same", residual=residual, activation="silu")

    def theirs(x, weight, bias, residual):
        return F.silu(F.conv2d(x, weight, bias, padding="same") + residual)

    inputs = leaves(device, (*batch, 2, 4, 4), (3, 2, 2, 3), (3,), (3, 4, 4))
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert_same_gradients(ours, theirs, inputs)


def test_gradients_of_gradients_match(device):
    def penalty(linear, dot, x, weight):
        y = linear(x, weight)
        return torch.autograd.grad(dot(y, y).sum(), x, create_graph=True)[0]

    assert_same_gradients(
        lambda *x: penalty(lambda *y: wt.linear(*y, activation="silu"), wt.dot, *x),
        lambda *x: penalty(lambda *y: F.silu(F.linear(*y)), torch.linalg.vecdot, *x),
        leaves(device, (3, 4), (6, 4)),
    )


def test_the_plain_operators_track_gradients_on_our_kernels(device, problems):
    x, weight = leaves(device, (3, 4), (6, 4))
    with torch.no_grad():
        assert wl.linear(x, weight).grad_fn is None
    wl.linear(x, weight).sum().backward()

    assert [(p.m, p.n, p.k) for p in problems[1:]] == [(3, 6, 4), (3, 4, 6), (6, 4, 3)]
    torch.testing.assert_close(weight.grad, x.sum(0).expand(6, 4))
    with pytest.raises(wl.Error, match="a call with `out` has no gradient"):
        wl.linear(x, weight, out=torch.empty(3, 6, device=device))


@pytest.mark.parametrize(
    "options, cause",
    [({"epilogue": abs}, "an `epilogue`"), ({"scale_a": torch.ones(1)}, "scales in arrays")],
)
def test_a_gradient_that_we_lack_is_refused(options, cause):
    result = wt.matmul(*leaves("cpu", (3, 4), (4, 5)), **options)
    with pytest.raises(wl.Error, match=f"no gradient for a call with {cause}"):
        result.sum().backward()


@pytest.mark.parametrize("call", [wt.matmul, wt.dot, OPS.matmul, OPS.linear, OPS.dot])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_a_tangent_is_refused_rather_than_dropped(call, mode):
    x = torch.randn(4, 4)
    with mode(), forward_ad.dual_level():
        assert forward_ad.unpack_dual(call(x, x)).tangent is None
        with pytest.raises(wl.Error, match="no forward-mode derivative"):
            call(x, forward_ad.make_dual(x, x))
    with mode(), pytest.raises(wl.Error, match="no forward-mode derivative"):
        torch.func.jvp(lambda a: call(a, x), (x,), (x,))


@pytest.mark.parametrize("call", [wt.matmul, OPS.matmul], ids=["wt", "ops"])
@pytest.mark.parametrize("beta, factor", [({}, 1), ({"beta": 2.0}, 2), ({"beta": 0.0}, 0)])
def test_c_is_added_unless_beta_is_zero(call, beta, factor):
    a, c = integers("cpu", 2, 4, 4, dtype=F32)
    c = (c if factor else c * torch.nan).requires_grad_()
    result = call(a.requires_grad_(), a, c=c, **beta)
    assert_exact(result, product(a, a) + factor * c.nan_to_num())
    (grad,) = torch.autograd.grad(result.sum(), c, materialize_grads=True)
    assert grad.eq(factor).all()
    with torch.no_grad():
        assert_exact(call(a, a, c=c, **beta), result.double())


@pytest.mark.parametrize("name", ["matmul", "linear", "dot"])
def test_a_gradient_of_zeros_with_no_memory_gives_zeros(device, name):
    x, y = leaves(device, (4, 4), (4, 4))
    for call in getattr(wt, name), getattr(OPS, name):
        assert not any(grad.any() for grad in torch.autograd.grad(call(x, y).sgn().sum(), (x, y)))


@pytest.mark.parametrize("call", [wt.linear, OPS.linear], ids=["wt", "ops"])
@pytest.mark.parametrize("position", range(3))
def test_a_tensor_whose_memory_is_not_its_value_is_right_after_a_plain_call(device, call, position):
    def collective(x):
        return AsyncCollectiveTensor(torch.cat([x, x]))[len(x) :]

    def zeros(x):
        return torch._efficientzerotensor(x.shape, device=device)

    plain = [integers(device, *shape, dtype=F32) for shape in [(4, 4), (4, 4), (4,)]]
    call(*plain)
    x = plain[position]
    for odd, value in (torch._neg_view(x), -x), (collective(x), x), (zeros(x), 0 * x):
        given, meant = ([*plain[:position], each, *plain[position + 1 :]] for each in (odd, value))
        assert_exact(call(*given) + 0, product(meant[0], meant[1].T) + meant[2])


@pytest.mark.parametrize("call", [wt.linear, OPS.linear], ids=["wt", "ops"])
def test_a_freed_storage_is_refused_after_a_plain_call(device, call):
    x, weight = (torch.ones(8, 4, device=device) for _ in range(2))
    call(x, weight[4:])
    freed = weight[4:]
    weight.untyped_storage().resize_(0)
    with pytest.raises(wl.Error, match="memory"):
        call(x, freed)


def test_autocast_lowers_the_factors_and_returns_float32_gradients(device):
    x, weight, bias = (integers(device, *s, dtype=F32) for s in [(3, 8), (8, 8), (8,)])
    weight.requires_grad_()
    with torch.autocast(device, BF16):
        result = wt.linear(x, weight, bias)
        assert wl.linear(x, weight).dtype == F32
        assert wt.linear(x.to(E4M3), x.to(E4M3), scale_a=bias[0]).dtype == BF16
    result.sum().backward()
    assert result.dtype == BF16 and weight.grad.dtype == F32
    assert_exact(result, product(x, weight.T) + bias)
    assert_exact(weight.grad, x.double().sum(0).expand(8, 8))


@pytest.mark.parametrize("dtype, promised", [(BF16, True), (F32, False)])
def test_weights_that_autocast_has_just_written_are_not_read_early(dtype, promised):
    def layer(x, weight):
        with torch.autocast("cpu", BF16):
            return wt.linear(x, weight, constant_weights=True)

    graph = make_fx(layer)(*integers("cpu", 2, 8, 8, dtype=dtype)).graph
    (call,) = graph.find_nodes(op="call_function", target=OPS.linear.default)
    assert named(call.target, call.args, call.kwargs)["constant_weights"] is promised


def test_a_traced_call_is_an_operator_and_an_eager_one_skips_the_dispatcher():
    x = torch.randn(3, 4)
    graph = make_fx(lambda x: wt.linear(x, x))(x).graph
    assert OPS.linear.default in [node.target for node in graph.nodes]
    with torch.profiler.profile() as profile:
        wt.linear(x, x)
    assert "warploom::linear" not in [event.name for event in profile.events()]


def test_calls_compile_with_no_graph_break(device):
    def block(x, weight, image, taps):
        y = wt.linear(x, weight, scale_a=0.5, epilogue=lambda y: wl.maximum(y, 2 * y))
        return wt.dot(y, y, scale_x=2.0, out_dtype=wl.bf16), wt.conv2d(image, taps, padding="same")

    inputs = [integers(device, *s, dtype=F32) for s in [(3, 4), (6, 4), (1, 2, 4, 4), (3, 2, 3, 3)]]
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*inputs), block(*inputs), rtol=0, atol=0)


def test_a_compiled_call_follows_the_variables_that_its_epilogue_reads(monkeypatch):
    def outer(y):
        return y * slope

    def block(x):
        epilogues = outer, lambda y: y * slope, lambda y: y * SLOPE
        return [wt.linear(x, x, epilogue=epilogue) for epilogue in epilogues]

    x, compiled = integers("cpu", 3, 4, dtype=F32), torch.compile(block, backend="aot_eager")
    for slope in 2.0, 3.0:
        monkeypatch.setitem(globals(), "SLOPE", slope)
        for result in compiled(x):
            assert_exact(result, slope * product(x, x.T))
    with pytest.raises(torch._dynamo.exc.Unsupported, match="the epilogue reads variables"):
        torch.compile(lambda x: wt.linear(x, x, epilogue=outer), fullgraph=True)(x)


def test_dots_gradients_are_scaled_by_its_numbers(device):
    assert_same_gradients(
        lambda x, y: wt.dot(x, y, scale_x=2, scale_y=-0.25),
        lambda x, y: -0.5 * torch.linalg.vecdot(x, y),
        leaves(device, (3, 4), (4,)),
    )
    x, scale = leaves(device, (4,), ())
    with pytest.raises(wl.Error, match="scales in arrays"):
        wt.dot(x, x, scale_x=scale).backward()


@pytest.mark.parametrize("name", ["alpha", "beta"])
def test_a_factor_in_a_tensor_is_refused_rather_than_given_no_gradient(name):
    x, factor = leaves("cpu", (4, 4), ())
    with torch.autocast("cpu"), pytest.raises(wl.Error, match="must be Python numbers"):
        wt.matmul(x, x, c=x, **{name: factor})


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_a_jacobian_can_be_vectorized(device):
    inputs = tuple(leaves(device, (1, 2, 4), (2, 4), (2,)))
    jacobian = torch.autograd.functional.jacobian
    torch.testing.assert_close(
        *(jacobian(f, inputs, vectorize=True) for f in (wt.linear, F.linear))
    )


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (1, 3, 1, 5), (2, 1, 4, 1), (2, 3, 1, 1)], ids=str)
def test_a_convolutions_result_lies_as_pytorchs_does_however_its_input_is_permuted(shape):
    weight = torch.ones(6, shape[1], 3, 3)
    for order in itertools.permutations(range(4)):
        x = torch.empty_permuted(shape, order).fill_(1)
        expected = F.conv2d(x, weight, padding=2)
        assert wt.conv2d(x.to("meta"), weight.to("meta"), padding=2).stride() == expected.stride()


@pytest.mark.parametrize(
    "ours, theirs, shapes",
    [
        (wt.matmul, torch.matmul, [(2, 3, 8), (8, 5)]),
        (partial(wt.linear, activation="swiglu"), F.linear, [(3, 8), (6, 8)]),
        (partial(wt.conv2d, groups=2), partial(F.conv2d, groups=2), [(2, 4, 5, 5), (6, 2, 3, 3)]),
        (wt.dot, lambda x, y: x[:, None] @ y[..., None], [(3, 8), (3, 8)]),
    ],
)
def test_flops_are_counted_as_pytorchs_are(ours, theirs, shapes):
    def flops(function):
        with FlopCounterMode(display=False) as counter:
            function(*(torch.empty(shape, device="meta") for shape in shapes))
        return counter.get_total_flops()

    assert flops(ours) == flops(theirs) > 0


def test_a_convolutions_layout_needs_no_guard_on_its_batch():
    shapes = ShapeEnv()
    with FakeTensorMode(shape_env=shapes):
        batch = shapes.create_unbacked_symint()
        torch._check(batch >= 0)
        x = torch.empty_strided((batch, 8, 4, 4), (128, 1, 32, 8))
        assert wt.conv2d(x, torch.empty(6, 8, 3, 3)).stride() == (24, 1, 12, 6)
