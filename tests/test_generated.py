"""A sample of the random programs. `generated/hunt.py` runs more."""

import numpy as np
import pytest
from generated.hunt import Case, compare, generate

SMALL = [seed for seed in range(60) if sum(x.size for x in generate(seed).arguments) < 5_000]


@pytest.mark.parametrize("seed", SMALL[:30])
def test_compiled_code_agrees_with_the_interpreter(seed):
    compare(generate(seed))


def test_a_wrong_result_is_noticed(monkeypatch):
    monkeypatch.setattr("terrace.interpreter.run", lambda *_: [np.float32(1)])
    text = "func.func @main(%x: f32) -> f32 { return %x : f32 }"
    with pytest.raises(AssertionError, match="result 0"):
        compare(Case(text, [np.float32(1.0000001)], [0], {}))
