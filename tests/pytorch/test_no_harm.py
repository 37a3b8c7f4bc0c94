"""A model is exactly as it was after we have run it, and accepts all that it accepted before."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from exact import BF16
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import warploom.torch as wt


def tiny_llama(transformers):
    config = transformers.LlamaConfig(
        vocab_size=32, hidden_size=32, intermediate_size=32, num_hidden_layers=1,
        num_attention_heads=2, num_key_value_heads=1, use_cache=False,
    )  # fmt: skip
    return transformers.LlamaForCausalLM(config).to(BF16).eval()


def test_a_checkpoint_of_a_compiled_model_holds_every_weight(tmp_path, problems):
    accelerate, transformers = map(pytest.importorskip, ["accelerate", "transformers"])
    safetensors = pytest.importorskip("safetensors.torch")
    model = tiny_llama(transformers)
    before = copy.deepcopy(model.state_dict())
    with torch.no_grad():
        wt.compile(model)(torch.arange(4)[None])
    assert [p.n for p in problems if p.op == "matmul"] == [64, 32, 64, 32, 32], "layers were joined"

    accelerator = accelerate.Accelerator(cpu=True)
    accelerator.save_model(model, tmp_path / "model")
    accelerator.prepare(model)
    accelerator.save_state(tmp_path / "state")
    safetensors.save_file(model.state_dict(), tmp_path / "model.safetensors")

    for folder in "model", "state", ".":
        saved = safetensors.load_file(tmp_path / folder / "model.safetensors")
        torch.testing.assert_close(saved, dict(before), rtol=0, atol=0)
    torch.save(model.model.layers[0].self_attn.k_proj.state_dict(), tmp_path / "layer.pt")
    weight = torch.load(tmp_path / "layer.pt")["weight"]
    assert weight.untyped_storage().nbytes() == weight.nbytes


class Siblings(nn.Module):
    def __init__(self, widths, bias=False):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, width, bias) for width in widths)

    def forward(self, x):
        return torch.cat([layer(x) for layer in self.layers], -1)


@torch.no_grad()
def test_weights_that_something_else_owns_still_follow_it(problems):
    model, x, owners = Siblings([8, 8]), torch.ones(2, 8), np.ones((2, 8, 8), np.float32)
    for layer, owner in zip(model.layers, owners[::-1], strict=True):
        layer.weight = nn.Parameter(torch.from_numpy(owner))
    compiled = wt.compile(model)
    assert compiled(x).eq(8).all()
    owners *= 2
    assert compiled(x).eq(16).all()
    assert len(problems) == 2


@st.composite
def modules(draw):
    """Sibling layers whose weights may be tied, transposed, or parts of one larger tensor."""
    widths = draw(st.lists(st.sampled_from([3, 8, 16]), min_size=1, max_size=5))
    model = Siblings(widths, draw(st.booleans()))
    pool = torch.randn(len(widths), 20, 8)
    for layer, spare in zip(model.layers, pool, strict=True):
        weight, first = layer.weight.detach(), model.layers[0].weight
        choices = [weight, weight.T.contiguous().T, spare[1 : 1 + len(weight)]]
        tied = draw(st.booleans()) and first.shape == weight.shape
        layer.weight = first if tied else nn.Parameter(draw(st.sampled_from(choices)))
    return model


def facts_of(model):
    return [
        (name, id(p), p.data_ptr(), p.untyped_storage().nbytes(), p.stride(), p.tolist())
        for name, p in model.named_parameters(remove_duplicate=False)
    ]


@settings(max_examples=6)
@given(modules(), st.permutations(["compile", "accelerate", "restore"]))
def test_no_parameter_changes_its_address_storage_size_or_value(model, steps):
    torch.compiler.reset()
    x, before = torch.randn(2, 8), facts_of(model)
    expected = model(x).detach()
    for step in steps:
        made = getattr(wt, step)(model)
        with torch.no_grad():
            torch.testing.assert_close((made if step == "compile" else model)(x), expected)
        assert facts_of(model) == before


def with_parameter(layer, name, *shape):
    setattr(layer, name, nn.Parameter(torch.randn(shape)))
    return layer


def linear():
    return nn.Linear(16, 8)


UNUSUAL = {
    "0-d bias": lambda: (with_parameter(linear(), "bias"), torch.randn(2, 16)),
    "one bias": lambda: (with_parameter(linear(), "bias", 1), torch.randn(2, 16)),
    "2-d bias": lambda: (with_parameter(linear(), "bias", 2, 1), torch.randn(2, 16)),
    "1-d weight": lambda: (with_parameter(nn.Linear(8, 1, False), "weight", 8), torch.ones(2, 8)),
    "negated": lambda: (linear(), torch.full((2, 16), 1j).conj().imag),
    "vector": lambda: (linear(), torch.randn(16)),
    "no rows": lambda: (linear(), torch.randn(2, 0, 16)),
    "no depth": lambda: (with_parameter(linear(), "weight", 8, 0), torch.randn(2, 0)),
    "expanded": lambda: (linear(), torch.randn(1, 1).expand(3, 16)),
    "many batches": lambda: (linear(), torch.randn(20, 20, 3, 2, 16).permute(3, 1, 0, 2, 4)),
    "past the simulator": lambda: (nn.Linear(2048, 2048), torch.ones(600, 2048)),
    "no images": lambda: (nn.Conv2d(2, 2, 3), torch.randn(0, 2, 4, 4)),
    "one image": lambda: (nn.Conv2d(2, 2, 3), torch.randn(2, 4, 4)),
    "wide padding": lambda: (nn.Conv2d(1, 4, 1, padding=1200), torch.randn(1, 1, 1, 1)),
}


@torch.no_grad()
@pytest.mark.parametrize("way", ["accelerate", "compile"])
@pytest.mark.parametrize("case", UNUSUAL)
def test_a_layer_accepts_what_pytorchs_does(case, way):
    layer, x = UNUSUAL[case]()
    expected = layer(x)
    if way == "accelerate":
        wt.accelerate(layer)
    result = (layer if way == "accelerate" else wt.compile(layer))(x)
    torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4)


def test_a_swapped_layer_takes_a_gradient_with_no_memory():
    layer = linear()
    wt.accelerate(layer)
    F.relu(layer(torch.randn(2, 16))).sgn().sum().backward()
    assert not layer.weight.grad.any()


@pytest.mark.parametrize("frozen", [True, False], ids=["the input", "the weight"])
def test_what_no_gradient_needs_may_be_overwritten_as_in_pytorch(frozen):
    def gradient(layer):
        leaf = torch.ones(2, 16, requires_grad=frozen)
        y = layer.requires_grad_(not frozen)(x := leaf * 2)
        (x if frozen else layer.weight).detach().zero_()
        return torch.autograd.grad(y.sum(), leaf if frozen else layer.weight)[0]

    theirs = linear()
    wt.accelerate(ours := copy.deepcopy(theirs))
    found, expected = gradient(ours), gradient(theirs)

    torch.testing.assert_close(found, expected, check_stride=True)
