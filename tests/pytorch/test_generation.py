"""examples/generate.py on tiny random models of both families, so that nothing is downloaded."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from torch_checks import fresh, torch  # noqa: F401

from terrace import api, explain

transformers = pytest.importorskip("transformers", reason="needs transformers")
example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "generate.py"))

SIZES = {"vocab_size": 50, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
CONFIGS = {
    "gpt2": transformers.GPT2Config(**SIZES, bos_token_id=0, eos_token_id=0),
    "llama": transformers.LlamaConfig(**SIZES, num_key_value_heads=2, intermediate_size=48),
}


def compiled(exported):
    """The program, its largest copy, and all the memory that it needs beside its arguments."""
    compilation = api.prepare(exported, api.Options())
    program = compilation.finish()
    report = explain.report(compilation.context.remarks, "main")
    largest = max((copy["bytes"] for copy in report["copies"]), default=0)
    return program, largest, report["memory"]["peak_bytes"]


@pytest.mark.parametrize("family", CONFIGS)
def test_a_step_gives_pytorchs_logits_and_copies_no_cache(family):
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[family]).eval()
    memory = example["empty_cache"](model.config, 200)
    step, largest_copy, peak = compiled(example["export"](model, memory, 1))
    keys = memory[0, 0]
    assert largest_copy <= keys[..., 0, :].nbytes  # The new token's.
    assert peak < keys.nbytes  # Nor does a kernel make a copy, as repeating grouped heads would.

    tokens = torch.randint(50, (9,))
    logits = [step(tokens[i : i + 1], np.array([i]), memory) for i in range(9)]
    expected = model(tokens[None], use_cache=True)
    np.testing.assert_allclose(logits, expected.logits[0], atol=1e-5)
    np.testing.assert_allclose(memory[1, 1, :, :, :9], expected.cache.layers[1].values, atol=1e-5)
    assert not memory[..., 9:, :].any()


def test_a_copied_cache_would_be_noticed():
    class Copying(torch.nn.Module):
        def forward(self, keys, position, new):
            return keys.index_copy(0, position, new)

    keys = torch.zeros(200, 16)
    _, largest_copy, _ = compiled(
        torch.export.export(Copying(), (keys, torch.tensor([3]), keys[:1] + 1))
    )
    assert largest_copy == keys.nbytes
