"""A sample of the programs like models, on each target. `hunt.py` runs more."""

import numpy as np
import pytest

from generated import compiled, upstream
from generated.case import Case
from generated.hunt import hunt, joined_models, verdict
from generated.models import generate
from generated.models.numbers import DTYPES

SMALL = range(1, 16)


@pytest.mark.parametrize("judge", [compiled.on_cpu, compiled.on_simulator])
def test_compiled_code_agrees_with_the_interpreter(judge):
    assert hunt(generate, judge, SMALL) == {}


@pytest.mark.slow
@pytest.mark.skipif(not upstream.IS_INSTALLED, reason="needs MLIR 22's mlir-runner")
def test_the_interpreter_agrees_with_upstream():
    assert hunt(joined_models, upstream.on_mlir_runner, range(3)) == {}


@pytest.mark.slow
@pytest.mark.skipif(not upstream.IS_INSTALLED, reason="needs MLIR 22's mlir-runner")
def test_a_wrong_interpreter_is_noticed():
    case = Case("func.func @main(%x: f32) -> f32 { return %x : f32 }", [[np.array(2, "f4")]])
    case.expected = [[np.array(3, "f4")]]
    assert verdict(upstream.on_mlir_runner, case) == "result 0 is 2.0, not 3.0"


@pytest.mark.slow
def test_the_programs_have_all_that_they_should():
    text = "".join(generate(seed).text for seed in range(1_000))
    ops = "matmul contract conv_2d_ngchw depthwise pooling softmax reduce pack"
    ops += " pad concat gather extract_slice insert_slice expand_shape collapse_shape reshape"
    ops += " for forall while if index_switch call"
    wanted = [f".{op}" for op in ops.split()] + [f"x{element}>" for element in DTYPES]
    assert not [word for word in [*wanted, "<0x", "<1x", "x31x", "x?x"] if word not in text]


@pytest.mark.parametrize(
    ("wrong", "tolerance"), [(1.0000001, 0), (1.5, 0.25), (np.nan, 9), (np.inf, 9), (-0.0, None)]
)
def test_a_wrong_result_is_noticed(wrong, tolerance):
    right = np.array(0 if wrong == 0 else 1, np.float32)
    case = Case("func.func @main(%x: f32) -> f32 { return %x : f32 }", [[right]], [tolerance])
    case.compare(lambda x: x.copy())
    with pytest.raises(AssertionError, match="result 0 is"):
        case.compare(lambda _: np.array(wrong, np.float32))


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
    case = Case(text, [[np.float32([1, 2, 4]), np.float32([8, 16]), np.float32([0])]])
    case.compare(case.prepared().finish())
