"""accelerate, restore and record."""

import copy
import pickle

import pytest
import torch
from exact import BF16
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import warploom as wl
import warploom.torch as wt
from warploom import workloads
from warploom.ir.dtypes import f32
from warploom.operators.conv.problem import Conv2d
from warploom.operators.matmul.problem import Matmul
from warploom.torch import accelerating, layers


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def network():
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3, padding="same"),
        nn.BatchNorm2d(4),
        nn.Conv2d(4, 2, 3, padding=1, padding_mode="reflect"),
        nn.Flatten(),
        nn.Linear(8, 8),
        Doubled(8, 8),
        nn.Linear(8, 8, bias=False),
    )
    model[6].weight = model[4].weight
    return model


@torch.backends.cudnn.flags(allow_tf32=False)
def test_accelerate_changes_only_the_kernels_and_can_be_undone(device, problems, monkeypatch):
    monkeypatch.setattr(layers, "LEAST_TRACKED_PRODUCTS", 0)
    model, x, hooked = network().to(device), torch.randn(3, 2, 2, 2, device=device), []
    plain, parameters = copy.deepcopy(model), list(model.parameters())
    model[4].register_forward_hook(lambda *_: hooked.append(True))

    report = wt.accelerate(model)

    assert report.taken == ["0", "4", "6"]
    assert "reflect" in report.left["2"] and "Doubled" in report.left["5"]
    assert str(report).startswith("Warploom took 3 of 5 layers.")
    assert list(model.state_dict()) == list(plain.state_dict())
    assert all(now is before for now, before in zip(model.parameters(), parameters, strict=True))
    results = [each(x) for each in (model, plain)]
    assert len(problems) == 3 and hooked
    for result in results:
        result.square().sum().backward()
    torch.testing.assert_close(*results)
    for ours, theirs in zip(parameters, plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-4, atol=1e-4)

    wt.restore(model)
    assert list(map(type, model)) == list(map(type, plain))


def test_a_swapped_layer_survives_pickling_and_a_cast_that_we_cannot_serve(problems):
    layer, x = nn.Linear(8, 8), torch.randn(3, 8)
    wt.accelerate(layer)
    loaded = pickle.loads(pickle.dumps(layer))
    torch.testing.assert_close(loaded(x), layer.double()(x.double()).float())
    assert len(problems) == 1
    assert wt.accelerate(layer).left == {"": "torch.float64 is not supported"}
    assert type(layer) is nn.Linear


@pytest.mark.parametrize("transform", [torch.func.jacfwd, torch.func.jacrev, torch.vmap])
def test_a_swapped_layer_is_right_under_function_transforms(transform):
    layer, x = nn.Linear(8, 8), torch.randn(3, 8)
    expected = transform(layer)(x)
    wt.accelerate(layer)
    torch.testing.assert_close(transform(layer)(x), expected)


@pytest.mark.filterwarnings("ignore:`torch.jit.script")
@pytest.mark.parametrize(
    "trace, calls",
    [
        (lambda model, x: torch.fx.symbolic_trace(model), 0),
        (lambda model, x: torch.jit.script(model), 0),
        (lambda model, x: torch.export.export(model, (x,)).module(), 2),
    ],
    ids=["fx", "script", "export"],
)
def test_an_accelerated_model_can_be_traced(trace, calls, problems):
    model = nn.Sequential(nn.Conv2d(2, 4, 1), nn.Flatten(), nn.Linear(16, 8))
    x = torch.randn(3, 2, 2, 2)
    expected = model(x)
    wt.accelerate(model)
    torch.testing.assert_close(trace(model, x)(x), expected)
    assert len(problems) == calls


def test_a_compiled_layer_leaves_a_tensor_subclass_to_pytorch(problems):
    layer, x = nn.Linear(8, 8), TwoTensor(torch.randn(3, 8), torch.randn(3, 8))
    expected = layer(x.b)
    wt.accelerate(layer)
    torch.testing.assert_close(torch.compile(layer, backend="aot_eager")(x).b, expected)
    assert not problems


def test_a_swapped_layer_follows_later_changes():
    x, plain = torch.randn(1, 2, 4, 4), nn.Sequential(nn.Conv2d(2, 2, 3, 1, 1), nn.Linear(4, 4))
    model = copy.deepcopy(plain)
    wt.accelerate(model)
    for each in model, plain:
        each[0].padding_mode = "circular"
        each[1].weight = nn.Parameter(each[1].weight.detach().to_sparse())
    torch.testing.assert_close(model(x), plain(x))
    assert wt.accelerate(model).left["1"] == "its weight is sparse"


