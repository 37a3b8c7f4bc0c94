"""A model from the hub, made faster in one line. It needs a Hopper GPU and transformers.

python examples/generate.py [MODEL]
"""

import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import warploom.torch as wt

QUESTION = "Explain how a loom works."
NEW_TOKENS = 200


def answer(model, prompt):
    """The new tokens, and how many of them came each second."""
    options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}
    for _ in range(3):  # the first calls compile, and capture CUDA graphs
        start = time.perf_counter()
        tokens = model.generate(**prompt, **options, cache_implementation="static").tolist()
    return tokens[0][-NEW_TOKENS:], NEW_TOKENS / (time.perf_counter() - start)


def main(name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    if not torch.cuda.is_available():
        sys.exit("This example needs a GPU.")
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).cuda()
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")

    fast = wt.compile(model)

    # With a static cache, transformers compiles the steps itself.
    for label, each in ("transformers, compiled", model), ("Warploom", fast):
        tokens, speed = answer(each, prompt.to("cuda"))
        print(f"{label}: {speed:.0f} tokens a second\n{tokenizer.decode(tokens)}\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
