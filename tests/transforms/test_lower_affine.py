import numpy as np
import pytest
from filechecked import check, transformed

import terrace
from terrace.interpreter import run

ONLY_MAPS_REMAIN = "// CHECK-NOT: affine.{{for|if|parallel|load|store|vector|yield|.*linearize}}\n"


def lowered(text, *arguments):
    """The results after the pass, and then the arguments. Compiled code must give the same."""
    outcomes = []
    module = check(ONLY_MAPS_REMAIN + text, "lower-affine")
    for call in (lambda *x: run(module, "main", list(x))), terrace.compile(terrace.parse(text)):
        copies = [np.array(argument) for argument in arguments]
        outcomes.append([np.asarray(x).tolist() for x in (*call(*copies), *copies)])
    assert outcomes[0] == outcomes[1]
    return outcomes[0]


def test_loops_conditions_and_accesses():
    text = """
    func.func @main(%m: memref<12xi64>, %n: index) -> (i64, i64) {
      %zero = arith.constant 0 : i64
      %r = affine.for %i = max affine_map<()[s0] -> (1, s0 - 20)>()[%n]
          to min affine_map<()[s0] -> (11, s0)>()[%n] step 2 iter_args(%sum = %zero) -> i64 {
        %x = affine.if affine_set<(d0) : (d0 mod 3 == 0, d0 - 4 >= 0)>(%i) -> i64 {
          affine.yield %zero : i64
        } else {
          %y = affine.load %m[%i + 1] : memref<12xi64>
          affine.yield %y : i64
        }
        affine.store %sum, %m[symbol(%n) floordiv 4 - 2] : memref<12xi64>
        %next = arith.addi %sum, %x : i64
        affine.yield %next : i64
      }
      %v = affine.vector_load %m[4] : memref<12xi64>, vector<2xi64>
      affine.vector_store %v, %m[10] : memref<12xi64>, vector<2xi64>
      return %r, %zero : i64, i64
    }"""
    total, _, memory, _ = lowered(text, np.arange(12), 10)
    assert (total, memory) == (20, [20, 1, 2, 3, 4, 5, 6, 7, 8, 9, 4, 5])


def test_parallel_reductions_start_from_neutral_elements():
    text = """
    func.func @main(%m: memref<4x3xi8>) -> (i8, i8) {
      %r:2 = affine.parallel (%i, %j) = (0, 1) to (4, min(3, 7)) step (2, 1)
          reduce ("maxs", "muli") -> (i8, i8) {
        %x = affine.load %m[%i, %j] : memref<4x3xi8>
        affine.yield %x, %x : i8, i8
      }
      return %r#0, %r#1 : i8, i8
    }"""
    assert lowered(text, -np.arange(12, dtype=np.int8).reshape(4, 3))[:2] == [-1, 112]


def test_dma_in_a_loop():
    check(
        """
    // CHECK: memref.dma_start
    // CHECK: memref.dma_wait
    func.func @main(%far: memref<8xf32>, %near: memref<8xf32, 1>, %tag: memref<1xi32>, %n: index) {
      affine.for %i = 0 to 4 {
        affine.dma_start %far[%i * 2], %near[%i], %tag[0], %n
            : memref<8xf32>, memref<8xf32, 1>, memref<1xi32>
        affine.dma_wait %tag[0], %n : memref<1xi32>
      }
      return
    }""",
        "lower-affine",
    )


@pytest.mark.parametrize("basis", ["(%n, 4)", "(9, %n, 4)"])
@pytest.mark.parametrize("place", [29, -7])
def test_indices_split_and_join(basis, place):
    text = f"""
    func.func @main(%x: index, %n: index) -> (index, index, index, index) {{
      %i:3 = affine.delinearize_index %x into {basis} : index, index, index
      %y = affine.linearize_index [%i#0, %i#1, %i#2] by {basis} : index
      return %i#0, %i#1, %i#2, %y : index, index, index, index
    }}"""
    assert lowered(text, place, 3)[:4] == [place // 12, place // 4 % 3, place % 4, place]


def test_a_dma_with_too_few_indices_is_the_programs_fault():
    text = "func.func @f(%m: memref<2x2xi32>, %n: index) { affine.dma_wait %m[0], %n"
    with pytest.raises(terrace.InvalidIRError, match="of rank 2, with 1 indices"):
        transformed(text + " : memref<2x2xi32> return }", "lower-affine")


@pytest.mark.parametrize(("n", "holds"), [(3, False), (4, True)])
def test_an_inequality_holds_on_its_boundary(n, holds):
    text = """
    func.func @main(%n: index) -> (i1, index) {
      %r = affine.if affine_set<(d0) : (d0 - 4 >= 0)>(%n) -> i1 {
        %yes = arith.constant true
        affine.yield %yes : i1
      } else {
        %no = arith.constant false
        affine.yield %no : i1
      }
      return %r, %n : i1, index
    }"""
    assert lowered(text, n)[0] is holds


def test_a_parallel_loop_of_no_dimensions_runs_once():
    text = """func.func @main(%m: memref<4xf32>) -> f32 {
      affine.prefetch %m[1], read, locality<3>, data : memref<4xf32>
      %r = affine.parallel () = () to () reduce ("addf") -> f32 {
        %x = affine.load %m[1] : memref<4xf32>
        affine.yield %x : f32
      }
      return %r : f32
    }"""
    assert run(transformed(text, "lower-affine"), "main", [np.arange(4, dtype="f4")]) == [1]


@pytest.mark.parametrize(("outer", "wrapped"), [(2**62, 1), (2**60, 1 - 2**63)])
def test_constant_indices_wrap_round_as_computed_ones_do(outer, wrapped):
    text = f"""func.func @main() -> index {{
      %outer = arith.constant {outer} : index
      %inner = arith.constant 1 : index
      %r = affine.linearize_index [%outer, %inner] by (8) : index
      return %r : index
    }}"""
    assert run(transformed(text, "lower-affine"), "main", []) == [wrapped]