def test_restore_reaches_a_layer_that_was_parametrized_after_the_swap(problems):
    layer = nn.Linear(8, 8)
    wt.accelerate(layer)
    nn.utils.parametrizations.weight_norm(layer)
    wt.restore(layer)
    layer(torch.randn(3, 8))
    nn.utils.parametrize.remove_parametrizations(layer, "weight")
    assert not problems and type(layer) is nn.Linear


def test_layers_are_tried_under_the_autocast_that_they_ran_in(problems):
    class Mixed(nn.Sequential):
        @torch.autocast("cpu", BF16)
        def forward(self, model):
            return super().forward(model)

    report = wt.accelerate(Mixed(nn.Linear(8, 16), nn.Linear(16, 8)), model=torch.randn(3, 8))
    assert report.taken == ["0", "1"]
    assert [problem.a.name for problem in problems] == ["bf16"] * 2


def test_layers_that_measure_slower_or_are_refused_are_left(monkeypatch):
    def time(calls, x):
        if x.ndim == 4:
            raise wl.Error("no kernel serves it.")
        return [3.0, 2.0] if x.shape[-1] == 8 else [2.0, 3.0]

    monkeypatch.setattr(accelerating, "_time", time)
    model = nn.Sequential(*network()[:4], nn.Linear(8, 4), nn.Linear(4, 4))
    before = copy.deepcopy(model.state_dict())

    report = wt.accelerate(model, torch.randn(3, 2, 2, 2))

    assert report.taken == ["5"]
    assert report.left["4"] == "it measured 3.0 us, and PyTorch's 2.0 us"
    assert report.left["0"] == "no kernel serves it."
    assert model[1].training and not model[4]._forward_pre_hooks
    torch.testing.assert_close(model.state_dict(), before)


def test_an_example_gives_every_layer_a_verdict(device):
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)).to(device, BF16)
    report = wt.accelerate(model, torch.randn(8, 64, device=device, dtype=BF16))
    assert [*report.taken, *report.left] == ["0", "1"]
    assert all(why.startswith("it measured") for why in report.left.values())


def test_an_accelerated_model_compiles_with_no_graph_break(problems):
    model, x = (
        nn.Sequential(*network()[:1], nn.Flatten(), nn.Linear(16, 8)),
        torch.randn(3, 2, 2, 2),
    )
    expected = model(x)
    wt.accelerate(model)
    result = torch.compile(model, fullgraph=True, backend="aot_eager")(x)
    torch.testing.assert_close(result, expected)
    assert len(problems) == 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_record_writes_a_workload_with_counts(tmp_path, mode, where):
    layer = nn.Linear(16, 16)
    model = nn.Sequential(nn.Conv2d(8, 16, 3, bias=False), nn.Flatten(), layer, layer)
    model.to(where, BF16, memory_format=torch.channels_last)
    x = torch.zeros(4, 8, 3, 3, device=where, dtype=BF16).to(memory_format=torch.channels_last)

    with mode(), wt.record(tmp_path / "model.csv") as recording:
        model(x)

    expected = {Conv2d(4, (3, 3), 8, 16, (3, 3)): 1, Matmul(4, 16, 16, bias=True): 2}
    assert recording.counts == expected
    saved = workloads.read(tmp_path / "model.csv").entries
    assert {entry.problem: entry.count for entry in saved} == expected


def test_record_sees_backward_products_our_own_calls_and_what_it_must_skip():
    x, weight = torch.randn(4, 8), torch.randn(12, 8, requires_grad=True)
    with wt.record() as recording:
        (x @ weight.T).mul(2).sum().backward()
        wt.linear(x, weight.detach(), activation="relu")
        x.double() @ x.double().T
    x @ weight.T

    types = {"a": f32, "b": f32, "out": f32}
    assert recording.counts == {
        Matmul(4, 12, 8, **types): 1,
        Matmul(12, 8, 4, trans_a=True, trans_b=False, **types): 1,
        Matmul(4, 12, 8, activation="relu", **types): 1,
    }
    assert "skipped: aten.mm: the element type float64" in str(recording)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_recording_leaves_normalisation_as_it_is(device, mode):
    model = nn.Sequential(*network()[:2], nn.Upsample(scale_factor=2)).to(device)
    plain, x = copy.deepcopy(model), torch.randn(3, 2, 2, 2, device=device)
    with mode(), wt.record() as recording:
        result = model(x)
    torch.testing.assert_close([result, model.state_dict()], [plain(x), plain.state_dict()])
    assert recording.counts.total() == 1


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("layout, rows", [(torch.jagged, [5]), (torch.strided, [])])
def test_record_lets_nested_tensors_through(mode, layout, rows):
    layer, parts = nn.Linear(8, 8), torch.randn(5, 8).split(3)
    with mode():
        x = torch.nested.nested_tensor(list(parts), layout=layout)
        with wt.record() as recording:
            result = layer(x)
        torch.testing.assert_close(result.unbind(), tuple(map(layer, parts)))
    assert [problem.m for problem in recording.counts] == rows


