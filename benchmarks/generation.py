"""Tokens a second of greedy generation: terrace, PyTorch's eager mode and `torch.compile`.

    python benchmarks/generation.py [MODEL ...] [--keep FOLDER]

All three run in this process, in f32 on every core, and take turns. A turn reads the prompt of
`examples/generate.py` and makes a fixed number of tokens; the figure is from the median turn. The
peers run in a bare loop, which is faster than `transformers`' own `generate`. `torch.compile` has
frozen weights and a static cache, and leaves the prompt to eager mode, as `generate` does.

It exits with 1 if the tokens differ, or if terrace is not 1.3 times as fast as the faster peer.
"""

import argparse
import itertools
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import torch
from torch._inductor import config as inductor
from transformers import DynamicCache, StaticCache

import terrace
from terrace.target import host

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import generate as example

MODELS = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
TARGET = 1.3


def in_terrace(model, prompt, count, keep):
    memory = example.empty_cache(model.config, len(prompt) + count)

    def compiled(role, length):
        path = keep and keep / f"{Path(model.name_or_path).name}-{memory.shape[-2]}-{role}.terrace"
        if path and path.exists():
            return terrace.compile(path)
        program = terrace.compile(example.export(model, memory, length))
        if path:
            keep.mkdir(parents=True, exist_ok=True)
            program.save(path)
        return program

    read_prompt, step = compiled("prompt", torch.export.Dim.DYNAMIC), compiled("step", 1)
    return lambda: itertools.islice(example.generate(read_prompt, step, memory, prompt), count)


def in_pytorch(model, step, cache, prompt, count):
    forward, tokens = model, torch.tensor([prompt])
    for _ in range(count):
        tokens = forward(tokens, cache=cache, logits_to_keep=1).logits.argmax(-1)
        yield int(tokens)
        forward = step


def in_eager(model, prompt, count):
    return lambda: in_pytorch(model, model, DynamicCache(config=model.config), prompt, count)


def in_inductor(model, prompt, count):
    step = torch.compile(model, fullgraph=True, dynamic=False)
    cache = StaticCache(model.config, len(prompt) + count)

    def tokens():
        cache.reset()
        return in_pytorch(model, step, cache, prompt, count)

    return tokens


def timed(tokens):
    """Seconds until the first token and until the last."""
    time.sleep(0.3)  # For the threads of the last turn to stop spinning.
    start = time.perf_counter()
    times = [time.perf_counter() - start for _ in tokens()]
    return times[0], times[-1]


def compare(name, count, turns, keep):
    """Print a table for one model, and tell whether terrace meets the target."""
    model, tokenizer = example.load(name)
    prompt = example.encode(tokenizer, example.PROMPT)
    ready, setup, texts = {}, {}, {}
    systems = {
        "terrace": partial(in_terrace, keep=keep),
        "eager": in_eager,
        "torch.compile": in_inductor,
    }
    for system, prepare in systems.items():
        start = time.perf_counter()
        ready[system] = prepare(model, prompt, count)
        texts[system] = list(ready[system]())
        setup[system] = time.perf_counter() - start
    rounds = [{system: timed(tokens) for system, tokens in ready.items()} for _ in range(turns)]

    print(f"\n{name}: {len(prompt)} tokens read, {count} made, {host().cores} threads")
    print(f"{'':14} {'tokens/s':>9} {'first ms':>9} {'step ms':>8} {'first turn s':>13}  tokens")
    rates = {}
    for system in systems:
        first, last = map(statistics.median, zip(*(each[system] for each in rounds), strict=True))
        rates[system], step = count / last, (last - first) / (count - 1)
        verdict = "as eager" if texts[system] == texts["eager"] else "DIFFER"
        figures = f"{rates[system]:9.1f} {first * 1e3:9.1f} {step * 1e3:8.2f} {setup[system]:13.1f}"
        print(f"{system:14} {figures}  {verdict}")
    ratio = rates.pop("terrace") / max(rates.values())
    print(f"terrace makes {ratio:.2f} times the tokens of the faster peer", flush=True)
    return ratio >= TARGET and texts["terrace"] == texts["eager"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=MODELS, metavar="MODEL")
    parser.add_argument("--tokens", type=int, default=64, help="how many a turn makes")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="save exports for later runs")
    options = parser.parse_args()
    if options.tokens < 2 or options.turns < 1:
        parser.error("give at least two tokens and one turn")
    inductor.freezing = True
    torch.set_num_threads(host().cores)
    torch.set_grad_enabled(False)
    met = [compare(name, options.tokens, options.turns, options.keep) for name in options.models]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
