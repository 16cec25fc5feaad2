"""A sample of the random programs. `generated/hunt.py` runs more."""

import numpy as np
import pytest

from generated.hunt import Case, compare, generate

SMALL = [seed for seed in range(60) if sum(x.size for x in generate(seed).arguments) < 1_500]


@pytest.mark.parametrize("seed", SMALL[:20])
def test_compiled_code_agrees_with_the_interpreter(seed):
    compare(generate(seed))


def test_a_wrong_result_is_noticed(monkeypatch):
    monkeypatch.setattr("terrace.interpreter.run", lambda *_: [np.float32(1)])
    text = "func.func @main(%x: f32) -> f32 { return %x : f32 }"
    with pytest.raises(AssertionError, match="result 0"):
        compare(Case(text, [np.float32(1.0000001)], [0], {}))


@pytest.mark.parametrize("length", ["3", "?"])
def test_a_window_that_is_used_once_need_not_cover_its_operand(length):
    image = f"tensor<{length}xf32>"
    text = f"""
    func.func @main(%x: {image}, %w: tensor<{length.replace("3", "2")}xf32>, %o: tensor<1xf32>)
        -> tensor<1xf32> {{
      %r = linalg.conv_1d ins(%x, %w : {image}, tensor<{length.replace("3", "2")}xf32>)
          outs(%o : tensor<1xf32>) -> tensor<1xf32>
      return %r : tensor<1xf32>
    }}"""
    compare(Case(text, [np.float32([1, 2, 4]), np.float32([8, 16]), np.float32([0])], [0], {}))
