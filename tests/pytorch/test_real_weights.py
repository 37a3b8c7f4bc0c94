"""Trained models from the hub agree with eager PyTorch."""

import pytest
import torch
from exact import BF16, F16

import warploom.torch as wt

transformers = pytest.importorskip("transformers")


def from_hub(kind, name, **options):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        return kind.from_pretrained(name, **options).eval(), tokenizer
    except OSError as error:
        pytest.skip(f"cannot download {name}: {str(error).splitlines()[0]}")


@pytest.mark.gpu
@torch.no_grad()
def test_an_encoder_embeds_a_padded_batch_as_eager_does(problems):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, tokenizer = from_hub(transformers.AutoModel, name, dtype=F16)
    texts = ["A loom.", "The warp is held taut while the weft is drawn through it, row by row."]
    batch = tokenizer(texts, padding=True, return_tensors="pt").to("cuda")

    result, expected = (f(**batch).last_hidden_state for f in (wt.compile(model.cuda()), model))

    real = batch["attention_mask"].bool()
    torch.testing.assert_close(result[real], expected[real], rtol=0.02, atol=0.02)
    assert [p.mask for p in problems if p.op == "attention"] == ["boolean"] * 6


def test_a_language_model_gives_eagers_greedy_tokens_in_the_simulator(problems):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    kind = transformers.AutoModelForCausalLM
    model, tokenizer = from_hub(kind, name, dtype=BF16, num_hidden_layers=2)
    options = {"max_new_tokens": 2, "do_sample": False, "cache_implementation": "static"}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    prompt = tokenizer("The capital of France is", return_tensors="pt")

    result, expected = (f.generate(**prompt, **options) for f in (wt.compile(model), model))

    assert result.sequences.tolist() == expected.sequences.tolist()
    for ours, theirs in zip(result.logits, expected.logits, strict=True):
        assert (ours - theirs).norm() < 0.02 * theirs.norm()
    assert {"matmul", "attention", "rotary"} <= {p.op for p in problems}
