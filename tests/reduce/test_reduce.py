"""`terrace reduce` keeps a failure, and loses all that the failure does not need."""

import os
import shlex
import signal
import sys
import time

import numpy as np
import pytest
from filechecked import step

import terrace
from terrace import api, road
from terrace.cli.main import main
from terrace.dialects import arith
from terrace.ir.pipeline import Pipeline
from terrace.reduce import Case, shrink
from terrace.reduce.isolation import HUNG, isolated

TEXT = """
!t = tensor<6x5xf32>
func.func private @difference(%a: !t, %b: !t) -> !t {
  %twice = arith.addf %a, %a : !t
  %d = arith.subf %twice, %b : !t
  return %d : !t
}
func.func @main(%x: !t, %w: tensor<5x5xf32>, %unused: i32) -> (!t, !t) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c3 = arith.constant 3 : index
  %y = linalg.matmul ins(%x, %w : !t, tensor<5x5xf32>) outs(%x : !t) -> !t
  %z = scf.for %i = %c0 to %c3 step %c1 iter_args(%t = %y) -> !t {
    %d = func.call @difference(%t, %x) : (!t, !t) -> !t
    scf.yield %d : !t
  }
  %n = arith.negf %z : !t
  return %y, %n : !t, !t
}"""


@pytest.fixture
def source(tmp_path):
    (path := tmp_path / "big.mlir").write_text(TEXT)
    return path


def reduce(source, *flags):
    return main(["reduce", str(source), "-o", str(source.with_name("small.mlir")), *flags])


def names(module):
    return [op.name for function in module.body.entry for op in list(function.body.entry)[:-1]]


def plant(monkeypatch, fault):
    """Begin the road with a pass that does something to each subtraction."""

    def run(module):
        for op in module.find(arith.SubF):
            fault(op)

    monkeypatch.setattr(road, "CPU", Pipeline(step("planted", run), *road.CPU.steps))


def swap(op):
    op.set_operands(op.operands[::-1], op.segments)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        pytest.param(swap, "code differs from the interpreter: result1", marks=pytest.mark.slow),
        (lambda op: op.operands[2], "the pass planted failed: IndexError"),
        (lambda _: os.kill(os.getpid(), signal.SIGKILL), "the compiler died of SIGKILL"),
    ],
)
def test_a_fault_is_reduced_to_its_op(source, monkeypatch, capsys, fault, words):
    plant(monkeypatch, fault)
    assert reduce(source) == 0
    first, _, last = capsys.readouterr().out.splitlines()
    assert words in first
    small = terrace.parse(source.with_name("small.mlir").read_text())
    assert [name for name in names(small) if name != "arith.constant"] == ["arith.subf"]
    assert "x5x" not in str(small)
    if fault is swap:
        assert main(shlex.split(last.partition(": ")[2])[1:]) == 1
        assert "the pass planted changes the results" in capsys.readouterr().err


def test_a_command_says_what_to_keep(source):
    assert reduce(source, "--test", "grep -q 'linalg.matmul '") == 0
    assert names(terrace.parse(source.with_name("small.mlir").read_text())) == ["linalg.matmul"]


def test_a_module_with_no_entry_is_reduced_by_a_command(source):
    source.write_text(TEXT.replace("@main", "private @other"))
    assert reduce(source, "--test", "grep -q arith.negf") == 0
    assert "@difference" not in source.with_name("small.mlir").read_text()
    assert not source.with_name("small.npz").exists()


def test_a_constant_vector_becomes_a_vector_of_ones(source):
    source.write_text("""func.func @main() {
      %v = arith.constant dense<[2.0, 3.0]> : vector<2xf32>
      vector.print %v : vector<2xf32>
      return
    }""")
    assert reduce(source, "--test", "grep -q vector.print") == 0
    small = terrace.parse(source.with_name("small.mlir").read_text())
    assert "dense<1.000000e+00> : vector<2xf32>" in str(small)


def test_an_op_that_is_cut_off_leaves_its_value_as_an_input():
    text = """
    func.func @main(%x: tensor<3xi32>) -> tensor<3xi32> {
      %square = arith.muli %x, %x : tensor<3xi32>
      %twice = arith.addi %square, %square : tensor<3xi32>
      return %twice : tensor<3xi32>
    }"""

    def gives_98(case):
        return 98 in np.ravel(terrace.compile(case.module, target="reference")(*case.arguments))

    module = terrace.parse(text)
    case = Case.of(module, api.choose_entry(module, None), [np.int32([2, 7, 1])])
    small = shrink(case, gives_98)
    assert names(small.module) == []
    assert [x.tolist() for x in small.arguments] == [[8, 98]]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "there is nothing to reduce"),
        (["--test", "false"], "does not accept"),
        (["--test", "no-such-program"], "cannot run no-such-program"),
        (
            ["--test", f"{sys.executable} -c 'import signal; signal.pause()'", "--timeout", "1"],
            "does not accept",
        ),
    ],
)
def test_a_program_that_does_not_fail_is_refused(source, capsys, flags, words):
    assert reduce(source, *flags) == 1
    assert words in capsys.readouterr().err
    assert not source.with_name("small.mlir").exists()


def test_flags_for_a_gpu_and_an_endless_timeout_reach_only_whom_they_concern(source, capsys):
    source.write_text("func.func @main() { return }")
    assert reduce(source, "--target=cuda-sim", "--arch=sm_90", "--kernel=tma", "--timeout=1e30")
    assert "there is nothing to reduce" in capsys.readouterr().err


def test_a_saved_program_is_reduced_as_its_text_would_be(source):
    text = "func.func @main(%x: f32) -> f32 { %y = arith.negf %x : f32 return %y : f32 }"
    terrace.compile(terrace.parse(text), target="reference").save(source)
    assert reduce(source, "--test", "grep -q negf") == 0
    assert names(terrace.parse(source.with_name("small.mlir").read_text())) == ["arith.negf"]


def test_a_fault_of_the_program_is_not_taken_for_the_compilers(source, capsys):
    source.write_text('func.func @main() { %no = arith.constant false cf.assert %no, "x" return }')
    assert reduce(source) == 1
    assert "cannot be compared, since the interpreter fails" in capsys.readouterr().err


def test_neither_the_program_nor_its_inputs_are_overwritten(source, capsys):
    np.savez(inputs := source.with_name("small.npz"))
    assert main(["reduce", str(source), "-o", str(source)]) == 1
    assert reduce(source, "--inputs", str(inputs)) == 1
    assert capsys.readouterr().err.count("would overwrite") == 2
    assert source.read_text() == TEXT


def test_work_that_hangs_is_ended():
    def work():
        time.sleep(600)
        yield

    assert isolated(work, 0.1) == ([], HUNG)
