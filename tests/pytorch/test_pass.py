"""What the pass makes of Inductor's graphs. No code is generated: the graph itself is run."""

import math

import pytest
import torch
import torch.nn.functional as F
from exact import BF16, E4M3
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import remove_noop_ops, view_to_reshape
from torch.fx.experimental.proxy_tensor import make_fx

from warploom.operators.matmul.torch_op import MATMUL
from warploom.torch.aten import translate
from warploom.torch.inductor import InductorPass, padding

pytestmark = pytest.mark.usefixtures("reference_for_kernels")

X, W, BIAS, RESULT = (2, 3, 8), (16, 8), (16,), (2, 3, 16)
IMAGE, TAPS, FEATURES = (2, 4, 5, 5), (8, 4, 3, 3), (2, 8, 3, 3)


def rewritten(function, *shapes, edit=lambda graph: None):
    """The operations that are left but for views, after checking that the result is the same."""
    inputs = [torch.randn(shape).to(BF16) for shape in shapes]
    module = make_fx(function, select_decomp_table(), tracing_mode="fake")(*inputs)
    remove_noop_ops(module.graph)
    view_to_reshape(module)
    module.graph.eliminate_dead_code()
    edit(module.graph)
    InductorPass()(module.graph)
    module.recompile()
    torch.testing.assert_close(module(*inputs), function(*inputs), rtol=0.03, atol=0.2)
    names = [getattr(node.target, "_opname", None) for node in module.graph.nodes]
    return [name for name in names if name not in (None, "permute", "reshape", "slice", "expand")]


def spelled_gelu(x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * x.pow(3.0))))


SMOOTH = [
    ("gelu", F.gelu),
    ("gelu_tanh", lambda x: F.gelu(x, approximate="tanh")),
    ("gelu_tanh", spelled_gelu),
    ("silu", F.silu),
    ("silu", lambda x: x.sigmoid() * x),
]
smooth = pytest.mark.parametrize("name, function", SMOOTH)


@pytest.mark.parametrize("name, function", [("relu", F.relu), *SMOOTH])
def test_bias_residual_and_activation_fold_into_one_product(name, function, problems):
    def block(x, weight, bias, residual):
        return function(residual + (F.linear(x, weight) + bias))

    assert rewritten(block, X, W, BIAS, RESULT) == ["matmul"]
    assert [(p.m, p.bias, p.residual, p.activation) for p in problems] == [(6, True, True, name)]


@pytest.mark.parametrize(
    "after",
    [
        lambda y: (F.gelu(y), y.sin()),
        lambda y: y * torch.sigmoid(1.702 * y),
        lambda y: (y * (step := y.sigmoid()), step),
        lambda y: y.reshape(-1, 1) * y.reshape(1, -1).sigmoid(),
        lambda y: y.to(E4M3).to(BF16).relu().clamp(max=0.25),
        lambda y: y + y,
        lambda y: y.clamp_min(0.5),
        lambda y: F.silu(y[..., 8:]) * y[..., :8],
        lambda y: F.silu(y[:1]) * y[1:],
    ],
    ids=["kept", "other", "part kept", "outer", "fp8", "twice", "clamp", "reversed", "rows"],
)
def test_what_only_looks_like_an_epilogue_is_left(after, problems):
    assert rewritten(lambda x, weight: after(F.linear(x, weight)), X, W)[0] == "matmul"
    assert [(p.residual, p.activation) for p in problems] == [(False, None)]


@pytest.mark.parametrize("addend", [(3, 16), (2, 3, 1), (4, *RESULT)], ids=str)
def test_an_addend_that_broadcasts_is_left(addend):
    assert rewritten(lambda x, w, c: F.linear(x, w) + c, X, W, addend) == ["matmul", "add"]


def test_an_addend_after_the_activation_stays_after_it():
    assert rewritten(lambda x, w, c: F.linear(x, w).relu() + c, X, W, RESULT) == ["matmul", "add"]


@pytest.mark.parametrize(
    "halves", [lambda y: y.chunk(2, -1), lambda y: (y[..., :8], y[..., 8:])], ids=["chunk", "slice"]
)
def test_swiglu_over_one_weight_is_one_product(halves, problems):
    def block(x, weight, bias):
        gate, value = halves(F.linear(x, weight, bias))
        return value * F.silu(gate)

    assert rewritten(block, X, W, BIAS) == ["matmul"]
    assert [p.activation for p in problems] == ["swiglu"]


def test_layers_on_one_input_are_joined():
    def gated(x, gate, up):
        return F.silu(F.linear(x, gate)) * F.linear(x, up)

    def projections(x, query, key, value):
        return torch.cat([F.linear(x, weight) for weight in (query, key, value)], dim=-1)

    assert rewritten(gated, X, W, W) == ["joined_linear"]
    assert rewritten(projections, X, W, (8, 8), (8, 8)) == ["joined_linear", "cat"]


@pytest.mark.parametrize("count, widths", [(5, [64, 16]), (6, [64, 32])])
def test_more_layers_than_a_kernel_takes_are_joined_in_groups(count, widths, problems):
    rewritten(lambda x, *ws: torch.cat([F.linear(x, w) for w in ws]), X, *[W] * count)
    assert [p.n for p in problems] == widths


