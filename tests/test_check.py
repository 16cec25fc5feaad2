"""`check` names a pass that was broken on purpose, and no other."""

import numpy as np
import pytest
from filechecked import step

import terrace
from terrace import api
from terrace.check import check
from terrace.comparison import TOLERANCES
from terrace.dialects import arith, memref
from terrace.ir.attributes import scalar_attr
from terrace.ir.pipeline import Pipeline
from terrace.ir.types import F32
from terrace.outcome import Outcome, usual_tolerance

TEXT = """
func.func private @printF32(f32)
func.func @main(%x: tensor<3xf32>, %m: memref<f32>) -> tensor<3xf32> {
  %scale = arith.constant 2.0 : f32
  %stored = arith.constant 3.0 : f32
  %printed = arith.constant 4.0 : f32
  %all = tensor.splat %scale : tensor<3xf32>
  %y = arith.mulf %x, %all : tensor<3xf32>
  %scratch = memref.alloc() : memref<f32>
  memref.store %stored, %scratch[] : memref<f32>
  memref.copy %scratch, %m : memref<f32> to memref<f32>
  memref.dealloc %scratch : memref<f32>
  call @printF32(%printed) : (f32) -> ()
  return %y : tensor<3xf32>
}"""
ARGUMENTS = np.float32([1, np.nan, -3]), np.zeros((), np.float32)


def setting(name, number):
    def change(module):
        constant = next(op for op in module.find(arith.Constant) if op.result.name == name)
        constant.value = scalar_attr(number, F32)

    return change


def checked(*steps, strict=False):
    stages = []
    compilation = api.prepare(terrace.parse(TEXT), api.Options(strict=strict))
    check(compilation, ARGUMENTS, stages.append, road=Pipeline(*steps))
    return [stage.verdict for stage in stages[1:]]


@pytest.mark.parametrize(
    ("name", "number", "message"),
    [
        ("scale", 2.0000002, r"result0 differs in 2 of 3 elements; at \[2\]"),
        ("stored", -3.0, "arg1 is -3.0, not 3.0"),
        ("printed", 5.0, "the list of printed numbers"),
    ],
)
def test_the_first_wrong_pass_is_named(name, number, message):
    steps = step("fine"), step("broken", setting(name, number)), step("worse", setting(name, 0))
    with pytest.raises(
        terrace.CompilerBugError, match=f"pass broken changes the results: {message}"
    ):
        checked(*steps)


def test_only_a_pass_that_reassociates_gets_a_tolerance():
    nudge = step("nudge", setting("scale", 2.00001), reassociates=True)
    assert checked(nudge, step("later")) == ["the same, within rounding", "the same"]
    with pytest.raises(terrace.CompilerBugError, match="pass nudge changes"):
        checked(nudge, strict=True)
    with pytest.raises(terrace.CompilerBugError, match="pass shove changes"):
        checked(step("shove", setting("scale", 2.01), reassociates=True))


def test_printed_integers_get_no_tolerance():
    def printed(number):
        return Outcome({}, f"( 1.5, {number} )")

    assert printed(2**62).difference(printed(2**62)) is None
    assert "is 4611686018427387905, not" in printed(2**62 + 1).difference(printed(2**62), 1e-4)


def test_tensor_float_32_is_not_taken_for_a_fault():
    a, b, c = "tensor<16x32xf32>", "tensor<32x16xf32>", "tensor<16x16xf32>"
    module = terrace.parse(f"""func.func @main(%a: {a}, %b: {b}, %c: {c}) -> {c} {{
      %d = linalg.matmul ins(%a, %b : {a}, {b}) outs(%c : {c}) -> {c}
      return %d : {c}
    }}""")
    compilation, stages = api.prepare(module, api.Options("cuda-sim", tf32=True)), []
    arguments = [np.full(p.shape, 1 + 2**-11, np.float32) for p in compilation.signature.parameters]
    check(compilation, arguments, stages.append)
    assert stages[-1] == ("native code", "the same, within rounding")


def test_a_pass_that_makes_the_program_trap():
    def free_early(module):
        module.find(memref.Dealloc)[0].move_before(module.find(memref.Copy)[0])

    with pytest.raises(terrace.CompilerBugError, match=r":11:3: .*pass hasty .* already freed"):
        checked(step("hasty", free_early))


def test_leaks_count_once_the_frees_are_placed():
    forget = step("forget", lambda module: module.find(memref.Dealloc)[0].erase())
    assert checked(forget) == ["the same"]
    with pytest.raises(terrace.CompilerBugError, match=r"pass plan-memory .* leaks"):
        checked(forget, step("plan-memory"))


def test_undefined_data_in_a_memref_argument_is_the_fault_of_the_program():
    text = TEXT.replace("memref.store %stored, %scratch[] : memref<f32>", "")
    with pytest.raises(terrace.ExecutionError, match="leaves undefined data in argument 1"):
        check(api.prepare(terrace.parse(text), api.Options()), ARGUMENTS)


def test_the_tolerance_follows_floats_that_only_arguments_hold():
    module = terrace.parse("""
    func.func @main(%x: memref<4xf16>) {
      linalg.softmax dimension(0) ins(%x : memref<4xf16>) outs(%x : memref<4xf16>)
      return
    }""")
    assert usual_tolerance(module, api.Options()) == TOLERANCES["float16"]
