"""Whole models through Inductor."""

import pytest
import torch
import torch._inductor.config
import torch.nn.functional as F
from exact import BF16, E4M3, assert_exact, integers, product
from torch import nn
from torch._inductor.compile_fx import compile_fx
from torch._inductor.utils import run_and_get_code

import warploom.torch as wt
from warploom.calls.torch_ops import TorchOp
from warploom.torch.inductor.editing import arguments
from warploom.torch.sites import LaunchSite


class Mlp(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.gate, self.up = (nn.Linear(width, 2 * width, bias=False) for _ in range(2))
        self.down = nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(F.silu(self.gate(x)) * self.up(x))


def assert_near(result, expected):
    torch.testing.assert_close(result, expected, rtol=0.03, atol=0.03)


@pytest.fixture(autouse=True)
def uncached():
    with torch.compiler.config.patch(force_disable_caches=True):
        yield


@torch.no_grad()
def test_one_compilation_serves_every_token_count(device, problems):
    model = Mlp().to(device, BF16)
    compiled = wt.compile(model, fullgraph=True, dynamic=True, constant_weights=True)
    for tokens, stance in (3, "default"), (7, "fail_on_recompile"):
        x = torch.randn(2, tokens, 64, device=device, dtype=BF16)
        with torch.compiler.set_stance(stance), wt.record() as recording:
            result = compiled(x)
        assert_near(result, model(x))
        assert [(p.m, p.n, p.activation, p.bias, p.residual) for p in recording.counts] == [
            (2 * tokens, 256, "swiglu", False, False),
            (2 * tokens, 64, None, True, True),
        ]


@pytest.mark.parametrize("training", [False, True])
def test_only_an_inference_graph_reads_weights_early(training):
    promises = []

    def note(graph):
        calls = graph.find_nodes(op="call_function", target=torch.ops.warploom.matmul.default)
        promises.extend(arguments(call)["constant_weights"] for call in calls)

    model = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(2)))
    compiled = wt.compile(
        model, constant_weights=True, options={"post_grad_custom_post_pass": note}
    )
    with torch.set_grad_enabled(training):
        result = compiled(torch.randn(8, 8, requires_grad=training))
    if training:
        result.backward(torch.ones(8, 8))
    assert promises == ([False] * 6 if training else [True] * 2)


@torch.no_grad()
@pytest.mark.parametrize("nested", ["branch", "region"])
def test_the_inputs_of_a_nested_graph_are_not_read_early(nested):
    promises = []

    def note(graph):
        calls = graph.find_nodes(op="call_function", target=torch.ops.warploom.matmul.default)
        promises.extend(arguments(call)["constant_weights"] for call in calls)

    def square(y):
        return y @ y

    region = torch.compiler.nested_compile_region(square)

    def block(weight, flag):
        y = square(weight)
        return torch.cond(flag, square, square, (y,)) if nested == "branch" else region(region(y))

    inputs = nn.Parameter(torch.eye(8)), torch.tensor(True)
    options = {"post_grad_custom_post_pass": note}
    assert_near(wt.compile(block, constant_weights=True, options=options)(*inputs), inputs[0])
    assert promises[-1] and set(promises[:-1]) == {False}


def test_branches_agree_on_the_layout_of_a_convolution():
    def block(x, taps, flag):
        return torch.cond(flag, lambda: F.conv2d(x, taps), lambda: F.conv_transpose2d(x, taps))

    x, taps = torch.randn(2, 4, 3, 3), torch.randn(4, 4, 1, 1)
    compiled = wt.compile(block, options={"layout_optimization": False})
    assert_near(compiled(x, taps, torch.tensor(True)), F.conv2d(x, taps))


def test_what_is_saved_for_the_backward_pass_serves_every_token_count(device):
    def block(x):
        return F.linear(x, weights[0]) @ F.linear(x, weights[1]).mT

    weights = [nn.Parameter(torch.randn(8, 8, device=device)) for _ in range(2)]
    compiled = wt.compile(block, fullgraph=True, dynamic=True)
    for tokens in 3, 5:
        x, grad = (torch.randn(2, tokens, width, device=device) for width in (8, tokens))
        assert_near(*(torch.autograd.grad(f(x), weights, grad) for f in (compiled, block)))