def test_our_own_calls_are_recorded_on_the_meta_device_as_on_any_other():
    def counts(where):
        x, image = (torch.ones(s, device=where, requires_grad=True) for s in [(4, 4), (2, 2, 3, 3)])
        with wt.record() as recording:
            wt.linear(x, x, c=x, activation="relu").backward(x)
            wt.conv2d(image, image, padding=1, epilogue=abs)
            wt.dot(x, x, scale_x=2)
        return recording.counts

    assert counts("meta") == counts("cpu")


@torch.no_grad()
def test_record_counts_products_in_place_and_reports_those_that_are_hidden():
    x, block = torch.randn(2, 8, 8), nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
    with wt.record() as recording:
        x[0].addmm_(x[1], x[1])
        nn.Conv1d(8, 8, 1)(x)
        block(x)
    assert [problem.residual for problem in recording.counts] == [True]
    skipped = [reason.split(":")[0] for reason in recording.skipped]
    assert skipped == ["aten.convolution", "aten._transformer_encoder_layer_fwd"]


@pytest.mark.parametrize("name, cause", [("", "it is a folder"), ("no/model.csv", "no folder")])
def test_record_refuses_a_bad_path_before_the_run(tmp_path, name, cause):
    with pytest.raises(wl.Error, match=cause), wt.record(tmp_path / name):
        pytest.fail("the block ran")


def sizes_in(path):
    return [entry.problem.m for entry in workloads.read(path).entries]


def test_record_saves_on_ctrl_c_and_keeps_an_earlier_file_from_an_empty_or_crashed_block(tmp_path):
    path = tmp_path / "model.csv"
    with pytest.raises(KeyboardInterrupt), wt.record(path):
        torch.ones(3, 8) @ torch.ones(8, 8)
        raise KeyboardInterrupt
    with pytest.warns(UserWarning, match="left as it was"), wt.record(path):
        pass
    with pytest.raises(ZeroDivisionError, match=r"model\.partial\.csv"), wt.record(path):
        torch.ones(5, 8) @ torch.ones(8, 8)
        raise ZeroDivisionError
    assert (sizes_in(path), sizes_in(tmp_path / "model.partial.csv")) == ([3], [5])


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("where", ["meta", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_pytorchs_attention_is_recorded_as_attention_on_every_device(where, masked, mode):
    leaf = torch.ones(2, 4, 16, 64, device=where, dtype=BF16, requires_grad=True)
    options = {"attn_mask": leaf[0, 0, :, :16].detach()} if masked else {"is_causal": True}
    with mode(), wt.record() as recording:
        q = leaf * 2
        y = nn.functional.scaled_dot_product_attention(
            q, q[:, :2], q[:, :2], enable_gqa=True, **options
        )
        if y.requires_grad:
            y.sum().backward()
    passes = ["attention", "attention_gradient"][: 1 + y.requires_grad]
    assert y.shape == q.shape and not recording.skipped
    assert [(p.op, p.kv_heads, p.causal) for p in recording.counts] == [
        (op, 2, not masked) for op in passes
    ]


@pytest.mark.gpu
def test_a_small_call_under_autograd_is_left_to_pytorch(problems):
    layer, x = nn.Linear(4096, 4096).to("cuda", BF16), torch.ones(4096, 4096).to("cuda", BF16)
    wt.accelerate(layer)
    layer(x[:16]), layer(x), torch.no_grad()(layer)(x[:8])
    assert [problem.m for problem in problems] == [4096, 8]


def test_the_report_counts_the_weights_that_no_swapped_layer_reaches(problems):
    block = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    experts = nn.ParameterList([torch.ones(8, 8, 8)])
    model = nn.ModuleList([block, experts, nn.Linear(8, 16), nn.Embedding(99, 8)])
    report = wt.accelerate(model)
    assert report.taken == ["2"] and report.share == 2 / 16
    assert str(report).startswith("Warploom took 1 of 6 layers. They hold 12% of the weights.")
    assert "bypasses" in report.left["0.linear1"] and "ParameterList" in report.left["1"]
    block.self_attn.batch_first = False
    assert wt.accelerate(model).taken == ["0.linear1", "0.linear2", "2"]
    torch.no_grad()(block.eval())(torch.ones(2, 1, 8))
    assert len(problems) == 2
