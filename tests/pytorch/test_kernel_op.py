"""A user's kernel as a PyTorch operator."""

import pytest
import torch
import torch.nn.functional as F
from exact import BF16

import warploom as wl
import warploom.torch as wt
from warploom import isa
from warploom.torch import specializing


@wl.kernel
def gate(x, z, y, scale=1.0, *, threads=32, relu=False):
    isa.launch(x.shape[0], threads=threads)
    row = isa.block_index()
    result = x[row] * z[row] * scale
    wl.copy(y[row], wl.maximum(result, 0) if relu else result)


@wl.kernel
def gate_backward(x, z, grad_y, grad_x, grad_z, scale: wl.f32):
    isa.launch(x.shape[0], threads=32)
    row = isa.block_index()
    wl.copy(grad_x[row], grad_y[row] * z[row] * scale)
    wl.copy(grad_z[row], grad_y[row] * x[row] * scale)


@wl.kernel
def sums_and_shifted(x, sums, shifted, shift: wl.i32, bias=None):
    for i in wl.loops(i=x.shape[0]):
        sums[i] = 0.0
        for j in wl.loops(j=x.shape[1]):
            sums[i] += x[i, j]
        shifted[i] = x[i, 0] + shift + (0 if bias is None else bias[i])


GATE = wt.kernel_op(gate, {"y": "x"}, backward=gate_backward, dynamic={"x": 0, "z": 0})


def leaves(device, *shape):
    return [torch.randn(shape, device=device, requires_grad=True) for _ in range(2)]


@pytest.fixture
def traces(monkeypatch):
    seen, trace = [], specializing.Specializations._trace

    def counted(*arguments, **point):
        seen.append(point)
        return trace(*arguments, **point)

    monkeypatch.setattr(specializing.Specializations, "_trace", counted)
    return seen


@torch.no_grad()
def test_each_type_layout_and_constant_is_traced_once(device, traces):
    op = wt.kernel_op(gate, {"y": "x"}, dynamic={"x": 0, "z": 0})
    x, z = leaves(device, 16, 16)
    for _ in range(2):
        torch.testing.assert_close(op(x, z), x * z)
        torch.testing.assert_close(op(x[:5], z=z[:5], scale=3), 3 * x[:5] * z[:5])
        assert len(traces) in (1, 4)
        torch.testing.assert_close(op(x.T, z), x.T * z)
        torch.testing.assert_close(op(x.to(BF16), z), (x.to(BF16) * z).to(BF16))
        torch.testing.assert_close(op(x, z, relu=True), F.relu(x * z))
        assert len(traces) == 4
    assert op(x[:0], z[:0]).shape == (0, 16)


def test_loops_are_scheduled_and_outputs_come_from_functions(device):
    def column(x):
        return x.new_empty(len(x))

    op = wt.kernel_op(sums_and_shifted, {"sums": column, "shifted": column})
    x = torch.randn(6, 8, device=device)
    torch.testing.assert_close(op(x, 2), (x.sum(1), x[:, 0] + 2))
    torch.testing.assert_close(op(x, 3, x[:, 1])[1], x[:, 0] + 3 + x[:, 1])


def test_a_schedule_gets_the_first_parameters_that_it_accepts():
    @wl.kernel
    def double(x, y):
        for i in wl.loops(i=x.shape[0]):
            y[i] = 2 * x[i]

    def schedule(start, threads):
        return start.split("i", threads, into=("block", "thread")).bind("block", "block.x")

    op = wt.kernel_op(double, {"y": "x"}, schedule=schedule, space={"threads": [0, 32]})
    assert op(torch.ones(64)).eq(2).all()


def test_opcheck_passes(device):
    torch.library.opcheck(GATE.op, (*leaves(device, 4, 16), 2.0, 32, False))