def on_streams(streams):
    """Puts the products on these streams in turn, and all else on the stream of the first."""
    graphs = []

    def edit(graph):
        graphs.append(graph)
        turns = iter(streams)
        for node in graph.nodes:
            is_product = node.target is torch.ops.aten.mm.default
            node.meta["custom"] = {"stream": next(turns) if is_product else streams[0]}

    def found():
        ours = [n for n in graphs[0].nodes if getattr(n.target, "namespace", "") == "warploom"]
        return sorted((node.target._opname, node.meta["custom"]["stream"]) for node in ours)

    return edit, found


@pytest.mark.parametrize(
    "streams, expected",
    [((1, 1), [("joined_linear", 1)]), ((1, 2), [("matmul", 1), ("matmul", 2)])],
)
@pytest.mark.parametrize("combine", [lambda a, b: F.silu(a) * b, lambda a, b: torch.cat([a, b])])
def test_layers_keep_their_streams_and_are_joined_only_within_one(combine, streams, expected):
    edit, found = on_streams(streams)
    rewritten(lambda x, a, b: combine(F.linear(x, a), F.linear(x, b)), X, W, W, edit=edit)
    assert found() == expected


def test_work_on_another_stream_is_not_folded_into_a_product():
    def block(x, first, second):
        return F.linear(x, first).sin(), F.linear(x, second).relu()

    edit, found = on_streams((1, 2))
    assert rewritten(block, X, W, W, edit=edit) == ["matmul", "sin", "matmul", "relu"]
    assert found() == [("matmul", 1), ("matmul", 2)]


def test_a_result_that_the_caller_gets_is_no_slice_of_a_wider_one(monkeypatch, problems):
    def projections(x, *weights):
        return [F.linear(x, weight).unsqueeze(0).split(16, dim=1) for weight in weights]

    monkeypatch.setattr(padding, "_LEAST_PADDED_BYTES", 0)
    rewritten(projections, (32, 8), W, W)
    rewritten(projections, (32, 8), (13, 8))
    assert [p.n for p in problems] == [16, 16, 13]


def test_a_residual_block_becomes_two_convolutions(problems):
    def block(x, taps, bias, shortcut):
        return (F.conv2d(x, taps, bias) + F.conv2d(x, shortcut, stride=2)).relu()

    left = rewritten(block, IMAGE, TAPS, (8,), (8, 4, 1, 1))
    assert [name for name in left if name != "clone"] == ["conv2d"] * 2
    assert [(p.residual, p.activation) for p in problems] == [(False, None), (True, "relu")]
    assert all(p.channels_last for p in problems)


@pytest.mark.parametrize(
    "after, routed",
    [
        (lambda y: y.mean((2, 3), True).as_strided((2, 8, 1, 1), (8, 1, 8, 8)), True),
        (lambda y: y.as_strided((9,), (2,)), False),
    ],
    ids=["pooled", "restrided"],
)
def test_a_convolution_stays_only_if_something_reads_it_by_strides(after, routed):
    def block(x, taps):
        return after(F.conv2d(x.contiguous(memory_format=torch.channels_last), taps))

    assert ("conv2d" in rewritten(block, IMAGE, TAPS)) is routed


def test_batched_scaled_and_weighted_products_are_routed():
    def block(a, b, c):
        one = torch.ones(())
        narrow = torch._scaled_mm(a[0].to(E4M3), b[0].to(E4M3).T, one, 2 * one, out_dtype=BF16)
        return torch.baddbmm(c, a, b.mT, beta=0.5, alpha=2), narrow

    assert rewritten(block, (2, 16, 16), (2, 16, 16), (16, 16)).count("matmul") == 2


def test_what_we_cannot_serve_stays_with_pytorch():
    def block(x, weight, image, taps):
        return x[0].double() @ weight.double().T, F.conv3d(image[None], taps[None])

    left = rewritten(block, X, W, IMAGE, (2, 1, 3, 3))
    assert "mm" in left and "convolution" in left


@pytest.mark.parametrize("rows, padded", [(32, True), (8, False)])
@pytest.mark.parametrize("layer", [F.linear, lambda x, w, b: x @ (w.T.contiguous() * 2) + b])
def test_a_tall_result_is_given_aligned_rows(monkeypatch, problems, layer, rows, padded):
    monkeypatch.setattr(padding, "_LEAST_PADDED_BYTES", 0)
    rewritten(lambda *inputs: layer(*inputs).relu().sum(1), (rows, 8), (13, 8), (13,))
    assert [(p.n, "d" in p.unaligned, p.bias, p.activation) for p in problems] == [
        (16 if padded else 13, not padded, True, "relu")
    ]


@pytest.mark.parametrize(
    "after, left",
    [
        (lambda y: y.float(), []),
        (lambda y: y.T.float(), []),
        (lambda y: y.float().sin(), ["convert_element_type", "sin"]),
    ],
)
def test_only_a_conversion_that_leaves_the_graph_is_folded(after, left):
    assert rewritten(lambda x, w: after(F.linear(x, w)), W, W) == ["matmul", *left]


