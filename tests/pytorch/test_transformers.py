"""Models of the transformers package, called as their users call them."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from exact import BF16

import warploom as wl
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


def test_a_steps_mask_is_deferred_with_fixed_sizes_and_stays_the_same(monkeypatch):
    from warploom.torch.huggingface import decoding

    model, batch, masks = tiny(), padded_batch("cpu"), []
    expected = generated(model, batch, 4, cache_implementation="static")
    build = decoding.DeferredMask.build
    monkeypatch.setattr(decoding.DeferredMask, "build", lambda m: masks.append(m) or build(m))

    with torch.compiler.set_stance("force_eager"):
        result = generated(wt.compile(model), batch, 4, cache_implementation="static")

    assert torch.equal(result, expected)
    assert len(masks) == 3 and len({m.arguments["attention_mask"].shape for m in masks}) == 1


def test_generate_reaches_a_model_inside_a_wrapper(problems):
    class Inner(torch.nn.Linear):
        def generate(self, x):
            return self(self(x))

    class Wrapper(torch.nn.Sequential):
        def generate(self, x):
            return self[0].generate(x)

    model, x = Wrapper(Inner(8, 8)).requires_grad_(False), torch.randn(2, 8)
    fast = wt.compile(model)
    for each in fast, copy.deepcopy(fast), wt.compile(fast):
        torch.testing.assert_close(each.generate(x), model.generate(x))
    assert len(problems) == 6


def test_generate_and_forward_each_see_what_the_other_sets():
    class Sampler(torch.nn.Module):
        def forward(self, x):
            self.latest = x + 1
            return torch.nn.functional.dropout(x, 0.5, self.training) * self.gain

        def generate(self, x, gain):
            self.eval()
            self.gain = gain
            result = self(x) + self.latest
            del self.gain
            self.train()
            return result

    model = Sampler()

    assert wt.compile(model).generate(torch.ones(32), 3).tolist() == [5] * 32
    assert model.training and not {"gain", "forward"} & vars(model).keys()


def test_generate_runs_the_encoder_on_our_kernels_too(problems):
    class Translator(transformers.PreTrainedModel):
        def __init__(self):
            super().__init__(transformers.PreTrainedConfig(is_encoder_decoder=True))
            self.encoder = torch.nn.Linear(8, 8).requires_grad_(False)

        def generate(self, x):
            return self.get_encoder()(x)

    model, x = Translator(), torch.randn(2, 8)
    torch.testing.assert_close(wt.compile(model).generate(x), model.generate(x))
    assert len(problems) == 1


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


EXPERTS = {"moe_intermediate_size": 32, "num_experts": 4, "num_experts_per_tok": 2}
KINDS = {
    "llama": {},
    "qwen3_moe": EXPERTS,
    "gemma2": {"head_dim": 32, "sliding_window": 3, "attn_logit_softcapping": 0.02},
    "gpt_oss": {
        "head_dim": 32,
        "sliding_window": 3,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
    },
}
OURS = {"attn_implementation": "warploom", "experts_implementation": "warploom"}


def twins(kind, device):
    """A model that asks for our implementations, and one with its weights on transformers' own."""
    eager = tiny(kind, device, **KINDS[kind], **dict.fromkeys(OURS, "eager"), initializer_range=0.1)
    ours = tiny(kind, device, **KINDS[kind], **OURS)
    ours.load_state_dict(eager.state_dict())
    return ours, eager


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_our_implementations_generate_a_padded_batch_as_eager_does(device, kind, cache, problems):
    (ours, eager), batch = twins(kind, device), padded_batch(device)
    options = {"steps": 2, "cache_implementation": cache, "disable_compile": True}
    assert_near(generated(ours, batch, **options), generated(eager, batch, **options))
    experts = {"qwen3_moe": {"moe"}, "gpt_oss": {"grouped_matmul"}}.get(kind, set())
    assert {p.op for p in problems} == {"attention"} | experts


