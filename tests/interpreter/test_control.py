"""Loops, branches, calls and launches."""

import threading

import numpy as np
import pytest
from interpreted import lists, program, results, trap

from terrace.errors import ExecutionError, InputError, UnsupportedError
from terrace.interpreter import run
from terrace.ir.syntax import parse_text


def test_trips_of_a_forall_see_the_output_as_it_was():
    text = program(
        "(%t: tensor<4xf32>, %n: index) -> tensor<4xf32>",
        """%r = scf.forall (%i) = (1) to (%n) step (1) shared_outs(%o = %t) -> tensor<4xf32> {
          %j = affine.apply affine_map<(i) -> (i - 1)>(%i)
          %s = tensor.extract_slice %o[%j] [1] [1] : tensor<4xf32> to tensor<f32>
          scf.forall.in_parallel {
            tensor.parallel_insert_slice %s into %o[%i] [1] [1] // here
              : tensor<f32> into tensor<4xf32>
          }
        }
        return %r : tensor<4xf32>""",
    )
    assert lists(text, [1, 2, 3, 4], 4) == [[1, 1, 2, 3]]
    assert "out of bounds" in trap(text, [1, 2, 3, 4], 5)


def test_branches_carry_values_between_blocks():
    text = program(
        "(%n: index) -> index",
        """cf.br ^head(%n, %c1 : index, index)
        ^head(%i: index, %p: index):
          %done = arith.cmpi eq, %i, %c0 : index
          %j = arith.subi %i, %c1 : index
          %q = arith.muli %p, %i : index
          cf.cond_br %done, ^exit, ^head(%j, %q : index, index)
        ^exit:
          return %p : index""",
    )
    assert lists(text, 5) == [120]


def test_a_step_of_zero_traps():
    text = program("(%s: index)", "scf.for %i = %c0 to %c4 step %s {} // here\nreturn")
    assert "not positive" in trap(text, 0)


def test_recursion_may_be_deep_but_not_endless():
    text = program(
        "(%n: index) -> index",
        """%done = arith.cmpi eq, %n, %c0 : index
        %r = scf.if %done -> index { scf.yield %c0 : index } else {
          %m = arith.subi %n, %c1 : index
          %s = func.call @main(%m) : (index) -> index
          %t = arith.addi %s, %n : index
          scf.yield %t : index
        }
        return %r : index""",
    )
    assert lists(text, 2000) == [2001000]
    with pytest.raises(ExecutionError, match="too deeply"):
        results(text, -1)


def test_an_unknown_op_is_refused_only_if_it_runs():
    text = program("(%b: i1)", 'scf.if %b { "other.thing"() : () -> () scf.yield }\nreturn')
    module = parse_text(text, allow_unregistered=True)
    assert run(module, "main", [False]) == []
    with pytest.raises(UnsupportedError, match=r":4:\d+: error: 'other.thing' op cannot be run"):
        run(module, "main", [True])


def test_externals_get_arrays_and_are_checked():
    text = program(
        "() -> (f32, f32)",
        """%m = memref.alloca() : memref<2xf32>
        %x = call @fill(%m, %one) : (memref<2xf32>, f32) -> f32
        %y = memref.load %m[%c1] : memref<2xf32>
        return %x, %y : f32, f32""",
        "func.func private @fill(memref<2xf32>, f32) -> f32",
    )

    def fill(array, value):
        array[:] = value + 1
        return 7.5

    assert lists(text, externals={"fill": fill}) == [7.5, 2]
    with pytest.raises(InputError, match="did not return"):
        results(text, externals={"fill": lambda *_: None})
    with pytest.raises(UnsupportedError, match="@fill, which has no body"):
        results(text)


SHARED = "memref<4xf32, #gpu.address_space<workgroup>>"
REVERSE = program(
    "(%m: memref<2x4xf32>)",
    f"""gpu.launch blocks(%bx, %by, %bz) in (%gx = %c2, %gy = %c1, %gz = %c1)
      threads(%tx, %ty, %tz) in (%sx = %c4, %sy = %c1, %sz = %c1) workgroup(%w : {SHARED}) {{
      %x = memref.load %m[%bx, %tx] : memref<2x4xf32>
      memref.store %x, %w[%tx] : {SHARED}
      gpu.barrier
      %other = arith.subi %c3, %tx : index
      %y = memref.load %w[%other] : {SHARED}
      %ok = arith.cmpf oge, %y, %zero : f32
      cf.assert %ok, "negative" // here
      memref.store %y, %m[%bx, %tx] : memref<2x4xf32>
      gpu.terminator
    }}
    return""",
)


def test_a_barrier_orders_the_threads_of_a_block():
    results(REVERSE, rows := np.arange(8, dtype=np.float32).reshape(2, 4))
    assert rows.tolist() == [[3, 2, 1, 0], [7, 6, 5, 4]]
    assert "undefined" in trap(REVERSE.replace("gpu.barrier", ""), rows)


def test_a_barrier_may_stand_behind_an_indirect_call():
    call = "%f = func.constant @wait : () -> () func.call_indirect %f() : () -> ()"
    text = REVERSE.replace("gpu.barrier", call) + "func.func @wait() { gpu.barrier return }"
    results(text, rows := np.arange(8, dtype=np.float32).reshape(2, 4))
    assert rows.tolist() == [[3, 2, 1, 0], [7, 6, 5, 4]]


def test_a_fault_in_one_thread_ends_the_others():
    before = set(threading.enumerate())
    assert "negative" in trap(REVERSE, np.full((2, 4), -1, np.float32))
    for thread in set(threading.enumerate()) - before:
        thread.join(10)
        assert not thread.is_alive()
