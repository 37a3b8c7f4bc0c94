"""One step of each benchmarked model, with the libraries' own classes and random weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
LLAMA_LAYERS = 32
GPT_2 = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
CONTEXT = 512  # tokens in the cache at a decoding step, whose own token fills it
DEVICE = "cuda"

Step = Callable[[torch.nn.Module], torch.Tensor]
"""Runs the model, compiled or not. It leaves the model as it was, so every result is the same."""


@dataclass(frozen=True)
class Case:
    """`build(layers)` gives a model and its step."""

    build: Callable[[int], tuple[torch.nn.Module, Step]]
    target: float


def unmasked_attention() -> str:
    """The name of transformers' own SDPA attention, for which it then builds no mask.

    No sequence here is padded, but transformers cannot see that while it is being compiled. Its
    mask would keep both compiled sides off the fused causal kernels that the eager side gets.
    """
    from transformers import AttentionInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    AttentionInterface.register("unmasked", sdpa_attention_forward)
    return "unmasked"


def llama(layers: int) -> torch.nn.Module:
    import transformers

    config = transformers.LlamaConfig(
        **LLAMA_3_8B, num_hidden_layers=layers, attn_implementation=unmasked_attention()
    )
    with torch.device(DEVICE):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def decode(batch: int, layers: int) -> tuple[torch.nn.Module, Step]:
    import transformers

    model = llama(layers)
    tokens = torch.randint(model.config.vocab_size, (batch, CONTEXT), device=DEVICE)
    cache = transformers.StaticCache(config=model.config, max_cache_len=CONTEXT)
    with torch.no_grad():
        model(tokens[:, :-1], past_key_values=cache, logits_to_keep=1)
    last, lengths = tokens[:, -1:].clone(), [layer.cumulative_length for layer in cache.layers]

    @torch.no_grad()
    def step(model: torch.nn.Module) -> torch.Tensor:
        logits = model(last, past_key_values=cache).logits
        torch._foreach_sub_(lengths, 1)  # so that every step decodes the same position
        return logits

    return model, step


def prefill(length: int, layers: int) -> tuple[torch.nn.Module, Step]:
    model = llama(layers)
    tokens = torch.randint(model.config.vocab_size, (1, length), device=DEVICE)

    @torch.no_grad()
    def step(model: torch.nn.Module) -> torch.Tensor:
        return model(tokens, use_cache=False, logits_to_keep=1).logits

    return model, step


def resnet(batch: int, size: int, _layers: int) -> tuple[torch.nn.Module, Step]:
    import torch._inductor.config
    import torchvision

    # On both compiled sides, this folds each batch norm into its convolution.
    torch._inductor.config.freezing = True
    layout = {"dtype": torch.bfloat16, "memory_format": torch.channels_last}
    with torch.device(DEVICE):
        model = torchvision.models.resnet50().eval().to(**layout)
        images = torch.randn(batch, 3, size, size).to(**layout)
    return model, torch.no_grad()(lambda model: model(images))


def gpt2(batch: int, length: int, _layers: int) -> tuple[torch.nn.Module, Step]:
    """Forward and backward under autocast, then AdamW, which does all its work at a rate of 0."""
    import transformers

    config = transformers.GPT2Config(**GPT_2, attn_implementation=unmasked_attention())
    with torch.device(DEVICE):
        model = transformers.GPT2LMHeadModel(config).train()
        tokens = torch.randint(config.vocab_size, (batch, length))
    model.loss_type = "ForCausalLM"
    optimizer = torch.optim.AdamW(model.parameters(), 0.0, fused=True, capturable=DEVICE == "cuda")
    first_weight = model.transformer.h[0].attn.c_attn.weight

    def step(loss_of: torch.nn.Module) -> torch.Tensor:
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16, cache_enabled=False):
            loss = loss_of(tokens)
        loss.backward()
        optimizer.step()
        return first_weight.grad

    return Loss(model), step


class Loss(torch.nn.Module):
    """Returns no logits, so that a compiler need not keep a float32 copy of them."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens, labels=tokens, use_cache=False).loss


CASES = {
    "decode-1": Case(partial(decode, 1), 1.08),
    "decode-16": Case(partial(decode, 16), 1.08),
    "prefill": Case(partial(prefill, 4096), 1.02),
    "resnet-1": Case(partial(resnet, 1, 224), 1.10),
    "resnet-128": Case(partial(resnet, 128, 224), 1.10),
    "gpt2": Case(partial(gpt2, 8, 1024), 1.10),
}
