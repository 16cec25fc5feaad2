"""Embed sentences, in batches of any size and length, after one compile.

    pip install '.[torch]' transformers
    python examples/embed.py

The script fails unless every embedding is within 1e-4 of PyTorch's.
"""

import sys

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

import terrace

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
QUESTION = "How do I make my program run faster?"
ANSWERS = [
    "Feed the starter twice a day.",
    "Profile it first, and then optimize the loop where it spends most of its time.",
    "The marathon was won in just over two hours.",
    "Yes.",
    "Tides rise and fall because the Moon pulls harder on the near side of the Earth.",
]


class Embedder(torch.nn.Module):
    """The mean of a sentence's tokens, scaled to length 1."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, mask):
        states = self.model(tokens, attention_mask=mask).last_hidden_state
        return torch.nn.functional.normalize((states * mask[..., None]).sum(1))


def main():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    embedder = Embedder(AutoModel.from_pretrained(MODEL)).requires_grad_(False)

    def encode(sentences):
        batch = tokenizer(sentences, padding=True, truncation=True, return_tensors="pt")
        return batch.input_ids, batch.attention_mask

    sizes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    program = terrace.compile(
        torch.export.export(embedder, encode(ANSWERS), dynamic_shapes=(sizes, sizes))
    )

    def embed(sentences):
        inputs = encode(sentences)
        embeddings = program(*inputs)
        error = np.abs(embeddings - embedder(*inputs).numpy()).max()
        print(f"{len(sentences):3} x {inputs[0].shape[1]:3} tokens: within {error:.1e} of PyTorch")
        if not error <= 1e-4:
            sys.exit("That is too far.")
        return embeddings

    for sentences in [""], ANSWERS * 7, [QUESTION * 100, QUESTION]:
        embed(sentences)
    scores = embed(ANSWERS) @ embed([QUESTION])[0]
    print(f"\n{QUESTION}")
    for score, answer in sorted(zip(scores, ANSWERS, strict=True), reverse=True):
        print(f"{score:6.2f}  {answer}")


if __name__ == "__main__":
    main()
