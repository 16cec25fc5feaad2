"""Generate text with a key-value cache that each step updates in place.

    pip install '.[torch]' transformers
    python examples/generate.py
    python examples/generate.py --model HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?"

One program reads a prompt of any length, and another one token. The script fails unless they give
the tokens that PyTorch gives.
"""

import argparse
import sys

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import terrace

PROMPT = "Once upon a time, in a village by the sea,"


class Cache:
    """What the model's layers hand their new keys and values to."""

    def __init__(self, memory, positions):
        self.memory, self.positions = memory, positions

    def update(self, keys, values, layer, *args, **kwargs):
        return [
            self.memory[layer, half].index_copy_(2, self.positions, new)
            for half, new in enumerate((keys, values))
        ]


class Decoder(torch.nn.Module):
    """Writes some tokens into `memory` at their positions, and gives the logits of the next."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, positions, memory):
        seen = torch.arange(memory.shape[-2]) <= positions[:, None]
        output = self.model(
            tokens[None],
            position_ids=positions[None],
            attention_mask=seen[None, None],
            cache=Cache(memory, positions),
            logits_to_keep=1,
        )
        return output.logits[0, -1]


def load(name):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model.requires_grad_(False), AutoTokenizer.from_pretrained(name)


def encode(tokenizer, text):
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    return tokenizer.encode(text)


def empty_cache(config, capacity):
    """Layers, keys and values, a batch of one, heads, positions, features."""
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    width = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    return np.zeros((config.num_hidden_layers, 2, 1, heads, capacity, width), np.float32)


def export(model, memory, length):
    """The decoder for `length` tokens at a time: a number, or a `torch.export.Dim`."""
    count = length if isinstance(length, int) else 2
    example = torch.arange(count), torch.arange(count), torch.from_numpy(memory)
    sizes = {0: length}, {0: length}, None
    return torch.export.export(Decoder(model), example, dynamic_shapes=sizes)


def generate(read_prompt, step, memory, prompt):
    """Yield the likeliest next token, again and again, until the cache is full."""
    logits = read_prompt(np.array(prompt), np.arange(len(prompt)), memory)
    for position in range(len(prompt), memory.shape[-2]):
        yield (token := int(logits.argmax()))
        logits = step(np.array([token]), np.array([position]), memory)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default=PROMPT)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--tokens", type=int, default=40, help="the most to generate")
    options = parser.parse_args()

    model, tokenizer = load(options.model)
    prompt = encode(tokenizer, options.prompt)
    if not prompt or options.tokens < 1:
        parser.error("give a prompt that is not empty, and ask for at least one token")
    memory = empty_cache(model.config, len(prompt) + options.tokens)
    read_prompt = terrace.compile(export(model, memory, torch.export.Dim.DYNAMIC))
    step = terrace.compile(export(model, memory, 1))

    tokens = []
    for token in generate(read_prompt, step, memory, prompt):
        tokens.append(token)
        if token == tokenizer.eos_token_id:
            break
    print(tokenizer.decode(prompt + tokens))

    ids = torch.tensor([prompt])
    expected = model.generate(ids, do_sample=False, max_new_tokens=options.tokens)[0, len(prompt) :]
    if tokens != expected.tolist():
        sys.exit(f"PyTorch gives other tokens: {tokenizer.decode(expected)!r}")
    print(f"All {len(tokens)} tokens are PyTorch's.")


if __name__ == "__main__":
    main()