def test_a_product_of_fp8_keeps_pytorchs_result_type():
    x = integers("cpu", 16, 16, dtype=E4M3, low=0, high=1)
    result = wt.compile(lambda x: x @ x)(x)
    assert result.dtype == E4M3
    assert_exact(result, product(x, x))


def test_an_operand_that_is_also_returned_is_computed_once():
    def block(x, weight):
        y = x.sin().flatten(0, 1)
        return y @ weight, y

    inputs = torch.randn(2, 4, 8), torch.randn(8, 8)
    results, (code,) = run_and_get_code(wt.compile(block), *inputs)
    torch.testing.assert_close(results, block(*inputs))
    assert code.count("= empty_strided_cpu(") == 1


def test_an_fp8_operand_keeps_the_layout_that_it_was_given(device, problems):
    def block(a, b):
        return wt.matmul(a, b.to(E4M3).T.contiguous().T)

    a, b = integers(device, 16, 32, dtype=E4M3), integers(device, 32, 16)
    assert_exact(wt.compile(block, fullgraph=True)(a, b), product(a, b))
    assert [problem.trans_b for problem in problems] == [True]


@torch.no_grad()
@pytest.mark.parametrize("given", ["module", "method", "function"])
def test_layers_are_joined_however_the_model_is_given(device, given, problems):
    model, x = Mlp().to(device, BF16), torch.randn(3, 64, device=device, dtype=BF16)
    target = {"module": model, "method": model.forward, "function": lambda x: model(x)}[given]
    assert_near(wt.compile(target)(x), model(x))
    assert [p.activation for p in problems] == ["swiglu", None]


@torch.no_grad()
def test_blocks_that_are_compiled_one_by_one_share_their_code(device):
    x = torch.randn(3, 8, device=device, dtype=BF16)
    for stance in "default", "fail_on_recompile":
        block = Mlp(8).to(device, BF16)
        with torch.compiler.set_stance(stance):
            assert_near(wt.compile(block)(x), block(x))


def test_compile_is_a_decorator_with_arguments_too(problems):
    @wt.compile(fullgraph=True)
    def square(x):
        return x @ x

    assert_near(square(torch.eye(8)), torch.eye(8))
    assert len(problems) == 1


@pytest.mark.gpu
@torch.no_grad()
def test_cuda_graphs_replay_with_new_inputs(problems):
    model = nn.Sequential(Mlp(256), nn.LayerNorm(256), Mlp(256)).to("cuda", BF16)
    compiled = wt.compile(model, fullgraph=True, mode="reduce-overhead")
    for _ in range(5):
        problems.clear()
        x = torch.randn(16, 256, device="cuda", dtype=BF16)
        assert_near(compiled(x), model(x))
    assert not problems, "the last call should have been a replay"


@pytest.mark.gpu
def test_a_training_step_has_pytorchs_gradients(problems):
    model = nn.Sequential(Mlp(), nn.Linear(64, 203), nn.GELU()).cuda()
    x, gradients = torch.randn(4, 32, 64, device="cuda"), []
    for function in model, wt.compile(model, fullgraph=True):
        with torch.autocast("cuda", BF16):
            loss = function(x).float().square().mean()
        gradients.append(torch.autograd.grad(loss, list(model.parameters())))
    assert len(problems) >= 9
    for ours, theirs in zip(*gradients, strict=True):
        assert (ours - theirs).norm() < 0.02 * theirs.norm()