def test_a_model_that_would_misread_our_masks_is_refused():
    with pytest.raises(wl.Error, match='BloomForCausalLM supports no attention but "eager"'):
        tiny("bloom", attn_implementation="warploom")


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_continuous_batching_gives_eagers_tokens(device, kind, problems):
    (ours, eager), prompts = twins(kind, device), [[3, 4, 5, 6, 7], [8, 9], [10]]
    settings = transformers.GenerationConfig(max_new_tokens=3, do_sample=False, eos_token_id=-1)
    sizes = transformers.ContinuousBatchingConfig(num_blocks=8, block_size=16, max_batch_tokens=16)

    outputs = ours.generate_batch(prompts, settings, sizes, progress_bar=False)

    for output in outputs.values():
        tokens = torch.tensor([output.prompt_ids + output.generated_tokens], device=device)
        logits = eager(tokens).logits[0, -4:-1].float()
        chosen = logits.gather(1, tokens[0, -3:, None])
        assert (chosen >= logits.amax(1, keepdim=True) - 0.05).all()
    assert len(outputs) == 3 and any(p.op == "attention" and p.packed_queries for p in problems)


@pytest.mark.parametrize("first", ["warploom.torch", "transformers.modeling_utils"])
def test_the_implementations_are_known_in_either_order_of_import(first):
    script = f"""
import sys, {first}
assert {first!r} != "warploom.torch" or "transformers" not in sys.modules
import warploom.torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.moe import ExpertsInterface
for kind in AttentionInterface, AttentionMaskInterface, ExpertsInterface:
    assert "warploom" in kind()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_compile_reaches_all_of_a_model_that_asks_for_nothing(kind, problems):
    model, batch = tiny(kind), padded_batch("cpu")
    found = wt.coverage(model, **batch)
    assert found.operations_share == 1 and not found.graph_breaks
    assert ("moe" in {row.operator for row in found.rows}) is (kind == "mixtral")
    (seen,) = (p for p in problems if p.op == "attention")
    assert (seen.causal, seen.kv_heads, seen.mask) == (True, 1, "boolean")


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_training_tracks_an_untouched_twin(device, kind, monkeypatch, problems):
    monkeypatch.setattr("warploom.torch.pre_grad.loss.LEAST_LOGITS", 0)
    twin = tiny(kind, device, **KINDS[kind]).train()
    model, tokens = copy.deepcopy(twin), torch.randint(64, (2, 64), device=device)
    steps = 50 if device == "cuda" else 2  # the simulator is slow

    def losses(model, compiler):
        optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
        loss_of = compiler(lambda: model(tokens, labels=tokens, use_cache=False).loss)
        for _ in range(steps):
            (loss := loss_of()).backward()
            optimizer.step(), optimizer.zero_grad()
            yield loss.item()

    ours, theirs = list(losses(model, wt.compile)), list(losses(twin, lambda f: f))
    assert ours == pytest.approx(theirs, abs=0.05) and ours[-1] < ours[0] - 0.04 * steps
    reached = {"matmul", "attention", "attention_gradient", "linear_loss"}
    assert {p.op for p in problems} >= reached | ({"moe"} if kind == "qwen3_moe" else set())


@torch.no_grad()
@pytest.mark.parametrize("kind", ["qwen2", "qwen3"])
def test_a_decoding_layer_is_a_chain_of_our_launches(device, kind, problems):
    model, batch = tiny(kind, device, head_dim=32, num_hidden_layers=2), padded_batch(device)
    for parameter in model.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    caches = [transformers.StaticCache(model.config, 8) for _ in range(2)]
    for cache in caches:
        model(batch["input_ids"], past_key_values=cache)
    fast, token = wt.compile(model, fullgraph=True), batch["input_ids"][:, -1:].clone()

    for _ in range(2):
        problems.clear()
        result, expected = (
            f(token, past_key_values=c) for f, c in zip((fast, model), caches, strict=True)
        )
        assert_near(result.logits, expected.logits)

    layer = ["matmul", "rotary", "attention", "matmul", "rms_norm", "matmul", "matmul", "rms_norm"]
    assert [p.op for p in problems] == [*layer, *layer, "matmul"]
    for ours, theirs in zip(*(cache.layers for cache in caches), strict=True):
        assert_near(ours.keys, theirs.keys), assert_near(ours.values, theirs.values)
        assert ours.cumulative_length == 7


@pytest.mark.parametrize("reentrant", [False, True])
def test_coverage_follows_a_model_through_gradient_checkpointing(reentrant):
    model, tokens = tiny().train(), torch.ones(1, 4, dtype=torch.long)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    found = wt.coverage(model, tokens, use_cache=False)
    assert sum(row.calls for row in found.rows) >= 9  # seven layers, attention and the head
    assert found.operations_share == 1 or found.graph_breaks
