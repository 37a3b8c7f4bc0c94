"""Models of the transformers package, called as their users call them."""

import pickle

import pytest
import torch
from exact import BF16

import warploom.torch as wt

transformers = pytest.importorskip("transformers")

TINY = {
    "vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1,
    "num_attention_heads": 2, "num_key_value_heads": 1, "eos_token_id": None, "pad_token_id": 0,
}  # fmt: skip


def tiny(kind="llama", device="cpu", dtype=BF16, **changes):
    config = transformers.AutoConfig.for_model(kind, **TINY | changes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).to(device).eval()


def padded_batch(device):
    tokens = torch.randint(1, 64, (2, 5), device=device)
    tokens[0, :2] = 0
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long()}


def assert_near(result, expected):
    assert (result.float() - expected.float()).norm() < 0.02 * expected.float().norm()


def generated(model, batch, steps=3, **options):
    """The logits of each step. The tokens are forced, so that a tie cannot part two runs."""
    output = model.generate(
        **batch, max_new_tokens=steps, do_sample=False, return_dict_in_generate=True,
        output_logits=True, sequence_bias=[[[7], 100.0]], **options,
    )  # fmt: skip
    return torch.stack(output.logits)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_runs_on_our_kernels_and_leaves_the_model_alone(device, cache, problems):
    model, batch = tiny(device=device), padded_batch(device)
    steps = 2 if device == "cpu" else 6
    expected = generated(model, batch, steps)
    fast = wt.compile(model)
    attributes = set(vars(model))

    result = generated(fast, batch, steps, cache_implementation=cache)

    assert_near(result, expected)
    assert {p.m for p in problems if getattr(p, "activation", None) == "swiglu"} == {10, 2}
    assert set(vars(model)) - attributes <= {"_previous_max_cache_length"}
    if (device, cache) == ("cuda", "static"):
        assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def test_generate_reaches_a_model_inside_a_wrapper(problems):
    class Inner(torch.nn.Linear):
        def generate(self, x):
            return self(self(x))

    class Wrapper(torch.nn.Sequential):
        def generate(self, x):
            return self[0].generate(x)

    model, x = Wrapper(Inner(8, 8)).requires_grad_(False), torch.randn(2, 8)
    torch.testing.assert_close(wt.compile(model).generate(x), model.generate(x))
    assert len(problems) == 2


@torch.no_grad()
def test_accelerate_takes_gpt2s_layers(device, problems):
    model, batch = tiny("gpt2", device), padded_batch(device)
    expected = model(**batch).logits

    report = wt.accelerate(model)

    assert (len(report.taken), report.left, report.share) == (5, {}, 1.0)
    assert_near(pickle.loads(pickle.dumps(model))(**batch).logits, expected)
    wt.restore(model)
    model(**batch)
    assert len(problems) == 5