@torch.no_grad()
@torch._inductor.config.patch(freezing=True)
def test_freezing_folds_batch_norm_into_our_convolution(device, problems, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # which would take it on the CPU
    model = nn.Sequential(nn.Conv2d(32, 16, 3), nn.BatchNorm2d(16), nn.ReLU())
    model[1].running_mean.normal_()
    model.eval().to(device, BF16, memory_format=torch.channels_last)
    x = torch.randn(2, 32, 6, 6, device=device, dtype=BF16).to(memory_format=torch.channels_last)
    assert_near(wt.compile(model)(x), model(x))
    assert [(p.bias, p.activation, p.channels_last) for p in problems] == [(True, "relu", True)]


def promises_in(function, *inputs):
    promises = []

    def note(graph):
        calls = graph.find_nodes(op="call_function", target=torch.ops.warploom.matmul.default)
        promises.extend(arguments(call)["constant_weights"] for call in calls)

    with torch.no_grad():
        wt.compile(function, options={"post_grad_custom_post_pass": note})(*inputs)
    return promises


def test_weights_are_read_early_with_no_promise_only_after_an_ordinary_kernel():
    def block(x, tokens, table, changed):
        first = x @ table
        second = F.embedding(tokens, table) @ table @ table
        third = second @ changed
        changed.add_(1)
        return first, third, second @ table.sin()

    inputs = torch.ones(2, 8), torch.tensor([0, 1]), torch.ones(8, 8), torch.ones(8, 8)
    assert promises_in(block, *inputs) == [False, True, True, False, False]


@torch.no_grad()
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_code_launches_without_the_dispatcher_or_the_checks(device, dynamic, monkeypatch):
    def block(x, first, second):
        return torch.cat([F.linear(x, first), F.linear(x, second)], -1) @ torch.cat([first, second])

    def check(rows, shift=0):
        x, first = integers(device, rows, 16), integers(device, 16, 16, low=-1, high=1)
        second = integers(device, 16 * 16 + shift, low=-1, high=1)[shift:].view(16, 16)
        assert_exact(compiled(x, first, second), block(*(y.double() for y in (x, first, second))))

    compiled = wt.compile(block, dynamic=dynamic)
    counts = [3, 5] if dynamic else [3]
    for rows in counts:
        check(rows)
    with monkeypatch.context() as patch:
        patch.setattr(TorchOp, "run", lambda *_: pytest.fail("the call was prepared again"))
        for rows in counts:
            check(rows)
    check(3, shift=1)


def test_a_call_site_tells_apart_arguments_that_were_first_one_tensor():
    site, (x, y) = LaunchSite("dot"), integers("cpu", 2, 8, dtype=torch.float32)
    for other in x, y:
        assert site.call(x, other, None, None, None) == x @ other


@torch.no_grad()
@pytest.mark.parametrize("hook", [None, "post_grad_custom_pre_pass", "post_grad_custom_post_pass"])
def test_an_engine_that_drives_inductor_gets_the_same_kernels(hook, problems):
    def backend(graph_module, inputs):
        options = {hook: wt.InductorPass()} if hook else wt.inductor_options()
        return compile_fx(graph_module, inputs, config_patches=options)

    model, x = Mlp().to(BF16), torch.randn(3, 64, dtype=BF16)
    assert_near(torch.compile(model, backend=backend)(x), model(x))
    assert [(p.activation, p.residual) for p in problems] == [("swiglu", False), (None, True)]


@torch.no_grad()
def test_four_bit_layers_are_joined_and_take_their_residual(device, problems):
    model, x = Mlp(128).to(device, BF16), torch.randn(1, 3, 128, device=device, dtype=BF16)
    wt.quantize(model)
    expected = model(x)
    problems.clear()
    assert_near(wt.compile(model, fullgraph=True)(x), expected)
    assert [(p.n, p.activation, p.residual) for p in problems] == [
        (512, "swiglu", False),
        (128, None, True),
    ]


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("kind, op", [(nn.LayerNorm, "layer_norm"), (nn.RMSNorm, "rms_norm")])
def test_a_norm_between_products_is_ours_unless_a_gradient_reads_it(
    device, kind, op, training, problems
):
    model = nn.Sequential(nn.Linear(16, 32), kind(32), nn.Linear(32, 8)).to(device, BF16)
    for parameter in model[1].parameters():
        nn.init.normal_(parameter)
    x = torch.randn(2, 3, 16, device=device, dtype=BF16)
    with torch.set_grad_enabled(training):
        assert_near(wt.compile(model)(x), model(x))
    assert [p.op for p in problems] == ["matmul", *[op] * (not training), "matmul"]
