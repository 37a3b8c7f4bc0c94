"""Tokens a second from `generate`, beside transformers' own compiled static-cache generation.

python -m benchmarks.models.generation [MODEL...] [--layers N]
"""

import argparse
import time
from functools import partial

import torch

import warploom.torch as wt
from benchmarks.models.cases import LLAMA_1B, LLAMA_3_8B, language_model
from benchmarks.verdicts import at_least, finish
from warploom.tuning.timing import interleave

MODELS = {"1b": (LLAMA_1B, 16), "8b": (LLAMA_3_8B, 16)}
PROMPT_TOKENS, NEW_TOKENS = 256, 256
ROUNDS = 3


def token_us(model: torch.nn.Module, prompt: torch.Tensor) -> float:
    """A whole call, the prompt's pass included, over its new tokens."""
    start = time.perf_counter()
    model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        min_new_tokens=NEW_TOKENS,
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        cache_implementation="static",
        pad_token_id=0,
    ).cpu()
    return 1e6 * (time.perf_counter() - start) / NEW_TOKENS


def run(name: str, most_layers: int) -> bool:
    sizes, layers = MODELS[name]
    model = language_model(sizes, min(layers, most_layers), attention="sdpa")
    prompt = torch.randint(model.config.vocab_size, (1, PROMPT_TOKENS), device=model.device)
    sides = {"transformers": model, "warploom": wt.compile(model)}
    laps = {side: partial(token_us, each, prompt) for side, each in sides.items()}
    interleave(laps, 2)  # these compile, and capture CUDA graphs
    speeds = {side: 1e6 / timing.median_us for side, timing in interleave(laps, ROUNDS).items()}
    figures = ", ".join(f"{side} {speed:.0f}" for side, speed in speeds.items())
    print(
        f"{name}, {model.config.num_hidden_layers} layers, tokens a second: {figures}", flush=True
    )
    return at_least(f"{name}, ours over theirs", speeds["warploom"] / speeds["transformers"], 1.0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(MODELS)}")
    parser.add_argument("--layers", type=int, default=32, help="cut the models to this many")
    settings = parser.parse_args()
    if unknown := set(settings.models) - set(MODELS):
        parser.error(f"there is no model {', '.join(unknown)}")
    print(torch.cuda.get_device_name(), flush=True)
    finish([run(name, settings.layers) for name in settings.models or MODELS])


if __name__ == "__main__":
    main()