@pytest.mark.parametrize("way", [lambda f: f, torch.compile, wt.compile], ids=["eager", "pt", "wt"])
def test_the_backward_kernel_gives_the_gradients_for_any_token_count(device, way):
    def ours(x, z):
        return GATE(x, z, 0.5)

    compiled = ours if way(ours) is ours else way(ours, fullgraph=True, dynamic=True)
    for rows, stance in (3, "default"), (7, "fail_on_recompile"):
        x, z = leaves(device, rows, 16)
        with torch.compiler.set_stance(stance):
            grads = torch.autograd.grad(compiled(x, z).sum(), (x, z))
        torch.testing.assert_close(grads, (0.5 * z, 0.5 * x))


def test_a_gradient_that_no_kernel_writes_is_refused():
    @wl.kernel
    def only_x(x, z, grad_y, grad_x):
        isa.launch(x.shape[0], threads=32)
        wl.copy(grad_x[isa.block_index()], grad_y[isa.block_index()] * z[isa.block_index()])

    x, z = leaves("cpu", 2, 16)
    with pytest.raises(wl.Error, match="Give kernel_op a `backward`"):
        wt.kernel_op(gate, {"y": "x"})(x, z).sum().backward()
    op = wt.kernel_op(gate, {"y": "x"}, backward=wt.kernel_op(only_x, {"grad_x": "x"}))
    with pytest.raises(wl.Error, match="`z` needs a gradient, and `only_x` writes none"):
        op(x, z).sum().backward()
    op(x, z.detach()).sum().backward()
    torch.testing.assert_close(x.grad, z)


@pytest.mark.parametrize(
    "mistake, cause",
    [
        (lambda x: wt.kernel_op(gate.function, {"y": "x"}), "marked @wl.kernel"),
        (lambda x: wt.kernel_op(gate, {"out": "x"}), "`outputs` names `out`"),
        (lambda x: wt.kernel_op(gate, {"y": "w"}), "names `w`, and `gate` has x, z"),
        (lambda x: wt.kernel_op(gate, {"y": lambda x: x})(x, x), "a new tensor"),
        (lambda x: wt.kernel_op(gate, {"y": "x"}, space={"warps": [1]}), "keyword-only"),
        (lambda x: wt.kernel_op(gate, {"y": "x"}, dynamic={"x": 2})(x, x), "dimension 2"),
        (lambda x: wt.kernel_op(gate, {"z": "x"})(x, x), r"writes \['y'\]"),
        (lambda x: wt.kernel_op(gate, {"y": "x"}, backward=gate), "writes no `grad_INPUT`"),
        (lambda x: GATE(x), "takes each of these once: x, z, scale"),
        (lambda x: GATE(x, 2.0), "`z: wl.f32`"),
        (lambda x: GATE(x, x, x[0, 0]), "`scale` must be a Python value"),
    ],
)
def test_a_mistake_is_named(mistake, cause):
    x = torch.ones(2, 16)
    with pytest.raises(wl.Error, match=cause):
        mistake(x)
    assert x.eq(1).all()


def test_a_bare_kernel_under_torch_compile_says_to_use_it():
    x = torch.ones(2, 16)
    compiled = wl.compile(gate.trace(x, x, x, 1.0))
    for call in compiled, gate:
        with pytest.raises(wl.Error, match="kernel_op"):
            torch.compile(lambda x, call=call: call(x, x, x + 1, 1.0), backend="eager")(x)


@pytest.mark.gpu
@torch.no_grad()
def test_a_captured_call_replays_with_new_values():
    (x, z), graph = leaves("cuda", 8, 64), torch.cuda.CUDAGraph()
    op = wt.kernel_op(gate, {"y": "x"}, space={"threads": [32, 64]})
    with torch.cuda.graph(graph):  # its first call, which compiles and cannot tune
        y = op(x, z)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(y, x * z)


@pytest.mark.gpu
@torch.no_grad()
def test_the_winner_is_remembered_on_disk(monkeypatch, tmp_path):
    monkeypatch.setenv("WARPLOOM_CACHE", str(tmp_path))
    x, z = leaves("cuda", 512, 1024)
    for _ in range(2):
        op = wt.kernel_op(gate, {"y": "x"}, space={"threads": [7, 32, 128]})
        torch.testing.assert_close(op(x, z), x * z)
        monkeypatch.setattr(specializing, "tune", lambda *_, **__: pytest.fail("tuned again"))