def test_a_result_stays_narrow_and_a_bias_is_read_unconverted(problems):
    def block(x, weight, bias, residual):
        return (F.linear(x, weight, bias.float().sin().to(BF16)) + residual).float().sin()

    left = rewritten(block, X, W, BIAS, RESULT)
    assert left == ["convert_element_type", "sin", "matmul", "convert_element_type", "sin"]
    assert [(p.out.name, p.bias, p.residual) for p in problems] == [("bf16", True, True)]


@pytest.mark.parametrize("saved", [False, True])
def test_an_activation_in_float32_is_written_as_the_next_layer_reads_it(saved, problems):
    def block(x, weight):
        z = F.linear(x, weight)
        return spelled_gelu(z.float()).flatten(0, 1).to(BF16), *[z] * saved

    assert rewritten(block, X, W) == ["matmul_forward" if saved else "matmul"]
    assert [(p.out.name, p.activation) for p in problems] == [("bf16", "gelu_tanh")]


def gradient_of(function):
    def backward(grad, weight, z):
        z = z.detach().requires_grad_()
        return torch.autograd.grad(function(z), z, F.linear(grad, weight))[0]

    return backward


@smooth
def test_a_saved_argument_is_a_second_output_of_the_product(name, function, problems):
    def block(x, weight, bias):
        z = F.linear(x, weight, bias)
        return function(z), z

    assert rewritten(block, X, W, BIAS) == ["matmul_forward"]
    assert [(p.bias, p.activation, p.training) for p in problems] == [(True, name, "forward")]


@smooth
def test_a_slope_folds_into_the_product_that_makes_the_gradient(name, function, problems):
    assert rewritten(gradient_of(function), X, W, RESULT) == ["matmul_backward"]
    assert [(p.activation, p.training) for p in problems] == [(name, "backward")]


@pytest.mark.parametrize("of_the_product", [True, False])
def test_a_polynomial_of_vast_degree_is_not_multiplied_out(of_the_product, problems):
    def block(x, weight, z):
        y = F.linear(x, weight)
        power = (y if of_the_product else z) * 0.01
        for _ in range(14):
            power = power * power + 0.1
        return power if of_the_product else y * power

    rewritten(block, X, W, RESULT)
    assert [p.activation for p in problems] == [None]


def silu_slope(z, other=None):
    step = z.sigmoid()
    return step * (1 + (z if other is None else other) * (1 - step))


@pytest.mark.parametrize(
    "after",
    [
        lambda grad, z, w: 1.001 * grad * silu_slope(z),
        lambda grad, z, w: grad * silu_slope(2 * z),
        lambda grad, z, w: grad * silu_slope(z, w),
        lambda grad, z, w: grad * silu_slope(z[:1]),
        lambda grad, z, w: grad * silu_slope(grad),
        lambda grad, z, w: z * silu_slope(grad),
        lambda grad, z, w: (grad * silu_slope(z), grad),
        lambda grad, z, w: grad * silu_slope(z) * w,
        lambda grad, z, w: (F.gelu(grad) * w, grad),
        lambda grad, z, w: (grad.relu(), grad),
    ],
    ids="scaled inner two broadcast own swapped kept unwritten gated relu".split(),  # noqa: SIM905
)
def test_what_only_looks_like_a_training_step_is_left(after, problems):
    rewritten(lambda x, weight, z, w: after(F.linear(x, weight), z, w), X, W, RESULT, RESULT)
    assert [(p.activation, p.training) for p in problems] == [(None, None)]


def test_grouped_products_are_routed_in_both_directions(problems):
    def block(a, stack, grad):
        offsets = torch.tensor([8, 16], dtype=torch.int32)
        return torch._grouped_mm(a, stack.mT, offsets), torch._grouped_mm(a.T, grad, offsets)

    left = rewritten(block, (16, 8), (2, 16, 8), (16, 16))
    assert left[-2:] == ["grouped_matmul", "grouped_gradient"] and len(problems) == 2


def test_pytorchs_block_scales_are_ours():
    a, b = (torch.empty(rows, 256, dtype=E4M3, device="meta") for rows in (4, 384))
    scale_a, scale_b = torch.empty(2, 4, device="meta").T, torch.empty(3, 2, device="meta").T
    name, given = translate(torch.ops.aten._scaled_mm.default, (a, b.T, scale_a, scale_b), {})
    problem = MATMUL.request(**given).problem
    assert (name, problem.scale_a, problem.scale_b) == ("matmul", "block", "block")


def test_an_outer_product_is_left_for_inductor_to_fuse():
    inputs = torch.randn(2, 8, 1), torch.randn(2, 1, 3)
    module = make_fx(lambda a, b: torch.bmm(a, b), tracing_mode="fake")(*inputs)
    InductorPass()(module.graph)
    module.recompile()
    assert "mul" in module.code and "bmm" not in module.code
    torch.testing.assert_close(module(*inputs), torch.bmm(*inputs))
